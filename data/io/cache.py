"""The cache of prepared data that runs share. An entry is a folder that appears whole or not at all."""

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

# Raise this when the same inputs would give another entry.
VERSION = 2


def cached(kind: str, key: object, build: Callable[[Path], object], version: int = VERSION) -> Path:
    """The entry for `key`. If there is none, `build` writes it into the folder that it is given."""
    root = _root()
    digest = hashlib.sha256(json.dumps([version, key]).encode()).hexdigest()
    entry = root / f"{kind}-{digest[:24]}"
    try:
        if not entry.exists():
            root.mkdir(parents=True, exist_ok=True)
            # Every process of a distributed launch gets here, and only the first must build the entry.
            with FileLock(root / f"{entry.name}.lock"):
                if not entry.exists():
                    _build_entry(entry, build)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache {root} ({error.strerror}). Set TRUEUP_CACHE to a folder with room."
        ) from None
    return entry


def cache_entries() -> list[Path]:
    """The finished entries. The user may have chosen a folder that also holds other things."""
    return sorted(path for path in _root().glob("*") if re.fullmatch(r"[a-z-]+-[0-9a-f]{24}", path.name))


def _build_entry(entry: Path, build: Callable[[Path], object]) -> None:
    draft = entry.with_name(f"{entry.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(mode=0o700)  # Tokens are as private as their text.
    try:
        build(draft)
        draft.rename(entry)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _root() -> Path:
    return Path(os.environ.get("TRUEUP_CACHE") or user_cache_path("trueup"))
