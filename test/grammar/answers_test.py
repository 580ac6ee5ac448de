"""A small model answers many schemas at a high temperature. Every answer must validate."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

from harness import STORIES, Server

try:
    import jsonschema
except ImportError:
    print("Test skipped: it needs the package jsonschema")
    sys.exit()
if not STORIES.exists():
    print("Test skipped: it needs the test data")
    sys.exit()

ANSWERS = 1000

# Each has a bounded length, so that the model comes to an end within its context.
LEAVES = [
    {"type": ["boolean", "null"]},
    {"type": "integer"},
    {"type": "number"},
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 230, "multipleOf": 7},
    {"type": "number", "exclusiveMinimum": 0.25, "exclusiveMaximum": 1},
    {"type": "number", "multipleOf": 0.5, "minimum": -3, "maximum": 3},
    {"type": "string", "minLength": 2, "maxLength": 12},
    {"type": "string", "pattern": "^[A-Z][a-z]+( [a-z]+)?$", "maxLength": 10},
    {"type": "string", "pattern": "cat|é", "maxLength": 6},
    {"type": "string", "pattern": '^(?=.*[0-9])[a-z0-9"\\\\]{3,6}$'},
    {"type": "string", "maxLength": 4, "not": {"pattern": "[aeiou]"}},
    *({"type": "string", "format": name} for name in ("date", "ipv4", "ipv6", "uuid")),
    {"type": "string", "format": "email", "maxLength": 14},
    {"enum": ["red", 'a "b"', "日本", 2.5, None, [1, {"a": False}]]},
    {"$ref": "#/$defs/point"},
]
POINT = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "maxItems": 2}


def random_object(rng, depth):
    names = rng.sample(["name", "age", "x", "größe", "a b"], rng.randint(1, 3))
    schema = {
        "type": "object",
        "properties": {name: random_schema(rng, depth - 1) for name in names},
        "required": [name for name in names if rng.random() < 0.6],
        "additionalProperties": False,
    }
    return schema | rng.choice(
        [
            {},
            {"minProperties": 1},
            {"patternProperties": {"^k[0-9]$": {"type": "boolean"}}, "maxProperties": 3},
            {"dependentRequired": {names[0]: [names[-1]]}},
            {"if": {"properties": {names[0]: {"type": "string"}}}, "then": {"required": names}},
        ]
    )


def random_schema(rng, depth):
    kind = rng.randrange(5) if depth > 0 else 0
    if kind == 0:
        return rng.choice(LEAVES)
    if kind == 1:
        items = random_schema(rng, depth - 1)
        return {"type": "array", "items": items, "minItems": rng.randrange(2), "maxItems": 2}
    if kind == 2:
        options = [random_schema(rng, depth - 1), random_schema(rng, depth - 1), {"const": "-"}]
        return {rng.choice(["anyOf", "oneOf"]): [*options, {"const": {"last": 1}}]}
    return random_object(rng, depth)


def check_answer(server, seed):
    schema = random_schema(random.Random(seed // 2), 2) | {"$defs": {"point": POINT}}
    request = {
        "prompt": "Once upon a time",
        "json_schema": schema,
        "max_tokens": 1500,
        "seed": seed,
    }
    sampling = {"temperature": 1.5, "top_k": 0, "top_p": 1, "min_p": 0}
    status, reply = server.call("/v1/completions", request | sampling)
    assert status == 200, (schema, reply)
    choice = reply["choices"][0]
    assert choice["finish_reason"] == "stop", (schema, choice)
    checker = jsonschema.Draft202012Validator.FORMAT_CHECKER
    jsonschema.Draft202012Validator(schema, format_checker=checker).validate(
        json.loads(choice["text"])
    )
    return choice["text"]


with Server("-c", "2048", model=STORIES) as server, ThreadPoolExecutor(8) as pool:
    texts = list(pool.map(lambda seed: check_answer(server, seed), range(ANSWERS)))
assert len(set(texts)) > ANSWERS // 2, "the answers hardly differ"
print(f"{len(texts)} answers validate, of which {len(set(texts))} differ")
