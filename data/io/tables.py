"""Finding a table's header and turning its rows into records, for both CSV files and Excel sheets.

The header is a row whose names make sense to the caller. That one test finds the separator, the sheet, and
the end of any title rows. In a table without a header, the columns are numbered from 1.
"""

import ast
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from trueup.data.io.errors import Malformed

type HeaderTest = Callable[[list[str]], bool]
type Row = tuple[str, list[Any] | Malformed]  # its place in the file, and its cells

# The header must be among this many first rows.
HEADER_ROWS = 50

_MESSAGE_LIST_START = re.compile(r"""\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


def column_numbers(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


def numbered_header(rows: list[list[str]], is_header: HeaderTest) -> tuple[list[str] | None, int]:
    """The column numbers as a header, and how many rows have that width.

    That is (None, 0) unless the caller names columns by number and the table has no header of its own.
    """
    widths = Counter(len(cells) for cells in rows if any(cells))
    # A row of data may pass the test by holding those numbers, but it also holds a sentence.
    has_header = any(is_header(cells) and " " not in "".join(cells) for cells in rows)
    if has_header or not widths:
        return None, 0
    width, row_count = widths.most_common(1)[0]
    header = column_numbers(width)
    return (header, row_count) if is_header(header) else (None, 0)


def find_header(rows: list[list[str]], is_header: HeaderTest) -> int | None:
    """The index of the widest row that passes the test, or None if all the rows are empty.

    If no row passes, it is the first row of the usual width, so that an error can quote its names.
    """
    widths = [sum(map(bool, cells)) for cells in rows]
    passing = [index for index, cells in enumerate(rows) if is_header(cells)]
    if passing:
        return max(passing, key=lambda index: widths[index])
    width_counts = Counter(width for width in widths if width > 1)
    filled = [index for index, width in enumerate(widths) if width]
    return max(filled, key=lambda index: width_counts[widths[index]], default=None)


def table_records(header: list[str], rows: Iterable[Row]) -> Iterator[tuple[str, Any]]:
    """Each row as a record with its place. A bad row or cell gives a `Malformed` in its stead."""
    for where, row in rows:
        if isinstance(row, Malformed):
            yield where, row
            continue
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in row]
        # Joined files repeat their header, and a pasted table may end with a code fence.
        if not any(cells) or cells in (header, ["```"]):
            continue
        if any(cells[len(header) :]):
            problem = f"this row has {len(cells)} cells, and the header {len(header)}"
            yield where, Malformed(where, problem, "Put quotes around a cell that holds the separator")
            continue
        record: dict[str, Any] = {}
        for name, cell in itertools.zip_longest(header, cells[: len(header)], fillvalue=""):
            if name in record and record[name] != cell:
                record[name] = Malformed(where, f"two columns are named '{name}'", "Rename one")
            else:
                record[name] = _parse_cell(cell, name, where)
        record.pop("", None)
        yield where, record


def _parse_cell(cell: Any, name: str, where: str) -> Any:
    """A cell that holds a list of messages, as JSON or as pandas writes it, becomes that list."""
    if not (isinstance(cell, str) and _MESSAGE_LIST_START.match(cell)):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            pass
    return Malformed(where, f"'{name}' starts like a list of messages, but is not valid JSON")
