#!/usr/bin/env python3
"""Writes decoded_blocks.txt: random blocks of each type, and what the package gguf makes of them.

A line has the type's name and id, the number of bytes, the bytes, and then the weights.
"""

from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

NAMES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 IQ4_NL MXFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS"
LEAST_WEIGHTS = 128


def record(name: str) -> str:
    kind = gguf.GGMLQuantizationType[name]
    block_length, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    shape = (max(LEAST_WEIGHTS // block_length, 1), block_bytes)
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
    lines = [record(name) + "\n" for name in NAMES.split()]
    Path(__file__).with_name("decoded_blocks.txt").write_text("".join(lines))
