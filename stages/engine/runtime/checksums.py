"""Checksums of the files in a result or a checkpoint, and finding the newest checkpoint that is intact.

Light commands use this module, so it must not import torch.
"""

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
    """Record the hash of each file in the folder, and flush them all to the disk."""
    checksums_file = folder / CHECKSUMS_FILE
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path != checksums_file)
    hashes = {path.relative_to(folder).as_posix(): _checksum(path) for path in files}
    checksums_file.write_text(json.dumps(hashes, indent=2) + "\n", encoding="utf-8")
    apply_umask_to_weights(folder, checksums_file)
    for path in (*files, checksums_file, folder):
        sync_to_disk(path)


def apply_umask_to_weights(folder: Path, new_file: Path) -> None:
    """Give weight files the mode that the umask gave `new_file`. safetensors always writes them as 0600."""
    for path in folder.rglob("*.safetensors"):
        with suppress(OSError):  # Some file systems have no modes.
            shutil.copymode(new_file, path)


def damaged_file(folder: Path) -> Path | None:
    """The first file that is missing or has changed since `write_checksums`, or None if all are intact."""
    checksums_file = folder / CHECKSUMS_FILE
    try:
        hashes = dict(json.loads(checksums_file.read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return checksums_file
    if not hashes:
        return checksums_file
    for name, expected_hash in hashes.items():
        path = folder / name
        if not path.is_file() or _checksum(path) != expected_hash:
            return path
    return None


def sync_to_disk(path: Path) -> None:
    """Make a file, or a folder's list of names, survive a power cut."""
    on_windows = os.name == "nt"
    if on_windows and not path.is_file():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checkpoints_in(work: Path) -> list[Path]:
    """The checkpoint folders in a stage's work folder, oldest first."""
    return sorted(work.glob("checkpoint-*"))


def step_of(checkpoint: Path) -> int:
    """The step in a folder's name, such as checkpoint-00000120 or checkpoint-00000120-final."""
    return int(checkpoint.name.split("-")[1])


def newest_intact_checkpoint(work: Path) -> Path | None:
    """The checkpoint to resume from. Each newer one that is damaged is reported and renamed."""
    for checkpoint in reversed(checkpoints_in(work)):
        file = damaged_file(checkpoint)
        if not file:
            return checkpoint
        say(f"  {file} does not match its hash, so that checkpoint is set aside.")
        renamed = work / f"damaged-{checkpoint.name}"
        shutil.rmtree(renamed, ignore_errors=True)
        checkpoint.rename(renamed)
    return None


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
