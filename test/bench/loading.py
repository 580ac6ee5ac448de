#!/usr/bin/env python3
"""Time the first token beside llama.cpp, and loading and tokenizing at ten times the size.

Prints Markdown tables, and exits with 1 if a row misses its target.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from compare import BUILD, print_line, run

PROMPT = "Once upon a time"

# Quadratic time gives 10 here. Caches and a heap's logarithm give a little more than 1.
LINEAR = 2.0

WORDS = ["the ", "Model ", "naïve ", "12345", ", ", "\n", "中文", "they'll ", "    ", "🦙"]
TEXTS: dict[str, Callable[[int], str]] = {
    "prose": lambda size: "".join(random.Random(1).choices(WORDS, k=size // 5)),
    "one word": lambda size: "a" * size,
    "spaces": lambda size: " " * size,
    "combining marks": lambda size: "a" + "\u0301\u0323" * (size // 4),
}


def seconds_of(*command: object) -> float:
    start = time.perf_counter()
    run(*command)
    return time.perf_counter() - start


def medians(rounds: int, measures: Sequence[Callable[[], float]]) -> list[float]:
    """Take turns, after a round that only warms the files."""
    results = [[measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


def first_token_command(options: argparse.Namespace, model: Path) -> list[object]:
    choices = ["-p", PROMPT, "-n", 1, "-c", 256, "-t", options.threads, "-dev", "none", "--json"]
    return [options.host, "run", "-m", model, *choices]


def compare_first_token(options: argparse.Namespace) -> bool:
    """Time whole processes. llama-bench does the same work, less the tokenizing."""
    ours = first_token_command(options, options.large)
    tokens = len(json.loads(run(*ours)[0])["prompt_tokens"])
    theirs = [options.llama_bench, "-m", options.large, "-p", tokens, "-n", 0, "-r", 1]
    theirs += ["-t", options.threads, "-ngl", 0, "--no-warmup"]
    host, peer = medians(options.rounds, [partial(seconds_of, *ours), partial(seconds_of, *theirs)])
    print_line(["First token", "host, s", "llama.cpp, s", "Met"])
    print_line(["---"] * 4)
    print_line([options.large.name, f"{host:.3f}", f"{peer:.3f}", "yes" if host <= peer else "NO"])
    return host <= peer


def report_growth(name: str, sizes: Sequence[int], seconds: Sequence[float]) -> bool:
    growth = seconds[1] / seconds[0] / (sizes[1] / sizes[0])
    cells = [f"{size / 1e6:.1f} MB in {s:.3f} s" for size, s in zip(sizes, seconds, strict=True)]
    print_line([name, *cells, f"{growth:.2f}", "yes" if growth <= LINEAR else "NO"])
    return growth <= LINEAR


def load_seconds(options: argparse.Namespace, model: Path) -> float:
    output, _ = run(*first_token_command(options, model))
    return float(json.loads(output)["timings"]["load_ms"]) / 1000


def measure_loading(options: argparse.Namespace) -> bool:
    models = [options.small, options.large]
    seconds = medians(options.rounds, [partial(load_seconds, options, model) for model in models])
    return report_growth("load", [model.stat().st_size for model in models], seconds)


def measure_tokenizing(options: argparse.Namespace, vocabulary: Path, kind: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, str(size)) for size in (0, 400_000, 4_000_000)}
        for size, path in paths.items():
            path.write_bytes(TEXTS[kind](size).encode())
        command = [options.host, "tokenize", "-m", vocabulary, "-f"]
        measures = [partial(seconds_of, *command, path) for path in paths.values()]
        start_up, *seconds = medians(options.rounds, measures)
        sizes = [path.stat().st_size for path in paths.values()][1:]
    return report_growth(f"{vocabulary.name}, {kind}", sizes, [s - start_up for s in seconds])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Path, help="a GGUF file")
    parser.add_argument("large", type=Path, help="one of the same type and ten times the size")
    parser.add_argument("vocabularies", type=Path, nargs="*", help="models to tokenize with")
    parser.add_argument("--host", type=Path, default=BUILD / "bin" / "host")
    parser.add_argument("--llama-bench", type=Path, default="llama-bench")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    met = [compare_first_token(options)]
    print()
    print_line(["Work", "Small", "Large", "Growth of the time for a byte", "Met"])
    print_line(["---"] * 5)
    met.append(measure_loading(options))
    for vocabulary in options.vocabularies:
        met += [measure_tokenizing(options, vocabulary, kind) for kind in TEXTS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
