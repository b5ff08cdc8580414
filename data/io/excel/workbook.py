"""Reading the records of an xlsx workbook, from the sheet that holds the data."""

import itertools
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

lazy import openpyxl

from trueup.configs.errors import UserError
from trueup.data.io import tables
from trueup.data.io.errors import Malformed
from trueup.data.io.excel.cells import cell_text, plain_text

# A note for `ReadStats`. It counts only the cells whose text differs from what trueup 0.3 read.
FORMATTED_CELLS = "cells read in their number format"

MAX_UNPACKED_BYTES = 2_000_000_000


def xlsx_records(
    path: Path, sheet_name: str | None, is_header: tables.HeaderTest, notes: Counter[str]
) -> Iterator[tuple[str, Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise UserError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV.")
        with path.open("rb") as file:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            sheet = _choose_sheet(path, workbook.worksheets, sheet_name, is_header)
            yield from _sheet_records(path, sheet, is_header, notes)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
        raise UserError(
            f"{path} is not a readable xlsx workbook ({error}). Save it again, without a password."
        ) from None


def _choose_sheet(path: Path, sheets: list[Any], sheet_name: str | None, is_header: tables.HeaderTest) -> Any:
    """The named sheet, or else the one visible sheet that has a header, or else the longest visible one."""
    if sheet_name:
        candidates = [sheet for sheet in sheets if sheet.title == sheet_name]
    else:
        candidates = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    with_header = [sheet for sheet in candidates if any(map(is_header, _first_rows(path, sheet)))]
    if len(with_header) > 1 or not candidates:
        titles = ", ".join(sheet.title for sheet in with_header or sheets)
        raise UserError(
            f"{path} has the sheets {titles}. Choose one: write the source as {{path: FILE, sheet: NAME}}."
        )
    if with_header:
        return with_header[0]
    return max(candidates, key=lambda sheet: len(_first_rows(path, sheet)))


def _sheet_records(
    path: Path, sheet: Any, is_header: tables.HeaderTest, notes: Counter[str]
) -> Iterator[tuple[str, Any]]:
    first_rows = _first_rows(path, sheet)
    column_numbers, _ = tables.numbered_header(first_rows, is_header)
    if column_numbers:
        yield from tables.table_records(column_numbers, _rows(path, sheet, notes))
        return
    index = tables.find_header(first_rows, is_header)
    if index is not None:
        yield from tables.table_records(first_rows[index], _rows(path, sheet, notes, skip=index + 1))


def _first_rows(path: Path, sheet: Any) -> list[list[str]]:
    rows = itertools.islice(_rows(path, sheet, Counter()), tables.HEADER_ROWS)
    return [[str(cell).strip() for cell in cells] for _, cells in rows]


def _rows(path: Path, sheet: Any, notes: Counter[str], skip: int = 0) -> Iterator[tuple[str, list[Any]]]:
    sheet.reset_dimensions()  # Some programs write wrong ones.
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if number > skip:
            where = f"{path}, sheet {sheet.title}, row {number}"
            yield where, [_read_cell(cell, where, notes) for cell in cells]


def _read_cell(cell: Any, where: str, notes: Counter[str]) -> str | Malformed:
    if cell.data_type == "e":
        return Malformed(where, f"cell {cell.coordinate} holds the error {cell.value}")
    text = cell_text(cell)
    if text.strip() != plain_text(cell).strip():
        notes[FORMATTED_CELLS] += 1
    return text
