"""The run folder: manifests, and moving results in and out without ever losing one."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
lazy import fcntl  # Windows does not have it

from filelock import FileLock, Timeout

from trueup.configs.atomic import write_atomically
from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, is_run_folder
from trueup.configs.schema import is_legacy_value, legacy_values
from trueup.configs.stage_specs import ALIGNING, POLICY_STAGES, STAGES
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.process import is_main_process

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
HISTORY = ".history"
WORK = ".work"  # holds one work folder for each unfinished stage
BEGUN = "begun.json"  # in a work folder, the manifest as far as it was known when the stage began
RESULT = "result"  # in a work folder, the folder that gets the stage's name once it is finished
LOCK = ".lock"
REPORT = "report.html"

Manifest = dict[str, Any]


def is_run(path: Path) -> bool:
    return (path / SAVED_NAME).is_file()


def read_manifest(folder: Path, name: str = MANIFEST) -> Manifest | None:
    """A finished stage's manifest, or None if the folder is not one. An old manifest is upgraded."""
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
    return _upgraded(manifest)


def _upgraded(manifest: Manifest) -> Manifest:
    """The manifest as this release would record the same settings. The file and its fingerprint stay.

    Earlier releases had null as the default of the keys that now have a `LegacyValue`. They also counted such
    a key as an input whenever the user had set it, even to that value.
    """
    if not {"stage", "inputs", "config"} <= manifest.keys():
        return manifest
    inputs = {key: value for key, value in manifest["inputs"].items() if not is_legacy_value(key, value)}
    config = dict(manifest["config"])
    for name, value in manifest["config"].items():
        # A null architecture is right as it is: the stage continued a given model.
        if value is None and name != "architecture":
            config[name] = legacy_values().get(f"{manifest['stage']}.{name}")
    return manifest | {"inputs": inputs, "config": config}


def write_manifest(folder: Path, manifest: Manifest, name: str = MANIFEST) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **manifest}, indent=2, ensure_ascii=False)
    write_atomically(folder / name, text + "\n")


def finished_stages(run: Path) -> dict[str, Manifest]:
    manifests = {stage: read_manifest(run / stage) for stage in STAGES}
    return {stage: manifest for stage, manifest in manifests.items() if manifest}


def policy_stages(finished: dict[str, Manifest]) -> list[str]:
    """The finished stages that made a policy, in training order. Aligned ones come last, oldest first."""
    policies = [stage for stage in POLICY_STAGES if stage in finished]
    unaligned = [stage for stage in policies if stage not in ALIGNING]
    aligned = [stage for stage in policies if stage in ALIGNING]
    return unaligned + sorted(aligned, key=lambda stage: finished[stage]["finished"])


def last_policy(run: Path) -> Path | None:
    stages = policy_stages(finished_stages(run))
    return run / stages[-1] if stages else None


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def copy_folder(folder: Path, target: Path) -> None:
    """Copy only the files' contents, so that their modes follow the umask. No file appears in part."""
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


def result_folders(run: Path, stage: str) -> list[Path]:
    """Every place where the run may have a result of the stage. The current one comes first."""
    return [run / stage, *sorted((run / HISTORY).glob(f"{stage}-*"))]


def has_fingerprint(folder: Path, fingerprint: str) -> bool:
    """Whether the folder is a finished result with that fingerprint."""
    return (read_manifest(folder) or {}).get("fingerprint") == fingerprint


def find_result(run: Path, stage: str, fingerprint: str) -> Path | None:
    """The stage's folder in `run` or its history that has this fingerprint."""
    shelved = sorted((run / HISTORY).glob(f"{_folder_name(stage, fingerprint)}*"))
    for folder in (run / stage, *shelved):
        if has_fingerprint(folder, fingerprint):
            return folder
    return None


def _folder_name(stage: str, fingerprint: str) -> str:
    return f"{stage}-{fingerprint[:12]}"


def check_usable(run: Path) -> None:
    """Refuse a folder in which a run would replace something that trueup did not write."""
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
    """Lock the run folder. Rank 0 holds the lock for all ranks, and the system frees it if rank 0 dies."""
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
        # FileLock would open the file for writing, and so change it.
        with (run / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return False
    except OSError as error:  # a file system without locks raises another error, and counts as idle
        return isinstance(error, Timeout | BlockingIOError)


def work_folder(run: Path, stage: str, fingerprint: str) -> Path:
    """Each fingerprint has its own work folder, so that trying another setting loses no checkpoint."""
    return run / WORK / _folder_name(stage, fingerprint)


def unfinished_work(run: Path) -> dict[Path, Manifest]:
    """Work folders with what was known when each was begun. The one begun or resumed last comes last."""
    paths = sorted((run / WORK).glob(f"*/{BEGUN}"), key=lambda path: path.stat().st_mtime_ns)
    return {path.parent: read_manifest(path.parent, BEGUN) or {} for path in paths}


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
    """Rename `result` to be the run's stage. The old result and all that is built on it are shelved."""
    finished = finished_stages(run)
    fingerprint = (read_manifest(result) or {})["fingerprint"]
    descendants: list[str] = []
    for name, manifest in finished.items():
        parents = manifest["parents"]
        built_on_old_result = stage in parents and parents[stage] != fingerprint
        if built_on_old_result or parents.keys() & descendants:
            descendants.append(name)
    # Children go first, so that an interruption never leaves one beside the wrong parent.
    for name in reversed([stage, *descendants]):
        if name in finished:
            shelve(run, name)
    _drop_report(run)
    result.rename(run / stage)
    checksums.sync_to_disk(run)


def shelve(run: Path, stage: str) -> None:
    """Move the stage's result into the history."""
    manifest = read_manifest(run / stage) or {}
    target = run / HISTORY / _folder_name(stage, manifest["fingerprint"])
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
    """The report describes results that are being replaced. The end of the run writes a new one."""
    if is_report(run / REPORT):
        (run / REPORT).unlink(missing_ok=True)
