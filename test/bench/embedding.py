#!/usr/bin/env python3
"""Measures how many texts of mixed lengths a second `host serve` embeds through HTTP.

It gives the same texts to llama-server, and to ONNX Runtime in this process, if they are named. The
latter needs the packages onnxruntime and tokenizers. The exit status is 1 if a target is missed.
"""

import argparse
import http.client
import json
import math
import random
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from serving import LOOPBACK, add_server_options, model_flags, own_command, serving

# Each is one token, both for published models and for those of generate-encoder.
WORDS = (
    "the of and to in is was for on as by at it he his an be or had are not but she her who we "
    "all one two new can may old day way man use get see now how its out up so no if my you do"
)

# Its attention costs the square of a whole step, so short steps suit a CPU and long ones a GPU.
LLAMA_FLAGS = [f"-np 32 -c 16384 -b {tokens} -ub {tokens}" for tokens in (512, 2048)]

Texts = Sequence[str]


def make_texts(options: argparse.Namespace, seed: int) -> list[str]:
    """Lengths are spread evenly on a logarithmic scale, from queries to passages."""
    chance = random.Random(seed)
    bounds = math.log(options.shortest), math.log(options.longest)
    lengths = [round(math.exp(chance.uniform(*bounds))) for _ in range(options.texts)]
    return [" ".join(chance.choices(WORDS.split(), k=length)) for length in lengths]


def in_batches(texts: Texts, size: int) -> list[Texts]:
    return [texts[first : first + size] for first in range(0, len(texts), size)]


def median_speed(seconds_for: Callable[[Texts], float], options: argparse.Namespace) -> float:
    seconds_for(make_texts(options, 0)[: options.batch])  # warms up
    rounds = [seconds_for(make_texts(options, 1 + number)) for number in range(options.rounds)]
    return options.texts / statistics.median(rounds)


def server_speed(command: Sequence[str], options: argparse.Namespace) -> float:
    def post(body: str) -> bytes:
        with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=600)) as connection:
            connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
            return connection.getresponse().read()

    def seconds_for(texts: Texts) -> float:
        """The answers are parsed once the clock has stopped."""
        batches = in_batches(texts, options.batch)
        bodies = [
            json.dumps({"input": each, "encoding_format": options.format}) for each in batches
        ]
        with ThreadPoolExecutor(options.clients) as clients:
            start = time.perf_counter()
            answers = list(clients.map(post, bodies))
            seconds = time.perf_counter() - start
        for batch, answer in zip(batches, answers, strict=True):
            if len(json.loads(answer).get("data", [])) != len(batch):
                sys.exit(f"{command[0]} answered {answer[:300]!r}")
        return seconds

    with serving(command) as port:
        return median_speed(seconds_for, options)


def onnx_speed(options: argparse.Namespace, sorts: bool) -> float:
    """It pads each batch. Sorting all texts by length first spares it most of that."""
    import numpy as np
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(options.onnx / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    session = onnxruntime.InferenceSession(options.onnx / "onnx/model.onnx", settings)

    def seconds_for(texts: Texts) -> float:
        start = time.perf_counter()
        for batch in in_batches(sorted(texts, key=len) if sorts else texts, options.batch):
            encoded = tokenizer.encode_batch(batch)
            ids = np.array([each.ids for each in encoded])
            mask = np.array([each.attention_mask for each in encoded])
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = np.einsum("btd,bt->bd", session.run(None, inputs)[0], mask.astype(np.float32))
            sums /= np.linalg.norm(sums, axis=1, keepdims=True)
        return time.perf_counter() - start

    return median_speed(seconds_for, options)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a GGUF file, or without --llama-server also a folder")
    add_server_options(parser)
    add("--llama-flags", action="append", help=f"one run each (default: {LLAMA_FLAGS})")
    add("--onnx", type=Path, metavar="FOLDER", help="with onnx/model.onnx and tokenizer.json")
    add("--texts", type=int, default=512, help="in a round")
    add("--shortest", type=int, default=8, help="words of a text")
    add("--longest", type=int, default=250)
    add("--batch", type=int, default=32, help="texts in a request")
    add("--clients", type=int, default=4)
    add("--format", choices=["float", "base64"], default="float")
    add("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    ours = server_speed(own_command("serve", options), options)
    print("| Program | Texts a second | Our ratio | Target |\n|---|--:|--:|--:|")
    print(f"| Backplane | {ours:.0f} | | |", flush=True)
    is_met = []

    def compare(name: str, speed: float, target: float | None) -> None:
        print(f"| {name} | {speed:.0f} | {ours / speed:.2f} | {target or ''} |", flush=True)
        is_met.append(ours >= (target or 0) * speed)

    for flags in (options.llama_flags or LLAMA_FLAGS) if options.llama_server else []:
        command = [options.llama_server, *model_flags(options), "--embeddings", *shlex.split(flags)]
        compare(f"llama-server {flags}", server_speed(command, options), 2)
    if options.onnx:
        compare("ONNX Runtime", onnx_speed(options, sorts=False), 1)
        compare("ONNX Runtime, texts sorted by length", onnx_speed(options, sorts=True), None)
    return 0 if all(is_met) else 1


if __name__ == "__main__":
    sys.exit(main())
