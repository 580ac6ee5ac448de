"""A model's escape sequences must not reach a terminal, and must reach a pipe unchanged."""

import contextlib
import json
import os
import pty
import re
import subprocess
import unittest

import scripted_model
from harness import BUILD, ENVIRONMENT, SCRATCH
from scripted_model import ESCAPES

MODEL = SCRATCH / "hostile.gguf"
HOSTILE = "a\x1b]0;T\x07\u009b2J\x7fz"
SHOWN = r"\x1b]0;T\x07\x9b\x08\x7f\x9d" + "\t"
TEMPLATE = "{{ messages[0].content }}"
GENERATE = ["-m", MODEL, "-t", "1", "-c", "64", "--temp", "0", "--plugin-dir", SCRATCH]
scripted_model.write(MODEL, TEMPLATE, {"general.name": HOSTILE, HOSTILE: 1})


def on_terminal(*arguments):
    """Both outputs, without the faint style of reasoning and the terminal's own line ends."""
    ours, theirs = pty.openpty()
    command = [BUILD / "bin/host", *arguments]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=ENVIRONMENT):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 1 << 16):
                shown += data
    os.close(ours)
    text = shown.decode().replace("\r\n", "\n")
    return re.sub(r"\x1b\[[02]m|\r\[[# ]*\] .*?\r\x1b\[K", "", text)


class Output(unittest.TestCase):
    def check(self, expected, *arguments):
        shown = on_terminal(*arguments)
        self.assertIn(expected, shown)
        self.assertNotRegex(shown, r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
        return shown

    def test_generated_text(self):
        for command, echo in (("run", b"&"), ("chat", b"")):
            self.check(SHOWN, command, *GENERATE, "-p", "&")
            piped = subprocess.run(
                [BUILD / "bin/host", command, *GENERATE, "-p", "&"],
                env=ENVIRONMENT,
                capture_output=True,
                check=True,
            )
            self.assertEqual(piped.stdout, echo + ESCAPES + b"\n")

    def test_whole_characters_are_left_alone(self):
        self.check(scripted_model.WIDE_TEXT, "run", *GENERATE, "-p", "#")

    def test_reasoning(self):
        model = SCRATCH / "thinking.gguf"
        banned = {"tokenizer.ggml.suppress_tokens": [scripted_model.token_id("hmm")]}
        scripted_model.write(model, "<think>", banned)
        self.check(SHOWN[:-1], "chat", *GENERATE, "-m", model, "-p", "a")

    def test_json(self):
        shown = self.check('"text"', "run", *GENERATE, "-p", "&", "--json")
        document = json.loads(shown[shown.index("{\n") :])
        self.assertEqual(document["text"], ESCAPES.decode(errors="replace"))

    def test_inspect_and_tokenize(self):
        self.check(r"'a\x1b]0;T\x07\x9b2J\x7fz'", "inspect", MODEL)
        shown = self.check("general.name", "inspect", MODEL, "--json")
        self.assertEqual(json.loads(shown)["metadata"]["general.name"], HOSTILE)
        self.check(r'"\x1b"', "tokenize", "-m", MODEL, "-p", HOSTILE)

    def test_errors_that_quote_the_model(self):
        model = SCRATCH / "quoted.gguf"
        scripted_model.write(model, "{{ raise_exception('" + HOSTILE + "') }}")
        self.check(r"\x9b2J", "chat", *GENERATE, "-m", model, "-p", "a")
        scripted_model.write(model, keys={"general.architecture": HOSTILE})
        self.check(r"\x9b2J", "run", *GENERATE, "-m", model, "-p", "a")


if __name__ == "__main__":
    unittest.main()
