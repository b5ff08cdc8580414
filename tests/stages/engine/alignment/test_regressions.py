"""What the verdict finds in given answers and scores."""

import numpy as np
import pytest
from tiny import user

from trueup.data.prompts import Prompt
from trueup.stages.engine.alignment.regressions import (
    Comparison,
    changes_of_form,
    measure_slices,
    worst_regressions,
)
from trueup.stages.engine.alignment.slices import slice_prompts


def prompt(number, korean):
    turns = [user(f"여우 {number}는 무슨 색이야?" if korean else f"What colour is fox {number}?")]
    record = {"Topic": "abcd"[number % 4]}
    return Prompt(turns, turns, np.zeros(5 + number % 3), record, f"{'xy'[number // 2 % 2]}.jsonl")


def answers(texts):
    return [
        {"text": text, "tokens": [hash(word) for word in text.split()], "stopped": True} for text in texts
    ]


PROMPTS = [prompt(number, korean=number >= 90) for number in range(120)]
RIGHT = [
    f"Fox {number} is red." if number < 90 else f"여우 {number}는 빨간색이에요." for number in range(120)
]


def comparison(gains=0.0, texts=RIGHT):
    return Comparison(
        answers(RIGHT), answers(texts), {"judge": np.stack([np.zeros(120), np.zeros(120) + gains])}
    )


def worse_slices(sampled_gains, greedy_gains):
    comparisons = {"sampled": comparison(sampled_gains), "greedy": comparison(greedy_gains)}
    rows = measure_slices(PROMPTS, slice_prompts(PROMPTS, "topic"), comparisons, "judge")
    return {(row["slice"], row["decoding"]) for row in rows if row["worse"]}


def test_prompts_are_sliced_by_file_column_script_and_length():
    sizes = {title: len(indices) for title, indices in slice_prompts(PROMPTS, "topic").items()}
    assert sizes.items() >= {"prompts from x.jsonl": 60, "prompts whose topic is c": 30}.items()
    assert (
        sizes["Korean prompts"] == 30 and sizes["short Korean prompts"] == sizes["long Korean prompts"] == 10
    )
    assert "Latin-script prompts" not in slice_prompts(PROMPTS[:90], None)  # That would be all of them.


def test_a_loss_in_one_language_is_found_behind_a_gain_in_the_mean():
    gains = np.repeat([1.0, -1.0], [90, 30])
    worse = worse_slices(np.ones(120), gains)
    assert ("Korean prompts", "greedy") in worse
    assert all("Korean" in title and decoding == "greedy" for title, decoding in worse)


def test_many_slices_of_an_unchanged_model_seldom_raise_an_alarm():
    rng = np.random.default_rng(0)
    assert np.mean([bool(worse_slices(*rng.normal(size=(2, 120)))) for _ in range(100)]) <= 0.06


def test_the_worst_regressions_are_falls_and_name_each_prompt_once():
    gains = np.zeros(120)
    gains[[7, 100]] = -1, -2
    sampled = gains.copy()
    sampled[3] = -5
    worst = worst_regressions(PROMPTS, {"sampled": comparison(sampled), "greedy": comparison(gains)}, "judge")
    assert [(row["decoding"], row["scores"][1]) for row in worst] == [
        ("greedy", -2),
        ("greedy", -1),
        ("sampled", -5),
    ]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda n, text: f"{text} {text}" if n >= 108 else text, "repeat a sentence went from 0% to 10%"),
        (lambda n, text: " ..." if n % 4 == 0 else text, "empty answers went from 0% to 25%"),
        (lambda n, text: "I do not know." if n % 2 else text, "commonest answers went from 2% to 52%"),
        (lambda n, _: f"Fox {n} is red.", "Korean prompts that are answered in another language"),
    ],
)
def test_a_change_of_form_is_named_without_a_judge_even_if_only_greedy_answers_show_it(change, words):
    changed = comparison(texts=[change(number, text) for number, text in enumerate(RIGHT)])
    found = changes_of_form(PROMPTS, {"sampled": comparison(), "greedy": changed}, ())
    assert any(words in description and description.endswith("when greedy") for description in found)
    assert changes_of_form(PROMPTS, {"sampled": comparison(), "greedy": comparison()}, ()) == []
