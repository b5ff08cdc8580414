import random
from collections import Counter

import pytest
import tiny

from trueup.data.formats.load import read_examples
from trueup.data.splits import split_of
from trueup.stages.label import preference_pairs


def test_labels_follow_the_scorer_and_leave_test_prompts_alone(chain):
    examples, dropped = read_examples(chain / "label" / "pairs.jsonl", "preference")
    assert not dropped and len(examples) == tiny.manifest(chain / "label")["metrics"]["pairs"]
    assert all([answer.startswith("The") for answer in e.answers] == [True, False] for e in examples)
    assert {split_of(example, 0.1) for example in examples} == {"train", "selection"}


def test_ties_are_left_out_and_flips_are_counted():
    counts = Counter()
    assert preference_pairs({"a": 0, "b": 1, "c": 0}, 0, random.Random(0), counts) == [("b", "a"), ("b", "c")]
    pairs = preference_pairs({f"{n:03}": n for n in range(100)}, 0.1, random.Random(0), counts)
    flipped = sum(chosen < rejected for chosen, rejected in pairs)
    assert counts == {"pairs tied": 1, "pairs flipped": flipped}
    assert flipped / len(pairs) == pytest.approx(0.1, abs=0.015)


def test_a_scorer_without_preferences_stops_the_run(chain, files, tmp_path, capsys):
    settings = [
        f"model={chain}/sft",
        f"label.data={files}/chats.jsonl",
        f"label.scorer={files}/rewards.py:constant",
    ]
    assert tiny.trueup("label", *settings, "label.prompts=5", "--out", tmp_path) == 2
    assert "preferred no answer" in capsys.readouterr().err
