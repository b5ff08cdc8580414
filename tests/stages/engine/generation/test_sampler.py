from collections import Counter

import numpy as np
import pytest
import tiny
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from transformers import GenerationConfig

from trueup.stages.engine.generation import kv_cache
from trueup.stages.engine.generation import sampler as sampler_module
from trueup.stages.engine.generation.sampler import Request, Sampler, sample_tokens
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.lora import add_adapters
from trueup.stages.engine.modeling.network import Network


def requests(temperature, count=9):
    prompts = [*tiny.family(1, count), np.arange(4, 200, dtype=np.int32)]
    return [Request(ids, 3 + 5 * number % 17, temperature, number) for number, ids in enumerate(prompts)]


@pytest.mark.parametrize("rows", [256, 4])  # with 4, requests join while others are midway
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_greedy_sampling_matches_generate(architecture, rows, monkeypatch):
    monkeypatch.setattr(sampler_module, "MAX_ROWS", rows)
    network, plain = tiny.network(architecture), tiny.model(architecture)
    stops = sorted(network.codec.stop_tokens)
    for reply in Sampler(network).generate(requests(0.0)):
        prompt = torch.tensor(reply.request.prompt).long()[None]
        expected = plain.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=reply.request.max_new_tokens,
            eos_token_id=stops,
            pad_token_id=3,
        )
        assert reply.token_ids.tolist() == expected[0].tolist()


@pytest.mark.parametrize(
    ("architecture", "width"), [("qwen3", 32), ("gpt2", 256), ("llama", 256), ("lfm2", 32)]
)
def test_sampling_and_scoring_use_one_distribution_whatever_the_checkpoint_says(architecture, width):
    network = tiny.network(architecture, hidden_size=width, initializer_range=0.05)
    network.model.generation_config = GenerationConfig(
        do_sample=True, top_k=2, top_p=0.3, repetition_penalty=2.0, min_new_tokens=9
    )
    add_adapters(network, 4)
    for name, weight in network.model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    weights = {name: weight.clone() for name, weight in network.model.state_dict().items()}

    replies = Sampler(network).generate(requests(0.7))
    sequences = [reply.token_ids for reply in replies]
    targets = [np.arange(len(r.request.prompt), len(ids)) for r, ids in zip(replies, sequences, strict=True)]
    scored = infer(network, lambda *call: token_logprobs(*call, 0.7), sequences, targets)
    assert_close([torch.tensor(reply.logprobs) for reply in replies], scored, atol=1e-4, rtol=0)
    assert_close(network.model.state_dict(), weights, atol=0, rtol=0)


def test_a_reply_depends_on_its_own_seed_and_settings_only():
    sampler = Sampler(tiny.network())
    mixed = [*requests(1.0), *requests(0.0), *requests(0.5)]
    together = [reply.tokens for reply in sampler.generate(mixed)]
    assert together == [list(sampler.stream(request)) for request in mixed]
    assert together[0] != together[len(mixed) // 3]


def test_a_longer_request_can_join_midway():
    sampler = Sampler(tiny.network())
    short, long = Request(np.arange(5, 8, dtype=np.int32), 9, 0.0), requests(0.0)[-1]
    expected = [reply.tokens for reply in sampler.generate([short, long])]
    first = sampler.submit(short)
    sampler.step()
    second = sampler.submit(long)
    while not (first.done and second.done):
        sampler.step()
    assert [first.tokens, second.tokens] == expected


@pytest.mark.parametrize("size", [4, 5000])
def test_tokens_are_drawn_in_proportion_and_never_without_mass(size):
    logits = torch.full((size,), -torch.inf)
    logits[[1, size // 2, size - 1]] = torch.tensor([0.2, 0.5, 0.3]).log()
    uniforms = [(n + 0.5) / 1000 for n in range(1000)]
    tokens, _ = sample_tokens(logits.expand(1000, -1), [1.0] * 1000, uniforms)
    assert Counter(tokens.tolist()) == {1: 200, size // 2: 500, size - 1: 300}
    assert sample_tokens(logits.expand(2, -1), [1.0, 1.0], [0.0, 1 - 1e-16])[0].tolist() == [1, size - 1]


def test_each_step_reads_one_token_per_row_even_with_checkpointing_on():
    network = tiny.network()
    network.model.activation_checkpointing_enable()
    network.model.train()
    sampler, read = Sampler(network), []
    embeddings = sampler.network.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    assert len(list(sampler.stream(Request(np.arange(5, 25, dtype=np.int32), 4, 0.0)))) == 4
    assert read == [20, 1, 1, 1]


@pytest.mark.parametrize("rows", [256, 6])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen2"])
def test_decoding_as_on_a_gpu_draws_the_same_tokens(architecture, rows, monkeypatch):
    """A trace stands in for the CUDA graph: it too fixes shapes, Python values and the tensors it used."""
    network = tiny.network(architecture)
    network.codec.stop_tokens = set(range(30))
    work = [Request(r.prompt, 20 + r.max_new_tokens, r.seed % 2, r.seed) for r in requests(1.0)]

    def sample():
        sampler = Sampler(network)
        replies = [sampler.submit(request) for request in work]  # the longest comes last, so the cache grows
        while not all(reply.done for reply in replies):
            sampler.step()
        return [reply.tokens for reply in replies], list(sampler.stream(work[0]))

    expected, sizes = sample(), []

    def traced(function, *inputs):
        sizes.append(len(inputs[0]))
        return make_fx(lambda tokens, positions: function(tokens, positions))(*inputs)

    monkeypatch.setattr(sampler_module, "MAX_ROWS", rows)
    monkeypatch.setitem(sampler_module.TOKENS_AHEAD, "cpu", 3)
    monkeypatch.setattr(Network, "use_cuda_graphs", True)
    monkeypatch.setattr(kv_cache, "capture_cuda_graph", traced)
    assert sample() == expected
    assert len(set(sizes)) > 2


def test_sampling_goes_on_with_fewer_rows_when_memory_runs_out(monkeypatch):
    network = tiny.network()
    expected = [reply.tokens for reply in Sampler(network).generate(requests(1.0))]

    def cramped(logits, *settings):
        if len(logits) > 4:
            raise torch.OutOfMemoryError
        return sample_tokens(logits, *settings)

    monkeypatch.setattr(sampler_module, "sample_tokens", cramped)
    assert [reply.tokens for reply in Sampler(network).generate(requests(1.0))] == expected
    assert network.allowance.share == 4 / sampler_module.MAX_ROWS
