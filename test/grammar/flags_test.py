"""The flags with which `run` and `chat` take a schema or a grammar."""

import json
import subprocess
import unittest

from harness import BUILD, ENVIRONMENT, SCRATCH, SCRIPTED

SCHEMA = '{"type": "object", "properties": {"é": {"const": [7]}}, "required": ["é"], '
SCHEMA += '"additionalProperties": false}'


def host(command, *flags):
    fixed = ["-m", SCRIPTED, "-p", "hi", "-t", "1", "-n", "200", "-s", "1", "--json"]
    return subprocess.run(
        [BUILD / "bin/host", command, *fixed, "--plugin-dir", SCRATCH, *flags],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        check=False,
    )


def saved(name, text, encoding="utf-8"):
    (SCRATCH / name).write_bytes(text.encode(encoding))
    return SCRATCH / name


class Flags(unittest.TestCase):
    def answer(self, command, *flags):
        result = host(command, *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(json.loads(result.stdout)["stop"], "end")
        return json.loads(result.stdout)["text"]

    def test_each_language(self):
        # Windows' editors save a byte order mark and CR LF.
        gbnf = saved("a.gbnf", 'root ::= "x" y\r\ny ::= "y"{2}\r\n', "utf-8-sig")
        lark = saved("a.LARK", 'start: "l" A\r\nA: "a"~3\r\n', "utf-8-sig")
        schema = saved("a.json", SCHEMA, "utf-8-sig")
        for command in ("run", "chat"):
            self.assertEqual(json.loads(self.answer(command, "--json-schema", SCHEMA)), {"é": [7]})
            self.assertEqual(json.loads(self.answer(command, "-jf", schema)), {"é": [7]})
            self.assertEqual(self.answer(command, "--grammar-file", gbnf), "xyy")
            self.assertEqual(self.answer(command, "--grammar-file", lark), "laaa")
            self.assertEqual(self.answer(command, "--grammar", 'root ::= "g"'), "g")
            self.assertRegex(self.answer(command, "--regex", r"\d{3}"), r"^\d\d\d$")

    def test_mistakes(self):
        for flags, words in (
            (["-j", '{"uniqueItems": true}'], "--json-schema: the JSON Schema, at #/uniqueItems"),
            (["-j", "schema.json"], "--json-schema-file"),
            (["-j", "{}", "--regex", "a"], "only one"),
            (["-j", "{}", "--ignore-eos"], "--ignore-eos"),
            (
                ["--grammar-file", saved("bad.gbnf", "\nroot ::= a")],
                "bad.gbnf: the GBNF grammar, line 2",
            ),
            (["--grammar-file", saved("wide.gbnf", 'root ::= "a"', "utf-16")], "may be UTF-16"),
            (["--grammar-file", SCRATCH / "none.gbnf"], "none.gbnf"),
        ):
            result = host("run", *flags)
            self.assertIn(result.returncode, (1, 2))
            self.assertIn(words, result.stderr)


unittest.main()
