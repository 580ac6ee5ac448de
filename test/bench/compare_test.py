"""The figures that compare.py derives from its measurements."""

import tomllib
import unittest
from dataclasses import replace
from xml.etree import ElementTree

from chart import draw, ratios_in
from compare import (
    HEADINGS,
    HERE,
    MIB,
    Footprint,
    Result,
    Row,
    cells,
    configuration_of,
    footprint_of,
    goal_cell,
    rows_of,
)

FOOTPRINT = Footprint(file=1000 * MIB, weights_per_step=900_000_000, cache_per_token=100_000)


def result(row: Row, ours: float, peer: float, peak_memory: int = 0) -> Result:
    return Result(row, FOOTPRINT, ours, peer, "", peak_memory, bandwidth=20e9)


class CompareTest(unittest.TestCase):
    def test_every_row_has_one_test_and_its_own_name(self) -> None:
        tables = tomllib.loads((HERE / "targets.toml").read_text())
        groups = tables.pop("groups")
        for table in tables.values():
            rows = rows_of(table, groups)
            self.assertEqual(len({row.name for row in rows}), len(rows))
            self.assertTrue(all(bool(row.prompt) != bool(row.generate) for row in rows))
            for row in rows:
                self.assertIn("model_type", configuration_of(row.model))

    def test_a_shape_can_be_cut(self) -> None:
        config = configuration_of("nemotron-3-nano-30b-a3b@6-q4_k_m")
        self.assertEqual(config["num_hidden_layers"], 6)
        self.assertEqual(config["hybrid_override_pattern"], "MEMEM*")

    def test_embeddings_are_read_whole_only_when_tied(self) -> None:
        tensors = [
            {"name": "token_embd.weight", "bytes": 500, "shape": [8, 50]},
            {"name": "blk.0.attn_k.weight", "bytes": 30, "shape": [8, 4]},
            {"name": "blk.0.attn_v.weight", "bytes": 30, "shape": [8, 4]},
        ]
        description = {"tensors": tensors, "metadata": {}}
        self.assertEqual(footprint_of(description, 600), Footprint(600, 560, 16))
        tensors.append({"name": "output.weight", "bytes": 700, "shape": [8, 50]})
        self.assertEqual(footprint_of(description, 1300).weights_per_step, 760)

    def test_a_step_reads_only_the_chosen_experts_and_one_row_for_each_layer(self) -> None:
        tensors = [
            {"name": "per_layer_token_embd.weight", "bytes": 5000},
            {"name": "blk.0.ffn_gate_inp.weight", "bytes": 7},
            {"name": "blk.0.ffn_up_exps.weight", "bytes": 800},
        ]
        metadata = {"m.expert_count": 8, "m.expert_used_count": 2}
        footprint = footprint_of({"tensors": tensors, "metadata": metadata}, 6000)
        self.assertEqual(footprint.weights_per_step, 207)

    def test_a_batch_reads_the_weights_once_and_every_cache(self) -> None:
        row = Row("m", target=1, generate=100, depth=200, sequences=4)
        self.assertEqual(result(row, ours=40, peer=1).bandwidth_share, 0.5)

    def test_only_decoding_may_hold_by_bandwidth(self) -> None:
        decode = Row("m", target=1.5, generate=2)
        self.assertTrue(result(decode, ours=15, peer=10).is_fast_enough)
        self.assertFalse(result(decode, ours=19, peer=19).is_fast_enough)
        self.assertTrue(result(decode, ours=21, peer=21).is_fast_enough)
        self.assertFalse(result(Row("m", target=1.5, prompt=2), ours=99, peer=99).is_fast_enough)

    def test_a_goal_is_measured_against_the_faster_peer(self) -> None:
        alone = result(Row("m", target=1, goal=2, prompt=2), ours=30, peer=10)
        self.assertEqual(goal_cell(alone), "3.00 / 2.00")
        self.assertEqual(goal_cell(replace(alone, second_peer=5)), "3.00 / 2.00")
        self.assertEqual(goal_cell(replace(alone, second_peer=20)), "1.50 / 2.00 **short**")

    def test_the_memory_allowance_is_a_tenth_or_64_mib(self) -> None:
        row = Row("m", target=1, prompt=10)
        self.assertEqual(Footprint(990 * MIB, 0, MIB).memory_bound(row), 1100 * MIB)
        self.assertEqual(Footprint(90 * MIB, 0, MIB).memory_bound(row), 164 * MIB)
        self.assertFalse(result(row, 1, 1, peak_memory=1200 * MIB).is_small_enough)


class ChartTest(unittest.TestCase):
    def test_the_ratios_come_from_the_comparisons_rows_alone(self) -> None:
        row = Row("m", target=1, generate=2)
        rows = [HEADINGS, ["---"] * len(HEADINGS), cells(result(row, 15, 10)), ["other", "1", "2"]]
        lines = ["Prose", *(f"| {' | '.join(each)} |" for each in rows)]
        self.assertEqual(ratios_in(lines), {row.name: 1.5})

    def test_bars_are_in_proportion_and_names_stay_text(self) -> None:
        picture = ElementTree.fromstring(draw({"<a> & b": 2.0, "c": 0.5}))
        _, long, short = (bar.attrib["width"] for bar in picture.findall("{*}rect"))
        self.assertEqual(int(long), 4 * int(short))
        self.assertIn("<a> & b", picture.itertext())


if __name__ == "__main__":
    unittest.main()
