"""The server with many clients, slow ones and departed ones; its log, metrics and limits."""

import http.client
import json
import re
import resource
import socket
import subprocess
import sys
import time
import unittest
from pathlib import Path

from harness import (
    BUILD,
    ENVIRONMENT,
    IS_SANITIZED,
    MAX_FILES,
    SCRATCH,
    SCRIPTED,
    Server,
    events,
    serve_command,
    wait_until,
)

TEXT = "/v1/completions"
SHORT = {"prompt": "1", "max_tokens": 3, "temperature": 0}
ENDLESS = SHORT | {"max_tokens": -1}
SMALL_CACHE = ["-c", "65536", "--cache-tokens", "65536"]


def limited(limits, *flags):
    return ["sh", "-c", f'{limits} && exec "$@"', "sh", *serve_command(*flags)]


def post(body):
    text = json.dumps(body)
    return f"POST {TEXT} HTTP/1.1\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


class Load(unittest.TestCase):
    def connect(self, server, data=b""):
        connection = self.enterContext(socket.create_connection((server.host, server.port), 60))
        connection.sendall(data)
        return connection

    def assert_serves(self, server):
        self.assertEqual(server.call("/health")[0], 200)
        self.assertEqual(server.call(TEXT, SHORT)[1]["choices"][0]["text"], " one two three")

    def test_one_connection_serves_many_requests(self):
        with Server("-c", "64") as server:
            connection = http.client.HTTPConnection(server.host, server.port)
            self.addCleanup(connection.close)
            connection.connect()
            connection.auto_open = False
            for body, status in ((SHORT, 200), ({}, 400), (SHORT | {"stream": True}, 200)) * 2:
                connection.request("POST", TEXT, json.dumps(body))
                response = connection.getresponse()
                self.assertEqual(response.status, status)
                self.assertEqual(b" three" in response.read(), status == 200)

    @unittest.skipIf(MAX_FILES < 2048, "the hard limit on open files is too low")
    def test_the_default_queue_fills_and_clients_that_leave_empty_it(self):
        def places():
            with server.open("/metrics") as response:
                found = re.findall(rb"\nbackplane_requests_\w+ (\d+)", response.read())
            return sum(map(int, found))

        with Server(command=limited("ulimit -Sn 256", *SMALL_CACHE)) as server:
            requests = [post(ENDLESS | {"stream": i % 2 == 0}) for i in range(1024)]
            clients = [self.connect(server, request) for request in requests]
            wait_until(lambda: places() == 1024)
            self.assertEqual(server.call(TEXT, SHORT)[0], 429)
            for client in clients:
                client.close()
            wait_until(lambda: places() == 0 and server.metric("held_tokens") == 0)
            self.assertEqual(server.metric('responses_total{code="499"}'), 512)
            self.assert_serves(server)

    def test_slow_connections_keep_nobody_out(self):
        # UBSan opens a pipe to look at an object, and reports an error if no descriptor is left.
        for files in ("true",) if IS_SANITIZED else ("true", "ulimit -n 64"):
            with self.subTest(files), Server(command=limited(files, "-c", "64")) as server:
                for start in (b"", b"GET /health HTTP/1.1\r\nA: ", post(SHORT)[:-1]) * 100:
                    self.connect(server, start)
                self.assert_serves(server)

    def test_a_key_is_checked_before_the_body_is_read(self):
        with Server("-c", "64", "--api-key", "k") as server:
            self.assertIn(b" 401 ", self.connect(server, post(SHORT)[:-1]).recv(100))

    def test_sigterm_is_not_held_up_by_clients_or_by_a_long_step(self):
        stall = SCRATCH / "stall"
        gpu = ["--plugin", BUILD / "test/lib/mock-gpu.so", "--device", "mock0", *SMALL_CACHE]
        with Server(*gpu, "--set", f"mock-gpu.stall_file={stall}") as server:
            for start in (b"", b"GET /", post(SHORT)[:-1], post(ENDLESS | {"stream": True})):
                self.connect(server, start)
            whole = self.connect(server, post(ENDLESS))
            wait_until(lambda: server.metric("requests_running") == 2)
            stall.touch()
            wait_until(stall.read_text)
            self.assertEqual(server.call("/health")[0], 200)
            server.process.terminate()
            with whole.makefile("rb") as answer:
                self.assertRegex(answer.read(), rb'(?s) 503 .*"stopping"')
            self.assertEqual(server.process.wait(60), 0)

    @unittest.skipIf(IS_SANITIZED, "sanitizers reserve more addresses than the limit")
    def test_a_server_without_its_threads_says_so_and_exits(self):
        # Each thread's stack is as large as the limit on stacks, so only a few fit.
        command = limited("ulimit -s 1048576 && ulimit -v 4500000", "-c", "64")
        result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, timeout=60)
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, b"cannot start the server's threads: .*ulimit")
        self.assertNotIn(b"listening", result.stderr)

    @unittest.skipIf(IS_SANITIZED, "sanitizers end a program whose allocation fails")
    def test_a_request_without_memory_fails_alone(self):
        # Memory runs out in one large allocation, or in one of very many small ones.
        for value in ("b" * (15 << 20), dict.fromkeys(map(str, range(900_000)), 0)):
            with self.subTest(type(value)), Server("-c", "64") as server:
                self.assert_serves(server)
                status = Path(f"/proc/{server.process.pid}/status").read_text()
                limit = (int(re.search(r"VmData:\s*(\d+)", status)[1]) << 10) + (40 << 20)
                resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (limit, limit))
                code, answer = server.call(TEXT, SHORT | {"metadata": {"a": value}})
                self.assertEqual((code, answer["error"]["code"]), (503, "out_of_memory"))
                self.assert_serves(server)

    def test_each_request_has_one_line_without_its_text(self):
        with Server(*SMALL_CACHE) as server:
            expected = []

            def expect(line):
                expected.append(line)
                wait_until(lambda: server.log.count("\n127.0.0.1 ") >= len(expected))

            server.call("/health")
            server.call(TEXT + "?secret", SHORT | {"prompt": "secret1"})
            expect(f"POST {TEXT} 200 seconds=T prompt=8 cached=0 generated=3 first_token=T")
            server.call(TEXT, SHORT | {"secret": 1, "temperature": "secret"})
            expect(f"POST {TEXT} 400 seconds=T error=invalid_value")
            server.call("/a%0Ab")
            expect(r"GET /a\\x0ab 404 seconds=T")
            with server.open(TEXT, ENDLESS | {"stream": True}) as stream:
                next(events(stream))
            expect(rf"POST {TEXT} 200 seconds=T prompt=2 .* first_token=T error=client_left")
        lines = server.log.split("listening on")[1].splitlines()[1:]
        for line, pattern in zip(lines, expected, strict=True):
            self.assertRegex(re.sub(r"=\d+\.\d{3}", "=T", line), f"^127.0.0.1 {pattern}$")
        self.assertNotIn("secret", server.log)

    @unittest.skipIf(IS_SANITIZED, "under ThreadSanitizer, an exit waits for the blocked log")
    def test_a_log_that_nobody_reads_stops_nothing(self):
        with Server("-c", "64", reads_log=False) as server:
            for _ in range(600):
                self.assertEqual(server.call("/" + "a" * 150)[0], 404)
            self.assert_serves(server)

    def test_histograms_count_every_token(self):
        with Server("-c", "64") as server:
            start = time.monotonic()
            server.call(TEXT, SHORT | {"max_tokens": 7, "n": 2})
            with server.open(TEXT, SHORT | {"stream": True}) as stream:
                list(events(stream))
            seconds = time.monotonic() - start
            with server.open("/metrics") as response:
                page = response.read().decode()
            for name, count in (("first_token_seconds", 3), ("inter_token_seconds", 6 + 6 + 2)):
                self.assertIn(f"# TYPE backplane_{name} histogram", page)
                buckets = re.findall(rf'{name}_bucket{{le="(.*)"}} (\d+)', page)
                counts = [int(each) for _, each in buckets]
                self.assertEqual(counts, sorted(counts))
                self.assertEqual(buckets[-1], ("+Inf", str(count)))
                self.assertEqual(server.metric(f"{name}_count"), count)
                self.assertTrue(0 < server.metric(f"{name}_sum") < 2 * seconds)
                self.assertTrue(all(int(n) == count for le, n in buckets if float(le) > seconds))

    def test_the_benchmark_drives_its_loads(self):
        script = Path(__file__).parents[1] / "bench/serving.py"
        loads = ["1x4/6", "3x4/5", "3x4/5:presence"]
        command = [sys.executable, script, SCRIPTED, "--host", BUILD / "bin/host", "--threads", "1"]
        command += ["--loads", "1x4/6,3x4/5:presence", "--rounds", "1", "--vocabulary", "270"]
        command += [f"--flags=--plugin-dir {SCRATCH}", "--serve-flags=-c 64"]
        table = subprocess.check_output(command, env=ENVIRONMENT, text=True).splitlines()[2:]
        self.assertEqual([row.split()[1] for row in table], loads)
        self.assertIn("of `bench`", table[0])
        self.assertIn("of the default", table[2])


if __name__ == "__main__":
    unittest.main()
