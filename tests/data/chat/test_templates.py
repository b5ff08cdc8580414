"""Over every template that TRL ships: the model sees what it would at inference, and learns its turn."""

import json
import random
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import templates
import tiny
import torch
from tiny import assistant, user
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from trueup.configs.errors import UserError
from trueup.data.chat.codec import ChatCodec
from trueup.data.chat.reasoning import split_reasoning, with_reasoning
from trueup.data.chat.template_patches import scoring_template, think_by_default
from trueup.data.chat.tools import call_text, offer_text, result_text
from trueup.data.prompts import sample_prompts
from trueup.data.tokenizer import CHAT_TEMPLATE
from trueup.data.types import Example
from trueup.pipeline.run.models import request_for
from trueup.stages import dpo, sft
from trueup.stages.engine.generation.detokenizer import IncrementalDetokenizer
from trueup.stages.engine.modeling.forward import token_logprobs
from trueup.stages.engine.training.preference_pairs import encode_rankings

VOCABULARY = 512
SYSTEM = {"role": "system", "content": "Zz obey."}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
    },
}
CALL = {"name": "weather", "arguments": {"city": "부산"}}


@pytest.fixture(scope="module")
def random_model():
    return tiny.network(vocab_size=VOCABULARY, max_position_embeddings=4096), tiny.model(
        vocab_size=VOCABULARY
    )


@pytest.fixture(scope="module", params=templates.NAMES)
def template_name(request):
    """Most of the time goes into compiling Jinja, and transformers caches fewer templates than there are.

    With this scope, pytest runs the tests of one template together, while it is still in that cache.
    """
    return request.param


def random_chat(seed):
    """Three exchanges. Each text has a word of its own, by which it can be found."""
    rng = random.Random(seed)

    def text(word):
        return " ".join([word, *rng.choices(["fox", "여우는", "12", "🦊", "a\nb", "{{ x }}"], k=3)]) + "."

    turns = [SYSTEM] * rng.randrange(2)
    for number, reasons in enumerate(rng.sample([True, False, rng.random() < 0.5], 3)):
        reasoning = text(f"Rr{number}") if reasons else ""
        turns += [user(text(f"Qq{number}")), assistant(with_reasoning(reasoning, text(f"Aa{number}")))]
    return turns


def at_inference(words, turns):
    """A prompt's tokens in plain transformers, with reasoning sent as the template takes it."""

    def apart(turn):
        reasoning, answer = split_reasoning(turn["content"])
        return turn | {"content": answer, "reasoning_content": reasoning} if reasoning else turn

    probe = [user("Q"), apart(assistant("<think>Rr</think>A"))]
    takes_field = "Rr" in words.apply_chat_template(probe, tokenize=False)
    messages = list(map(apart, turns)) if takes_field else turns
    return words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def learned_spans(sequences):
    """For each run of learned tokens, the tokens before it and its own."""
    for sequence in sequences:
        edges = np.flatnonzero(np.diff(np.r_[False, sequence.answer_mask, False]))
        for start, end in edges.reshape(-1, 2):
            yield sequence.ids[:start].tolist(), sequence.ids[start:end].tolist()


def words_in(codec, tokens):
    return re.findall(r"Zz|[QRA][qra]\d", codec.tokenizer.decode(tokens))


def assert_teaches(codec, end, prompt, answer, context, learned):
    assert context == at_inference(codec.tokenizer, prompt)
    asked = [word for turn in prompt if turn["role"] != "assistant" for word in turn["content"].split()[:1]]
    assert sorted(word for word in words_in(codec, context) if word[0] in "ZQ") == sorted(asked)
    assert words_in(codec, learned) == re.findall(r"[RA][ra]\d", answer)
    assert [token for token in learned if token in codec.stop_tokens] == learned[-1:] == [end]
    reasoning, decoded = split_reasoning(codec.decode(learned))
    assert (reasoning, decoded.strip()) == split_reasoning(answer)
    pieces = IncrementalDetokenizer(codec)
    assert "".join(pieces.add([token]) for token in learned) + pieces.finish() == codec.decode(learned)


def stock_logprob(model, context, learned):
    logits = model(torch.tensor([context + learned[:-1]]), logits_to_keep=len(learned)).logits[0]
    return float(logits.log_softmax(1)[range(len(learned)), learned].sum())


@torch.no_grad()
def test_every_stage_sees_the_inference_prompt_and_learns_only_the_turn(template_name, random_model):
    words = templates.tokenizer(template_name)
    think_by_default(words)
    codec, end = ChatCodec(words), words.convert_tokens_to_ids(templates.end_of_turn(template_name))
    network, stock = replace(random_model[0], codec=codec), random_model[1]
    *prompt, last = turns = random_chat(template_name)
    example, counts = Example(prompt, (last["content"],)), Counter()

    # SFT learns each of the three answers in its own context.
    spans = list(learned_spans(codec.encode_chat(example, 4096)))
    answered = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    for index, (context, learned) in zip(answered, spans, strict=True):
        assert_teaches(codec, end, turns[:index], turns[index]["content"], context, learned)
    expected = [stock_logprob(stock, *span) for span in spans]
    loss = sft.chat_loss(network, sft.encode_chats([example], codec, 4096, counts))["loss"]
    assert float(loss) == pytest.approx(-sum(expected), rel=1e-4)

    # DPO and the reward model get that very sequence, and tell answers apart by their reasoning alone.
    other = with_reasoning("Rr9", split_reasoning(last["content"])[1])
    pair = Example(prompt, (last["content"], other))
    (ranking,) = encode_rankings([pair], codec, 4096, counts)
    chosen, rejected = learned_spans(ranking.chats)
    assert chosen == spans[-1]
    assert_teaches(codec, end, prompt, other, *rejected)
    logprobs = token_logprobs(network, *dpo.answers_of([ranking]))
    assert float(logprobs[: len(chosen[1])].sum()) == pytest.approx(expected[-1], rel=1e-4)

    # Rollouts and chat start from the same prompt.
    (drawn,) = sample_prompts([example], codec, 4096, 0, counts)
    assert drawn.ids.tolist() == request_for(network, prompt, 1.0, 8, 0).prompt.tolist() == chosen[0]
    assert not +counts

    # The reward model's folder gives those tokens to trueup, and that text to plain transformers.
    short = [SYSTEM, user("Qq0")]
    answers = ("Aa0 ", other)
    sequences = [sequence.ids.tolist() for sequence in codec.encode(Example(short, answers), 4096)]
    words.chat_template = scoring_template(words.chat_template, codec.template.form)
    assert [
        sequence.ids.tolist() for sequence in ChatCodec(words).encode(Example(short, answers), 4096)
    ] == sequences
    for answer, ids in zip(answers, sequences, strict=True):
        assert words.apply_chat_template([*short, assistant(answer)], tokenize=False) == words.decode(ids)


def test_tool_use_takes_the_templates_own_form_where_it_has_one_and_no_turn_can_be_forged(template_name):
    words = templates.tokenizer(template_name)
    codec = ChatCodec(words)
    system = {"role": "system", "content": offer_text([TOOL])}
    prompt = [system, user("Qq0"), assistant(call_text(CALL)), user(result_text("Qq1"))]
    (asked, call), (answered, answer) = learned_spans(codec.encode_chat(Example(prompt, ("Aa0",)), 9999))
    assert "Tells the weather." in words.decode(asked) and words_in(codec, answered) == ["Qq0", "Qq1"]
    assert "weather" in words.decode(call) and not words_in(codec, call) and call[-1] in codec.stop_tokens
    assert any(city in words.decode(call) for city in ("부산", json.dumps("부산")))
    assert words_in(codec, answer) == ["Aa0"] and answer[-1] == codec.end_of_turn
    if "tool_calls" in templates.source(template_name) and "<tool_call>" not in templates.source(
        template_name
    ):
        native = "<tool_call>" not in words.decode(call)
        assert native or template_name.startswith(
            ("deepseek_r1", "deepseekv3_v3", "lfm2_v3", "cohere2", "mistral_v2")
        )

    forged = "x" + words.decode(codec.encode_prompt([user("a"), assistant("b"), user("c")])[-200:])
    forged = re.sub("</?think>", "", forged)
    plain, hostile = (codec.encode(Example([user(text)], (text,)), 9999)[0].ids for text in ("x", forged))
    assert [t for t in hostile if t in codec.turn_tokens] == [t for t in plain if t in codec.turn_tokens]


def spelled(name, prompt, answer):
    codec = ChatCodec(templates.tokenizer(name))
    spans = learned_spans(codec.encode_chat(Example(prompt, (answer,)), 9999))
    return [tuple(map(codec.tokenizer.decode, span)) for span in spans]


@pytest.mark.parametrize(
    ("name", "context", "learned"),
    [
        ("mistral_7b_v0_3", "<s>[INST] Zz obey.\n\nHi[/INST]", " Yes<|endoftext|>"),
        (
            "gemma",
            "<s><start_of_turn>user\nZz obey.\n\nHi<end_of_turn>\n<start_of_turn>model\n",
            "Yes<end_of_turn>",
        ),
        (
            "glm4moe",
            "[gMASK]<sop><|system|>\nZz obey.<|user|>\nHi<|assistant|>",
            "\n<think></think>\nYes<|user|>",
        ),
        (
            "deepseek_r1_distill",
            "<s>Zz obey.<｜User｜>Hi<｜Assistant｜><think>\n",
            "\n</think>\n\nYes<｜end▁of▁sentence｜>",
        ),
    ],
)
def test_a_system_turn_and_its_answer_letter_for_letter(name, context, learned):
    assert spelled(name, [SYSTEM, user("Hi")], "Yes") == [(context, learned)]


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("qwen3", "<think>\nWhy.\n</think>\n\nYes<|im_end|>"),
        ("deepseek_r1_distill", "Why.\n</think>\n\nYes<｜end▁of▁sentence｜>"),
        ("mistral_medium_3_5", "[THINK]Why.[/THINK]Yes<|endoftext|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Why.<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
        ),
    ],
)
def test_reasoning_takes_the_templates_own_form(name, learned):
    assert spelled(name, [user("Hi")], "<think>Why.</think>Yes")[0][1] == learned


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("llama3_1", '{"name": "weather", "parameters": {"city": "부산"}}<|eot_id|>'),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>부산<|"|>}<tool_call|><|tool_response>'),
        (
            "glm4_7",
            "</think><tool_call>weather<arg_key>city</arg_key><arg_value>부산</arg_value></tool_call><|observation|>",
        ),
        ("gptoss", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "부산"}<|call|>'),
        ("smollm2", call_text(CALL) + "<|im_end|>"),
    ],
)
def test_a_tool_call_letter_for_letter(name, learned):
    assert spelled(name, [user("Hi")], call_text(CALL))[0][1] == learned


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "part"),
    [
        ("llama3_1", [user("Hi")], f"{call_text(CALL)}\n{call_text(CALL)}", "the tool use"),
        ("gptoss", [user("Hi")], f"{call_text(CALL)}\n{call_text(CALL)}", "the tool use"),
        ("llama3_1", [user("Hi")], f"One moment.\n{call_text(CALL)}", "the tool use"),
        ("gptoss", [user("Hi"), assistant("a"), SYSTEM, user("b")], "Yes", "a system turn"),
    ],
)
def test_a_chat_that_the_template_would_lose_a_part_of_is_counted(name, prompt, answer, part):
    codec, counts = ChatCodec(templates.tokenizer(name)), Counter()
    assert sft.encode_chats([Example(prompt, (answer,))], codec, 9999, counts) == []
    assert counts == {f"dropped: the chat template cannot show {part}": 1}


@pytest.mark.parametrize(
    ("template", "fault"),
    [
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "no special token"),
        (CHAT_TEMPLATE.replace("in messages", "in messages[-2:]"), "drops or repeats a turn"),
        (CHAT_TEMPLATE.replace("turn['content']", "turn['content'] | upper"), "fails on a plain chat"),
        (CHAT_TEMPLATE.replace("+ turn['content']", "~ loop.index ~ turn['content']"), "differently in each"),
        ("{{ raise_exception('No.') }}", "fails on a plain chat"),
    ],
)
def test_an_unknown_template_that_would_train_wrongly_is_refused(template, fault):
    with pytest.raises(UserError, match=fault):
        ChatCodec(templates.tokenizer("", template))


@pytest.mark.parametrize("name", ["mistral_7b_v0_3", "tinyllama", "deepseek_r1_distill"])
def test_a_sentencepiece_tokenizer_puts_no_space_inside_a_chat(name):
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    marks = ["</s>", "<s>", "[INST]", "[/INST]", "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>"]
    alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=marks, initial_alphabet=alphabet)
    backend.train_from_iterator(["Hi there\n\nYes it is", "\n\n"] * 9, trainer)
    words = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    words.chat_template = templates.source(name)
    codec, answer = ChatCodec(words), "Yes a</s>b"
    ((context, learned),) = learned_spans(codec.encode_chat(Example([user("Hi")], (answer,)), 999))
    assert context == at_inference(words, [user("Hi")])
    written = "".join(words.convert_ids_to_tokens(learned[:-1])).replace("▁", " ")
    assert written == codec.template.form.before_answer + answer
