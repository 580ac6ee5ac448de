#!/usr/bin/env python3
"""Time greedy answers with drafts and without, and print a Markdown table.

The drafts come from prompt lookup or, with -md, from that model alone.
Exits with 1 if the tokens differ. Other arguments go to `host chat`, such as `-t 8`. The model
should be a trained one with a chat template.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

SOURCE = Path(__file__).resolve().parent.parent.parent


def questions() -> dict[str, str]:
    """From an answer that mostly repeats its prompt to one that has nothing to repeat."""
    code = (SOURCE / "host/runtime/page_pool.hpp").read_text()
    return {
        "Edit code": f"{code}\nWrite this class again, with `take` renamed to `acquire`.",
        "Summarize": f"{(SOURCE / 'LICENSE').read_text()}\nSummarize this licence.",
        "Tell a story": "Tell a story about a lighthouse keeper.",
    }


def answer(command: Sequence[str]) -> dict[str, Any]:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout))


def speed(answers: Sequence[dict[str, Any]]) -> float:
    return statistics.median(float(each["timings"]["predicted_per_second"]) for each in answers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("-md", "--model-draft")
    parser.add_argument("--host", default=str(SOURCE / "build/bin/host"))
    parser.add_argument("--rounds", type=int, default=3)
    options, others = parser.parse_known_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")

    print("| Task | Without, tokens/s | With | Gain | Tokens | Drafted | Accepted | Same |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    no_lookup = ["--set=speculation.enabled=false"]
    drafts = [*no_lookup, "-md", options.model_draft] if options.model_draft else []
    all_same = True
    for task, question in questions().items():
        command = [options.host, "chat", "-m", options.model, "-p", question, "--json"]
        command += ["--temp", "0", "-n", "256", "-c", "2048", *others]
        turns = [
            (answer(command + no_lookup), answer(command + drafts)) for _ in range(options.rounds)
        ]
        plain, drafting = zip(*turns, strict=True)
        is_same = all(each["tokens"] == plain[0]["tokens"] for each in plain + drafting)
        all_same &= is_same
        timings = drafting[-1]["timings"]
        gain = speed(drafting) / speed(plain) if speed(plain) > 0 else 1
        print(
            f"| {task} | {speed(plain):.1f} | {speed(drafting):.1f} | {gain:.2f} "
            f"| {len(drafting[-1]['tokens'])} | {timings['draft_n']} "
            f"| {timings['draft_n_accepted']} | {'yes' if is_same else 'NO'} |"
        )
    return 0 if all_same else 1


if __name__ == "__main__":
    sys.exit(main())
