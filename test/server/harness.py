"""Starts `host serve` on a free port of the loopback, and talks plain HTTP to it."""

import http.client
import json
import os
import re
import resource
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import scripted_model

BUILD = Path(os.environ.get("BUILD_DIRECTORY", Path(__file__).resolve().parents[2] / "build"))
IS_SANITIZED = not re.search(
    r"^BACKPLANE_SANITIZE:STRING=$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE
)
DATA = os.environ.get("TEST_DATA", "")
STORIES = Path(DATA) / "models/stories260K-f32.gguf"

# Only these, so that the machine's GPUs and settings play no part.
scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(scratch.name)
(SCRATCH / "cpu.so").symlink_to(BUILD / "lib/backplane/plugins/cpu-baseline.so")
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not re.match("BACKPLANE_|LLAMA_", name)
} | {
    "XDG_CONFIG_HOME": scratch.name,
    "XDG_CACHE_HOME": scratch.name,
    "HF_HUB_CACHE": str(SCRATCH / "hub"),
    "HF_HUB_OFFLINE": "1",
    "OLLAMA_MODELS": str(SCRATCH / "ollama"),
}

# Some tests open thousands of connections.
MAX_FILES = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_FILES, MAX_FILES))

SCRIPTED = SCRATCH / "scripted.gguf"
scripted_model.write(SCRIPTED)


def serve_command(*flags: str | Path, model: Path | None = SCRIPTED) -> list[str | Path]:
    fixed = ["--port", "0", "-t", "1", "--plugin-dir", SCRATCH]
    return [BUILD / "bin/host", "serve", *(["-m", model] if model else []), *fixed, *flags]


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server never got there")
        time.sleep(0.01)


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The documents of a stream. It must be strict UTF-8, and end with [DONE] or an error."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line != b"\n":
            document = json.loads(line.decode().removeprefix("data: "))
            yield document
            if "error" in document:
                return
    raise EOFError("the stream broke off")


class Server:
    def __init__(
        self,
        *flags: str | Path,
        model: Path | None = SCRIPTED,
        environment: dict[str, str] | None = None,
        command: list[str | Path] | None = None,
        must_end_well: bool = True,
        reads_log: bool = True,
    ) -> None:
        self.must_end_well = must_end_well
        self.process = subprocess.Popen(
            command or serve_command(*flags, model=model),
            stdin=subprocess.DEVNULL,
            env=ENVIRONMENT | (environment or {}),
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        self.log = ""
        for line in self.process.stderr:
            self.log += line
            if match := re.search(r"listening on (http://(.*):(\d+))", line):
                self.url, self.host, self.port = match[1], match[2], int(match[3])
                self.log_reader = threading.Thread(target=self.read_log, daemon=True)
                if reads_log:
                    self.log_reader.start()
                return
        raise RuntimeError(f"the server ended with {self.process.wait()}: {self.log}")

    def read_log(self) -> None:
        for line in self.process.stderr:
            self.log += line

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Every test so checks that SIGTERM ends the server cleanly."""
        if not self.process.stderr.closed:
            self.process.terminate()
            try:
                self.process.wait(60)
            finally:
                self.process.kill()
            if self.log_reader.ident:
                self.log_reader.join(60)
            self.process.stderr.close()
        if self.must_end_well and self.process.returncode != 0:
            raise RuntimeError(f"the server ended with {self.process.returncode}: {self.log}")

    def open(
        self, path: str, body: object = None, method: str = "", **headers: str
    ) -> http.client.HTTPResponse:
        """Closing the response closes the connection."""
        return self.send(path, body, method, **headers).getresponse()

    def send(
        self, path: str, body: object = None, method: str = "", **headers: str
    ) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.host, self.port, timeout=120)
        connection.request(
            method or ("GET" if body is None else "POST"),
            path,
            json.dumps(body) if isinstance(body, dict | list) else body,
            {"Connection": "close"}
            | {name.replace("_", "-"): value for name, value in headers.items()},
        )
        return connection

    def call(self, path: str, body: object = None, **headers: str) -> tuple[int, Any]:
        with self.open(path, body, **headers) as response:
            return response.status, json.loads(response.read().decode())

    def metric(self, name: str) -> float:
        with self.open("/metrics") as response:
            lines = response.read().decode().splitlines()
        return float(dict(line.split() for line in lines if line[0] != "#")[f"backplane_{name}"])
