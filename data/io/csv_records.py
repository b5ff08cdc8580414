"""Reading CSV and TSV files, whatever their separator and with any title rows above the header."""

import csv
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trueup.configs.errors import UserError
from trueup.data.io import tables
from trueup.data.io.errors import RECORD_CHARACTERS, Malformed, numbered_lines, too_large

_QUOTE_ADVICE = 'Write a quote inside a quoted cell as ""'


@dataclass(frozen=True)
class _Header:
    names: list[str]
    separator: str
    line_number: int  # 0 if the file has no header, and the names are column numbers


def csv_records(file: IO[str], path: Path, is_header: tables.HeaderTest) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(RECORD_CHARACTERS)

    def lines_from(first_number: int) -> Iterator[str]:
        return (line for number, line in numbered_lines(file, path) if number >= first_number)

    header = _find_header(list(itertools.islice(lines_from(1), tables.HEADER_ROWS)), is_header)
    if not header:
        return
    dialect: dict[str, Any] = {"delimiter": header.separator, "skipinitialspace": True, "strict": True}
    if header.separator == "\t" and _quotes_are_text(lines_from(header.line_number), dialect):
        dialect["quoting"] = csv.QUOTE_NONE
    first_number = header.line_number + 1
    yield from tables.table_records(
        header.names, _rows(lines_from(first_number), dialect, path, first_number)
    )


def _find_header(first_lines: list[str], is_header: tables.HeaderTest) -> _Header | None:
    """Try every separator on every one of the first lines."""
    candidates = []
    for line_number, line in enumerate(first_lines, start=1):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            candidates.append(_Header([cell.strip() for cell in cells], separator, line_number))

    # Without a header, the separator that gives the most rows of equal width wins. The comma comes last,
    # because it is the likeliest to be part of a text.
    numbered = None
    most_rows = 0
    for separator in "\t;|,":
        rows = [candidate.names for candidate in candidates if candidate.separator == separator]
        names, row_count = tables.numbered_header(rows, is_header)
        if names and row_count > most_rows:
            numbered = _Header(names, separator, line_number=0)
            most_rows = row_count
    if numbered:
        return numbered

    index = tables.find_header([candidate.names for candidate in candidates], is_header)
    return None if index is None else candidates[index]


def _quotes_are_text(lines: Iterator[str], dialect: dict[str, Any]) -> bool:
    """Whether every line is a whole row, and some would not be if quotes had their CSV meaning."""
    tab_count = next(lines).count("\t")
    has_unpaired_quote = False
    for line in lines:
        if line.strip() and line.count("\t") != tab_count:
            return False
        try:
            next(csv.reader([line], **dialect))
        except csv.Error:
            has_unpaired_quote = True
    return has_unpaired_quote


def _rows(
    lines: Iterator[str], dialect: dict[str, Any], path: Path, first_number: int
) -> Iterator[tables.Row]:
    reader = csv.reader(lines, **dialect)
    while True:
        lines_before = reader.line_num
        where = f"{path}:{first_number + lines_before}"
        try:
            yield where, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            problem = f"the quotes of this row do not pair up ({error})"
            if reader.line_num > lines_before + 1:
                # The row swallowed an unknown number of others, so skipping it would not be safe.
                raise UserError(f"{where}: {problem}. {_QUOTE_ADVICE}.") from None
            yield where, Malformed(where, problem, _QUOTE_ADVICE)
