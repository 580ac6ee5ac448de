#!/usr/bin/env python3
"""Put `host serve` and llama-server in turn under the same clients, and print a Markdown table.

Exits with 1 if our total speed is below 1.2 times llama-server's, or our first tokens come later.
"""

import argparse
import http.client
import json
import random
import shlex
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

BUILD = Path(__file__).resolve().parents[2] / "build"
LOOPBACK = "127.0.0.1"
TARGET = 1.2

# Ordinary tokens in any vocabulary of a size worth measuring.
PROMPT_IDS = range(300, 30000)


@dataclass(frozen=True)
class Load:
    clients: int
    prompt: int
    generate: int


@dataclass(frozen=True)
class Result:
    tokens_per_second: float  # generated, from the first request to the last token
    median_wait: float  # for the first token, in seconds
    longest_wait: float


def is_healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


@contextmanager
def serving(command: Sequence[str]) -> Iterator[int]:
    """Runs a server on a free port, which it yields."""
    with socket.create_server((LOOPBACK, 0)) as placeholder:
        port = placeholder.getsockname()[1]
    words = [*command, "--host", LOOPBACK, "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    sys.exit(f"{shlex.join(words)} ended with status {process.returncode}")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def ask(port: int, prompt: list[int], count: int) -> float:
    """Streams an answer of `count` tokens, and returns the time to the first."""
    body = {
        "prompt": prompt,
        "max_tokens": count,
        "ignore_eos": True,
        "seed": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    start = time.perf_counter()
    with closing(http.client.HTTPConnection(LOOPBACK, port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        lines = connection.getresponse()
        events = [(time.perf_counter(), line) for line in lines if line.startswith(b"data: {")]
    last = json.loads(events[-1][1].removeprefix(b"data: ")) if events else {}
    if last.get("usage", {}).get("completion_tokens") != count:
        raise RuntimeError(f"an answer of {count} tokens ended with {last}")
    return events[0][0] - start


def measure(command: Sequence[str], load: Load) -> Result:
    """All clients ask at once, with prompts that share nothing."""
    chance = random.Random(1)
    warm_up, *prompts = (chance.sample(PROMPT_IDS, load.prompt) for _ in range(1 + load.clients))
    with serving(command) as port, ThreadPoolExecutor(load.clients) as pool:
        ask(port, warm_up[:8], 2)
        start = time.perf_counter()
        waits = list(pool.map(lambda prompt: ask(port, prompt, load.generate), prompts))
        seconds = time.perf_counter() - start
    return Result(load.clients * load.generate / seconds, statistics.median(waits), max(waits))


def median_of(results: Sequence[Result]) -> Result:
    return Result(
        statistics.median(result.tokens_per_second for result in results),
        statistics.median(result.median_wait for result in results),
        statistics.median(result.longest_wait for result in results),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--llama-flags", default="", help="more flags for llama-server")
    parser.add_argument("--host", default=str(BUILD / "bin/host"))
    parser.add_argument("--device", default="none", help="ours, such as cpu-avx2")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128, help="tokens of each prompt")
    parser.add_argument("--generate", type=int, default=64, help="tokens of each answer")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    load = Load(options.clients, options.prompt, options.generate)
    context = 2 * (load.prompt + load.generate)
    common = ["-m", options.model, "-t", str(options.threads)]
    slots = ["-np", str(load.clients), "-c", str(context * load.clients)]
    own = ["-c", str(context), "-dev", options.device, "--set", "speculation.enabled=false"]
    commands = {
        "Backplane": [options.host, "serve", *common, *own],
        "llama-server": [options.llama_server, *common, *slots, *shlex.split(options.llama_flags)],
    }
    rounds = [[measure(each, load) for each in commands.values()] for _ in range(options.rounds)]
    ours, theirs = (median_of(results) for results in zip(*rounds, strict=True))

    print("| Server | Tokens a second | First token, median (s) | First token, longest (s) |")
    print("|---|--:|--:|--:|")
    for name, result in zip(commands, (ours, theirs), strict=True):
        waits = f"{result.median_wait:.2f} | {result.longest_wait:.2f}"
        print(f"| {name} | {result.tokens_per_second:.1f} | {waits} |")
    ratio = ours.tokens_per_second / theirs.tokens_per_second
    print(f"\nRatio {ratio:.2f}, against a target of {TARGET}")
    is_prompt = ours.median_wait <= theirs.median_wait and ours.longest_wait <= theirs.longest_wait
    return 0 if ratio >= TARGET and is_prompt else 1


if __name__ == "__main__":
    sys.exit(main())
