"""Runs language models on whatever hardware a machine has, through libbackplane.

with backplane.Model("model.gguf") as model:
    print(model.chat("Why is the sky blue?").text)
"""

import ctypes
import functools
import json
import os
import queue
import secrets
import subprocess
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_float, c_size_t, c_void_p, sizeof
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict, Unpack

from backplane import _library as c
from backplane._library import Error

__all__ = ["Chunk", "Device", "Error", "Model", "Options", "Reply", "devices", "pull"]

# One question, or messages with a "role", a "content" and perhaps a "reasoning".
Messages = str | Sequence[Mapping[str, str]]
Stop = Literal["end", "length", "context", "cancelled", "string"]

_STOPS: tuple[Stop, ...] = ("end", "length", "context", "cancelled", "string")
_KINDS = {1: "cpu", 2: "gpu", 4: "integrated", 8: "software", 16: "accelerator", 32: "remote"}


class Options(TypedDict, total=False):
    """How to answer. Without a temperature the best token is taken, and each filter is off."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repeat_penalty: float
    seed: int  # by default, a new one
    stop: str | Sequence[str]
    schema: Mapping[str, object]  # the JSON Schema of the answer
    reasoning: bool  # where the model's template offers the choice


@dataclass(frozen=True)
class Device:
    id: str
    kind: str
    plugin: str
    description: str
    memory_total: int
    memory_free: int
    is_default: bool


@dataclass(frozen=True)
class Chunk:
    """A piece of an answer, in whole characters."""

    text: str
    reasoning: str


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    stop: Stop
    prompt_tokens: int
    generated_tokens: int


_runtime_lock = threading.Lock()


@functools.cache
def _open_runtime() -> c_void_p:
    runtime = c_void_p()
    c.call("bp_runtime_open", None, byref(runtime))
    return runtime


def _runtime() -> c_void_p:
    with _runtime_lock:
        return _open_runtime()


def devices() -> list[Device]:
    """Returns what `backplane --list-devices` shows."""
    found: list[Device] = []
    while pointer := c.load().bp_runtime_device(_runtime(), c_size_t(len(found))):
        info = pointer.contents
        texts = (text.decode(errors="replace") for text in (info.plugin, info.description))
        memory = (info.memory_total, info.memory_free)
        found.append(
            Device(
                info.id.decode(),
                _KINDS.get(info.kind, "other"),
                next(texts),
                next(texts),
                *memory,
                info.is_default,
            )
        )
    return found


def pull(repository: str) -> Path:
    """Downloads OWNER/REPO[:QUANT] from Hugging Face, unless its cache has it."""
    result = subprocess.run([c.command(), "pull", "--", repository], stdout=subprocess.PIPE)
    if result.returncode != 0:
        raise Error(f"cannot download {repository}; standard error has the cause")
    return Path(os.fsdecode(result.stdout.removesuffix(b"\n")))


def _count(name: str, value: int | None, least: int = 1) -> int:
    """ctypes would wrap a number around, and to the library 0 means the default."""
    if value is not None and not least <= value < 2**32:
        raise ValueError(f"{name} is {value}; it must be from {least} to {2**32 - 1}")
    return value or 0


def _request(options: Options) -> c.Request:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"there is no option {', '.join(sorted(unknown))}; see backplane.Options")
    stop = options.get("stop", [])
    stops = [c.c_text(text) for text in ([stop] if isinstance(stop, str) else stop)]
    request = c.Request(
        sizeof(c.Request),
        flags=c.GENERATE_SPLIT_REASONING,
        max_tokens=_count("max_tokens", options.get("max_tokens")),
        seed=_count("seed", options.get("seed", secrets.randbits(32)), least=0),
        top_k=_count("top_k", options.get("top_k"), least=0),
        stop=(c_char_p * (len(stops) + 1))(*stops),
    )
    for name, kind, *_ in c.Request._fields_:
        if kind is c_float:
            setattr(request, name, options.get(name, 0))
    if "schema" in options:
        request.grammar = json.dumps(options["schema"]).encode()
        request.grammar_kind = c.GRAMMAR_JSON_SCHEMA
    return request


class Model:
    """A model on its devices. Any threads may use it at once, and their answers share steps."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        devices: str | None = None,
        context: int | None = None,
        threads: int | None = None,
        chat_template: str | None = None,
        embeddings: bool = False,
    ) -> None:
        """`path` is a file or a Hugging Face folder, and `devices` is as --device takes it.

        With `embeddings`, a language model embeds texts instead of continuing them.
        """
        self._handle = c_void_p()
        self._lock = threading.RLock()  # The garbage collector may end a stream at any time.
        self._users = 1  # the calls under way, and this object until it is closed
        self._is_closed = False
        options = c.ModelOptions(
            sizeof(c.ModelOptions),
            flags=c.MODEL_EMBEDDINGS if embeddings else 0,
            devices=c.c_text(devices),
            chat_template=c.c_text(chat_template),
            context=_count("context", context),
            threads=_count("threads", threads),
        )
        c.call("bp_model_load", _runtime(), os.fsencode(path), byref(options), byref(self._handle))
        info = c.load().bp_model_describe(self._handle).contents
        self.context: int = info.context
        self.dimensions: int = info.dimensions
        self.placement: str = info.placement.decode()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_handle", None):
            self.close()

    def close(self) -> None:
        """Frees the model, as soon as the calls under way have ended."""
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._release()

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        """Returns the whole answer."""
        pieces = self.stream(messages, **options)
        try:
            while True:
                next(pieces)
        except StopIteration as end:
            reply: Reply = end.value
            return reply

    def stream(
        self, messages: Messages, **options: Unpack[Options]
    ) -> Generator[Chunk, None, Reply]:
        """Yields the answer as it is written. Leaving the loop stops it."""
        # The library calls back, so the answer is written on a thread of its own.
        events: queue.SimpleQueue[Chunk | Reply | BaseException] = queue.SimpleQueue()
        has_left = threading.Event()

        def deliver(chunk: Chunk) -> bool:
            events.put(chunk)
            return not has_left.is_set() and threading.main_thread().is_alive()

        def work() -> None:
            try:
                events.put(self._generate(messages, options, deliver))
            except BaseException as error:
                events.put(error)

        threading.Thread(target=work).start()
        try:
            while not isinstance(event := events.get(), Reply):
                if isinstance(event, BaseException):
                    raise event
                if event.text or event.reasoning:
                    yield event
            return event
        finally:
            has_left.set()

    def embed(
        self,
        texts: str | Sequence[str],
        *,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> list[list[float]]:
        """Returns a vector for each text. `prompt_name` picks a prefix, such as "query"."""
        encoded = [text.encode() for text in ([texts] if isinstance(texts, str) else texts)]
        if not encoded:
            return []
        inputs = (c.Text * len(encoded))(*(c.Text(text, len(text)) for text in encoded))
        request = c.EmbedRequest(
            sizeof(c.EmbedRequest),
            flags=c.EMBED_TRUNCATE if truncate else 0,
            texts=c.view(inputs),
            prompt_name=c.c_text(prompt_name),
            dimensions=_count("dimensions", dimensions),
        )
        width = min(dimensions or self.dimensions, self.dimensions)
        vectors = (c_float * (len(encoded) * width))()
        with self._in_use():
            c.call("bp_embed", self._handle, byref(request), vectors, c_size_t(len(vectors)))
        return [vectors[row * width : (row + 1) * width] for row in range(len(encoded))]

    def _release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                c.load().bp_model_free(self._handle)

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise Error("the model is closed; open it again")
            self._users += 1
        try:
            yield
        finally:
            self._release()

    @contextmanager
    def _prompt(self, messages: Messages, reasoning: bool | None) -> Iterator[c.Tokens]:
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        array = (c.Message * len(turns))()
        for message, turn in zip(array, turns, strict=True):
            message.role, message.content = c.c_text(turn["role"]), c.c_text(turn["content"])
            message.reasoning = c.c_text(turn.get("reasoning"))
        flags = {None: 0, True: c.CHAT_REASONING_ON, False: c.CHAT_REASONING_OFF}[reasoning]
        chat = c.Chat(sizeof(c.Chat), flags, c.view(array))
        tokens = POINTER(c.Tokens)()
        c.call("bp_apply_chat_template", self._handle, byref(chat), byref(tokens))
        try:
            yield tokens.contents
        finally:
            c.load().bp_tokens_free(tokens)

    def _generate(
        self, messages: Messages, options: Options, deliver: Callable[[Chunk], bool]
    ) -> Reply:
        chunks: list[Chunk] = []

        def on_chunk(_context: int, pointer: "ctypes._Pointer[c.Chunk]") -> bool:
            raw = pointer.contents
            parts = ((raw.text, raw.text_size), (raw.reasoning, raw.reasoning_size))
            chunks.append(
                Chunk(*(ctypes.string_at(*part).decode(errors="replace") for part in parts))
            )
            return deliver(chunks[-1]) and not self._is_closed

        request = _request(options)
        request.on_chunk = c.ChunkFunction(on_chunk)
        outcome = c.Outcome(sizeof(c.Outcome))
        with self._in_use(), self._prompt(messages, options.get("reasoning")) as prompt:
            request.prompt, request.prompt_count = prompt.ids, prompt.count
            c.call("bp_generate", self._handle, byref(request), byref(outcome))
        return Reply(
            text="".join(chunk.text for chunk in chunks),
            reasoning="".join(chunk.reasoning for chunk in chunks),
            stop=_STOPS[outcome.stop],
            prompt_tokens=request.prompt_count,
            generated_tokens=outcome.generated_tokens,
        )
