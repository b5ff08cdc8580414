"""Every row of the layout tables has a record that it is the first to match."""

import pytest
import tiny
from tiny import assistant, user

from trueup.configs.errors import UserError
from trueup.configs.sources import Source
from trueup.data.formats.layouts import ANSWER_LAYOUTS, PROMPT_LAYOUTS
from trueup.data.formats.load import read_examples
from trueup.data.io.fields import fields_of

CHAT = [user("Why?"), assistant("good")]
HH = "\n\nHuman: Why?\n\nAssistant: "
VOTE = {"result": [{"value": {"selected": "right"}}]}

# One record for each row, in the order of the tables.
CHATS = [
    {"instruction": "Why?", "input": "", "output": "good"},
    {"messages": CHAT},
    {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "good"}]},
    {"conversation": CHAT},
    {"prompt": "Why?", "completion": "good"},
    {"question": "Why?", "answer": "good"},
    {"Q": "Why?", "A": "good"},
    {"query": "Why?", "response": "good"},
    {"질문": "Why?", "답변": "good"},
    {"input": "Why?", "output": "good"},
    {"text": "### Human: Why?### Assistant: good"},
]
PREFERENCES = [
    [{"messages": CHAT, "rejected_response": "bad"}],
    [{"chosen": HH + "good", "rejected": HH + "bad"}],
    [
        {
            "input": {"messages": CHAT[:1]},
            "preferred_output": CHAT[1:],
            "non_preferred_output": [assistant("bad")],
        }
    ],
    [{"prompt": "Why?", "chosen_response": "good", "rejected_response": "bad"}],
    [{"question": "Why?", "answer_0": "bad", "answer_1": "good", "score_0": -1, "score_1": 1}],
    [{"prompt": "Why?", "response_a": "bad", "response_b": "good", "winner": "model_b"}],
    [{"data": {}, "prompt": "Why?", "answer1": "bad", "answer2": "good", "annotations": [VOTE]}],
    [{"prompt": "Why?", "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}]}],
    [
        {"prompt": "Why?", "completion": "bad", "label": False},
        {"prompt": "Why?", "completion": "good", "label": True},
    ],
]


def first_matching(layouts, record):
    return next(layout for layout in layouts if layout.match(fields_of(record)))


@pytest.mark.parametrize(("layout", "record"), list(zip(PROMPT_LAYOUTS, CHATS, strict=True)))
def test_each_prompt_layout_gives_the_same_chat(layout, record, tmp_path):
    assert first_matching(PROMPT_LAYOUTS, record) is layout
    (example,), _ = read_examples(tiny.write_jsonl(tmp_path / "data.jsonl", [record]), "sft")
    assert (example.prompt, example.answers) == ([user("Why?")], ("good",))


@pytest.mark.parametrize(("layout", "records"), list(zip(ANSWER_LAYOUTS, PREFERENCES, strict=True)))
def test_each_answer_layout_gives_the_same_pair(layout, records, tmp_path):
    assert first_matching(ANSWER_LAYOUTS, records[0]) is layout
    (example,), _ = read_examples(tiny.write_jsonl(tmp_path / "data.jsonl", records), "preference")
    assert (example.prompt, example.answers) == ([user("Why?")], ("good", "bad"))


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"messages": CHAT, "label": 1}, {"winner": "label"}),
        ({"text": "Why?", "label": "yes"}, {"prompt": "text", "answer": "label"}),
    ],
)
def test_a_label_that_is_mapped_to_something_else_makes_no_preference(record, columns, tmp_path):
    path = tiny.write_jsonl(tmp_path / "data.jsonl", [record])
    with pytest.raises(UserError, match=r"data\.jsonl:1: no 'chosen' field"):
        read_examples([Source(path=str(path), columns=columns)], "preference")
