"""The errors for records that cannot be read, and the limits on a record's size."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trueup.configs.errors import UserError

RECORD_CHARACTERS = 16_000_000  # a long book has three million
NESTING_LEVELS = 64


class Malformed(UserError):
    """One record is at fault, so the user may choose to go on without it."""

    def __init__(self, where: str, problem: str, advice: str = "Fix or remove the record") -> None:
        # This is the message to show where `skip_malformed` is already on, or cannot help.
        self.cause = f"{where}: {problem}. {advice}"
        super().__init__(f"{self.cause}, or set skip_malformed=true to leave such records out.")


def numbered_lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    """The file's lines from its start. A line that is too long is refused before all of it is read."""
    file.seek(0)
    lines = iter(lambda: file.readline(RECORD_CHARACTERS + 1), "")
    for number, line in enumerate(lines, start=1):
        if len(line) > RECORD_CHARACTERS:
            raise too_large(f"{path}:{number}")
        yield number, line


def too_large(where: str) -> UserError:
    """The error for a record that is too long. It cannot be skipped, because its end is unknown."""
    return UserError(
        f"{where}: the record is longer than {RECORD_CHARACTERS:,} characters. "
        "Look for a quote or bracket that is never closed, or split the record."
    )
