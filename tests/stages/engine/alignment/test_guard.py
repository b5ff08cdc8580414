import pytest
import tiny

from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.on_policy import OnPolicyTrainer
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
    assert guard.state_dict() == stored
    assert guard.restore_best_policy(10) == {"stopped": "a reason", "kept_step": 6, "checks": [{"step": 6}]}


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
