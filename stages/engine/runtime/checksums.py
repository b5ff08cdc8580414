"""Folders whose files are known by their hashes, and the checkpoints among them. It never imports torch."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import xxhash

from trueup.stages.engine.runtime.console import say

CHECKSUMS_FILE = "hashes.json"
PROGRESS_FILE = "progress.json"


def write_checksums(folder: Path) -> None:
    """Record the hashes of the folder's files, and have them all on the disk before it returns."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / CHECKSUMS_FILE)
    hashes = {path.relative_to(folder).as_posix(): _hash(path) for path in files}
    (folder / CHECKSUMS_FILE).write_text(json.dumps(hashes, indent=2) + "\n", encoding="utf-8")
    share_weights(folder, folder / CHECKSUMS_FILE)
    for path in (*files, folder / CHECKSUMS_FILE, folder):
        sync_to_disk(path)


def share_weights(folder: Path, new_file: Path) -> None:
    """Give weight files the mode that the umask gave `new_file`. safetensors always writes them as 0600."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):  # some file systems have no modes
            shutil.copymode(new_file, path)


def damaged_file(folder: Path) -> Path | None:
    """The first file of a sealed folder that is missing or has changed."""
    try:
        hashes = dict(json.loads((folder / CHECKSUMS_FILE).read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return folder / CHECKSUMS_FILE
    paths = {folder / name: expected for name, expected in hashes.items()}
    wrong = (path for path, expected in paths.items() if not path.is_file() or _hash(path) != expected)
    return next(wrong, None) if paths else folder / CHECKSUMS_FILE


def sync_to_disk(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut. Windows cannot open a folder."""
    if os.name != "nt" or path.is_file():
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def checkpoints_in(work: Path) -> list[Path]:
    """Oldest first."""
    return sorted(work.glob("checkpoint-*"))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def newest_intact_checkpoint(work: Path) -> Path | None:
    """The checkpoint to go on from. Damaged ones are named, and set aside."""
    for checkpoint in reversed(checkpoints_in(work)):
        if not (file := damaged_file(checkpoint)):
            return checkpoint
        say(f"  {file} does not match its hash, so that checkpoint is set aside.")
        aside = work / f"damaged-{checkpoint.name}"
        shutil.rmtree(aside, ignore_errors=True)
        checkpoint.rename(aside)
    return None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
