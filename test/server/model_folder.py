"""A folder of three scripted models that each answer differently, and a file that is cut short."""

import time
from concurrent.futures import ThreadPoolExecutor

import scripted_model
from harness import BUILD, SCRATCH, Server

FOLDER = SCRATCH / "models"
FOLDER.mkdir()

# The first two tokens of each model's answer.
NAMES = {"a": " one two", "b": "ok", "c": "Hello,"}
for name, opening in (("a", "1"), ("b", "$"), ("c", "")):
    template = "{{ messages[-1].content }}<|assistant|>" + opening
    scripted_model.write(FOLDER / f"{name}.gguf", template)
(FOLDER / "broken.gguf").write_bytes((FOLDER / "a.gguf").read_bytes()[:100_000])


def ask(server: Server, name: str, **more: object) -> str:
    body = {"model": name, "messages": [{"role": "user", "content": "x"}], "max_tokens": 2}
    status, answer = server.call("/v1/chat/completions", body | more)
    assert status == 200, answer
    return answer["choices"][0]["message"]["content"]


def loaded(server: Server) -> list[str]:
    return sorted(model["name"] for model in server.call("/api/ps")[1]["models"])


def small_gpu_server() -> Server:
    """Its GPU has room for one or two of the models."""
    gpu = ["--plugin", BUILD / "test/lib/mock-gpu.so", "--set", "mock-gpu.mebibytes=4"]
    sizes = ["-dev", "mock0", "-c", "256", "-b", "64", "--temp", "0"]
    return Server("--models-dir", FOLDER, *gpu, *sizes, model=None)


def ask_in_turn(server: Server, clients: int, rounds: int = 0, seconds: float = 0) -> int:
    """Each client asks for one model after the other. Returns how many answers were right."""
    end = time.monotonic() + seconds

    def work(client: int) -> int:
        turn = 0
        while turn < rounds or time.monotonic() < end:
            name = "abc"[(client + turn) % 3]
            assert ask(server, name) == NAMES[name]
            turn += 1
        return turn

    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(work, range(clients)))
