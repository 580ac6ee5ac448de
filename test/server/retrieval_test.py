"""LangChain builds an index through the server, with a published model that it downloads."""

import unittest
from pathlib import Path

from agent_tools import require
from harness import Server

require("langchain_openai")
require("huggingface_hub")

from huggingface_hub import snapshot_download  # noqa: E402
from langchain_core.vectorstores import InMemoryVectorStore  # noqa: E402
from langchain_openai import OpenAIEmbeddings  # noqa: E402

PASSAGES = {
    "What do honeybees do to share where food is?": "Foragers dance to show the way to flowers.",
    "How long should I boil an egg?": "Six minutes in simmering water leave the yolk soft.",
    "Which planet is the largest?": "Jupiter has twice the mass of all the others together.",
    "Why does my laptop get hot?": "Dust in the fan keeps a computer from cooling its processor.",
}


class Retrieval(unittest.TestCase):
    def test_each_question_finds_its_passage(self):
        files = ["*.json", "model.safetensors"]
        folder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
        with Server(model=Path(folder)) as server:
            embeddings = OpenAIEmbeddings(
                base_url=f"{server.url}/v1", api_key="none", check_embedding_ctx_length=False
            )
            index = InMemoryVectorStore.from_texts(sorted(PASSAGES.values()), embeddings)
            for question, passage in PASSAGES.items():
                self.assertEqual(index.similarity_search(question, k=1)[0].page_content, passage)


if __name__ == "__main__":
    unittest.main()
