"""2,000 connections, of which 500 stream and the rest are idle or crawl: no error, no one else's
text, flat memory, and /health within 100 ms.

The cache is small, so that requests also wait, are preempted and evict each other's prefixes.
"""

import argparse
import asyncio
import http.client
import json
import random
import re
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, closing
from pathlib import Path

from harness import DATA, MAX_FILES, STORIES, Server, wait_until

STREAMS = 500
IDLERS = 750
CRAWLERS = 750
TOKENS = 150
MAX_HEALTH_SECONDS = 0.1
MAX_GROWTH = 0.05  # of the resident memory, from the first half of the run to the second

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


def http_request(body: dict) -> bytes:
    text = json.dumps(body)
    return f"POST /v1/completions HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


async def read_body(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Yields each chunk of a successful response, or all of one that has no chunks."""
    head = await reader.readuntil(b"\r\n\r\n")
    if not head.startswith(b"HTTP/1.1 200"):
        raise AssertionError(head + await reader.read(1000))
    if length := re.search(rb"Content-Length: (\d+)", head):
        yield await reader.readexactly(int(length[1]))
        return
    while size := int(await reader.readline(), 16):
        yield (await reader.readexactly(size + 2))[:-2]
    await reader.readline()


async def read_tokens(reader: asyncio.StreamReader) -> AsyncIterator[str]:
    async for piece in read_body(reader):
        for line in piece.splitlines():
            if line not in (b"", b"data: [DONE]"):
                choice = json.loads(line.removeprefix(b"data: "))["choices"][0]
                for token in (choice["logprobs"] or {"tokens": []})["tokens"]:
                    yield token


class Clients:
    """Each method is one client, which connects again whenever its connection has ended."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.counts: Counter[str] = Counter()
        self.alone = {
            prompt: server.call("/v1/completions", request(prompt))[1]["choices"][0]["logprobs"]
            for prompt in PROMPTS
        }

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[tuple[asyncio.StreamReader, asyncio.StreamWriter]]:
        reader, writer = await asyncio.open_connection(self.server.host, self.server.port)
        with closing(writer):
            yield reader, writer

    async def take_answer(self, reader: asyncio.StreamReader, prompt: str, wanted: int) -> None:
        """Leaves the rest unread, if fewer tokens are wanted than a whole answer has."""
        tokens = []
        async for token in read_tokens(reader):
            tokens.append(token)
            if len(tokens) == wanted < TOKENS:
                break
        if len(tokens) != wanted:
            raise AssertionError(f"{len(tokens)} tokens came instead of {wanted}")
        self.counts[check(tokens, self.alone[prompt])] += 1

    async def stream(self, chance: random.Random) -> None:
        while True:
            async with self.connection() as (reader, writer):
                for wanted in [TOKENS] * chance.randrange(4) + [chance.randrange(1, TOKENS)]:
                    prompt = chance.choice(PROMPTS)
                    writer.write(http_request(request(prompt, stream=True)))
                    await self.take_answer(reader, prompt, wanted)
                    self.counts["streamed" if wanted == TOKENS else "left"] += 1

    async def idle(self, _chance: random.Random) -> None:
        while True:
            async with self.connection() as (reader, _):
                if unasked := await reader.read():
                    raise AssertionError(f"an idle connection got {unasked!r}")
                self.counts["idled out"] += 1

    async def crawl(self, chance: random.Random) -> None:
        """Sends a little each second. A few requests are whole in time, and the rest get 408."""
        while True:
            async with self.connection() as (reader, writer):
                prompt = chance.choice(PROMPTS)
                data = http_request(request(prompt))
                is_in_time = chance.random() < 0.05
                step = len(data) // 10 if is_in_time else chance.choice([1, 3])
                for start in range(0, len(data) if is_in_time else 25 * step, step):
                    await asyncio.sleep(chance.uniform(0.5, 1.5))
                    writer.write(data[start : start + step])
                if is_in_time:
                    await self.take_answer(reader, prompt, TOKENS)
                elif not (answer := await reader.read()).startswith(b"HTTP/1.1 408"):
                    raise AssertionError(f"a request that never ended got {answer!r}")
                self.counts["crawled" if is_in_time else "timed out"] += 1

    async def run(self, seconds: float) -> list[int]:
        """Returns the server's resident bytes after each tenth of the time."""
        kinds = [self.stream] * STREAMS + [self.idle] * IDLERS + [self.crawl] * CRAWLERS
        sizes = []
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(kind(random.Random(seed))) for seed, kind in enumerate(kinds)
            ]
            for _ in range(10):
                await asyncio.sleep(seconds / 10)
                sizes.append(resident_bytes(self.server))
            for task in tasks:
                task.cancel()
        return sizes


def time_health(host: str, port: int, seconds: float) -> list[float]:
    """Runs in a process of its own, so that it times the server and not the other clients."""
    times = []
    deadline = time.monotonic() + seconds
    while (start := time.monotonic()) < deadline:
        with closing(http.client.HTTPConnection(host, port, timeout=60)) as connection:
            connection.request("GET", "/health")
            if (status := connection.getresponse().status) != 200:
                raise AssertionError(f"/health gave {status}")
        times.append(time.monotonic() - start)
        time.sleep(0.1)
    return sorted(times)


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
    if MAX_FILES < 4096:
        print("Test skipped: the hard limit on open files is below 4,096")
        return 0

    with (
        Server("-c", "512", "--cache-tokens", "65536", model=STORIES) as server,
        ProcessPoolExecutor(1) as pool,
    ):
        clients = Clients(server)
        health = pool.submit(time_health, server.host, server.port, seconds)
        sizes = asyncio.run(clients.run(seconds))
        times = health.result()
        wait_until(lambda: server.metric("held_tokens") == 0)
        print(dict(clients.counts))
        for name in ("generated_tokens_total", "cached_tokens_total", "preemptions_total"):
            print(name, int(server.metric(name)))

    print("resident MiB:", *(f"{size / (1 << 20):.1f}" for size in sizes))
    print(f"/health, ms: median {times[len(times) // 2] * 1e3:.1f}, longest {times[-1] * 1e3:.1f}")
    is_flat = max(sizes[5:]) <= (1 + MAX_GROWTH) * max(sizes[:5])
    return 0 if is_flat and times[-1] <= MAX_HEALTH_SECONDS and clients.counts["streamed"] else 1


if __name__ == "__main__":
    sys.exit(main())
