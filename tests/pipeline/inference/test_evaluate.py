import json
import math

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trueup.pipeline.inference.ngram_baseline import MarkovBaseline
from trueup.stages.engine.metrics.likelihood import sliding_windows


@pytest.fixture
def evaluate(chain, tmp_path, capsys):
    def run(task, records, *options):
        data = tiny.write_jsonl(tmp_path / "task.jsonl", records)
        capsys.readouterr()
        assert (
            tiny.trueup("eval", chain / "pretrain", "--task", task, "--data", data, *options, "--json") == 0
        )
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def plain(chain):
    """In plain transformers: a continuation's log-probability, and whether it is the greedy one."""
    model, tokenizer = (
        kind.from_pretrained(chain / "pretrain") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )

    def likelihood(context, text):
        start, ids = (
            len(tokenizer(context)["input_ids"]),
            torch.tensor(tokenizer(context + text)["input_ids"]),
        )
        logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        return logprobs.gather(1, ids[start:, None]).sum().item(), bool(
            (logprobs.argmax(1) == ids[start:]).all()
        )

    return likelihood


def texts(count=40):
    return [" ".join(chat.values()) for chat in tiny.chats(count)]


def test_perplexity_agrees_with_transformers_and_beats_the_chains(evaluate, plain, files):
    metrics = evaluate("perplexity", [{"text": text} for text in texts()])
    nats = -sum(plain("<|endoftext|>", text)[0] for text in texts())
    assert metrics["bits_per_byte"] == pytest.approx(
        nats / math.log(2) / len("".join(texts()).encode()), rel=1e-5
    )
    assert metrics["perplexity"] == pytest.approx(math.exp(nats / metrics["tokens"]), rel=1e-5)
    trained = evaluate("perplexity", [{"text": text} for text in texts()], "--train", files / "text.txt")
    assert trained["markov_2_perplexity"] < trained["markov_1_perplexity"] < metrics["markov_1_perplexity"]
    assert metrics["perplexity"] < metrics["markov_2_perplexity"]


def test_lambada_agrees_with_transformers(evaluate, plain):
    metrics = evaluate("lambada", [{"text": text} for text in texts()])
    logprobs, hits = np.array([plain(text.rsplit(" ", 1)[0], " " + text.split()[-1]) for text in texts()]).T
    assert 0 < metrics["accuracy"] == hits.mean() < 1
    assert metrics["perplexity"] == pytest.approx(math.exp(-logprobs.mean()), rel=1e-4)


def test_both_layouts_of_multiple_choice_agree_with_transformers(evaluate, plain):
    pairs = tiny.pairs(30)
    asked = [{"query": p["prompt"], "choices": [p["rejected"], p["chosen"]], "gold": 1} for p in pairs]
    wins = [
        plain(p["prompt"], " " + p["chosen"])[0] > plain(p["prompt"], " " + p["rejected"])[0] for p in pairs
    ]
    assert 0 < evaluate("multiple-choice", asked)["accuracy"] == np.mean(wins) < 1
    schemas = [
        {"context_options": [p["prompt"], "The"], "continuation": p["chosen"], "gold": 0} for p in pairs
    ]
    wins = [plain(p["prompt"], " " + p["chosen"])[0] > plain("The", " " + p["chosen"])[0] for p in pairs]
    assert evaluate("multiple-choice", schemas)["accuracy"] == np.mean(wins)


@pytest.mark.parametrize(
    "change", [{"gold": 2}, {"gold": "B"}, {"choices": "ab"}, {"choices": ["a", ""]}, {"query": None}]
)
def test_a_bad_problem_is_named_by_its_line(chain, tmp_path, change, capsys):
    good = {"query": "Q", "choices": ["a", "b"], "gold": 0}
    data = tiny.write_jsonl(tmp_path / "task.jsonl", [good, good | change])
    assert tiny.trueup("eval", chain, "--task", "multiple-choice", "--data", data) == 2
    assert "task.jsonl:2" in capsys.readouterr().err


@pytest.mark.parametrize(("count", "length"), [(2, 8), (9, 8), (10, 8), (100, 8), (100, 1), (57, 7)])
def test_sliding_windows_predict_each_token_once_with_enough_before_it(count, length):
    windows = list(sliding_windows(np.arange(count, dtype=np.int32), length))
    assert np.concatenate([window.ids[window.targets] for window in windows]).tolist() == list(
        range(1, count)
    )
    assert all(len(window.ids) <= length + 1 for window in windows)
    assert all(window.targets[0] >= length / 2 for window in windows[1:])


def test_each_chain_is_a_distribution():
    chains = MarkovBaseline(5)
    chains.train(np.random.default_rng(0).integers(4, size=60).tolist())
    for context in ([0], [1, 2], [4, 4]):
        before = np.array(chains.nats([context], train_online=False))
        after = np.array([chains.nats([[*context, token]], train_online=False) for token in range(5)])
        assert np.exp(before - after).sum(0) == pytest.approx([1, 1])
