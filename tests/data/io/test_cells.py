import copy
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
from openpyxl.styles.numbers import BUILTIN_FORMATS

from trueup.configs.sources import Source
from trueup.data.formats.labelled import read_labelled_texts
from trueup.data.formats.load import read_examples
from trueup.data.formats.task_encoding import _grade
from trueup.data.io.excel.workbook import FORMATTED_CELLS
from trueup.data.io.fields import as_number
from trueup.data.io.records import ReadStats

MOMENT = datetime(2024, 3, 5, 14, 7, 9)
ACCOUNTING = BUILTIN_FORMATS[44]
FORMATTED = [
    (1234.5, '"$"#,##0.00', "$1,234.50"),
    (-1234.5, "$#,##0.00", "-$1,234.50"),
    (1 / 3, "0.00", "0.33"),
    (2.5, "0", "3"),
    (1.005, "0.00", "1.01"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.##", ".5"),
    (1.5, "0.0#", "1.5"),
    (1234567, "#,##0", "1,234,567"),
    (0, "#,##0", "0"),
    (1234567, '0.0,,"M"', "1.2M"),
    (0.12345, "0.0%", "12.3%"),
    (12, '0"%"', "12%"),
    (123, "00000", "00123"),
    (1012345678, "000-0000-0000", "010-1234-5678"),
    (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
    (2125551234, "[<=9999999]###-####;(###) ###-####", "(212) 555-1234"),
    (-5, "#,##0_);[Red](#,##0)", "(5)"),
    (0, '0;-0;"none"', "none"),
    (-3, "0.0;@", "-3.0"),
    (1234.5, ACCOUNTING, "$1,234.50"),
    (-1234.5, ACCOUNTING, "$(1,234.50)"),
    (0, ACCOUNTING, "$-"),
    (15000, "[$₩-412]#,##0", "₩15,000"),
    (15000, '#,##0"원"', "15,000원"),
    (9.5, r"#,##0.00\ [$€-407]", "9.50 €"),
    (3, 'General" kg"', "3 kg"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.00099999, "0.00E+00", "1.00E-03"),
    (12345, "##0.0E+0", "12.3E+3"),
    (1.75, "# ?/?", "1 3/4"),
    (0.5, "?/8", "4/8"),
    ("Kim", '@" 님"', "Kim 님"),
    (MOMENT, "d mmm yyyy", "5 Mar 2024"),
    (MOMENT, "[$-409]dddd, mmmm d, yy;@", "Tuesday, March 5, 24"),
    (MOMENT, "DD/MM/YYYY hh:mm", "05/03/2024 14:07"),
    (MOMENT, 'yyyy"년" m"월" d"일" aaaa', "2024년 3월 5일 화요일"),
    (time(14, 7), "h:mm AM/PM", "2:07 PM"),
    (time(14, 7), "[$-412]AM/PM h:mm", "오후 2:07"),
    (time(0, 7, 9, 260000), "mm:ss.0", "07:09.3"),
    (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
]
PLAIN = [
    (1 / 3, "General", "0.333333333333333"),
    (-42, "General", "-42"),
    (42, "0", "42"),
    (42, "@", "42"),
    (0.5, "0%", "50%"),
    (7, "[DBNum1]General", "7"),
    ("text", ACCOUNTING, "text"),
    (date(2024, 3, 5), "yyyy-mm-dd", "2024-03-05"),
    (date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),  # the built-in short date, in the reader's own form
    (date(2024, 3, 5), "[$-407]d. mmmm yyyy", "2024-03-05"),
]


def workbook(path, header, rows):
    """A cell is a value, or a value with its number format."""
    book = openpyxl.Workbook()
    book.active.append(header)
    for number, row in enumerate(rows, start=2):
        for column, cell in enumerate(row, start=1):
            value, code = cell if isinstance(cell, tuple) else (cell, "General")
            book.active.cell(number, column, value).number_format = code
    book.save(path)
    return path


@pytest.mark.parametrize(("value", "code", "text"), FORMATTED + PLAIN)
def test_a_cell_reads_as_the_spreadsheet_shows_it(tmp_path, value, code, text):
    path = workbook(tmp_path / "a.xlsx", ["Q", "A"], [["How much?", (value, code)]])
    stats = ReadStats()
    assert read_examples(path, "sft", stats)[0][0].answers == (text,)
    unchanged = (value, code, text) in PLAIN or text == str(value)
    assert stats.notes == ({} if unchanged else {FORMATTED_CELLS: 1})


def test_a_built_in_east_asian_date_is_no_serial_number(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Q", "A"])
    book.active.append(["When?", 45356])
    book.active["B2"].number_format = "0"
    book.active["B2"]._style.numFmtId = 31  # openpyxl has no public way to write one
    book.save(tmp_path / "a.xlsx")
    assert read_examples(tmp_path / "a.xlsx", "sft")[0][0].answers == ("2024-03-05",)


@pytest.mark.parametrize("code", ["0.0", '0"점"', "0%", "$#,##0", ";;;"])
def test_scores_that_are_shown_alike_do_not_tie(tmp_path, code):
    rows = [["Hi", "worse", "better", (1234.331, code), (1234.334, code)]]
    path = workbook(tmp_path / "a.xlsx", ["prompt", "x", "y", "sx", "sy"], rows)
    source = Source(path=str(path), columns={"answers": ["x", "y"], "scores": ["sx", "sy"]})
    assert read_examples([source], "preference")[0][0].answers == ("better", "worse")


def test_a_formatted_winner_is_its_number(tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["prompt", "x", "y", "won"], [["Hi", "no", "yes", (2, '0"번"')]])
    source = Source(path=str(path), columns={"answers": ["x", "y"], "winner": "won", "values": [1, 2]})
    assert read_examples([source], "preference")[0][0].answers == ("yes", "no")


def test_formatted_labels_keep_their_digits(tmp_path):
    rows = [["one", (0.331, "0.00")], ["two", (0.334, "0.00")]]
    cases = read_labelled_texts(
        workbook(tmp_path / "a.xlsx", ["text", "label"], rows), ReadStats(), labelled=True
    )
    assert [case.label for case in cases] == ["0.33", "0.33"]
    assert [_grade(case) for case in cases] == [0.331, 0.334]
    assert as_number(copy.deepcopy(cases[1].label), "", "label") == 0.334
