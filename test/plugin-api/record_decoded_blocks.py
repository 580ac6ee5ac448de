#!/usr/bin/env python3
"""Writes decoded_blocks.txt: random blocks of each type, and what other programs make of them.

A line has the type's name and id, the number of bytes, the bytes, and then the weights. Those come
from the package gguf. For the types that it lacks, they come from NumPy and torch.
"""

import re
from pathlib import Path

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

BLOCKS_HEADER = Path(__file__).parents[2] / "plugin-api/include/backplane/blocks.h"
MIN_WEIGHTS = 128


Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


def by_gguf(name: str, blocks: Bytes) -> Floats:
    return gguf.dequantize(np.ascontiguousarray(blocks), gguf.GGMLQuantizationType[name])


def e4m3(quants: Bytes) -> Floats:
    return torch.from_numpy(quants.copy()).view(torch.float8_e4m3fn).float().numpy()


def number_at(blocks: Bytes, offset: int, dtype: type[np.floating]) -> Floats:
    return (
        blocks[:, offset : offset + np.dtype(dtype).itemsize].copy().view(dtype).astype(np.float32)
    )


def decode(name: str, blocks: Bytes) -> Floats:
    count = len(blocks)
    if name in ("Q1_0", "Q2_0"):
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
        quants = 2 * bits if name == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2]
        return number_at(blocks, 0, np.float16) * (quants - 1)
    if name == "F8_E4M3":
        return e4m3(blocks)
    if name.startswith("FP8_"):
        return number_at(blocks, 0, np.float32) * e4m3(blocks[:, 4:])
    if name.startswith("NVFP4_"):
        factors, nibbles = np.split(blocks[:, 4:], [int(name[6:]) // 16], axis=1)
        unscaled = by_gguf("NVFP4", np.hstack([factors.reshape(-1, 4), nibbles.reshape(-1, 32)]))
        return number_at(blocks, 0, np.float32) * unscaled.reshape(count, -1)
    if name.startswith("INT4_"):
        nibbles = blocks[:, 4:].reshape(count, -1, 16)
        quants = np.dstack([nibbles & 15, nibbles >> 4]).reshape(count, -1)
        return number_at(blocks, 0, np.float16) * (quants - number_at(blocks, 2, np.float16))
    return by_gguf(name, blocks)


def record(name: str, number: int, block_length: int, block_bytes: int) -> str:
    shape = (max(MIN_WEIGHTS // block_length, 1), block_bytes)
    random = np.random.default_rng(number)
    while True:
        blocks: Bytes = random.integers(0, 256, shape, dtype=np.uint8)
        if name == "MXFP4":
            blocks[:3, 0] = [0, 1, 2]  # two subnormal scales, and the lowest normal one
        elif name == "NVFP4":
            blocks[0, :4] = [0, 1, 0x7F, 0xFF]
        elif name.startswith("NVFP4_"):
            blocks[:, :2] = 0  # A scale of few bits makes every product exact, in any order.
        elif name.startswith("INT4_"):
            blocks[:, 2:4] = (blocks[:, 2:3] % 17).astype(np.float16).view(np.uint8)
        with np.errstate(all="ignore"):
            weights = decode(name, blocks)
        if np.isfinite(weights).all():
            return " ".join(map(str, [name, number, blocks.size, *blocks.flat, *weights.flat]))


if __name__ == "__main__":
    header = BLOCKS_HEADER.read_text()
    numbers = dict(re.findall(r"BP_TYPE_(\w+) = (\d+)", header))
    rows = re.findall(r"^ +X\((\w+), +\w+, +\w+, +(\d+), +(\d+),", header, re.MULTILINE)
    lines = [
        record(name, int(numbers[name]), int(length), int(size)) for name, length, size in rows
    ]
    Path(__file__).with_name("decoded_blocks.txt").write_text("\n".join(lines) + "\n")
