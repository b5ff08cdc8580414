import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import tiny

from trueup.pipeline.run.models import find_policy
from trueup.pipeline.run.summary import describe_result

ROOT = tiny.ROOT


def test_one_prompt_is_answered_by_the_runs_last_policy(chain, capsys):
    assert find_policy(str(chain)) == chain / "ppo"
    assert tiny.trueup("chat", chain, "--prompt", "What colour is the owl?", "--temperature", 0) == 0
    assert capsys.readouterr().out.startswith("The ")


@pytest.mark.parametrize("arguments", [("reward",), ("label",), ("gone",), ("sft", "--prompt", "뷁" * 3000)])
def test_what_cannot_be_answered_is_a_mistake(chain, arguments):
    assert tiny.trueup("chat", chain / arguments[0], *arguments[1:]) == 2


def test_inspect_shows_lineage_size_config_and_metrics(chain, capsys):
    assert tiny.trueup("inspect", chain, "--json") == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert tuple(stages) == tiny.CHAIN
    assert stages["ppo"]["parents"] == {name: stages[name]["fingerprint"] for name in ("sft", "reward")}
    assert all(stage["metrics"]["train_seconds"] > 0 and stage["bytes"] > 0 for stage in stages.values())

    accuracy = f"accuracy {stages['reward']['metrics']['accuracy']:.1%}"
    for path in (chain, chain / "reward"):
        assert tiny.trueup("inspect", path) == 0
        shown = capsys.readouterr().out
        assert all(
            word in shown
            for word in (stages["sft"]["fingerprint"][:12], "parameters", "batch_size=16", accuracy)
        )
    assert tiny.trueup("inspect", chain.parent) == 2


@pytest.mark.parametrize(
    ("interval", "verdict"), [([0.49, 0.9], "no gain shown"), ([0.51, 0.9], "better"), ([0.1, 0.49], "worse")]
)
def test_the_summary_claims_no_more_than_the_interval_allows_and_says_who_judged(chain, interval, verdict):
    manifest = tiny.manifest(chain / "ppo")
    manifest["metrics"] |= {"judge_win_interval": interval, "reward_win_interval": interval}
    manifest["metrics"] |= {"slices": [], "changes_of_form": []}
    assert f"by the judge: {verdict}" in describe_result(manifest).splitlines()
    del manifest["metrics"]["ppo_judge"]
    verdict = verdict.replace("better", "the reward rose; not checked independently")
    assert f"by its own training reward: {verdict}" in describe_result(manifest).splitlines()


def test_a_stages_help_lists_its_own_keys(capsys):
    assert tiny.trueup("ppo", "--help") == 0
    shown = capsys.readouterr().out
    assert "ppo.clip=0.2" in shown and "lora.rank=16" in shown and "sft.steps" not in shown


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["ppo", "--help"],
        ["inspect", "{run}"],
        ["run", "--out", "{run}"],
        ["ppo", "--out", "{run}"],
    ],
)
def test_light_commands_import_no_torch_and_need_no_utf8_locale(chain, arguments):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "trueup.pipeline",
        *(a.format(run=chain) for a in arguments),
    ]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    imports = subprocess.run(command, capture_output=True, check=True, env=environment).stderr.decode()
    assert " typer\n" in imports and " torch\n" not in imports and " transformers\n" not in imports
    if arguments == ["--help"]:
        assert " pydantic\n" not in imports


def test_the_wheel_holds_every_module_and_recipe_in_one_package(tmp_path):
    source, folders = tmp_path / "source", ("configs", "data", "pipeline", "stages")
    for folder in folders:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "__init__.py", source)
    expected = {
        f"trueup/{path.relative_to(source).as_posix()}" for path in source.rglob("*") if path.is_file()
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    (wheel,) = (source / "dist").iterdir()
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == expected


def test_score_gives_one_result_for_each_record_in_order(chain, files, tmp_path, capsys):
    rows = [
        {"prompt": "Q", "completion": ""},
        {"prompt": "Q", "chosen": "The owl is brown.", "rejected": "no"},
    ]
    data = tiny.write_jsonl(tmp_path / "a.jsonl", rows * 200)
    assert tiny.trueup("score", f"{files}/rewards.py:short", "--data", data, "--json") == 0
    assert json.loads(capsys.readouterr().out)["scores"] == [0, [-17, -2]] * 200
    assert tiny.trueup("score", chain, "--data", data) == 0
    chosen, rejected = map(float, capsys.readouterr().out.splitlines()[1].split("\t"))
    assert chosen > rejected
    assert (
        tiny.trueup("score", chain, "--data", tiny.write_jsonl(data, [{"messages": [tiny.user("Q")]}])) == 2
    )
