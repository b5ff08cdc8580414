"""From a stage's sources to the files behind them, and to a hash of their content."""

import functools
import hashlib
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import is_run_folder
from trueup.configs.sources import Source, hub_dataset
from trueup.data.cache import cached

Sources = Sequence[Source] | Path

JSON_FORMATS = (".json", ".jsonl", ".ndjson")
RECORD_FORMATS = (*JSON_FORMATS, ".csv", ".tsv", ".parquet", ".xlsx")
TEXT_FORMATS = (".txt", ".text", ".md", ".markdown")
# Files about the data, and the lock files of Excel and Word.
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)|~\$", re.IGNORECASE)


def suffix(path: Path) -> str:
    """The extension that tells the format, whatever its case and whether or not it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def name_of(sources: Sources) -> str:
    return str(sources) if isinstance(sources, Path) else ", ".join(source.path for source in sources)


def files_of(sources: Sources) -> list[tuple[Path, Source]]:
    """Each file, in a stable order, with the source that says how to read it."""
    entries = [Source(path=str(sources))] if isinstance(sources, Path) else sources
    return [(path, source) for source in entries for path in _files(source.path)]


def content_hash(sources: Sources) -> str:
    """Changes with the files' bytes and with how they are read, and not with where they are."""
    return combined_hash([(file_hash(path), source) for path, source in files_of(sources)])


def combined_hash(files: Sequence[tuple[str, Source]]) -> str:
    """The content hash of files, from the SHA-256 of each and the source that says how to read it."""
    parts = [(digest, source.model_dump(exclude={"path"}, exclude_defaults=True)) for digest, source in files]
    if len(parts) == 1 and not parts[0][1]:
        return parts[0][0]
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def file_hash(path: Path) -> str:
    try:
        status = path.stat()
        # A file's clock may tick only every two seconds. A second edit within one tick leaves no trace.
        settled = time.time() - status.st_ctime > 2 or status.st_size > 1 << 26
        digest = _digest if settled else _digest.__wrapped__
        return digest(path, file_version(path))
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Check the path.") from None


def file_version(path: Path) -> tuple[int, ...]:
    """Changes whenever a file is written or replaced, even if its modification time is put back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@functools.cache
def _digest(path: Path, _version: object) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files(name: str) -> list[Path]:
    if dataset := hub_dataset(name):
        return [cached("hub", dataset, functools.partial(_download, *dataset)) / "data.parquet"]
    path = Path(name)
    if path.is_file():
        return [path]
    # What exists is never a pattern, whatever characters its name has.
    base = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = "**/*" if base == path else str(path.relative_to(base))
    if not re.search(r"[*?\[]", pattern):
        raise UserError(
            f"{name} does not exist. Give a file, a folder, a glob, or a hub dataset as owner/name:split."
        )

    def is_data(file: Path) -> bool:
        inner = file.relative_to(base)
        hidden = any(part.startswith(".") for part in inner.parts) or _NOT_DATA.match(file.name)
        ours = any(is_run_folder(base / folder) for folder in inner.parents[:-1])
        known = base != path or suffix(file) in (*RECORD_FORMATS, *TEXT_FORMATS)
        return file.is_file() and known and not hidden and not ours

    try:
        files = sorted(filter(is_data, base.glob(pattern)))
    except ValueError as error:
        raise UserError(f"{name} is not a valid glob: {error}.") from None
    if not files:
        formats = " ".join((*RECORD_FORMATS, *TEXT_FORMATS))
        raise UserError(f"{name} has no data files. trueup reads {formats}, also gzipped.")
    return files


def _download(repository: str, subset: str | None, split: str, folder: Path) -> None:
    from datasets import load_dataset

    try:
        dataset = load_dataset(repository, subset, split=split)
    except Exception as error:  # the hub client raises its own, its transport's and the system's errors
        raise UserError(
            f"Cannot load the split '{split}' of the hub dataset {repository}: {error}\n"
            "Write owner/name:split or owner/name:subset:split. A private dataset needs 'hf auth login'."
        ) from None
    dataset.to_parquet(folder / "data.parquet")
