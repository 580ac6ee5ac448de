#!/usr/bin/env python3
"""Writes quantized.json: what each format's own library makes of a matrix of seeded bytes.

Needs the packages torch, autoawq, gptqmodel and compressed-tensors.
"""

import importlib.util
import json
import math
import runpy
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import compressors
from compressed_tensors.quantization import QuantizationScheme
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

# The loader converts 512 rows at a time.
ROWS = 544
COLUMNS = 128

DTYPES = {
    "I8": (torch.int8, 1),
    "U8": (torch.uint8, 1),
    "F16": (torch.float16, 2),
    "BF16": (torch.bfloat16, 2),
    "I32": (torch.int32, 4),
    "I64": (torch.int64, 8),
}

Json = dict[str, Any]


def seeded(dtype: str, shape: list[int], mask: int = 0xFFFFFFFF, bits: int = 0) -> Json:
    """Element i is (random number i & mask) | bits."""
    return {"dtype": dtype, "shape": shape, "mask": mask, "bits": bits}


def listed(dtype: str, values: list[int]) -> Json:
    return {"dtype": dtype, "shape": [len(values)], "values": values}


def scales(dtype: str, shape: list[int]) -> Json:
    return seeded(dtype, shape, *{"F16": (0x8FFF, 0x1000), "BF16": (0x83FF, 0x3800)}[dtype])


def random_numbers(count: int) -> list[int]:
    """These are those of C++'s std::minstd_rand, each mixed with its double to fill 32 bits."""
    state, numbers = 1, []
    for _ in range(count):
        state = state * 48271 % 2147483647
        numbers.append(state ^ state << 1)
    return numbers


def tensor_of(spec: Json) -> torch.Tensor:
    dtype, size = DTYPES[spec["dtype"]]
    values = spec.get("values") or [
        number & spec["mask"] | spec["bits"] for number in random_numbers(math.prod(spec["shape"]))
    ]
    data = b"".join((value % 256**size).to_bytes(size, "little") for value in values)
    tensor = torch.frombuffer(bytearray(data), dtype=dtype).reshape(spec["shape"])
    return tensor.float() if tensor.is_floating_point() else tensor  # so that no product is rounded


def awq() -> tuple[Json, Json, torch.Tensor]:
    specs = {
        "qweight": seeded("I32", [COLUMNS, ROWS // 8]),
        "qzeros": seeded("I32", [2, ROWS // 8]),
        "scales": scales("F16", [2, ROWS]),
    }
    # The package as a whole imports only beside an older transformers.
    package = importlib.util.find_spec("awq")
    assert package and package.origin
    code = runpy.run_path(str(Path(package.origin).parent / "utils/packing_utils.py"))
    weights = code["dequantize_gemm"](*map(tensor_of, specs.values()), 4, COLUMNS // 2)
    config = {"quant_method": "awq", "bits": 4, "group_size": COLUMNS // 2, "version": "gemm"}
    return config, specs, weights.T


def gptq(bits: int, group: int, zeros: int | None, form: str) -> tuple[Json, Json, torch.Tensor]:
    size = COLUMNS if group == -1 else group
    zeros_shape = [COLUMNS // size, ROWS * bits // 32]
    specs = {
        "qweight": seeded("I32", [COLUMNS * bits // 32, ROWS]),
        "qzeros": seeded("I32", zeros_shape, 0, zeros) if zeros else seeded("I32", zeros_shape),
        "scales": scales("F16", [COLUMNS // size, ROWS]),
        "g_idx": listed("I32", [column // size for column in range(COLUMNS)]),
    }
    settings = {"bits": bits, "group_size": group, "sym": bool(zeros), "desc_act": group == -1}
    layer = TorchLinear(in_features=COLUMNS, out_features=ROWS, **settings)
    for name, spec in specs.items():
        setattr(layer, name, tensor_of(spec))
    if form == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    config = {"quant_method": "gptq", "checkpoint_format": form, **settings}
    return config, specs, layer.dequantize_weight().T


def compressed(form: str, weights: Json, specs: Json) -> tuple[Json, Json, torch.Tensor]:
    group = {"targets": ["Linear"], "weights": weights}
    tensors = {name: tensor_of(spec) for name, spec in specs.items()}
    compressor = compressors.BaseCompressor.get_value_from_registry(form)
    result = compressor.decompress(tensors, QuantizationScheme(**group))["weight"]
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"0": group}}
    return config, specs, result


def packed(bits: int, group: int, symmetric: bool) -> tuple[Json, Json, torch.Tensor]:
    specs = {
        "weight_packed": seeded("I32", [ROWS, COLUMNS * bits // 32]),
        "weight_scale": scales("BF16", [ROWS, COLUMNS // group]),
        "weight_shape": listed("I64", [ROWS, COLUMNS]),
    }
    if not symmetric:
        specs["weight_zero_point"] = seeded("I32", [ROWS * bits // 32, COLUMNS // group])
    weights = {"num_bits": bits, "strategy": "group", "group_size": group, "symmetric": symmetric}
    return compressed("pack-quantized", weights, specs)


def main() -> None:
    cases = {
        "awq": ("q5_0", awq()),
        "gptq": ("q4_0", gptq(4, 32, 0x77777777, "gptq")),
        "gptq_asymmetric": ("q5_0", gptq(4, 64, None, "gptq")),
        "gptq_v2_asymmetric": ("q5_0", gptq(4, 64, None, "gptq_v2")),
        "gptq_8_bits": ("q8_0", gptq(8, -1, 0x7F7F7F7F, "gptq")),
        "packed": ("q4_0", packed(4, 32, True)),
        "packed_asymmetric": ("q5_0", packed(4, 64, False)),
        "packed_8_bits": ("q8_0", packed(8, 128, True)),
        "bytes": (
            "q8_0",
            compressed(
                "int-quantized",
                {"num_bits": 8, "strategy": "channel"},
                {
                    "weight": seeded("I8", [ROWS, COLUMNS]),
                    "weight_scale": scales("BF16", [ROWS, 1]),
                },
            ),
        ),
        "mxfp4": (
            "mxfp4",
            compressed(
                "mxfp4-pack-quantized",
                {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
                {
                    "weight_packed": seeded("U8", [ROWS, COLUMNS // 2]),
                    "weight_scale": seeded("U8", [ROWS, COLUMNS // 32], 7, 120),
                },
            ),
        ),
    }
    lines = []
    for name, (weight_type, (config, specs, weights)) in cases.items():
        # Adding 0 turns -0 into 0.
        words = (weights.float() + 0).contiguous().view(torch.int32).flatten().tolist()
        checksum = 0
        for word in words:
            checksum = (checksum * 1000003 + word % 2**32) % 4294967291
        tensors = ",\n".join(f'   "{key}": {json.dumps(spec)}' for key, spec in specs.items())
        lines.append(
            f' "{name}": {{"type": "{weight_type}", "checksum": {checksum},\n'
            f'  "config": {json.dumps(config)},\n  "tensors": {{\n{tensors}}}}}'
        )
    (Path(__file__).parent / "quantized.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
