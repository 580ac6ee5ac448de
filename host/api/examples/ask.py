#!/usr/bin/env python3
"""Asks a chat model one question, through libbackplane and ctypes: ask.py MODEL QUESTION"""

import ctypes
import os
import sys
from ctypes import POINTER, byref, c_char_p, c_float, c_int32, c_size_t, c_uint32, c_void_p, sizeof

SPLIT_REASONING = 1


class Array(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("count", c_uint32), ("stride", c_uint32))


class Message(ctypes.Structure):
    _fields_ = (("role", c_char_p), ("content", c_char_p), ("reasoning", c_char_p))


class Chat(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("messages", Array),
        ("reasoning_effort", c_char_p),
    )


# Of a struct that the library makes, only the start need be declared.
class Tokens(ctypes.Structure):
    _fields_ = (("struct_size", c_uint32), ("ids", c_void_p), ("count", c_size_t))


class Chunk(ctypes.Structure):
    _fields_ = (("struct_size", c_uint32), ("token", c_int32), ("text", c_char_p))


ChunkFunction = ctypes.CFUNCTYPE(ctypes.c_bool, c_void_p, POINTER(Chunk))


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
    )


library = ctypes.CDLL("libbackplane.so.0")


def call(name: str, *arguments: object) -> None:
    """For the functions that return a status and take a bp_error last."""
    error = ctypes.create_string_buffer(512)
    if library[name](*arguments, error) != 0:
        sys.exit(f"error: {error.value.decode(errors='replace')}")


def print_chunk(_context: int, chunk: "ctypes._Pointer[Chunk]") -> bool:
    sys.stdout.buffer.write(chunk.contents.text)
    sys.stdout.buffer.flush()
    return True


def main(path: str, question: str) -> None:
    runtime, model, prompt = c_void_p(), c_void_p(), POINTER(Tokens)()
    call("bp_runtime_open", None, byref(runtime))
    call("bp_model_load", runtime, os.fsencode(path), None, byref(model))

    message = Message(b"user", question.encode())
    chat = Chat(sizeof(Chat), messages=Array(ctypes.addressof(message), 1, sizeof(Message)))
    call("bp_apply_chat_template", model, byref(chat), byref(prompt))

    request = Request(
        sizeof(Request),
        flags=SPLIT_REASONING,
        prompt=prompt.contents.ids,
        prompt_count=prompt.contents.count,
        on_chunk=ChunkFunction(print_chunk),
    )
    call("bp_generate", model, byref(request), None)
    print()

    library.bp_tokens_free(prompt)
    library.bp_model_free(model)
    library.bp_runtime_free(runtime)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
