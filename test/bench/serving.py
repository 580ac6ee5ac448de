#!/usr/bin/env python3
"""Put `host serve`, and llama-server if it is named, under the same loads; print a Markdown table.

A load is CLIENTSxPROMPT/ANSWER[:SAMPLING], such as 32x128/64:presence. All clients ask at once and
stream, and the figure is generated tokens over the whole time. SAMPLING is greedy, presence, top-p
or schema; such a load is also run with the default sampling, and compared with that. A load of one
client is compared with `host bench`. The names 8b, 1b and fp8 stand for the loads of those models.

Exits with 1 if a load misses its target, or runs at less than 1.2 times llama-server's speed.
It needs only Python's standard library.
"""

import argparse
import http.client
import io
import json
import random
import re
import resource
import selectors
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[2] / "build"
LOOPBACK = "127.0.0.1"
LEAD_OVER_PEER = 1.2
SILENCE_SECONDS = 600

# Lower ids are control tokens and bytes in many vocabularies.
FIRST_PROMPT_ID = 300

# No answer is long enough to complete this document, so each runs to its full length.
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer"},
    "role": {"enum": ["author", "editor", "reader"]},
}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": PERSON,
        "required": list(PERSON),
        "additionalProperties": False,
    },
}
SAMPLINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "greedy": {"temperature": 0},
    "presence": {"presence_penalty": 1.5},
    "top-p": {"top_k": 0, "top_p": 0.95},
    "schema": {"json_schema": SCHEMA},
}

# A target below 1 is a share of what the load is compared with. Any other is in tokens a second,
# and holds on an H100.
TARGETS: dict[str, dict[str, float]] = {
    "8b": {
        "1x128/512": 0.97,
        "1x128/512:presence": 0.97,
        "1x128/64:top-p": 0.93,
        "32x128/256": 7500,
        "32x128/64:presence": 0.95,
        "32x128/8:top-p": 0.90,
        "32x128/256:schema": 0.90,
        "64x128/128": 9000,
        "256x128/128": 11500,
        "64x2048/128": 1500,
    },
    "1b": {"1x128/1024": 0.95, "1x128/1024:presence": 0.95},
    "fp8": {"512x128/128": 22000},
}


class LoadError(Exception):
    """A server did not give what a load asked for."""


@dataclass(frozen=True)
class Load:
    clients: int
    prompt: int
    generate: int
    sampling: str = "default"

    def __str__(self) -> str:
        suffix = "" if self.sampling == "default" else f":{self.sampling}"
        return f"{self.clients}x{self.prompt}/{self.generate}{suffix}"

    @property
    def with_default_sampling(self) -> "Load":
        return replace(self, sampling="default")

    @property
    def target(self) -> float | None:
        return next((each[str(self)] for each in TARGETS.values() if str(self) in each), None)


@dataclass(frozen=True)
class Result:
    tokens_per_second: float  # generated, from the first request to the last token
    median_wait: float  # for the first token, in seconds
    longest_wait: float
    client_busy: float  # the share of the time in which this script computed


def parse_loads(text: str) -> list[Load]:
    loads = []
    for word in text.split(","):
        for name in TARGETS.get(word, [word]):
            match = re.fullmatch(rf"(\d+)x(\d+)/(\d+)(?::({'|'.join(SAMPLINGS)}))?", name)
            if not match:
                raise argparse.ArgumentTypeError(f"'{name}' is not like 32x128/64:presence")
            load = Load(int(match[1]), int(match[2]), int(match[3]), match[4] or "default")
            loads += [load.with_default_sampling, load]
    return list(dict.fromkeys(loads))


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
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(words, stdout=log, stderr=log) as process,
    ):
        try:
            while process.poll() is None and not is_healthy(port):
                time.sleep(0.1)
            if process.poll() is None:
                yield port
        finally:
            status = process.poll()
            process.terminate()
            if status is not None:
                log.seek(0)
                sys.exit(f"{shlex.join(words)} ended with {status}:\n{log.read()[-2000:]}")


def request_bytes(load: Load, prompt: list[int], seed: int) -> bytes:
    fields = {
        "prompt": prompt,
        "max_tokens": load.generate,
        "ignore_eos": True,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body = json.dumps(fields | SAMPLINGS[load.sampling])
    return (
        f"POST /v1/completions HTTP/1.1\r\nHost: {LOOPBACK}\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


class Answer:
    """The bytes of one response. They are parsed only after the clock has stopped."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.first_token = 0.0

    def makefile(self, _mode: str) -> io.BytesIO:
        """Lets http.client read the bytes as it reads a socket."""
        return io.BytesIO(self.data)

    def check(self, count: int) -> None:
        response = http.client.HTTPResponse(self)  # type: ignore[arg-type]
        try:
            response.begin()
            body = response.read()
        except (http.client.HTTPException, ConnectionError) as error:
            raise LoadError(f"the response broke off after {bytes(self.data[-300:])!r}") from error
        events = [line for line in body.splitlines() if line.startswith(b"data: {")]
        last = json.loads(events[-1].removeprefix(b"data: ")) if events else {}
        if (last.get("usage") or {}).get("completion_tokens") != count:
            raise LoadError(f"an answer of {count} tokens ended with {body[-300:]!r}")


def drive(port: int, requests: Sequence[bytes], count: int) -> Result:
    """Sends all requests at once. One thread only collects bytes, and one read takes all that a
    connection has, so the client cannot fall behind however fast the tokens come."""
    answers = [Answer() for _ in requests]
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        connections = [
            stack.enter_context(socket.create_connection((LOOPBACK, port))) for _ in requests
        ]
        for connection, answer in zip(connections, answers, strict=True):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ, (connection, answer))

        start = end = time.perf_counter()
        busy_before = time.process_time()
        for connection, request in zip(connections, requests, strict=True):
            connection.sendall(request)
        while selector.get_map():
            ready = selector.select(SILENCE_SECONDS)
            if not ready:
                raise LoadError(f"the server was silent for {SILENCE_SECONDS} s")
            now = time.perf_counter()
            for key, _ in ready:
                connection, answer = key.data
                if data := connection.recv(1 << 16):
                    answer.data += data
                    end = now
                    if not answer.first_token and b"data: {" in answer.data:
                        answer.first_token = now - start
                else:
                    selector.unregister(connection)
        busy = time.process_time() - busy_before

    for answer in answers:
        answer.check(count)
    waits = [answer.first_token for answer in answers]
    seconds = end - start
    return Result(
        len(answers) * count / seconds, statistics.median(waits), max(waits), busy / seconds
    )


def measure(
    name: str, command: Sequence[str], loads: Sequence[Load], options: argparse.Namespace
) -> dict[Load, Result]:
    """Returns the median round of each load that did not fail. No two prompts are the same."""
    chance = random.Random(1)
    ids = range(min(FIRST_PROMPT_ID, options.vocabulary // 2), options.vocabulary)
    rounds: dict[Load, list[Result]] = {load: [] for load in loads}

    def run(load: Load) -> Result:
        prompts = [chance.choices(ids, k=load.prompt) for _ in range(load.clients)]
        requests = [request_bytes(load, prompt, seed) for seed, prompt in enumerate(prompts, 1)]
        return drive(port, requests, load.generate)

    with serving(command) as port:
        # The loads take turns, so that a drift in the machine's speed reaches all alike.
        for number in range(options.rounds):
            for load in list(rounds):
                try:
                    if number == 0:
                        run(replace(load, prompt=min(load.prompt, 16), generate=4))
                    rounds[load].append(run(load))
                    speed = rounds[load][-1].tokens_per_second
                    print(f"{name} {load}: {speed:.1f}", file=sys.stderr)
                except (LoadError, ConnectionError) as error:
                    print(f"{name} {load} failed: {error}", file=sys.stderr)
                    del rounds[load]
    return {
        load: sorted(results, key=lambda result: result.tokens_per_second)[len(results) // 2]
        for load, results in rounds.items()
    }


def measure_peer(loads: Sequence[Load], options: argparse.Namespace) -> dict[Load, Result]:
    """llama-server has a slot for each client, so it starts again for each number of them."""
    results: dict[Load, Result] = {}
    for clients in dict.fromkeys(load.clients for load in loads):
        group = [load for load in loads if load.clients == clients]
        context = 2 * max(load.prompt + load.generate for load in group)
        command = [options.llama_server, *model_flags(options), "-np", str(clients)]
        command += ["-c", str(clients * context), *shlex.split(options.llama_flags)]
        results |= measure("llama-server", command, group, options)
    return results


def add_server_options(parser: argparse.ArgumentParser) -> None:
    """Adds what own_command reads, and the peer."""
    add = parser.add_argument
    add("--host", default=str(BUILD / "bin/host"))
    add("--device", help="ours, such as cuda0 or cpu-avx2")
    add("--threads", type=int)
    add("--flags", default="", help="more flags for `host`")
    add("--llama-server", metavar="PATH")


def model_flags(options: argparse.Namespace) -> list[str]:
    return ["-m", options.model, *(["-t", str(options.threads)] if options.threads else [])]


def own_command(name: str, options: argparse.Namespace) -> list[str]:
    device = ["-dev", options.device] if options.device else []
    plain = ["--set", "speculation.enabled=false"]  # drafts would flatter a model that repeats
    return [options.host, name, *model_flags(options), *device, *plain, *shlex.split(options.flags)]


def bench_speed(load: Load, options: argparse.Namespace) -> float:
    test = ["-p", "0", "-n", load.generate, "-d", load.prompt, "-r", options.rounds, "--json"]
    printed = subprocess.check_output([*own_command("bench", options), *map(str, test)])
    return float(json.loads(printed)[0]["avg_ts"])


def table_row(
    load: Load,
    ours: dict[Load, Result],
    peer: Result | None,
    bench: float | None,
    is_h100: bool,
) -> tuple[list[str], bool]:
    """Returns the cells of a load, and whether it meets its targets."""
    if load not in ours:
        return [str(load), "failed", *[""] * 6, "no"], False
    result = ours[load]
    speed = result.tokens_per_second
    base, base_name = bench, "`bench`"
    if load.sampling != "default" and load.with_default_sampling in ours:
        base, base_name = ours[load.with_default_sampling].tokens_per_second, "the default"

    target, holds = "", True
    if load.target and load.target < 1 and base:
        target, holds = f"{load.target:.0%}", speed >= load.target * base
    elif load.target and load.target >= 1 and is_h100:
        target, holds = f"{load.target:,}", speed >= load.target
    lead = speed / peer.tokens_per_second if peer else None
    holds &= lead is None or lead >= LEAD_OVER_PEER
    cells = [
        str(load),
        f"{speed:,.1f}",
        f"{speed / base:.1%} of {base_name}" if base else "",
        f"{result.median_wait:.3f}; {result.longest_wait:.3f}",
        f"{result.client_busy:.0%}",
        f"{peer.tokens_per_second:,.1f}; {peer.median_wait:.3f}" if peer else "",
        f"{lead:.2f}" if lead else "",
        target,
        "yes" if holds else "no",
    ]
    return cells, holds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--loads", type=parse_loads, default="8b", help="with commas (default: 8b)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--h100", action="store_true", help="judge tokens a second too")
    parser.add_argument("--no-bench", action="store_true", help="do not run `host bench`")
    add_server_options(parser)
    parser.add_argument("--serve-flags", default="", help="more flags for `host serve` alone")
    parser.add_argument("--llama-flags", default="", help="on a GPU: '-bs -fa on -ub 2048'")
    parser.add_argument("--vocabulary", type=int, default=30000, help="prompts have lower ids")
    options = parser.parse_args()

    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    loads: list[Load] = options.loads
    benches = {
        load: bench_speed(load, options)
        for load in loads
        if load.clients == 1 and load.sampling == "default" and not options.no_bench
    }
    command = own_command("serve", options) + shlex.split(options.serve_flags)
    ours = measure("Backplane", command, loads, options)
    peers = measure_peer(loads, options) if options.llama_server else {}

    print(
        "| Load | Tokens a second | Share | First token: median; longest (s) | Client busy "
        "| llama-server; its first token | Ratio | Target | Met |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    rows = [
        table_row(each, ours, peers.get(each), benches.get(each), options.h100) for each in loads
    ]
    for cells, _ in rows:
        print("|", " | ".join(cells), "|")
    return 0 if all(holds for _, holds in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
