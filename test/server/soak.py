"""64 clients at once, some of which leave early: no error, no one else's text, and flat memory.

The cache is small, so that requests also wait, step back and push each other's prefixes out.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import DATA, STORIES, Server, events, wait_until

CLIENTS = 64
TOKENS = 150

# glibc's caches of freed blocks, one for each thread, fill slowly and would pass for a leak.
NO_THREAD_CACHES = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
MOST_GROWTH = 1 << 20

# Batches add in other orders than one sequence alone, which can tip a choice as close as this.
TIE = 0.02

NAMES = ["Lily", "Tom", "Sue", "Max", "Anna", "Ben", "Mia", "Sam"]
THINGS = ["ball", "cat", "boat", "cake", "tree", "hat", "fish", "drum"]
OPENINGS = ["", "Once upon a time, there was a small town by a big lake. " * 4]
PROMPTS = [f"{o}{name} had a red {thing}." for o in OPENINGS for name in NAMES for thing in THINGS]


def request(prompt: str, **more: object) -> dict:
    fixed = {"max_tokens": TOKENS, "temperature": 0, "ignore_eos": True, "logprobs": 2}
    return {"prompt": prompt} | fixed | more


def check(tokens: list[str], alone: dict) -> str:
    """Compares with the answer that the same prompt got from an idle server."""
    for token, expected, best in zip(tokens, alone["tokens"], alone["top_logprobs"], strict=False):
        if token != expected:
            if best[expected] - best.get(token, -99) > TIE:
                raise AssertionError(f"{''.join(tokens)!r} is not {''.join(alone['tokens'])!r}")
            return "tipped"
    return "equal"


def client(server: Server, answers: dict, seed: int, deadline: float) -> Counter:
    chance = random.Random(seed)
    counts = Counter()
    while time.monotonic() < deadline:
        prompt = chance.choice(PROMPTS)
        kind = chance.choice(["whole", "streamed", "streamed", "left"])
        wanted = chance.randrange(TOKENS) if kind == "left" else TOKENS
        tokens = []
        if kind == "whole":
            answer = server.call("/v1/completions", request(prompt))[1]
            tokens = answer["choices"][0]["logprobs"]["tokens"]
        else:
            with server.open("/v1/completions", request(prompt, stream=True)) as response:
                for event in events(response):
                    tokens += event["choices"][0]["logprobs"]["tokens"]
                    if kind == "left" and len(tokens) >= wanted:
                        break
        if len(tokens) < wanted:
            raise AssertionError(f"{len(tokens)} tokens came instead of {wanted}")
        counts.update([kind, check(tokens, answers[prompt])])
    return counts


def resident_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    seconds = parser.parse_args().seconds
    if not (DATA and STORIES.exists()):
        print("Test skipped: BACKPLANE_TEST_DATA names no folder")
        return 0

    flags = ["-c", "512", "--cache-tokens", "8192"]
    with (
        Server(*flags, model=STORIES, environment=NO_THREAD_CACHES) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        answers = {
            prompt: server.call("/v1/completions", request(prompt))[1]["choices"][0]["logprobs"]
            for prompt in PROMPTS
        }
        deadline = time.monotonic() + seconds
        clients = [pool.submit(client, server, answers, seed, deadline) for seed in range(CLIENTS)]
        sizes = []
        for _ in range(10):
            time.sleep(seconds / 10)
            sizes.append(resident_bytes(server))
        print(dict(sum((each.result() for each in clients), Counter())))
        wait_until(lambda: server.metric("held_tokens") == 0)
        for name in ("generated_tokens_total", "cached_tokens_total", "preemptions_total"):
            print(name, int(server.metric(name)))

    print("resident MiB:", *(f"{size / (1 << 20):.1f}" for size in sizes))
    return 0 if max(sizes[5:]) - max(sizes[:5]) <= MOST_GROWTH else 1


if __name__ == "__main__":
    sys.exit(main())
