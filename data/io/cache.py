"""Prepared data that any run can use again. An entry is a folder that appears whole or not at all."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from trueup.configs.errors import UserError

# Raise it when the same inputs would give another entry.
VERSION = 2


def cached(kind: str, key: object, build: Callable[[Path], object], version: int = VERSION) -> Path:
    """The entry for `key`. If there is none, `build` writes it into the folder that it is given."""
    root = _root()
    name = f"{kind}-{hashlib.sha256(json.dumps([version, key]).encode()).hexdigest()[:24]}"
    entry, draft = root / name, root / f"{name}.draft"
    try:
        if not entry.exists():
            root.mkdir(parents=True, exist_ok=True)
            with FileLock(root / f"{name}.lock"):  # the processes of one launch all come here
                if not entry.exists():
                    shutil.rmtree(draft, ignore_errors=True)
                    draft.mkdir(mode=0o700)  # tokens are as private as their text
                    try:
                        build(draft)
                        draft.rename(entry)
                    finally:
                        shutil.rmtree(draft, ignore_errors=True)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {root} ({error.strerror}). Set TRUEUP_CACHE to a folder with room."
        ) from None
    return entry


def cache_entries() -> list[Path]:
    """The finished ones. The folder may be the user's choice, and hold other things."""
    return sorted(path for path in _root().glob("*") if re.fullmatch(r"[a-z-]+-[0-9a-f]{24}", path.name))


def _root() -> Path:
    return Path(os.environ.get("TRUEUP_CACHE") or user_cache_path("trueup"))
