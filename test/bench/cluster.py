#!/usr/bin/env python3
"""Time one rank of one core, and two such ranks, in turn. Print a Markdown table.

Exits with 1 if two ranks prefill less than 1.6 times as fast as one, or decode less than 0.9 times.
With --memory, it instead holds each rank's peak memory against the weights that it uses.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from pathlib import Path

from compare import BUILD, MIB, print_line, run

TARGETS = {"prefill 512": 1.6, "decode": 0.9}
SPARE_MEMORY = 0.15  # of the model


def speeds(options: argparse.Namespace, ranks: int) -> list[float]:
    launcher = ["mpirun", "-n", ranks] if ranks > 1 else []
    output, _ = run(
        *(*launcher, options.host, "bench", "--json", "-m", options.model, "-t", 1),
        *("--device", options.device, "-p", 512, "-n", 64, "-r", 1),
        *(["--cluster"] if launcher else []),
    )
    return [row["avg_ts"] for row in json.loads(output)]


def compare_speeds(options: argparse.Namespace) -> bool:
    rounds = [(speeds(options, 1), speeds(options, 2)) for _ in range(options.rounds)]
    print_line(["Test", "One rank, tokens/s", "Two ranks, tokens/s", "Ratio", "Target"])
    print_line(["---"] * 5)
    is_met = True
    for index, (name, target) in enumerate(TARGETS.items()):
        one, two = (
            statistics.median(row[index] for row in rows) for rows in zip(*rounds, strict=True)
        )
        print_line([name, f"{one:.1f}", f"{two:.1f}", f"{two / one:.2f}", f"{target:.2f}"])
        is_met = is_met and two / one >= target
    return is_met


def used_weights(tensors: list[dict], first: int, end: int | None) -> int:
    """Of the layers from `first` to `end`, or to the output head."""
    names = {tensor["name"] for tensor in tensors}
    head = "output.weight" if "output.weight" in names else "token_embd.weight"

    def is_used(name: str) -> bool:
        if layer := re.match(r"blk\.(\d+)\.", name):
            return first <= int(layer[1]) and (end is None or int(layer[1]) < end)
        return (first == 0 and name == "token_embd.weight") or (end is None and name == head)

    return sum(tensor["bytes"] for tensor in tensors if is_used(tensor["name"]))


def compare_memory(options: argparse.Namespace) -> bool:
    tensors = json.loads(run(options.host, "inspect", options.model, "--json")[0])["tensors"]
    timed = ["sh", "-c", 'exec /usr/bin/time -f "peak ${PMIX_RANK:-$PMI_RANK} %M" "$@"', "sh"]
    command = ["mpirun", "-n", "2", *timed, options.host, "run", "--cluster", "-m", options.model]
    command += ["--device", options.device, "-c", "512", "-p", "a b c " * 30, "-n", "8"]
    log = subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=True
    ).stderr
    peaks = {int(rank): int(kib) << 10 for rank, kib in re.findall(r"peak (\d+) (\d+)", log)}
    firsts = [int(layer) for layer in re.findall(r"from layer (\d+)", log)]

    print_line(["Rank", "Its weights, MiB", "Peak memory, MiB", "Bound, MiB"])
    print_line(["---"] * 4)
    is_met = True
    for rank, (first, end) in enumerate(zip(firsts, [*firsts[1:], None], strict=True)):
        weights = used_weights(tensors, first, end)
        bound = weights + SPARE_MEMORY * options.model.stat().st_size
        print_line([str(rank), *(f"{size / MIB:.0f}" for size in (weights, peaks[rank], bound))])
        is_met = is_met and peaks[rank] <= bound
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--host", type=Path, default=BUILD / "bin/host")
    parser.add_argument("--device", default="none")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory", action="store_true", help="needs GNU time")
    options = parser.parse_args()
    return 0 if (compare_memory if options.memory else compare_speeds)(options) else 1


if __name__ == "__main__":
    sys.exit(main())
