from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

from trueup.configs.errors import UserError
from trueup.stages.engine.modeling.forward import token_logprobs
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.modeling.lora import add_adapters
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.checkpoint import Checkpoints
from trueup.stages.engine.training import causal_lm
from trueup.stages.engine.training.batches import shuffled_batches
from trueup.stages.engine.training.causal_lm import Text, next_token_loss
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import Muon, trapezoidal_schedule


def gradient_of_one_update(folder, lora=False, watched="model.embed_tokens", **settings):
    network = tiny.network()
    if lora:
        add_adapters(network, 4)
    forwards = []
    network.model.get_submodule(watched).register_forward_pre_hook(lambda *_: forwards.append(1))
    optimizer = torch.optim.SGD([w for w in network.model.parameters() if w.requires_grad], lr=0.0)
    seen = {}
    optimizer.register_step_pre_hook(lambda *_: seen.update(tiny.gradients(network.model)))
    batch = [Text(ids) for ids in tiny.family(0, 20)]
    Trainer(tiny.job(folder, "sft", **settings), network, [optimizer], 1).fit([batch], next_token_loss)
    return seen, len(forwards)


def test_splitting_a_batch_unevenly_does_not_change_its_gradient(tmp_path, monkeypatch):
    whole, forwards = gradient_of_one_update(tmp_path)
    monkeypatch.setattr(Network, "token_budget", 40)
    split, more_forwards = gradient_of_one_update(tmp_path)
    assert forwards == 1 and more_forwards > 4
    assert_close(split, whole, atol=1e-6, rtol=1e-5)


def test_running_out_of_memory_midway_is_survived_with_the_same_gradient(tmp_path, monkeypatch):
    whole, _ = gradient_of_one_update(tmp_path)
    calls = []

    def cramped(network, sequences, *rest):
        calls.append(len(sequences))
        if len(calls) == 2:  # the first part has already left its gradient
            raise torch.OutOfMemoryError
        return token_logprobs(network, sequences, *rest)

    monkeypatch.setattr(Network, "token_budget", property(lambda self: int(150 * self.allowance.share)))
    monkeypatch.setattr(causal_lm, "token_logprobs", cramped)
    assert_close(gradient_of_one_update(tmp_path)[0], whole, atol=1e-6, rtol=1e-5)
    assert len(calls) > 4


@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing_recomputes_and_changes_nothing(tmp_path, lora):
    kept, _ = gradient_of_one_update(tmp_path, lora)
    recomputed, forwards = gradient_of_one_update(
        tmp_path, lora, "model.layers.0.mlp", gradient_checkpointing=True
    )
    assert forwards == 2
    assert_close(recomputed, kept, atol=1e-6, rtol=0)


def test_a_model_stored_in_bf16_is_trained_in_fp32(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    network = load_policy(tmp_path, tiny.CPU, "bf16")
    assert {weight.dtype for weight in network.model.parameters()} == {torch.float32}
    add_adapters(network, 4)
    assert {weight.dtype for weight in network.model.parameters() if weight.requires_grad} == {torch.float32}


def test_a_non_finite_loss_stops_before_it_reaches_the_weights(tmp_path):
    network = tiny.network()
    optimizer = torch.optim.SGD(network.model.parameters(), lr=1.0)

    def loss(network, texts):
        return {"loss": next_token_loss(network, texts)["loss"] * torch.nan}

    with pytest.raises(UserError, match=r"diverged at step 1.*sft\.learning_rate"):
        Trainer(tiny.job(tmp_path, "sft"), network, [optimizer], 1).fit([[Text(tiny.family(0)[0])]], loss)
    assert all(weight.isfinite().all() for weight in network.model.parameters())


class SeenIterations(list):
    def state_dict(self):
        return list(self)

    def load_state_dict(self, state):
        self[:] = state


def drive(job, work, leave_at=None, crash_at=None):
    """Drive four iterations of two updates, from the checkpoints in `work`. Returns what it went through."""
    job = replace(job, checkpoints=Checkpoints(work, job.accelerator, minutes=0))
    network = tiny.network()
    optimizer = torch.optim.SGD(network.model.parameters(), lr=0.1)
    seen = SeenIterations()
    trainer = Trainer(job, network, [optimizer], 8, steps_per_iteration=2, stateful={"seen": seen})
    with trainer.running():
        for iteration in trainer.iterations():
            if iteration == leave_at:
                break
            seen.append(iteration)
            for _ in range(2):
                trainer.update([Text(tiny.family(0)[0])], next_token_loss, {"iteration": iteration})
                if trainer.step == crash_at:
                    raise RuntimeError("crash")
    return seen, trainer.metrics["steps"]


def test_a_crash_within_an_iteration_resumes_at_its_start_with_the_stages_state(tmp_path):
    job = tiny.job(tmp_path, "sft")
    with pytest.raises(RuntimeError, match="crash"):
        drive(job, tmp_path, crash_at=5)
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [
        f"checkpoint-{n:08}" for n in (2, 4)
    ]
    assert drive(job, tmp_path) == ([0, 1, 2, 3], 8)
    log = tiny.read_jsonl(tmp_path / "metrics.jsonl")
    assert [(line["step"], line["iteration"]) for line in log] == [(n + 1, n // 2) for n in range(8)]


def test_a_loop_that_was_left_early_is_finished_and_does_not_go_on(tmp_path):
    job = tiny.job(tmp_path, "sft")
    assert drive(job, tmp_path, leave_at=1) == ([0], 2)
    assert drive(job, tmp_path) == ([0], 2)


def test_each_epoch_has_every_item_once_in_a_new_order():
    batches = shuffled_batches(list(range(10)), 4, 0, lambda _: 1)
    first, second = ([item for _ in range(3) for item in next(batches)] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second


def test_the_learning_rate_warms_up_holds_and_decays():
    factors = [trapezoidal_schedule(step, 100, 0.05) for step in (0, 4, 30, 65, 99)]
    assert factors == pytest.approx([0.2, 1, 1, 0.5, 1 / 70])
    assert trapezoidal_schedule(0, 1, 0.05) == 1


def test_muon_agrees_with_torch_up_to_its_bf16_rounding():
    torch.manual_seed(0)
    shapes = [(16, 48), (48, 16), (16, 48)]
    ours, theirs = ([torch.zeros(shape, requires_grad=True) for shape in shapes] for _ in range(2))
    optimizers = Muon(ours, 0.02, torch.float32), torch.optim.Muon(theirs, lr=0.02, weight_decay=0)
    for _ in range(3):
        for our_matrix, their_matrix in zip(ours, theirs, strict=True):
            our_matrix.grad = torch.randn_like(our_matrix)
            their_matrix.grad = our_matrix.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close(ours, theirs, atol=1e-3, rtol=0)
