import gzip

import openpyxl
import pytest
import tiny

from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe, sources_in
from trueup.data.formats.labelled import LabelledText, read_labelled_texts
from trueup.data.formats.load import read_examples
from trueup.data.formats.task_encoding import TASK_TOKENS, encode_task_inputs, task_of, with_task_tokens
from trueup.data.io.records import ReadStats

ROWS = [
    ("A plane, at last.", 'He said "go".', "3.8"),
    ("여우가 달린다", "A fox runs.", "1"),
    ("Two of them", "2", "0.5"),
]


def read(path, columns=None, labelled=True, stats=None):
    sources = build_recipe({"finetune.data": str(path), "finetune.columns": columns}).data_of("finetune")
    return read_labelled_texts(sources, stats or ReadStats(), labelled=labelled)


def written(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def cases(*rows):
    return [
        LabelledText(tuple(row[:-1]), str(row[-1]), (), f"line {number}")
        for number, row in enumerate(rows, 1)
    ]


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("header", [None, ("Sentence1", "Sentence2", "Score")])
def test_a_table_reads_the_same_with_a_header_or_by_numbers(separator, header, tmp_path):
    rows = [header, *ROWS] if header else ROWS
    lines = [separator.join('"' + cell.replace('"', '""') + '"' for cell in row) for row in rows]
    path = written(tmp_path / "pairs.csv", "\r\n\r\n".join(lines), "utf-8-sig")
    examples = read(path, None if header else {"text": [1, 2], "label": 3})
    assert [(*case.texts, case.label) for case in examples] == ROWS


def test_numbers_name_the_columns_of_a_workbook_a_text_file_and_other_stages(tmp_path):
    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    book.save(tmp_path / "pairs.xlsx")
    plain = written(tmp_path / "pairs.txt", "\n".join(map("\t".join, ROWS)))
    for path in (tmp_path / "pairs.xlsx", plain):
        examples = read(path, {"prompt": 2, "answer": 1}, labelled=False)
        assert [(case.label, *case.texts) for case in examples] == [row[:2] for row in ROWS]
    chats = read_examples(sources_in(f"{{path: {plain}, columns: {{prompt: 1, answer: 2}}}}", "sft"), "sft")[
        0
    ]
    assert [chat.answers[0] for chat in chats] == [row[1] for row in ROWS]


def test_a_header_of_numbers_is_still_a_header(tmp_path):
    path = written(tmp_path / "pandas.csv", "0,1,2\nfirst text,second text,yes\n")
    assert read(path, {"text": 1, "label": 2})[0].texts == ("second text",)


def test_a_table_without_a_header_is_refused_with_the_way_to_read_it(tmp_path):
    with pytest.raises(UserError, match="Without a header, number them from 1"):
        read(written(tmp_path / "bare.tsv", "\n".join(map("\t".join, ROWS))))


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Why? cause", "choices": ["Rain.", "Sun."], "gold": 1},
        {"premise": "Why?", "question": "cause", "choice2": "Sun.", "choice1": "Rain.", "label": 1, "idx": 0},
        {"ctx": "Why? cause", "endings": ["Rain.", "Sun."], "label": "1.0"},
    ],
)
def test_layouts_of_choices(record, tmp_path):
    (case,) = read(tiny.write_jsonl(tmp_path / "choices.jsonl", [record]))
    assert (case.texts, case.choices) == (("Why? cause",), ("Rain.", "Sun."))
    assert task_of([case], None).target(case) == 1


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"query": "Q", "choices": ["a", "b"], "gold": 2}, ":2: the label must be an index from 0 to 1"),
        ({"query": "Q", "choices": ["a"], "gold": 0}, ":2: it needs two choices"),
        ({"text": "Q", "label": None}, ":2: no 'label' field"),
        ({"text": ["Q"], "label": 1}, ":2: 'text' must be text"),
        ({"words": "Q", "label": 1}, ":2: trueup cannot tell which fields"),
    ],
)
def test_a_bad_record_is_named(record, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tiny.write_jsonl(tmp_path / "bad.jsonl", [{"text": "Fine", "label": 0}, record]))


def test_aligned_lines_stay_aligned_past_empty_ones_and_unusual_line_breaks(tmp_path):
    first = written(tmp_path / "a.en", "One\u2028two\r\n\r\nThree\tfour\r\n\r\n", "utf-8-sig")
    (second := tmp_path / "a.ko.gz").write_bytes(gzip.compress("하나\n둘\n셋".encode()))
    stats = ReadStats()
    examples = read_labelled_texts(sources_in(f"[{first},{second}]", "translate"), stats, labelled=False)
    assert [(*case.texts, case.label) for case in examples] == [
        ("One\u2028two", "하나"),
        ("Three\tfour", "셋"),
    ]
    assert stats.dropped == {"with an empty field": 1}


def test_files_whose_lines_or_direction_are_in_doubt_are_refused(tmp_path):
    first, second = written(tmp_path / "a.en", "One\nTwo\n"), written(tmp_path / "a.de", "Eins\n")
    for data, message in [
        (f"[{first},{second}]", "has 2 lines and"),
        (first, "source first"),
        (tmp_path / "a.*", "source first"),
    ]:
        with pytest.raises(UserError, match=message):
            read_labelled_texts(sources_in(str(data), "translate"), ReadStats(), labelled=False)


def test_columns_of_another_stage_are_refused(tmp_path):
    with pytest.raises(UserError, match="prompt has no use"):
        read(tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "A", "label": 0}]), {"prompt": "text"})
    with pytest.raises(UserError, match="are for finetune"):
        build_recipe({"reward.data": "a.jsonl", "reward.columns": {"label": "winner"}})


def test_the_task_follows_from_the_texts_and_labels():
    assert task_of(cases(("a", "Good"), ("b", "bad"), ("c", "good")), None).classes == ["bad", "Good"]
    assert task_of(cases(("a", 10), ("b", "2"), ("c", "2.0")), None).classes == ["2", "10"]
    assert task_of(cases(*(("a", "b", n) for n in range(3))), None).kind == "entailment"
    assert task_of(cases(("a", "b", 0), ("a", "c", 1)), "similarity").classes == ["0", "1"]
    graded = cases(("a", "b", "1,5"), ("a", "c", "4.5"))
    task = task_of(graded, None)
    assert (task.kind, [task.target(case) for case in graded]) == ("similarity", [-1, 1])
    assert task.name(graded[0], 1.0) == "4.5"


@pytest.mark.parametrize(
    ("rows", "kind", "message"),
    [
        ([("a", 1), ("b", 1)], None, "nothing to learn"),
        ([("a", n) for n in range(20)], None, "20 different labels"),
        ([("sentence", "label"), *(("a", n % 2) for n in range(40))], None, "line 1: .* a header"),
        ([("a", 0), ("b", 1)], "entailment", "line 1: entailment takes two texts"),
        ([("a", 0), ("b", "c", 1)], None, "line 2: classification takes one text"),
        ([("a", "b", 0.5), ("a", "b", "n/a")], None, "line 2: the label must be a number"),
        ([*(("a", "b", n % 5) for n in range(20)), ("a", "b", "n/a")], None, "line 21: the label must be"),
    ],
)
def test_labels_that_make_no_task_are_refused(rows, kind, message):
    with pytest.raises(UserError, match=message):
        task_of(cases(*rows), kind)


def test_marks_survive_cutting_and_cannot_be_typed():
    words = with_task_tokens(tiny.tokenizer(False), 24)
    marks = words.convert_tokens_to_ids(TASK_TOKENS)
    pairs = cases((f"{TASK_TOKENS[2]} " * 30, "fox", 0), ("owl", TASK_TOKENS[1], 1))
    for sequences in encode_task_inputs(task_of(pairs, "similarity"), pairs, words):
        assert len(sequences) == 2
        for ids in sequences:
            assert [token for token in ids if token in marks] == marks and len(ids) <= 24
            assert (ids[0], ids[-1]) == (marks[0], marks[2])
