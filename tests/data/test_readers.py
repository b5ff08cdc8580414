import gzip
import json
import random

import pytest
import tiny
from tiny import assistant, user

from trueup.configs.errors import UserError
from trueup.data.files import read_documents
from trueup.data.layouts import Example, read_examples
from trueup.data.splits import divide, split_of

Q, TURNS = [user("질문")], [user("Hi"), assistant("Hello"), user("질문")]
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: 질문\n\nAssistant:"
LAYOUTS = [
    ("sft", {"messages": [*TURNS, assistant("답")]}, Example(TURNS, ("답",))),
    ("sft", {"messages": [*Q, assistant("답"), user("Bye")]}, Example(Q, ("답",))),
    ("sft", {"prompt": "질문", "completion": "답<|endoftext|>"}, Example(Q, ("답",))),
    ("sft", {"Prompt": TURNS, "Completion": [assistant("답")]}, Example(TURNS, ("답",))),
    ("sft", {"instruction": "질문", "input": None, "output": "답"}, Example(Q, ("답",))),
    ("sft", {"instruction": "Add", "input": "1, 2", "output": "3"}, Example([user("Add\n\n1, 2")], ("3",))),
    ("sft", {"prompt": "질문", "chosen": "a", "rejected": "b"}, Example(Q, ("a",))),
    ("preference", {"prompt": "질문", "chosen": "a", "rejected": ""}, Example(Q, ("a", ""))),
    ("preference", {"chosen": HH + " a", "rejected": HH + " b"}, Example(TURNS, ("a", "b"))),
    ("preference", {"prompt": HH, "chosen": "a", "rejected": "b"}, Example(TURNS, ("a", "b"))),
    (
        "preference",
        {"prompt": "질문", "chosen": [*Q, assistant("a")], "rejected": [*Q, assistant("b")]},
        Example(Q, ("a", "b")),
    ),
    ("prompts", "질문", Example(Q)),
    ("prompts", {"id": 4, "prompt": "질문"}, Example(Q)),
    ("prompts", {"messages": TURNS}, Example(TURNS)),
    ("prompts", {"chosen": HH + " a", "rejected": HH + " b"}, Example(TURNS, ("a",))),
]
FORMS = {
    "a.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "a.jsonl": lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode(),
    "WINDOWS.JSONL": lambda rows: "".join(json.dumps(row) + "\r\n\r\n" for row in rows).encode("utf-8-sig"),
    "a.json.gz": lambda rows: gzip.compress(json.dumps(rows).encode()),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("kind", "record", "expected"), LAYOUTS)
def test_each_layout_reads_the_same_in_each_form(tmp_path, name, kind, record, expected):
    (tmp_path / name).write_bytes(FORMS[name]([record, record]))
    assert read_examples(tmp_path / name, kind) == ([expected, expected], {})


def test_a_text_file_is_a_prompt_on_each_line(tmp_path):
    (tmp_path / "p.txt").write_bytes("질문\r\n\r\n[1] Hi\r\n".encode())
    assert read_examples(tmp_path / "p.txt", "prompts")[0] == [Example(Q), Example([user("[1] Hi")])]


GOOD = '{"prompt": "a", "chosen": "b", "rejected": "c"}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f'{GOOD}\n\n{{"prompt": "a", "chosen": "b"}}',
            r"a\.json:3: no 'rejected' field \(found: prompt, chosen\)",
        ),
        (f'[{GOOD},\n{{"prompt": "a", "chosen": 5, "rejected": "c"}}]', r"a\.json:2: 'chosen' must be text"),
        (f'{GOOD}\n{{"prompt": "a\n{GOOD}', r"a\.json:2: .*not valid JSON"),
        ('{"chosen": "b", "rejected": "c"}', r"a\.json:1: no 'prompt' field"),
        ('{"prompt": [{"role": "bot"}], "chosen": "b", "rejected": "c"}', r"a\.json:1: 'prompt\[0\]' needs"),
        ('{"prompt": "\\ud83d", "chosen": "b", "rejected": "c"}', "surrogate"),
        (f"[{GOOD},\n{GOOD}", "Is the file whole"),
        (f"[{GOOD}]\n[{GOOD}]", "Is the file whole"),
        ("[" * 100000, "not valid JSON"),
        ("[]", "nothing to train on"),
        ('{"prompt": "a", "chosen": "b", "rejected": "b"}', "1 with identical answers"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_record_is_named_by_file_line_and_field(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_examples(tmp_path / "a.json", "preference")


def test_records_that_teach_nothing_are_counted_by_reason(tmp_path):
    rows = [json.loads(GOOD), {"chosen": HH + " a", "rejected": HH.replace("Hi", "Ho") + " b"}]
    rows.append({"prompt": " ", "chosen": "b", "rejected": "c"})
    examples, dropped = read_examples(tiny.write_jsonl(tmp_path / "a.jsonl", rows), "preference")
    assert len(examples) == 1 and dropped == {
        "differing before the last answer": 1,
        "with an empty prompt": 1,
    }


def test_documents_end_at_markers_or_else_at_blank_lines(tmp_path):
    paragraph = "가나다 " * 599 + "끝"
    path = tmp_path / "a.txt"
    path.write_text(f"{paragraph}\n\nmore\n<|endoftext|>\ntwo<|endoftext|>three", encoding="utf-8")
    assert list(read_documents(path)) == [f"{paragraph}\n\nmore", "two", "three"]
    path.write_text(f"{paragraph}\n\nshort\n\n{paragraph}\n", encoding="utf-8-sig")
    assert list(read_documents(path)) == [paragraph, f"short\n\n{paragraph}"]
    assert list(read_documents(tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}]))) == ["one"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "한글".encode("cp949")),
        ("a.txt", "text".encode("utf-16-le")),
        ("a.gz", b"no"),
        ("a.txt", b" "),
    ],
)
def test_text_that_cannot_be_read_is_never_guessed_at(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        list(read_documents(tmp_path / name))


def test_a_prompts_split_ignores_order_spelling_and_later_turns():
    examples = [Example([user(f"Question {n} 한글")]) for n in range(2000)]
    train, unseen = divide(examples, 0.1)
    assert len(unseen) == pytest.approx(200, abs=40) and len(train) + len(unseen) == 2000
    assert divide(random.Random(0).sample(examples, 2000), 0.1)[1] == unseen
    for example in unseen:
        typed = " " + example.prompt[0]["content"].upper().replace("한", "\u1112\u1161\u11ab")
        assert (
            split_of([user(typed), assistant("a"), user("b")], 0.1)
            == split_of(example.prompt, 0.1)
            != "train"
        )
