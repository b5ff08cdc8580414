"""Records that cannot be read, and the limits past which none is."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

from trueup.configs.errors import UserError

RECORD_CHARACTERS = 16_000_000  # a long book has three million
NESTING_LEVELS = 64


class Malformed(UserError):
    """One record is at fault, so the user may choose to go on without it."""

    def __init__(self, where: str, problem: str, advice: str = "Fix or remove the record") -> None:
        self.cause = f"{where}: {problem}. {advice}"  # for where skipping is already on, or cannot help
        super().__init__(f"{self.cause}, or set skip_malformed=true to leave such records out.")


def numbered_lines(file: IO[str], path: Path) -> Iterator[tuple[int, str]]:
    """The file's lines from its start. One past the limit is refused before all of it is read."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > RECORD_CHARACTERS:
            raise too_large(f"{path}:{number}")
        yield number, line


def too_large(where: str) -> UserError:
    """Not a `Malformed`: where such a record ends is unknown, so nothing after it can be trusted."""
    return UserError(
        f"{where}: the record is longer than {RECORD_CHARACTERS:,} characters. "
        "Look for a quote or bracket that is never closed, or split the record."
    )
