#!/usr/bin/env python3
"""Compares `host tokenize` with the Python package tokenizers.

Takes Hugging Face folders. Without any, it trains small vocabularies that use every step.
"""

import argparse
import json
import random
import struct
import subprocess
import sys
import tempfile
from itertools import zip_longest
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

# Where pre-tokenizers differ: contractions, runs of digits and spaces, scripts, marks, controls.
FRAGMENTS = [
    *["the", "The", "WORD", "naïve", "e\u0301", "Straße", "中文", "한국어", "ไทย", "мир", "عربي"],
    *["'s", "'S", "'ll", "'LL", "'\u017f", "'", "1", "23", "4567", "½", "٣", "Ⅷ", "🦙", "👍🏽"],
    *[" ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u0085", "\u180e", "\u3000"],
    *[".", "!?", "(", "->", "_", "<", "\x00", "\x04", "\x1c", "\x7f", "\u200d", "\ufeff"],
    *["\u1112\u1161\u11ab", "\u0323\u0307", "ﬁ", "İ", "Σ", "\u212b", "/", "▁", "<l>", "<r>", "<s>"],
]

CAMEL_CASE = r"[\p{Lu}\p{M}]*[\p{Ll}\p{Lo}]+(?i:'s|'ll)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
BYTES = p.ByteLevel(add_prefix_space=False, use_regex=False)
WORDS = p.ByteLevel(add_prefix_space=False)
MARK_SPACES = n.Replace(" ", "▁")
BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]

# The normalizers and the pre-tokenizers of each.
PIPELINES = {
    "nfc": ([n.NFC()], [p.Split(Regex(CAMEL_CASE), "isolated"), BYTES]),
    "nfkc": ([n.NFKC(), n.Strip()], [p.ByteLevel(add_prefix_space=True)]),
    "nfd": ([n.NFD(), n.StripAccents(), n.Lowercase()], [p.Whitespace(), BYTES]),
    "nfkd": ([n.NFKD(), n.Replace(Regex(" {2,}"), " ")], [p.WhitespaceSplit(), BYTES]),
    "falcon": ([], [p.Punctuation("contiguous"), WORDS, p.Digits(), p.Split("e", "isolated")]),
    "bloom": ([], [p.Split(Regex(r" ?[^(\s|[.,!?…])]+"), "isolated"), BYTES]),
    "inverted": ([], [p.Split(Regex(CAMEL_CASE), "removed", invert=True), BYTES]),
    "empty": ([], [p.Split(Regex(r"(?=(\d{3})+(?!\d))|\s"), "isolated"), BYTES]),
    **{b: ([], [p.CharDelimiterSplit("_"), p.Split(Regex(r"\s"), b), BYTES]) for b in BEHAVIORS},
    "phi-3": ([n.Prepend("▁"), MARK_SPACES], []),
    "mistral": ([], [p.Metaspace(prepend_scheme="first", split=False)]),
    "metaspace": ([], [p.Metaspace()]),
    "gemma": ([MARK_SPACES], [p.Split(" ", "merged_with_previous")]),
}


def random_text(seed: int, count: int) -> str:
    return "".join(random.Random(seed).choices(FRAGMENTS, k=count))


def write_trained(name: str, folder: Path) -> None:
    """Write a vocabulary of this pipeline, with just enough of a model around it."""
    normalizers, pre_tokenizers = PIPELINES[name]
    is_byte_level = any(isinstance(step, p.ByteLevel) for step in pre_tokenizers)
    tokenizer = Tokenizer(models.BPE(byte_fallback=not is_byte_level))
    tokenizer.normalizer = n.Sequence(normalizers)
    tokenizer.pre_tokenizer = p.Sequence(pre_tokenizers)
    trainer = trainers.BpeTrainer(
        vocab_size=1500,
        initial_alphabet=p.ByteLevel.alphabet() if is_byte_level else ["▁"],
        limit_alphabet=256 if is_byte_level else 60,
        show_progress=False,
    )
    tokenizer.train_from_iterator((random_text(seed, 20) for seed in range(500)), trainer)
    document = json.loads(tokenizer.to_str())
    for byte in range(0 if is_byte_level else 256):
        document["model"]["vocab"][f"<0x{byte:02X}>"] = len(document["model"]["vocab"])
    tokenizer = Tokenizer.from_str(json.dumps(document))
    tokenizer.add_special_tokens(
        ["<s>", AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)]
    )

    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    config = {"model_type": "gpt2", "vocab_size": size, "n_embd": 1, "n_layer": 1, "n_head": 1}
    (folder / "config.json").write_text(json.dumps(config))
    embeddings = {"dtype": "F32", "shape": [size, 1], "data_offsets": [0, 4 * size]}
    header = json.dumps({"wte.weight": embeddings}).encode()
    weights = struct.pack("<Q", len(header)) + header + bytes(4 * size)
    (folder / "model.safetensors").write_bytes(weights)


def host_tokens(host: Path, folder: Path, text: str) -> list[int]:
    command = [str(host.resolve()), "tokenize", "-m", str(folder), "-f", "/dev/stdin", "--json"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
    if result.returncode != 0:
        sys.exit(result.stderr.decode())
    tokens: list[int] = json.loads(result.stdout)["tokens"]
    return tokens


def agrees(host: Path, folder: Path) -> bool:
    text = "Start" + random_text(1, 30_000)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = reference.encode(text).ids
    for index, (wanted, got) in enumerate(zip_longest(expected, host_tokens(host, folder, text))):
        if wanted != got:
            context = [reference.id_to_token(i) for i in expected[max(index - 3, 0) : index + 4]]
            print(f"{folder.name}: token {index} is {got}, not {wanted}, amid {context!r}")
            return False
    print(f"{folder.name}: all {len(expected)} tokens match")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("host", type=Path)
    parser.add_argument("folders", type=Path, nargs="*")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        trained = [] if arguments.folders else [Path(scratch, name) for name in PIPELINES]
        for folder in trained:
            write_trained(folder.name, folder)
        results = [agrees(arguments.host, folder) for folder in arguments.folders + trained]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
