"""Several models from one server: by name, loaded on demand, and unloaded as memory requires."""

import json
import shutil
import subprocess
import unittest
from pathlib import Path

import scripted_model
from harness import BUILD, ENVIRONMENT, SCRATCH, Server, events, wait_until
from model_folder import FOLDER, NAMES, ask, ask_in_turn, loaded, small_gpu_server

LIMITS = {"stream": False, "options": {"num_predict": 2}}


def pool(*flags):
    return Server("--models-dir", FOLDER, "-c", "512", "--temp", "0", *flags, model=None)


def endless(server, name):
    body = {"model": name, "prompt": "1", "stream": True, "max_tokens": -1}
    response = server.open("/v1/completions", body)
    next(events(response))
    return response


class Pool(unittest.TestCase):
    def test_each_name_gets_its_own_model_when_it_is_asked_for(self):
        with pool() as server:
            listed = server.call("/v1/models")[1]["data"]
            self.assertEqual([model["id"] for model in listed], ["a", "b", "broken", "c"])
            self.assertEqual(loaded(server), [])
            for asked, answer in (("a", "a"), ("b:latest", "b"), ("C.gguf", "c")):
                self.assertEqual(ask(server, asked), NAMES[answer])
            self.assertEqual(loaded(server), ["a", "b", "c"])
            self.assertEqual(server.metric("generated_tokens_total"), 6)

    def test_models_share_the_threads_of_the_cpu(self):
        with pool("-t", "4") as server:
            counts = []
            for name in NAMES:
                ask(server, name)
                counts.append(len(list(Path(f"/proc/{server.process.pid}/task").iterdir())))
            self.assertEqual(counts[2] - counts[1], 1)  # its scheduler's

    def test_answers_of_two_models_run_side_by_side(self):
        with pool("-c", "1000000", "--cache-tokens", "1000000") as server, endless(server, "a"):
            for _ in range(5):
                self.assertEqual(ask(server, "b"), NAMES["b"])

    def test_an_unknown_name_is_refused_and_downloads_nothing(self):
        with pool() as server:
            for name in ("owner/repository", str(FOLDER / "a.gguf"), "../models/a", ""):
                status, answer = server.call("/v1/completions", {"model": name, "prompt": "1"})
                self.assertEqual((status, answer["error"]["code"]), (404, "model_not_found"))
            status, answer = server.call("/v1/completions", {"prompt": "1"})
            self.assertEqual((status, answer["error"]["param"]), (400, "model"))
            self.assertFalse((SCRATCH / "hub").exists())

    def test_a_model_that_fails_to_load_harms_no_other(self):
        with pool("--models-max", "1") as server:
            ask(server, "a")
            status, answer = server.call("/v1/completions", {"model": "broken", "prompt": "1"})
            self.assertEqual(status, 500)
            self.assertRegex(answer["error"]["message"], "cannot load broken: .*incomplete")
            self.assertEqual(loaded(server), ["a"])
            self.assertEqual(server.call("/health")[0], 200)

    def test_the_model_that_was_used_least_recently_goes(self):
        with pool("--models-max", "2") as server:
            for name in "abac":
                ask(server, name)
            self.assertEqual(loaded(server), ["a", "c"])
            self.assertEqual(server.metric("generated_tokens_total"), 8)

    def test_a_busy_model_goes_only_when_it_has_answered(self):
        with pool("--models-max", "1", "-c", "1000000", "--cache-tokens", "1000000") as server:
            with endless(server, "a"):
                command = {"model": "b", "prompt": "1", "max_tokens": 1}
                waiting = server.send("/v1/completions", command)
                wait_until(lambda: server.metric("requests_waiting") == 1)
                self.assertEqual(loaded(server), ["a"])
            with waiting.getresponse() as response:
                self.assertEqual(response.status, 200)
            self.assertEqual(loaded(server), ["b"])

    def test_nothing_is_loaded_for_a_client_that_has_left(self):
        with pool("--models-max", "1", "-c", "1000000", "--cache-tokens", "1000000") as server:
            with endless(server, "a"):
                waiting = server.send("/v1/completions", {"model": "b", "prompt": "1"})
                wait_until(lambda: server.metric("requests_waiting") == 1)
                waiting.close()
                wait_until(lambda: server.metric("requests_waiting") == 0)
            self.assertEqual(ask(server, "a"), NAMES["a"])
            self.assertNotIn("loading b", server.log)

    def test_models_that_do_not_fit_together_take_turns(self):
        with small_gpu_server() as server:
            self.assertEqual(ask_in_turn(server, clients=16, rounds=3), 48)
            self.assertIn("unloaded", server.log)
            self.assertLess(len(loaded(server)), 3)
            for model in server.call("/api/ps")[1]["models"]:
                self.assertEqual(model["devices"], ["mock0"])

    def test_an_idle_model_is_unloaded(self):
        with pool("--keep-alive", "0.05") as server:
            self.assertEqual(ask(server, "a", keep_alive=-1), NAMES["a"])
            self.assertEqual(ask(server, "b", keep_alive="1h30m"), NAMES["b"])
            self.assertEqual(ask(server, "c"), NAMES["c"])
            wait_until(lambda: "unloaded c" in server.log)
            left = [model["expires_in"] for model in server.call("/api/ps")[1]["models"]]
            self.assertEqual(left[0], None)
            self.assertAlmostEqual(left[1], 5400, delta=120)
            status, answer = server.call("/api/chat", {"model": "a", "keep_alive": "soon"})
            self.assertEqual(status, 400)
            self.assertIn("'keep_alive' must be", answer["error"])

    def test_a_single_model_sleeps_and_wakes_under_any_name(self):
        with Server("-c", "512", "--temp", "0", "--sleep-idle-seconds", "0") as server:
            wait_until(lambda: "unloaded" in server.log)
            self.assertEqual(ask(server, "any"), "Hello,")

    def test_a_model_whose_file_changes_is_loaded_again(self):
        folder = SCRATCH / "changing"
        folder.mkdir()
        with Server("--models-dir", folder, "-c", "512", "--temp", "0", model=None) as server:
            self.assertEqual(server.call("/api/tags")[1], {"models": []})
            shutil.copy(FOLDER / "a.gguf", folder / "late.gguf")
            self.assertEqual(ask(server, "late"), NAMES["a"])
            scripted_model.write(folder / "late.gguf")
            body = {"model": "late", "messages": [{"role": "user", "content": "x"}]}
            wait_until(lambda: "Hello" in json.dumps(server.call("/api/chat", body | LIMITS)[1]))

    def test_ps_asks_the_server(self):
        with pool("--api-key", "secret") as server:
            server.call("/api/generate", {"model": "b"}, authorization="Bearer secret")

            def ps(*flags):
                command = [BUILD / "bin/host", "ps", "--port", str(server.port), *flags]
                return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)

            self.assertRegex(ps("--api-key", "secret").stdout, r"\nb +\S+ MiB +cpu\S* +512 +0 ")
            self.assertIn("--api-key", ps().stderr)


if __name__ == "__main__":
    unittest.main()
