"""The module's calls on the scripted model, which wheel_test.py runs: module_cases.py MODEL"""

import itertools
import json
import sys
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import backplane

PATH = sys.argv.pop()
ECHO = "{{ messages[-1].content }}"  # so that the question decides the answer


class Module(unittest.TestCase):
    def test_chat(self) -> None:
        with backplane.Model(PATH, context=256) as model:
            self.assertEqual(model.context, 256)
            self.assertEqual(model.chat("x"), backplane.Reply("Hello, world!", "", "end", 5, 4))
            self.assertEqual(model.chat("x", reasoning=True).reasoning, "hmm")
            self.assertEqual(model.chat("x", stop=" wor").text, "Hello,")
            self.assertEqual(model.chat("x", max_tokens=1).stop, "length")
            self.assertEqual(json.loads(model.chat("x", schema={"const": [1]}).text), [1])

    def test_sampling_follows_the_seed(self) -> None:
        with backplane.Model(PATH, context=256, chat_template=ECHO) as model:
            texts = [
                model.chat("?", temperature=1, seed=seed, max_tokens=30).text for seed in (1, 1, 2)
            ]
            self.assertEqual(texts[0], texts[1])
            self.assertNotEqual(texts[0], texts[2])
            self.assertEqual(
                model.chat("?", temperature=1, top_k=1, max_tokens=9).text, " heads" * 9
            )

    def test_streams_give_whole_characters_on_many_threads(self) -> None:
        with (
            backplane.Model(PATH, context=256, chat_template=ECHO) as model,
            ThreadPoolExecutor(4) as threads,
        ):
            for pieces in threads.map(
                lambda _: [chunk.text for chunk in model.stream("#")], range(8)
            ):
                self.assertEqual(pieces, ["日", "語", "🙂"])

    def test_leaving_a_stream_stops_it_and_a_closed_model_refuses(self) -> None:
        with backplane.Model(PATH, context=1 << 20, chat_template=ECHO) as model:
            pieces = [chunk.text for chunk in itertools.islice(model.stream("1"), 2)]
            self.assertEqual(pieces, [" one", " two"])
            for thread in set(threading.enumerate()) - {threading.current_thread()}:
                thread.join()
        self.assertRaisesRegex(backplane.Error, "closed", model.chat, "x")

    def test_mistakes(self) -> None:
        self.assertRaisesRegex(backplane.Error, "missing.gguf", backplane.Model, "missing.gguf")
        with backplane.Model(PATH, context=256) as model:
            self.assertRaisesRegex(backplane.Error, "this house", model.chat, "forbidden")
            self.assertRaisesRegex(TypeError, "temp", model.chat, "x", temp=1)
            self.assertRaisesRegex(ValueError, "max_tokens", model.chat, "x", max_tokens=-1)
            self.assertRaisesRegex(ValueError, "NUL", model.chat, "a\0b")

    # The model's last state is the one-hot embedding of the last token.
    def test_embed(self) -> None:
        with backplane.Model(PATH, embeddings=True) as model:
            a, b, other_a = model.embed(["a", "b", "a"])
            self.assertEqual(len(a), model.dimensions)
            self.assertAlmostEqual(sum(x * x for x in a), 1, places=4)
            self.assertEqual(a, other_a)
            self.assertEqual(b.index(max(b[20:]), 20) - a.index(max(a[20:]), 20), 1)


if __name__ == "__main__":
    unittest.main()
