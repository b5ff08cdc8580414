import errno
import io
import multiprocessing
import resource
import shutil
import signal
import sys
import zipfile
from unittest import mock

import pytest
import tiny
import torch
from filelock import FileLock
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trueup.configs.stage_specs import CHAIN
from trueup.stages import sft
from trueup.stages.engine.runtime import checksums


@pytest.fixture(scope="module")
def unbroken(files, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken") / "run"
    assert tiny.trueup("run", files / "brief.yaml", "--out", run) == 0
    assert not list((run / ".work").iterdir())
    return run


@pytest.fixture(scope="module")
def stopped_once(unbroken, tmp_path_factory):
    run = tiny.without(unbroken, tmp_path_factory.mktemp("stopped") / "run", *CHAIN[1:])
    assert tiny.stopped(5, "sft", "checkpoint_minutes=0", "--out", run) == 143
    return run


@pytest.fixture
def stopped_sft(stopped_once, tmp_path):
    """A run whose SFT stage was stopped at step 5, and which saves a checkpoint at every step."""
    return shutil.copytree(stopped_once, tmp_path / "run")


def checkpoints(run):
    return sorted(run.glob(".work/*/checkpoint-*"))


# Each is in its second pass over the data by then, but for label, which makes one.
@pytest.mark.parametrize(
    ("stage", "step"),
    [("pretrain", 24), ("sft", 25), ("label", 100), ("reward", 21), ("ppo", 21), ("dpo", 21), ("grpo", 9)],
)
def test_a_stopped_stage_goes_on_and_ends_exactly_as_an_unbroken_one(unbroken, tmp_path, stage, step, capsys):
    run = tiny.without(unbroken, tmp_path / "run", stage)
    assert tiny.stopped(3, "run", "--out", run, signals=[signal.SIGINT]) == 130
    assert tiny.stopped(step, "run", "--out", run) == 143
    assert "Run the same command" in capsys.readouterr().err and not (run / stage).exists()
    saved = checkpoints(run)[-1]
    assert {path.suffix for path in saved.iterdir()} <= {".safetensors", ".json", ".jsonl"}
    assert not any(zipfile.is_zipfile(path) for path in saved.iterdir())  # as torch's pickles are

    run = run.rename(tmp_path / "moved")
    assert tiny.trueup("run", "--out", run) == 0
    assert f"going on from step {checksums.step_of(saved)}" in capsys.readouterr().err
    assert tiny.outcome(run / stage) == tiny.outcome(unbroken / stage) and not checkpoints(run)


def test_a_chain_killed_inside_each_stage_ends_exactly_as_an_unbroken_one(unbroken, files, tmp_path):
    # A fork server imports the libraries once, and not for every process that is killed.
    context = multiprocessing.get_context("forkserver")
    libraries = ["tiny", "peft", "transformers.models.qwen3.modeling_qwen3"]
    pipeline = ["trueup.pipeline.execution.execute", "trueup.pipeline.preflight.preview"]
    context.set_forkserver_preload([*libraries, *pipeline, *(f"trueup.stages.{stage}" for stage in CHAIN)])
    command = ("run", files / "brief.yaml", "--out", tmp_path)
    for stage in CHAIN:
        # Only the stage that is killed needs a checkpoint at every step, and only its data needs checking.
        process = context.Process(
            target=tiny.trueup, args=(*command, "checkpoint_minutes=0", "--until", stage)
        )
        process.start()
        tiny.wait_for_checkpoint(tmp_path, stage, process.is_alive)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL and not (tmp_path / stage).exists()
        assert tiny.trueup(*command, "--until", stage) == 0
    for stage in CHAIN:
        assert tiny.outcome(tmp_path / stage) == tiny.outcome(unbroken / stage)


def test_what_is_lost_after_the_last_update_is_only_the_measuring(unbroken, tmp_path, monkeypatch, capsys):
    run = tiny.without(unbroken, tmp_path / "run", "ppo")
    with monkeypatch.context() as patch:
        patch.setattr(
            "trueup.stages.engine.training.supervised.save_model", mock.Mock(side_effect=KeyboardInterrupt)
        )
        assert tiny.trueup("run", "--out", run) == 130
    assert tiny.trueup("run", "--out", run) == 0
    assert "-final" in capsys.readouterr().err and tiny.outcome(run / "ppo") == tiny.outcome(unbroken / "ppo")


def test_a_second_ctrl_c_does_not_wait(stopped_sft):
    before = checkpoints(stopped_sft)
    assert tiny.stopped(0, "sft", "--out", stopped_sft, signals=[signal.SIGINT] * 2) == 130
    assert checkpoints(stopped_sft) == before


def test_only_the_last_two_checkpoints_are_kept(stopped_sft):
    assert list(map(checksums.step_of, checkpoints(stopped_sft))) == [4, 5]


@pytest.mark.parametrize("name", ["weights.safetensors", "metrics.jsonl", "progress.json", "hashes.json"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(stopped_sft, unbroken, name, capsys):
    path = checkpoints(stopped_sft)[-1] / name
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    assert tiny.trueup("sft", "--out", stopped_sft) == 0
    printed = capsys.readouterr().err
    assert f"{path} does not match its hash" in printed and "from checkpoint-00000004" in printed
    assert tiny.outcome(stopped_sft / "sft") == tiny.outcome(unbroken / "sft")


@pytest.mark.parametrize("full_at", ["the weights", "the hashes"])
def test_a_full_disk_leaves_the_last_checkpoint_usable(stopped_sft, unbroken, full_at, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, limits = checkpoints(stopped_sft), resource.getrlimit(resource.RLIMIT_FSIZE)
    with monkeypatch.context() as patch:
        if full_at == "the hashes":
            patch.setattr(checksums, "write_checksums", full)
        else:
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            status = tiny.trueup("sft", "--out", stopped_sft)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and f"of step 5, is in {before[-1]}" in capsys.readouterr().err
    assert checkpoints(stopped_sft) == before and tiny.trueup("sft", "--out", stopped_sft) == 0
    assert tiny.outcome(stopped_sft / "sft") == tiny.outcome(unbroken / "sft")


def test_a_non_finite_loss_stops_with_the_last_good_state(stopped_sft, monkeypatch, capsys):
    factors, loss = iter([1, 1, torch.nan]), sft.next_token_loss
    monkeypatch.setattr(sft, "next_token_loss", lambda *call: {"loss": loss(*call)["loss"] * next(factors)})
    assert tiny.trueup("sft", "checkpoint_minutes=60", "--out", stopped_sft) == 2
    last = checkpoints(stopped_sft)[-1]
    assert (
        f"step 8: the loss or its gradient is not finite. The last good state, of step 7, is in {last}"
        in (capsys.readouterr().err)
    )
    assert all(weight.isfinite().all() for weight in load_file(last / "weights.safetensors").values())


@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_a_rate_that_overflows_the_weights_saves_none_of_them(unbroken, tmp_path, stage, capsys):
    run = tiny.without(unbroken, tmp_path / "run", stage)
    assert tiny.trueup(stage, f"{stage}.learning_rate=1e38", "checkpoint_minutes=0", "--out", run) == 2
    assert f"{stage} diverged" in capsys.readouterr().err and not (run / stage).exists()
    for saved in checkpoints(run):
        assert all(weight.isfinite().all() for weight in load_file(saved / "weights.safetensors").values())


def test_trying_another_setting_costs_no_checkpoint(stopped_sft, capsys):
    assert tiny.trueup("sft", "sft.steps=2", "--out", stopped_sft) == 0
    assert tiny.trueup("sft", "sft.steps=40", "--out", stopped_sft) == 0
    assert "going on from step 5" in capsys.readouterr().err


def test_other_files_in_the_folder_are_not_touched(files, tmp_path):
    names = ["notes.txt", ".work/sft/draft.txt", ".history/mine/a.txt", "checkpoint-1/a.txt"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine", encoding="utf-8")
    for steps in (1, 2):
        settings = ("pretrain.steps=1", f"sft.steps={steps}", "--until", "sft")
        assert tiny.trueup("run", files / "brief.yaml", *settings, "--out", tmp_path) == 0
    assert tiny.trueup("clean", tmp_path, "--unfinished", "--yes") == 0
    assert [(tmp_path / name).read_text(encoding="utf-8") for name in names] == ["mine"] * 4


def test_clean_shows_what_it_frees_and_asks_first(stopped_sft, monkeypatch, capsys):
    run = stopped_sft
    for steps in (1, 2):
        assert tiny.trueup("sft", f"sft.steps={steps}", "--out", run) == 0
    assert tiny.stopped(2, "sft", "sft.steps=9", "--out", run) == 143
    before = sorted(run.rglob("*"))
    capsys.readouterr()

    monkeypatch.setattr(sys, "stdin", io.StringIO("y\n"))  # not a terminal, so nobody is there to ask
    assert tiny.trueup("clean", run) == 0
    shown = capsys.readouterr().out
    assert shown.count(".history/sft-") == shown.count(".work/sft-") == 1 and " MB" in shown
    with FileLock(run / ".lock"):
        assert tiny.trueup("clean", run, "--yes") == 2
    assert sorted(run.rglob("*")) == before

    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert tiny.trueup("clean", run) == 0
    assert not list((run / ".history").iterdir()) and (run / "sft" / "model.safetensors").is_file()
    assert list(map(checksums.step_of, checkpoints(run))) == [1, 2]
    assert tiny.trueup("clean", run, "--unfinished", "--yes") == 0 and not checkpoints(run)
    assert tiny.trueup("clean", run.parent) == 2


def test_clean_frees_only_its_own_entries_of_the_cache(files, tmp_path, monkeypatch):
    monkeypatch.setenv("TRUEUP_CACHE", str(tmp_path))
    (tmp_path / "photos").mkdir()
    assert tiny.trueup("data", "check", files / "text.txt", "--kind", "text") == 0
    assert len([path for path in tmp_path.iterdir() if path.is_dir()]) > 1
    assert tiny.trueup("clean", "--cache", "--yes") == 0
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["photos"]


def test_tensorboard_gets_every_step_once_and_no_text(unbroken, tmp_path, capsys):
    run = tiny.without(unbroken, tmp_path / "run", "ppo")
    assert tiny.stopped(6, "run", "track=tensorboard", "--out", run) == 143
    assert tiny.trueup("run", "--out", run) == 0
    (folder,) = (run / "tensorboard").iterdir()
    events, log = EventAccumulator(str(folder)).Reload(), tiny.read_jsonl(run / "ppo" / "metrics.jsonl")
    assert [event.value for event in events.Scalars("reward")] == pytest.approx(
        [line["reward"] for line in log]
    )
    assert not events.Tags()["tensors"]


def test_a_tracker_that_is_not_installed_is_an_error_before_training(files, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert tiny.trueup("run", files / "brief.yaml", "track=wandb", "--out", tmp_path / "run") == 2
    assert "pip install wandb" in capsys.readouterr().err and not (tmp_path / "run").exists()
