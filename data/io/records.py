"""Reading the records of a file of any format, and counting what becomes of them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.sources import Source
from trueup.data.io import tables
from trueup.data.io.csv_records import csv_records
from trueup.data.io.errors import Malformed, numbered_lines
from trueup.data.io.excel.workbook import xlsx_records
from trueup.data.io.json_records import json_records
from trueup.data.io.parquet_records import parquet_records
from trueup.data.io.sources import TEXT_FORMATS, suffix

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_UNSUPPORTED_FORMATS = (
    ".xls",
    ".ods",
    ".doc",
    ".docx",
    ".hwp",
    ".hwpx",
    ".pdf",
    ".zip",
    ".tar",
    ".arrow",
)


@dataclass
class ReadStats:
    """Counts of what was read, dropped and changed, which `data check` and a stage's manifest report."""

    read: int = 0  # records, including the dropped ones
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    encodings: Counter[str] = field(default_factory=Counter)  # files, by how they were decoded
    layouts: Counter[str] = field(default_factory=Counter)  # records, by their layout
    ignored: Counter[str] = field(default_factory=Counter)  # fields that a layout does not use
    notes: Counter[str] = field(default_factory=Counter)  # what was changed in records that are kept
    first_malformed: str | None = None

    def count_encoding(self, file: IO[str]) -> None:
        self.encodings[file.encoding.removesuffix("-sig")] += 1  # type: ignore[attr-defined]


def starts_as_json(head: str) -> bool:
    return bool(_JSON_START.match(head))


def read_records[Item](
    path: Path,
    source: Source,
    stats: ReadStats,
    is_header: tables.HeaderTest,
    convert: Callable[[Any, str], Item],
) -> Iterator[Item]:
    """Yield `convert(record, where)` for each record, where `where` is its file and line or row.

    A malformed record raises `Malformed`. If the source has `skip_malformed`, it is counted instead.
    """
    for where, record in _records(path, source, stats, is_header):
        stats.read += 1
        try:
            if isinstance(record, Malformed):
                raise record
            item = convert(record, where)
        except Malformed as error:
            if not source.skip_malformed:
                raise
            stats.dropped["malformed"] += 1
            stats.first_malformed = stats.first_malformed or error.cause
        else:
            yield item


def refuse_other_formats(path: Path) -> None:
    if suffix(path) in _UNSUPPORTED_FORMATS:
        raise UserError(
            f"{path}: trueup does not read {suffix(path)} files. Save it as text, CSV, JSON or xlsx."
        )


def _records(
    path: Path, source: Source, stats: ReadStats, is_header: tables.HeaderTest
) -> Iterator[tuple[str, Any]]:
    refuse_other_formats(path)
    if suffix(path) == ".parquet":
        yield from parquet_records(path, stats.notes)
    elif suffix(path) == ".xlsx":
        yield from xlsx_records(path, source.sheet, is_header, stats.notes)
    else:
        with open_text(path, source.encoding) as file:
            stats.count_encoding(file)
            head = file.read(4096)
            file.seek(0)
            if suffix(path) in (".csv", ".tsv"):
                yield from csv_records(file, path, is_header)
            elif suffix(path) in TEXT_FORMATS and not starts_as_json(head):
                yield from _text_records(file, path, is_header)
            else:
                yield from json_records(file, path)


def _text_records(file: IO[str], path: Path, is_header: tables.HeaderTest) -> Iterator[tuple[str, Any]]:
    """Each line of a text file as a record, unless the file turns out to be a table."""
    # Excel saves "Unicode text" as a .txt file with tabs.
    names = [name.strip() for name in file.readline(4096).split("\t")]
    if len(names) > 1 and (is_header(names) or is_header(tables.column_numbers(len(names)))):
        yield from csv_records(file, path, is_header)
        return
    for number, line in numbered_lines(file, path):
        if line.strip():
            yield f"{path}:{number}", line.strip()
