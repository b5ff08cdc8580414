from dataclasses import replace

import numpy as np
import pytest
import tiny

from trueup.configs.scorers import terms_of
from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.on_policy import OnPolicyTrainer
from trueup.stages.engine.scorers.loading import open_scorer
from trueup.stages.engine.statistics import ci_half_width


@pytest.fixture
def context(files, tmp_path):
    keys = {"ppo__reward": f"{files}/rewards.py:short", "ppo__data": f"{files}/few.jsonl"}
    return AlignmentContext.load(tiny.job(tmp_path, "ppo", model=str(tiny.save(tmp_path / "model")), **keys))


def test_the_guard_reads_and_writes_the_field_names_of_earlier_checkpoints(context):
    stored = {
        "checks": [{"step": 6}],
        "peak": [0.5],
        "strikes": 1,
        "stopped": "a reason",
        "kept_step": 6,
        "kept": context.policy.trained_weights,
        "sound_step": 8,
        "sound": {},
    }
    guard = Guard(context, steps=64, answer_count=1024)
    guard.load_state_dict(stored)
    assert {name: guard.state_dict()[name] for name in stored} == stored
    reported = {"stopped": "a reason", "kept_step": 6, "checks": [{"step": 6}], "recoveries": []}
    assert guard.restore_best_policy(10) == reported


def checked(context, monkeypatch, texts_by_check):
    """Run a guard on a policy that gives these answers at its checks. Returns its metrics."""

    def answers(texts):
        return [
            {"text": text, "tokens": [hash(word) for word in text.split()], "stopped": True} for text in texts
        ]

    upcoming = iter(texts_by_check)
    monkeypatch.setattr(AlignmentContext, "sample", lambda *_: answers(LONG))
    monkeypatch.setattr(
        AlignmentContext, "sample_with_kl", lambda *_: (answers(next(upcoming)), np.zeros(64))
    )
    guard = Guard(context, steps=4, answer_count=1024)
    guard.record_baseline()
    assert all(guard.approve_policy(step, lambda _: None) for step in range(4))
    return guard.restore_best_policy(4)


LONG = [" ".join(f"w{number}x{place}" for place in range(40)) for number in range(64)]
SHORT = [" ".join(text.split()[:5]) for text in LONG]


def with_empty(count):
    return ["..."] * count + SHORT[count:]


def test_short_answers_are_no_collapse_when_a_function_asks_for_them_but_silence_is(context, monkeypatch):
    metrics = checked(context, monkeypatch, [SHORT] * 4)
    assert metrics["kept_step"] == 4 and not metrics["recoveries"]
    metrics = checked(context, monkeypatch, [SHORT, with_empty(20), with_empty(24), with_empty(24)])
    assert (
        metrics["kept_step"] == 1
        and "empty answers went from 0% to 38%" in metrics["recoveries"][0]["reason"]
    )


def test_a_fault_that_eases_by_itself_costs_nothing(context, monkeypatch):
    metrics = checked(context, monkeypatch, [with_empty(24), with_empty(16), SHORT, SHORT])
    assert ["fault" in check for check in metrics["checks"]] == [True, True, False, False]
    assert metrics["kept_step"] == 4 and not metrics["recoveries"]


@pytest.mark.parametrize(
    ("reward", "judge", "harmless"),
    [("long", None, False), ("long", "english", True), ("bonus", None, True)],
)
def test_longer_answers_need_a_judge_or_a_check_against_the_record(context, files, reward, judge, harmless):
    names = {"reward": reward, "judge": judge}
    scorers = {
        role: open_scorer(terms_of(f"{files}/rewards.py:{name}")) for role, name in names.items() if name
    }
    context = replace(context, scorers=scorers)
    assert ("longer" in context.harmless_changes(reward_rose=True, judge_confirms=True)) == harmless
    assert "longer" not in context.harmless_changes(reward_rose=False, judge_confirms=False)


def test_the_controls_file_keeps_the_layout_of_earlier_checkpoints(context):
    stored = [0.07, 64, {"count": 64, "mean": 1.5, "squares": 256.0}]
    trainer = OnPolicyTrainer(context)
    trainer.load_state_dict(stored)
    assert trainer.state_dict() == stored
    assert trainer.kl_controller.kl_coef == 0.07
    assert trainer.reward_normalizer.statistics.normalize([3.5]).tolist() == [1]


def test_copies_within_a_group_do_not_narrow_an_interval():
    values = [0.0, 1.0] * 5
    assert ci_half_width([[value] for value in values]) == pytest.approx(2.262 / 6, rel=0.01)
    assert ci_half_width([[value] * 6 for value in values]) == pytest.approx(2.262 / 6, rel=0.01)
