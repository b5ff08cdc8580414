"""From a stage's sources to the files behind them, and to a hash of their content."""

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

lazy from datasets import load_dataset

from trueup.configs.errors import UserError
from trueup.configs.files import COMPRESSIONS
from trueup.configs.recipe import is_run_folder
from trueup.configs.sources import Source, hub_dataset
from trueup.data.io.cache import cached

Sources = Sequence[Source] | Path

JSON_FORMATS = (".json", ".jsonl", ".ndjson")
RECORD_FORMATS = (*JSON_FORMATS, ".csv", ".tsv", ".parquet", ".xlsx")
TEXT_FORMATS = (".txt", ".text", ".md", ".markdown")
NAMES_SHOWN = 5

_FORMATS = (*RECORD_FORMATS, *TEXT_FORMATS)
# Downloads have their own cache version, since they do not depend on how data is read. A new download could
# have other bytes, and finished stages would then run again.
_HUB_VERSION = 1
# Files about the data, and the lock files of Excel and Word.
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.|$)|~\$", re.IGNORECASE)


def suffix(path: Path) -> str:
    """The extension that tells the format, whatever its case and whether or not it is compressed."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def name_of(sources: Sources) -> str:
    return str(sources) if isinstance(sources, Path) else ", ".join(source.path for source in sources)


def files_of(sources: Sources) -> list[tuple[Path, Source]]:
    """Each file, in a stable order, with the source that says how to read it."""
    entries = [Source(path=str(sources))] if isinstance(sources, Path) else sources
    return [(path, source) for source in entries for path in _files(source.path)]


def skipped_files(sources: Sequence[Source]) -> list[str]:
    """The names of the files that the sources' folders hold, and that are not read because of their type."""
    names = []
    for name in dict.fromkeys(source.path for source in sources):
        if not hub_dataset(name):
            _, skipped = _listing(name)
            names += _inner_names(skipped, name)
    return names


def some_names(names: list[str], count: int) -> str:
    """The first few of `count` names, and how many more there are."""
    listed = ", ".join(names[:NAMES_SHOWN])
    return f"{listed} and {count - NAMES_SHOWN:,} more" if count > NAMES_SHOWN else listed


def content_hash(sources: Sources) -> str:
    """A hash of the files' bytes and of how they are read. It does not depend on where they are."""
    return combined_hash([(file_hash(path), source) for path, source in files_of(sources)])


def combined_hash(files: Sequence[tuple[str, Source]]) -> str:
    """The content hash of files, from the SHA-256 of each and the source that says how to read it."""
    parts = [(digest, source.model_dump(exclude={"path"}, exclude_defaults=True)) for digest, source in files]
    if len(parts) == 1:
        digest, options = parts[0]
        if not options:
            return digest
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def file_hash(path: Path) -> str:
    """The file's SHA-256, which is computed once for each version of the file."""
    try:
        status = path.stat()
        # A file's clock may tick only every two seconds, and a second edit within one tick leaves no trace.
        # So a small file that was just written is hashed every time.
        just_written = time.time() - status.st_ctime <= 2
        if just_written and status.st_size <= 1 << 26:
            return _sha256(path)
        return _cached_sha256(path, file_version(path))
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). Check the path.") from None


def file_version(path: Path) -> tuple[int, ...]:
    """A value that changes whenever the file is written or replaced, even if its mtime is put back."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


@functools.cache
def _cached_sha256(path: Path, _version: object) -> str:
    return _sha256(path)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _files(name: str) -> list[Path]:
    dataset = hub_dataset(name)
    if dataset:
        download = functools.partial(_download, *dataset)
        return [cached("hub", dataset, download, version=_HUB_VERSION) / "data.parquet"]
    files, skipped = _listing(name)
    if not files:
        only_skipped = f", only {some_names(_inner_names(skipped, name), len(skipped))}" if skipped else ""
        raise UserError(
            f"{name} has no data files{only_skipped}. trueup reads {' '.join(_FORMATS)}, "
            f"and the text formats also as {' '.join(COMPRESSIONS)}."
        )
    return files


def _listing(name: str) -> tuple[list[Path], list[Path]]:
    """The files to read, and those of unknown types. A glob chooses its own types, so it skips none."""
    path = Path(name)
    if path.is_file():
        return [path], []
    # What exists is never a pattern, whatever characters its name has.
    base = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = "**/*" if base == path else str(path.relative_to(base))
    if not re.search(r"[*?\[]", pattern):
        raise UserError(
            f"{name} does not exist. Give a file, a folder, a glob, or a hub dataset as owner/name:split."
        )

    def may_be_data(file: Path) -> bool:
        inner = file.relative_to(base)
        hidden = any(part.startswith(".") for part in inner.parts) or _NOT_DATA.match(file.name)
        in_run_folder = any(is_run_folder(base / folder) for folder in inner.parents[:-1])
        return file.is_file() and not hidden and not in_run_folder

    try:
        files = sorted(filter(may_be_data, base.glob(pattern)))
    except ValueError as error:
        raise UserError(f"{name} is not a valid glob: {error}.") from None
    if base != path:
        return files, []
    known = [file for file in files if suffix(file) in _FORMATS]
    unknown = [file for file in files if suffix(file) not in _FORMATS]
    return known, unknown


def _inner_names(files: list[Path], folder: str) -> list[str]:
    """The files' paths inside the folder, printable even if their names are not UTF-8."""
    return [os.fsencode(file.relative_to(folder)).decode(errors="replace") for file in files]


def _download(repository: str, subset: str | None, split: str, folder: Path) -> None:
    try:
        dataset = load_dataset(repository, subset, split=split)
    except Exception as error:  # The hub client lets its transport's and the system's errors through.
        raise UserError(
            f"Cannot load the split '{split}' of the hub dataset {repository}: {error}\n"
            "Write owner/name:split or owner/name:subset:split. A private dataset needs 'hf auth login'."
        ) from None
    dataset.to_parquet(folder / "data.parquet")
