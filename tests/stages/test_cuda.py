"""What only an NVIDIA GPU executes, checked against the CPU. Without a GPU, these tests are skipped."""

import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

from trueup.stages.engine.generation import sampler as sampler_module
from trueup.stages.engine.generation.sampler import Request, Sampler
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.loading import as_network

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs an NVIDIA GPU")
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def visible_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # conftest.py hides it from other tests


def on_gpu(architecture, precision, **changes):
    return as_network(tiny.model(architecture, **changes), tiny.tokenizer(), CUDA, precision)


def requests(temperature):
    prompts = [*tiny.family(1), np.arange(4, 200, dtype=np.int32)]
    return [Request(ids, 3 + 5 * number % 17, temperature, number) for number, ids in enumerate(prompts)]


def relative_error(actual, expected):
    return float((actual.cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 3e-2)])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_logprobs_and_gradients_match_the_cpu(architecture, precision, tolerance):
    sequences = [*tiny.family(0), np.arange(4, 200, dtype=np.int32)]
    targets = [np.arange(1, len(ids)) for ids in sequences]

    def run(network):
        logprobs = token_logprobs(network, sequences, targets)
        logprobs.sum().backward()
        gradients = torch.cat([gradient.flatten() for gradient in tiny.gradients(network.model).values()])
        return logprobs.detach(), gradients

    cpu = tiny.network(architecture, initializer_range=0.05)
    gpu = on_gpu(architecture, precision, initializer_range=0.05)
    assert (gpu.packed, gpu.use_fast_path) == (cpu.packed, cpu.use_fast_path)
    for actual, expected in zip(run(gpu), run(cpu), strict=True):
        assert relative_error(actual, expected) < tolerance


@pytest.mark.parametrize("rows", [256, 4])  # with 4, requests join while others are midway
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_sampling_matches_the_cpu(architecture, rows, monkeypatch):
    monkeypatch.setattr(sampler_module, "MAX_ROWS", rows)
    expected = Sampler(tiny.network(architecture)).generate(requests(0.0))
    sampler = Sampler(on_gpu(architecture, "fp32"))
    for _ in range(2):  # the second round may replay what the first one recorded
        assert [c.tokens for c in sampler.generate(requests(0.0))] == [c.tokens for c in expected]
    streamed = [list(sampler.stream(request)) for request in requests(0.0)]
    assert streamed == [completion.tokens for completion in expected]


@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gpt2", "lfm2"])
def test_sampling_and_scoring_agree_in_bf16(architecture):
    network = on_gpu(architecture, "bf16", hidden_size=256, initializer_range=0.05)
    completions = Sampler(network).generate(requests(1.0))
    sequences = [completion.token_ids for completion in completions]
    targets = [
        np.arange(len(ids) - len(c.tokens), len(ids)) for c, ids in zip(completions, sequences, strict=True)
    ]
    scored = infer(network, token_logprobs, sequences, targets)
    assert_close([torch.tensor(completion.logprobs) for completion in completions], scored, atol=0.05, rtol=0)


def test_a_forward_that_runs_out_of_memory_goes_on_in_smaller_batches():
    network = on_gpu("llama", "fp32", hidden_size=256, intermediate_size=4096)
    sequences = list(np.random.default_rng(0).integers(400, size=(256, 250), dtype=np.int32))
    targets = [np.arange(1, 250)] * len(sequences)
    expected = infer(network, token_logprobs, sequences, targets)
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (1 << 29)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert_close(infer(network, token_logprobs, sequences, targets), expected, atol=1e-3, rtol=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert network.allowance.share < 1


def test_every_stage_of_the_chain_runs(files, tmp_path):
    # In a process of its own, since Accelerate keeps the first device that it is given.
    command = [sys.executable, "-m", "trueup.pipeline", "run", files / "brief.yaml", "device=cuda"]
    result = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for stage in ("pretrain", "sft", "reward", "dpo"):
        losses = [line["loss"] for line in tiny.read_jsonl(tmp_path / stage / "metrics.jsonl")]
        assert np.mean(losses[-4:]) < losses[0], stage
    for stage in ("ppo", "grpo"):
        first_step = tiny.read_jsonl(tmp_path / stage / "metrics.jsonl")[0]
        assert abs(first_step["kl"]) < 0.1, stage  # the policy starts as the reference
        assert first_step["sampler_gap"] < 0.05, stage
