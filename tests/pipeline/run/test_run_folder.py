"""What commands leave in a run folder, and what they leave alone."""

import errno
import json
import os
import resource
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import tiny

from trueup.configs.recipe import read_settings
from trueup.pipeline.inspect.status import survey
from trueup.pipeline.run.run_folder import finished_stages


@pytest.fixture
def old(tmp_path):
    """A whole chain whose stages take a moment each."""
    return shutil.copytree(tiny.OLD_RUNS / "format-1", tmp_path / "run")


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize(
    "overrides",
    [
        ["ppo.reward={files}/rewards.py:broken", "label.scorer=null"],  # which would shelve two stages
        ["label.scorer={fussy}:score"],  # label and reward finish with it, and it fails as PPO's judge
    ],
)
def test_a_command_that_fails_on_its_overrides_leaves_the_recipe_and_results(old, files, overrides, capsys):
    fussy = old.parent / "fussy.py"
    tiny.write_lines(
        fussy,
        [
            "from pathlib import Path",
            "def score(chats):",
            "    in_ppo = list(Path(__file__).parent.glob('run/.work/ppo-*'))",
            "    return None if in_ppo else [len(turns[-1]['content']) for turns in chats]",
        ],
    )
    assert tiny.trueup("run", "--out", old) == 0
    recipe, results = (old / "recipe.yaml").read_bytes(), finished_stages(old)
    assert (
        tiny.trueup(
            "run", *(override.format(files=files, fussy=fussy) for override in overrides), "--out", old
        )
        == 2
    )
    assert "Not saved in recipe.yaml: " in capsys.readouterr().err
    assert (old / "recipe.yaml").read_bytes() == recipe
    assert finished_stages(old) == results
    assert [item.state for item in survey(old) if item.finished] == ["finished"] * len(tiny.CHAIN)


@pytest.mark.parametrize("is_new", [False, True])
def test_the_overrides_of_stages_that_finished_are_saved(old, files, tmp_path, is_new):
    run = tmp_path / "new" if is_new else old
    source = ["--from", old] if is_new else []
    assert (
        tiny.trueup("run", "reward.steps=3", f"ppo.reward={files}/rewards.py:broken", *source, "--out", run)
        == 2
    )
    saved = read_settings(run / "recipe.yaml")
    assert saved["reward.steps"] == tiny.manifest(run / "reward")["config"]["steps"] == 3
    assert saved["ppo.reward"] is None


@pytest.mark.parametrize("link", [".history", ".work", ".work/grpo-d1dba05366a9"])
def test_clean_deletes_nothing_through_a_link(tmp_path, link, capsys):
    run = shutil.copytree(tiny.OLD_RUNS / "format-1-branches", tmp_path / "run")
    (run / ".history").mkdir()
    (run / "dpo").rename(run / ".history" / "dpo-0")
    elsewhere = (run / link).rename(tmp_path / "elsewhere")
    (run / link).symlink_to(elsewhere)
    before = listing(elsewhere)
    assert tiny.trueup("clean", run, "--unfinished", "--yes") == 0
    assert listing(elsewhere) == before
    printed = capsys.readouterr().out
    assert f"{run / link} is a link" in printed
    assert "Freed" in printed


def test_files_and_folders_get_their_mode_from_the_umask(old, tmp_path):
    (old / "sft" / "model.safetensors").chmod(0o600)
    outputs = tmp_path / "outputs"
    umask = os.umask(0o027)
    try:
        assert tiny.stopped(1, "run", "ppo.steps=2", "--from", old, "--out", outputs / "run") == 143
        (checkpoint,) = (outputs / "run").glob(".work/*/checkpoint-*")
        assert tiny.trueup("export", checkpoint, "--format", "hf", "--to", outputs / "hf") == 0
        assert {path.stat().st_mode & 0o777 for path in checkpoint.iterdir()} == {0o640}
        assert tiny.trueup("run", "--out", outputs / "run") == 0
    finally:
        os.umask(umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in outputs.rglob("*")}
    assert modes == {(True, 0o750), (False, 0o640)}
    adapter = json.loads((outputs / "run" / "ppo" / "adapter" / "adapter_config.json").read_bytes())
    assert adapter["base_model_name_or_path"] == "sft"


def test_inspect_writes_nothing(tmp_path, monkeypatch, capsys):
    run = shutil.copytree(tiny.OLD_RUNS / "format-1-branches", tmp_path / "run")
    (run / ".lock").touch()
    os.utime(run / ".lock", (0, 0))
    monkeypatch.setenv("TRUEUP_CACHE", str(tmp_path / "cache"))
    before = listing(tmp_path)
    assert tiny.trueup("inspect", run, "--verify", "--json") == 0
    assert listing(tmp_path) == before
    reward = json.loads(capsys.readouterr().out)["stages"]["reward"]
    assert "feedback" in reward["inputs"]
    assert (reward["status"], reward["why"]) == ("finished", None)


@pytest.mark.parametrize(
    ("command", "most_bytes"),
    [
        ("run --out {old}", 0),  # the pin
        ("run --out {old}", 2000),  # the recipe
        ("run --from {old} --out {new}", 6000),
        ("export {old} --format hf --to {new}", 100),
        ("report {old}", 100),
    ],
)
def test_a_full_disk_is_one_message(old, tmp_path, command, most_bytes, capsys):
    words = [word.format(old=old, new=tmp_path / "new") for word in command.split()]
    results = finished_stages(old)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
    try:
        status = tiny.trueup(*words)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert capsys.readouterr().err.count("Error: ") == 1
    assert finished_stages(old) == results
    assert tiny.trueup(*words) == 0


def test_a_full_disk_is_one_message_whichever_library_meets_it(files, monkeypatch, capsys):
    full = Exception(f"{os.strerror(errno.ENOSPC)} (os error 28)")  # as tokenizers raises it
    monkeypatch.setattr("trueup.pipeline.cli.inspect.check_files", mock.Mock(side_effect=full))
    assert tiny.trueup("data", "check", files / "text.txt", "--kind", "text") == 2
    assert "no room left" in capsys.readouterr().err


def test_korean_arguments_and_paths_work_under_the_c_locale(tmp_path):
    scorer = tiny.write_lines(tmp_path / "점수.py", ["def 길이(chats):", "    return [7] * len(chats)"])
    data = tiny.write_jsonl(tmp_path / "대화.jsonl", tiny.chats(1))
    command = [sys.executable, "-m", "trueup.pipeline", "score", f"{scorer}:길이", "--data", data]
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.run(command, env=plain, capture_output=True, check=True).stdout == b"7.0000\n"


def test_an_argument_that_is_no_text_is_one_message(old, capsys):
    assert tiny.trueup("chat", old, "--prompt", os.fsdecode("안녕".encode("cp949"))) == 2
    assert "Set the terminal to UTF-8" in capsys.readouterr().err
