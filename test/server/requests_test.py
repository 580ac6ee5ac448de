"""Requests as front ends, editors and agents send them, and what they may cost."""

import contextlib
import json
import re
import unittest
from pathlib import Path

import scripted_model
from agent_tools import ANTHROPIC_TOOLS, CHAT_TOOLS, RESPONSES_TOOLS, agent_server
from harness import IS_SANITIZED, SCRATCH, Server
from scripted_model import token_id

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
HI = {"messages": [{"role": "user", "content": "="}]}
HELLO = "Hello, world!"
TURNS = 20


class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(agent_server())

    def call(self, path, body):
        status, answer = self.server.call(path, body)
        self.assertEqual(status, 200, answer)
        return answer

    def refusal(self, path, body, name):
        status, answer = self.server.call(path, body)
        self.assertEqual((status, answer["error"].get("param", name)), (400, name), answer)
        return answer["error"]["message"]

    def content(self, **fields):
        return self.call(CHAT, HI | fields)["choices"][0]["message"]["content"]


class FrontEnds(Case):
    def test_every_slider_at_the_value_that_turns_it_off(self):
        sliders = json.loads("""{
            "top_k": 40.0, "max_tokens": 100.0, "seed": -1.0, "n": 1.0, "best_of": 1,
            "typical_p": 1.0, "tfs_z": 1, "top_a": 0, "top_n_sigma": -1, "min_keep": 0,
            "mirostat": 0.0, "mirostat_tau": 5, "mirostat_eta": 0.1, "dynatemp_range": 0,
            "dynatemp_exponent": 1, "xtc_probability": 0, "xtc_threshold": 0.1, "dry_multiplier": 0,
            "dry_base": 1.75, "dry_allowed_length": 2, "dry_penalty_last_n": -1,
            "dry_sequence_breakers": ["\\n"], "adaptive_target": -1, "adaptive_decay": 0.9,
            "samplers": ["penalties", "dry", "top_k", "top_p", "min_p", "xtc", "temperature"],
            "logit_bias": [], "grammar": "", "n_probs": 0, "lora": []}""")
        self.assertEqual(self.content(**sliders), HELLO)
        self.assertEqual(self.content(max_tokens=2.0), "Hello,")

    def test_a_sampler_that_we_lack_is_refused_by_name(self):
        lacking = {"mirostat": 2, "typical_p": 0.9, "top_n_sigma": 1, "dry_multiplier": 0.8}
        lacking |= {"adaptive_target": 0, "samplers": "tkp", "of_no_server": 1}
        for name, value in lacking.items():
            status, answer = self.server.call(CHAT, HI | {name: value})
            self.assertEqual((status, answer["error"]["param"]), (400, name))

    def test_a_sampler_that_the_list_leaves_out_is_off(self):
        tosses = {"prompt": "?", "temperature": 1, "seed": 1, "top_k": 1, "max_tokens": 60}
        lists = (["top_k", "temperature"], 1), (["min_p", "temperature"], 3), (["dry"], 3), ([], 3)
        for samplers, sides in lists:
            text = self.call(TEXT, tosses | {"samplers": samplers})["choices"][0]["text"]
            self.assertEqual(len(set(text.split())), sides)

    def test_values_that_ask_for_nothing(self):
        self.assertEqual(len(self.call(CHAT, HI | {"n": 2, "best_of": 1})["choices"]), 2)
        self.assertEqual(self.content(suffix=""), HELLO)
        self.refusal(CHAT, HI | {"suffix": "a"}, "suffix")

    def test_empty_parts_are_joined_too(self):
        parts = [{"type": "text", "text": text} for text in ("", "a", "", "b", "")]
        body = {"messages": [{"role": "user", "content": parts}]}
        self.assertIn("<|user|>\na\n\nb\n<|end|>", self.call("/apply-template", body)["prompt"])

        def count(content):
            turns = [{"role": role, "content": content} for role in ("user", "assistant", "user")]
            return self.call("/v1/messages/count_tokens", {"messages": turns})

        self.assertEqual(count(parts), count("\na\n\nb\n"))

    def test_the_members_of_reasoning(self):
        def thought(server, **reasoning):
            body = HI | {"reasoning": reasoning, "max_tokens": 20, "logit_bias": endless}
            return server.call(CHAT, body)[1]["choices"][0]["message"].get("reasoning_content")

        endless = {token_id("hmm"): 100}
        self.assertEqual(thought(self.server, enabled=True, exclude=False), "hmm" * 20)
        self.assertEqual(thought(self.server, max_tokens=1), "hmm")
        with agent_server("--reasoning", "on") as server:
            self.assertIsNone(thought(server, enabled=False))
        for name, value in {"exclude": True, "mode": "pro", "depth": 1}.items():
            self.refusal(CHAT, HI | {"reasoning": {name: value}}, f"reasoning.{name}")

    def test_an_integer_that_would_be_rounded_is_refused(self):
        long = 123456789012345678901234567890
        self.refusal(CHAT, HI | {"json_schema": {"const": long}}, "json_schema.const")
        tool = {"name": "f", "input_schema": {"properties": {"a": {"enum": [1, -long]}}}}
        self.refusal("/v1/messages", HI | {"tools": [tool]}, "tools.input_schema.properties.a.enum")
        for exact in (2**64 - 1, -9223372036854776000, 10**30):
            schema = {"const": exact, "examples": [long]}
            self.assertEqual(json.loads(self.content(json_schema=schema)), exact)

    def test_a_fault_of_the_tools_names_them(self):
        tools = [{"type": "function", "name": f"f{index}"} for index in range(1025)]
        self.call("/apply-template", HI | {"tools": tools[:-1]})
        self.assertIn("1024", self.refusal(CHAT, HI | {"tools": tools}, "tools"))
        self.refusal(CHAT, HI | {"tools": tools[:1] * 2}, "tools")

    def test_bookkeeping_is_passed_over(self):
        mark = {"cache_control": {"type": "ephemeral"}}
        messages = [
            {"role": "user", "content": [{"type": "text", "text": "="} | mark]},
            {"role": "assistant", "content": HELLO, "refusal": None, "annotations": [], "id": "a"},
            {"role": "user", "content": "="} | mark,
        ]
        fields = {"keep_alive": "10m", "verbosity": "low", "prompt_cache_options": {"ttl": "30m"}}
        self.assertEqual(self.content(messages=messages, **fields), HELLO)

    def test_of_a_key_that_comes_twice_the_last_counts(self):
        body = b'{"max_tokens": 1, "prompt": "1", "max_tokens": 2}'
        self.assertEqual(self.call(TEXT, body)["choices"][0]["text"], " one two")

    def test_a_schema_holds_beside_ignore_eos(self):
        schema = {"type": "array", "items": {"const": 1}, "minItems": 99}
        body = {"prompt": "1", "json_schema": schema, "ignore_eos": True, "max_tokens": 6}
        self.assertEqual(self.call(TEXT, body)["choices"][0]["text"], "[1,1,1")

    def test_apply_template(self):
        messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
        prompt = self.call("/apply-template", {"messages": messages})["prompt"]
        self.assertEqual(prompt, "<s><|system|>a<|end|><|user|>b<|end|><|assistant|>b")
        prompt = self.call("/apply-template", HI | {"tools": CHAT_TOOLS})["prompt"]
        self.assertIn(json.dumps(CHAT_TOOLS[1]), prompt)


class Editors(Case):
    @classmethod
    def setUpClass(cls):
        roles = {"pre": "<|system|>", "suf": "<|user|>", "mid": "<|assistant|>"}
        keys = {f"tokenizer.ggml.fim_{role}_token_id": token_id(t) for role, t in roles.items()}
        scripted_model.write(SCRATCH / "coder.gguf", None, keys)
        cls.server = cls.enterClassContext(
            Server("--temp", "0", "-c", "256", model=SCRATCH / "coder.gguf")
        )

    def infill(self, **fields):
        return self.call("/infill", {"input_prefix": "ab", "input_suffix": "c"} | fields)

    def test_infill_and_suffix(self):
        answer = self.infill()  # <s> PRE a b SUF c MID
        self.assertEqual((answer["content"], answer["stop_type"]), (HELLO, "eos"))
        self.assertEqual((answer["tokens_evaluated"], answer["tokens_predicted"]), (7, 5))
        answer = self.call(TEXT, {"prompt": "ab", "suffix": "c"})
        self.assertEqual(answer["choices"][0]["text"], HELLO)
        self.assertEqual(answer["usage"]["prompt_tokens_details"]["cached_tokens"], 6)

        answer = self.infill(prompt="1", n_predict=2, input_extra=[{"filename": "f", "text": "d"}])
        self.assertEqual((answer["content"], answer["stop_type"]), (" one two", "limit"))
        self.assertGreater(answer["tokens_evaluated"], 8)

    def test_a_stream(self):
        body = {"input_prefix": "", "input_suffix": "", "stream": True, "stop": ["!"]}
        with self.server.open("/infill", body) as response:
            *pieces, last = (json.loads(line[6:]) for line in response if line.strip())
        self.assertEqual("".join(piece["content"] for piece in pieces), HELLO[:-1])
        self.assertEqual((last["stop"], last["stopping_word"]), (True, "!"))

    def test_an_indent_and_chosen_fields(self):
        grammar = 'root ::= "a\\n  b\\n c\\n  d"'
        fields = ["content", "timings/cache_n", "none"]
        answer = self.infill(grammar=grammar, n_indent=2, response_fields=fields)
        self.assertEqual((list(answer), answer["content"]), (fields[:2], "a\n  b\n "))

    def test_a_model_without_such_tokens_says_so(self):
        with agent_server() as server:
            status, answer = server.call(TEXT, {"prompt": "a", "suffix": "b"})
        self.assertEqual(status, 400)
        self.assertIn("middle", answer["error"]["message"])


class Agents(Case):
    """Each turn of these conversations adds a call, its result, and at times a reminder."""

    SYSTEM = "Keep to the tools. " * 10

    def turns(self):
        for turn in range(TURNS):
            reminder = f"Reminder {turn}" if turn % 3 == 0 else None
            yield f"call_{turn}", {"person": f"P{turn}"}, f"Result {turn}. " * 10, reminder

    def assert_cached(self, counts):
        """`counts` has the tokens of each prompt, and those of them that came from the cache."""
        seen = sum(prompt for prompt, _ in counts[:-1])
        self.assertEqual(len(counts), TURNS)
        self.assertGreater(counts[-1][0], 3 * counts[0][0])
        self.assertGreaterEqual(sum(cached for _, cached in counts[1:]), 0.95 * seen)

    def test_chat_completions(self):
        messages = [{"role": "system", "content": "1" + self.SYSTEM}, *HI["messages"]]
        counts = []
        for call, arguments, result, reminder in self.turns():
            usage = self.call(CHAT, {"messages": messages, "tools": CHAT_TOOLS, "max_tokens": 4})[
                "usage"
            ]
            counts.append((usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))
            function = {"name": "find_city", "arguments": json.dumps(arguments)}
            messages += [
                {"role": "assistant", "tool_calls": [{"id": call, "function": function}]},
                {"role": "tool", "tool_call_id": call, "content": result},
                *([{"role": "system", "content": reminder}] if reminder else []),
            ]
        self.assert_cached(counts)

    def test_responses(self):
        body = {"instructions": "2" + self.SYSTEM, "tools": RESPONSES_TOOLS, "max_output_tokens": 4}
        items = [*HI["messages"]]
        counts = []
        for call, arguments, result, reminder in self.turns():
            usage = self.call("/v1/responses", body | {"input": items})["usage"]
            counts.append((usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]))
            function = {"name": "find_city", "arguments": json.dumps(arguments)}
            items += [
                {"type": "function_call", "call_id": call} | function,
                {"type": "function_call_output", "call_id": call, "output": result},
                *([{"role": "developer", "content": reminder}] if reminder else []),
            ]
        self.assert_cached(counts)

    def test_messages_with_a_changing_header(self):
        messages = [*HI["messages"]]
        counts = []
        for turn, (call, arguments, result, reminder) in enumerate(self.turns()):
            header = f"x-anthropic-billing-header: cc_version=2.1.0; cch={turn * 7919:05x};"
            system = [{"type": "text", "text": text} for text in (header, "3" + self.SYSTEM)]
            body = {"system": system, "messages": messages, "tools": ANTHROPIC_TOOLS}
            usage = self.call("/v1/messages?beta=true", body | {"max_tokens": 4})["usage"]
            cached = usage["cache_read_input_tokens"]
            counts.append((usage["input_tokens"] + cached, cached))
            use = {"type": "tool_use", "id": call, "name": "find_city", "input": arguments}
            done = {"type": "tool_result", "tool_use_id": call, "content": result}
            messages += [
                {"role": "assistant", "content": [use]},
                {"role": "user", "content": [done]},
                *([{"role": "system", "content": reminder}] if reminder else []),
            ]
        self.assert_cached(counts)


def spoiled(value):
    """Yields copies of a document, in each of which one value is wrong or missing."""
    yield from (None, True, -1.5, "", [], [7], {"type": "?"})
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (value | {key: other} for other in spoiled(member))
    elif isinstance(value, list):
        for index, element in enumerate(value):
            yield from ([*value[:index], other, *value[index + 1 :]] for other in spoiled(element))


class Mistakes(Case):
    def test_a_wrong_value_anywhere_is_the_clients_fault(self):
        user, function = HI["messages"][0], {"name": "f", "arguments": "{}"}
        tool = {"type": "function", "name": "f", "parameters": {}}
        grammar = {"type": "grammar", "syntax": "regex", "definition": "a"}
        custom = {"type": "custom", "name": "g", "format": grammar}
        chat = {
            "messages": [
                user,
                {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]},
                {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "b"}]},
            ],
            "tools": [{"type": "function", "function": tool}],
        }
        responses = {
            "input": [
                user,
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
                {"type": "function_call", "call_id": "a", "namespace": "n"} | function,
                {"type": "function_call_output", "call_id": "a", "output": "b"},
            ],
            "tools": [{"type": "namespace", "name": "n", "tools": [tool]}, custom],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [custom]},
            "text": {"format": {"type": "json_schema", "schema": {}}},
        }
        use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "b", "is_error": True}
        messages = {
            "messages": [
                user,
                {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}, use]},
                {"role": "user", "content": [result]},
            ],
            "tools": [{"name": "f", "input_schema": {}}],
            "tool_choice": {"type": "tool", "name": "f"},
            "thinking": {"type": "enabled", "budget_tokens": 1},
        }
        ollama = HI | {"options": {"top_k": 1}, "think": True, "format": "json"}
        with agent_server("-n", "1") as server:
            for path, body in (
                (CHAT, chat),
                ("/v1/responses", responses),
                ("/v1/messages", messages),
                ("/api/chat", ollama),
            ):
                for index, sent in enumerate([body, *spoiled(body)]):
                    with server.open(path, json.dumps(sent)) as response:
                        answer = response.read()
                    self.assertIn(response.status, (200, 400) if index else (200,), (sent, answer))


class Costs(Case):
    def peak_bytes(self):
        status = Path(f"/proc/{self.server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    @unittest.skipIf(IS_SANITIZED, "sanitizers take memory of their own")
    def test_many_choices_with_log_probabilities(self):
        body = {"messages": [{"role": "user", "content": "1"}], "n": 128, "max_tokens": 100}
        self.call(CHAT, body)
        before = self.peak_bytes()
        with self.server.open(CHAT, body | {"logprobs": True, "top_logprobs": 20}) as response:
            answer = response.read()
        self.assertEqual(answer.count(b'"logprob"'), 128 * 100 * 21)
        self.assertLess(self.peak_bytes() - before, 4 * len(answer))

    def test_echoed_metadata_is_limited(self):
        self.refusal("/v1/responses", {"input": "=", "metadata": {"a": "b" * 70_000}}, "metadata")

    @unittest.skipIf(IS_SANITIZED, "sanitizers take memory of their own")
    def test_requests_share_a_stored_conversation(self):
        # The template shows no ids of calls, so this conversation is large and its prompt short.
        result = {"type": "function_call_output", "call_id": "a" * (2 << 20), "output": "="}
        stored = self.call("/v1/responses", {"input": [*HI["messages"], result]})["id"]
        question = [{"role": "user", "content": "1"}]
        body = {"previous_response_id": stored, "input": question, "stream": True}
        with contextlib.ExitStack() as streams:
            before = self.peak_bytes()
            for _ in range(100):
                stream = streams.enter_context(self.server.open("/v1/responses", body))
                self.assertEqual(stream.status, 200)
            self.assertLess(self.peak_bytes() - before, 150 << 20)

    def test_the_choices_share_the_work_of_a_grammar(self):
        body = {"prompt": "1", "grammar": "root ::= x\nx ::= x x | [c]", "ignore_eos": True}
        status, answer = self.server.call(TEXT, body | {"n": 128, "max_tokens": 150})
        self.assertEqual(status, 400)
        self.assertIn("limit for one request", answer["error"]["message"])

    def test_what_each_prompt_copies_is_limited(self):
        body = {"prompt": ["a"] * 200, "grammar": f'root ::= "{"a" * 100_000}"'}
        status, answer = self.server.call(TEXT, body)
        self.assertEqual(status, 400)
        self.assertIn("more than 16 MiB", answer["error"]["message"])


if __name__ == "__main__":
    unittest.main()
