#!/usr/bin/env python3
"""Compares `host tokenize` with the Python package tokenizers, on a Hugging Face folder."""

import argparse
import json
import random
import subprocess
import sys
from itertools import zip_longest
from pathlib import Path

from tokenizers import Tokenizer

# Where pre-tokenizers differ: contractions, runs of digits and spaces, scripts, marks, controls.
FRAGMENTS = [
    *["the", "The", "WORD", "naïve", "e\u0301", "Straße", "中文", "한국어", "ไทย", "мир", "عربي"],
    *["'s", "'S", "'ll", "'LL", "'\u017f", "'", "1", "23", "4567", "½", "٣", "Ⅷ", "🦙", "👍🏽"],
    *[" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u0085", "\u180e", "\u3000"],
    *[".", "!?", "(", "->", "_", "<", "\x00", "\x04", "\x1c", "\x7f", "\u200d", "\ufeff"],
]


def host_tokens(host: Path, folder: Path, text: str) -> list[int]:
    command = [str(host.resolve()), "tokenize", "-m", str(folder), "-f", "/dev/stdin", "--json"]
    result = subprocess.run(command, input=text.encode(), stdout=subprocess.PIPE, check=True)
    tokens: list[int] = json.loads(result.stdout)["tokens"]
    return tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, nargs="*", help="UTF-8 files to compare too")
    arguments = parser.parse_args()

    texts = {"random": "Start" + "".join(random.Random(1).choices(FRAGMENTS, k=100_000))}
    texts |= {str(path): path.read_bytes().decode() for path in arguments.texts}
    reference = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))
    for name, text in texts.items():
        expected = reference.encode(text).ids
        actual = host_tokens(arguments.host, arguments.folder, text)
        for index, (wanted, got) in enumerate(zip_longest(expected, actual)):
            if wanted != got:
                context = reference.decode(expected[max(index - 3, 0) : index + 4])
                print(f"{name}: token {index} is {got}, not {wanted}, in {context!r}")
                return 1
        print(f"{name}: all {len(expected)} tokens match")
    return 0


if __name__ == "__main__":
    sys.exit(main())
