"""Responses, through OpenAI's own client, on a model whose answers are known."""

import json
import unittest

from agent_tools import (
    QUESTION,
    RESPONSES_TOOLS,
    agent_server,
    openai_client,
    require,
    responses_loop,
)
from scripted_model import VERDICT

require("openai")

import openai  # noqa: E402

HELLO = "Hello, world!"
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class Responses(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(
            agent_server("--api-key", "secret", "--api-key", "other")
        )
        cls.client = cls.enterClassContext(openai_client(cls.server))

    def create(self, given, **parameters):
        """Returns the whole response, once its stream has been found to say the same."""
        asked = {"model": "any", "input": given, "max_output_tokens": 300} | parameters
        whole = self.client.responses.create(**asked)
        type(whole).model_validate(whole.to_dict())
        events = list(self.client.responses.create(stream=True, **asked))
        for event in events:
            type(event).model_validate(event.to_dict())
        self.assertEqual([event.sequence_number for event in events], list(range(len(events))))
        self.assertEqual(events[-1].type, f"response.{whole.status}")
        output = events[-1].response.output
        self.assertEqual([e.item for e in events if e.type == "response.output_item.done"], output)
        for streamed, item in zip(output, whole.output, strict=True):
            text = getattr(item, "arguments", None) or getattr(item, "input", None)
            deltas = [
                e.delta for e in events if e.type.endswith(".delta") and e.item_id == streamed.id
            ]
            self.assertEqual("".join(deltas), text or item.content[0].text)
        self.event_types = [event.type.removeprefix("response.") for event in events]
        return whole

    def count(self, given, **parameters):
        return self.client.responses.input_tokens.count(input=given, **parameters).input_tokens

    def test_a_text_and_its_events(self):
        response = self.create("=", metadata={"a": "b"})
        self.assertEqual((response.output_text, response.status), (HELLO, "completed"))
        self.assertEqual(response.metadata, {"a": "b"})
        usage = response.usage  # <s> <|user|> = <|end|> <|assistant|> =
        self.assertEqual((usage.input_tokens, usage.output_tokens, self.count("=")), (6, 5, 6))
        opening = ["created", "in_progress", "output_item.added", "content_part.added"]
        closing = ["output_text.done", "content_part.done", "output_item.done", "completed"]
        self.assertEqual(self.event_types, opening + ["output_text.delta"] * 4 + closing)

    def test_a_limit_leaves_it_incomplete(self):
        response = self.create("=", max_output_tokens=2)
        self.assertEqual(
            (response.output_text, response.output[0].status), ("Hello,", "incomplete")
        )
        self.assertEqual(response.incomplete_details.reason, "max_output_tokens")

    def test_a_loop_of_two_tools(self):
        for stream in (False, True):
            for chained in (False, True):
                self.assertEqual(responses_loop(self.client, QUESTION, stream, chained), VERDICT)

    def test_text_and_parallel_calls(self):
        output = self.create("+", tools=RESPONSES_TOOLS).output
        self.assertEqual([item.type for item in output], ["message", *["function_call"] * 2])
        self.assertEqual(json.loads(output[2].arguments), {"city": "OSLO"})

    def test_reasoning_is_an_item_and_comes_back(self):
        response = self.create("=", reasoning={"effort": "high", "summary": "auto"})
        thought, message = response.output
        self.assertEqual((thought.content[0].text, response.output_text), ("hmm", HELLO))
        self.assertGreater(response.usage.output_tokens_details.reasoning_tokens, 0)
        user = {"role": "user", "content": "="}
        more = self.count([user, thought, message, user]) - self.count([user, message, user])
        self.assertEqual(more, len(["<think>", *"hmm", "</think>"]))

    def test_a_schema(self):
        schema = {"type": "json_schema", "name": "answer", "schema": {"const": {"b": 1, "a": 2}}}
        text = self.create("=", text={"format": schema, "verbosity": "low"}).output_text
        self.assertEqual(json.loads(text), {"b": 1, "a": 2})

    def test_a_namespace_and_tools_that_only_openai_has(self):
        ring = {"type": "function", "name": "ring", "parameters": NO_ARGUMENTS}
        tools = [{"type": "namespace", "name": "door", "description": "The door", "tools": [ring]}]
        asked = {"tools": [*tools, {"type": "web_search"}], "parallel_tool_calls": False}
        response = self.create("=", tool_choice="required", **asked)
        (call,) = response.output
        self.assertEqual((call.namespace, call.name), ("door", "ring"))
        self.assertEqual([tool.type for tool in response.tools], ["namespace"])
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "OPEN"}
        answer = self.create([result], previous_response_id=response.id, **asked)
        self.assertEqual(answer.output_text, VERDICT)
        with self.assertRaisesRegex(openai.BadRequestError, "'tool_choice.type' is 'web_search'"):
            self.create("=", tool_choice={"type": "web_search"}, **asked)

    def test_a_custom_tool_with_a_grammar(self):
        lark = 'start: "*** Begin" LF line "*** End"\nline: "+\\"a\\"" LF\n%import common.LF'
        grammar = {"type": "grammar", "syntax": "lark", "definition": lark}
        tools = [{"type": "custom", "name": "patch", "format": grammar}]
        (call,) = self.create(
            "=", tools=tools, tool_choice={"type": "custom", "name": "patch"}
        ).output
        self.assertEqual((call.type, call.input), ("custom_tool_call", '*** Begin\n+"a"\n*** End'))
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "WRITTEN"}
        answer = self.create([{"role": "user", "content": "="}, call, result], tools=tools)
        self.assertEqual(answer.output_text, VERDICT)

    def test_an_earlier_response_stands_for_its_turns_but_not_its_instructions(self):
        first = self.create("=", instructions="Be brief.")
        second = self.create("1=", previous_response_id=first.id)
        turns = [{"role": "user", "content": "="}, *first.output, {"role": "user", "content": "1="}]
        self.assertEqual(second.usage.input_tokens, self.count(turns))
        reference = {"type": "item_reference", "id": first.output[0].id}
        self.assertEqual(self.count([turns[0], reference, turns[2]]), self.count(turns))

    def assert_unknown(self, client, response):
        with self.assertRaises(openai.BadRequestError) as raised:
            client.responses.create(model="any", input="=", previous_response_id=response.id)
        self.assertEqual(raised.exception.code, "previous_response_not_found")
        for attempt in (
            lambda: client.responses.retrieve(response.id),
            lambda: client.responses.delete(response.id),
            lambda: client.responses.create(model="any", input=[{"id": response.output[0].id}]),
        ):
            self.assertRaises(openai.NotFoundError, attempt)

    def test_a_response_is_kept_for_its_own_key_until_it_is_deleted(self):
        response = self.create("=")
        self.assert_unknown(openai_client(self.server, "other"), response)
        self.assertEqual(self.client.responses.retrieve(response.id), response)
        self.client.responses.delete(response.id)
        self.assert_unknown(self.client, response)
        self.assert_unknown(self.client, self.create("=", store=False))

    def test_what_is_unsupported_is_refused_by_name(self):
        image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
        for asked, name in (
            ({"background": True}, "background"),
            ({"conversation": "conv_1"}, "conversation"),
            ({"top_logprobs": 2}, "top_logprobs"),
            ({"input": [image]}, "input[0].content[0].image_url"),
            ({"input": [{"type": "computer_call_output"}]}, "input[0].type"),
        ):
            with self.subTest(name), self.assertRaises(openai.BadRequestError) as raised:
                self.client.responses.create(**{"model": "any", "input": "="} | asked)
            self.assertEqual(raised.exception.param, name)


if __name__ == "__main__":
    unittest.main()
