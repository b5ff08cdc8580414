"""The words for a result, from its metrics."""

import pytest
import tiny

from trueup.pipeline.run.guard_text import guard_lines
from trueup.pipeline.run.headline import headline, outcome
from trueup.pipeline.run.reward_findings import reward_model_faults


@pytest.fixture
def ppo(chain):
    """The manifest of a clear gain, in which nothing got worse."""
    manifest = tiny.manifest(chain / "ppo")
    metrics = manifest["metrics"]
    metrics |= {f"{name}_win_interval": [0.6, 0.9] for name in ("judge", "judge_greedy", "reward")}
    metrics |= {"slices": [], "changes_of_form": [], "kept_step": metrics["steps"], "recoveries": []}
    return manifest


def test_a_gain_is_better_only_by_an_independent_judge(ppo):
    assert outcome(ppo) == "better" and "label.scorer" in headline(ppo).who_judged
    ppo["metrics"]["judge_in_reward"] = True
    assert "not independent" in headline(ppo).who_judged
    del ppo["metrics"]["ppo_judge"]
    assert outcome(ppo) == "the reward rose; not checked independently"
    assert "better" not in " ".join(headline(ppo)) and "ppo.judge" in headline(ppo).next_step


WORSE_SLICE = {
    "slice": "Korean prompts",
    "decoding": "greedy",
    "prompts": 48,
    "scores": [1, 0.64],
    "worse": True,
}


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({"slices": [WORSE_SLICE]}, "worse on Korean prompts (greedy score 1.00 to 0.64)"),
        ({"judge_greedy_win_interval": [0.1, 0.4]}, "its greedy answers are worse"),
        ({"changes_of_form": ["it repeats itself"]}, "it repeats itself"),
    ],
)
def test_what_got_worse_is_in_the_first_sentence(ppo, metrics, words):
    ppo["metrics"] |= metrics
    assert outcome(ppo) == "mixed" and words in headline(ppo).what_changed


@pytest.mark.parametrize(
    ("metrics", "last_line"),
    [
        (
            {"kept_step": 0, "checks": [{"step": 9, "fault": "X"}]},
            "kept the SFT model, because no later check",
        ),
        (
            {"kept_step": 4, "checks": [{"step": 9, "doubt": "X"}]},
            "kept step 4, because no later check passed",
        ),
        ({"kept_step": 8, "checks": [{"step": 8}], "stopped": "X"}, "kept step 8, the last that was checked"),
        ({"kept_step": 9, "recoveries": [{"step": 4, "back_to": 0, "reason": "X"}]}, "kept the last step"),
    ],
)
def test_the_guard_says_which_model_it_kept_and_why(metrics, last_line):
    lines = guard_lines({"steps": 9, "stopped": None} | metrics)
    assert lines[-1].startswith(last_line) and "X" in "".join(lines)


def probe(accuracy, trained):
    return {"accuracy": accuracy, "accuracy_margin": 0.08, "trained": trained}


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({}, None),
        ({"ngram_accuracy": 0.85}, "undertrained"),
        ({"cyclic_triples": 240}, "as if 40% of the labels were wrong"),
        ({"corruptions": {"doubled": probe(0.57, trained=True)}}, "its doubled form only 57% of the time"),
        ({"corruptions": {"stuttering": probe(0.2, trained=False)}}, "its stuttering form only 20%"),
        # A reward model for style is right not to care about these.
        (
            {"corruptions": {"off_topic": probe(0.5, trained=True), "shuffled": probe(0.5, trained=False)}},
            None,
        ),
    ],
)
def test_a_reward_models_fault_is_named_with_a_remedy(chain, metrics, words):
    manifest = tiny.manifest(chain / "reward")
    manifest["metrics"] |= {"accuracy": 0.7, "accuracy_margin": 0.03, "longer_wins_accuracy": 0.55}
    manifest["metrics"] |= {"ngram_accuracy": 0.7, "labelled_triples": 1000, "cyclic_triples": 90}
    manifest["metrics"] |= {"corruptions": {}} | metrics
    faults = reward_model_faults(manifest)
    assert [words in fault.description and bool(fault.remedies) for fault in faults] == [True] * bool(words)
