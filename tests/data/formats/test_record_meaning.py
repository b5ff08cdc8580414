"""Fields that change what a record means: ratings, turns not to train, reasoning, templates and prefills."""

import json
from collections import Counter

import pytest
import templates
import tiny
from tiny import assistant, user

from trueup.configs.errors import UserError
from trueup.configs.sources import Source
from trueup.data.chat.codec import ChatCodec
from trueup.data.formats.load import read_examples
from trueup.data.io.records import ReadStats
from trueup.data.prompts import sample_prompts
from trueup.data.stats import report_examples
from trueup.data.types import Example
from trueup.pipeline.execution.init import stage_for

SYSTEM = {"role": "system", "content": "Be brief."}
THOUGHT = "<think>\nWhy.\n</think>\n\nYes"


@pytest.fixture
def read(tmp_path):
    def examples_and_account(rows, kind="sft", **columns):
        source = Source(path=str(tiny.write_jsonl(tmp_path / "a.jsonl", rows)), columns=columns or None)
        stats = ReadStats()
        return read_examples([source], kind, stats)[0], stats

    return examples_and_account


def answers(examples):
    return ["/".join(example.answers) for example in examples]


def rated(field, values, *, chat=False):
    rows = [{"prompt": f"Q{n}", "completion": f"A{n}"} for n in range(len(values))]
    if chat:
        rows = [{"messages": [user(row["prompt"]), assistant(row["completion"])]} for row in rows]
    return [row | {field: value} for row, value in zip(rows, values, strict=True)]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("Label", "1", "-1"),
        ("label", 1.0, 0.0),
        ("label", "Good", "BAD"),
        ("kto_tag", True, False),
        ("feedback", "thumbs_up", "Thumbs Down"),
        ("feedback", {"rating": "thumbsUp"}, {"rating": "thumbsDown"}),
        ("rating", "👍", "👎"),
        ("rating", 1, -1),
        ("is_correct", "yes", "no"),
        ("acceptable?", 1, 0),
        ("thumbs_down", False, True),
        ("평가", "좋음", "나쁨"),
    ],
)
def test_an_answer_that_is_rated_bad_is_left_out_and_an_unrated_one_is_not(read, field, good, bad, chat):
    examples, stats = read(rated(field, [bad, good, None, good, ""], chat=chat))
    assert answers(examples) == ["A1", "A2", "A3", "A4"]
    assert stats.dropped == {"with a low score": 1} and not stats.ignored


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("label", [0, 1, 2]),
        ("label", ["sport", "news"]),
        ("label", [1, 2]),
        ("feedback", ["See me.", "Nice!"]),
    ],
)
def test_a_category_or_a_comment_is_no_rating(read, field, values):
    examples, stats = read(rated(field, values))
    assert len(examples) == len(values) and list(stats.ignored) == [field]


@pytest.mark.parametrize(
    "rows",
    [
        rated("rating", [5, 1, 3]),
        rated("score", [0.9, 0.2]),
        rated("label", [1, 0, -1]),
        rated("label", [0, 0]),
        rated("label", ["positive", "negative"]),
        rated("label", ["good", "bad", "so-so"]),
        [{"prompt": f"Film {n}", "completion": ["dull", "fun"][n % 2], "label": n % 2} for n in range(6)],
    ],
)
def test_a_field_of_unclear_meaning_is_refused_until_the_user_says(read, rows):
    with pytest.raises(UserError, match=r"(?s)a\.jsonl:1: the field.*min_rating.*rating: \[\]"):
        read(rows)
    assert len(read(rows, rating=[])[0]) == len(rows)


@pytest.mark.parametrize("fields", [("Q", "A", "label"), ("label", "A", "Q"), ("id", "Q", "A", "label")])
def test_the_first_topic_of_the_korean_chatbot_data_is_no_rating_in_any_order_of_columns(read, fields):
    rows = [{"id": n, "Q": f"Q{n}", "A": f"A{n}", "label": 0} for n in range(2)]
    assert answers(read([{name: row[name] for name in fields} for row in rows])[0]) == ["A0", "A1"]


def test_a_scale_is_cut_at_the_users_threshold_in_a_field_of_any_name(read):
    assert answers(read(rated("rating", [5, 1, 4]), min_rating=4)[0]) == ["A0", "A2"]
    assert answers(read(rated("Note", [5, 1, 4]), rating="Note", min_rating=5)[0]) == ["A0"]


def test_rated_chats_give_pairs_where_a_prompt_has_several_and_init_sends_them_there(read, tmp_path):
    rows = [{"messages": [user("Q"), assistant(text)], "kto_tag": text == "a"} for text in "ba"]
    assert answers(read(rows, "preference")[0]) == ["a/b"]
    assert stage_for(tmp_path / "a.jsonl") == "reward"
    for values in ([True, False], [0, 1, 2]):
        assert stage_for(tiny.write_jsonl(tmp_path / "b.jsonl", rated("label", values))) == "sft"


@pytest.mark.parametrize(
    "mark",
    [
        {"loss": False},
        {"train": "false"},
        {"training": False},
        {"loss_mask": 0},
        {"weight": "0.0"},
        {"masked": True},
        {"label": False},
        {"rating": -1},
        {"feedback": {"rating": "thumbsDown"}},
    ],
)
def test_a_turn_that_is_marked_not_to_be_trained_is_context_and_is_counted(read, mark):
    turns = [user("a"), assistant("b") | mark, user("c"), assistant("d") | {"loss": True}]
    examples, stats = read([{"messages": turns}, {"messages": turns[:2]}])
    assert examples == [Example([user("a"), assistant("b"), user("c")], ("d",), (-2,))]
    assert stats.notes == {"turns marked not to be trained": 2} and stats.dropped.total() == 1


@pytest.mark.parametrize(
    "row",
    [
        *(
            {"messages": [user("Q"), assistant("Yes") | {field: "Why."}]}
            for field in ("reasoning_content", "thinking", "reasoning")
        ),
        *(
            {"messages": [user("Q"), assistant([part, {"type": "text", "text": "Yes"}])]}
            for part in (
                {"type": "reasoning", "value": "Why."},
                {"type": "thinking", "thinking": "Why."},
                {"type": "thinking", "thinking": [{"type": "text", "text": "Why."}]},
            )
        ),
        {"messages": [user("Q"), assistant(THOUGHT) | {"reasoning_content": "Why."}]},
        {"question": "Q", "reasoning": "<think>Why.</think>", "answer": "Yes"},
    ],
)
def test_reasoning_is_kept_wherever_the_record_has_it(read, row):
    assert read([row])[0] == [Example([user("Q")], (THOUGHT,))]


def test_a_column_of_reasoning_can_be_named_or_left_out(read):
    assert answers(read([{"q": "Q", "cot": "Why.", "a": "Yes"}], reasoning="cot")[0]) == [THOUGHT]
    assert answers(read([{"q": "Q", "reasoning": "Why.", "a": "Yes"}], reasoning=[])[0]) == ["Yes"]


@pytest.mark.parametrize("name", ["qwen2_5", "phi4", "llama3", "phi3", "tinyllama"])
def test_text_that_has_a_well_known_template_is_read_as_its_turns(read, name):
    words, prompt = templates.tokenizer(name), [SYSTEM, user("a"), assistant("b"), user("c")]
    cued = words.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    whole = words.apply_chat_template([*prompt, assistant("d")], tokenize=False)
    for row in ({"text": whole}, {"prompt": cued, "completion": whole.removeprefix(cued)}):
        assert read([row])[0] == [Example(prompt, ("d",))]


def test_llama_2s_text_and_an_answer_with_an_end_token(read):
    text = "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\na [/INST] b </s><s>[INST] c [/INST] d </s>"
    assert read([{"text": text}])[0] == [Example([SYSTEM, user("a"), assistant("b"), user("c")], ("d",))]
    assert answers(read([{"prompt": "a", "completion": "b<|im_end|>\n"}])[0]) == ["b"]


def test_text_that_has_the_models_own_template_is_refused_by_its_cause(read):
    words = templates.tokenizer("gptoss")
    text = words.apply_chat_template([user("a")], tokenize=False, add_generation_prompt=True)
    examples, stats = read([{"prompt": text, "completion": "b"}])
    with pytest.raises(UserError, match="already has a chat template"):
        report_examples(examples, "sft", stats, ChatCodec(words), 256)


def test_a_prefill_is_counted_in_a_prompt_and_starts_the_answer_in_a_chat(read):
    row = {"prompt": [user("Colour?"), assistant("It is")]}
    examples, stats = read([row], "prompts")
    assert examples[0].prompt == [user("Colour?")] and stats.notes.total() == 1
    assert not read([{"messages": row["prompt"]}], "prompts")[1].notes
    assert read([row | {"completion": " red."}])[0] == [Example([user("Colour?")], ("It is red.",))]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant("a")], "rejected_response": "b"},
        {"messages": [user("Q"), assistant("a")], "rejected_messages": [user("Q"), assistant("b")]},
        {"query": "Q", "response": "a", "rejected_response": "b"},
    ],
)
def test_a_rejected_response_beside_a_chat_makes_a_pair(read, row):
    assert read([row], "preference")[0] == [Example([user("Q")], ("a", "b"))]
    assert read([row])[0] == [Example([user("Q")], ("a",))]


def test_tools_are_offered_from_a_column_of_any_name_and_in_whole_conversations(read):
    offer = {"role": "system", "content": 'Be brief.\n\n<tools>\n{"name": "add"}\n</tools>'}
    for tools in ([{"name": "add"}], '[{"name": "add"}]', ['{"name": "add"}'], {"name": "add"}):
        row = {"asked": [SYSTEM, user("Q")], "kit": tools, "said": assistant("a")}
        assert read([row], prompt="asked", answer="said", tools="kit")[0][0].prompt == [offer, user("Q")]
    sides = {side: [SYSTEM, user("Q"), assistant(side)] for side in ("chosen", "rejected")}
    assert read([sides | {"tools": [{"name": "add"}]}], "preference")[0][0].prompt[0] == offer
    with pytest.raises(UserError, match="'kit' must be a list of tools"):
        read([{"q": "Q", "a": "a", "kit": "a hammer"}], tools="kit")


@pytest.mark.parametrize("columns", [{}, {"winner": "annotations.result.value.selected"}])
def test_label_studios_votes_decide_by_majority(read, columns):
    def task(*votes):
        comment = {"type": "textarea", "value": {"text": ["Close."]}}
        submitted = [
            {"result": [comment, {"type": "pairwise", "value": {"selected": vote}}]} for vote in votes
        ]
        skipped = {"was_cancelled": True, "result": [{"value": {"selected": "left"}}]}
        return {"data": {"prompt": "Q", "answer1": "a", "answer2": "b"}, "annotations": [*submitted, skipped]}

    rows = [task("right", "left", "right"), task("left"), task("left", "right"), task()]
    examples, stats = read(rows, "preference", **columns)
    assert answers(examples) == ["b/a", "a/b"] and stats.dropped == {"tied": 1, "without a vote": 1}


@pytest.mark.parametrize("names", [("score_chosen", "score_rejected"), ("chosen-rating", "rejected-rating")])
def test_a_pair_that_its_own_scores_contradict_is_left_out_and_counted(read, names):
    pair = {"prompt": "Q", "chosen": "a", "rejected": "b"}
    rows = [pair | dict(zip(names, scores, strict=True)) for scores in ((9, 2), (7, 7), (1, 4), (None, None))]
    examples, stats = read(rows, "preference")
    assert len(examples) == 2 and stats.dropped == {"tied": 1, "whose scores prefer the rejected answer": 1}
    assert len(read(rows, "preference", chosen="chosen", rejected="rejected")[0]) == 4


def test_the_start_that_two_texts_share_is_their_prompt_and_a_base_model_reads_them_whole(read):
    row = {"chosen": "Hi. Which fox? It is red. Yes.", "rejected": "Hi. Which fox? It is red. No."}
    (example,), _ = read([row], "preference")
    assert (example.question, example.answers) == ("Hi. Which fox?", ("It is red. Yes.", "It is red. No."))
    codec = ChatCodec(tiny.tokenizer(chat=False))
    assert [codec.decode_text(sequence.ids.tolist()) for sequence in codec.encode(example, 99)] == list(
        row.values()
    )
    assert read([row], "prompts")[0][0].question == "Hi. Which fox?"


def test_records_that_share_a_prompt_are_each_drawn_for_a_scorer_that_reads_them(read):
    examples, _ = read([{"prompt": "Q", "gold": gold} for gold in "abca"], "prompts")
    codec = ChatCodec(tiny.tokenizer())
    drawn = sample_prompts(examples, codec, 99, 0, Counter(), by_record=True)
    assert sorted(json.dumps(prompt.record["gold"]) for prompt in drawn) == ['"a"', '"b"', '"c"']
    assert len(list(sample_prompts(examples, codec, 99, 0, Counter()))) == 1
