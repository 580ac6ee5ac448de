#!/usr/bin/env python3
"""Writes draft_heads.json: what the reference of each kind of head proposes, on seeded models.

Multi-token prediction is transformers' MtpLayer, and Gemma 4's assistant its model of that name.
Transformers has no EAGLE-3 and no head for Nemotron or Qwen3.8, so those are built here from its
layers. GGUF's names come from the table of llama.cpp's converter.

Needs the packages torch and transformers.
"""

import argparse
import copy
import json
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen4
from with_transformers import HERE, PROMPT, config_of

CASES = [
    "mtp for qwen3_5",
    "mtp for qwen3_next",
    "mtp for qwen4_exp",
    "mtp for qwen4_exp_silu",
    "mtp for deepseek_v3",
    "mtp for glm4_moe",
    "mtp for nemotron_h_moe",
    "assistant for gemma4",
    "assistant for gemma4_moe",
    "eagle3 for qwen2",
    "eagle3.1 for llama_linear",
]

# The answer is long enough that a head which waits must catch up, and crosses three pages.
PROMPT_LENGTH = 60
LENGTH = 210
DEPTH = 3

# A draft is recorded up to its first token that leads by less than this.
CLEAR_LEAD = 0.05

# Rounding can also turn a router's choice of experts, and so change all logits at once. A draft is
# firm as far as several runs agree whose matmuls have this much relative noise.
NOISE = 0.0015
NOISY_RUNS = 6

# Takes the tokens that were drafted so far, and returns the logits of the next.
Drafter = Callable[[list[int]], torch.Tensor]


def causal(length):
    return torch.full((length, length), -torch.inf).triu(1)[None, None]


def rotation(model, hidden):
    positions = torch.arange(hidden.shape[1])[None]
    rotary = getattr(model.get_decoder(), "rotary_emb", None)
    if hasattr(rotary, "mrope_section"):
        positions = positions.expand(3, -1, -1)
    return rotary and rotary(hidden, positions)


def chained(model, step, text, hidden) -> Drafter:
    """Position p has the token after it, and a drafted token the head's own last hidden row."""

    def logits_after(drafted):
        nonlocal hidden
        tokens = torch.tensor([text[1:] + drafted])
        own, logits = step(model.get_input_embeddings()(tokens), hidden)
        hidden = torch.cat([hidden, own[:, -1:]], 1)
        return logits[0, -1]

    return logits_after


def stacked_experts(tensors):
    """Transformers holds the matrices of all experts in one tensor, with gate and up joined."""
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in (name for name in tensors if ".experts.0.up_proj" in name):
        prefix = name.partition("0.up_proj")[0]
        count = sum(each.startswith(prefix) and "up_proj" in each for each in tensors)

        def stack(part, prefix=prefix, count=count):
            return torch.stack([tensors[f"{prefix}{i}.{part}.weight"] for i in range(count)])

        if f"{prefix}0.gate_proj.weight" in tensors:
            result[prefix + "gate_up_proj"] = torch.cat([stack("gate_proj"), stack("up_proj")], 1)
        else:
            result[prefix + "up_proj"] = stack("up_proj")
        result[prefix + "down_proj"] = stack("down_proj")
    return result | {name: each for name, each in tensors.items() if name.endswith("_proj")}


def below(tensors, prefix):
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}


def predicting_layer(model, folder):
    decoder = model.get_decoder()
    tensors = load_file(folder / "model/model.safetensors")
    last = len(decoder.layers) - 1
    if "mtp.fc.weight" in tensors:
        names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        block = below(tensors, "mtp.layers.0.")
        own = {ours: tensors[f"mtp.{name}.weight"] for ours, name in names.items()}
        own["post_norm"] = tensors["mtp.norm.weight"]
    else:
        block = below(tensors, f"model.layers.{last + 1}.")
        own = {name: block.pop(f"{name}.weight") for name in ("eh_proj", "enorm", "hnorm")}
        own["post_norm"] = block.pop("shared_head.norm.weight")
    layer = MtpLayer(decoder.config, type(decoder.layers[last]), type(decoder.norm), last)
    layer.load_state_dict(
        {f"{name}.weight": tensor for name, tensor in own.items()}
        | {f"mtp_block.{name}": tensor for name, tensor in stacked_experts(block).items()}
    )

    def step(embedded, hidden):
        own = layer(embedded, hidden, rotation(model, hidden), causal(hidden.shape[1]), None, None)
        return own, model.lm_head(own)

    return lambda text, result: chained(model, step, text, result.hidden_states[-1])


def nemotron_layers(model, folder):
    decoder = model.get_decoder()
    tensors = load_file(folder / "model/model.safetensors")
    parts = [below(tensors, f"mtp.layers.{number}.") for number in (0, 1)]
    projection = parts[0].pop("eh_proj.weight").float()
    norms = {}
    for part, name in ((0, "enorm"), (0, "hnorm"), (1, "final_layernorm")):
        norms[name] = copy.deepcopy(decoder.norm_f)
        norms[name].load_state_dict({"weight": parts[part].pop(f"{name}.weight")})
    blocks = copy.deepcopy(decoder.layers[-2:])
    for block, part in zip(blocks, parts, strict=True):
        block.load_state_dict(stacked_experts(part))

    def step(embedded, hidden):
        own = torch.cat([norms["enorm"](embedded), norms["hnorm"](hidden)], -1) @ projection.T
        for block in blocks:
            own = block(own, attention_mask=causal(own.shape[1]))
        own = norms["final_layernorm"](own)
        return own, model.lm_head(own)

    return lambda text, result: chained(model, step, text, result.hidden_states[-1])


def stream_layer(model, folder):
    """Qwen3.8's head, as vLLM wires it, with an indexer that has room for the whole text."""
    decoder = model.get_decoder()
    tensors = below(load_file(folder / "model/model.safetensors"), "mtp.")
    config = copy.deepcopy(decoder.config)
    config.indexer_budget = 8 * LENGTH
    block = type(decoder.layers[-1])(config, len(decoder.layers) - 1).eval()
    block.load_state_dict(stacked_experts(below(tensors, "layers.0.")))
    mixer = copy.deepcopy(decoder.hyper_connection_mixer)
    mixer.load_state_dict(below(tensors, "hyper_connection_mixer."))
    last = {}
    decoder.layers[-1].register_forward_hook(lambda _layer, _inputs, y: last.update(streams=y))

    def project(x, name):
        gain = 1 + tensors[f"pre_fc_norm_{name}.weight"].float()
        x = torch.nn.functional.rms_norm(x, gain.shape, gain, config.rms_norm_eps)
        return x.unflatten(-1, (-1, config.hidden_size)) @ tensors[f"fc_{name}.weight"].float().T

    def step(embedded, hidden):
        own = (project(embedded, "embedding") + project(hidden, "hidden")).flatten(-2)
        mask = qwen4.create_compression_mask(
            config=config, inputs_embeds=embedded, attention_mask=None, cache=None
        )
        own = block(own, rotation(model, embedded), mask)
        return own, model.lm_head(mixer(own))

    return lambda text, _result: chained(model, step, text, last["streams"])


def read_head(folder):
    import gguf

    reader = gguf.GGUFReader(folder / "head.gguf")
    return {each.name: torch.tensor(each.data) for each in reader.tensors}, reader.fields


def assistant(model, folder):
    import gguf

    tensors, _ = read_head(folder)
    outer = model.config.get_text_config()
    settings = config_of(folder / "model")
    settings = settings.get("text_config", settings) | {
        "model_type": "gemma4_text",
        "hidden_size": outer.hidden_size // 2,
        "intermediate_size": 3 * outer.hidden_size // 2,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
    }
    config = transformers.Gemma4AssistantConfig(
        text_config=settings, backbone_hidden_size=outer.hidden_size
    )
    head = transformers.Gemma4AssistantForCausalLM(config).eval()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4_ASSISTANT, 2)
    stored = {}
    for name in head.state_dict():
        tied = name.replace("lm_head", "model.embed_tokens").removesuffix(".weight")
        stored[name] = tensors[names.get_name(tied) + ".weight"]
    head.load_state_dict(stored)

    def drafter(text, result):
        shared = dict(result.shared_kv_states)
        shared["sliding_attention"] = tuple(
            each[:, :, -outer.sliding_window :] for each in shared["sliding_attention"]
        )
        hidden = result.hidden_states[-1][:, -1:]

        def logits_after(drafted):
            nonlocal hidden
            embedded = model.get_input_embeddings()(torch.tensor([(text + drafted)[-1:]]))
            own = head(
                inputs_embeds=torch.cat([embedded, hidden], -1),
                position_ids=torch.tensor([[len(text) - 1]]),
                shared_kv_states=shared,
            )
            hidden = own.last_hidden_state
            return own.logits[0, -1]

        return logits_after

    return drafter


def eagle3(model, folder):
    tensors, keys = read_head(folder)
    config = model.config

    def norm(x, name):
        gain = tensors[f"{name}.weight"]
        return torch.nn.functional.rms_norm(x, gain.shape, gain, config.rms_norm_eps)

    def linear(x, name):
        return x @ tensors[f"{name}.weight"].T

    def heads(x, name, is_turned):
        """The converter makes neighbours of the elements that RoPE turns together."""
        rows = linear(x, name).unflatten(-1, (-1, config.head_dim))
        return (torch.cat([rows[..., ::2], rows[..., 1::2]], -1) if is_turned else rows).transpose(
            1, 2
        )

    def step(embedded, hidden):
        normed = norm(hidden, "blk.0.attn_norm_2")
        both = torch.cat([norm(embedded, "blk.0.attn_norm"), normed], -1)
        q, k, v = (heads(both, f"blk.0.attn_{part}", part != "v") for part in "qkv")
        q, k = llama.apply_rotary_pos_emb(q, k, *rotation(model, hidden))
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        own = normed if keys["eagle3.norm_before_residual"].contents() else hidden
        own = own + linear(mixed.transpose(1, 2).flatten(2), "blk.0.attn_output")
        inner = norm(own, "blk.0.ffn_norm")
        inner = torch.nn.functional.silu(linear(inner, "blk.0.ffn_gate")) * linear(
            inner, "blk.0.ffn_up"
        )
        own = own + linear(inner, "blk.0.ffn_down")
        if "d2t" not in tensors:
            return own, model.lm_head(norm(own, "output_norm"))
        logits = torch.full((*own.shape[:2], config.vocab_size), -torch.inf)
        logits[..., tensors["d2t"]] = linear(norm(own, "output_norm"), "output")
        return own, logits

    def drafter(text, result):
        layers = keys["eagle3.target_layers"].contents()
        taps = torch.cat([result.hidden_states[layer] for layer in layers], -1)
        taps = norm(taps, "enc.output_norm") if keys["eagle3.norm_before_fc"].contents() else taps
        return chained(model, step, text, linear(taps, "fc"))

    return drafter


def record(name, build):
    """Most tokens of the answer are the head's own, so drafts of any length are accepted."""
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory)
        subprocess.run([build / "test/bin/generate-model", name, folder], check=True)
        has_towers = "text_config" in config_of(folder / "model")
        loader = "AutoModelForImageTextToText" if has_towers else "AutoModelForCausalLM"
        model = getattr(transformers, loader).from_pretrained(
            folder / "model", dtype=torch.float32, attn_implementation="eager"
        )
        kinds = {
            "assistant": assistant,
            "eagle3": eagle3,
            "nemotron": nemotron_layers,
            "qwen4": stream_layer,
        }
        kind = next((kinds[word] for word in kinds if word in name), predicting_layer)
        make_drafter = kind(model, folder)

    wanted = {"return_shared_kv_states": True} if kind is assistant else {}

    def draft_for(text):
        tokens = torch.tensor([text[:-1]])
        result = model(tokens, output_hidden_states=True, use_cache=False, **wanted)
        logits_after = make_drafter(text, result)
        draft = []
        while len(draft) < DEPTH:
            best = logits_after(draft).topk(2)
            if best.values[0] - best.values[1] < CLEAR_LEAD:
                break
            draft.append(best.indices[0].item())
        return draft

    def add_noise(module, _inputs, y):
        if not isinstance(module, torch.nn.Linear):
            return y
        return y + NOISE * y.square().mean(-1, keepdim=True).sqrt() * torch.randn_like(y)

    torch.manual_seed(0)
    has_experts = any("experts" in key for key in model.state_dict())
    text = list(PROMPT[: PROMPT_LENGTH + 1].encode())
    drafts, firm = [], []
    while len(text) < LENGTH:
        draft = draft_for(text)
        with torch.nn.modules.module.register_module_forward_hook(add_noise):
            noisy = [draft_for(text) for _ in range(NOISY_RUNS if has_experts else 0)]
        drafts.append(draft)
        firm.append(
            max(n for n in range(len(draft) + 1) if all(run[:n] == draft[:n] for run in noisy))
        )
        is_taken = draft and len(text) * len(text) % 7 != 2
        text.append(draft[0] if is_taken else ord(PROMPT[len(text)]))
    return {"text": text, "drafts": drafts, "firm": firm}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parent.parent / "build")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source")
    options = parser.parse_args()
    sys.path.insert(0, str(options.llama_cpp / "gguf-py"))
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    with torch.no_grad():
        cases = {name: record(name, options.build) for name in CASES}
    lines = (
        f' "{name}": {json.dumps(case, separators=(",", ":"))}' for name, case in cases.items()
    )
    (HERE / "draft_heads.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
