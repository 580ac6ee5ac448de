#!/usr/bin/env python3
"""Measures the time from a request with a new image to its first token, through `host serve`.

It gives the same images to llama-server, if that is named. The exit status is 1 if the target is
missed.
"""

import argparse
import base64
import http.client
import json
import random
import statistics
import struct
import sys
import time
import zlib
from collections.abc import Sequence
from contextlib import closing

from serving import LOOPBACK, add_server_options, model_flags, own_command, serving

TARGET = 1.5


def png_of_stripes(width: int, height: int, seed: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    row = b"\0" + random.Random(seed).randbytes(3 * width)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(row * height))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def time_server(command: Sequence[str], options: argparse.Namespace) -> tuple[float, int]:
    """Returns the median of the seconds, and the tokens of a prompt."""
    seconds = []
    with serving([*command, "--mmproj", options.mmproj]) as port:
        for seed in range(1 + options.rounds):  # the first warms up
            data = base64.b64encode(png_of_stripes(options.width, options.height, seed)).decode()
            image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
            content = [image, {"type": "text", "text": "What is this?"}]
            body = json.dumps({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
            with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=600)) as connection:
                start = time.perf_counter()
                headers = {"Content-Type": "application/json"}
                connection.request("POST", "/v1/chat/completions", body, headers)
                answer = json.loads(connection.getresponse().read())
                seconds.append(time.perf_counter() - start)
            if "usage" not in answer:
                sys.exit(f"{command[0]} answered {answer}")
    return statistics.median(seconds[1:]), answer["usage"]["prompt_tokens"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a GGUF file")
    add("mmproj", help="its projector")
    add_server_options(parser)
    add("--width", type=int, default=1024)
    add("--height", type=int, default=768)
    add("--rounds", type=int, default=3)
    options = parser.parse_args()

    ours, tokens = time_server(own_command("serve", options), options)
    print("| Program | Tokens of prompt | Seconds | Our ratio | Target |\n|---|--:|--:|--:|--:|")
    print(f"| Backplane | {tokens} | {ours:.3f} | | |", flush=True)
    if not options.llama_server:
        return 0
    peer, tokens = time_server([options.llama_server, *model_flags(options)], options)
    print(f"| llama-server | {tokens} | {peer:.3f} | {peer / ours:.2f} | {TARGET} |")
    return 0 if peer >= TARGET * ours else 1


if __name__ == "__main__":
    sys.exit(main())
