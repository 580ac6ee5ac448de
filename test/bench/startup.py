#!/usr/bin/env python3
"""Time the start of `host`: the listing of devices, and the first token beside llama.cpp's.

Exits with 1 if the listing on a machine without a GPU takes more than 15 ms, or if the first token
comes later than llama.cpp's.
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent.parent / "build"
LISTING_TARGET_MS = 15.0
PROMPT = "Once upon a time"

Command = Sequence[str]


def run(command: Command) -> tuple[bytes, float]:
    """Return a program's standard output, and the milliseconds from its start to the last byte.

    What it does after that, such as freeing a model, does not count.
    """
    start = last_byte = time.perf_counter()
    try:
        process = subprocess.Popen(
            command,
            bufsize=0,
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


def time_to_exit(command: Command) -> float:
    start = time.perf_counter()
    run(command)
    return 1000 * (time.perf_counter() - start)


def report(name: str, times: Sequence[float]) -> float:
    """Print a row, and return the median of all runs but the first, which fills the caches."""
    median = statistics.median(times[1:])
    print(f"| {name} | {times[0]:.1f} | {median:.1f} | {min(times):.1f} |")
    return median


def listing_holds(host: str, repeats: int) -> bool:
    command = [host, "--list-devices"]
    median = report("`--list-devices`", [time_to_exit(command) for _ in range(repeats + 1)])
    devices = json.loads(run([*command, "--json"])[0])["devices"]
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
    holds = listing_holds(arguments.host, arguments.repeats)
    if arguments.model:
        holds &= first_token_holds(
            arguments.host, arguments.model, arguments.llama, arguments.repeats
        )
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
