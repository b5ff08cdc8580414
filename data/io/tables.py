"""The rows of CSV, TSV, xlsx and Parquet files, as records.

The header is the first row whose names make sense to the caller. That one test finds the separator, the
sheet, and the end of any title rows. In a table without one, the columns are numbered from 1.
"""

import ast
import csv
import itertools
import json
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from trueup.configs.errors import UserError
from trueup.data.io.arrow_rows import record_converter, tool_use_differs
from trueup.data.io.cells import cell_text, plain_text
from trueup.data.io.errors import RECORD_CHARACTERS, Malformed, numbered_lines, too_large

HeaderTest = Callable[[list[str]], bool]
Row = tuple[str, list[Any] | Malformed]  # its place, and its cells

# Notes for `ReadStats`. Each is made only where the text differs from what trueup 0.3 read.
FORMATTED_CELLS = "cells read in their number format"
PARQUET_NULLS = "records without the nulls that Parquet adds"

HEADER_ROWS = 50
SHEET_BYTES = 2_000_000_000  # unpacked
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def csv_records(file: IO[str], path: Path, is_header: HeaderTest) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(RECORD_CHARACTERS)

    def lines(skipped: int = 0) -> Iterator[str]:
        return (line for number, line in numbered_lines(file, path) if number > skipped)

    candidates = [
        (
            number,
            separator,
            [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))],
        )
        for number, line in enumerate(itertools.islice(lines(), HEADER_ROWS), start=1)
        for separator in ",;\t|"
    ]
    by_separator = {s: [names for _, own, names in candidates if own == s] for s in "\t;|,"}
    separator = max(by_separator, key=lambda own: _numbered(by_separator[own], is_header)[1])
    skipped, header = 0, _numbered(by_separator[separator], is_header)[0]
    if not header:
        if not (header := _header([names for *_, names in candidates], is_header)):
            return
        skipped, separator, _ = next(candidate for candidate in candidates if candidate[2] is header)
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": True, "strict": True}
    if separator == "\t" and _quotes_are_text(lines(skipped - 1), dialect):
        dialect["quoting"] = csv.QUOTE_NONE

    def rows() -> Iterator[Row]:
        reader = csv.reader(lines(skipped), **dialect)
        while True:
            where = f"{path}:{skipped + reader.line_num + 1}"
            first = reader.line_num
            try:
                yield where, next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large(where) from None
                problem = f"the quotes of this row do not pair up ({error})"
                if reader.line_num > first + 1:  # it took other rows with it, and nobody knows how many
                    raise UserError(
                        f'{where}: {problem}. Write a quote inside a quoted cell as "".'
                    ) from None
                yield where, Malformed(where, problem, 'Write a quote inside a quoted cell as ""')

    yield from _records(header, rows())


def _quotes_are_text(lines: Iterator[str], dialect: dict[str, Any]) -> bool:
    """Whether every line is a whole row, and some would not be if quotes had their CSV meaning."""
    tabs, unpaired = next(lines).count("\t"), False
    for line in lines:
        if line.strip() and line.count("\t") != tabs:
            return False
        try:
            next(csv.reader([line], **dialect))
        except csv.Error:
            unpaired = True
    return unpaired


def xlsx_records(
    path: Path, wanted: str | None, is_header: HeaderTest, notes: Counter[str]
) -> Iterator[tuple[str, Any]]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > SHEET_BYTES:
                raise UserError(f"{path} unpacks to more than {SHEET_BYTES:,} bytes. Save it as CSV.")
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            yield from _sheet_records(path, book.worksheets, wanted, is_header, notes)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise UserError(
            f"{path} is not a readable xlsx workbook ({error}). Save it again, without a password."
        ) from None


def _sheet_records(
    path: Path, sheets: list[Any], wanted: str | None, is_header: HeaderTest, notes: Counter[str]
) -> Iterator[tuple[str, Any]]:
    def rows(sheet: Any, skipped: int, noted: Counter[str]) -> Iterator[tuple[str, list[Any]]]:
        sheet.reset_dimensions()  # some programs write wrong ones
        for number, cells in itertools.islice(enumerate(sheet.iter_rows(), start=1), skipped, None):
            where = f"{path}, sheet {sheet.title}, row {number}"
            yield where, [_read_cell(cell, where, noted) for cell in cells]

    def top(sheet: Any) -> list[list[str]]:
        first_rows = itertools.islice(rows(sheet, 0, Counter()), HEADER_ROWS)
        return [[str(cell).strip() for cell in cells] for _, cells in first_rows]

    shown = [s for s in sheets if (s.title == wanted if wanted else s.sheet_state == "visible")]
    fitting = [sheet for sheet in shown if any(map(is_header, top(sheet)))]
    if len(fitting) > 1 or not shown:
        titles = ", ".join(sheet.title for sheet in fitting or sheets)
        raise UserError(
            f"{path} has the sheets {titles}. Choose one: write the source as {{path: FILE, sheet: NAME}}."
        )
    sheet = fitting[0] if fitting else max(shown, key=lambda sheet: len(top(sheet)))
    candidates = top(sheet)
    if header := _numbered(candidates, is_header)[0]:
        yield from _records(header, rows(sheet, 0, notes))
    elif header := _header(candidates, is_header):
        yield from _records(header, rows(sheet, candidates.index(header) + 1, notes))


def _read_cell(cell: Any, where: str, notes: Counter[str]) -> str | Malformed:
    if cell.data_type == "e":
        return Malformed(where, f"cell {cell.coordinate} holds the error {cell.value}")
    text = cell_text(cell)
    if text.strip() != plain_text(cell).strip():
        notes[FORMATTED_CELLS] += 1
    return text


def parquet_records(path: Path, notes: Counter[str]) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path, pre_buffer=False)
        convert = record_converter(file.schema_arrow)
        rows = (row for batch in file.iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            where = f"{path}, row {number}"
            if any(isinstance(value, str) and len(value) > RECORD_CHARACTERS for value in row.values()):
                raise too_large(where)
            record = convert(row)
            if tool_use_differs(row, record):
                notes[PARQUET_NULLS] += 1
            yield where, record
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}). Is it whole?") from None


def column_numbers(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def _numbered(rows: list[list[str]], is_header: HeaderTest) -> tuple[list[str] | None, int]:
    """If the caller names columns by number and no row does: their numbers, and how many rows fit."""
    widths = Counter(len(cells) for cells in rows if any(cells))
    # A row of data may hold those numbers too, but it also holds a sentence.
    if not widths or any(is_header(cells) and " " not in "".join(cells) for cells in rows):
        return None, 0
    width, count = widths.most_common(1)[0]
    return (column_numbers(width), count) if is_header(column_numbers(width)) else (None, 0)


def _header(candidates: list[list[str]], is_header: HeaderTest) -> list[str] | None:
    """The widest that makes sense. Or else the first of the usual width, for an error to quote."""

    def width(names: list[str]) -> int:
        return sum(map(bool, names))

    if fitting := [names for names in candidates if is_header(names)]:
        return max(fitting, key=width)
    usual = Counter(width(names) for names in candidates if width(names) > 1)
    return max(filter(width, candidates), key=lambda names: usual[width(names)], default=None)


def _records(header: list[str], rows: Iterable[Row]) -> Iterator[tuple[str, Any]]:
    for where, row in rows:
        if isinstance(row, Malformed):
            yield where, row
            continue
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in row]
        if not any(cells) or cells in (header, ["```"]):
            continue
        if any(cells[len(header) :]):
            problem = f"this row has {len(cells)} cells, and the header {len(header)}"
            yield where, Malformed(where, problem, "Put quotes around a cell that holds the separator")
            continue
        record: dict[str, Any] = {}
        for name, cell in itertools.zip_longest(header, cells[: len(header)], fillvalue=""):
            twice = name in record and record[name] != cell
            record[name] = (
                Malformed(where, f"two columns are named '{name}'", "Rename one")
                if twice
                else _parsed(cell, name, where)
            )
        record.pop("", None)
        yield where, record


def _parsed(cell: Any, name: str, where: str) -> Any:
    """A cell that holds a list of messages, as JSON or as pandas writes it, becomes that list."""
    if not (isinstance(cell, str) and _MESSAGES.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            pass
    return Malformed(where, f"'{name}' starts like a list of messages, but is not valid JSON")
