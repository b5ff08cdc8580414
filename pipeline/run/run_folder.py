"""The run folder: manifests, and moving results in and out without ever losing one."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, is_run_folder
from trueup.configs.schema import ALIGNING, STAGES
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.process import is_main_process

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
HISTORY = ".history"
WORK, BEGUN, RESULT = ".work", "begun.json", "result"
LOCK, REPORT = ".lock", "report.html"
POLICY_STAGES = ("pretrain", "sft", *ALIGNING)

Manifest = dict[str, Any]


def is_run(path: Path) -> bool:
    return (path / SAVED_NAME).is_file()


def read_manifest(folder: Path, name: str = MANIFEST) -> Manifest | None:
    """A finished stage's manifest, or None if the folder is not one."""
    path = folder / name
    if not path.is_file():
        return None
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except ValueError, KeyError, TypeError:
        raise UserError(f"{path} is damaged or not trueup's. Move {folder} away to run it again.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer trueup (format {version}). Upgrade trueup.")
    return dict(manifest)


def write_manifest(folder: Path, manifest: Manifest, name: str = MANIFEST) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2, ensure_ascii=False)
    draft = folder / f"{name}.new"
    draft.write_text(text + "\n", encoding="utf-8")
    checksums.sync_to_disk(draft)
    draft.replace(folder / name)


def finished_stages(run: Path) -> dict[str, Manifest]:
    return {stage: manifest for stage in STAGES if (manifest := read_manifest(run / stage))}


def policy_stages(finished: dict[str, Manifest]) -> list[str]:
    """Those that write text. The one that has come furthest is last, and of aligned ones, the newest."""
    aligned = sorted(
        (stage for stage in ALIGNING if stage in finished), key=lambda s: finished[s]["finished"]
    )
    return [stage for stage in ("pretrain", "sft", *aligned) if stage in finished]


def last_policy(run: Path) -> Path | None:
    return next((run / stage for stage in reversed(policy_stages(finished_stages(run)))), None)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def copy_folder(folder: Path, target: Path) -> None:
    """Copy contents alone, so that modes follow the umask. Each file appears whole or not at all."""
    target.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if path.is_dir():
            copy_folder(path, target / path.name)
            continue
        draft = target / f"{path.name}.new"
        try:
            shutil.copyfile(path, draft)
            draft.replace(target / path.name)
        finally:
            draft.unlink(missing_ok=True)


def find_result(run: Path, stage: str, fingerprint: str) -> Path | None:
    """The stage's folder in `run` or its history that has this fingerprint."""
    for folder in (run / stage, *sorted((run / HISTORY).glob(f"{stage}-{fingerprint[:12]}*"))):
        if (read_manifest(folder) or {}).get("fingerprint") == fingerprint:
            return folder
    return None


def check_usable(run: Path) -> None:
    """Refuse a folder in which a run would replace something that is not its own."""
    if run.exists() and not run.is_dir():
        raise UserError(f"--out {run} is a file. Give a folder.")
    finished = finished_stages(run)
    foreign = [run / stage for stage in STAGES if (run / stage).exists() and stage not in finished]
    saved = run / SAVED_NAME
    if saved.exists() and not finished and not is_run_folder(run):
        foreign.append(saved)
    foreign += [path for path in (run / WORK, run / HISTORY) if path.exists() and not path.is_dir()]
    if (run / LOCK).exists() and not is_run_folder(run) and (run / LOCK).stat().st_size:  # locking empties it
        foreign.append(run / LOCK)
    if foreign:
        raise UserError(
            f"{foreign[0]} was not written by trueup, and a run needs that name. Choose another --out."
        )


@contextmanager
def exclusive(run: Path) -> Iterator[None]:
    """The first process holds the folder for all. The system lets go of it if that process dies."""
    lock = FileLock(run / LOCK, timeout=0.3)  # `is_busy` holds it for a moment
    try:
        if is_main_process():
            run.mkdir(parents=True, exist_ok=True)
            lock.acquire()
    except Timeout:
        raise UserError(
            f"Another trueup command is working in {run}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise UserError(f"Cannot write to {run} ({error.strerror}). Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def is_busy(run: Path) -> bool:
    """Whether a command holds the folder. Asking changes nothing in it."""
    if not (run / LOCK).is_file():
        return False
    try:
        if sys.platform == "win32":
            with FileLock(run / LOCK, blocking=False):
                return False
        import fcntl

        # Not through FileLock, which opens the file for writing.
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
    except OSError as error:  # on a file system without locks, it cannot be told
        return isinstance(error, Timeout | BlockingIOError)


def work_folder(run: Path, stage: str, fingerprint: str) -> Path:
    """Each fingerprint has its own, so that trying another setting costs no checkpoint."""
    return run / WORK / f"{stage}-{fingerprint[:12]}"


def unfinished_work(run: Path) -> dict[Path, Manifest]:
    """Work folders with what was known when each was begun. The one begun or resumed last comes last."""
    marks = sorted((run / WORK).glob(f"*/{BEGUN}"), key=lambda mark: mark.stat().st_mtime_ns)
    return {mark.parent: read_manifest(mark.parent, BEGUN) or {} for mark in marks}


def begin_work(work: Path, manifest: Manifest) -> None:
    """Make an empty folder for the result, beside any checkpoints."""
    shutil.rmtree(work / RESULT, ignore_errors=True)
    (work / RESULT).mkdir(parents=True)
    write_manifest(work, manifest, BEGUN)


def finish_work(run: Path, work: Path) -> None:
    checksums.write_checksums(work / RESULT)
    install(run, work.name.partition("-")[0], work / RESULT)
    shutil.rmtree(work)


def install(run: Path, stage: str, result: Path) -> None:
    """Make `result` the run's stage by a rename. What it replaces is shelved, with all built on that."""
    outdated = [stage]
    finished = finished_stages(run)
    fingerprint = (read_manifest(result) or {})["fingerprint"]
    for name, manifest in finished.items():
        parents = manifest["parents"]
        if parents.get(stage, fingerprint) != fingerprint or any(
            parent in parents for parent in outdated[1:]
        ):
            outdated.append(name)
    # Children first, so that an interruption never leaves one beside the wrong parent.
    for name in reversed(outdated):
        if name in finished:
            shelve(run, name)
    _drop_report(run)
    result.rename(run / stage)
    checksums.sync_to_disk(run)


def shelve(run: Path, stage: str) -> None:
    manifest = read_manifest(run / stage) or {}
    target = run / HISTORY / f"{stage}-{manifest['fingerprint'][:12]}"
    while target.exists():
        target = target.with_name(target.name + "+")
    target.parent.mkdir(exist_ok=True)
    _drop_report(run)
    (run / stage).rename(target)


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as page:
        return b'<meta name="generator" content="trueup">' in page.read(400)


def _drop_report(run: Path) -> None:
    """It is about results that are being replaced. The end of the run writes a new one."""
    if is_report(run / REPORT):
        (run / REPORT).unlink(missing_ok=True)
