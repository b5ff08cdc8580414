import os
import signal
import subprocess
import sys

import psutil
import pytest
import tiny
from safetensors.torch import load_file
from torch.testing import assert_close

from trueup.configs.stage_specs import CHAIN, STAGES

TRUEUP = (sys.executable, "-m", "trueup.pipeline")
PPO_ITERATIONS = 6


def start(*arguments, launcher=TRUEUP, **environment):
    command = [*launcher, *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment)


def finish(process, status=0):
    printed = process.communicate(timeout=300)[1]
    assert process.returncode == status, printed
    return printed


def without_deepspeed(folder, how):
    """The environment in which DeepSpeed is "missing", or is installed and "broken" when it is imported."""
    (folder / how).mkdir()
    if how == "missing":  # Python takes a None among its modules for one that is not installed
        tiny.write_lines(folder / how / "sitecustomize.py", ["import sys; sys.modules['deepspeed'] = None"])
    else:
        tiny.write_lines(folder / how / "deepspeed.py", ["1 / 0"])
    paths = [str(folder / how), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@pytest.fixture(scope="module", params=[0, 2, 3], ids=["ddp", "zero2", "zero3"])
def shared(request, files, tmp_path_factory):
    """All stages on two processes. Their shares of a batch are uneven, and at times one has none."""
    run = tmp_path_factory.mktemp("shared") / "run"
    settings = (f"zero={request.param}", "dpo.batch_size=1", "sft.batch_size=17", "grpo.kl_budget=0.02")
    settings += (f"ppo.steps={PPO_ITERATIONS}", "dpo.steps=8")
    labelled = f"{{path: {files}/pairs.jsonl, columns: {{text: prompt, label: rejected}}}}"
    settings += (f"finetune.data={labelled}", "finetune.steps=10", f"translate.data={files}/few.jsonl")
    settings += ("translate.size=1", "translate.width=64", "translate.max_length=64", "translate.warmup=2")
    # Only ZeRO may import DeepSpeed.
    environment = {} if request.param else without_deepspeed(run.parent, "broken")
    finish(start("run", files / "brief.yaml", *settings, "--processes", 2, "--out", run, **environment))
    assert {(tiny.manifest(run / s)["processes"], tiny.manifest(run / s)["zero"]) for s in STAGES} == {
        (2, request.param)
    }
    return run


def test_the_results_are_stock_folders_that_one_process_uses(shared):
    for path in shared.rglob("*.safetensors"):
        assert all(weight.numel() and weight.isfinite().all() for weight in load_file(path).values())
    assert load_file(shared / "reward" / "model.safetensors")["score.weight"].any()
    assert tiny.manifest(shared / "reward")["metrics"]["accuracy"] > 0.9
    assert tiny.manifest(shared / "finetune")["metrics"]["accuracy"] > 0.9
    losses = [line["loss"] for line in tiny.read_jsonl(shared / "translate" / "metrics.jsonl")]
    assert losses[-1] < losses[0] - 0.5
    assert tiny.trueup("chat", shared / "ppo", "--prompt", "Hi", "--best-of", 2) == 0
    assert not list(shared.rglob("*.pt"))


def test_rollouts_are_of_the_current_policy_and_all_stop_together(shared):
    log = tiny.read_jsonl(shared / "ppo" / "metrics.jsonl")
    assert len(log) == 2 * PPO_ITERATIONS and abs(log[0]["kl"]) < 1e-4 < abs(log[-1]["kl"])
    assert max(line["ratio_change"] for line in log[::2]) < 1e-4
    assert 0 < log[0]["stop_rate"] < 1 or log[0]["length"] % 1  # answers ended at different steps
    assert "kl_budget" in tiny.manifest(shared / "grpo")["metrics"]["stopped"]


def test_going_back_resets_every_copy_of_the_weights(shared, files, tmp_path):
    if not tiny.manifest(shared / "ppo")["zero"]:
        pytest.skip("only DeepSpeed's optimizer has a copy of its own")
    run = tiny.without(shared, tmp_path / "run", "ppo")
    settings = (f"ppo.judge={files}/rewards.py:against_the_second", "ppo.test_prompts=0")
    finish(start("ppo", *settings, "--processes", 2, "--out", run))
    assert tiny.manifest(run / "ppo")["metrics"]["recoveries"][0]["step"] == 8
    first, second, *_, resumed, after_resuming, _, _ = tiny.read_jsonl(run / "ppo" / "metrics.jsonl")
    assert abs(resumed["kl"]) < 1e-4 and resumed["ratio_change"] < 1e-4
    # From stale shards, the first update would jump back to the weights that were given up.
    assert first["ratio_change"] < after_resuming["ratio_change"] < second["ratio_change"]


def test_the_processes_draw_other_answers_and_together_those_of_one(shared, tmp_path):
    alone = tiny.without(shared, tmp_path / "run", "ppo")
    assert tiny.trueup("ppo", "ppo.kl_budget=1e-3", "ppo.test_prompts=0", "--out", alone) == 0
    one, two = (tiny.read_jsonl(run / "ppo" / "metrics.jsonl")[0] for run in (alone, shared))
    for name in ("reward", "length", "diversity", "entropy", "pretrain_loss", "gradient_norm"):
        assert two[name] == pytest.approx(one[name], rel=1e-3)


@pytest.mark.parametrize("stage", ["sft", "reward"])  # all weights, and adapters with a head
def test_supervised_updates_are_those_of_one_process(shared, tmp_path, stage):
    alone = tiny.without(shared, tmp_path / "run", stage)
    assert tiny.trueup(stage, "--out", alone) == 0
    one, two = (tiny.read_jsonl(run / stage / "metrics.jsonl") for run in (alone, shared))
    for name in ("loss", "gradient_norm", "learning_rate"):
        assert [line[name] for line in two] == pytest.approx([line[name] for line in one], rel=1e-3)
    assert_close(
        *(load_file(run / stage / "model.safetensors") for run in (shared, alone)), atol=1e-4, rtol=0
    )


def test_when_one_process_dies_the_others_exit_and_the_run_goes_on_exactly(shared, tmp_path, capsys):
    run = tiny.without(shared, tmp_path / "run", "ppo")
    command = ("run", "--processes", 2, "--out", run)
    launcher = start(*command, "checkpoint_minutes=0")
    tiny.wait_for_checkpoint(run, "ppo", lambda: launcher.poll() is None)
    workers = psutil.Process(launcher.pid).children()
    addresses = {socket.laddr.ip for worker in workers for socket in worker.net_connections()}
    workers[1].kill()
    assert "killed by signal 9" in finish(launcher, 137) and not any(w.is_running() for w in workers)
    assert addresses == {"127.0.0.1"}

    if zero := tiny.manifest(shared / "ppo")["zero"]:
        assert tiny.trueup("run", "--out", run) == 2
        assert f"begun with zero={zero} on 2 processes" in capsys.readouterr().err
    finish(start(*command, "checkpoint_minutes=5"))
    assert tiny.outcome(run / "ppo") == tiny.outcome(shared / "ppo")


def test_sigterm_saves_on_all_processes_and_one_can_go_on_from_ddp(chain, tmp_path):
    run = tiny.without(chain, tmp_path / "run", *CHAIN[1:])
    launcher = start("sft", "sft.steps=200", "checkpoint_minutes=0.002", "--processes", 2, "--out", run)
    tiny.wait_for_checkpoint(run, "sft", lambda: launcher.poll() is None)
    launcher.send_signal(signal.SIGTERM)
    assert finish(launcher, 143).count("Stopped and saved at step") == 1
    assert tiny.trueup("sft", "--out", run) == 0
    assert [line["step"] for line in tiny.read_jsonl(run / "sft" / "metrics.jsonl")] == list(range(1, 201))


def test_under_torchrun_and_without_deepspeed_two_processes_make_the_sft_updates_of_one(tmp_path):
    # Eleven chats in fives: the shares are uneven, and in the third update one process has nothing to do.
    data = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(11))
    begun = tiny.save(tmp_path / "model")
    settings = [
        f"model={begun}",
        f"sft.data={data}",
        "sft.batch_size=5",
        "sft.steps=4",
        "held_out=0",
        "device=cpu",
    ]
    assert tiny.trueup("sft", *settings, "--out", tmp_path / "one") == 0
    loopback = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, *TRUEUP[1:])
    environment = without_deepspeed(tmp_path, "missing")
    finish(start("sft", *settings, "--out", tmp_path / "two", launcher=torchrun, **environment))

    one, two = (tmp_path / name / "sft" for name in ("one", "two"))
    assert tiny.manifest(two)["processes"] == 2
    weights = [load_file(folder / "model.safetensors") for folder in (one, two, begun)]
    assert_close(weights[1], weights[0], atol=1e-5, rtol=0)
    assert (weights[0]["lm_head.weight"] - weights[2]["lm_head.weight"]).abs().max() > 1e-3
    for alone, both in zip(
        *(tiny.read_jsonl(folder / "metrics.jsonl") for folder in (one, two)), strict=True
    ):
        for name in ("loss", "gradient_norm", "learning_rate"):
            assert both[name] == pytest.approx(alone[name], rel=1e-5)


def test_a_mistake_is_printed_once_however_many_processes_meet_it(tmp_path):
    assert finish(start("sft", "--processes", 2, "--out", tmp_path), 2).count("Error:") == 1


@pytest.mark.parametrize(
    ("environment", "arguments", "message"),
    [
        ({"WORLD_SIZE": "1", "RANK": "0"}, ["--processes", 2], "the launcher started 1"),
        ({"ACCELERATE_USE_CPU": "True", "MASTER_ADDR": "127.0.0.1"}, [], "started one"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, [], "set zero=2"),
    ],
)
def test_a_launch_that_is_not_what_was_asked_is_an_error(files, tmp_path, environment, arguments, message):
    assert message in finish(
        start("run", files / "brief.yaml", *arguments, "--out", tmp_path, **environment), 2
    )


def test_zero_without_deepspeed_says_how_to_install_it(files, tmp_path):
    command = ("pretrain", files / "brief.yaml", "zero=2", "--processes", 2, "--out", tmp_path / "run")
    assert "pip install deepspeed" in finish(start(*command, **without_deepspeed(tmp_path, "missing")), 2)
