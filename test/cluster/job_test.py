"""Whole jobs, as a user starts them."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import BUILD, DATA, SCRATCH, SCRIPTED, STORIES, Server
from launcher import HOST, JOB_ENVIRONMENT, job, job_of_programs

PLUGINS = BUILD / "lib/backplane/plugins"
CPU = ["--plugin-dir", SCRATCH]
MOCK_GPUS = [*CPU, "--plugin", BUILD / "test/lib/mock-gpu.so"]
HERE = socket.gethostname().split(".")[0]

# Longer than a batch, a page and the seeded models' windows.
PROMPT = "".join(chr(ord("a") + i * i % 26) for i in range(150))


def run(command, **more):
    return subprocess.run(
        command, env=JOB_ENVIRONMENT, capture_output=True, text=True, timeout=120, **more
    )


def output_of(command):
    result = run(command, stdin=subprocess.DEVNULL)
    if result.returncode != 0:
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout)


def seeded(case, *seed):
    folder = SCRATCH / "-".join((case, *seed))
    if not folder.exists():
        subprocess.run([BUILD / "test/bin/generate-model", case, folder, *seed], check=True)
    return folder


def greedy(model, *flags):
    return [
        "run",
        "-m",
        model,
        "-p",
        PROMPT,
        "-n",
        "12",
        "--temp",
        "0",
        "--ignore-eos",
        "--json",
        *flags,
    ]


def errors_in(text):
    return [line for line in text.splitlines() if line.startswith("error: ")]


def rank_pid(launcher, rank):
    """Among the launcher's descendants."""
    for children in Path(f"/proc/{launcher}/task").glob("*/children"):
        for pid in children.read_text().split():
            variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
            if {f"{name}={rank}".encode() for name in ("PMIX_RANK", "PMI_RANK")} & set(variables):
                return int(pid)
            if found := rank_pid(pid, rank):
                return found
    return None


def cores_here():
    folder = Path("/sys/devices/system/cpu")
    lists = (folder / f"cpu{n}/topology/thread_siblings_list" for n in os.sched_getaffinity(0))
    return len({path.read_text() for path in lists if path.exists()})


class Answers(unittest.TestCase):
    @unittest.skipUnless(DATA and STORIES.exists(), "BACKPLANE_TEST_DATA names no folder")
    def test_a_trained_model_gives_the_tokens_of_one_process(self):
        known = json.loads((Path(DATA) / "expected.json").read_text())["models"][0]
        ask = ["run", "-m", STORIES, "-p", known["prompt"], "-n", "32", "--temp", "0", "--json"]
        best = [*ask, "--plugin-dir", PLUGINS, "--device", "cpu"]
        for ranks, devices in (
            ([ask + CPU] * 2, ["cpu0@0", "cpu0@1"]),
            ([ask + CPU] * 3, ["cpu0@0", "cpu0@1", "cpu0@2"]),
            (
                [best, [*ask, *MOCK_GPUS, "--device", "mock1"], ask + CPU],
                ["cpu0@0", "mock1@1", "cpu0@2"],
            ),
        ):
            with self.subTest(devices):
                result = output_of(job(*ranks))
                self.assertEqual(result["tokens"], known["expected_ids"])
                self.assertEqual(result["devices"], devices)

    def test_windows_states_experts_and_shared_caches(self):
        for case, ranks in (("gpt2", 1), ("gemma4", 4), ("gpt_oss", 2), ("qwen3_5_moe", 3)):
            with self.subTest(case):
                ask = greedy(seeded(case), *CPU, "--logprobs", "100", "-b", "64")
                alone = output_of([HOST, *ask])
                together = output_of(job(*[ask] * ranks))
                self.assertEqual(together["tokens"], alone["tokens"])
                for ours, theirs in zip(
                    together["logprobs"][-1], alone["logprobs"][-1], strict=True
                ):
                    self.assertAlmostEqual(ours["logprob"], theirs["logprob"], 3)

    def test_long_rope_gives_transformers_answers_on_both_sides_of_its_boundary(self):
        recorded = Path(__file__).parent.parent / "models/long_rope.json"
        for answer in json.loads(recorded.read_text())[::2]:
            ask = ["run", "-m", seeded("phi3_long"), "-p", answer["prompt"], "-n", "8", *CPU]
            ask += ["--temp", "0", "--ignore-eos", "--logprobs", "288", "--json"]
            for command in ([HOST, *ask], job(ask, ask, ask)):
                with self.subTest(length=len(answer["prompt"]), program=command[0]):
                    result = output_of(command)
                    self.assertEqual(result["tokens"], answer["tokens"])
                    ours = {entry["id"]: entry["logprob"] for entry in result["logprobs"][-1]}
                    for token, theirs in enumerate(answer["log_probabilities"][-1]):
                        self.assertAlmostEqual(ours[token], theirs, delta=0.01)

    def test_ranks_share_out_the_gpus_and_take_their_shares_of_layers(self):
        result = run(job(*[greedy(seeded("gemma3"), *MOCK_GPUS, "-ts", "2,5")] * 2))
        self.assertEqual(json.loads(result.stdout)["devices"], ["mock0@0", "mock1@1"])
        self.assertRegex(result.stderr, "rank 1 on .*, from layer 2: 6 of 6 layers on mock1")

    def test_layers_follow_free_memory(self):
        ask = greedy(seeded("gemma3"), *MOCK_GPUS, "--set")
        result = run(job([*ask, "mock-gpu.mebibytes=600"], [*ask, "mock-gpu.mebibytes=100"]))
        self.assertRegex(result.stderr, "rank 1 on .*, from layer 6:")

    def test_chat_and_bench(self):
        chat = ["chat", "-m", SCRIPTED, "--temp", "0", *CPU]
        self.assertEqual(run(job(chat, chat), input="hi\nhi\n").stdout, "Hello, world!\n" * 2)
        bench = ["bench", "-m", seeded("qwen3"), "-p", "200", "-n", "4", "-np", "2", "--json", *CPU]
        self.assertEqual([row["n_gen"] for row in output_of(job(bench, bench))], [0, 4])

    def test_the_server_gives_many_clients_what_it_gives_one(self):
        serve = ["serve", "-m", seeded("qwen3_5"), "--port", "0", "-c", "512", *CPU]

        def ask(server, length):
            request = {
                "prompt": PROMPT[:length],
                "max_tokens": 20,
                "temperature": 0,
                "ignore_eos": True,
            }
            return server.call("/v1/completions", request)[1]["choices"][0]["text"]

        lengths = range(10, 150, 12)
        with Server(command=[HOST, *serve]) as server:
            expected = [ask(server, length) for length in lengths]
        with Server(command=job(*[serve] * 3), environment=JOB_ENVIRONMENT) as server:
            with ThreadPoolExecutor(len(lengths)) as pool:
                self.assertEqual(list(pool.map(lambda n: ask(server, n), lengths)), expected)
            masks = [os.sched_getaffinity(rank_pid(server.process.pid, rank)) for rank in (0, 2)]
            os.kill(rank_pid(server.process.pid, 0), signal.SIGTERM)
            server.process.wait(60)
        if cores_here() > 1:
            self.assertFalse(masks[0] & masks[1])

    def test_the_listing_has_every_ranks_devices(self):
        ranks = (["--list-devices", *CPU], ["--list-devices", *MOCK_GPUS])
        devices = output_of(job(*([*rank, "--json"] for rank in ranks)))["devices"]
        self.assertEqual(
            [(device["cluster_rank"], device["id"]) for device in devices],
            [(0, "cpu0"), (1, "cpu0"), (1, "mock0"), (1, "mock1")],
        )
        self.assertRegex(
            run(job(*ranks)).stdout, rf"Devices:\n  rank 0 +{HERE}\S* +cpu0 .*\n  rank 1 "
        )


class Failures(unittest.TestCase):
    def assert_refused(self, ranks, pattern):
        result = run(job(*ranks))
        self.assertNotEqual(result.returncode, 0)
        (error,) = errors_in(result.stderr)
        self.assertRegex(error, pattern)

    def test_a_missing_file(self):
        good, bad = greedy(seeded("qwen3"), *CPU), greedy(SCRATCH / "absent.gguf", *CPU)
        self.assert_refused([good, bad, bad], rf"^error: rank 1 on {HERE}\S*: .*absent.gguf")
        self.assert_refused([bad, bad], rf"^error: rank 0 on {HERE}\S*: .*absent.gguf")

    def test_another_model(self):
        ranks = [greedy(seeded("qwen3", seed), *CPU) for seed in ("1", "1", "2")]
        self.assert_refused(ranks, "rank 2 on .*: its model is not that of rank 0")

    def test_another_release(self):
        ask = greedy(seeded("qwen3"), *CPU)
        later = BUILD / "test/bin/later-release"
        (error,) = errors_in(run(job_of_programs([HOST, *ask], [later, *ask])).stderr)
        self.assertRegex(error, "rank 1 on .*: its release, 99.0.0, is not that of rank 0")

    def test_too_little_memory(self):
        ask = greedy(seeded("qwen3"), *MOCK_GPUS, "-ngl", "all", "-c", "1024", "-ts", "1,1")
        short = [*ask, "--set", "mock-gpu.mebibytes=1"]
        self.assert_refused([ask, short], "rank 1 on .*: mock1 would need")

    def test_shares_that_do_not_fit_the_ranks(self):
        self.assert_refused([greedy(seeded("qwen3"), *CPU, "-ts", "1")] * 2, "each of the 2 ranks")

    def test_a_device_that_fails(self):
        fault = SCRATCH / "fault"
        with self.serving("--set", f"mock-gpu.fault_file={fault}") as server:
            fault.touch()
            self.assert_ends_mid_answer(server, lambda: None)
        (error,) = errors_in(server.log)
        self.assertRegex(error, "rank 1 on .*the card fell out")

    def test_a_rank_that_is_killed(self):
        with self.serving() as server:
            victim = rank_pid(server.process.pid, 1)
            self.assert_ends_mid_answer(server, lambda: os.kill(victim, signal.SIGKILL))

    def test_a_rank_that_freezes(self):
        with self.serving("--set", "cluster.timeout=3") as server:
            victim = rank_pid(server.process.pid, 1)
            self.assert_ends_mid_answer(server, lambda: os.kill(victim, signal.SIGSTOP))
        (error,) = errors_in(server.log)
        self.assertRegex(error, rf"^error: rank 1 on {HERE}\S* has been silent for 3 seconds")

    def serving(self, *flags):
        serve = ["serve", "-m", seeded("qwen3"), "--port", "0", *flags]
        return Server(
            command=job(serve + CPU, serve + MOCK_GPUS),
            environment=JOB_ENVIRONMENT,
            must_end_well=False,
        )

    def assert_ends_mid_answer(self, server, harm):
        request = {"prompt": "a", "max_tokens": -1, "n": 64, "ignore_eos": True, "stream": True}
        with (
            contextlib.suppress(ConnectionError),
            server.open("/v1/completions", request) as response,
        ):
            response.readline()
            harm()
            server.process.wait(60)
        self.assertNotEqual(server.process.wait(60), 0)


if __name__ == "__main__":
    unittest.main()
