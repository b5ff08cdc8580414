import io
import os
import pty
import select
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch

from trueup.pipeline.inference import chat
from trueup.stages.engine.generation import kv_cache
from trueup.stages.engine.generation.detokenizer import IncrementalDetokenizer
from trueup.stages.engine.generation.sampler import Request, Sampler


@pytest.fixture
def talk(monkeypatch, capsys):
    """Pipe lines into `trueup chat`. Returns the conversations that the model saw, and the output."""

    def run(lines, *arguments):
        seen, request = [], chat.request_for
        monkeypatch.setattr(
            chat, "request_for", lambda n, turns, *a: seen.append(turns) or request(n, turns, *a)
        )
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        assert tiny.trueup("chat", *arguments) == 0
        return [[turn["content"] for turn in turns] for turns in seen], capsys.readouterr()

    return run


def test_a_conversation_carries_its_history_until_it_is_reset(chain, talk):
    seen, output = talk(
        ["One?", "", "둘?", "/reset", "Three?", "/exit", "Four?"], chain, "--system", "Be brief."
    )
    assert [turns[1::2] for turns in seen] == [["One?"], ["One?", "둘?"], ["Three?"]]
    assert {turns[0] for turns in seen} == {"Be brief."} and seen[1][2] == output.out.splitlines()[0]
    assert "Ask about animals." in output.err


def test_retry_and_stage_put_the_same_conversation_to_another_model(chain, talk):
    lines = ["/retry", "One?", "Two?", "/stage sft", "/retry", "/stage reward", "/stage pretrain", "/retry"]
    seen, output = talk(lines, chain)
    assert seen[2] == seen[1] and seen[3] == ["Two?"]  # a pretrained model only continues the line
    assert all(
        text in output.err for text in ("nothing to answer", "Name one of: pretrain, sft, ppo", "continues")
    )


def test_a_seed_gives_the_same_answers_and_a_full_context_is_announced(tmp_path, talk):
    arguments = (
        ["Tell me more. " * 4] * 5,
        tiny.save(tmp_path),
        "--max-new-tokens",
        30,
        "--top-p",
        0.9,
        "--seed",
    )
    first, again, other = (talk(*arguments, seed)[1] for seed in (1, 1, 2))
    assert first.out == again.out != other.out and "no longer sees the oldest turns" in first.err


def test_ctrl_c_ends_the_answer_and_not_the_program(chain, talk, monkeypatch):
    def interrupted(*_):
        yield "\x1b[2J[bold]\r"
        raise KeyboardInterrupt

    monkeypatch.setattr(chat, "stream_answer", interrupted)
    seen, output = talk(["One?", "Two?"], chain)
    assert seen[1] == ["One?", "\x1b[2J[bold]\r", "Two?"] and output.out == "\\x1b[2J[bold]\\x0d\n" * 2


def test_a_terminal_has_line_editing_and_history(chain):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trueup.pipeline", "chat", chain]
    environment = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)

    def typed(keys, expected):
        os.write(ours, keys.encode())
        shown = b""
        while expected.encode() not in shown or b"\x1b[?2004h" not in shown.partition(expected.encode())[2]:
            assert select.select([ours], [], [], 60)[0], shown
            shown += os.read(ours, 4096)

    try:
        typed("", "/exit leaves")
        typed("stage sfx\x7ft\x01/\r", "Now sft answers")  # backspace, and to the start of the line
        typed("\x1b[A\r", "Now sft answers")  # up
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()


@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma2", "gpt2", "lfm2"])
def test_the_cache_carries_over_between_turns_and_changes_no_answer(architecture, monkeypatch):
    network, rng, read = tiny.network(architecture), np.random.default_rng(0), []
    sampler, prompt, forward = Sampler(network), np.empty(0, np.int32), kv_cache.run_packed
    monkeypatch.setattr(kv_cache, "RESUMED_TOKENS", 8)
    monkeypatch.setattr(
        kv_cache, "run_packed", lambda n, ids, *a: read.append(len(ids)) or forward(n, ids, *a)
    )
    for turn, kept in enumerate([0, None, None, 9, None]):  # also back to an earlier turn, as /retry goes
        prompt = np.append(prompt[:kept], rng.integers(4, 400, 12)).astype(np.int32)
        request = Request(prompt, 6, seed=turn)
        (expected,) = Sampler(network).generate([request])
        read.clear()
        assert list(sampler.stream(request)) == expected.tokens and sum(read) <= 12 + 6
        prompt = np.append(prompt, expected.tokens)


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (0, 0.3), (40, 0.1), (0, 0.0)])
def test_top_k_and_top_p_keep_exactly_the_likeliest_tokens(top_k, top_p):
    network, prompt = tiny.network(), np.arange(5, 9, dtype=np.int32)
    ordered = (
        (tiny.model()(torch.tensor(prompt).long()[None]).logits[0, -1] / 0.8)
        .softmax(-1)
        .sort(descending=True)
    )
    count = min(int((ordered.values.cumsum(0) < top_p).sum()) + 1, top_k or 400)
    requests = [Request(prompt, 1, 0.8, seed, top_p=top_p, top_k=top_k) for seed in range(600)]
    assert {reply.tokens[0] for reply in Sampler(network).generate(requests)} == set(
        ordered.indices[:count].tolist()
    )


@pytest.mark.parametrize(
    ("stops", "expected"),
    [((), "뷁 中文 🦊👩‍🔬 fox"), (["文 🦊", "fox"], "뷁 中"), (["foxes", "中x"], "뷁 中文 🦊👩‍🔬 fox")],
)
def test_streamed_chunks_are_whole_characters_up_to_a_stop(stops, expected):
    codec = tiny.network().codec
    detokenizer = IncrementalDetokenizer(codec, stops)
    texts = [detokenizer.add([token]) for token in codec.tokenizer("뷁 中文 🦊👩‍🔬 fox")["input_ids"]]
    texts.append(detokenizer.finish())
    assert "".join(texts) == expected and len([text for text in texts if text]) > 2
