import json
import shutil

import pytest
import tiny
from filelock import FileLock

QUICK_PPO = ("ppo.steps=1", "ppo.test_prompts=2")


@pytest.fixture
def plan(capsys):
    def command(*arguments):
        capsys.readouterr()
        assert tiny.trueup(*arguments) == 0
        lines = capsys.readouterr().err.splitlines()
        return dict(line.split(maxsplit=1) for line in lines if " run: " in line or " skip: " in line)

    return command


def rerun(decisions):
    return [stage for stage, decision in decisions.items() if decision.startswith("run")]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_a_second_run_skips_every_stage_on_any_device(run, files, plan):
    assert plan("run", files / "tiny.yaml", "--out", run) == dict.fromkeys(tiny.CHAIN, "skip: up to date")
    assert not rerun(plan("run", "device=cpu", "gradient_checkpointing=true", "about=x", "--out", run))


def test_a_ppo_setting_reruns_ppo_alone_and_the_old_result_comes_back(run, plan):
    old = weights(run / "ppo")
    decisions = plan("run", "ppo.steps=1", "--out", run)
    assert rerun(decisions) == ["ppo"] and decisions["ppo"] == "run: ppo.steps changed from 16 to 1"
    (kept,) = (run / ".history").iterdir()
    assert weights(kept) == old != weights(run / "ppo")
    assert not rerun(plan("run", "--out", run))  # the override was saved

    assert plan("run", "ppo.steps=16", "--out", run)["ppo"] == "skip: restored from .history"
    assert weights(run / "ppo") == old and len(list((run / ".history").iterdir())) == 1


def test_data_and_scorers_count_by_content_and_not_by_path(run, files, tmp_path, plan):
    chats, rewards = shutil.copy(files / "chats.jsonl", tmp_path), shutil.copy(files / "rewards.py", tmp_path)
    command = ("run", f"sft.data={chats}", f"label.scorer={rewards}:english", "--dry-run", "--out", run)
    assert not rerun(plan(*command))
    (tmp_path / "rewards.py").write_text("def english(conversations): ...", encoding="utf-8")
    assert rerun(plan(*command)) == ["label", "reward", "ppo"]
    tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(299))
    assert plan(*command)["sft"] == "run: sft.data changed"


def test_rerunning_a_stage_shelves_what_was_built_on_it(run, plan, capsys):
    old = weights(run / "ppo")
    plan("sft", "sft.steps=1", "--out", run)
    assert [stage for stage in tiny.CHAIN if (run / stage).exists()] == ["pretrain", "sft"]
    assert tiny.trueup("ppo", "--out", run) == 2
    assert "trueup run --until ppo" in capsys.readouterr().err
    assert not rerun(plan("run", "sft.steps=120", "--out", run))
    assert weights(run / "ppo") == old


def test_a_stage_taken_out_of_the_recipe_is_shelved(run, plan):
    decisions = plan("run", "label.scorer=null", "--out", run)
    assert "moves to .history" in decisions["ppo"] and not (run / "ppo").exists()
    assert len(list((run / ".history").iterdir())) == 3


def test_from_reuses_matching_stages_and_leaves_that_run_alone(run, tmp_path, plan):
    before = sorted(run.rglob("*"))
    decisions = plan("run", *QUICK_PPO, "--from", run, "--out", tmp_path / "sweep")
    assert rerun(decisions) == ["ppo"] and decisions["reward"].startswith("skip: copied")
    assert weights(tmp_path / "sweep" / "sft") == weights(run / "sft") and sorted(run.rglob("*")) == before


def test_a_stage_is_the_same_whether_or_not_others_ran_before_it(run, plan):
    old = weights(run / "reward")
    shutil.rmtree(run / "reward")
    assert rerun(plan("run", "--out", run)) == ["reward"]
    assert weights(run / "reward") == old


def test_pairs_and_a_model_are_a_whole_job_one_stage_at_a_time(chain, files, tmp_path, plan):
    plan(
        "reward",
        f"model={chain}/sft",
        f"reward.data={files}/pairs.jsonl",
        "reward.steps=2",
        "--out",
        tmp_path,
    )
    assert rerun(plan("ppo", *QUICK_PPO, "--out", tmp_path)) == ["ppo"]
    assert list(tiny.manifest(tmp_path / "ppo")["parents"]) == ["reward"]


def test_until_stops_there_and_a_dry_run_writes_nothing(files, tmp_path, plan):
    assert rerun(plan("run", files / "tiny.yaml", "--dry-run", "--out", tmp_path / "run")) == list(tiny.CHAIN)
    assert not (tmp_path / "run").exists()
    plan("run", files / "tiny.yaml", "pretrain.steps=1", "--until", "pretrain", "--out", tmp_path / "run")
    assert [stage for stage in tiny.CHAIN if (tmp_path / "run" / stage).exists()] == ["pretrain"]


def test_a_bare_run_is_the_demo(tmp_path, monkeypatch, plan):
    monkeypatch.chdir(tmp_path)
    assert rerun(plan("run", "--dry-run")) == list(tiny.CHAIN)
    assert (tmp_path / "runs" / "demo" / "demo" / "world.py").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run {files}/tiny.yaml sft.data=gone.jsonl", "gone.jsonl does not exist"),
        ("run {files}/tiny.yaml ppo.kl_wieght=1", "Did you mean 'ppo.kl_weight'"),
        ("run {files}/tiny.yaml reward.data={files}/chats.jsonl", "chats.jsonl:1: no 'chosen' field"),
        ("run {files}/tiny.yaml ppo.reward={files}/rewards.py:gone", "defines no function 'gone'"),
        ("run {files}/tiny.yaml ppo.reward={files}/rewards.py", "file.py:function"),
        ("run {files}/tiny.yaml --until kto", "not a stage"),
        ("run gone.yaml", "No recipe 'gone.yaml'"),
        ("run seed=1", "Nothing to run"),
        ("run --from {files}", "not a run folder"),
        (
            "run model={chain}/sft sft.data={files}/chats.jsonl ppo.data={files}/chats.jsonl",
            "ppo needs a reward",
        ),
        ("ppo model={chain}/sft", "ppo needs a reward"),
        ("ppo model={chain}/sft ppo.reward={files}/rewards.py:short", "ppo needs prompts"),
        ("sft sft.data={files}/chats.jsonl", "sft needs a model"),
        ("sft sft.data={files}/chats.jsonl model=./gone/model", "is not a model"),
        ("reward model={chain}/sft", "reward needs pairs"),
    ],
)
def test_a_mistake_is_one_message_and_status_2_before_anything_is_written(
    arguments, message, chain, files, tmp_path, capsys
):
    words = [word.format(files=files, chain=chain) for word in arguments.split()]
    assert tiny.trueup(*words, "--out", tmp_path / "run") == 2
    before, error = capsys.readouterr().err.split("Error: ")
    assert not before and message in error.splitlines()[0] and not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["sft/notes.txt", "recipe.yaml"])
def test_someone_elses_files_are_never_replaced(files, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("seed: 1 # mine", encoding="utf-8")
    assert tiny.trueup("run", files / "tiny.yaml", "--out", tmp_path) == 2
    assert (tmp_path / name).read_text(encoding="utf-8") == "seed: 1 # mine"


def test_a_busy_folder_is_refused(run, capsys):
    with FileLock(run / ".lock"):
        assert tiny.trueup("run", "--out", run) == 2
    assert "Another trueup command" in capsys.readouterr().err


def test_a_failed_rerun_leaves_the_finished_result(run, files):
    old = weights(run / "ppo")
    assert tiny.trueup("ppo", f"ppo.reward={files}/rewards.py:broken", *QUICK_PPO, "--out", run) == 2
    assert weights(run / "ppo") == old


def test_a_folder_of_format_1_opens_whole(tmp_path, plan):
    run = shutil.copytree(tiny.OLD_RUNS / "format-1", tmp_path / "run")
    assert plan("run", "--out", run) == dict.fromkeys(tiny.CHAIN, "skip: up to date")
    assert tiny.trueup("inspect", run) == 0
    assert tiny.trueup("chat", run, "--prompt", "Hi", "--max-new-tokens", 4) == 0
    assert rerun(plan("ppo", "ppo.steps=2", "--out", run)) == ["ppo"]


def test_a_folder_of_format_1_with_branches_feedback_and_a_checkpoint_goes_on(tmp_path, plan):
    run = shutil.copytree(tiny.OLD_RUNS / "format-1-branches", tmp_path / "run")
    assert plan("run", "--out", run) == dict.fromkeys(("reward", "dpo", "finetune"), "skip: up to date") | {
        "grpo": "run: going on from step 2"
    }
    assert len(tiny.read_jsonl(run / "grpo" / "metrics.jsonl")) == 6
    assert tiny.trueup("inspect", run, "--verify") == 0 and tiny.trueup("predict", run, "Hi") == 0


def test_a_newer_format_is_refused(run, capsys):
    newer = tiny.manifest(run / "sft") | {"format_version": 99}
    (run / "sft" / "manifest.json").write_text(json.dumps(newer), encoding="utf-8")
    assert tiny.trueup("inspect", run) == 2
    assert "Upgrade trueup" in capsys.readouterr().err
