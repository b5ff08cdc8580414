"""The one way to replace a file atomically."""

import os
from pathlib import Path


def write_atomically(path: Path, text: str) -> None:
    """Replace a file so that a reader finds the whole old text or the whole new one, even after a crash.

    The file is UTF-8. A lone surrogate, which UTF-8 cannot hold, is written as a question mark.
    """
    # The draft is beside the file, because a rename is atomic only within one file system.
    draft = path.with_name(f".{path.name}.new")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
