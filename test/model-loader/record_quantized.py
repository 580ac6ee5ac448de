#!/usr/bin/env python3
"""Writes quantized.json: what each format's own library makes of a matrix of seeded bytes.

Needs the packages torch, autoawq, gptqmodel, compressed-tensors, nvidia-modelopt and
transformers.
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
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

# The loader converts 512 rows at a time.
ROWS = 544
COLUMNS = 128

DTYPES = {
    "I8": (torch.int8, 1),
    "U8": (torch.uint8, 1),
    "F8_E4M3": (torch.float8_e4m3fn, 1),
    "F32": (torch.float32, 4),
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
    ranges = {"F16": (0x8FFF, 0x1000), "BF16": (0x83FF, 0x3800), "F32": (0x03FFFFFF, 0x38000000)}
    return seeded(dtype, shape, *ranges[dtype])


def floats(shape: list[int]) -> Json:
    """Returns 8-bit floats without NaN."""
    return seeded("F8_E4M3", shape, 0xFD)


def single(bits: int, shape: list[int]) -> Json:
    return seeded("F32", shape, 0, bits)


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
    return tensor.float() if size == 2 else tensor  # so that no product is rounded


def awq(group: int) -> tuple[Json, Json, torch.Tensor]:
    specs = {
        "qweight": seeded("I32", [COLUMNS, ROWS // 8]),
        "qzeros": seeded("I32", [COLUMNS // group, ROWS // 8]),
        "scales": scales("F16", [COLUMNS // group, ROWS]),
    }
    # The package as a whole imports only beside an older transformers.
    package = importlib.util.find_spec("awq")
    assert package and package.origin
    code = runpy.run_path(str(Path(package.origin).parent / "utils/packing_utils.py"))
    weights = code["dequantize_gemm"](*map(tensor_of, specs.values()), 4, group)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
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


def compressed_fp8(weights: Json, grid: list[int]) -> tuple[Json, Json, torch.Tensor]:
    specs = {"weight": floats([ROWS, COLUMNS]), "weight_scale": scales("BF16", grid)}
    return compressed("float-quantized", {"num_bits": 8, "type": "float", **weights}, specs)


def fp8(block: list[int], dtype: str) -> tuple[Json, Json, torch.Tensor]:
    grid = [ROWS // block[0], COLUMNS // block[1]]
    specs = {
        "weight": floats([ROWS, COLUMNS]),
        "weight_scale_inv": seeded("U8", grid, 7, 112) if dtype == "U8" else scales(dtype, grid),
    }
    weights = Fp8Dequantize(None)._dequantize_one(*map(tensor_of, specs.values()), torch.float32)
    return {"quant_method": "fp8", "weight_block_size": block}, specs, weights


def modelopt_fp8() -> tuple[Json, Json, torch.Tensor]:
    specs = {"weight": floats([ROWS, COLUMNS]), "weight_scale": single(0x39ABCDEF, [])}
    quants, scale = map(tensor_of, specs.values())
    weights = FP8QTensor(quants.shape, torch.float32, quants).dequantize(scale=scale)
    return {"quant_method": "modelopt", "quant_algo": "FP8"}, specs, weights


def modelopt_nvfp4(columns: int) -> tuple[Json, Json, torch.Tensor]:
    specs = {
        "weight": seeded("U8", [ROWS, columns // 2]),
        "weight_scale": seeded("F8_E4M3", [ROWS, columns // 16], 0x7D),
        "weight_scale_2": single(0x39ABCDEF, []),
    }
    pairs, factors, scale = map(tensor_of, specs.values())
    matrix = NVFP4QTensor(torch.Size([ROWS, columns]), torch.float32, pairs)
    weights = matrix.dequantize(scale=factors, double_scale=scale, block_sizes={-1: 16})
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, specs, weights


def compressed_nvfp4() -> tuple[Json, Json, torch.Tensor]:
    """The library rounds its results to BF16, which a power of two as the divisor makes exact."""
    specs = {
        "weight_packed": seeded("U8", [ROWS, COLUMNS // 2]),
        "weight_scale": seeded("F8_E4M3", [ROWS, COLUMNS // 16], 0x7D),
        "weight_global_scale": single(0x45000000, [1]),
    }
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    return compressed("nvfp4-pack-quantized", weights, specs)


def main() -> None:
    cases = {
        "awq": ("int4_32", awq(64)),
        "awq_128": ("int4_128", awq(128)),
        "gptq_128": ("int4_128", gptq(4, 128, 0x77777777, "gptq")),
        "packed_128": ("int4_128", packed(4, 128, False)),
        "gptq": ("q4_0", gptq(4, 32, 0x77777777, "gptq")),
        "gptq_asymmetric": ("int4_32", gptq(4, 64, None, "gptq")),
        "gptq_v2_asymmetric": ("int4_32", gptq(4, 64, None, "gptq_v2")),
        "gptq_8_bits": ("q8_0", gptq(8, -1, 0x7F7F7F7F, "gptq")),
        "packed": ("q4_0", packed(4, 32, True)),
        "packed_asymmetric": ("int4_32", packed(4, 64, False)),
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
        "fp8_by_block": ("fp8_128", fp8([32, 128], "F32")),
        "fp8_by_small_block": ("f32", fp8([16, 16], "BF16")),
        "fp8_with_exponents": ("fp8_32", fp8([1, 32], "U8")),
        "compressed_fp8_by_tensor": ("fp8_128", compressed_fp8({"strategy": "tensor"}, [1])),
        "compressed_fp8_by_channel": (
            "fp8_128",
            compressed_fp8({"strategy": "channel"}, [ROWS, 1]),
        ),
        "compressed_fp8_by_block": (
            "fp8_32",
            compressed_fp8({"strategy": "block", "block_structure": [160, 64]}, [4, 2]),
        ),
        "compressed_nvfp4": ("nvfp4_64", compressed_nvfp4()),
        "modelopt_fp8": ("fp8_128", modelopt_fp8()),
        "modelopt_nvfp4": ("nvfp4_256", modelopt_nvfp4(256)),
        "modelopt_nvfp4_narrow": ("f32", modelopt_nvfp4(96)),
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
            f' "{name}": {{"type": "{weight_type}", "columns": {weights.shape[1]},'
            f' "checksum": {checksum},\n'
            f'  "config": {json.dumps(config)},\n  "tensors": {{\n{tensors}}}}}'
        )
    (Path(__file__).parent / "quantized.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
