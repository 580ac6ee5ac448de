#!/usr/bin/env python3
"""Checks the embedders and rerankers against sentence-transformers, which it needs.

record:    writes recorded.json from the seeded models of cases.json, for the ordinary tests.
converted: has llama.cpp convert the seeded models, and compares `host` on those files with that.
published: downloads four published models, and compares `host` on them, alone and in a batch.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

HERE = Path(__file__).parent
CASES = json.loads((HERE / "cases.json").read_text())
RECORDED_NUMBERS = 16  # of each vector
TOLERANCE = 1e-2  # twice that of a float matmul

PUBLISHED_EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
PUBLISHED_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How do bees find flowers?"
TEXTS = [
    "Honeybees tell each other where flowers are by dancing.",
    "Bees see ultraviolet patterns on petals, which guide them to nectar.",
    "The 7:45 train to Zürich doesn't stop at Baden (costs $12.50)!",
    "Пчёлы находят цветы по запаху и цвету.",
    "蜜蜂通过舞蹈告诉同伴花的位置。",
    "ミツバチはダンスで花の場所を伝えます。ﾊﾁ１２３",
    "꿀벌은 춤으로 꽃의 위치를 알린다.",
    "يجد النحل الأزهار عن طريق الرائحة.",
    "मधुमक्खियाँ फूलों को गंध से ढूँढती हैं।",
    "ผึ้งหาดอกไม้ด้วยกลิ่น",
    "ΜΈΛΙΣΣΕΣ βρίσκουν λουλούδια; İstanbul, Vie\u0323\u0302t Nam \U0001f41d\u200d!",
    "  two\tlines\r\nwith [SEP] and <s> in them\u00a0 ",
    "",
    "x" * 120,
    "A hive holds many thousand bees, and each has its task. " * 60,
]

# Qwen's model card gives this use of its rerankers.
QWEN_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {}\n<Document>: {}"
)
QWEN_ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

# The converter needs these as Nomic published them, not as transformers saves them.
NOMIC_SETTINGS = {
    "n_positions": 8192,
    "activation_function": "swiglu",
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(["causal", "prenorm", "rotary_emb_interleaved"], False),
    **dict.fromkeys(["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
}


def is_reranker(name: str) -> bool:
    return name.endswith(("reranker", "classifier", "template"))


def qwen_scores(folder: Path, has_head: bool) -> tuple[list[list[float]], int]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kind = "AutoModelForSequenceClassification" if has_head else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_pretrained(folder, dtype=torch.float32)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    ending = tokenizer.encode(QWEN_ENDING)
    room = model.config.max_position_embeddings - len(ending)
    rows, tokens = [], 0
    for text in CASES["texts"]:
        ids = tokenizer.encode(QWEN_OPENING.format(CASES["query"], text))[:room] + ending
        logits = model(torch.tensor([ids])).logits[0]
        rows.append([float(logits[0] if has_head else logits[-1, yes] - logits[-1, no])])
        tokens += len(ids)
    return rows, tokens


def reference(folder: Path, texts: list[str], query: str | None) -> tuple[list[list[float]], int]:
    """Returns a row for each text, and the number of tokens that the model read."""
    settings = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}
    model = (CrossEncoder if query else SentenceTransformer)(str(folder), **settings)
    counts = []
    model[0].register_forward_pre_hook(
        lambda _, given: counts.append(given[0]["input_ids"].numel())
    )
    if query:
        pairs = [(query, text) for text in texts]
        rows = model.predict(pairs, batch_size=1, activation_fn=torch.nn.Identity())[:, None]
    else:
        rows = model.encode(texts, batch_size=1)
    return rows.tolist(), sum(counts)


def run_host(
    options: argparse.Namespace, model: Path, texts: list[str], query: str | None
) -> np.ndarray:
    command = [options.build / "bin/host", "embed", "-m", model, "--truncate", "--json"]
    command += [f"--prompt={text}" for text in texts] + (["--query", query] if query else [])
    output = subprocess.run(command + options.rest, capture_output=True, text=True, check=False)
    if output.returncode != 0:
        raise RuntimeError(output.stderr.strip())
    return np.array([row.get("embedding") or [row["logit"]] for row in json.loads(output.stdout)])


def generate(options: argparse.Namespace, name: str, work: Path) -> Path:
    subprocess.run([options.build / "test/bin/generate-encoder", name, work / name], check=True)
    return work / name


def record(options: argparse.Namespace, work: Path) -> bool:
    entries = []
    for name in CASES["cases"]:
        folder = generate(options, name, work)
        if name in ("qwen3-reranker", "qwen3-classifier"):
            rows, tokens = qwen_scores(folder, name == "qwen3-classifier")
        else:
            query = CASES["query"] if is_reranker(name) else None
            rows, tokens = reference(folder, CASES["texts"], query)
        kept = [[float(f"{x:.5g}") for x in row[:RECORDED_NUMBERS]] for row in rows]
        lines = ",\n    ".join(map(json.dumps, kept))
        sizes = f'"tokens": {tokens}, "dimensions": {len(rows[0])}'
        entries.append(f'  "{name}": {{{sizes}, "rows": [\n    {lines}]}}')
    (HERE / "recorded.json").write_text("{\n" + ",\n".join(entries) + "\n}\n")
    return True


def convert(folder: Path, output: Path) -> Path:
    """Runs llama.cpp's converter, whose folders are on the path by now."""
    import conversion
    import gguf

    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    kind = gguf.LlamaFileType.ALL_F32
    settings = converter.load_hparams(folder, False)
    if config["model_type"] == "nomic_bert":
        settings |= NOMIC_SETTINGS
    writer = converter(
        folder, kind, output, eager=True, hparams=settings, sentence_transformers_dense_modules=True
    )
    writer.get_vocab_base_pre = lambda _: "gpt-2"  # It knows only published vocabularies.
    if config["model_type"] in ("gemma3_text", "qwen3"):
        writer.set_vocab = writer._set_vocab_gpt2
    writer.write()
    return output


def converted(options: argparse.Namespace, work: Path) -> bool:
    """It takes the cases that the converter knows, and of which GGUF's keys can say enough."""
    sys.path[:0] = [str(options.llama_cpp), str(options.llama_cpp / "gguf-py")]
    recorded: dict[str, Any] = json.loads((HERE / "recorded.json").read_text())
    flags = {"bert": ["-c", "160"], "nomic-bert": ["-c", "200", "--embd-normalize", "-1"]}
    # The converter takes every sixth of EmbeddingGemma's layers to have no window.
    pattern = "gemma-embedding.attention.sliding_window_pattern=int:2"
    flags["embeddinggemma"] = ["--override-kv", pattern]
    errors = []
    for name in [*flags, "qwen3-embedding", "qwen3-reranker", "xlm-roberta-reranker"]:
        file = convert(generate(options, name, work), work / f"{name}.gguf")
        flagged = argparse.Namespace(build=options.build, rest=options.rest + flags.get(name, []))
        query = CASES["query"] if is_reranker(name) else None
        ours = run_host(flagged, file, CASES["texts"], query)[:, :RECORDED_NUMBERS]
        theirs = np.array(recorded[name]["rows"])
        errors.append(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
        print(f"{name:24} error {errors[-1]:.1e}", flush=True)
    return max(errors) < TOLERANCE


def published(options: argparse.Namespace, _: Path) -> bool:
    verdicts = []
    for name in [*PUBLISHED_EMBEDDERS, PUBLISHED_RERANKER]:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))
        query = QUERY if name == PUBLISHED_RERANKER else None
        theirs = np.array(reference(folder, TEXTS, query)[0])
        # With steps of one token, each text has a step to itself.
        for way, flags in [("in a batch", []), ("alone", ["-b", "1"])]:
            flagged = argparse.Namespace(build=options.build, rest=options.rest + flags)
            ours = run_host(flagged, folder, TEXTS, query)
            lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
            if query:
                verdicts.append(list(np.argsort(ours[:, 0])) == list(np.argsort(theirs[:, 0])))
                result = f"largest difference of logits {abs(ours - theirs).max():.1e}"
            else:
                cosine = ((ours * theirs).sum(axis=1) / lengths[0] / lengths[1]).min()
                verdicts.append(cosine > 0.999 and np.allclose(*lengths, rtol=TOLERANCE))
                result = f"least cosine {cosine:.7f}"
            print(f"{name} {way}: {result}, {'passed' if verdicts[-1] else 'failed'}", flush=True)
    return all(verdicts)


def main() -> None:
    commands = {"record": record, "converted": converted, "published": published}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other arguments, such as --device vulkan0, go to `host embed`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build")
    parser.add_argument("--llama-cpp", type=Path, help="its source, for `converted`")
    options, rest = parser.parse_known_args()
    options.rest = rest
    if options.command == "converted" and not options.llama_cpp:
        parser.error("`converted` needs --llama-cpp")
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        sys.exit(0 if commands[options.command](options, Path(work)) else 1)


if __name__ == "__main__":
    main()
