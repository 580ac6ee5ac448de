"""Makes the wheel, installs it outside the checkout, and runs the command and the module there."""

import json
import os
import re
import subprocess
import sys
import unittest
from pathlib import Path

from harness import BUILD, ENVIRONMENT, IS_SANITIZED, SCRATCH, SCRIPTED, Server

if IS_SANITIZED:
    print("Test skipped: Python cannot load a library that was built with a sanitizer")
    sys.exit()

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TOOLS = SCRATCH / "environment/bin"
CLEAN = {name: value for name, value in ENVIRONMENT.items() if name != "PYTHONPATH"}
CLEAN |= {"BACKPLANE_THREADS": "1", "BACKPLANE_PLUGINS_DISABLE": "cuda,vulkan"}


def run(*command):
    return subprocess.check_output(command, env=CLEAN, cwd=SCRATCH, text=True)


def setUpModule():
    os.umask(0o022)
    wheel = run(sys.executable, ROOT / "packaging/make-wheel.py", BUILD, SCRATCH).strip()
    run(sys.executable, "-m", "venv", TOOLS.parent)
    run(TOOLS / "pip", "install", "--no-index", "--disable-pip-version-check", wheel)


class Wheel(unittest.TestCase):
    def test_the_command_has_its_own_plugins_and_name(self):
        listing = json.loads(run(TOOLS / "backplane", "--list-devices", "--json"))
        self.assertTrue(listing["devices"])
        self.assertIn(str(TOOLS.parent), listing["directories"][0])
        overview = run(TOOLS / "backplane", "--help")
        for command in re.findall(r"^  ([a-z-]+)", overview, re.MULTILINE):
            text = run(TOOLS / "backplane", command, "--help")
            self.assertIn(f"Usage: backplane {command}", text)
            self.assertNotRegex(text, r"`host\b")

    def test_the_server_has_its_page(self):
        command = [TOOLS / "backplane", "serve", SCRIPTED, "--port", "0", "-c", "64"]
        with Server(command=command, environment=CLEAN) as server, server.open("/") as page:
            self.assertIn(b"<title>Backplane</title>", page.read())

    def test_the_example_of_the_manual(self):
        example = re.search(
            r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
        )[1]
        # The cache has the scripted model under that name, and nothing is downloaded.
        folder = SCRATCH / "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/1"
        folder.mkdir(parents=True)
        (folder / "model-Q8_0.gguf").write_bytes(SCRIPTED.read_bytes())
        output = run(TOOLS / "python", "-c", example)
        self.assertRegex(
            output, r"^\[Device\(id='cpu0', kind='cpu'.*\nHello, world!\nHello, world!$"
        )

    def test_the_module(self):
        run(TOOLS / "python", HERE / "module_cases.py", SCRIPTED)


if __name__ == "__main__":
    unittest.main()
