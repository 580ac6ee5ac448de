"""A Llama whose logits depend on the last token alone, so that tests know every answer.

Its embeddings are one-hot, its one layer adds nothing, and its output matrix is the table below.
"""

import math
import struct
from array import array
from pathlib import Path

CONTROL = ["<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
WORDS = ["Hello", " world", " one", " two", " three", " four", " heads", " tails", " edge", "hmm"]
TAGS = ["<think>", "</think>"]
# The answers of an agent. Each call is two tokens, so that its arguments come in pieces.
FIND_CITY = ['<tool_call>\n{"name": "find_city", "arguments": {"person": "A', 'da"}}\n</tool_call>']
GET_WEATHER = [
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "',
    'OSLO"}}\n</tool_call>',
]
TEXT_AND_CALL = ["Let me see.\n", "".join(FIND_CITY) + "\n"]
VERDICT = "It rains in Oslo."
PHRASES = [*FIND_CITY, *GET_WEATHER, *TEXT_AND_CALL, VERDICT]
TOKENS = [
    b"<unk>",
    *(word.encode() for word in CONTROL + WORDS + TAGS),
    *(bytes([byte]) for byte in range(256)),
    *(phrase.encode() for phrase in PHRASES),
]
WIDTH = 288
UNLIKELY = -20.0

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.content == 'forbidden' %}{{ raise_exception('not in this house') }}{% endif %}"
    "{{ '<|' + message.role + '|>' + message.content + '<|end|>' }}{% endfor %}"
    "<|assistant|>{{ opening }}{% if enable_thinking %}<think>{% endif %}"
)
# This template has tools in the form of Qwen 2.5. Each of the assistant's turns opens with the last
# character of the message before it, which so decides the answer.
AGENT_TEMPLATE = """\
{{- bos_token }}
{%- if tools %}
    {{- '<|system|><tools>' }}
    {%- for tool in tools %}{{ tool | tojson }}{% endfor %}
    {{- '</tools><|end|>' }}
{%- endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' %}
        {{- '<|assistant|>' + messages[loop.index0 - 1].content[-1:] }}
        {%- if message.reasoning_content %}
            {{- '<think>' + message.reasoning_content + '</think>' }}
        {%- endif %}
        {{- message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- '\\n' if message.content or not loop.first }}
            {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson + '}\\n</tool_call>' }}
        {%- endfor %}
    {%- elif message.role == 'tool' %}
        {{- '<|user|><tool_response>' + message.content + '</tool_response>' }}
    {%- else %}
        {{- '<|' + message.role + '|>' + message.content }}
    {%- endif %}
    {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>' + messages[-1].content[-1:] }}
    {%- if enable_thinking %}{{ '<think>' }}{% endif %}
{%- endif %}"""
WIDE_TEXT = "日語🙂"
BROKEN_BYTES = b'\xff\xe2"\x00\xc3'
ESCAPES = "\x1b]0;T\x07\u009b\r\x08\x7f".encode() + b"\x9d\t\n"


def token_id(piece: str | bytes) -> int:
    return TOKENS.index(piece.encode() if isinstance(piece, str) else piece)


def make_table() -> list[list[float]]:
    table = [[UNLIKELY - index / 64 for index in range(len(TOKENS))] for _ in TOKENS]

    # Where a grammar leaves it the choice, the model gets on with the answer.
    for row in table:
        for piece in ("<think>", *"\t\n\r "):
            row[token_id(piece)] += UNLIKELY

    def chain(*pieces: str | bytes, logit: float = 10.0) -> None:
        for index, piece in enumerate(pieces[1:]):
            table[token_id(pieces[index])][token_id(piece)] = logit

    chain("<|assistant|>", "Hello", ",", " world", "!", "<|end|>", "Hello")
    chain("<think>", "hmm", "</think>", "Hello")
    chain("1", " one", " two", " three", " one")
    chain(" two", " four", " one", logit=9.0)
    chain("#", *(bytes([byte]) for byte in WIDE_TEXT.encode()), "</s>")
    chain("%", *(bytes([byte]) for byte in BROKEN_BYTES), "</s>")
    chain("$", "o", "k", "<|system|>", "X", "Y", "</s>")
    chain("<think>", "&", logit=-10.0)
    chain("&", *(bytes([byte]) for byte in ESCAPES), "</s>")
    chain("@", *FIND_CITY, "<|end|>")
    chain("O", *GET_WEATHER, "<|end|>")
    chain("N", VERDICT, "<|end|>")
    chain("+", *TEXT_AND_CALL, GET_WEATHER[0])
    chain("=", "Hello")
    for before in ("?", " heads", " tails", " edge"):
        for side, probability in ((" heads", 0.5), (" tails", 0.3), (" edge", 0.2)):
            chain(before, side, logit=10 + math.log(probability))
    return table


LOGITS = make_table()  # [last token][next token]


def log_probabilities(last: str | bytes) -> list[float]:
    row = LOGITS[token_id(last)]
    total = math.log(sum(math.exp(logit) for logit in row))
    return [logit - total for logit in row]


def packed_text(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def packed_value(value: bool | int | float | str | list[str] | list[int]) -> bytes:
    """With GGUF's number for its type in front."""
    if isinstance(value, list):
        items = [packed_value(item) for item in value]
        head = struct.pack("<I", 9) + items[0][:4] + struct.pack("<Q", len(items))
        return head + b"".join(item[4:] for item in items)
    if isinstance(value, str):
        return struct.pack("<I", 8) + packed_text(value)
    kind, form = {bool: (7, "?"), int: (5, "i"), float: (6, "f")}[type(value)]
    return struct.pack("<I" + form, kind, value)


def write(
    path: Path, template: str | None = TEMPLATE, keys: dict | None = None, verdict: str = VERDICT
) -> None:
    """`verdict` is the text of the token that follows "N"."""
    names = [
        "<unk>",
        *CONTROL,
        *WORDS,
        *TAGS,
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *PHRASES[:-1],
        verdict,
    ]
    types = [2] + [3] * len(CONTROL) + [1] * len(WORDS) + [4] * len(TAGS) + [6] * 256
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 1 << 20,
        "llama.embedding_length": WIDTH,
        "llama.attention.head_count": 1,
        "llama.attention.key_length": 32,
        "llama.attention.layer_norm_rms_epsilon": 1e-12,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.tokens": [name.replace(" ", "▁") for name in names],
        "tokenizer.ggml.token_type": types + [1] * len(PHRASES),
    } | ({"tokenizer.chat_template": template} if template else {})
    metadata |= keys or {}

    count = len(TOKENS)
    padding = [0.0] * (WIDTH - count)
    tensors = {
        "token_embd": [[float(i == row) for i in range(WIDTH)] for row in range(count)],
        "output": [[row[column] for row in LOGITS] + padding for column in range(count)],
        "output_norm": [[WIDTH**-0.5] * WIDTH],
    }
    for name in ("attn_norm", "ffn_norm"):
        tensors[f"blk.0.{name}"] = [[1.0] * WIDTH]
    for name in ("attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"):
        tensors[f"blk.0.{name}"] = [[0.0] * WIDTH] * 32
    for name in ("attn_output", "ffn_down"):
        tensors[f"blk.0.{name}"] = [[0.0] * 32] * WIDTH

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    header += b"".join(packed_text(key) + packed_value(value) for key, value in metadata.items())
    data = b""
    for name, rows in tensors.items():
        header += packed_text(f"{name}.weight")
        header += struct.pack("<IQQIQ", 2, len(rows[0]), len(rows), 0, len(data))
        data += b"".join(array("f", row).tobytes() for row in rows)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
