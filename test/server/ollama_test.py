"""Each route of Ollama's API, through Ollama's own client, on a model whose answers are known."""

import json
import time
import unittest

from agent_tools import QUESTION, agent_server, ollama_loop, require
from embeddings_test import seeded_server
from harness import Server, wait_until
from model_folder import FOLDER
from scripted_model import VERDICT

require("ollama")

import ollama  # noqa: E402

HELLO = "Hello, world!"
HI = [{"role": "user", "content": "="}]


class Ollama(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(agent_server())
        cls.client = cls.enterClassContext(ollama.Client(cls.server.url, trust_env=False))

    def test_chat(self):
        answer = self.client.chat("any", HI, keep_alive="5m", options={"num_ctx": 4096})
        self.assertEqual((answer.message.content, answer.done_reason), (HELLO, "stop"))
        self.assertEqual((answer.prompt_eval_count, answer.eval_count), (6, 5))
        pieces = list(self.client.chat("any", HI, stream=True, think=True))
        self.assertEqual([piece.done for piece in pieces], [False] * (len(pieces) - 1) + [True])
        self.assertEqual("".join(piece.message.thinking or "" for piece in pieces), "hmm")
        self.assertEqual("".join(piece.message.content for piece in pieces), HELLO)

    def test_a_loop_of_two_tools(self):
        for stream in (False, True):
            self.assertEqual(ollama_loop(self.client, QUESTION, stream), VERDICT)

    def test_generate(self):
        answer = self.client.generate("any", "=", system="ab")
        self.assertEqual((answer.response, answer.prompt_eval_count), (HELLO, 10))
        raw = self.client.generate("any", "1", raw=True, options={"num_predict": 2})
        self.assertEqual((raw.response, raw.done_reason), (" one two", "length"))
        pieces = self.client.generate("any", "=", stream=True, options={"stop": ["!"]})
        self.assertEqual("".join(piece.response for piece in pieces), HELLO[:-1])

    def test_a_format(self):
        answer = self.client.chat("any", HI, format={"const": {"a": 1}})
        self.assertEqual(json.loads(answer.message.content), {"a": 1})
        start = self.client.generate("any", "=", format="json", options={"num_predict": 1})
        self.assertEqual(start.response, "{")

    def test_embed(self):
        with (
            seeded_server("bert") as server,
            ollama.Client(server.url, trust_env=False) as client,
        ):
            _, expected = server.call("/v1/embeddings", {"input": ["ab", "the cat"]})
            vectors = [row["embedding"] for row in expected["data"]]
            self.assertEqual(client.embed("any", ["ab", "the cat"]).embeddings, vectors)
            self.assertEqual(len(client.embeddings("any", "ab").embedding), len(vectors[0]))

    def test_a_request_without_a_prompt_only_loads(self):
        self.assertEqual(self.client.generate("any").done_reason, "load")
        self.assertEqual(self.client.chat("any").done_reason, "load")

    def test_the_description_of_the_model(self):
        for (model,) in (self.client.list().models, self.client.ps().models):
            self.assertEqual((model.model, model.details.family), ("agent.gguf", "llama"))
        shown = self.client.show("any")
        self.assertEqual(shown.capabilities, ["completion", "tools", "thinking"])
        self.assertEqual(shown.modelinfo["llama.context_length"], 16384)
        self.assertRegex(self.server.call("/api/version")[1]["version"], r"^\d+\.\d+\.\d+$")

    def test_several_models(self):
        flags = ["--models-dir", FOLDER, "-c", "512", "--temp", "0"]
        with (
            Server(*flags, model=None) as server,
            ollama.Client(server.url, trust_env=False) as client,
        ):
            self.assertEqual([m.model for m in client.list().models], ["a", "b", "broken", "c"])
            self.assertEqual(client.show("a").details.family, "llama")
            self.assertEqual(client.ps().models, [])
            self.assertEqual(client.chat("c:latest", HI, keep_alive="2h").message.content, HELLO)
            (model,) = client.ps().models
            hours = (model.expires_at.timestamp() - time.time()) / 3600
            self.assertEqual((model.name, round(hours), model.size_vram), ("c", 2, 0))
            for name in ("c", "a"):
                self.assertEqual(client.generate(name, keep_alive=0).done_reason, "unload")
            # The chat may hold its model for a moment after its answer has arrived.
            wait_until(lambda: client.ps().models == [])
            with self.assertRaisesRegex(ollama.ResponseError, "not found.*404"):
                client.chat("llama3", HI)

    def test_what_is_unsupported_is_refused_by_name(self):
        with self.assertRaisesRegex(ollama.ResponseError, "'options.mirostat' is not supported"):
            self.client.chat("any", HI, options={"mirostat": 2})
        with self.assertRaisesRegex(ollama.ResponseError, "the model has no tower for images"):
            self.client.generate("any", "=", images=[b"image"])


if __name__ == "__main__":
    unittest.main()
