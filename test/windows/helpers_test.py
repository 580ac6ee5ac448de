"""`pull` and `serve` of the build for Windows, under Wine, with peers that run on Linux."""

import hashlib
import json
import signal
import socket
import subprocess
import tempfile
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from agent_tools import openai_client, require
from harness import BUILD, ENVIRONMENT, SCRIPTED, Server, wait_until

require("openai")

HOST = ["wine", BUILD / "bin/host.exe"]
HI = [{"role": "user", "content": "hi"}]


def in_wine(path):
    return "Z:" + str(path).replace("/", "\\")


def serve(port=0):
    command = [*HOST, "serve", "-m", in_wine(SCRIPTED), "-c", "256", "-t", "1", "--port", str(port)]
    return Server(command=command, must_end_well=False)


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex((server.host, server.port)) == 0


class Serve(unittest.TestCase):
    def test_the_client_gets_answers_whole_and_streamed(self):
        with serve() as server, openai_client(server) as client:

            def ask(**more):
                return client.chat.completions.create(
                    model=SCRIPTED.name, messages=HI, temperature=0, **more
                )

            self.assertEqual(ask().choices[0].message.content, "Hello, world!")

            def streamed(_):
                return "".join(chunk.choices[0].delta.content or "" for chunk in ask(stream=True))

            with ThreadPoolExecutor(8) as pool:
                self.assertEqual(set(pool.map(streamed, range(16))), {"Hello, world!"})

    def test_a_port_in_use_is_refused(self):
        with serve() as server, self.assertRaisesRegex(RuntimeError, "with 1: .*cannot listen on"):
            serve(server.port)

    def test_the_helper_ends_with_the_program(self):
        with serve() as server:
            server.process.send_signal(signal.SIGKILL)
            wait_until(lambda: not is_listening(server))


class Hub(BaseHTTPRequestHandler):
    """Has the repository org/model, with one GGUF file."""

    def do_HEAD(self):
        hub = self.server
        body = json.dumps({"sha": hub.commit, "siblings": [{"rfilename": "model.gguf"}]}).encode()
        status, headers = (200 if self.path.endswith("/revision/main") else 404), {}
        if "/resolve/" in self.path:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            status, body, headers = 200, hub.contents[start:], {"ETag": f'"{hub.etag}"'}
            if start:
                size = len(hub.contents)
                status, headers["Content-Range"] = 206, f"bytes {start}-{size - 1}/{size}"
            if self.command == "GET":
                hub.downloads.append(start)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Pull(unittest.TestCase):
    def setUp(self):
        self.cache = Path(self.enterContext(tempfile.TemporaryDirectory(suffix=" кэш")))
        self.hub = self.enterContext(ThreadingHTTPServer(("127.0.0.1", 0), Hub))
        self.hub.commit, self.hub.contents, self.hub.downloads = "c" * 40, SCRIPTED.read_bytes(), []
        self.hub.etag = hashlib.sha256(self.hub.contents).hexdigest()
        threading.Thread(target=self.hub.serve_forever).start()
        self.addCleanup(self.hub.shutdown)

    def host(self, *arguments, status=0):
        environment = ENVIRONMENT | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.hub.server_port}",
            "HF_HUB_CACHE": in_wine(self.cache),
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "*",
        }
        result = subprocess.run(
            [*HOST, *arguments], env=environment, capture_output=True, encoding="utf-8"
        )
        self.assertEqual(result.returncode, status, result.stderr)
        return result

    def pulled(self):
        path = self.host("pull", "org/model").stdout.removesuffix("\n")
        return Path(path.removeprefix("Z:").replace("\\", "/"))

    def test_a_model_is_downloaded_once_and_runs(self):
        path = self.pulled()
        self.assertEqual(path, self.cache / f"models--org--model/snapshots/{'c' * 40}/model.gguf")
        self.assertEqual(path.read_bytes(), self.hub.contents)
        result = self.host("run", "-hf", "org/model", "-p", "=", "-n", "4", "--temp", "0", "--json")
        self.assertEqual(json.loads(result.stdout)["text"], "Hello, world!")
        self.hub.commit = "d" * 40
        self.assertEqual(self.pulled().read_bytes(), self.hub.contents)
        self.assertEqual(self.hub.downloads, [0])

    def test_a_file_outside_lfs_has_the_checksum_of_git(self):
        blob = b"blob %d\0" % len(self.hub.contents) + self.hub.contents
        self.hub.etag = hashlib.sha1(blob).hexdigest()
        self.assertEqual(self.pulled().read_bytes(), self.hub.contents)

    def test_a_download_is_resumed(self):
        partial = self.cache / f"models--org--model/blobs/{self.hub.etag}.incomplete"
        partial.parent.mkdir(parents=True)
        partial.write_bytes(self.hub.contents[:1000])
        self.assertEqual(self.pulled().read_bytes(), self.hub.contents)
        self.assertEqual(self.hub.downloads, [1000])

    def test_a_damaged_file_is_replaced(self):
        self.pulled().write_bytes(bytes(len(self.hub.contents)))
        self.assertEqual(self.pulled().read_bytes(), self.hub.contents)

    def test_wrong_bytes_are_refused(self):
        self.hub.etag = "0" * 64
        self.assertIn("checksum", self.host("pull", "org/model", status=1).stderr)


if __name__ == "__main__":
    unittest.main(verbosity=2)
