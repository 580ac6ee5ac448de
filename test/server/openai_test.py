"""Every supported parameter, through OpenAI's own client, on a model whose logits are known."""

import importlib.util
import json
import sys
import unittest
from collections import Counter
from pathlib import Path

from harness import DATA, STORIES, Server
from scripted_model import LOGITS, TOKENS, WIDE_TEXT, log_probabilities, token_id

if not importlib.util.find_spec("openai"):
    print("Test skipped: Python lacks the package openai, which ./dev test installs")
    sys.exit()

import openai

HI = [{"role": "user", "content": "hi"}]
EXTENSIONS = {"top_k", "min_p", "repeat_penalty", "repetition_penalty", "repeat_last_n"}
EXTENSIONS |= {"ignore_eos", "chat_template_kwargs"}


def connect(server: Server, key: str = "secret") -> openai.OpenAI:
    """Straight to the server, whatever proxy the environment names."""
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def penalized_text(presence: float = 0, frequency: float = 0) -> str:
    """The greedy answer to "1", by the formula in OpenAI's reference."""
    chosen = [token_id("1")]
    while len(chosen) <= 30:
        counts = Counter(chosen[1:])
        scores = [
            logit - counts[token] * frequency - (counts[token] > 0) * presence
            for token, logit in enumerate(LOGITS[chosen[-1]])
        ]
        chosen.append(scores.index(max(scores)))
    return b"".join(TOKENS[token] for token in chosen[1:]).decode()


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls) -> None:
        cls.server = cls.enterClassContext(Server("-c", "1024", "--api-key", "secret"))
        cls.client = cls.enterClassContext(connect(cls.server))

    def create(self, endpoint: object, **parameters: object) -> object:
        extra = {name: parameters.pop(name) for name in EXTENSIONS & set(parameters)}
        return endpoint.create(**{"model": "any", "temperature": 0} | parameters, extra_body=extra)

    def chat(self, **parameters: object) -> object:
        return self.create(self.client.chat.completions, **{"messages": HI} | parameters)

    def complete(self, prompt: object, **parameters: object) -> object:
        return self.create(self.client.completions, prompt=prompt, **parameters)

    def texts(self, opening: str, **parameters: object) -> list[str]:
        """The choices that follow `opening`: the same on both routes, whether streamed or not."""
        template = {"chat_template_kwargs": {"opening": opening}}
        parameters = {"max_tokens": 30} | parameters
        whole = self.complete(opening, **parameters).choices
        expected = [(choice.text, choice.finish_reason) for choice in whole]
        chat = self.chat(**template, **parameters).choices
        self.assertEqual([(c.message.content, c.finish_reason) for c in chat], expected)

        for stream in (
            self.complete(opening, stream=True, **parameters),
            self.chat(stream=True, **template, **parameters),
        ):
            joined = [("", None)] * len(expected)
            for (choice,) in (chunk.choices for chunk in stream):
                text, reason = joined[choice.index]
                self.assertIsNone(reason)
                piece = choice.delta.content if hasattr(choice, "delta") else choice.text
                joined[choice.index] = (text + (piece or ""), choice.finish_reason)
            self.assertEqual(joined, expected)
        return [text for text, _ in expected]

    def sides(self, **parameters: object) -> Counter:
        tosses = {"temperature": 1, "seed": 1, "max_tokens": 400} | parameters
        return Counter(self.texts("?", **tosses)[0].split())


class Parameters(Case):
    def test_a_chat_answer(self) -> None:
        answer = self.chat(user="me", store=False, tools=[], response_format={"type": "text"})
        openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
        (choice,) = answer.choices
        self.assertEqual(choice.message.content, "Hello, world!")
        self.assertEqual((choice.finish_reason, answer.model), ("stop", "scripted.gguf"))
        usage = answer.usage  # <s> <|user|> h i <|end|> <|assistant|>
        self.assertEqual((usage.prompt_tokens, usage.completion_tokens), (6, 5))
        self.assertEqual(usage.total_tokens, 11)

    def test_models(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["scripted.gguf"])
        self.assertEqual(self.client.models.retrieve("any/name").id, "scripted.gguf")

    def test_both_limits_on_tokens(self) -> None:
        for name in ("max_tokens", "max_completion_tokens"):
            (choice,) = self.chat(**{name: 2}).choices
            self.assertEqual((choice.message.content, choice.finish_reason), ("Hello,", "length"))
        self.assertEqual(self.complete("1").usage.completion_tokens, 16)
        self.assertEqual(self.texts("1", max_tokens=0), [""])

    def test_usage_comes_in_a_last_chunk_when_asked_for(self) -> None:
        asked = {"stream": True, "stream_options": {"include_usage": True}}
        for stream in (self.chat(**asked), self.complete("1", max_tokens=5, **asked)):
            *chunks, last = stream
            self.assertEqual((last.choices, last.usage.completion_tokens), ([], 5))
            self.assertTrue(all(chunk.choices and chunk.usage is None for chunk in chunks))
            self.assertEqual({chunk.id for chunk in chunks}, {last.id})
        for chunk in self.chat(stream=True):
            openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
            self.assertIsNone(chunk.usage)

    def test_the_clients_own_stream_helper(self) -> None:
        with self.client.chat.completions.stream(model="any", messages=HI) as stream:
            message = stream.get_final_completion().choices[0].message
        self.assertEqual((message.role, message.content), ("assistant", "Hello, world!"))

    def test_a_character_that_spans_tokens_comes_whole(self) -> None:
        self.assertEqual(self.texts("#"), [WIDE_TEXT])
        self.assertEqual(self.texts("#", max_tokens=4), ["日\ufffd"])

    def test_stop(self) -> None:
        self.assertEqual(self.texts("1", stop="wo th"), [" one t"])
        self.assertEqual(self.texts("1", stop=["never", " three", "ee"]), [" one two"])
        self.assertEqual(self.texts("1", stop=" two four", max_tokens=5), [penalized_text()[:22]])
        self.assertEqual(self.texts("#", stop="🙂"), ["日語"])
        self.assertEqual(self.complete("1", stop="two").choices[0].finish_reason, "stop")

    def test_seed_and_n(self) -> None:
        three = self.texts("?", temperature=1, seed=7, n=3)
        self.assertEqual(len(set(three)), 3)
        self.assertEqual(self.texts("?", temperature=1, seed=7), three[:1])
        self.assertNotIn(self.texts("?", temperature=1, seed=8)[0], three)
        unseeded = {self.complete("?", temperature=1, max_tokens=60).choices[0].text for _ in "ab"}
        self.assertEqual(len(unseeded), 2)

    def test_temperature_and_filters(self) -> None:
        # Within four standard deviations of 400 tosses.
        self.assertAlmostEqual(self.sides()["heads"] / 400, 0.5, delta=0.1)
        cooler = 0.5**4 / (0.5**4 + 0.3**4 + 0.2**4)
        self.assertAlmostEqual(self.sides(temperature=0.25)["heads"] / 400, cooler, delta=0.07)
        for limit in ({"top_p": 0.7}, {"top_k": 2}, {"min_p": 0.5}):
            self.assertEqual(set(self.sides(max_tokens=60, **limit)), {"heads", "tails"})

    def test_penalties(self) -> None:
        self.assertEqual(self.texts("1", presence_penalty=1.5), [penalized_text(presence=1.5)])
        self.assertEqual(self.texts("1", frequency_penalty=0.3), [penalized_text(frequency=0.3)])
        self.assertEqual(len({penalized_text(), penalized_text(1.5), penalized_text(0, 0.3)}), 3)
        for name in ("repeat_penalty", "repetition_penalty"):
            self.assertIn("four", self.texts("1", **{name: 1.2})[0])
        self.assertNotIn("four", self.texts("1", repeat_penalty=1.2, repeat_last_n=2)[0])

    def test_logit_bias_and_ignore_eos(self) -> None:
        banned = {str(token_id(" three")): -100}
        self.assertEqual(self.texts("1", logit_bias=banned), [" one two four" * 10])
        self.assertEqual(self.texts("1", logit_bias={str(token_id("x")): 100}), ["x" * 30])
        self.assertEqual(self.chat(ignore_eos=True, max_tokens=9).usage.completion_tokens, 9)

    def test_chat_logprobs(self) -> None:
        asked = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 1, "max_tokens": 20}
        asked["chat_template_kwargs"] = {"opening": "?"}
        (choice,) = self.chat(**asked).choices
        entries = choice.logprobs.content
        self.assertEqual("".join(entry.token for entry in entries), choice.message.content)
        exact = log_probabilities("?")
        for entry in entries:
            self.assertEqual([t.token for t in entry.top_logprobs], [" heads", " tails", " edge"])
            for scored in (entry, *entry.top_logprobs):
                self.assertAlmostEqual(scored.logprob, exact[token_id(bytes(scored.bytes))], 3)
        chunks = self.chat(stream=True, **asked)
        self.assertEqual([e for c in chunks for e in c.choices[0].logprobs.content], entries)

    def test_text_logprobs_are_those_before_any_bias(self) -> None:
        bias = {str(token_id(" four")): 5}
        logprobs = (
            self.complete("é1", logprobs=1, max_tokens=3, logit_bias=bias).choices[0].logprobs
        )
        self.assertEqual(logprobs.tokens, [" one", " two", " four"])
        self.assertEqual(logprobs.text_offset, [2, 6, 10])
        self.assertEqual(set(logprobs.top_logprobs[2]), {" three", " four"})
        exact = log_probabilities(" two")[token_id(" four")]
        self.assertAlmostEqual(logprobs.token_logprobs[2], exact, 3)

    def test_prompts_as_lists_and_tokens_and_echo(self) -> None:
        def texts(prompt: object, **parameters: object) -> list[str]:
            return [c.text for c in self.complete(prompt, max_tokens=3, **parameters).choices]

        count, wide = [token_id("1")], [token_id("#")]
        self.assertEqual(texts(["1", "#"], n=2), [" one two three"] * 2 + ["日"] * 2)
        self.assertEqual(texts([count, wide]), [" one two three", "日"])
        self.assertEqual(texts(wide, echo=True), ["#日"])

    def test_content_as_parts_and_every_role(self) -> None:
        parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "<|end|>"}]
        given = [
            {"role": "developer", "content": "be brief"},
            {"role": "user", "content": parts, "name": "me"},
            self.chat().choices[0].message,
            *HI,
        ]
        plain = [
            {"role": "system", "content": "be brief"},
            {"role": "user", "content": "one\n<|end|>"},
            {"role": "assistant", "content": "Hello, world!"},
            *HI,
        ]
        count = self.chat(messages=given).usage.prompt_tokens
        # A token for each byte, and SentencePiece spells a space with three.
        text = "".join(message["content"] for message in plain).replace(" ", "▁")
        self.assertEqual(count, 1 + 4 * 2 + len(text.encode()) + 1)
        usage = self.chat(messages=plain).usage
        self.assertEqual(usage.prompt_tokens_details.cached_tokens, count - 1)

    def test_cached_tokens(self) -> None:
        def cached(prompt: str) -> int:
            return self.complete(prompt).usage.prompt_tokens_details.cached_tokens

        self.assertLessEqual(cached("z" * 150 + "1"), 1)
        self.assertEqual(cached("z" * 100 + "1"), 101)

    def test_reasoning_is_kept_apart(self) -> None:
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        for asked in ({"reasoning_effort": "high"}, thinking):
            message = self.chat(stop="mm", **asked).choices[0].message
            self.assertEqual((message.reasoning_content, message.content), ("hmm", "Hello, world!"))
        deltas = [chunk.choices[0].delta.to_dict() for chunk in self.chat(stream=True, **thinking)]
        self.assertEqual("".join(delta.get("reasoning_content", "") for delta in deltas), "hmm")
        self.assertEqual("".join(delta.get("content", "") for delta in deltas), "Hello, world!")
        message = self.chat(reasoning_effort="none").choices[0].message
        self.assertNotIn("reasoning_content", message.to_dict())

    def test_what_is_unsupported_is_refused_by_name(self) -> None:
        for create, name, value in (
            (self.chat, "modalities", ["audio"]),
            (self.chat, "web_search_options", {}),
            (lambda **given: self.complete("1", **given), "best_of", 2),
        ):
            with self.subTest(name), self.assertRaises(openai.BadRequestError) as raised:
                create(**{name: value})
            error = raised.exception
            self.assertEqual((error.param, error.code), (name, "unsupported_parameter"))

    def test_a_wrong_key(self) -> None:
        with connect(self.server, "guess") as client, self.assertRaises(openai.AuthenticationError):
            client.models.list()


class TrainedModel(unittest.TestCase):
    @unittest.skipUnless(DATA and STORIES.exists(), "BACKPLANE_TEST_DATA names no folder")
    def test_it_gives_the_text_that_other_programs_give(self) -> None:
        models = json.loads((Path(DATA) / "expected.json").read_text())["models"]
        (known,) = (model for model in models if model["path"] == f"models/{STORIES.name}")
        with Server(model=STORIES) as server, connect(server) as client:
            answer = client.completions.create(
                model="any", prompt=known["prompt"], temperature=0, max_tokens=32, n=4
            )
        self.assertEqual([choice.text for choice in answer.choices], [known["expected_text"]] * 4)


if __name__ == "__main__":
    unittest.main()
