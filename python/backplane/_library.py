"""The structs and functions of backplane/backplane.h, for ctypes."""

import ctypes
import functools
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_float,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

# The wheel has a whole installation here. Without it, the system's library and command serve.
PREFIX = Path(__file__).with_name("prefix")

MODEL_EMBEDDINGS = 2
TOKENIZE_SPECIAL = 2
CHAT_REASONING_ON = 2
CHAT_REASONING_OFF = 4
GENERATE_SPLIT_REASONING = 1
GRAMMAR_JSON_SCHEMA = 1
EMBED_TRUNCATE = 1


class Error(RuntimeError):
    """A call of the library has failed. The message names the cause and the fix."""


class Array(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_uint32), ("stride", c_uint32))


class RuntimeOptions(ctypes.Structure):
    _fields_ = (("struct_size", c_uint32), ("kinds", c_uint32), ("settings", POINTER(c_char_p)))


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("kind", c_uint32),
        ("id", c_char_p),
        ("plugin", c_char_p),
        ("description", c_char_p),
        ("same_as", c_char_p),
        ("memory_total", c_uint64),
        ("memory_free", c_uint64),
        ("is_default", c_bool),
    )


class ModelOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("devices", c_char_p),
        ("chat_template", c_char_p),
        ("context", c_uint32),
        ("batch", c_uint32),
        ("threads", c_uint32),
        ("gpu_layers", c_uint32),
        ("parallel", c_uint32),
        ("cache_tokens", c_uint32),
    )


class ModelInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("context", c_uint32),
        ("vocabulary_size", c_uint32),
        ("placement", c_char_p),
        ("kind", c_uint32),
        ("dimensions", c_uint32),
    )


class Tokens(ctypes.Structure):
    _fields_ = (("struct_size", c_uint32), ("ids", c_void_p), ("count", c_size_t))


class Message(ctypes.Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p), ("reasoning", c_char_p))


class Chat(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("messages", Array),
        ("reasoning_effort", c_char_p),
    )


class Chunk(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("token", c_int32),
        ("text", c_void_p),
        ("text_size", c_size_t),
        ("reasoning", c_void_p),
        ("reasoning_size", c_size_t),
    )


ChunkFunction = ctypes.CFUNCTYPE(c_bool, c_void_p, POINTER(Chunk))


class Request(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("prompt", c_void_p),
        ("prompt_count", c_size_t),
        ("on_chunk", ChunkFunction),
        ("context", c_void_p),
        ("max_tokens", c_uint32),
        ("seed", c_uint32),
        ("temperature", c_float),
        ("top_k", c_uint32),
        ("top_p", c_float),
        ("min_p", c_float),
        ("presence_penalty", c_float),
        ("frequency_penalty", c_float),
        ("repeat_penalty", c_float),
        ("repeat_window", c_uint32),
        ("stop", POINTER(c_char_p)),
        ("top_logprobs", c_size_t),
        ("grammar", c_char_p),
        ("grammar_kind", c_uint64),
    )


class Outcome(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("stop", c_uint32),
        ("cached_tokens", c_uint32),
        ("generated_tokens", c_uint32),
    )


class Text(ctypes.Structure):
    _fields_ = (
        ("text", c_char_p),
        ("text_size", c_size_t),
        ("ids", c_void_p),
        ("id_count", c_size_t),
    )


class EmbedRequest(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("texts", Array),
        ("prompt_name", c_char_p),
        ("query", c_char_p),
        ("dimensions", c_uint64),
    )


def command() -> str:
    own = PREFIX / "bin/backplane"
    return str(own) if own.exists() else "backplane"


@functools.cache
def load() -> ctypes.CDLL:
    name = "libbackplane.so.0"
    library = ctypes.CDLL(str(next(PREFIX.rglob(name), name)))
    library.bp_runtime_device.restype = POINTER(DeviceInfo)
    library.bp_model_describe.restype = POINTER(ModelInfo)
    return library


def call(name: str, *arguments: object) -> None:
    """Calls a function that returns a status, and takes a bp_error last."""
    error = ctypes.create_string_buffer(512)
    if load()[name](*arguments, error) != 0:
        raise Error(error.value.decode(errors="replace"))


def c_text(text: str | None) -> bytes | None:
    if text is not None and "\0" in text:
        raise ValueError("a text cannot hold the character NUL; remove it")
    return None if text is None else text.encode()


def view(elements: "ctypes.Array[Message] | ctypes.Array[Text]") -> Array:
    """The result is valid for as long as the caller keeps the elements."""
    return Array(ctypes.addressof(elements), len(elements), ctypes.sizeof(elements._type_))
