"""A build for a processor other than x86-64, under qemu if it is a cross build."""

import json
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

BUILD = Path(os.environ["BUILD_DIRECTORY"])
DATA = Path(os.environ["TEST_DATA"])
PLUGINS = BUILD / "lib/backplane/plugins"
EMULATOR = os.environ["EMULATOR"]

# The models of processor that qemu emulates, and the plugin that each should get. None stands for
# the real processor, or for qemu's default.
IS_EMULATED_ARM = EMULATOR == "qemu-aarch64"
BEST_PLUGINS = (
    {"cortex-a53": "cpu-baseline", "max": "cpu-dotprod"}
    if IS_EMULATED_ARM
    else {None: "cpu-baseline"}
)
NEWEST = list(BEST_PLUGINS)[-1]

# All cases of check-plugin would take an hour under qemu. These reach each operation and type.
SAMPLE = [
    "abi",
    "in every kind of step",
    "extreme quants",
    "uneven rows",
    "width 172",
    "attention q8_0 head 80",
    "attention window, soft cap",
    "sample of 1027",
]

needs_data = unittest.skipUnless(os.environ["TEST_DATA"], "BACKPLANE_TEST_DATA is not set")


def host(processor, *arguments):
    launcher = ([EMULATOR] if EMULATOR else []) + (["-cpu", processor] if processor else [])
    command = [*launcher, BUILD / "bin/host", *arguments, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise AssertionError(result.stderr + result.stdout)
    return json.loads(result.stdout)


def verdicts(processor):
    return {plugin["name"]: plugin for plugin in host(processor, "--list-devices")["plugins"]}


class Processor(unittest.TestCase):
    @unittest.skipUnless(EMULATOR, "the real processor may be any")
    def test_each_processor_gets_its_best_plugin(self):
        for processor, best in BEST_PLUGINS.items():
            self.assertEqual(host(processor, "--list-devices")["devices"][0]["plugin"], best)

    @unittest.skipUnless(IS_EMULATED_ARM, "it needs an emulated Cortex-A53")
    def test_the_missing_feature_is_named(self):
        verdict = verdicts("cortex-a53")["cpu-dotprod"]
        self.assertEqual(verdict["status"], "declined")
        self.assertIn("lacks dotprod", verdict["reason"])

    @unittest.skipUnless((PLUGINS / "vulkan.so").exists(), "the Vulkan plugin is not built")
    def test_the_vulkan_plugin_loads(self):
        self.assertIn(verdicts(NEWEST)["vulkan"]["status"], ("active", "no-devices", "declined"))

    def test_conformance(self):
        for processor, best in BEST_PLUGINS.items():
            check = ["check-plugin", PLUGINS / f"{best}.so", "--set", "plugins.timeout=60"]
            for words in SAMPLE if EMULATOR else [""]:
                with self.subTest(processor=processor, words=words):
                    report = host(processor, *check, "--filter", words)
                    self.assertEqual({case["status"] for case in report["cases"]}, {"passed"})

    @needs_data
    def test_every_model_gives_its_stable_tokens(self):
        for model in json.loads((DATA / "expected.json").read_text())["models"]:
            stable = model["expected_ids"][: model["stable_tokens"]]
            ask = ["-m", DATA / model["path"], "-p", model["prompt"], "-n", str(len(stable))]
            for processor in BEST_PLUGINS:
                with self.subTest(model=model["path"], processor=processor):
                    self.assertEqual(host(processor, "run", *ask, "--temp", "0")["tokens"], stable)

    # A plain char has no sign here, so bytes above 127 are where a tokenizer would differ.
    @needs_data
    def test_tokenizers(self):
        vocabularies = sorted(DATA.glob("tokenizers/*.gguf"))
        self.assertTrue(vocabularies)
        for vocabulary in vocabularies:
            texts = Path(f"{vocabulary}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
            answers = Path(f"{vocabulary}.out").read_text().splitlines()
            for text, answer in zip(texts[:-1], answers, strict=True):
                if not text.isascii():
                    found = host(NEWEST, "tokenize", "-m", vocabulary, "--no-bos", "-p", text)
                    self.assertEqual(found["tokens"], [int(word) for word in answer.split()], text)


if __name__ == "__main__":
    if EMULATOR and not shutil.which(EMULATOR):
        sys.exit(f"Test skipped: {EMULATOR} is not installed")
    unittest.main(verbosity=2)
