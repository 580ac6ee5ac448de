"""llama.cpp's command lines: the whole table of options, and what the honoured ones do."""

import json
import re
import subprocess
import unittest
from pathlib import Path

import scripted_model
from harness import BUILD, ENVIRONMENT, SCRATCH, SCRIPTED, Server, serve_command
from scripted_model import token_id

HI = {"messages": [{"role": "user", "content": "x"}]}


def host(*arguments, environment=None, text=""):
    return subprocess.run(
        [BUILD / "bin/host", *arguments],
        env=ENVIRONMENT | (environment or {}),
        input=text,
        capture_output=True,
        text=True,
        timeout=120,
    )


def command(name, *flags, model=SCRIPTED, **options):
    fixed = ["--plugin-dir", SCRATCH, "-t", "1", "-c", "256", "--temp", "0"]
    return host(name, *(["-m", model] if model else []), *fixed, *flags, **options)


def document(name, *flags, **options):
    result = command(name, "--json", *flags, **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def spelled(tokens):
    return b"".join(scripted_model.TOKENS[token] for token in tokens).decode().replace("▁", " ")


TABLE = json.loads(host("llama-options", "--json").stdout)


def rows(fate, name):
    return [row for row in TABLE if row["fate"] == fate and name in row["commands"]]


def words(row, value):
    """The option under each of its names."""
    return [word for name in row["names"] for word in ([name, value] if row["value"] else [name])]


class Table(unittest.TestCase):
    def test_each_honoured_option_is_in_the_help_of_its_commands(self):
        for name in ("run", "chat", "serve", "bench", "perplexity"):
            listed = set(re.findall(r"(?<= )-[\w-]+", host(name, "--help").stdout))
            wanted = {option for row in rows("honoured", name) for option in row["names"]}
            self.assertEqual(wanted - listed, set(), name)

    def test_accepted_options_and_harmless_values_change_nothing(self):
        def flags(name):
            accepted = [words(row, "1") for row in rows("accepted", name)]
            off = [words(row, value) for row in rows("refused", name) for value in row["harmless"]]
            return [word for option in accepted + off for word in option]

        self.assertEqual(document("run", "-p", "1", "-n", "2", *flags("run"))["text"], " one two")
        chat_flags = [
            word for word in flags("chat") if word not in ("-no-cnv", "--no-conversation")
        ]
        self.assertEqual(document("chat", "-p", "x", *chat_flags)["text"], "Hello, world!")
        with Server("--temp", "0", "-c", "256", *flags("serve")) as server:
            answer = server.call("/v1/chat/completions", HI)[1]
            self.assertEqual(answer["choices"][0]["message"]["content"], "Hello, world!")

    def test_each_refused_option_and_variable_names_an_alternative(self):
        for name in ("run", "chat", "serve"):
            refused = rows("refused", name)
            for flags, environment, origins in (
                ([w for row in refused for w in words(row, "7")], {}, "names"),
                (
                    [],
                    {row["variables"][0]: "on" for row in refused if row["variables"]},
                    "variables",
                ),
            ):
                result = command(name, *flags, environment=environment)
                self.assertEqual(result.returncode, 2)
                for row in refused:
                    self.assertIn("; ", row["note"])
                    if row[origins]:
                        self.assertIn(f"{row[origins][0]}: {row['note']}", result.stderr)

    def test_the_manual_has_the_table(self):
        page = (Path(__file__).parents[2] / "docs/llama-cpp.md").read_text()
        self.assertTrue(page.endswith(host("llama-options").stdout), "see that page's comment")

    def test_all_mistakes_come_at_once_and_no_suggestion_has_another_meaning(self):
        flags = ["-nq", "4", "--top-a", "-1", "--no-mlock", "--repeat-penality", "1", "--port", "1"]
        lines = command("run", *flags).stderr.splitlines()
        self.assertEqual(len(lines), 5)
        self.assertEqual(sum("did you mean" in line for line in lines), 1)
        self.assertIn("did you mean --repeat-penalty?", lines[3])
        self.assertIn("an option of `backplane serve`", lines[4])


class Honoured(unittest.TestCase):
    def test_lines_from_model_cards(self):
        line = (
            "-fa --threads -1 -ub 512 -ngl 99 -sm none -ctk q8_0 --no-warmup --color -e --jinja "
            "--repeat_penalty 1.0 --presence-penalty 0 --top-k -1 --min-p 0.01 --prio 2 "
            "--samplers top_k;top_p;min_p;temperature;dry;typ_p;xtc --offline -no-cnv -n 2 -p 1"
        )
        for name in ("run", "chat"):
            self.assertEqual(document(name, *line.split(), "-t", "1")["text"], " one two")

    def test_an_option_of_conversations_makes_run_a_chat(self):
        prompt = spelled(document("run", "-st", "-sys", "S", "-p", "x")["prompt_tokens"])
        self.assertEqual(prompt, "<s><|system|>S<|end|><|user|>x<|end|><|assistant|>")
        self.assertEqual(
            command("run", "-cnv", "-p", "x", text="y\n").stdout, "Hello, world!\n" * 2
        )
        self.assertEqual(command("chat", "-st", text="x\ny\n").stdout, "Hello, world!\n")

    def test_options_that_are_commands_here(self):
        self.assertIn('"abi"', host("serve", "--version", "--json").stdout)
        self.assertIn("cpu", command("chat", "--list-devices").stdout)

    def test_escapes(self):
        def prompt(*flags):
            return spelled(document("run", "-n", "1", *flags)["prompt_tokens"][1:])

        text = r"a\nb\t\x41\\n\q\'\x4"
        self.assertEqual(prompt("-p", text), "a\nb\tA\\n\\q'\\x4")
        self.assertEqual(prompt("--no-escape", "-e", "-p", r"\n"), "\n")
        self.assertEqual(prompt("-p", text, "--no-escape"), text)
        (SCRATCH / "prompt").write_text(text)
        self.assertEqual(prompt("-f", SCRATCH / "prompt"), text)
        self.assertEqual(document("run", "-p", "1", "-r", r"\x74wo")["text"], " one ")

    def test_a_variable_gives_way_to_an_argument(self):
        variables = {"LLAMA_ARG_N_PREDICT": "1", "LLAMA_ARG_MODEL": str(SCRIPTED)}
        variables |= {"LLAMA_ARG_JINJA": "1", "LLAMA_ARG_NO_MMAP": "1", "LLAMA_ARG_DEVICE": ""}
        self.assertEqual(
            document("run", "-p", "1", model=None, environment=variables)["text"], " one"
        )
        variables |= {"LLAMA_ARG_JINJA": "0", "LLAMA_ARG_HF_REPO": "owner/repository"}
        answer = document("run", "-p", "1", "-n", "2", "--jinja", environment=variables)
        self.assertEqual(answer["text"], " one two")
        self.assertIn("LLAMA_ARG_JINJA: ", command("run", "-p", "1", environment=variables).stderr)

    def test_sampling(self):
        def text(*flags):
            return document("run", "-p", "1", "-n", "6", *flags)["text"]

        three = token_id(" three")
        self.assertEqual(text("-l", f"{three}-inf"), " one two four one two four")
        self.assertEqual(text("-l", f"{three}-0.5"), " one two three one two three")
        for penalty in ("--presence-penalty", "--frequency-penalty"):
            self.assertEqual(text(penalty, "2"), " one two three one two four")
            self.assertEqual(text(penalty, "2", "--sampler-seq", "t"), " one two three" * 2)
        self.assertIn("no token 9999", command("run", "-p", "1", "-l", "9999+1").stderr)
        self.assertEqual(
            command("run", "-p", "1", "-n", "1", "--no-display-prompt").stdout, " one\n"
        )

    def test_metadata(self):
        keys = "tokenizer.ggml.add_bos_token=bool:false,general.name=str:a,b"
        self.assertEqual(
            len(document("run", "-p", "1", "-n", "1", "--override-kv", keys)["prompt_tokens"]), 1
        )
        short = ["-p", "1", "-n", "1", "-c", "0", "--override-kv", "llama.context_length=int:64"]
        self.assertRegex(command("run", *short).stderr, r"context\D*64\b")
        yarn = ["--rope-scaling", "yarn", "--rope-scale", "4"]
        self.assertRegex(command("run", *short, *yarn).stderr, r"context\D*256\b")

    def test_templates_by_name(self):
        # These are the formats that the models' makers publish.
        for name, wanted in {
            "chatml": "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nx<|im_end|>\n"
            "<|im_start|>assistant\n",
            "gemma": "<start_of_turn>user\nS\n\nx<end_of_turn>\n<start_of_turn>model\n",
            "llama2-sys": "[INST] <<SYS>>\nS\n<</SYS>>\n\nx [/INST]",
            "{{ messages[1].content }}!": "x!",
        }.items():
            answer = document("chat", "--chat-template", name, "-sys", "S", "-p", "x", "-n", "1")
            self.assertEqual(spelled(answer["prompt_tokens"]), "<s>" + wanted)
        self.assertIn("--chat-template-file", command("chat", "--chat-template", "other").stderr)

    def test_reasoning(self):
        def parts(*flags):
            answer = document("chat", "-p", "x", *flags)
            return answer["reasoning_content"], answer["text"]

        thinks = ["--chat-template-kwargs", '{"enable_thinking": true}']
        self.assertEqual(parts(*thinks), ("hmm", "Hello, world!"))
        self.assertEqual(parts(*thinks, "--reasoning-budget", "0"), ("", "Hello, world!"))
        inline = [*thinks, "--reasoning-format", "none"]
        self.assertEqual(parts(*inline), ("", "hmm</think>Hello, world!"))
        with Server("--temp", "0", "-c", "256", *inline) as server:
            message = server.call("/v1/chat/completions", HI)[1]["choices"][0]["message"]
            self.assertEqual(message["content"], "hmm</think>Hello, world!")

    def test_the_log(self):
        log = SCRATCH / "log"
        self.assertEqual(command("run", "-p", "1", "-n", "1", "--log-disable").stderr, "")
        self.assertEqual(
            command("run", "-p", "1", "-n", "1", "--log-file", log).stderr, log.read_text()
        )

    def test_a_server_that_was_given_a_key_never_starts_open(self):
        (SCRATCH / "keys").write_text("two\n")
        for flags, environment in (
            (["--api_key", "one,two"], {}),
            ([], {"LLAMA_API_KEY": "one,two"}),
            ([], {"LLAMA_API_KEY": "one", "BACKPLANE_API_KEY": "two"}),
            ([], {"LLAMA_ARG_API_KEY": "two"}),
            ([], {"LLAMA_ARG_API_KEY_FILE": str(SCRATCH / "keys")}),
        ):
            with Server("-c", "256", *flags, environment=environment) as server:
                self.assertEqual(server.call("/v1/models")[0], 401)
                self.assertEqual(server.call("/v1/models", authorization="Bearer two")[0], 200)
        for variable in ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"):
            for value in ("", ","):
                result = host(*serve_command()[1:], environment={variable: value})
                self.assertNotEqual(result.returncode, 0)


class Terminal(unittest.TestCase):
    def test_piped_text_joins_the_message(self):
        prompt = spelled(document("chat", "-p", "Sum up", text="a\nb\n")["prompt_tokens"])
        self.assertEqual(prompt, "<s><|user|>a\nb\n\nSum up<|end|><|assistant|>")

    def test_an_answer_has_its_speed_and_a_mark_where_it_was_cut(self):
        self.assertRegex(
            command("chat", "-p", "x", "-n", "2").stderr, r"\[cut after 2.*\n.* 2 generated at "
        )
        self.assertNotRegex(command("chat", "-p", "x", "--no-show-timings").stderr, "cut|generated")

    def test_json_stops_when_it_cannot_write(self):
        with Path("/dev/full").open("w") as full:
            arguments = [BUILD / "bin/host", "chat", SCRIPTED, "--plugin-dir", SCRATCH, "-c", "256"]
            result = subprocess.run(
                [*arguments, "-t", "1", "-v", "--json"],
                env=ENVIRONMENT,
                input=b"x\n" * 9,
                stdout=full,
                stderr=subprocess.PIPE,
            )
        self.assertEqual((result.returncode, result.stderr.count(b"generated")), (1, 0))

    def test_run_suggests_chat_where_the_model_writes_nothing(self):
        self.assertIn("backplane chat", command("run", "-p", "!").stderr)
        self.assertNotIn("backplane chat", command("run", "-p", "$").stderr)


if __name__ == "__main__":
    unittest.main()
