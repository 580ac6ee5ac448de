#!/usr/bin/env python3
"""Time the start of `host`: the listing of devices, and the first token beside llama.cpp's.

The listing is also timed with Vulkan's drivers hidden, since a software rasterizer is one too.
Exits with 1 if a listing that finds only the CPU takes more than 15 ms, or if the first token comes
later than llama.cpp's.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent.parent / "build"
LISTING_TARGET_MS = 15.0
PROMPT = "Once upon a time"

NO_VULKAN_DRIVER = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(BUILD / "none.json"))

Command = Sequence[str]
Variables = Mapping[str, str]


def run(command: Command, variables: Variables | None = None) -> tuple[bytes, float]:
    """Return a program's standard output, and the milliseconds from its start to the last byte.

    What it does after that, such as freeing a model, does not count.
    """
    environment = {**os.environ, **variables} if variables else None
    start = last_byte = time.perf_counter()
    try:
        process = subprocess.Popen(
            command,
            bufsize=0,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    with process:
        assert process.stdout
        output = b""
        while piece := process.stdout.read(1 << 16):
            output += piece
            if piece.strip():
                last_byte = time.perf_counter()
    if process.returncode != 0 or not output.strip():
        sys.exit(f"no result, and status {process.returncode}, from: {shlex.join(command)}")
    return output, 1000 * (last_byte - start)


def time_to_exit(command: Command, variables: Variables) -> float:
    start = time.perf_counter()
    run(command, variables)
    return 1000 * (time.perf_counter() - start)


def report(name: str, times: Sequence[float]) -> float:
    """Print a row, and return the median of all runs but the first, which fills the caches."""
    median = statistics.median(times[1:])
    print(f"| {name} | {times[0]:.1f} | {median:.1f} | {min(times):.1f} |")
    return median


def listing_holds(name: str, host: str, variables: Variables, repeats: int) -> bool:
    command = [host, "--list-devices"]
    median = report(name, [time_to_exit(command, variables) for _ in range(repeats + 1)])
    devices = json.loads(run([*command, "--json"], variables)[0])["devices"]
    has_driver = any(device["kind"] != "cpu" for device in devices)
    return has_driver or median <= LISTING_TARGET_MS


def first_token_holds(host: str, model: str, peer: Command | None, repeats: int) -> bool:
    flags = ["-m", model, "-p", PROMPT, "-n", "1", "-c", "512", "--temp", "0"]
    commands = {"first token": [host, "run", *flags]}
    if peer:
        commands["first token, llama.cpp"] = [*peer, *flags]
    turns = [[run(command)[1] for command in commands.values()] for _ in range(repeats + 1)]
    medians = [report(name, [turn[i] for turn in turns]) for i, name in enumerate(commands)]
    return medians[0] <= medians[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default=str(BUILD / "bin/host"))
    parser.add_argument("--model", help="a small GGUF file; without it, only the listing is timed")
    parser.add_argument(
        "--llama",
        type=shlex.split,
        metavar="COMMAND",
        help='llama.cpp\'s program with its own flags, such as "llama-completion -no-cnv"',
    )
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.repeats < 1 or (arguments.llama and not arguments.model):
        parser.error("--repeats must be 1 or more, and --llama needs --model")

    print("| Milliseconds | First run | Median | Best |\n|---|---|---|---|")
    holds = listing_holds("`--list-devices`", arguments.host, {}, arguments.repeats)
    holds &= listing_holds(
        "`--list-devices`, no Vulkan driver", arguments.host, NO_VULKAN_DRIVER, arguments.repeats
    )
    if arguments.model:
        holds &= first_token_holds(
            arguments.host, arguments.model, arguments.llama, arguments.repeats
        )
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
