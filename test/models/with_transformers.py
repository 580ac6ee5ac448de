#!/usr/bin/env python3
"""Checks each architecture against transformers, on the small seeded models of cases.json.

compare: has transformers save each model and llama.cpp convert it, and runs `host` on both.
export:  keeps those files in a folder with transformers' answers, for check-architectures.
record:  writes recorded.json and long_rope.json, for the tests that run without transformers.

Needs the packages torch, transformers and sentencepiece.
"""

import argparse
import itertools
import json
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

HERE = Path(__file__).parent
CASES = json.loads((HERE / "cases.json").read_text())

# The prompt spans several windows and pages.
CONTEXT = 448
PROMPT = "".join(chr(ord("a") + (i * i * 7 + i // 3) % 26) for i in range(400))
RECORDED_POSITIONS = [0, 40, 199, 398, 399]
RECORDED_TOKENS = 12
EXPORTED_POSITIONS = [0, 40, 199, 396, 397, 398, 399]

# The case phi3_long changes its RoPE after 128 tokens. Answers stay below that, end at it, cross it
# at their fifth and first token, and begin above it.
LONG_ROPE_PROMPT_LENGTHS = [40, 121, 124, 128, 129, 200]
LONG_ROPE_ANSWER_LENGTH = 8

# Twice the tolerances of backplane/graph.h, since four layers add theirs in squares.
FLOAT_TOLERANCE = 1e-2
QUANTIZED_TOLERANCE = 4e-2

# Two experts are tied if their scores differ by less than one product may err.
TIE = FLOAT_TOLERANCE / 2

# The converter needs these as the models were published, not as transformers saves them.
PUBLISHED_KEYS = [
    "layer_types",
    "global_head_dim",
    "num_global_key_value_heads",
    "hidden_size_per_layer_input",
    "moe_intermediate_size",
    "hybrid_override_pattern",
    "num_hidden_layers",
    "rotary_dim",
]

# Transformers derives these buffers from the configuration, as we do.
HASH_CONSTANTS = "layer_multipliers|ngram_heads_"

Choice = tuple[int, int]  # a layer with experts, and a position


def config_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "config.json").read_text())


def without_mxfp4(folder: Path, to: Path) -> Path:
    """Transformers computes in MXFP4 only on GPUs, so it gets what it would decode."""
    config = config_of(folder)
    if config.pop("quantization_config", None) is None:
        return folder
    tensors = load_file(folder / "model.safetensors")
    for name in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(
            tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        )
    to.mkdir()
    (to / "config.json").write_text(json.dumps(config))
    save_file(tensors, to / "model.safetensors")
    return to


def in_f16(tensors: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    return [tensor.half().float() for tensor in tensors]


def cache_latents_in_f16(model: torch.nn.Module) -> None:
    """Latent attention caches what its keys and values are expanded from."""
    for module in model.modules():
        if expand := getattr(module, "expand_kv", None):
            module.expand_kv = lambda *cached, expand=expand: expand(*in_f16(cached))


def generate(build: Path, name: str, work: Path) -> tuple[Path, torch.nn.Module]:
    """Returns the seeded folder, and the model that transformers makes of it."""
    folder = work / "seeded"
    subprocess.run([build / "test/bin/generate-model", name, folder], check=True)
    has_towers = "text_config" in config_of(folder)
    loader = "AutoModelForImageTextToText" if has_towers else "AutoModelForCausalLM"
    model, report = getattr(transformers, loader).from_pretrained(
        without_mxfp4(folder, work / "decoded"),
        dtype=torch.float32,
        attn_implementation="eager",  # the one that has soft caps and sinks
        output_loading_info=True,
    )
    lacking = [key for key in report["missing_keys"] if not has_towers or "language" in key]
    lacking = [key for key in lacking if not re.search(HASH_CONSTANTS, key)]
    if lacking or report["unexpected_keys"]:
        sys.exit(f"{name}: lacks {lacking}, and should not have {report['unexpected_keys']}")
    cache_latents_in_f16(model)
    return folder, model


def log_probabilities(model: torch.nn.Module, tokens: list[int]) -> torch.Tensor:
    """With keys and values in f16, as we cache them. Rounding can change a choice of expert."""
    code = sys.modules[type(model.get_decoder()).__module__]
    attend = code.eager_attention_forward

    def attend_in_f16(
        module: object, query: object, *rest: torch.Tensor, **named: object
    ) -> object:
        if hasattr(module, "expand_kv"):
            return attend(module, query, *rest, **named)
        return attend(module, query, *in_f16(rest[:2]), *rest[2:], **named)

    with torch.no_grad(), patch.object(code, "eager_attention_forward", attend_in_f16):
        return model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1)


def with_runner_up(
    model: torch.nn.Module, tokens: list[int], swapped: Choice | None
) -> tuple[torch.Tensor, list[Choice]]:
    """At the swapped choice, the last expert gives way to the next best. Also finds the ties."""
    top_k = torch.topk
    layers = itertools.count()
    ties: list[Choice] = []

    def choose(scores: torch.Tensor, k: int, dim: int = -1, **_: bool) -> tuple[torch.Tensor, ...]:
        if scores.dim() == 3 and len(scores) == 1:  # an indexer's choice of blocks
            return tuple(part[None] for part in choose(scores[0], k))
        if scores.dim() != 2 or k == scores.shape[1]:  # no choice of experts or of their groups
            return top_k(scores, k, dim)
        layer = next(layers)
        logits = scores if scores.min() < 0 else scores.log()  # some routers rank shares
        last, runner_up = top_k(logits, k + 1, dim).values[:, -2:].T
        is_tied = last - runner_up < TIE * logits[logits.isfinite()].std()
        ties.extend((layer, position) for position in is_tied.nonzero().flatten().tolist())

        experts = top_k(scores, k + 1, dim).indices
        if swapped and swapped[0] == layer:
            experts[swapped[1], k - 1] = experts[swapped[1], k]
        return scores.gather(dim, experts[:, :k]), experts[:, :k]

    with patch.object(torch, "topk", choose), patch.object(torch.Tensor, "topk", choose):
        return log_probabilities(model, tokens)[EXPORTED_POSITIONS], ties


def rounded(rows: torch.Tensor) -> list[float]:
    return rows.double().round(decimals=6).flatten().tolist()


def saved_by_transformers(model: torch.nn.Module, seeded: Path, to: Path) -> Path:
    if "quantization_config" in config_of(seeded):
        # It cannot save MXFP4 without a GPU either.
        return Path(shutil.copytree(seeded, to, dirs_exist_ok=True))
    model.save_pretrained(to)
    for file in seeded.glob("tokenizer*.json"):
        shutil.copy(file, to)
    return to


def convert(folder: Path, seeded: Path, output: Path) -> Path:
    """Runs llama.cpp's converter, whose folders are on the path by now."""
    import conversion
    import gguf

    converter = conversion.get_model_class(config_of(folder)["architectures"][0])
    if converter.supports_mtp_export:
        converter.no_mtp = True

    config = config_of(seeded)
    settings = converter.load_hparams(folder, False)
    for key, value in config.get("text_config", config).items():
        if key in PUBLISHED_KEYS:
            settings.get("text_config", settings)[key] = value
    if "E" not in settings.get("hybrid_override_pattern", "E"):
        del settings["num_experts_per_tok"]  # which would make it a Nemotron with experts
    with patch.object(conversion.ModelBase, "load_hparams", lambda *_, **__: settings):
        writer = converter(folder, gguf.LlamaFileType.ALL_F32, output, eager=True, hparams=settings)
    writer = getattr(writer, "impl", writer)  # Mistral 3's hands its work on

    # It knows only the vocabularies of published models.
    writer.set_vocab = writer._set_vocab_gpt2
    writer.get_vocab_base_pre = lambda _: "gpt-2"
    writer.write()
    return output


def error_of(
    path: Path, model: torch.nn.Module, options: argparse.Namespace
) -> tuple[float, list[str]]:
    """Of the worst of 8 steps: the RMS error of the logits, over their deviation."""
    command = [options.build / "bin/host", "run", "-m", path, "-p", PROMPT, "-n", "8", "--json"]
    command += ["-c", str(CONTEXT), "--temp", "0", "--ignore-eos", "--logprobs", "1000"]
    run = subprocess.run(command + options.host_arguments, capture_output=True, text=True)
    if run.returncode != 0:
        print(run.stderr, end="", file=sys.stderr)
        return float("inf"), []
    result = json.loads(run.stdout)
    steps = [sorted(step, key=lambda entry: entry["id"]) for step in result["logprobs"]]
    ours = torch.tensor([[entry["logprob"] for entry in step] for step in steps])
    theirs = log_probabilities(model, result["prompt_tokens"] + result["tokens"][:-1])
    theirs = theirs[-len(ours) :, : ours.shape[1]]  # the converter cuts Gemma's padding
    return ((ours - theirs).std(-1) / theirs.std(-1)).max().item(), result["devices"]


def save_sources(name: str, model: torch.nn.Module, seeded: Path, to: Path) -> dict[str, Path]:
    sources = {"folder": saved_by_transformers(model, seeded, to / "folder")}
    if name not in CASES["lost_in_gguf"] + CASES["without_converter"]:
        sources["gguf"] = convert(sources["folder"], seeded, to / "model.gguf")
    return sources


def tolerance_of(seeded: Path) -> float:
    return QUANTIZED_TOLERANCE if "quantization_config" in config_of(seeded) else FLOAT_TOLERANCE


def chosen_cases(options: argparse.Namespace) -> list[str]:
    return [name for name in CASES["cases"] if re.search(options.filter, name)]


def compare(options: argparse.Namespace) -> int:
    failures = 0
    for name in chosen_cases(options):
        with tempfile.TemporaryDirectory() as directory:
            work = Path(directory)
            seeded, model = generate(options.build, name, work)
            for kind, path in save_sources(name, model, seeded, work).items():
                error, devices = error_of(path, model, options)
                passed = error < tolerance_of(seeded)
                failures += not passed
                verdict = "passed" if passed else "FAILED"
                print(f"{name:24}{kind:8}{error:9.1e}  {verdict}  {' '.join(devices)}", flush=True)
    return 1 if failures else 0


def export(options: argparse.Namespace) -> int:
    prompt = list(PROMPT.encode())
    for name in chosen_cases(options):
        with tempfile.TemporaryDirectory() as directory:
            seeded, model = generate(options.build, name, Path(directory))
            save_sources(name, model, seeded, options.to / name)
            rows, ties = with_runner_up(model, prompt, None)
            changes = (with_runner_up(model, prompt, tie)[0] - rows for tie in ties)
            answers = {
                "context": CONTEXT,
                "prompt": prompt,
                "positions": EXPORTED_POSITIONS,
                "tolerance": tolerance_of(seeded),
                "log_probabilities": rounded(rows),
                "changes_by_ties": [rounded(change) for change in changes if change.any()],
            }
        (options.to / name / "expected.json").write_text(json.dumps(answers))
    return 0


def record_long_rope(build: Path) -> None:
    """Greedy answers by transformers' own generation, which computes its cache again midway."""
    with tempfile.TemporaryDirectory() as directory:
        _, model = generate(build, "phi3_long", Path(directory))
    answers = []
    for length in LONG_ROPE_PROMPT_LENGTHS:
        result = model.generate(
            torch.tensor([list(PROMPT[:length].encode())]),
            max_new_tokens=LONG_ROPE_ANSWER_LENGTH,
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        rows = torch.cat(result.logits).log_softmax(-1)[:, :RECORDED_TOKENS]
        numbers = (", ".join(f"{x:.4f}" for x in row) for row in rows)
        answers.append(
            f' {{"prompt": "{PROMPT[:length]}",\n'
            f'  "tokens": {result.sequences[0, length:].tolist()},\n'
            '  "log_probabilities": [\n' + ",\n".join(f"   [{row}]" for row in numbers) + "]}"
        )
    (HERE / "long_rope.json").write_text("[\n" + ",\n".join(answers) + "\n]\n")


def record(options: argparse.Namespace) -> int:
    chosen = chosen_cases(options)
    if "phi3_long" in chosen:
        record_long_rope(options.build)
    earlier = json.loads((HERE / "recorded.json").read_text())["log_probabilities"]
    lines = []
    for name in (name for name in CASES["cases"] if name not in CASES["not_recorded"]):
        rows = earlier.get(name)
        if name in chosen or rows is None:
            with tempfile.TemporaryDirectory() as directory:
                _, model = generate(options.build, name, Path(directory))
                rows = log_probabilities(model, list(PROMPT.encode()))[RECORDED_POSITIONS]
        numbers = (", ".join(f"{x:.4f}" for x in row[:RECORDED_TOKENS]) for row in rows)
        lines.append(f'  "{name}": [\n' + ",\n".join(f"   [{row}]" for row in numbers) + "]")
    head = {
        "transformers": transformers.__version__,
        "context": CONTEXT,
        "prompt": PROMPT,
        "positions": RECORDED_POSITIONS,
    }
    fields = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in head.items())
    text = "{\n" + fields + ' "log_probabilities": {\n' + ",\n".join(lines) + "\n }\n}\n"
    (HERE / "recorded.json").write_text(text)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="Other arguments, such as --device cuda0, go to `host run`.",
        allow_abbrev=False,
    )
    actions = {"compare": compare, "export": export, "record": record}
    parser.add_argument("action", choices=actions)
    parser.add_argument("--build", type=Path, default=HERE.parent.parent / "build")
    parser.add_argument("--llama-cpp", type=Path, help="its source, for compare and export")
    parser.add_argument("--to", type=Path, default=Path("architectures"), help="for export")
    parser.add_argument("--filter", default="", help="only the cases whose name has this pattern")
    options, options_of_host = parser.parse_known_args()
    options.host_arguments = options_of_host
    if options.llama_cpp:
        sys.path[:0] = [str(options.llama_cpp), str(options.llama_cpp / "gguf-py")]
    elif options.action != "record":
        parser.error(f"{options.action} needs --llama-cpp")

    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    return actions[options.action](options)


if __name__ == "__main__":
    sys.exit(main())
