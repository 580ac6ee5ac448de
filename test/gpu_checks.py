#!/usr/bin/env python3
"""Check a GPU plugin on a real card. Exits with 1 if any check fails."""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parent.parent / "build"
MODEL = "models/stories260K-f32.gguf"
LAYERS = 6  # the model's five, and its output head
LOGPROB_TOLERANCE = 0.02
NEGLIGIBLE_DIVERGENCE = 0.005
PROMPTS = ("Once upon a time", "Tom and his dog", "The little bird was sad because", "One day, a")


class CheckFailed(Exception):
    pass


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise CheckFailed(problem)


@dataclass(frozen=True)
class Checks:
    host: Path
    plugin: Path
    device: str
    data: Path

    def call(self, *arguments: object, launcher: tuple[str, ...] = ()) -> dict[str, Any]:
        command = [*launcher, str(self.host), *map(str, arguments), "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0 and '"cases"' in done.stdout:
            cases = json.loads(done.stdout)["cases"]
            failures = [f"{c['name']}: {c['reason']}" for c in cases if c["status"] == "failed"]
            require(not failures, "\n".join([f"{len(failures)} cases fail", *failures[:20]]))
        require(done.returncode == 0, f"exit status {done.returncode}\n{done.stderr[-2000:]}")
        return json.loads(done.stdout or "{}")

    def generate(self, model: Path, prompt: str, *flags: object) -> dict[str, Any]:
        return self.call("run", "-m", model, "-p", prompt, "--temp", 0, "--ignore-eos", *flags)

    def conformance(self, plugin: Path, *settings: str, launcher: tuple[str, ...] = ()) -> str:
        flags = [f"--set={setting}" for setting in settings]
        result = self.call("check-plugin", plugin, *flags, launcher=launcher)
        require(result["unsupported"] == 0, f"{result['unsupported']} cases are unsupported")
        return f"{result['passed']} cases"

    def expected_text(self, devices: list[str], *flags: object) -> str:
        models = json.loads((self.data / "expected.json").read_text())["models"]
        expected = next(model for model in models if model["path"] == MODEL)
        result = self.generate(
            *(self.data / MODEL, expected["prompt"], "-n", len(expected["expected_ids"])),
            *("--logprobs", 5, "--device", self.device, *flags),
        )
        require(result["tokens"] == expected["expected_ids"], f"it wrote {result['text']!r}")
        require(sorted(result["devices"]) == sorted(devices), f"it ran on {result['devices']}")
        error = max(
            abs(ours["logprob"] - theirs["logprob"])
            for step, reference in zip(result["logprobs"], expected["top5"], strict=False)
            for ours, theirs in zip(step, reference, strict=True)
        )
        require(error <= LOGPROB_TOLERANCE, f"a log-probability is off by {error:.4f}")
        return f"log-probabilities within {error:.4f}"

    def mean_divergence(self, model: Path, reference: Path, device: str) -> float:
        """KL divergence, over the steps at which both runs have the same text before them."""
        divergences = []
        for prompt in PROMPTS:
            flags = ("-n", 100, "--logprobs", 1 << 20)
            exact = self.generate(reference, prompt, *flags, "--device", "none")
            ours = self.generate(model, prompt, *flags, "--device", device)
            for step, (p, q) in enumerate(zip(exact["logprobs"], ours["logprobs"], strict=True)):
                log_q = {entry["id"]: entry["logprob"] for entry in q}
                terms = (math.exp(e["logprob"]) * (e["logprob"] - log_q[e["id"]]) for e in p)
                divergences.append(sum(terms))
                if exact["tokens"][step] != ours["tokens"][step]:
                    break
        return sum(divergences) / len(divergences)

    def divergence(self, weight_type: str) -> str:
        """The reference has the quantized model's weights, as floats."""
        with tempfile.TemporaryDirectory() as folder:
            model, reference = Path(folder, "quantized.gguf"), Path(folder, "floats.gguf")
            self.call("quantize", self.data / MODEL, model, weight_type)
            self.call("quantize", model, reference, "F16")
            gpu = self.mean_divergence(model, reference, self.device)
            cpu = self.mean_divergence(model, reference, "none")
        figures = f"{gpu:.2e}, on the CPU {cpu:.2e}"
        require(gpu <= max(cpu, NEGLIGIBLE_DIVERGENCE), figures)
        return figures


def plan(checks: Checks, options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], str]]]:
    gpu = checks.device
    yield "conformance", partial(checks.conformance, checks.plugin)
    for plugin, *settings in options.variant:
        name = " ".join(["conformance of", plugin, *settings])
        yield name, partial(checks.conformance, Path(plugin), *settings)
    yield "text, all layers", partial(checks.expected_text, [gpu])
    yield "text, a token at a time", partial(checks.expected_text, [gpu], "-b", 1)
    yield "text, some layers", partial(checks.expected_text, ["cpu0", gpu], "-ngl", LAYERS // 2)
    yield "text, no layers", partial(checks.expected_text, ["cpu0"], "-ngl", 0)
    streaming = ("-ngl", 0, "--set", "stream_from=2")
    yield "text, streamed", partial(checks.expected_text, ["cpu0", gpu], *streaming)
    for weight_type in ("Q8_0", "Q4_0"):
        yield f"divergence at {weight_type}", partial(checks.divergence, weight_type)
    for tool in options.sanitize:
        launcher = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "3")
        launcher += ("--log-file", "/dev/stderr")
        yield f"sanitizer, {tool}", partial(checks.conformance, checks.plugin, launcher=launcher)


def attempt(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"passed  {name}: {check()}", flush=True)
    except CheckFailed as failure:
        print(f"FAILED  {name}: {failure}", flush=True)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help=f"the folder with expected.json and {MODEL}")
    add("--build", type=Path, default=BUILD)
    add("--plugin", default="cuda", help="its name; its first device is checked")
    add(
        "--variant",
        action="append",
        nargs="+",
        default=[],
        metavar=("FILE", "KEY=VALUE"),
        help="also check this build of the plugin, with these settings (repeatable)",
    )
    add("--sanitize", action="append", default=[], metavar="TOOL", help="such as memcheck")
    add("--jobs", type=int, default=4, help="checks to run at once")
    options = parser.parse_args()
    if options.sanitize and not shutil.which("compute-sanitizer"):
        sys.exit("--sanitize needs the CUDA Toolkit's compute-sanitizer on the PATH")

    plugin = options.build / f"lib/backplane/plugins/{options.plugin}.so"
    checks = Checks(options.build / "bin/host", plugin, f"{options.plugin}0", options.data)
    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(lambda entry: attempt(*entry), plan(checks, options)))
    print(f"{sum(outcomes)} passed, {outcomes.count(False)} failed")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
