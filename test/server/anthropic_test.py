"""Messages, through Anthropic's own client, on a model whose answers are known."""

import json
import unittest

from agent_tools import (
    ANTHROPIC_TOOLS,
    QUESTION,
    agent_server,
    anthropic_client,
    anthropic_loop,
    require,
)
from scripted_model import VERDICT

require("anthropic")

import anthropic  # noqa: E402

HELLO = "Hello, world!"
RING = {"name": "ring", "input_schema": {"type": "object", "additionalProperties": False}}


def user(content):
    return {"role": "user", "content": content}


def blocks(message):
    keys = ("type", "text", "thinking", "signature", "name", "input")
    return [[getattr(block, key, None) for key in keys] for block in message.content]


class Messages(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(agent_server("--api-key", "secret"))
        cls.client = cls.enterClassContext(anthropic_client(cls.server))

    def create(self, *messages, **parameters):
        """Returns the whole message, once its stream has been found to say the same."""
        asked = {"model": "any", "max_tokens": 300, "messages": messages} | parameters
        whole = self.client.messages.create(**asked)
        anthropic.types.Message.model_validate(whole.to_dict())
        with self.client.messages.stream(**asked) as stream:
            streamed = stream.get_final_message()
        self.assertEqual(blocks(streamed), blocks(whole))
        for name in ("stop_reason", "stop_sequence"):
            self.assertEqual(getattr(streamed, name), getattr(whole, name))
        self.assertEqual(streamed.usage.output_tokens, whole.usage.output_tokens)
        return whole

    def count(self, *messages, **parameters):
        asked = {"model": "any", "messages": messages} | parameters
        return self.client.messages.count_tokens(**asked).input_tokens

    def test_a_text_and_its_usage(self):
        self.create(user("="))
        message = self.create(user("="), metadata={"user_id": "me"})
        self.assertEqual((message.content[0].text, message.stop_reason), (HELLO, "end_turn"))
        usage = message.usage  # <s> <|user|> = <|end|> <|assistant|> =
        counts = (usage.cache_read_input_tokens, usage.input_tokens, usage.output_tokens)
        self.assertEqual((*counts, self.count(user("="))), (5, 1, 5, 6))

    def test_the_order_of_events(self):
        asked = {"model": "any", "max_tokens": 1, "messages": [user("=")], "stream": True}
        types = [event.type for event in self.client.messages.create(**asked)]
        block = [f"content_block_{part}" for part in ("start", "delta", "stop")]
        self.assertEqual(types, ["message_start", *block, "message_delta", "message_stop"])

    def test_the_reasons_to_stop(self):
        self.assertEqual(self.create(user("="), max_tokens=2).stop_reason, "max_tokens")
        message = self.create(user("="), stop_sequences=["never", "orl"])
        ending = (message.content[0].text, message.stop_reason, message.stop_sequence)
        self.assertEqual(ending, ("Hello, w", "stop_sequence", "orl"))

    def test_a_loop_of_two_tools(self):
        for stream in (False, True):
            self.assertEqual(anthropic_loop(self.client, QUESTION, stream), VERDICT)

    def test_every_tool_choice(self):
        def names(cue, tools=ANTHROPIC_TOOLS, **choice):
            content = self.create(user(cue), tools=tools, tool_choice=choice).content
            return [block.name for block in content if block.type == "tool_use"]

        self.assertEqual(names("+", type="auto"), ["find_city", "get_weather"])
        self.assertEqual(names("+", type="auto", disable_parallel_tool_use=True), ["find_city"])
        self.assertEqual(names("@", type="none"), [])
        self.assertEqual(names("=", [RING], type="any")[0], "ring")
        self.assertEqual(names("@", [*ANTHROPIC_TOOLS, RING], type="tool", name="ring"), ["ring"])

    def test_a_call_that_is_cut_short_is_still_json(self):
        asked = {"model": "any", "max_tokens": 1, "messages": [user("@")], "tools": ANTHROPIC_TOOLS}
        message = self.client.messages.create(**asked)
        self.assertEqual((message.content[0].input, message.stop_reason), ({}, "max_tokens"))

    def test_results_come_before_the_users_words_and_say_if_they_failed(self):
        call = self.create(user("@"), tools=ANTHROPIC_TOOLS).content
        turns = [user("@"), {"role": "assistant", "content": call}]
        result = {"type": "tool_result", "tool_use_id": call[0].id}
        result["content"] = [{"type": "text", "text": "OSLO"}]
        answer = self.create(*turns, user([{"type": "text", "text": "="}, result]))
        self.assertEqual(answer.content[0].text, HELLO)
        failed = self.count(*turns, user([result | {"is_error": True}]))
        self.assertEqual(failed, self.count(*turns, user([result | {"content": "Error: OSLO"}])))

    def test_thinking_and_its_return(self):
        for thinking in ({"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}):
            thought, text = self.create(user("="), thinking=thinking).content
            self.assertEqual((thought.thinking, text.text), ("hmm", HELLO))
        self.assertEqual(len(self.create(user("="), thinking={"type": "disabled"}).content), 1)
        counts = [
            self.count(user("="), {"role": "assistant", "content": content}, user("="))
            for content in ([thought, text], [text])
        ]
        self.assertEqual(counts[0] - counts[1], len(["<think>", *"hmm", "</think>"]))

    def test_a_schema(self):
        config = {"format": {"type": "json_schema", "schema": {"const": {"a": [1]}}}}
        message = self.create(user("="), output_config=config)
        self.assertEqual(json.loads(message.content[0].text), {"a": [1]})

    def test_a_last_message_of_the_assistant_is_continued(self):
        message = self.create(user("="), {"role": "assistant", "content": "Well,"})
        self.assertEqual(message.content[0].text, " world!")

    def test_the_billing_header_does_not_reach_the_model(self):
        header = "x-anthropic-billing-header: cc_version=2.1.0.a1; cc_entrypoint=cli; cch=0a1b2;"
        text = "Be brief; a=b; really."
        parts = [{"type": "text", "text": part} for part in (header, text)]
        for system in (parts, header + text):
            self.assertEqual(
                self.count(user("="), system=system), self.count(user("="), system=text)
            )
        self.assertEqual(self.count(user("="), system=header), self.count(user("=")))

    def test_errors_have_anthropics_form(self):
        with self.assertRaises(anthropic.AuthenticationError) as raised:
            anthropic_client(self.server, "guess").messages.count_tokens(model="any", messages=[])
        self.assertEqual(raised.exception.body["error"]["type"], "authentication_error")

        long = user("a" * 20000)
        self.assertEqual(self.count(long), 20005)
        image = {"type": "image", "source": {"type": "url", "url": "data:,"}}
        search = {"type": "web_search_20250305", "name": "web_search"}
        for message, asked, cause in (
            (long, {}, "prompt is too long"),
            (user([image]), {}, "'messages[0].content[0].source.url' is no URL of the form"),
            (user("="), {"tools": [search]}, "'tools[0].type' is 'web_search_20250305'"),
            (user("="), {"container": "a"}, "'container' is not supported"),
        ):
            with self.subTest(cause), self.assertRaises(anthropic.BadRequestError) as raised:
                self.create(message, **asked)
            self.assertEqual(raised.exception.body["type"], "error")
            self.assertIn(cause, raised.exception.body["error"]["message"])


if __name__ == "__main__":
    unittest.main()
