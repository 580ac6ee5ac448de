"""The routes that embed and rank, on seeded models whose answers sentence-transformers gave."""

import base64
import json
import math
import struct
import subprocess
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import BUILD, SCRATCH, SCRIPTED, Server

FILES = Path(__file__).parents[1] / "embedding"
CASES = json.loads((FILES / "cases.json").read_text())
RECORDED = json.loads((FILES / "recorded.json").read_text())
TEXTS = CASES["texts"]
LONG = "?" * 300


def seeded_server(name):
    subprocess.run([BUILD / "test/bin/generate-encoder", name, SCRATCH / name], check=True)
    return Server(model=SCRATCH / name)


def as_floats(vector):
    return struct.pack(f"<{len(vector)}f", *vector)


class Routes(unittest.TestCase):
    name = ""

    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(seeded_server(cls.name))

    def answer(self, path, **body):
        status, document = self.server.call(path, body)
        self.assertEqual(status, 200, document)
        return document

    def refusal(self, path, **body):
        status, document = self.server.call(path, body)
        self.assertEqual(status, 400, document)
        return document["error"]

    def vectors(self, **body):
        return [each["embedding"] for each in self.answer("/v1/embeddings", **body)["data"]]

    def assert_recorded(self, vectors):
        for vector, expected in zip(vectors, RECORDED[self.name]["rows"], strict=True):
            self.assertLess(math.dist(vector[:16], expected), 0.01 * math.hypot(*expected))


class Embedder(Routes):
    name = "embeddinggemma"

    def test_openai(self):
        answer = self.answer("/v1/embeddings", model="any", input=TEXTS, truncate=True, user="u")
        self.assert_recorded([each["embedding"] for each in answer["data"]])
        self.assertEqual([each["index"] for each in answer["data"]], list(range(len(TEXTS))))
        self.assertEqual(answer["usage"]["prompt_tokens"], RECORDED[self.name]["tokens"])

    def test_base64_and_floats_give_the_same_bits(self):
        [packed] = self.vectors(input="ab", encoding_format="base64")
        self.assertEqual(base64.b64decode(packed), as_floats(self.vectors(input="ab")[0]))

    def test_dimensions(self):
        [whole], [cut] = self.vectors(input="ab"), self.vectors(input="ab", dimensions=5)
        self.assertLess(math.dist(cut, [x / math.hypot(*whole[:5]) for x in whole[:5]]), 1e-5)
        error = self.refusal("/v1/embeddings", input="ab", dimensions=129)
        self.assertEqual(error["param"], "dimensions")

    def test_token_ids(self):
        expected = self.vectors(input="ab")
        for adds_special in False, True:
            ids = self.answer("/tokenize", content="ab", add_special=adds_special)["tokens"]
            self.assertEqual(self.vectors(input=ids), expected)
            self.assertEqual(self.vectors(input=[ids]), expected)
        self.assertIn("LangChain", self.refusal("/v1/embeddings", input=[[90000]])["message"])

    def test_prompts(self):
        expected = self.vectors(input="title: none | text: ab")
        self.assertEqual(self.vectors(input="ab", prompt_name="document"), expected)
        self.assertEqual(self.vectors(input="ab", input_type="passage"), expected)

    def test_a_long_text_gives_both_lengths(self):
        error = self.refusal("/v1/embeddings", input=["a", LONG])
        self.assertEqual((error["param"], error["code"]), ("input[1]", "context_length_exceeded"))
        self.assertRegex(error["message"], "302 tokens.*256 tokens")

    def test_bad_requests(self):
        for body in {}, {"input": []}, {"input": [None]}, {"input": 1}, {"input": "a", "x": 1}:
            self.refusal("/v1/embeddings", **body)
        self.assertIn("reranker", self.refusal("/v1/rerank", query="q", documents=["a"])["message"])
        self.assertIn("embeds", self.refusal("/v1/completions", prompt="a")["message"])

    def test_requests_at_once_get_their_own_vectors(self):
        with ThreadPoolExecutor(12) as clients:
            answers = list(
                clients.map(lambda t: self.vectors(input=t, truncate=True)[0], TEXTS * 2)
            )
        self.assert_recorded(answers[: len(TEXTS)])
        self.assert_recorded(answers[len(TEXTS) :])

    def test_llama_servers_routes(self):
        expected = [{"index": 0, "embedding": self.vectors(input="ab")}]
        self.assertEqual(self.answer("/embedding", content="ab"), expected)
        self.assertEqual(self.answer("/embeddings", input=["ab"]), expected)
        raw = self.answer("/embeddings", input="ab", embd_normalize=-1)[0]["embedding"][0]
        self.assertGreater(math.hypot(*raw), 2)

    def test_ollamas_routes(self):
        answer = self.answer("/api/embed", model="m", input=TEXTS, keep_alive="5m", options={})
        self.assert_recorded(answer["embeddings"])
        self.assertIn("302 tokens", self.refusal("/api/embed", input=LONG, truncate=False))
        self.assertEqual(self.answer("/api/embed", model="m")["embeddings"], [])
        single = self.answer("/api/embeddings", model="m", prompt="ab")
        self.assertEqual(single, {"embedding": self.vectors(input="ab")[0]})


class Reranker(Routes):
    name = "bert-reranker"
    logits = tuple(row[0] for row in RECORDED[name]["rows"])
    order = sorted(range(len(TEXTS)), key=logits.__getitem__, reverse=True)

    def test_every_name_of_the_route(self):
        for path in "/v1/rerank", "/v1/reranking", "/rerank", "/reranking", "/v2/rerank":
            answer = self.answer(path, query=CASES["query"], documents=TEXTS, truncate=True)
            self.assertEqual([each["index"] for each in answer["results"]], self.order)
        for each in answer["results"]:
            expected = 1 / (1 + math.exp(-self.logits[each["index"]]))
            self.assertAlmostEqual(each["relevance_score"], expected, delta=0.003)

    def test_the_best_documents(self):
        documents = [{"text": text} for text in TEXTS]
        body = {"query": CASES["query"], "truncate": True, "top_n": 2}
        results = self.answer("/v1/rerank", **body, documents=documents, return_documents=True)
        best = [documents[index] for index in self.order[:2]]
        self.assertEqual([each["document"] for each in results["results"]], best)

        [first, _] = self.answer("/rerank", **body, texts=TEXTS, raw_scores=True, return_text=True)
        self.assertEqual(first["text"], best[0]["text"])
        self.assertAlmostEqual(first["score"], max(self.logits), delta=0.01)

    def test_refusals(self):
        error = self.refusal("/v1/rerank", query="a", documents=[LONG])
        self.assertRegex(error["message"], r"documents\[0\]' has 304 tokens with the query.*200")
        self.assertIn("reranker", self.refusal("/v1/embeddings", input="a")["message"])
        self.assertEqual(self.answer("/v1/rerank", query="a", documents=[])["results"], [])


class Pool(unittest.TestCase):
    def test_an_embedder_works_beside_a_language_model(self):
        folder = SCRATCH / "models"
        subprocess.run([BUILD / "test/bin/generate-encoder", "bert", folder / "bert"], check=True)
        (folder / "talker.gguf").symlink_to(SCRIPTED)
        calls = [
            ("/v1/embeddings", {"model": "bert", "input": TEXTS[:4]}),
            ("/v1/completions", {"model": "talker", "prompt": "1", "temperature": 0}),
        ]
        with Server("--models-dir", folder) as server, ThreadPoolExecutor(4) as clients:
            answers = list(clients.map(lambda call: server.call(*call), calls * 4))
            _, listed = server.call("/v1/models")
            _, shown = server.call("/api/show", {"model": "bert"})
        self.assertEqual([status for status, _ in answers], [200] * 8)
        for _, answer in answers[::2]:
            vector = answer["data"][1]["embedding"]
            self.assertLess(math.dist(vector[:16], RECORDED["bert"]["rows"][1]), 0.001)
        kinds = {model["id"]: model["embeds"] for model in listed["data"]}
        self.assertEqual((kinds["bert"], kinds["talker"]), (True, False))
        self.assertEqual(shown["capabilities"], ["embedding"])


class LanguageModel(unittest.TestCase):
    def test_it_embeds_only_with_the_flag(self):
        with Server() as server:
            status, answer = server.call("/v1/embeddings", {"input": "a"})
        self.assertEqual(status, 400)
        self.assertIn("--embeddings", answer["error"]["message"])
        with Server("--embeddings", "--pooling", "mean") as server:
            _, answer = server.call("/v1/embeddings", {"input": "a"})
        self.assertAlmostEqual(math.hypot(*answer["data"][0]["embedding"]), 1, places=5)


if __name__ == "__main__":
    unittest.main()
