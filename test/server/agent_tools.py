"""Two tools, and the loop that runs them through each protocol's own client.

The scripted model calls the second only after the result of the first, and answers only after both.
"""

import importlib.util
import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import scripted_model
from harness import SCRATCH, Server

if TYPE_CHECKING:
    import anthropic
    import ollama
    import openai

MAX_TURNS = 6
QUESTION = "How is the weather at Ada's? @"


def require(*packages: str) -> None:
    """Skips the whole test unless Python has these packages."""
    for package in packages:
        if not importlib.util.find_spec(package):
            print(f"Test skipped: Python lacks the package {package}; see docs/development.md")
            sys.exit()


def agent_server(*flags: str) -> Server:
    """Serves the scripted model with the template that has tools."""
    path = SCRATCH / "agent.gguf"
    if not path.exists():
        scripted_model.write(path, scripted_model.AGENT_TEMPLATE)
    return Server("-c", "16384", "--temp", "0", *flags, model=path)


def openai_client(server: Server, key: str = "secret") -> "openai.OpenAI":
    """Straight to the server, whatever proxy the environment names."""
    import openai

    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=direct
    )


def anthropic_client(server: Server, key: str = "secret") -> "anthropic.Anthropic":
    import anthropic

    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0, http_client=direct)


def find_city(person: str) -> str:
    """Find the city in which a person lives."""
    return "Ada lives in OSLO" if person.lower() == "ada" else "nobody has that name"


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return "The weather is RAIN" if city.lower() in ("oslo", "bergen") else "there is no such city"


def describe(function: Callable[..., str], parameter: str) -> dict:
    schema = {
        "type": "object",
        "properties": {parameter: {"type": "string"}},
        "required": [parameter],
    }
    return {"name": function.__name__, "description": function.__doc__, "parameters": schema}


FUNCTIONS = {"find_city": find_city, "get_weather": get_weather}
DEFINITIONS = [describe(find_city, "person"), describe(get_weather, "city")]
CHAT_TOOLS = [{"type": "function", "function": tool} for tool in DEFINITIONS]
RESPONSES_TOOLS = [{"type": "function", "strict": False} | tool for tool in DEFINITIONS]
ANTHROPIC_TOOLS = [
    {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
    for tool in DEFINITIONS
]


def chat_loop(client: "openai.OpenAI", question: str, stream: bool) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        asked = {"model": "any", "messages": messages, "tools": CHAT_TOOLS}
        if stream:
            from openai.lib.streaming.chat import ChatCompletionStreamState

            state = ChatCompletionStreamState()
            for chunk in client.chat.completions.create(stream=True, **asked):
                state.handle_chunk(chunk)
            (choice,) = state.get_final_completion().choices
        else:
            (choice,) = client.chat.completions.create(**asked).choices
        if choice.finish_reason != "tool_calls":
            return choice.message.content
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise RuntimeError("the model goes on calling tools")


def responses_loop(
    client: "openai.OpenAI", question: str, stream: bool, chained: bool = False
) -> str:
    """If it is `chained`, each request has only what is new."""
    asked: dict[str, Any] = {"model": "any", "tools": RESPONSES_TOOLS, "store": chained}
    asked["input"] = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        if stream:
            with client.responses.stream(**asked) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(**asked)
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": FUNCTIONS[item.name](**json.loads(item.arguments)),
            }
            for item in response.output
            if item.type == "function_call"
        ]
        if not results:
            return response.output_text
        if chained:
            asked |= {"previous_response_id": response.id, "input": results}
        else:
            asked["input"] += response.output + results
    raise RuntimeError("the model goes on calling tools")


def anthropic_loop(client: "anthropic.Anthropic", question: str, stream: bool) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        asked = {"model": "any", "max_tokens": 200, "messages": messages, "tools": ANTHROPIC_TOOLS}
        if stream:
            with client.messages.stream(**asked) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**asked)
        if message.stop_reason != "tool_use":
            return message.content[-1].text
        results = [
            {
                "type": "tool_result",
                "tool_use_id": block.id,
                "content": FUNCTIONS[block.name](**block.input),
            }
            for block in message.content
            if block.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": message.content})
        messages.append({"role": "user", "content": results})
    raise RuntimeError("the model goes on calling tools")


def ollama_loop(client: "ollama.Client", question: str, stream: bool) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        reply = client.chat("any", messages, tools=list(FUNCTIONS.values()), stream=stream)
        pieces = [piece.message for piece in (reply if stream else [reply])]
        content = "".join(piece.content for piece in pieces)
        calls = [call for piece in pieces for call in piece.tool_calls or []]
        if not calls:
            return content
        messages.append({"role": "assistant", "content": content, "tool_calls": calls})
        for function in (call.function for call in calls):
            result = FUNCTIONS[function.name](**function.arguments)
            messages.append({"role": "tool", "tool_name": function.name, "content": result})
    raise RuntimeError("the model goes on calling tools")
