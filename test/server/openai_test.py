"""Every supported parameter, through OpenAI's own client, on a model whose logits are known."""

import json
import unittest
from collections import Counter
from pathlib import Path

from agent_tools import CHAT_TOOLS, QUESTION, agent_server, chat_loop, openai_client, require
from harness import DATA, STORIES, Server
from scripted_model import LOGITS, TOKENS, VERDICT, WIDE_TEXT, log_probabilities, token_id

require("openai")

import openai  # noqa: E402

HI = [{"role": "user", "content": "hi"}]
EXTENSIONS = {"top_k", "min_p", "repeat_penalty", "repetition_penalty", "repeat_last_n"}
EXTENSIONS |= {"ignore_eos", "chat_template_kwargs", "grammar", "json_schema", "reasoning_budget"}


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
        cls.client = cls.enterClassContext(openai_client(cls.server))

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

    def test_an_echo_scores_the_prompt(self) -> None:
        # After "!" the model ends the text, and programs that score an echo count on that entry.
        pieces = ["<s>", "1", " one", " two", " four", "!", "<|end|>"]
        ids = [token_id(piece) for piece in pieces]
        exact = [log_probabilities(piece)[id] for piece, id in zip(pieces, ids[1:], strict=False)]
        asked = {"echo": True, "logprobs": 1, "max_tokens": 1, "n": 2}
        for choice in self.complete([ids[:-1]] * 2, **asked).choices:
            scores = choice.logprobs
            self.assertEqual((choice.text, scores.tokens), ("1 one two four!", pieces))
            self.assertEqual(scores.text_offset, [0, 0, 1, 5, 9, 14, 15])
            self.assertEqual((scores.token_logprobs[0], scores.top_logprobs[0]), (None, None))
            for got, expected in zip(scores.token_logprobs[1:], exact, strict=True):
                self.assertAlmostEqual(got, expected, 3)
            self.assertEqual(set(scores.top_logprobs[4]), {" three", " four"})

        chunks = [c.choices[0] for c in self.complete(ids[:-1], stream=True, **asked | {"n": 1})]
        self.assertEqual([token for c in chunks for token in c.logprobs.tokens], pieces)
        (alone,) = self.complete("é1", echo=True, logprobs=0, max_tokens=0).choices
        self.assertEqual((alone.text, alone.logprobs.text_offset), ("é1", [0, 0, 1, 1]))

    def test_timings(self) -> None:
        self.complete("timed 1")
        with_usage = {"stream": True, "stream_options": {"include_usage": True}}
        for asked in ({}, {"stream": True}, with_usage):
            answer = self.complete("timed 1", max_tokens=9, **asked)
            timings = (list(answer)[-1] if asked else answer).timings
            counts = [timings[name] for name in ("cache_n", "prompt_n", "predicted_n")]
            self.assertEqual(counts, [9, 1, 9])
            for phase in ("prompt", "predicted"):
                each = timings[f"{phase}_ms"] / timings[f"{phase}_n"]
                self.assertAlmostEqual(timings[f"{phase}_per_token_ms"] / each, 1)
                self.assertAlmostEqual(timings[f"{phase}_per_second"] * each, 1000)

    def test_a_schema_keeps_the_order_of_its_properties(self) -> None:
        values = {"zebra": 1, "mole": "dark", "ant": [True]}
        properties = {name: {"const": value} for name, value in values.items()}
        schema = {"type": "object", "properties": properties, "required": list(values)}
        schema["additionalProperties"] = False
        for asked in (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": schema},
                }
            },
            {"response_format": {"type": "json_object", "schema": schema}},
            {"json_schema": schema},
            {"json_schema": schema, "reasoning_effort": "high"},
        ):
            (choice,) = self.chat(max_tokens=500, **asked).choices
            self.assertEqual(list(json.loads(choice.message.content).items()), [*values.items()])
            self.assertEqual(choice.finish_reason, "stop")

    def test_any_object_and_a_grammar(self) -> None:
        closing = {str(token_id("}")): 100}
        answer = self.chat(response_format={"type": "json_object"}, logit_bias=closing)
        self.assertEqual(json.loads(answer.choices[0].message.content), {})
        grammar = 'root ::= " one" " two" (" four" | " heads")'
        self.assertEqual(self.texts("1", grammar=grammar), [" one two four"])

    def test_a_format_that_cannot_be_followed_is_refused(self) -> None:
        for asked, cause in (
            ({"grammar": "root ::= missing"}, "missing"),
            ({"grammar": 'root ::= "a"', "json_schema": {}}, "only one"),
            ({"response_format": {"type": "yaml"}}, "'response_format.type' is 'yaml'"),
            ({"tools": CHAT_TOOLS}, "tools"),  # This template has none.
        ):
            with self.subTest(asked), self.assertRaisesRegex(openai.BadRequestError, cause):
                self.chat(**asked)

    def test_a_reasoning_budget(self) -> None:
        asked = {"reasoning_effort": "high", "max_tokens": 40}
        self.assertEqual(self.chat(**asked).choices[0].message.reasoning_content, "hmm")
        message = self.chat(reasoning_budget=0, **asked).choices[0].message
        self.assertNotIn("reasoning_content", message.to_dict())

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
            (self.chat, "functions", [{"name": "f"}]),
            (self.chat, "modalities", ["audio"]),
            (self.chat, "web_search_options", {}),
            (lambda **given: self.complete("1", **given), "best_of", 2),
            (lambda **given: self.complete("1", suffix="2", **given), "echo", True),
        ):
            with self.subTest(name), self.assertRaises(openai.BadRequestError) as raised:
                create(**{name: value})
            error = raised.exception
            self.assertEqual((error.param, error.code), (name, "unsupported_parameter"))

    def test_a_wrong_key(self) -> None:
        with self.assertRaises(openai.AuthenticationError):
            openai_client(self.server, "guess").models.list()


class Tools(Case):
    @classmethod
    def setUpClass(cls) -> None:
        cls.server = cls.enterClassContext(agent_server())
        cls.client = cls.enterClassContext(openai_client(cls.server))

    def ask(self, cue: str, **parameters: object) -> object:
        messages = [{"role": "user", "content": cue}]
        answer = self.chat(
            messages=messages, **{"tools": CHAT_TOOLS, "max_tokens": 300} | parameters
        )
        openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
        return answer.choices[0]

    def names(self, cue: str, **parameters: object) -> list[str]:
        return [call.function.name for call in self.ask(cue, **parameters).message.tool_calls or []]

    def test_a_loop_of_two_tools(self) -> None:
        for stream in (False, True):
            self.assertEqual(chat_loop(self.client, QUESTION, stream), VERDICT)

    def test_a_call_has_no_content_and_streams_its_arguments(self) -> None:
        choice = self.ask("@")
        self.assertEqual((choice.message.content, choice.finish_reason), (None, "tool_calls"))
        messages = [{"role": "user", "content": "@"}]
        chunks = list(self.chat(messages=messages, tools=CHAT_TOOLS, stream=True))
        for chunk in chunks:
            openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
        first, *rest = [call for c in chunks for call in c.choices[0].delta.tool_calls or []]
        self.assertEqual((first.type, first.function.name), ("function", "find_city"))
        self.assertEqual({(call.id, call.function.name) for call in rest}, {(None, None)})
        arguments = "".join(call.function.arguments for call in (first, *rest))
        self.assertEqual(json.loads(arguments), {"person": "Ada"})

    def test_text_and_parallel_calls(self) -> None:
        message = self.ask("+").message
        self.assertEqual(message.content.strip(), "Let me see.")
        self.assertEqual(len({call.id for call in message.tool_calls}), 2)
        self.assertEqual(self.names("+"), ["find_city", "get_weather"])
        self.assertEqual(self.names("+", parallel_tool_calls=False), ["find_city"])

    def test_every_tool_choice(self) -> None:
        empty = {"type": "object", "properties": {}, "additionalProperties": False}
        ring = {"type": "function", "function": {"name": "ring", "parameters": empty}}
        allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ring]}}
        self.assertEqual(self.names("=", tool_choice="auto"), [])
        self.assertEqual(self.names("@", tool_choice="none"), [])
        self.assertEqual(self.names("=", tools=[ring], tool_choice="required")[0], "ring")
        self.assertEqual(self.names("@", tools=[*CHAT_TOOLS, ring], tool_choice=ring), ["ring"])
        self.assertEqual(self.names("@", tools=[*CHAT_TOOLS, ring], tool_choice=allowed)[0], "ring")
        for tools, choice in ((CHAT_TOOLS, ring), ([], "required")):
            with self.assertRaisesRegex(openai.BadRequestError, "'tool_choice"):
                self.ask("@", tools=tools, tool_choice=choice)

    def test_a_custom_tool(self) -> None:
        grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": 'a"b'}}
        tool = {"type": "custom", "custom": {"name": "quote", "format": grammar}}
        (call,) = self.ask("=", tools=[tool], tool_choice=tool).message.tool_calls
        self.assertEqual(
            (call.type, call.custom.name, call.custom.input), ("custom", "quote", 'a"b')
        )

    def test_a_call_that_is_cut_short(self) -> None:
        self.assertEqual(self.ask("@", max_tokens=1).finish_reason, "length")

    def test_a_last_message_of_the_assistant_is_continued(self) -> None:
        messages = [*HI, {"role": "assistant", "content": "Well,"}]
        self.assertEqual(self.chat(messages=messages).choices[0].message.content, " world!")


class TrainedModel(unittest.TestCase):
    @unittest.skipUnless(DATA and STORIES.exists(), "BACKPLANE_TEST_DATA names no folder")
    def test_it_gives_the_text_that_other_programs_give(self) -> None:
        models = json.loads((Path(DATA) / "expected.json").read_text())["models"]
        (known,) = (model for model in models if model["path"] == f"models/{STORIES.name}")
        with Server(model=STORIES) as server, openai_client(server) as client:
            answer = client.completions.create(
                model="any", prompt=known["prompt"], temperature=0, max_tokens=32, n=4
            )
        self.assertEqual([choice.text for choice in answer.choices], [known["expected_text"]] * 4)


if __name__ == "__main__":
    unittest.main()
