#!/usr/bin/env python3
"""Runs MaskBench on Backplane's grammars and on llguidance, with the same vocabulary and tokens.

DATA is maskbench/data of github.com/guidance-ai/jsonschemabench. It needs the packages llguidance
and gguf. Times are CPU time of the one thread, and cover a mask and the step past its token.
"""

import argparse
import array
import json
import random
import subprocess
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llguidance

# It has "masks", and "error" or "compile" and "accepted", as mask_bench.cpp writes them.
Result = dict[str, Any]
Engine = Callable[[str, list[list[int]]], Result]

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_tokenizer(path: Path) -> llguidance.LLTokenizer:
    """Makes llguidance's tokenizer from the GGUF file of Llama 3's vocabulary."""
    fields = gguf.GGUFReader(path).fields
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable}
    byte_of |= {chr(256 + index): byte for index, byte in enumerate(others)}
    texts = fields["tokenizer.ggml.tokens"].contents()
    types = fields["tokenizer.ggml.token_type"].contents()
    return llguidance.LLTokenizer.from_tiktoken(
        encoder={
            bytes(map(byte_of.__getitem__, t)): i for i, t in enumerate(texts) if types[i] == 1
        },
        special_tokens={text: i for i, text in enumerate(texts) if types[i] != 1},
        pattern=LLAMA_3_WORDS,
        eos_token=fields["tokenizer.ggml.eos_token_id"].contents(),
    )


def backplane_engine(program: Path, vocabulary: Path, answers: int) -> Engine:
    child = subprocess.Popen(
        [program, vocabulary, str(answers)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def run(schema: str, instances: list[list[int]]) -> Result:
        assert child.stdin and child.stdout
        print(json.dumps({"schema": schema, "instances": instances}), file=child.stdin, flush=True)
        result: Result = json.loads(child.stdout.readline())
        return result

    return run


def llguidance_engine(tokenizer: llguidance.LLTokenizer) -> Engine:
    mask = array.array("I", [0]) * ((tokenizer.vocab_size + 31) // 32)
    address, words = mask.buffer_info()

    def follow(matcher: llguidance.LLMatcher, tokens: list[int], times: list[int]) -> bool:
        for token in tokens:
            start = time.thread_time_ns()
            matcher.unsafe_compute_mask_ptr(address, 4 * words)
            is_allowed = mask[token // 32] >> token % 32 & 1 and matcher.consume_token(token)
            times.append(time.thread_time_ns() - start)
            if not is_allowed:
                return False
        return True

    def run(schema: str, instances: list[list[int]]) -> Result:
        grammar = f'{{"grammars": [{{"json_schema": {schema}}}]}}'
        start = time.thread_time_ns()
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        result: Result = {"compile": time.thread_time_ns() - start, "masks": []}
        if matcher.is_error():
            return {"error": matcher.get_error(), "masks": []}
        result["accepted"] = [follow(matcher.deep_copy(), t, result["masks"]) for t in instances]
        return result

    return run


def outcome(result: Result, validity: list[bool]) -> str:
    verdicts = list(zip(validity, result.get("accepted", []), strict=False))
    if (False, True) in verdicts:
        return "accepts an invalid instance"
    if "error" in result:
        return "refused"
    return "rejects a valid instance" if (True, False) in verdicts else "passes"


def summary(nanoseconds: list[int]) -> str:
    ordered = sorted(nanoseconds)
    points = [
        f"p{p} {ordered[int((len(ordered) - 1) * p / 100)] / 1e3:.1f}"
        for p in (50, 90, 99, 99.9, 100)
    ]
    return f"{len(ordered)}, in us: mean {sum(ordered) / len(ordered) / 1e3:.1f}, " + ", ".join(
        points
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("vocabulary", type=Path, help="llama.cpp's ggml-vocab-llama-bpe.gguf")
    parser.add_argument("--program", type=Path, default=Path("build/test/bin/mask-bench"))
    parser.add_argument("--sample", type=int, help="run only this many schemas")
    parser.add_argument("--answers", type=int, default=1, help="time this many answers together")
    parser.add_argument("--alone", action="store_true", help="leave out llguidance")
    parser.add_argument(
        "--verbose", action="store_true", help="name each schema that fails or is slow"
    )
    arguments = parser.parse_args()

    tokenizer = read_tokenizer(arguments.vocabulary)
    engines = {
        "Backplane": backplane_engine(arguments.program, arguments.vocabulary, arguments.answers)
    }
    if not arguments.alone:
        engines["llguidance"] = llguidance_engine(tokenizer)
    files = sorted(arguments.data.glob("*.json"))
    random.Random(1).shuffle(files)

    outcomes: dict[str, Counter[str]] = {name: Counter() for name in engines}
    masks: dict[str, list[int]] = {name: [] for name in engines}
    compiles: dict[str, list[int]] = {name: [] for name in engines}
    for file in files[: arguments.sample]:
        case = json.loads(file.read_text())
        tests = case.get("tests", [])
        texts = [json.dumps(test["data"], ensure_ascii=False) for test in tests]
        instances = [[*tokenizer.tokenize_str(text), tokenizer.eos_token] for text in texts]
        for name, engine in engines.items():
            result = engine(json.dumps(case["schema"]), instances)
            verdict = outcome(result, [test["valid"] for test in tests])
            outcomes[name][verdict] += 1
            masks[name] += result["masks"]
            compiles[name] += [result["compile"]] if "compile" in result else []
            if arguments.verbose and (total := sum(result["masks"]) // 10**6) >= 50:
                print(f"{name}: {file.name}: {len(result['masks'])} masks take {total} ms")
            if arguments.verbose and verdict != "passes":
                print(f"{name}: {file.name}: {verdict}: {result.get('error', '')}", flush=True)
    for name in engines:
        print(f"{name}: {dict(outcomes[name])}")
        print(f"  masks: {summary(masks[name])}\n  compilations: {summary(compiles[name])}")


if __name__ == "__main__":
    main()
