#!/usr/bin/env python3
"""Writes decoded_blocks.txt: random blocks of each type, and what the package gguf makes of them.

A line has the type's name and id, the number of bytes, the bytes, and then the weights.
"""

import re
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

BLOCKS_HEADER = Path(__file__).parents[2] / "plugin-api/include/backplane/blocks.h"
MIN_WEIGHTS = 128


def record(name: str) -> str:
    kind = gguf.GGMLQuantizationType[name]
    block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (max(MIN_WEIGHTS // block_length, 1), block_bytes)
    random = np.random.default_rng(kind.value)
    while True:
        blocks: NDArray[np.uint8] = random.integers(0, 256, shape, dtype=np.uint8)
        if name == "MXFP4":
            blocks[:3, 0] = [0, 1, 2]  # two subnormal scales, and the lowest normal one
        with np.errstate(all="ignore"):
            weights = gguf.dequantize(blocks, kind)
        if np.isfinite(weights).all():
            return " ".join(map(str, [name, kind.value, blocks.size, *blocks.flat, *weights.flat]))


if __name__ == "__main__":
    names = re.findall(r"^ +X\((\w+),", BLOCKS_HEADER.read_text(), re.MULTILINE)
    lines = [record(name) + "\n" for name in names]
    Path(__file__).with_name("decoded_blocks.txt").write_text("".join(lines))
