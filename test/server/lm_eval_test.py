"""lm-eval scores a multiple-choice task through the server as it does through transformers."""

import json
import os
import subprocess
import unittest
from pathlib import Path

from agent_tools import require
from harness import BUILD, SCRATCH, Server

require("lm_eval", "torch", "transformers")
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
os.environ["HF_DATASETS_CACHE"] = str(SCRATCH / "datasets")

import lm_eval.tasks  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The first choice is the right one. After some of them the model ends the text.
QUESTIONS = {
    "The capital of France is": ["Paris.", "Rome.", "a kind of cheese."],
    "Water freezes at zero degrees": ["Celsius", "Fahrenheit", "of longitude"],
    "Two plus two equals": ["four", "five", "twenty-two"],
    "The opposite of hot is": ["cold", "warm", "loud"],
    "A spider has": ["eight legs.", "six legs.", "two wings."],
    "Der Himmel über München ist": ["blau", "grün", "süß"],
    "The largest planet of the solar system is": ["Jupiter", "Mars", "the Sun"],
    "<|im_start|>user\nSay hi.<|im_end|>\n<|im_start|>assistant\nHi": ["there!", "bye.", "."],
}


def evaluate(model, arguments):
    """Returns the accuracy, and the log-likelihood of each choice with whether it is greedy."""
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS.items()]
    path = SCRATCH / "questions.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    result = lm_eval.simple_evaluate(
        model, arguments, [task], task_manager=manager, bootstrap_iters=0
    )
    scores = [s for sample in result["samples"]["questions"] for s in sample["filtered_resps"]]
    return result["results"]["questions"]["acc,none"], scores


class LmEval(unittest.TestCase):
    def test_both_give_the_same_scores(self):
        pull = [BUILD / "bin/host", "pull", MODEL]
        folder = Path(subprocess.check_output(pull, text=True).strip())
        accuracy, expected = evaluate(
            "hf", {"pretrained": MODEL, "dtype": "float32", "device": "cpu"}
        )
        with Server("-c", "2048", model=folder) as server:
            url = f"{server.url}/v1/completions"
            served = evaluate(
                "local-completions", {"model": MODEL, "base_url": url, "batch_size": 4}
            )

        self.assertEqual(served[0], accuracy)
        self.assertEqual([greedy for _, greedy in served[1]], [greedy for _, greedy in expected])
        # Keys and values are kept in 16 bits.
        worst = max(
            abs(ours[0] - theirs[0]) for ours, theirs in zip(served[1], expected, strict=True)
        )
        print(f"accuracy {accuracy}; {len(expected)} scores differ by at most {worst:.4f}")
        self.assertLess(worst, 0.02)


if __name__ == "__main__":
    unittest.main()
