#!/usr/bin/env python3
"""Records what transformers and PEFT answer for the seeded models of cases.json.

It writes recorded.json, with each model's tensors and answers, and files/, with the pictures and
with what llama.cpp's converters make of the towers and of one adapter.

Needs the packages torch, transformers, peft and pillow.
"""

import argparse
import json
import re
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
FILES = HERE / "files"
CASES = json.loads((HERE / "cases.json").read_text())
MARKERS = {marker: 258 + index for index, marker in enumerate(CASES["markers"])}
PICTURES = {"wide.png": (75, 47), "tall.png": (29, 52)}
ANSWER_LENGTH = 4
RECORDED_TOKENS = 6

# The template of the tests writes this for their messages, with an image in each pair of braces.
IMAGE_PROMPT = "user:See{}and{}Which?\nbot:"
TEXT_PROMPT = "user:Say which of all these words is new.\nbot:"

Json = dict[str, Any]


def seeded_values(name: str, count: int) -> np.ndarray:
    """The numbers of test/support/seeded_random.hpp, for the seed 1."""

    def mixed(state: np.ndarray) -> np.ndarray:
        state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
        return state ^ state >> 31

    step = np.uint64(0x9E3779B97F4A7C15)
    state = np.ones(1, np.uint64)
    for letter in name.encode():
        state = mixed(state + step) + letter
    return (mixed(state + step * np.arange(1, count + 1, dtype=np.uint64)) >> 40) / 2**23 - 1


def value_range(name: str, shape: list[int], model_type: str) -> tuple[float, float]:
    """Returns a centre and a spread that keep activations near 1, and let every part count."""
    if name.endswith(("_min", "_max")):
        return (-1.5 if name.endswith("_min") else 1.5), 0.5
    if name.endswith("bias"):
        return 0, 0.3
    if len(shape) == 1:
        is_text = "vis" not in name and "linear_attn" not in name
        is_shifted = is_text and model_type.startswith(("gemma3", "qwen3_5"))
        # Gemma 4 does not scale its scores down, so its heads' gains must.
        is_unscaled = model_type.startswith("gemma4") and re.search("[qk]_norm", name)
        return (0.5, 0.125) if is_unscaled else (0 if is_shifted else 1, 0.25)
    if re.search("pos_embed|position_embed", name):
        return 0, 1
    inputs = shape[1] if ".experts." in name else int(np.prod(shape[1:]))
    return 0, round((0.5 if "lora_B" in name else 1) * (3 / inputs) ** 0.5, 3)


def seed_weights(path: Path, model_type: str) -> Json:
    """Replaces the file's weights. Returns their layers, shapes and ranges, by name."""
    tensors = {}
    inventory: Json = {}
    for saved, stored in load_file(path).items():
        name = saved
        if model_type == "gemma3":  # as it was published
            name = saved.replace("vision_tower.", "vision_tower.vision_model.")
        shape = list(stored.shape)
        if "base_layer" in name:
            continue
        if name.endswith("experts.gate_up_proj") and shape[2] == CASES["text"]["hidden_size"]:
            shape[1:] = shape[:0:-1]  # as Qwen3-VL was published
        if name.endswith("experts.down_proj") and shape[1] == CASES["text"]["hidden_size"]:
            shape[1:] = shape[:0:-1]
        centre, spread = value_range(name, shape, model_type)
        values = (centre + spread * seeded_values(name, stored.numel())).astype(np.float32)
        cut = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
        tensors[name] = torch.from_numpy(cut).reshape(shape).bfloat16()

        number = re.search(r"\.(\d+)\.", name)
        key = json.dumps([re.sub(r"\.\d+\.", ".*.", name, count=1), shape, centre, spread])
        inventory.setdefault(key, []).append(int(number[1]) if number else 0)
    save_file(tensors, path, {"format": "pt"})
    return {"tensors": [[*json.loads(key), layers] for key, layers in sorted(inventory.items())]}


def tokens_of(text: str) -> list[int]:
    pieces = re.split("(" + "|".join(map(re.escape, MARKERS)) + ")", text)
    return [
        id for piece in pieces for id in ([MARKERS[piece]] if piece in MARKERS else piece.encode())
    ]


def process(case: Json, model: transformers.PreTrainedModel) -> tuple[str, Json]:
    """Returns the prompt and the model's arguments for both pictures, as its processor would."""
    images = [Image.open(FILES / name) for name in PICTURES]
    settings = {key: value for key, value in case["processor"].items() if key != "image_seq_length"}
    family = model.config.model_type
    if family == "idefics3":
        processor = transformers.Idefics3ImageProcessorPil(**settings)
        inputs = processor([images], return_row_col_info=True, return_tensors="pt")
        words: Any = SimpleNamespace(
            fake_image_token="<fake_token_around_image>",
            global_image_tag="<global-img>",
            image_token="<image>",
            image_seq_len=model.model.image_seq_len,
        )
        texts = [
            transformers.Idefics3Processor.replace_image_token(words, inputs, i) for i in (0, 1)
        ]
        return IMAGE_PROMPT.format(*texts), {"pixel_values": inputs["pixel_values"]}
    if family == "gemma3":
        inputs = transformers.Gemma3ImageProcessorPil(**settings)(images, return_tensors="pt")
        run = "<image_soft_token>" * model.config.mm_tokens_per_image
        texts = [f"\n\n<start_of_image>{run}<end_of_image>\n\n"] * 2
        return IMAGE_PROMPT.format(*texts), {"pixel_values": inputs["pixel_values"]}
    if family.startswith("qwen"):
        inputs = transformers.Qwen2VLImageProcessorPil(**settings)(images, return_tensors="pt")
        runs = ["<|image_pad|>" * (int(grid.prod()) // 4) for grid in inputs["image_grid_thw"]]
        texts = [f"<|vision_start|>{run}<|vision_end|>" for run in runs]
        return IMAGE_PROMPT.format(*texts), dict(inputs)
    if family == "gemma4_unified":  # Its own processor, which needs torchvision, joins patches so.
        settings |= {"patch_size": 3 * settings["patch_size"], "pooling_kernel_size": 1}
    inputs = dict(transformers.Gemma4ImageProcessorPil(**settings)(images, return_tensors="pt"))
    runs = ["<|image|>" * int(count) for count in inputs.pop("num_soft_tokens_per_image")]
    return IMAGE_PROMPT.format(*[f"<|image>{run}<image|>" for run in runs]), inputs


def answer(model: torch.nn.Module, prompt: str, images: Json) -> Json:
    """Returns the best tokens, with their log-probabilities, at each step of the greedy answer."""
    tokens = tokens_of(prompt)
    length = len(tokens)
    steps = []
    for _ in range(ANSWER_LENGTH):
        ids = torch.tensor([tokens])
        arguments = dict(images)
        if images and model.config.model_type != "idefics3":
            key = "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
            arguments[key] = (ids == model.config.image_token_id).long()
            arguments[key][:, length:] = 0
        if images and model.config.model_type == "gemma4_unified":
            # Its `forward` alone would let images look ahead in all layers, unlike `generate`.
            arguments["attention_mask"] = model.create_masks_for_generate(
                model.config,
                model.get_input_embeddings()(ids),
                None,
                None,
                torch.arange(len(tokens))[None],
                mm_token_type_ids=arguments["mm_token_type_ids"],
            )
        logits = model(input_ids=ids, use_cache=False, **arguments).logits[0, -1]
        best = logits.log_softmax(-1)[:257].topk(RECORDED_TOKENS)
        steps.append([[int(id), round(float(score), 4)] for score, id in zip(*best, strict=True)])
        tokens.append(int(best.indices[0]))
    return {"prompt_tokens": length, "steps": steps}


def run_converter(script: Path, *arguments: object) -> None:
    sys.argv = [str(script), *map(str, arguments), "--outtype", "bf16"]
    runpy.run_path(str(script), run_name="__main__")


def record_adapter(name: str, settings: Json, folder: Path, llama_cpp: Path) -> Json:
    def base() -> torch.nn.Module:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    saved = folder / name
    peft.get_peft_model(base(), peft.LoraConfig(**settings)).save_pretrained(saved)
    record = seed_weights(saved / "adapter_model.safetensors", "")
    if name == "everywhere":
        script = llama_cpp / "convert_lora_to_gguf.py"
        run_converter(script, saved, "--base", folder, "--outfile", FILES / f"{name}.gguf")
    model = peft.PeftModel.from_pretrained(base(), saved)
    record |= answer(model, TEXT_PROMPT, {})
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        return record | {"halved": answer(model, TEXT_PROMPT, {})}


def record_case(name: str, case: Json, folder: Path, llama_cpp: Path) -> Json:
    settings = json.loads(json.dumps(case["config"]))
    text = settings.get("text_config", settings)
    text |= CASES["text"] | text
    has_tower = "processor" in case
    loader = getattr(
        transformers, "AutoModelFor" + ("ImageTextToText" if has_tower else "CausalLM")
    )
    model = loader.from_config(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    )
    model.save_pretrained(folder)
    record = seed_weights(folder / "model.safetensors", settings["model_type"])
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    record |= answer(model, TEXT_PROMPT, {})
    if has_tower:
        record["images"] = answer(model, *process(case, model))
        (folder / "preprocessor_config.json").write_text(json.dumps(case["processor"]))
        if not name.startswith("qwen") or "max_tokens" in case:
            script = llama_cpp / "convert_hf_to_gguf.py"
            run_converter(script, folder, "--mmproj", "--outfile", FILES / f"mmproj-{name}.gguf")
    for adapter, options in case.get("adapters", {}).items():
        record[adapter] = record_adapter(adapter, options, folder, llama_cpp)
    return record


def draw(width: int, height: int) -> Image.Image:
    y, x = np.mgrid[:height, :width]
    waves = [x * 7 + y * 3, x * y // 3 + y * 9, (x // 5 + y // 4) % 3 * 120]
    return Image.fromarray((np.stack(waves, -1) % 256).astype(np.uint8))


def one_line_each(record: object, depth: int = 0) -> str:
    """JSON in which each tensor and each step has a line."""
    indent = "\n" + " " * (depth + 1)
    if isinstance(record, dict):
        items = [f'"{key}": {one_line_each(value, depth + 1)}' for key, value in record.items()]
        return "{" + indent + f",{indent}".join(items) + "}"
    if isinstance(record, list):
        return "[" + indent + f",{indent}".join(map(json.dumps, record)) + "]"
    return json.dumps(record)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="a copy of its source")
    parser.add_argument("names", nargs="*", help="the cases to record (default: all)")
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    torch.set_grad_enabled(False)
    for file, size in PICTURES.items():
        draw(*size).save(FILES / file, optimize=True)

    path = HERE / "recorded.json"
    recorded = json.loads(path.read_text()) if arguments.names else {}
    for name in arguments.names or CASES["cases"]:
        with tempfile.TemporaryDirectory() as work:
            folder = Path(work) / name
            recorded[name] = record_case(name, CASES["cases"][name], folder, arguments.llama_cpp)
        path.write_text(one_line_each(recorded) + "\n")


if __name__ == "__main__":
    main()
