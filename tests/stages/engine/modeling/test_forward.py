import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

from trueup.configs.errors import UserError
from trueup.stages.engine.generation.sampler import Request, Sampler
from trueup.stages.engine.modeling import attention, chunked_logprobs
from trueup.stages.engine.modeling.forward import hidden_states, infer, token_logprobs
from trueup.stages.engine.modeling.loading import as_network
from trueup.stages.engine.modeling.lora import add_adapters
from trueup.stages.engine.modeling.packing import pack, split_by_budget


def plain_logprobs(model, ids, targets, temperature):
    ids = torch.tensor(ids).long()
    logprobs = (model(ids[None]).logits[0] / temperature).log_softmax(-1)
    return logprobs[targets - 1, ids[targets]]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_outputs_and_gradients_match_the_plain_model(architecture, seed, monkeypatch):
    monkeypatch.setitem(
        chunked_logprobs.CHUNK_ELEMENTS, "cpu", 400 * 20
    )  # some chunks kept, some computed again
    network, plain = tiny.network(architecture), tiny.model(architecture)
    assert network.packed == (architecture != "lfm2")
    assert network.use_fast_path == (architecture in ("qwen3", "qwen2", "llama", "mistral"))
    sequences = tiny.family(seed)
    targets = [np.arange(1 + len(ids) // 3, len(ids)) for ids in sequences]

    ours = token_logprobs(network, sequences, targets, 0.7)
    theirs = torch.cat([plain_logprobs(plain, *both, 0.7) for both in zip(sequences, targets, strict=True)])
    assert_close(ours, theirs, atol=1e-4, rtol=0)

    weights = torch.randn(len(ours)) / len(ours)
    (ours @ weights).backward()
    (theirs @ weights).backward()
    assert_close(tiny.gradients(network.model), tiny.gradients(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "lfm2"])  # fused, written out, and padded
def test_editing_one_document_leaves_the_others_unchanged(architecture):
    network = tiny.network(architecture)
    rng = np.random.default_rng(0)
    documents = [rng.integers(400, size=length, dtype=np.int32) for length in (9, 150, 14, 140)]
    wanted = [np.arange(len(ids)) for ids in documents]
    before = infer(network, hidden_states, documents, wanted)
    documents[2] = documents[2][::-1].copy()
    after = infer(network, hidden_states, documents, wanted)
    assert not torch.allclose(before.pop(2), after.pop(2), atol=1e-2)
    assert_close(before, after, atol=1e-5, rtol=0)


def test_our_blocks_apply_adapters_as_peft_does():
    network = tiny.network("qwen2")
    add_adapters(network, 4)
    for name, weight in network.model.named_parameters():
        if "lora_B" in name or "bias" in name:
            torch.nn.init.normal_(weight, std=0.1)
    sequences = tiny.family(0)
    results = []
    for network.use_fast_path in (True, False):
        logprobs = token_logprobs(network, sequences, [np.arange(1, len(ids)) for ids in sequences])
        logprobs.mean().backward()
        results.append((logprobs, tiny.gradients(network.model)))
    assert_close(*results, atol=1e-5, rtol=1e-4)


def test_bf16_stays_close_and_gives_fp32_gradients():
    exact, rounded = tiny.network(), tiny.network(precision="bf16")
    sequences = tiny.family(0)
    targets = [np.arange(1, len(ids)) for ids in sequences]
    logprobs = token_logprobs(rounded, sequences, targets)
    assert 0 < (logprobs - token_logprobs(exact, sequences, targets)).abs().mean() < 0.05
    logprobs.sum().backward()
    assert {gradient.dtype for gradient in tiny.gradients(rounded.model).values()} == {torch.float32}


@pytest.mark.parametrize("lora", [False, True])
def test_bf16_stays_close_when_all_logits_are_far_from_zero_as_in_gpt2(lora):
    exact, rounded = (tiny.network("gpt2", dtype, tie_word_embeddings=False) for dtype in ("fp32", "bf16"))
    for network in (exact, rounded):
        network.model.transformer.ln_f.bias.data[0] = 10
        network.model.lm_head.weight.data[:, 0] = -20
    if lora:
        add_adapters(rounded, 4)
    sequences = tiny.family(0)
    targets = [np.arange(1, len(ids)) for ids in sequences]
    errors = token_logprobs(rounded, sequences, targets) - token_logprobs(exact, sequences, targets)
    assert errors.abs().mean() < 0.05

    (reply,) = Sampler(rounded).generate([Request(sequences[0], 40)])
    whole = np.array([*sequences[0], *reply.tokens], np.int32)
    expected = token_logprobs(exact, [whole], [np.arange(len(sequences[0]), len(whole))])
    assert (torch.tensor(reply.logprobs) - expected).abs().mean() < 0.05


@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma2"])
def test_attention_in_bf16_steps_agrees_with_fp32(architecture, monkeypatch):
    monkeypatch.setattr(attention, "SPAN_TOKENS", 7)
    sequences, results = tiny.family(3), []
    for precision in ("fp32", "bf16"):
        network = tiny.network(architecture, precision)
        logprobs = token_logprobs(network, sequences, [np.arange(1, len(ids)) for ids in sequences])
        logprobs.mean().backward()
        results.append((logprobs, torch.cat([g.flatten() for g in tiny.gradients(network.model).values()])))
    for exact, rounded in zip(*results, strict=True):
        assert (rounded - exact).norm() < 0.05 * exact.norm()
    assert (results[0][0] - results[1][0]).abs().max() < 0.2


def test_inference_goes_on_in_smaller_parts_when_memory_runs_out():
    network, sequences = tiny.network(), tiny.family(0, count=30)
    wanted = [np.arange(len(ids)) for ids in sequences]

    def cramped(network, sequences, wanted, most=12):
        if len(sequences) > most:
            raise torch.OutOfMemoryError
        return hidden_states(network, sequences, wanted)

    expected = infer(network, hidden_states, sequences, wanted)
    assert_close(infer(network, cramped, sequences, wanted), expected, atol=1e-5, rtol=0)
    with pytest.raises(torch.OutOfMemoryError):
        infer(network, lambda *call: cramped(*call, most=0), sequences, wanted)


def test_a_window_that_only_the_mask_knows_is_not_packed(capsys):
    assert not tiny.network("llama", sliding_window=100).packed
    assert "padded batches" in capsys.readouterr().err


def test_logits_that_cannot_be_reproduced_are_refused():
    with pytest.raises(UserError, match="cannot reproduce"):
        as_network(tiny.model("llama", logit_scale=2.0), tiny.tokenizer(), tiny.CPU, "fp32")


@pytest.mark.parametrize("seed", range(20))
def test_packing_holds_each_distinct_prefix_once(seed):
    sequences = tiny.family(seed, vocab_size=70000 if seed % 2 else 3)
    packing = pack(sequences)
    assert len(packing.tokens) == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})
    for ids, place in zip(sequences, packing.places, strict=True):
        assert packing.tokens[place].tolist() == ids.tolist()
        assert packing.positions[place].tolist() == list(range(len(ids)))


@pytest.mark.parametrize("seed", range(20))
def test_parts_hold_every_item_once_and_keep_near_the_budget(seed):
    sequences, processes = tiny.family(seed, count=40), 1 + seed % 3
    parts = split_by_budget([[ids] for ids in sequences], 100, processes)
    assert sorted(index for part in parts for index in part) == list(range(len(sequences)))
    assert len(parts) % processes == 0
    longest = max(map(len, sequences))
    assert all(len(pack([sequences[i] for i in part]).tokens) <= 100 + 2 * longest for part in parts)
