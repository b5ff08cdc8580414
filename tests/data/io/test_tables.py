import csv
import gzip
import io

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from tiny import assistant, user

from trueup.configs.errors import UserError
from trueup.configs.sources import Source
from trueup.data.formats.load import read_examples
from trueup.data.io.records import ReadStats
from trueup.data.types import Example

HEADER = ["Q", "A", "label"]
ROWS = [
    ["오늘 날씨가 어때요?", '맑고, "아주" 따뜻해요; 정말로.', "0"],
    ["Two lines", "one\ntwo", "1"],
    ["007", "NA", "2"],
    ["몇 살이에요?", "42", ""],
]
EXPECTED = [Example([user(question)], (answer,)) for question, answer, _ in ROWS]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp949", "utf-16"])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *ROWS],
        [["Chats, 2024"], [], [" q ", "a", "LABEL"], *ROWS[:2], ["", "", ""], *ROWS[2:], []],
        [["", *row[::-1], ""] for row in [HEADER, *ROWS, HEADER]],
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, rows, separator, encoding):
    (tmp_path / "표.CSV").write_bytes(table(rows, delimiter=separator).encode(encoding))
    stats = ReadStats()
    assert read_examples(tmp_path / "표.CSV", "sft", stats) == (EXPECTED, {})
    assert list(stats.encodings) == [encoding.removesuffix("-sig")]


def test_other_containers_hold_the_same(tmp_path):
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress(table([HEADER, *ROWS], delimiter="\t").encode()))
    (tmp_path / "excel.txt").write_bytes(table([HEADER, *ROWS], delimiter="\t").encode("utf-16"))
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    workbook(tmp_path / "a.xlsx", chats=[["Title"], [], HEADER, *ROWS[:3], [ROWS[3][0], 42.0, "#N/A"]])
    assert [read_examples(path, "sft")[0] for path in tmp_path.iterdir()] == [EXPECTED] * 4


@pytest.mark.parametrize(
    ("word", "encoding"), [("감사합니다", "cp949"), ("It’s", "cp1252"), ("café", "cp1252"), ("é", "utf-8")]
)
def test_one_word_in_an_english_file_tells_its_encoding(tmp_path, word, encoding):
    rows = [
        ["Q", "A"],
        *[["What is the weather like today?", "It is warm and sunny."]] * 300,
        ["Say it", word],
    ]
    (tmp_path / "a.csv").write_bytes(table(rows).encode(encoding))
    assert read_examples(tmp_path / "a.csv", "sft")[0][-1].answers == (word,)


def test_the_encoding_key_decides(tmp_path):
    (tmp_path / "a.csv").write_bytes("Q,A\nDvořák,ano\n".encode("cp1250"))
    source = Source(path=str(tmp_path / "a.csv"), encoding="cp1250")
    assert read_examples([source], "sft")[0] == [Example([user("Dvořák")], ("ano",))]
    with pytest.raises(UserError, match="is not utf-8 text"):
        read_examples([source.model_copy(update={"encoding": "utf-8"})], "sft")


def test_bare_quotes_in_a_tsv_join_no_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('Q\tA\none\t"Well, he said\ntwo\tso it ends"\n', encoding="utf-8")
    assert [e.answers[0] for e in read_examples(tmp_path / "a.tsv", "sft")[0]] == [
        '"Well, he said',
        'so it ends"',
    ]


def test_a_cell_may_hold_messages(tmp_path):
    (tmp_path / "a.csv").write_text(
        table([["messages"], [str([user("it's"), assistant("a")])]]), encoding="utf-8"
    )
    assert read_examples(tmp_path / "a.csv", "sft")[0] == [Example([user("it's")], ("a",))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Q,A\n"a\nb",c\nWell, then,no\n', r"a\.csv:4: this row has 3 cells, and the header 2"),
        ('Q,A\na,"never closed\nb,c\n', r"a\.csv:2: the quotes of this row do not pair up"),
        ("Q,A,A\na,b,c\n", "two columns are named 'A'"),
        (
            "Frage;Antwort\nWie geht es?;Ganz gut\n",
            r"(?s)found: Frage, Antwort.*prompt: Frage, answer: Antwort",
        ),
        ("Q,A\n", "nothing to train on"),
        ("", "nothing to train on"),
    ],
)
def test_a_bad_table_is_named_by_its_line(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=message):
        read_examples(tmp_path / "a.csv", "sft")


def test_a_workbook_is_never_guessed_at(tmp_path):
    path = workbook(tmp_path / "a.xlsx", train=[HEADER, *ROWS], test=[HEADER, ["a", "#DIV/0!"]])
    with pytest.raises(UserError, match="sheets train, test"):
        read_examples(path, "sft")
    assert read_examples([Source(path=str(path), sheet="train")], "sft")[0] == EXPECTED
    with pytest.raises(UserError, match="sheet test, row 2: cell B2 holds the error"):
        read_examples([Source(path=str(path), sheet="test")], "sft")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.xls", "a.csv.gz"])
def test_a_damaged_file_is_a_mistake(tmp_path, name):
    (tmp_path / name).write_bytes(b"Q,A\na,b\n")
    with pytest.raises(UserError, match=name):
        read_examples(tmp_path / name, "sft")
