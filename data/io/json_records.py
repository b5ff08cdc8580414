"""The values of a JSON array or of JSON Lines, read a piece at a time, each with its line."""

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
_DECODER = json.JSONDecoder()


class _Window:
    """The part of a file around the reading position."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self.text, self.position, self._line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self._path}:{self._line}"

    def move(self, position: int) -> None:
        self._line += self.text.count("\n", self.position, position)
        self.position = position

    def grow(self) -> bool:
        rest = self.text[self.position :]
        if len(rest) > RECORD_CHARACTERS:
            raise too_large(self.where)
        if piece := self._file.read(max(PIECE, len(rest))):
            self.text, self.position = rest + piece, 0
        return bool(piece)

    def next_character(self) -> str:
        """Go to whatever follows the gap. Returns "" at the end of the file."""
        while (end := _GAP.match(self.text, self.position).end()) + 3 > len(self.text) and self.grow():  # type: ignore[union-attr]
            pass
        self.move(end)
        return self.text[end : end + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
                break
            except json.JSONDecodeError as error:
                # The window may end in the middle of a record.
                cut = "Unterminated" in error.msg or error.pos + 20 > len(self.text)
                if not (cut and self.grow()):
                    lines = self.text.count("\n", self.position, error.pos)
                    place = f"line {self._line + lines}, " if lines else ""
                    problem = f"{error.msg.removesuffix(' at')} at {place}column {error.colno}"
                    raise Malformed(self.where, f"this record is not valid JSON ({problem})") from None
            except RecursionError, ValueError:
                raise Malformed(
                    self.where, "this record is not valid JSON, or is nested too deeply"
                ) from None
        if end - self.position > RECORD_CHARACTERS:
            raise too_large(self.where)
        brackets = sum(self.text.count(bracket, self.position, end) for bracket in "[{")
        if brackets > NESTING_LEVELS and _too_deep(value):
            raise Malformed(self.where, f"this record is nested more than {NESTING_LEVELS} levels deep")
        self.move(end)
        return value

    def skip_record(self) -> None:
        """Go to the next line that is not indented and does not close something."""
        while not (start := re.compile(r"\n(?=[^\s}\]])").search(self.text, self.position)) and self.grow():
            pass
        self.move(start.end() if start else len(self.text))


def json_records(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Each value with its `file:line`. A line that does not parse gives a `Malformed` in its place."""
    window = _Window(file, path)
    in_array = window.next_character() == "["
    window.move(window.position + in_array)
    while (character := window.next_character()) and not (in_array and character == "]"):
        where = window.where
        try:
            yield where, window.value()
        except Malformed as error:
            if in_array:  # nothing tells where its next record starts
                raise UserError(error.cause + ".") from None
            yield where, error
            window.skip_record()
    window.move(window.position + len(character))
    if in_array and (not character or window.next_character()):
        raise UserError(
            f"{window.where}: the JSON array does not end with the file. Is the file whole? "
            "It must be one array of objects, or have an object on each line."
        )


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING_LEVELS):
        inner = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [item for items in inner for item in items]
    return any(isinstance(item, dict | list) for item in level)
