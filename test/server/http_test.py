"""The server as any HTTP client sees it: bad requests, limits, access, failures and stopping."""

import gzip
import json
import socket
import subprocess
import unittest
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import scripted_model
from harness import BUILD, ENVIRONMENT, SCRATCH, Server, events, serve_command, wait_until
from scripted_model import token_id

TEXT = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "hi"}], "temperature": 0}
ENDLESS = {"prompt": "1", "max_tokens": -1, "temperature": 0, "stream": True}
LIMIT = 16 << 20


class Case(unittest.TestCase):
    def assert_error(self, answer: tuple[int, dict], status: int, *parts: str) -> None:
        self.assertEqual(answer[0], status, answer[1])
        self.assertEqual(set(answer[1]["error"]), {"message", "type", "param", "code"})
        for part in parts:
            self.assertIn(part, answer[1]["error"]["message"])


class OneServer(Case):
    @classmethod
    def setUpClass(cls) -> None:
        cls.server = cls.enterClassContext(Server("-c", "256"))

    def tearDown(self) -> None:
        answer = self.server.call(CHAT, HELLO)[1]
        self.assertEqual(answer["choices"][0]["message"]["content"], "Hello, world!")

    def send(self, request: bytes) -> tuple[int, dict]:
        with socket.create_connection((self.server.host, self.server.port)) as connection:
            connection.sendall(request)
            with connection.makefile("rb") as answer:
                head, body = answer.read().split(b"\r\n\r\n", 1)
        return int(head.split()[1]), json.loads(body)

    def test_malformed_json(self) -> None:
        for body in (b"", b"{", b'{"prompt": "a"} x', b'{"prompt": "\xff"}', b'{"n": 1e999}'):
            with self.subTest(body):
                self.assert_error(self.server.call(TEXT, body), 400, "not valid JSON")

    def test_a_body_with_a_byte_order_mark_or_curls_default_type(self) -> None:
        body = b"\xef\xbb\xbf" + json.dumps(HELLO).encode() + b" " * 10000 + b"\r\n"
        form = "application/x-www-form-urlencoded"
        self.assertEqual(self.server.call(CHAT, body, Content_Type=form)[0], 200)

    def test_wrong_types_and_values(self) -> None:
        self.assert_error(self.server.call(TEXT, []), 400, "the body must be an object")
        self.assert_error(self.server.call(TEXT, {}), 400, "'prompt' is missing")
        wrong = {
            "prompt": [5, {}, [], [1, "a"], [1, 9999], [-1], [[]], [[[1]]], [1.5]],
            "max_tokens": ["9", 1.5, -2, 1 << 63],
            "temperature": ["hot", -1, True],
            "top_p": [1.5],
            "n": [0, 129],
            "seed": [0.5, 1 << 64],
            "stop": [7, [7], ["a"] * 65, "a" * 1025],
            "stream": ["yes"],
            "logprobs": [True, 21],
            "logit_bias": [[5], {"x": 1}, {"9999": 1}, {"5": 101}],
            "presence_penalty": [3],
            "model": [4],
        }
        for name, values in wrong.items():
            for value in values:
                with self.subTest(name=name, value=value):
                    answer = self.server.call(TEXT, {"prompt": "a", name: value})
                    self.assert_error(answer, 400, f"'{name}")
                    self.assertTrue(answer[1]["error"]["param"].startswith(name))

    def test_wrong_messages(self) -> None:
        image = {"type": "image_url", "image_url": {"url": "data:;base64,AAAA"}}
        for messages, cause in (
            ("hi", "'messages' must be an array"),
            ([], "'messages' is empty"),
            ([7], "'messages[0]' must be an object, not 7"),
            ([{"role": "user"}], "'messages[0].content' is missing"),
            ([{"role": "critic", "content": ""}], "'messages[0].role' is 'critic'"),
            ([{"role": "user", "content": [image]}], "the model has no tower for images"),
            ([{"role": "user", "content": [{"type": "file"}]}], "'messages[0].content[0].type'"),
            ([{"role": "assistant", "tool_calls": [{}]}], "'messages[0].tool_calls[0].function'"),
            ([{"role": "user", "content": "forbidden"}], "not in this house"),
        ):
            with self.subTest(messages):
                self.assert_error(self.server.call(CHAT, {"messages": messages}), 400, cause)

    def test_deep_nesting_and_too_many_values(self) -> None:
        self.assert_error(self.server.call(TEXT, b"[" * 1_000_000), 400, "nested more than 128")
        self.assert_error(self.server.call(TEXT, b"[" + b"{}," * 2_000_000), 400, "values")
        self.assertEqual(self.server.call(TEXT, {"prompt": '\\"' + "[" * 99})[0], 200)

    def test_an_oversized_body(self) -> None:
        body = b" " * (LIMIT + 1)
        self.assert_error(self.server.call(TEXT, body), 413, "16 MiB")
        self.assert_error(self.server.call(TEXT, iter([body])), 413, "16 MiB")
        packed = gzip.compress(body, 1)
        self.assert_error(self.server.call(TEXT, packed, Content_Encoding="gzip"), 413, "16 MiB")

        start = b"POST /v1/completions HTTP/1.1\r\nContent-Length: "
        self.assert_error(self.send(start + b"99999999999\r\n\r\n"), 413, "16 MiB")
        self.assert_error(self.send(start + b"20000000\r\nExpect: 100-continue\r\n\r\n"), 413)

    def test_a_compressed_body(self) -> None:
        body = json.dumps(HELLO).encode() + b" " * 100_000
        for name, packed in (("gzip", gzip.compress(body)), ("Deflate", zlib.compress(body))):
            self.assertEqual(self.server.call(CHAT, packed, Content_Encoding=name)[0], 200)
            self.assert_error(self.server.call(CHAT, packed[:-9], Content_Encoding=name), 400)
        self.assert_error(self.server.call(CHAT, body, Content_Encoding="br"), 415, "'br'", "gzip")

    def test_an_overlong_prompt(self) -> None:
        for path, body, cause in (
            (TEXT, {"prompt": "a" * 256}, "257 tokens"),
            (TEXT, {"prompt": [5] * 300, "stream": True}, "300 tokens"),
            (TEXT, {"prompt": "a" * 100_000}, "is too long"),
            (CHAT, {"messages": [{"role": "user", "content": "a" * 300}]}, "304 tokens"),
        ):
            answer = self.server.call(path, body)
            self.assert_error(answer, 400, cause, "256 tokens")
            self.assertEqual(answer[1]["error"]["code"], "context_length_exceeded")

    def test_an_answer_ends_with_the_context(self) -> None:
        answer = self.server.call(TEXT, {"prompt": "1" * 250, "max_tokens": 99})[1]
        self.assertEqual(answer["choices"][0]["finish_reason"], "length")
        self.assertEqual(answer["usage"]["total_tokens"], 257)

    def test_wrong_http(self) -> None:
        self.assert_error(self.server.call("/v1" + CHAT, HELLO), 404, "leave /v1 out")
        self.assert_error(self.server.call("/models/any"), 404, "base URL with /v1")
        self.assertNotIn("/v1", self.server.call("/nowhere")[1]["error"]["message"])
        self.assertEqual(self.server.call("/%68ealth?a=b")[0], 200)
        self.assert_error(self.server.call(CHAT), 405, "takes POST")
        self.assert_error(self.send(b"hello there\r\n\r\n"), 400, "malformed")
        form = "multipart/form-data; boundary=x"
        self.assert_error(self.server.call(TEXT, b"--x--\r\n", Content_Type=form), 400, "JSON")

    def test_bytes_that_are_not_text_give_valid_json(self) -> None:
        body = {"prompt": "%", "temperature": 0, "logprobs": 1}
        expected = scripted_model.BROKEN_BYTES.decode(errors="replace")
        choice = self.server.call(TEXT, body)[1]["choices"][0]
        self.assertEqual(choice["text"], expected)
        self.assertEqual(choice["logprobs"]["tokens"][:3], ["bytes:\\xff", "bytes:\\xe2", '"'])
        with self.server.open(TEXT, body | {"stream": True}) as response:
            self.assertEqual("".join(e["choices"][0]["text"] for e in events(response)), expected)

    def test_tokenize_and_detokenize(self) -> None:
        def tokens(**body: object) -> list:
            return self.server.call("/tokenize", body)[1]["tokens"]

        ids = [token_id("<|user|>"), *(token_id(bytes([byte])) for byte in "é".encode())]
        self.assertEqual(tokens(content="<|user|>é"), ids)
        self.assertEqual(tokens(content="", add_special=True), [token_id("<s>")])
        self.assertEqual(len(tokens(content="<|user|>", parse_special=False)), 8)
        self.assertEqual(tokens(content="a", with_pieces=True), [{"id": 116, "piece": "a"}])
        answer = self.server.call("/detokenize", {"tokens": ids})
        self.assertEqual(answer, (200, {"content": "<|user|>é"}))
        self.assert_error(self.server.call("/detokenize", {"tokens": [9999]}), 400, "tokens[0]")

    def test_health_devices_and_metrics(self) -> None:
        self.assertEqual(self.server.call("/health"), (200, {"status": "ok"}))
        devices = self.server.call("/devices")[1]
        self.assertEqual(devices["in_use"], ["cpu0"])
        self.assertEqual(devices["devices"][0]["plugin"], "cpu-baseline")

        names = ("prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count")
        before = [self.server.metric(name) for name in names]
        self.server.call(TEXT, {"prompt": "001", "max_tokens": 7})
        after = [self.server.metric(name) for name in names]
        self.assertEqual([b - a for a, b in zip(before, after, strict=True)], [4, 7, 1])
        self.assertGreater(self.server.metric('responses_total{code="200"}'), 3)

    def test_it_is_closed_to_other_machines_and_to_web_pages(self) -> None:
        self.assertEqual(self.server.host, "127.0.0.1")
        with self.server.open(CHAT, HELLO, Origin="https://page.example") as response:
            self.assertEqual(response.status, 403)
            self.assertIsNone(response.getheader("Access-Control-Allow-Origin"))

    def test_a_foreign_host_is_refused_on_every_route(self) -> None:
        for path in ("/health", "/devices", "/metrics", "/v1/models", "/nowhere"):
            self.assert_error(self.server.call(path, Host="page.example"), 403, "--allow-host")
        self.assert_error(self.server.call(CHAT, HELLO, Host="page.example:80"), 403)
        for host in ("localhost.example", "127.0.0.1.example:80", "192.0.2.1", "[2001:db8::1]"):
            self.assert_error(self.server.call("/health", Host=host), 403)
        for host in ("LocalHost", "localhost.:1", "127.0.0.2:8080", "[::1]", "[::1]:8080"):
            self.assertEqual(self.server.call("/health", Host=host)[0], 200, host)

    def test_a_stop_string_may_spell_a_control_token(self) -> None:
        for stop, expected in (
            ("<|system|>", "ok"),
            ("k<|system|>X", "o"),
            ("<|system|>Y", "okXY"),
            ("system", "okXY"),
        ):
            asked = {"stop": stop, "temperature": 0}
            text = self.server.call(TEXT, asked | {"prompt": "$"})[1]["choices"][0]["text"]
            opening = {"chat_template_kwargs": {"opening": "$"}}
            chat = self.server.call(CHAT, HELLO | asked | opening)[1]["choices"][0]["message"]
            self.assertEqual((text, chat["content"]), (expected, expected), stop)

    def test_a_second_server_cannot_take_the_port(self) -> None:
        self.assertIn("already in use", failure("--port", str(self.server.port)))


def failure(*flags: str | Path, **variables: str) -> str:
    result = subprocess.run(
        serve_command(*flags),
        env=ENVIRONMENT | variables,
        capture_output=True,
        text=True,
        timeout=60,
    )
    return result.stderr if result.returncode in (1, 2) else f"status {result.returncode}"


class OwnServer(Case):
    def test_keys(self) -> None:
        def status(server: Server, key: str) -> int:
            return server.call(CHAT, HELLO, Authorization=f"Bearer {key}")[0]

        file = SCRATCH / "keys"
        file.write_bytes(b"\xef\xbb\xbfsecond\r\n\r\nthird")
        with Server("-c", "64", "--api-key", "first", "--api-key-file", file) as server:
            for key in ("first", "second", "third"):
                self.assertEqual(status(server, key), 200)
            for key in ("", "firs", "firstfirst", "First"):
                self.assertEqual(status(server, key), 401)
            for path in ("/v1/models", "/devices", "/metrics", "/nowhere"):
                self.assert_error(server.call(path), 401, "Bearer")
            self.assertEqual(server.call("/health")[0], 200)
            self.assertEqual(server.call(CHAT, HELLO, X_Api_Key="second")[0], 200)
            self.assert_error(server.call(CHAT, HELLO, X_Api_Key="secon"), 401, "wrong")
        with Server("-c", "64", environment={"BACKPLANE_API_KEY": "fourth"}) as server:
            self.assertEqual((status(server, "fourth"), status(server, "first")), (200, 401))

        file.write_text("\n")
        self.assertIn("holds no API key", failure("--api-key-file", file))
        self.assertIn("No such file", failure("--api-key-file", SCRATCH / "absent"))
        self.assertIn("cannot be empty", failure("--api-key", ""))

    def test_comments_and_odd_characters_in_keys(self) -> None:
        def status(server: Server, key: str) -> int:
            return server.call("/v1/models", Authorization=f"Bearer {key}".encode())[0]

        in_file = ["a#b", "two words,comma", "50%41%u00e9%", "zero%00tail", "clé=\"'\\"]
        file = SCRATCH / "keys"
        lines = ["# keys", "#", "#revoked", "  # indented", "bob  # Bob's", "eve\t#", *in_file]
        file.write_text("\n".join(lines), encoding="utf-8")
        with Server("-c", "64", "--api-key-file", file, "--api-key", "#x, y #z") as server:
            for key in ("bob", "eve", "#x, y #z", *in_file):
                self.assertEqual(status(server, key), 200, key)
            for key in (*lines[:5], "revoked", "a", "two", "comma", "zero", "#x", "#x, y"):
                self.assertEqual(status(server, key), 401, key)
        with Server("-c", "64", environment={"BACKPLANE_API_KEY": "a,b #c\r"}) as server:
            self.assertEqual((status(server, "a,b #c"), status(server, "a")), (200, 401))

        file.write_text("# none yet\n\f\n\v# nor here\n\ufeff# a second file\n", encoding="utf-8")
        self.assertIn("holds no API key", failure("--api-key-file", file))
        self.assertIn("line break", failure("--api-key", "a\nb"))
        for empty in ("", " "):
            self.assertIn("cannot be empty", failure("--api-key", empty))
            self.assertIn("KEY: a key cannot be empty", failure(BACKPLANE_API_KEY=empty))

    def test_keys_share_no_cached_prefix(self) -> None:
        def cached(key: str, path: str, body: dict) -> int:
            answer = server.call(path, body | {"max_tokens": 1}, Authorization=f"Bearer {key}")
            return answer[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

        with Server("-c", "1024", "--api-key", "alice", "--api-key", "bob") as server:
            secret = {"prompt": "739154"}
            self.assertEqual([cached(key, TEXT, secret) for key in ("alice", "bob")], [0, 0])
            self.assertEqual([cached(key, TEXT, secret) for key in ("alice", "bob")], [6, 6])
            # Bob's own earlier prompt gives him the BOS token, and no more.
            self.assertEqual([cached(key, CHAT, HELLO) for key in ("alice", "bob")], [1, 1])

    def test_a_reverse_proxys_host(self) -> None:
        def statuses(*flags: str) -> list[int]:
            with Server("-c", "64", *flags) as server:
                hosts = ("proxy.example:443", "other.example")
                return [server.call("/health", Host=host)[0] for host in hosts]

        self.assertEqual(statuses("--allow-host", "Proxy.example"), [200, 403])
        self.assertEqual(statuses("--set", "server.allowed_hosts=a,proxy.example"), [200, 403])
        self.assertEqual(statuses("--allow-host", "*"), [200, 200])
        self.assertEqual(statuses("--api-key", "k"), [200, 200])

    def test_a_models_sampling_lies_under_flags_and_requests(self) -> None:
        def sides(server: Server, **more: object) -> set[str]:
            body = {"prompt": "?", "max_tokens": 60, "seed": 1} | more
            return set(server.call(TEXT, body)[1]["choices"][0]["text"].split())

        model = SCRATCH / "recommending.gguf"
        scripted_model.write(model, keys={"general.sampling.top_k": 1})
        with Server("-c", "64", model=model) as server:
            self.assertEqual(sides(server), {"heads"})
            self.assertEqual(sides(server, top_k=2), {"heads", "tails"})
        with Server("-c", "64", "--top-k", "2", model=model) as server:
            self.assertEqual(sides(server), {"heads", "tails"})

    def test_an_added_eos_is_for_tokenizing_and_not_for_prompts(self) -> None:
        model = SCRATCH / "adding.gguf"
        scripted_model.write(model, keys={"tokenizer.ggml.add_eos_token": True})
        plain = [token_id(b"a")]
        enclosed = [token_id("<s>"), *plain, token_id("</s>")]
        with Server("-c", "64", model=model) as server:
            for adds, expected in ((False, plain), (True, enclosed)):
                reply = server.call("/tokenize", {"content": "a", "add_special": adds})[1]
                self.assertEqual(reply["tokens"], expected)
            reply = server.call(TEXT, {"prompt": "a", "max_tokens": 1})[1]
            self.assertEqual(reply["usage"]["prompt_tokens"], 2)
        command = [BUILD / "bin/host", "tokenize", "-m", model, "-p", "a", "--json"]
        for flags, expected in ((["--no-bos"], plain), ([], enclosed)):
            printed = subprocess.check_output(command + flags, env=ENVIRONMENT)
            self.assertEqual(json.loads(printed)["tokens"], expected)

    def test_a_suppressed_token_is_never_sampled(self) -> None:
        model = SCRATCH / "suppressing.gguf"
        scripted_model.write(model, keys={"tokenizer.ggml.suppress_tokens": [token_id(" three")]})
        with Server("-c", "64", model=model) as server:
            for more in ({}, {"ignore_eos": False}, {"logit_bias": {token_id(" three"): 100}}):
                body = {"prompt": "1", "max_tokens": 3, "temperature": 0} | more
                self.assertEqual(server.call(TEXT, body)[1]["choices"][0]["text"], " one two four")

    def test_an_allowed_origin(self) -> None:
        page = "https://page.example"
        with Server("-c", "64", "--allow-origin", page + "/", "--api-key", "k") as server:
            asked = {"Origin": page, "Access_Control_Request_Headers": "authorization"}
            with server.open(CHAT, method="OPTIONS", **asked) as response:
                self.assertEqual(response.status, 204)
                self.assertEqual(response.headers["Access-Control-Allow-Headers"], "authorization")
            with server.open(CHAT, HELLO, Origin=page, Authorization="Bearer k") as response:
                self.assertEqual(response.status, 200)
                self.assertEqual(response.headers["Access-Control-Allow-Origin"], page)
            self.assert_error(server.call("/health", Origin=page + ".org"), 403, "--allow-origin")

    def test_a_model_without_a_template(self) -> None:
        model = SCRATCH / "bare.gguf"
        scripted_model.write(model, template=None)
        with Server("-c", "64", "-n", "2", "--temp", "0", "-a", "mine", model=model) as server:
            self.assert_error(server.call(CHAT, HELLO), 400, "template", "/v1/completions")
            answer = server.call(TEXT, {"prompt": "1"})[1]
            self.assertEqual((answer["model"], answer["choices"][0]["text"]), ("mine", " one two"))

        template = SCRATCH / "own.jinja"
        template.write_text("{{ messages[0].content }}#\n")
        with Server("-c", "64", "--chat-template-file", template, model=model) as server:
            message = server.call(CHAT, HELLO)[1]["choices"][0]["message"]
            self.assertEqual(message["content"], scripted_model.WIDE_TEXT)

    def test_a_full_queue_and_clients_that_leave(self) -> None:
        with Server("--max-queue", "2", "--cache-tokens", "1048576") as server:
            self.assert_error(server.call(TEXT, {"prompt": "1", "n": 3}), 400, "queue of 2")
            with server.open(TEXT, ENDLESS | {"n": 2}) as stream:
                next(events(stream))
                self.assert_error(server.call(CHAT, HELLO), 429, "queue of 2 is full")
                wait_until(lambda: server.metric("held_tokens") > 0)
            wait_until(lambda: server.metric("held_tokens") == 0)
            self.assertEqual(server.metric("requests_running"), 0)
            self.assertEqual(server.call(CHAT, HELLO)[0], 200)

    def test_sigterm_ends_a_stream_with_an_error(self) -> None:
        with Server("--max-queue", "1") as server, server.open(TEXT, ENDLESS) as stream:
            documents = events(stream)
            next(documents)
            server.process.terminate()
            self.assertEqual(list(documents)[-1]["error"]["code"], "stopping")
            server.process.wait(60)

    def test_a_lost_device_ends_the_answers_and_the_server(self) -> None:
        fault = SCRATCH / "fault"
        gpu = ["--plugin", BUILD / "test/lib/mock-gpu.so", "--device", "mock0", "--max-queue", "2"]
        with (
            Server(*gpu, "--set", f"mock-gpu.fault_file={fault}", must_end_well=False) as server,
            server.open(TEXT, ENDLESS) as stream,
            ThreadPoolExecutor() as pool,
        ):
            whole = pool.submit(server.call, TEXT, ENDLESS | {"stream": False})
            wait_until(lambda: server.metric("requests_running") == 2)
            fault.touch()
            self.assertIn("the card fell out", list(events(stream))[-1]["error"]["message"])
            self.assert_error(whole.result(), 503, "mock0", "the card fell out")
            self.assertEqual(server.process.wait(60), 1)
        self.assertRegex(server.log, "error: .*the card fell out")

    def test_only_a_key_is_told_why_the_server_failed(self) -> None:
        model = SCRATCH / "secret.gguf"
        scripted_model.write(model)
        key = {"Authorization": "Bearer k"}
        with Server("--api-key", "k", model=model) as server:
            model.write_bytes(b"")
            self.assertEqual(server.call(CHAT, HELLO, **key)[0], 503)
            self.assert_error(server.call("/health", **key), 503, "secret.gguf")
            stranger = server.call("/health")
            self.assert_error(stranger, 503, "API key")
            self.assertNotIn("secret", stranger[1]["error"]["message"])
            with server.open("/metrics", **key) as response:
                self.assertIn(b"backplane_healthy 0", response.read())


if __name__ == "__main__":
    unittest.main()
