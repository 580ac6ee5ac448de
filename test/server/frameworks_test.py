"""A published model runs a loop of two tools through each client library, streamed and not.

AGENT_MODEL names the model's file; ibm-granite/granite-4.0-350m in Q8_0 is enough.
"""

import asyncio
import importlib.util
import os
import sys
import unittest
from pathlib import Path

import agent_tools
from agent_tools import FUNCTIONS, MAX_TURNS, anthropic_client, openai_client, require
from harness import BUILD, Server

if "AGENT_MODEL" not in os.environ:
    print("Test skipped: AGENT_MODEL names no model that can call tools")
    sys.exit()
require("openai", "anthropic")

# No library may report on the run to its maker.
os.environ |= {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "OTEL_SDK_DISABLED": "true"}
os.environ |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

# The question names the city, since a model this small often makes up the result of a second round.
QUESTION = "In which city does Ada live, and what is the weather in Bergen?"
TOOLS = list(FUNCTIONS.values())


def needs(package):
    return unittest.skipUnless(importlib.util.find_spec(package), f"Python lacks {package}")


class Frameworks(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        plugins = BUILD / "lib/backplane/plugins"
        flags = ["--temp", "0", "-n", "200", "-c", "4096", "--plugin-dir", plugins]
        cls.server = cls.enterClassContext(Server(*flags, model=Path(os.environ["AGENT_MODEL"])))
        cls.runner = cls.enterClassContext(asyncio.Runner())
        cls.access = {"base_url": f"{cls.server.url}/v1", "api_key": "unused"}

    def check(self, loop):
        """Only the first tool knows where Ada lives, and only the second knows of the rain."""
        for stream in (False, True):
            with self.subTest(stream=stream):
                self.assertRegex(loop(QUESTION, stream).lower(), r"(?s)oslo.*rain")

    def test_chat_completions(self):
        self.check(lambda *asked: agent_tools.chat_loop(openai_client(self.server), *asked))

    def test_responses(self):
        self.check(lambda *asked: agent_tools.responses_loop(openai_client(self.server), *asked))

    def test_anthropic(self):
        self.check(lambda *asked: agent_tools.anthropic_loop(anthropic_client(self.server), *asked))

    @needs("ollama")
    def test_ollama(self):
        import ollama

        self.check(lambda *asked: agent_tools.ollama_loop(ollama.Client(self.server.url), *asked))

    @needs("langchain_openai")
    def test_langchain(self):
        from langchain_core.tools import tool
        from langchain_openai import ChatOpenAI

        tools = {function.__name__: tool(function) for function in TOOLS}
        model = ChatOpenAI(model="any", **self.access).bind_tools(list(tools.values()))

        def loop(question, stream):
            messages = [("user", question)]
            for _ in range(MAX_TURNS):
                first, *rest = model.stream(messages) if stream else [model.invoke(messages)]
                reply = sum(rest, first)
                if not reply.tool_calls:
                    break
                messages += [
                    reply,
                    *(tools[call["name"]].invoke(call) for call in reply.tool_calls),
                ]
            return reply.text

        self.check(loop)

    @needs("pydantic_ai")
    def test_pydantic_ai(self):
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        async def loop(question, stream):
            model = OpenAIChatModel("any", provider=OpenAIProvider(**self.access))
            agent = Agent(model, tools=TOOLS)
            if not stream:
                return (await agent.run(question)).output
            async with agent.run_stream(question) as result:
                return await result.get_output()

        self.check(lambda *asked: self.runner.run(loop(*asked)))

    @needs("agents")
    def test_openai_agents(self):
        import agents
        import openai

        agents.set_tracing_disabled(True)

        async def loop(question, stream):
            model = agents.OpenAIResponsesModel("any", openai.AsyncOpenAI(**self.access))
            tools = [agents.function_tool(function) for function in TOOLS]
            agent = agents.Agent(name="assistant", model=model, tools=tools)
            if not stream:
                return (await agents.Runner.run(agent, question)).final_output
            result = agents.Runner.run_streamed(agent, question)
            async for _ in result.stream_events():
                pass
            return result.final_output

        self.check(lambda *asked: self.runner.run(loop(*asked)))


if __name__ == "__main__":
    unittest.main()
