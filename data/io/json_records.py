"""Streaming the values of a JSON array or of JSON Lines, each with its line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from trueup.configs.errors import UserError
from trueup.data.io.errors import NESTING_LEVELS, RECORD_CHARACTERS, Malformed, too_large

PIECE = 1 << 20

# What may stand between records: space, commas, comments, and the fence of a pasted code block.
_GAP = re.compile(r"(?:[\s,\ufeff]+|(?://|#|```)[^\n]*)*")
# A line that is not indented and does not close anything starts the next record.
_RECORD_START = re.compile(r"\n(?=[^\s}\]])")
_DECODER = json.JSONDecoder()


class _Window:
    """The part of a file around the reading position."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file = file
        self._path = path
        self._line = 1
        self.text = ""
        self.position = 0

    @property
    def where(self) -> str:
        return f"{self._path}:{self._line}"

    def move(self, position: int) -> None:
        self._line += self.text.count("\n", self.position, position)
        self.position = position

    def grow(self) -> bool:
        """Read more of the file, and drop the text before the position. Returns False at the file's end."""
        rest = self.text[self.position :]
        if len(rest) > RECORD_CHARACTERS:
            raise too_large(self.where)
        piece = self._file.read(max(PIECE, len(rest)))
        if piece:
            self.text = rest + piece
            self.position = 0
        return bool(piece)

    def skip_gap(self) -> str:
        """Move past any gap, and return the character there, or "" at the end of the file."""
        while True:
            gap = _GAP.match(self.text, self.position)
            end = gap.end() if gap else self.position
            # The window may end inside the gap, or inside the three characters that open a code fence.
            if end + 3 <= len(self.text) or not self.grow():
                break
        self.move(end)
        return self.text[end : end + 1]

    def read_value(self) -> Any:
        value, end = self._decode()
        if end - self.position > RECORD_CHARACTERS:
            raise too_large(self.where)
        # Counting brackets is quick, and spares most records the walk through their values.
        brackets = sum(self.text.count(bracket, self.position, end) for bracket in "[{")
        if brackets > NESTING_LEVELS and _too_deep(value):
            raise Malformed(self.where, f"this record is nested more than {NESTING_LEVELS} levels deep")
        self.move(end)
        return value

    def skip_record(self) -> None:
        """Move to the start of the next record, or to the end of the file."""
        start = _RECORD_START.search(self.text, self.position)
        while not start and self.grow():
            start = _RECORD_START.search(self.text, self.position)
        self.move(start.end() if start else len(self.text))

    def _decode(self) -> tuple[Any, int]:
        """The value at the position and where it ends, reading more of the file as needed."""
        while True:
            try:
                return _DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # The window may end in the middle of a record.
                may_be_cut = "Unterminated" in error.msg or error.pos + 20 > len(self.text)
                if not (may_be_cut and self.grow()):
                    raise self._syntax_error(error) from None
            except RecursionError, ValueError:
                raise Malformed(
                    self.where, "this record is not valid JSON, or is nested too deeply"
                ) from None

    def _syntax_error(self, error: json.JSONDecodeError) -> Malformed:
        lines_into_record = self.text.count("\n", self.position, error.pos)
        line = f"line {self._line + lines_into_record}, " if lines_into_record else ""
        problem = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
        return Malformed(self.where, f"this record is not valid JSON ({problem})")


def json_records(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Each value with its `file:line`. A line that does not parse gives a `Malformed` in its place."""
    window = _Window(file, path)
    if window.skip_gap() == "[":
        yield from _array_records(window)
        return
    while window.skip_gap():
        where = window.where
        try:
            yield where, window.read_value()
        except Malformed as error:
            yield where, error
            window.skip_record()


def _array_records(window: _Window) -> Iterator[tuple[str, Any]]:
    window.move(window.position + 1)
    while window.skip_gap() not in ("]", ""):
        where = window.where
        try:
            yield where, window.read_value()
        except Malformed as error:
            # In an array nothing tells where the next record starts, so this one cannot be skipped.
            raise UserError(error.cause + ".") from None
    closing_bracket = window.skip_gap()
    window.move(window.position + len(closing_bracket))
    if not closing_bracket or window.skip_gap():
        raise UserError(
            f"{window.where}: the JSON array does not end with the file. Is the file whole? "
            "It must be one array of objects, or have an object on each line."
        )


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING_LEVELS):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level += item.values()
            elif isinstance(item, list):
                next_level += item
        level = next_level
    return any(isinstance(item, dict | list) for item in level)
