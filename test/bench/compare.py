#!/usr/bin/env python3
"""Time `host bench` and llama.cpp in turn on the same files, and print a Markdown table.

A model that --models lacks is written there, with random weights.
Exits with 1 if a row misses its speed target or its memory bound. Goals are only reported.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
BUILD = HERE.parent.parent / "build"
MIB = 1 << 20

# A decode row this close to the memory's limit holds, whatever the peer does.
SATURATED = 0.9

# It is faster for some models with its weights repacked, and for others without.
IK_SETTINGS = ("-fa 1 -rtr 0", "-fa 1 -rtr 1")


@dataclass(frozen=True)
class Row:
    """One line of targets.toml."""

    model: str
    target: float
    goal: float | None = None
    prompt: int = 0
    generate: int = 0
    depth: int = 0
    sequences: int | None = None

    @property
    def sequence_count(self) -> int:
        return self.sequences or 1

    @property
    def name(self) -> str:
        test = f"prefill {self.prompt}" if self.prompt else "decode"
        if self.sequences:
            return f"{self.model} {test}, batch of {self.sequences}"
        return f"{self.model} {test}" + (f" at {self.depth}" if self.depth else "")


@dataclass(frozen=True)
class Footprint:
    """A model's sizes, in bytes."""

    file: int
    weights_per_step: int
    cache_per_token: int

    def step_bytes(self, row: Row) -> float:
        """What an average step of decoding must read."""
        cached_tokens = row.sequence_count * (row.depth + row.generate / 2)
        return self.weights_per_step + cached_tokens * self.cache_per_token

    def memory_bound(self, row: Row) -> float:
        cached_tokens = row.sequence_count * (row.depth + row.prompt + row.generate)
        needed = self.file + cached_tokens * self.cache_per_token
        return needed + max(needed / 10, 64 * MIB)


@dataclass(frozen=True)
class Result:
    row: Row
    footprint: Footprint
    ours: float  # tokens a second
    peer: float
    peer_settings: str
    peak_memory: int
    bandwidth: float | None  # bytes a second
    second_peer: float | None = None  # ik_llama.cpp's tokens a second

    @property
    def bandwidth_share(self) -> float | None:
        if self.row.prompt or self.bandwidth is None:
            return None
        steps = self.ours / self.row.sequence_count
        return steps * self.footprint.step_bytes(self.row) / self.bandwidth

    @property
    def lead(self) -> float:
        """The ratio to the faster peer."""
        return self.ours / max(self.peer, self.second_peer or 0)

    @property
    def is_saturated(self) -> bool:
        return (self.bandwidth_share or 0) >= SATURATED

    @property
    def is_fast_enough(self) -> bool:
        return self.ours / self.peer >= self.row.target or self.is_saturated

    @property
    def is_small_enough(self) -> bool:
        return self.peak_memory <= self.footprint.memory_bound(self.row)


def run(*command: object) -> tuple[str, int]:
    """Return a program's standard output, and its peak resident memory in bytes."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        try:
            process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, text=True)
        except OSError as error:
            sys.exit(f"cannot run {words[0]}: {error.strerror}; --help says how to name it")
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            errors.seek(0)
            sys.exit(f"{shlex.join(words)} ended with {process.returncode}:\n{errors.read()}")
    return output, usage.ru_maxrss * 1024


def footprint_of(description: dict[str, Any], file_bytes: int) -> Footprint:
    """Work out the sizes from what `host inspect --json` prints."""
    tensors = {tensor["name"]: tensor for tensor in description["tensors"]}
    looked_up = ["per_layer_token_embd.weight"]  # a step reads only one row of these
    if "output.weight" in tensors:
        looked_up.append("token_embd.weight")
    keys = {key.partition(".")[2]: value for key, value in description["metadata"].items()}
    used, experts = keys.get("expert_used_count", 1), keys.get("expert_count", 1)
    weights = sum(
        tensor["bytes"] * used // experts if "_exps." in name else tensor["bytes"]
        for name, tensor in tensors.items()
        if name not in looked_up
    )
    cache_width = sum(
        tensor["shape"][1]
        for name, tensor in tensors.items()
        if name.endswith((".attn_k.weight", ".attn_v.weight"))
    )
    return Footprint(file_bytes, weights, cache_per_token=2 * cache_width)  # in f16


def time_ours(options: argparse.Namespace, row: Row, model: Path) -> tuple[float, int]:
    output, peak_memory = run(
        *(options.host, "bench", "--json", "-m", model, "--device", options.device),
        *("-p", row.prompt, "-n", row.generate, "-d", row.depth, "-np", row.sequence_count),
        *("-t", options.threads, "-r", options.repeats),
    )
    return json.loads(output)[0]["avg_ts"], peak_memory


def time_peer(options: argparse.Namespace, row: Row, model: Path, settings: str) -> float:
    shared = ("-m", model, "-t", options.threads, *settings.split())
    if row.sequences is None:
        output, _ = run(
            *(options.llama_bench, *shared, "-o", "json", "-r", options.repeats),
            *("-p", row.prompt, "-n", row.generate, "-d", row.depth),
        )
        return float(json.loads(output)[0]["avg_ts"])

    # It has no repeats of its own, but takes a list of batch sizes.
    batches = ",".join([str(row.sequences)] * options.repeats)
    output, _ = run(
        *(options.llama_batched_bench, *shared, "--output-format", "jsonl"),
        *("-npp", row.depth, "-ntg", row.generate, "-npl", batches),
        *("-c", row.sequences * max(row.depth + row.generate, 256)),
    )
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return statistics.fmean(line["speed_tg"] for line in lines)


def time_second_peer(options: argparse.Namespace, row: Row, model: Path, settings: str) -> float:
    """ik_llama.cpp has no -d, but a kind of test that decodes after a prompt."""
    test: tuple[object, ...] = ("-p", row.prompt, "-n", row.generate)
    if row.depth:
        test = ("-p", 0, "-n", 0, "-gp", f"{row.depth},{row.generate}")
    output, _ = run(
        *(options.ik_llama_bench, "-m", model, "-t", options.threads, *settings.split()),
        *("-o", "json", "-r", options.repeats, *test),
    )
    return float(json.loads(output[output.index("[\n") :])[0]["avg_ts"])


def rows_of(table: dict[str, Any], groups: dict[str, list[str]]) -> list[Row]:
    return [
        Row(**fields | {"model": model})
        for fields in table["rows"]
        for model in groups.get(fields["model"], [fields["model"]])
    ]


def configuration_of(name: str) -> dict[str, Any]:
    """A model's name is a file of shapes/, perhaps @ and its layers, then a dash and a type."""
    shape, _, layers = name.rpartition("-")[0].partition("@")
    config: dict[str, Any] = json.loads((HERE / "shapes" / f"{shape}.json").read_text())
    if layers:
        text = config.get("text_config", config)
        text["num_hidden_layers"] = int(layers)
        for key in text.keys() & {"layer_types", "hybrid_override_pattern"}:
            text[key] = text[key][: int(layers)]
    return config


def generate_if_missing(options: argparse.Namespace, name: str) -> None:
    path = options.models / f"{name}.gguf"
    if not path.is_file():
        options.models.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".json").write_text(json.dumps(configuration_of(name)))
        run(options.generate_model, path.with_suffix(".json"), path, name.rpartition("-")[2])


def measure(options: argparse.Namespace, row: Row, table: dict[str, Any]) -> Result:
    """Take turns, so that a machine whose speed drifts treats both programs alike."""
    model = options.models / f"{row.model}.gguf"
    description = json.loads(run(options.host, "inspect", model, "--json")[0])

    ours: list[tuple[float, int]] = []
    tried = table["peer_settings"] + (table.get("prefill_settings", []) if row.prompt else [])
    peer: dict[str, list[float]] = {settings: [] for settings in tried}
    has_second = options.ik_llama_bench and row.sequences is None
    second_peer: dict[str, list[float]] = {each: [] for each in IK_SETTINGS if has_second}
    bandwidths: list[float] = [options.bandwidth] if options.bandwidth else []
    for _ in range(options.rounds):
        ours.append(time_ours(options, row, model))
        for settings, speeds in peer.items():
            speeds.append(time_peer(options, row, model, settings))
        for settings, speeds in second_peer.items():
            speeds.append(time_second_peer(options, row, model, settings))
        if row.generate and not options.bandwidth and not table.get("gpu"):
            bandwidths.append(float(run(options.read_bandwidth, options.threads)[0]))

    best = max(peer, key=lambda settings: statistics.median(peer[settings]))
    return Result(
        row,
        footprint_of(description, model.stat().st_size),
        ours=statistics.median(speed for speed, _ in ours),
        peer=statistics.median(peer[best]),
        peer_settings=best,
        peak_memory=max(peak for _, peak in ours),
        bandwidth=statistics.median(bandwidths) * 1e9 if bandwidths else None,
        second_peer=max(map(statistics.median, second_peer.values()), default=None),
    )


HEADINGS = (
    *("Test", "Backplane, tokens/s", "llama.cpp, tokens/s", "Its settings"),
    *("Ratio", "Target", "Met", "ik_llama.cpp, tokens/s", "Lead / goal"),
    *("Share of read bandwidth", "Peak memory / bound, MiB"),
)


def goal_cell(result: Result) -> str:
    if result.row.goal is None:
        return ""
    is_met = result.lead >= result.row.goal or result.is_saturated
    return f"{result.lead:.2f} / {result.row.goal:.2f}" + ("" if is_met else " **short**")


def cells(result: Result) -> Sequence[str]:
    share, bandwidth = result.bandwidth_share, result.bandwidth
    bound = result.footprint.memory_bound(result.row)
    return (
        result.row.name,
        f"{result.ours:.1f}",
        f"{result.peer:.1f}",
        f"`{result.peer_settings}`",
        f"{result.ours / result.peer:.2f}",
        f"{result.row.target:.2f}",
        "yes" if result.is_fast_enough else "**no**",
        f"{result.second_peer:.1f}" if result.second_peer else "",
        goal_cell(result),
        f"{share:.0%} of {bandwidth / 1e9:.1f} GB/s" if share and bandwidth else "",
        f"{result.peak_memory / MIB:.0f} / {bound / MIB:.0f}"
        + ("" if result.is_small_enough else " **over**"),
    )


def print_line(line: Sequence[str]) -> None:
    print("|", " | ".join(line), "|", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_options(tables: dict[str, Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("table", choices=tables, help="the table of targets.toml to measure")
    add("--llama-bench", type=Path, required=True)
    add("--llama-batched-bench", type=Path, help="default: beside llama-bench")
    add("--ik-llama-bench", type=Path, help="ik_llama.cpp's, as a second peer on the CPU")
    add("--models", type=Path, required=True, help="a folder of files such as 1b-q4_0.gguf")
    add("--generate-model", type=Path, default=BUILD / "test/bin/generate-model")
    add("--host", type=Path, default=BUILD / "bin/host")
    add("--read-bandwidth", type=Path, default=BUILD / "test/bin/read-bandwidth")
    add("--bandwidth", type=float, help="read bandwidth in GB/s; measured only for CPUs")
    add("--filter", action="append", help="only the rows whose names contain this (repeatable)")
    add("--device", help="default: the table's")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=positive, default=3, help="turns for each program; the median counts")
    add("--repeats", type=positive, default=2, help="timings in each turn")
    options = parser.parse_args()
    options.device = options.device or tables[options.table]["device"]
    if not options.llama_batched_bench:
        options.llama_batched_bench = options.llama_bench.with_name("llama-batched-bench")
    return options


def main() -> int:
    tables = tomllib.loads((HERE / "targets.toml").read_text())
    groups = tables.pop("groups")
    options = parse_options(tables)
    table = tables[options.table]
    every_row = rows_of(table, groups)
    rows = [row for row in every_row if any(text in row.name for text in options.filter or [""])]
    if not rows:
        sys.exit("--filter matches none of:\n" + "\n".join(row.name for row in every_row))
    for row in rows:
        generate_if_missing(options, row.model)

    print_line(HEADINGS)
    print_line(["---"] * len(HEADINGS))
    results = []
    for row in rows:
        results.append(measure(options, row, table))
        print_line(cells(results[-1]))
    return 0 if all(result.is_fast_enough and result.is_small_enough for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
