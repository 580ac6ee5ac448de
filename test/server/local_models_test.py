"""`list`, `rm` and models by name, in a folder, the Hugging Face cache and Ollama's store."""

import hashlib
import json
import subprocess
import tempfile
import unittest
from pathlib import Path

import scripted_model
from harness import BUILD, ENVIRONMENT, SCRATCH, SCRIPTED, Server

MODEL = SCRIPTED.read_bytes()
scripted_model.write(SCRATCH / "foreign.gguf", keys={"general.architecture": "whisper"})
FOREIGN = (SCRATCH / "foreign.gguf").read_bytes()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


class LocalModels(unittest.TestCase):
    def setUp(self):
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.environment = {
            "HF_HUB_CACHE": str(self.root / "hub"),
            "OLLAMA_MODELS": str(self.root / "ollama"),
            "BACKPLANE_MODELS_DIR": str(self.root / "models"),
        }

    def add_to_cache(self, repository, name, data, commit="c1"):
        folder = self.root / "hub" / f"models--{repository.replace('/', '--')}"
        digest = hashlib.sha256(data).hexdigest()
        put(folder / "blobs" / digest, data)
        put(folder / "refs/main", commit.encode())
        (folder / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        (folder / "snapshots" / commit / name).symlink_to(f"../../blobs/{digest}")
        return folder / "blobs" / digest

    def add_to_ollama(self, path, **blobs):
        layers = []
        for kind, data in blobs.items():
            digest = hashlib.sha256(data).hexdigest()
            put(self.root / f"ollama/blobs/sha256-{digest}", data)
            media_type = f"application/vnd.ollama.image.{kind}"
            layers.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
        put(self.root / "ollama/manifests" / path, json.dumps({"layers": layers}).encode())

    def host(self, *arguments):
        return subprocess.run(
            [BUILD / "bin/host", *arguments, "--plugin-dir", SCRATCH],
            env=ENVIRONMENT | self.environment,
            input="",
            capture_output=True,
            text=True,
        )

    def listed(self):
        return {
            model["name"]: model
            for model in json.loads(self.host("list", "--json").stdout)["models"]
        }

    def fill(self):
        put(self.root / "models/plain.gguf", MODEL)
        put(self.root / "models/mmproj-plain.gguf", FOREIGN)
        put(self.root / "models/maker/inner.gguf", MODEL)
        self.add_to_cache("o/r", "r-Q4_K_M.gguf", MODEL)
        self.add_to_cache("o/r", "r-Q8_0.gguf", FOREIGN)
        self.add_to_ollama("registry.ollama.ai/library/tiny/latest", model=MODEL)
        self.add_to_ollama("registry.ollama.ai/me/tuned/v1", model=MODEL, adapter=b"x")
        self.add_to_ollama("hf.co/p/q/Q2_K", model=MODEL)
        put(self.root / "ollama/manifests/a/b/c/d", b"no manifest")

    def test_list_shows_every_store_and_what_runs(self):
        self.fill()
        models = self.listed()
        self.assertEqual(
            {name: (model["store"], model["runs"]) for name, model in models.items()},
            {
                "plain": ("folder", True),
                "inner": ("folder", True),
                "o/r:Q4_K_M": ("huggingface", True),
                "o/r:Q8_0": ("huggingface", False),
                "tiny:latest": ("ollama", True),
                "me/tuned:v1": ("ollama", False),
                "hf.co/p/q:Q2_K": ("ollama", True),
            },
        )
        self.assertEqual(models["tiny:latest"]["bytes"], len(MODEL))
        self.assertRegex(self.host("list").stdout, r"o/r:Q8_0 +0.9 MiB .* no: .*whisper")

    def test_chat_takes_every_kind_of_name(self):
        self.fill()
        url = "https://huggingface.co/o/r/resolve/main/r-Q4_K_M.gguf?download=true"
        for name in (
            SCRIPTED,
            "plain",
            "maker",
            "tiny",
            "o/r",
            "o/r:q4_k_m",
            "hf.co/o/r",
            url,
            "p/q:Q2_K",
        ):
            result = self.host("chat", name, "-p", "x", "--temp", "0", "-c", "64", "-t", "1")
            self.assertEqual(result.stdout, "Hello, world!\n", result.stderr)
        for name, message in {
            "missing": "`backplane list`",
            "models/missing.gguf": "missing.gguf",
            "me/tuned:v1": "--lora",
            "https://huggingface.co/o/r/tree/other": "branch main",
            "file:///model.gguf": "not on Hugging Face",
        }.items():
            self.assertIn(message, self.host("chat", name, "-p", "x").stderr)

    def test_a_server_without_a_model_offers_those_that_run(self):
        self.fill()
        with Server("-c", "64", model=None, environment=self.environment) as server:
            names = {model["name"] for model in server.call("/api/tags")[1]["models"]}
            self.assertEqual(
                names, {name for name, model in self.listed().items() if model["runs"]}
            )
            for name in ("tiny", "o/r:Q4_K_M"):
                self.assertEqual(server.call("/api/generate", {"model": name})[0], 200)

    def test_rm_frees_what_only_that_model_uses(self):
        old = self.add_to_cache("o/r", "r-Q4_0.gguf", b"old", commit="c0")
        shared = self.add_to_cache("o/r", "r-Q4_0.gguf", b"shared")
        self.add_to_cache("o/r", "r-Q8_0.gguf", b"shared")
        projector = self.add_to_cache("o/r", "mmproj-F16.gguf", b"projector")
        self.assertIn("o/r:Q4_0 or o/r:Q8_0", self.host("rm", "o/r").stderr)
        self.assertEqual(json.loads(self.host("rm", "o/r:Q4_0", "--json").stdout)["freed_bytes"], 3)
        self.assertEqual([blob.exists() for blob in (old, shared, projector)], [False, True, True])
        self.assertEqual(list(self.listed()), ["o/r:Q8_0"])
        self.assertEqual(self.host("rm", "o/r:Q8_0").returncode, 0)
        self.assertEqual(list((self.root / "hub").iterdir()), [])

    def test_rm_keeps_what_other_weights_of_a_repository_need(self):
        names = ("config.json", "model.safetensors", "pytorch_model.bin")
        blobs = [self.add_to_cache("o/r", name, name.encode()) for name in names]
        self.assertEqual(self.host("rm", "o/r").returncode, 0)
        self.assertEqual([blob.exists() for blob in blobs], [True, False, True])

    def test_rm_takes_all_parts_and_no_other_file_of_a_folder(self):
        folder = self.root / "models"
        for name in ("m-00001-of-00002.gguf", "m-00002-of-00002.gguf", "notes.txt"):
            put(folder / name, b"x")
        self.assertEqual(self.host("rm", "m").returncode, 0)
        self.assertEqual([path.name for path in folder.iterdir()], ["notes.txt"])

    def test_rm_keeps_weights_that_the_model_does_not_load(self):
        folder = self.root / "models/tuned"
        kept = ["model_best.safetensors", "model_v1/weights.safetensors"]
        for name in ("config.json", "model.safetensors", *kept):
            put(folder / name, b"x")
        self.assertEqual(self.host("rm", "tuned").returncode, 0)
        self.assertEqual(sorted(folder.rglob("*.*")), [folder / name for name in kept])

    def test_a_dense_head_is_a_part_of_its_embedder(self):
        for folder in ("embedder", "embedder/2_Dense"):
            for name in ("config.json", "model.safetensors"):
                put(self.root / "models" / folder / name, b"x")
        self.assertEqual(list(self.listed()), ["embedder"])
        self.assertEqual(self.host("rm", "embedder").returncode, 0)
        self.assertEqual(list((self.root / "models").iterdir()), [])

    def test_rm_breaks_no_link_into_the_cache(self):
        blob = self.add_to_cache("o/r", "r-Q4_0.gguf", b"weights")
        link = self.root / "models/mine.gguf"
        link.parent.mkdir()
        link.symlink_to(blob.parent.parent / "snapshots/c1/r-Q4_0.gguf")
        self.assertIn("mine uses it too", self.host("rm", "o/r:Q4_0").stderr)
        self.assertEqual(link.read_bytes(), b"weights")
        for name in ("mine", "o/r:Q4_0"):
            self.assertEqual(self.host("rm", name).returncode, 0)
        self.assertFalse(blob.exists())

    def test_rm_never_touches_the_store_of_ollama(self):
        self.add_to_ollama("registry.ollama.ai/library/tiny/latest", model=MODEL)
        (blob,) = (self.root / "ollama/blobs").iterdir()
        (self.root / "models").mkdir()
        (self.root / "models/link.gguf").symlink_to(blob)
        self.assertIn("ollama rm tiny:latest", self.host("rm", "tiny").stderr)
        self.assertEqual(self.host("rm", "link").returncode, 0)
        self.assertEqual((list(self.listed()), blob.read_bytes()), (["tiny:latest"], MODEL))


if __name__ == "__main__":
    unittest.main()
