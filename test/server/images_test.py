"""Images and adapters through HTTP, on the models that test/images/front_ends_test.cpp makes."""

import base64
import importlib.util
import json
import os
import socket
import struct
import unittest
import zlib
from pathlib import Path

from harness import Server

IMAGES = Path(__file__).parents[1] / "images"
RECORDED = json.loads((IMAGES / "recorded.json").read_text())
CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "logit_bias": {str(token): -100 for token in range(257, 288)}}


def encoded(name, length=None):
    return base64.b64encode((IMAGES / "files" / name).read_bytes()[:length]).decode()


def url_of(data):
    return "data:image/png;base64," + data


def chat_image(data):
    return {"type": "image_url", "image_url": {"url": url_of(data), "detail": "auto"}}


def question(image, text_type="text"):
    words = [{"type": text_type, "text": text} for text in ("See", "and", "Which?")]
    pictures = [image(encoded(name)) for name in ("wide.png", "tall.png")]
    return [{"role": "user", "content": [words[0], pictures[0], words[1], pictures[1], words[2]]}]


class Checks(unittest.TestCase):
    def answer(self, path, body, **headers):
        status, answer = self.server.call(path, body, **headers)
        self.assertEqual(status, 200, answer)
        return answer

    def assert_recorded(self, body, expected):
        answer = self.answer(CHAT, GREEDY | {"max_tokens": 1, "logprobs": True} | body)
        self.assertEqual(answer["usage"]["prompt_tokens"], expected["prompt_tokens"])
        logprob = answer["choices"][0]["logprobs"]["content"][0]["logprob"]
        self.assertAlmostEqual(logprob, expected["steps"][0][0][1], delta=2e-2)


class Images(Checks):
    @classmethod
    def setUpClass(cls):
        cls.server = Server(model=Path(os.environ["MODEL_WITH_TOWER"]))
        cls.addClassCleanup(cls.server.stop)

    def test_every_protocol_makes_the_same_prompt(self):
        expected = RECORDED["gemma3"]["images"]
        self.assert_recorded({"messages": question(chat_image)}, expected)
        cached = expected["prompt_tokens"] - 1

        parts = question(
            lambda data: {"type": "input_image", "image_url": url_of(data)}, "input_text"
        )
        usage = self.answer("/v1/responses", {"input": parts, "max_output_tokens": 1})["usage"]
        self.assertEqual(usage["input_tokens_details"]["cached_tokens"], cached)

        source = {"type": "base64", "media_type": "image/png"}
        blocks = question(lambda data: {"type": "image", "source": source | {"data": data}})
        usage = self.answer("/v1/messages", {"messages": blocks, "max_tokens": 1})["usage"]
        self.assertEqual(usage["cache_read_input_tokens"], cached)

    def test_ollama(self):
        common = {"stream": False, "options": {"num_predict": 1}}
        message = {"role": "user", "content": "Which?", "images": [encoded("squares.webp")]}
        chat = self.answer("/api/chat", common | {"messages": [message]})
        alone = self.answer(
            "/api/generate", common | {"prompt": "Which?", "images": message["images"]}
        )
        self.assertEqual(chat["prompt_eval_count"], len("user:\n\n\n\nWhich?\nbot:") + 2 + 36)
        self.assertEqual(alone["prompt_eval_count"], chat["prompt_eval_count"])
        self.assertIn("vision", self.answer("/api/show", {"model": "any"})["capabilities"])

    @unittest.skipUnless(importlib.util.find_spec("ollama"), "Python lacks the package ollama")
    def test_ollamas_client(self):
        import ollama

        images = [IMAGES / "files/squares.png"]
        with ollama.Client(self.server.url, trust_env=False) as client:
            message = {"role": "user", "content": "Which?", "images": images}
            chat = client.chat("any", [message], options={"num_predict": 1})
            alone = client.generate("any", "Which?", images=images, options={"num_predict": 1})
        for answer in (chat, alone):
            self.assertEqual(answer.prompt_eval_count, len("user:\n\n\n\nWhich?\nbot:") + 2 + 36)

    def test_the_result_of_a_tool_may_have_an_image(self):
        image = {"type": "image", "source": {"type": "base64", "data": encoded("squares.jpg")}}

        def count(content):
            result = {"type": "tool_result", "tool_use_id": "a", "content": content}
            body = {"messages": [{"role": "user", "content": [result]}]}
            return self.answer("/v1/messages/count_tokens", body)["input_tokens"]

        self.assertEqual(count([image]), count("") + 4 + 2 + 36)

    def refusal(self, part):
        status, answer = self.server.call(CHAT, {"messages": [{"role": "user", "content": [part]}]})
        self.assertEqual(status, 400)
        self.assertEqual(answer["error"]["param"], "messages[0].content[0].image_url.url")
        return answer["error"]["message"]

    def test_a_bad_file_is_refused_with_its_cause(self):
        self.assertIn("is cut off", self.refusal(chat_image(encoded("wide.png", 200))))
        self.assertIn("not an image", self.refusal(chat_image(encoded("everywhere.gguf"))))
        self.assertIn("not base64", self.refusal(chat_image("?")))

    def test_a_huge_image_is_refused_before_it_takes_memory(self):
        def peak_kibibytes():
            status = Path(f"/proc/{self.server.process.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0])

        png = bytearray((IMAGES / "files/wide.png").read_bytes())
        png[16:24] = struct.pack(">II", 50000, 50000)
        png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
        before = peak_kibibytes()
        self.assertIn("50000", self.refusal(chat_image(base64.b64encode(png).decode())))
        self.assertLess(peak_kibibytes() - before, 100 << 10)

    def test_no_address_is_fetched_and_no_path_opened(self):
        picture = IMAGES / "files/wide.png"
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
            for url in (address, picture.as_uri(), str(picture)):
                part = {"type": "image_url", "image_url": {"url": url}}
                self.assertIn("fetches no address", self.refusal(part))
            listener.setblocking(False)
            self.assertRaises(BlockingIOError, listener.accept)


class Adapters(Checks):
    @classmethod
    def setUpClass(cls):
        base = Path(os.environ["MODEL_WITH_ADAPTERS"])
        flags = ["--lora", base / "everywhere", "--lora-scaled", os.environ["OTHER_ADAPTER"] + ":0"]
        cls.server = Server(*flags, "--alias", "base", model=base)
        cls.addClassCleanup(cls.server.stop)

    def test_a_request_picks_by_name_or_by_number(self):
        plain = RECORDED["llama"]
        messages = [{"role": "user", "content": "Say which of all these words is new."}]
        for choice, expected in (
            ({"model": "base"}, plain),
            ({"model": "everywhere"}, plain["everywhere"]),
            ({"model": "stabilized"}, plain["stabilized"]),
            ({"model": "any"}, plain["everywhere"]),
            ({"lora": [{"id": 1, "scale": 0.5}]}, plain["stabilized"]["halved"]),
        ):
            with self.subTest(choice):
                self.assert_recorded({"messages": messages} | choice, expected)
        status, answer = self.server.call(CHAT, {"messages": messages, "lora": [{"id": 2}]})
        self.assertEqual((status, answer["error"]["param"]), (400, "lora[0].id"))

    def test_they_are_listed(self):
        names = [model["id"] for model in self.answer("/v1/models", None)["data"]]
        self.assertEqual(names, ["base", "everywhere", "stabilized"])
        scales = [(entry["id"], entry["scale"]) for entry in self.answer("/lora-adapters", None)]
        self.assertEqual(scales, [(0, 1), (1, 0)])


if __name__ == "__main__":
    unittest.main()
