"""Run folders of earlier releases, whose fingerprints have fewer inputs."""

import hashlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import tiny

from trueup.configs.schema import is_legacy_value
from trueup.pipeline.inspect.status import survey
from trueup.pipeline.run import upgrade
from trueup.pipeline.run.plan import decide, plan_steps
from trueup.pipeline.run.resolve import resolve
from trueup.pipeline.run.run_folder import finished_stages, shelve

SKIPPED = dict.fromkeys(tiny.CHAIN, "skip: up to date")


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(tiny.OLD_RUNS / "format-1", tmp_path / "old")


def decisions(run, *overrides):
    """The plan alone, without the checks and estimates of a dry run."""
    recipe, _ = resolve(list(overrides), run)
    steps = plan_steps(recipe, run, list(tiny.CHAIN), upgrade.Adoptions(recipe, run, deciding=True).adopt)
    return {step.stage: decide(step, run, None)[1] for step in steps}


def test_a_real_run_decides_once_and_inspect_never(old, monkeypatch):
    asked = mock.Mock(return_value=None)
    monkeypatch.setattr(upgrade, "why_outdated", asked)
    manifests = finished_stages(old)
    assert {item.state for item in survey(old)} == {"finished"}
    assert not asked.called
    assert tiny.trueup("run", "--dry-run", "--out", old) == 0
    assert not (old / upgrade.ADOPTIONS).exists()
    for _ in range(2):
        assert tiny.trueup("run", "--out", old) == 0
    assert [call.args[1] for call in asked.call_args_list] == [*tiny.CHAIN, *tiny.CHAIN]
    assert finished_stages(old) == manifests
    assert all(map(upgrade.is_from_earlier_release, manifests.values()))


def test_results_come_from_the_history_and_from_another_run(old, tmp_path, monkeypatch):
    asked = mock.Mock(return_value=None)
    monkeypatch.setattr(upgrade, "why_outdated", asked)
    manifests = finished_stages(old)
    for stage in reversed(tiny.CHAIN[1:]):
        shelve(old, stage)
    assert tiny.trueup("run", "--from", old, "--out", tmp_path / "copy") == 0
    assert finished_stages(tmp_path / "copy") == manifests
    assert not (old / upgrade.ADOPTIONS).exists()
    _, stage, _, start, data = asked.call_args_list[3].args
    assert stage == "reward"
    assert Path(start).parent == Path(data[0].path).parents[1] == old / ".history"
    assert tiny.trueup("run", "--out", old) == 0
    assert finished_stages(old) == manifests


def test_an_outdated_stage_reruns_with_those_built_on_it(old, monkeypatch, capsys):
    monkeypatch.setattr(
        upgrade, "why_outdated", lambda _, stage, *__: "new rules" if stage == "reward" else None
    )
    assert decisions(old) == SKIPPED | {"reward": "run: new rules", "ppo": "run: reward changed"}
    assert tiny.trueup("reward", "--out", old) == 0
    assert "run: new rules" in capsys.readouterr().err
    assert sorted(path.name.split("-")[0] for path in (old / ".history").iterdir()) == ["ppo", "reward"]
    assert not upgrade.is_from_earlier_release(tiny.manifest(old / "reward"))
    assert decisions(old)["reward"] == "skip: up to date"


@pytest.mark.parametrize("adopted", [False, True])
def test_another_extension_reruns_an_old_stage(old, adopted):
    if adopted:
        assert tiny.trueup("run", "--out", old) == 0
    renamed = shutil.copy(old / "inputs" / "chats.jsonl", old / "inputs" / "chats.txt")
    assert decisions(old, f"sft.data={renamed}")["sft"] == "run: the extension of sft.data changed"
    assert decisions(old) == SKIPPED


def test_after_adoption_an_edited_import_reruns_an_old_stage(old, monkeypatch):
    assert tiny.trueup("run", "--out", old) == 0
    # The fixture's scorer imports nothing, and cannot be given an import under its old fingerprint.
    with monkeypatch.context() as patch:
        patch.setattr("trueup.pipeline.run.fingerprints.imports_hash", lambda _: "edited")
        assert decisions(old)["label"] == "run: a module that label.scorer imports changed"
        assert survey(old / "label")[0].state == "stale: a module that label.scorer imports changed"
    assert decisions(old) == SKIPPED


def test_an_old_result_whose_user_had_set_a_key_to_its_legacy_value_is_reused(old):
    # This is how releases before 0.4 recorded a run with these two settings.
    manifest = tiny.manifest(old / "ppo")
    manifest["inputs"] |= {"ppo.guard": True, "ppo.best_of": 4}
    content = json.dumps(["ppo", manifest["inputs"], manifest["parents"]], sort_keys=True)
    manifest["fingerprint"] = hashlib.sha256(content.encode()).hexdigest()
    (old / "ppo" / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")

    assert decisions(old, "ppo.guard=true", "ppo.best_of=4") == SKIPPED
    assert decisions(old) == SKIPPED
    assert {item.state for item in survey(old)} == {"finished"}
    assert decisions(old, "ppo.guard=false")["ppo"] == "run: ppo.guard changed from True to False"
    shelve(old, "ppo")
    assert decisions(old)["ppo"] == "skip: restored from .history"


def test_results_and_checkpoints_of_release_0_4_with_such_keys_are_reused(old, tmp_path, monkeypatch, capsys):
    def was_left_out(key, value):
        """Release 0.4 counted every key that the user had set."""
        return is_legacy_value(key, value) and key not in ("reward.epochs", "ppo.guard")

    with monkeypatch.context() as patch:
        patch.setattr("trueup.pipeline.run.plan.is_legacy_value", was_left_out)
        assert tiny.trueup("reward", "reward.epochs=1", "reward.steps=3", "--out", old) == 0
        assert tiny.stopped(1, "ppo", "ppo.guard=true", "ppo.steps=2", "--out", old) == 143
    reward = tiny.manifest(old / "reward")
    assert reward["inputs"]["reward.epochs"] == 1

    capsys.readouterr()
    assert tiny.trueup("run", "--out", old) == 0
    assert "going on from step" in capsys.readouterr().err
    assert tiny.manifest(old / "reward") == reward
    assert decisions(old) == SKIPPED
    assert tiny.trueup("run", "--from", old, "--out", tmp_path / "copy") == 0
    assert finished_stages(tmp_path / "copy") == finished_stages(old)


def test_a_null_in_an_old_manifest_reads_as_the_value_that_was_used(old):
    manifest = tiny.manifest(old / "pretrain")
    manifest["config"] |= {"deduplicate": None, "architecture": None}
    (old / "pretrain" / "manifest.json").write_text(json.dumps(manifest), encoding="utf-8")
    config = finished_stages(old)["pretrain"]["config"]
    assert config["deduplicate"] is True
    assert config["architecture"] is None  # it continued a given model


def test_nothing_new_is_trained_under_an_old_fingerprint(old):
    assert tiny.trueup("run", "--out", old) == 0
    shutil.rmtree(old / "ppo")
    assert tiny.trueup("run", "--out", old) == 0
    assert not upgrade.is_from_earlier_release(tiny.manifest(old / "ppo"))
