"""Prints, as JSON, cases for our Jinja and what Python's makes of them as transformers sets it up.

With no arguments the cases are snippets. With folders, they are conversations for each of their
templates. A case that fails has no `expected`.
"""

import datetime
import functools
import itertools
import json
import pathlib
import sys
from collections.abc import Iterator

import jinja2.ext
import jinja2.parser
import jinja2.sandbox


class Generation(jinja2.ext.Extension):
    """The block with which a template marks the assistant's text."""

    tags = frozenset({"generation"})

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], drop_needle=True))


def tojson(value: object, ensure_ascii: bool = False, **style: object) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)


def raise_exception(message: str) -> None:
    raise jinja2.TemplateError(message)


ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
)
ENVIRONMENT.filters["tojson"] = tojson
ENVIRONMENT.globals["raise_exception"] = raise_exception
ENVIRONMENT.globals["strftime_now"] = datetime.datetime.now().strftime
compiled = functools.cache(ENVIRONMENT.from_string)

PEOPLE = [
    {"name": "Ann", "age": 30, "home": {"city": "Zürich"}},
    {"name": "Bo", "age": 41, "home": {}},
    {"name": "Cy", "age": 30, "home": {}},
]
SNIPPET_VARIABLES = {
    "words": ["one", "Two", "three"],
    "wide": "aé中😀",
    "person": PEOPLE[0],
    "people": PEOPLE,
}


def snippets() -> Iterator[str]:
    yield from (
        pathlib.Path(__file__).with_name("jinja_snippets.txt").read_text("utf-8").splitlines()
    )
    # Every kind of tag, with every sign on each side, amid every kind of white space.
    tags = ["{%L set a = 1 R%}", "{#L a R#}", "{{L 1 R}}", "{%L raw R%}\n x\n {%L endraw R%}"]
    for tag, left, right in itertools.product(tags, ["", "-", "+"], ["", "-", "+"]):
        if right != "+" or not ("{{" in tag or "raw" in tag):
            tag = tag.replace("L", left).replace("R", right)
            yield f" \t{tag}\n\n  {tag}\r\n {tag} {tag} \na {tag}\r\u3000{tag}b\n\n"


def say(role: str, content: object, **more: object) -> dict[str, object]:
    return {"role": role, "content": content, **more}


def conversations() -> Iterator[dict[str, object]]:
    question = say("user", "  Wie ist das Wetter in 東京? 😀\n")
    system = say("system", 'Be "brief".\n')
    turns = [question, say("assistant", "\nSunny. "), say("user", "{{ And }} <|im_end|> then?")]
    call = {"name": "weather", "arguments": {"city": "東京", "days": 2, "exact": True}}
    city = {"type": "string", "description": "A city's <name>", "enum": ["東京", "Oslo"]}
    days = {"type": "array", "description": "Offsets", "items": {"type": "number"}, "default": 1.5}
    parameters = {
        "type": "object",
        "properties": {"city": city, "days": days},
        "required": ["city"],
    }
    function = {"name": "weather", "description": "The forecast", "parameters": parameters}
    tools = [{"type": "function", "function": function}]
    tool_calls = [{"id": "123456789", "type": "function", "function": call}]

    yield {"messages": [question]}
    yield {"messages": [system, question], "enable_thinking": False}
    yield {"messages": turns, "enable_thinking": True, "reasoning_effort": "low"}
    yield {"messages": [system, *turns]}
    yield {"messages": turns[:2], "add_generation_prompt": False}
    yield {"messages": [question, say("assistant", "<think>\nHm.\n</think>\n\nRain."), question]}
    yield {"messages": [question, say("assistant", "Rain.", reasoning_content="A", thinking="A")]}
    yield {"messages": [say("system", ""), say("user", "")]}
    yield {"messages": [question, question]}
    yield {"messages": [say("user", [{"type": "text", "text": " Hi "}])]}
    yield {"messages": [system, question], "tools": tools}
    yield {
        "messages": [
            question,
            say("assistant", "", tool_calls=tool_calls),
            say("tool", '{"sky": "clear"}', tool_call_id="123456789", name="weather"),
        ],
        "tools": tools,
    }


def case(name: str, source: str, variable_sets: list[dict[str, object]]) -> dict[str, object]:
    renderings = [{"variables": variables} for variables in variable_sets]
    for rendering in renderings:
        try:
            rendering["expected"] = compiled(source).render(rendering["variables"])
        except Exception as error:  # whatever Python raises inside a template
            rendering["failure"] = repr(error)
    return {"name": name, "source": source, "renderings": renderings}


def main() -> None:
    usual = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True}
    usual |= {"tools": None, "documents": None}
    if folders := sys.argv[1:]:
        paths = [path for name in folders for path in sorted(pathlib.Path(name).glob("*.jinja"))]
        variable_sets = [usual | variables for variables in conversations()]
        cases = [case(path.name, path.read_text("utf-8"), variable_sets) for path in paths]
    else:
        cases = [case(source, source, [SNIPPET_VARIABLES]) for source in snippets()]
    json.dump(cases, sys.stdout)


main()
