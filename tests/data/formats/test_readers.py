import gzip
import json
import shlex

import pytest
import tiny
from tiny import assistant, user

from trueup.configs.errors import UserError
from trueup.configs.recipe import parse_overrides
from trueup.configs.sources import Source
from trueup.data.formats.load import read_examples
from trueup.data.io import json_records
from trueup.data.types import Example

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
    ("sft", {"instruction": "Add", "context": "1, 2", "response": 3}, Example([user("Add\n\n1, 2")], ("3",))),
    ("sft", {"question": "질문", "answer": "답"}, Example(Q, ("답",))),
    ("sft", {"Q": "질문", "A": "답", "label": 0}, Example(Q, ("답",))),
    ("sft", {"instruction": "질문", "output": "답", "history": [["Hi", "Hello"]]}, Example(TURNS, ("답",))),
    ("sft", {"text": "### Human: 질문### Assistant: 답"}, Example(Q, ("답",))),
    (
        "sft",
        {"conversations": [{"from": "human", "value": "질문"}, {"from": "gpt", "value": "답"}]},
        Example(Q, ("답",)),
    ),
    (
        "sft",
        {
            "messages": [
                user([{"type": "text", "text": "질문"}]),
                assistant([{"type": "text", "value": "답"}]),
            ]
        },
        Example(Q, ("답",)),
    ),
    (
        "sft",
        {"messages": [TURNS[0], TURNS[1] | {"weight": 0}, *Q, assistant("답")]},
        Example(TURNS, ("답",), (-2,)),
    ),
    ("sft", {"prompt": "질문", "answers": ["a", "b", "c"], "scores": [1, 3, 2]}, Example(Q, ("b",))),
    ("preference", {"chosen": "a", "rejected": "b", "id": "x1"}, Example([user("")], ("a", "b"))),
    (
        "preference",
        {
            "input": {"messages": Q},
            "preferred_output": [assistant("a")],
            "non_preferred_output": [assistant("b")],
        },
        Example(Q, ("a", "b")),
    ),
    (
        "preference",
        {"conversations": Q, "chosen": {"from": "gpt", "value": "a"}, "rejected": assistant("b")},
        Example(Q, ("a", "b")),
    ),
    ("preference", {"text": [HH + " b", HH + " a"], "score": [0.5, 1.5]}, Example(TURNS, ("a", "b"))),
    ("preference", {"prompt": "질문", "responses": ["b", "a"], "ranks": [2, 1]}, Example(Q, ("a", "b"))),
    (
        "preference",
        {"prompt": "질문", "answers": [{"text": "b", "rank": 2}, {"text": "a", "rank": 1}]},
        Example(Q, ("a", "b")),
    ),
    (
        "preference",
        {"prompt": "질문", "response_a": "b", "response_b": "a", "winner": "B"},
        Example(Q, ("a", "b")),
    ),
    ("preference", {"prompt": "질문", "a1": "b", "a2": "a", "label": "a2"}, Example(Q, ("a", "b"))),
    (
        "preference",
        {"question": "질문", "answer_0": "b", "answer_1": "a", "score_0": -1, "score_1": 1},
        Example(Q, ("a", "b")),
    ),
    ("sft", {"messages": [*Q, assistant("답")], "answer": 4}, Example(Q, ("답",))),
    ("sft", {"conversation": "c7", "prompt": "질문", "completion": "답"}, Example(Q, ("답",))),
    ("prompts", {"prompt": "질문", "response_0": "a", "response_1": "b", "label": 1}, Example(Q, ("a",))),
    ("preference", {"Q": "질문", "A": "b", "B": "a", "Winner": "B"}, Example(Q, ("a", "b"))),
    (
        "preference",
        {"prompt": "질문", "responses": [assistant("a"), assistant("b")], "scores": [2, 1]},
        Example(Q, ("a", "b")),
    ),
    (
        "preference",
        {"system": "S", "chosen": [*Q, assistant("a")], "rejected": [*Q, assistant("b")]},
        Example([{"role": "system", "content": "S"}, *Q], ("a", "b")),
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
        (f'{GOOD}\n{{"chosen": "b", "rejected": "c"}}', r"a\.json:2: no 'prompt' field"),
        (f'{{"chosen": "b", "rejected": "c"}}\n{GOOD}', r"a\.json:2: this record has a 'prompt'"),
        (GOOD.replace("prompt", "instruction") + GOOD.replace("prompt", "input"), "no 'instruction' field"),
        ('{"post": "Why so?", "chosen": "b", "rejected": "c"}', r"(?s)no 'prompt' field.*prompt: post"),
        ('{"prompt": "a", "response_0": "b", "response_1": "c", "label": 1}', "would flip the preferences"),
        ('{"prompt": "a", "response1": "b", "response2": "c", "winner": 1}', "would flip the preferences"),
        ('{"prompt": "a", "answers": ["b", "c"], "ranking": [1, 0]}', "BETTER_FIELD"),
        ('{"prompt": "a", "answers": ["b", "c"], "scores": [1]}', "2 answers, but 1 scores"),
        ('{"prompt": "a", "answers": ["b", "c"], "scores": [1, NaN]}', "'scores' must be a number"),
        ('{"a": ' * 70 + "1" + "}" * 70, "nested more than 64 levels"),
        ('{"prompt": "' + "a" * 17_000_000, "longer than 16,000,000 characters"),
        (GOOD.replace('"a"', '"' + "a" * 1_100_000 + '"'), "more than 1,000,000 characters"),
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


def test_tool_use_becomes_the_same_text_from_either_layout(tmp_path):
    tools, call = [{"name": "add"}], {"name": "add", "arguments": {"a": 1}}
    asked = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": call | {"arguments": '{"a": 1}'}}],
    }
    openai = {"messages": [*Q, asked, {"role": "tool", "content": "2"}, assistant("답")], "tools": tools}
    contents = {"human": "질문", "function_call": json.dumps(call), "observation": "2", "gpt": "답"}
    sharegpt = {
        "conversations": [{"from": k, "value": v} for k, v in contents.items()],
        "tools": json.dumps(tools),
    }
    first, second = read_examples(tiny.write_jsonl(tmp_path / "a.jsonl", [openai, sharegpt]), "sft")[0]
    assert first == second and [turn["content"] for turn in first.prompt] == [
        '<tools>\n{"name": "add"}\n</tools>',
        "질문",
        '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
        "<tool_response>\n2\n</tool_response>",
    ]


def answers(tmp_path, rows, kind="preference", **options):
    source = Source(path=str(tiny.write_jsonl(tmp_path / "a.jsonl", rows)), **options)
    examples, dropped = read_examples([source], kind)
    return ["".join(example.answers) for example in examples], dropped


def test_scores_votes_and_labels_give_their_pairs_and_count_their_ties(tmp_path):
    row = {"prompt": "Q", "x": "a", "y": "b", "z": "c", "marks": [1, 5, 1], "won": [2, 0, 1.0]}
    three = {"answers": ["x", "y", "z"]}
    assert answers(tmp_path, [row], columns=three | {"scores": "marks"}) == (["ba", "bc"], {"tied": 1})
    assert answers(tmp_path, [row], columns=three | {"ranks": "marks"}) == (["ab", "cb"], {"tied": 1})
    labelled = {"winner": "won", "values": [1, 2, 0]}
    assert answers(tmp_path, [row], columns=three | labelled) == (["ba", "bc"], {"tied": 1})
    votes = [row, row | {"won": [2, "2", 1]}, row | {"won": 1}]
    assert answers(tmp_path, votes, columns={"answers": ["x", "y"]} | labelled) == (["ba", "ab"], {"tied": 1})


def test_answers_marked_one_by_one_are_paired_by_prompt_and_sft_learns_no_bad_one(tmp_path):
    marked = [("Q", "a", False), ("R", "x", False), ("Q", "b", True), ("S", "y", True)]
    rows = [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in marked]
    assert answers(tmp_path, rows) == (["ba"], {"with no other answer to compare": 2})
    assert answers(tmp_path, rows, "sft") == (["b", "y"], {"with a low score": 2})


@pytest.mark.parametrize(
    "row",
    [
        {"Ask Me": "Why so?", "Best Reply": "It is so.", "id": "7"},
        {"instruction": "Why so?", "instances": [{"input": "", "output": "It is so."}]},
    ],
)
def test_the_mapping_in_the_error_reads_the_file(tmp_path, row):
    with pytest.raises(UserError) as error:
        answers(tmp_path, [row], "sft")
    (setting,) = shlex.split(str(error.value).splitlines()[1])
    columns = parse_overrides([f"sft.{setting}"])["sft.columns"]
    assert answers(tmp_path, [row], "sft", columns=columns) == (["It is so."], {})


@pytest.mark.parametrize(
    "more",
    [
        {"A": "Paris", "B": "Rome"},
        {"choices": ["Paris"], "answer": 0},
        {"response": "It is 4.", "answer": "4"},
    ],
)
def test_a_quizs_option_or_key_is_not_taken_for_the_answer_to_learn(tmp_path, more):
    with pytest.raises(UserError, match="map it"):
        answers(tmp_path, [{"question": "Which?"} | more], "sft")


def test_the_manuals_examples_are_read(tmp_path):
    manual = (tiny.ROOT / "docs" / "data.md").read_text(encoding="utf-8")
    chats, preferences = (block.partition("```")[0].splitlines() for block in manual.split("```jsonl\n")[1:])
    for line in chats:
        assert answers(tmp_path, [json.loads(line)], "sft")[0][0] in ("Hello", "3", "안녕하세요")
    for line in preferences[:-1]:  # the last needs a second record
        assert answers(tmp_path, [json.loads(line)])[0][0].startswith(("Hello", "A text"))


def test_a_misspelt_optional_column_is_an_error(tmp_path):
    rows = [{"ask": "Q", "answer": "a"}, {"ask": "Q", "more": "R", "answer": "b"}]
    assert answers(tmp_path, rows, "sft", columns={"prompt": ["ask", "more"]})[0] == ["a", "b"]
    with pytest.raises(UserError, match="has the field 'mroe'"):
        answers(tmp_path, rows, "sft", columns={"prompt": ["ask", "mroe"]})


def test_a_picture_is_not_silently_left_out_of_a_chat(tmp_path):
    rows = [{"messages": [user(content), assistant("a")]} for content in ("Q", [{"type": "image_url"}])]
    assert answers(tmp_path, rows, "sft") == (["a"], {"with a part that is not text": 1})


@pytest.mark.parametrize("piece", [1, 7, 1 << 20])
def test_skipping_counts_each_bad_line_and_loses_no_good_one(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(json_records, "PIECE", piece)
    lines = [
        GOOD,
        GOOD[:-1],
        GOOD,
        '{"prompt": "a',
        "oops",
        json.dumps(json.loads(GOOD), indent=1),
        "{}",
        GOOD,
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines), encoding="utf-8")
    examples, dropped = read_examples(
        [Source(path=str(tmp_path / "a.jsonl"), skip_malformed=True)], "preference"
    )
    assert (len(examples), dropped) == (4, {"malformed": 4})
