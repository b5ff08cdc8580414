"""Works out what a run, a stage, a checkpoint or a Hugging Face folder holds, and what state it is in.

This has to be quick and safe on anyone's folder. It imports no torch, runs no scorer, asks no hub and writes
nothing. It hashes large files only with `verify`.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, build_recipe, read_settings
from trueup.configs.schema import Recipe
from trueup.configs.scorers import RUN_REWARD, parse_scorer
from trueup.configs.stage_specs import STAGES
from trueup.data.io.sources import combined_hash, files_of
from trueup.pipeline.inspect.curves import LogLine, read_log
from trueup.pipeline.inspect.model_facts import model_facts
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import Inputs, changes, detailed_key
from trueup.pipeline.run.human_feedback import with_feedback_hashes
from trueup.pipeline.run.models import is_checkpoint
from trueup.pipeline.run.plan import plan_steps
from trueup.pipeline.run.run_folder import BEGUN, RESULT, Manifest, is_run, read_manifest
from trueup.pipeline.run.upgrade import Adoptions
from trueup.stages.engine.runtime import checksums

# Without --verify, these limit what is hashed of all the run's results together, and of each input.
MAX_HASHED_RESULT_BYTES = 2_000_000_000
MAX_HASHED_INPUT_BYTES = 50_000_000
# A note begins with these words when an error kept a stage from being checked. The error message follows.
MAY_BE_STALE = "may be stale"

Status = Literal["finished", "stale", "running", "interrupted", "not started", "checkpoint", "model"]


@dataclass(frozen=True)
class Entry:
    """One thing that `trueup inspect` lists: a stage in any state, a checkpoint, or any other model."""

    name: str
    folder: Path
    status: Status
    note: str = ""  # This says, for example, why a stage is stale or how far it has come.
    # An unfinished stage has only what was recorded when it began, which includes no metrics.
    manifest: Manifest = field(default_factory=dict)
    log: list[LogLine] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return "metrics" in self.manifest

    @property
    def state(self) -> str:
        return f"{self.status}: {self.note}" if self.note else self.status


def survey(path: Path, *, verify: bool = False) -> list[Entry]:
    """Return an entry for each stage of a run, or the single entry for any other kind of folder."""
    folder = path.resolve()
    if is_run(path):
        return _survey_run(folder, verify)
    if manifest := read_manifest(path):
        # Only the recipe of the surrounding run can tell whether a stage is stale.
        siblings = _survey_run(folder.parent, verify) if is_run(folder.parent) else []
        for entry in siblings:
            if entry.folder == folder:
                return [entry]
        return [Entry(manifest["stage"], folder, "finished", "", manifest, read_log(folder))]
    if begun := read_manifest(path, BEGUN):
        return [_unfinished_entry(folder, begun, running=False)]
    if is_checkpoint(folder) and folder in checksums.checkpoints_in(folder.parent):
        begun = read_manifest(folder.parent, BEGUN) or {}
        note = f"step {checksums.step_of(folder):,}"
        return [Entry(begun["stage"], folder, "checkpoint", note, begun, read_log(folder))]
    if any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        return [Entry(folder.name, folder, "model")]
    raise UserError(
        f"{path} is not a run, a stage, a checkpoint or a Hugging Face folder. Give one of those."
    )


def facts_of(entries: list[Entry], *, verify: bool = False) -> list[dict[str, Any]]:
    """Return each entry as `inspect --json` prints it: its manifest, its status and what its files show."""
    all_facts = []
    hash_budget = math.inf if verify else MAX_HASHED_RESULT_BYTES
    for entry in entries:
        facts = entry.manifest | {"status": entry.status, "why": entry.note or None}
        all_facts.append(facts)
        if not entry.finished and entry.status not in ("checkpoint", "model"):
            continue
        with suppress(FileNotFoundError):  # A running command may delete or replace the folder meanwhile.
            size = run_folder.size_of(entry.folder)
            facts |= {"bytes": size, **model_facts(entry.folder)}
            if entry.status != "checkpoint" and not (entry.folder / checksums.CHECKSUMS_FILE).exists():
                facts["hashes"] = "none recorded"
            elif size > hash_budget:
                facts["hashes"] = "not checked, for their size; add --verify"
            else:
                hash_budget -= size
                damaged = checksums.damaged_file(entry.folder)
                facts["hashes"] = f"{damaged.name} has changed or is missing" if damaged else "match"
    return all_facts


def _survey_run(run: Path, verify: bool) -> list[Entry]:
    finished = run_folder.finished_stages(run)
    work_folders = run_folder.unfinished_work(run)
    running_work = list(work_folders)[-1] if work_folders and run_folder.is_busy(run) else None
    latest_work = {begun["stage"]: work for work, begun in work_folders.items()}
    wanted, statuses = _check_against_recipe(run, finished, verify)

    entries = []
    for stage in STAGES:
        manifest = finished.get(stage, {})
        if manifest:
            status, note = statuses.get(stage, ("finished", ""))
            entries.append(Entry(stage, run / stage, status, note, manifest, read_log(run / stage)))
        # A stage is listed twice if it has a result and is also being rerun with other inputs.
        work = latest_work.get(stage)
        if work and work_folders[work]["fingerprint"] != manifest.get("fingerprint"):
            entries.append(_unfinished_entry(work, work_folders[work], running=work == running_work))
        elif stage in wanted and not manifest:
            entries.append(Entry(stage, run / stage, "not started"))
    return entries


def _unfinished_entry(work: Path, begun: Manifest, *, running: bool) -> Entry:
    checkpoints = checksums.checkpoints_in(work)
    log = read_log(work / RESULT)
    note = "no checkpoint yet"
    if checkpoints:
        log = log or read_log(checkpoints[-1])
        note = f"saved at step {checksums.step_of(checkpoints[-1]):,}"
    if log:
        note = f"at step {log[-1]['step']:,}, {note}"
    return Entry(begun["stage"], work, "running" if running else "interrupted", note, begun, log)


def _check_against_recipe(
    run: Path, finished: dict[str, Manifest], verify: bool
) -> tuple[list[str], dict[str, tuple[Status, str]]]:
    """Return the stages that the saved recipe asks for, and a status and a note for some finished stages.

    A finished stage that is left out is known to be up to date.
    """
    try:
        recipe = with_feedback_hashes(build_recipe(read_settings(run / SAVED_NAME)), run)
    except UserError as error:
        note = f"{MAY_BE_STALE}, as the recipe is not valid: {error}"
        return [], dict.fromkeys(finished, ("finished", note))

    wanted = [stage for stage in STAGES if recipe.enables(stage)]
    recorded = _RecordedInputs(recipe, finished, verify)
    try:
        adoptions = Adoptions(recipe, run, deciding=False)
        to_check = [stage for stage in finished if stage in wanted]
        steps = plan_steps(recipe, run, to_check, adoptions.adopt, recorded.assume)
    except UserError as error:
        return wanted, dict.fromkeys(finished, ("finished", f"{MAY_BE_STALE}: {error}"))

    statuses: dict[str, tuple[Status, str]] = {
        stage: ("stale", "the recipe no longer has it") for stage in finished if stage not in wanted
    }
    for step in steps:
        if step.stage not in finished:
            continue
        if step.fingerprint != finished[step.stage]["fingerprint"]:
            statuses[step.stage] = ("stale", changes(step, finished[step.stage]))
        elif step.stage in recorded.notes:
            statuses[step.stage] = ("finished", recorded.notes[step.stage])
    return wanted, statuses


class _RecordedInputs:
    """Gives the planner the manifest's hash of each input that is too large to read now, or is not here."""

    def __init__(self, recipe: Recipe, finished: dict[str, Manifest], verify: bool) -> None:
        self._recipe = recipe
        self._finished = finished
        self._max_bytes = math.inf if verify else MAX_HASHED_INPUT_BYTES
        self.notes: dict[str, str] = {}  # For each stage, this says why one of its inputs was not read.

    def assume(self, stage: str, key: str, names: list[str]) -> Inputs | None:
        """Return the hashes to assume for a key, or None if the planner should read its files."""
        if key == "feedback":
            # `with_feedback_hashes` has put each file's hash in place of its path.
            return {key: combined_hash([(source.path, source) for source in self._recipe.feedback_of(stage)])}

        sizes = list(map(_size_on_disk, names))
        not_on_disk = [name for name, size in zip(names, sizes, strict=True) if size is None]
        if not not_on_disk:
            if sum(filter(None, sizes)) <= self._max_bytes:
                return None
            self.notes[stage] = f"{key} is large, and only --verify reads it"
        elif any(Path(name).is_absolute() for name in not_on_disk):  # A hub name needs no note.
            self.notes[stage] = f"{key} is gone"

        recorded = self._finished.get(stage, {}).get("inputs", {})
        details = {name: value for name, value in recorded.items() if detailed_key(name) == key}
        return {key: recorded.get(key, "unread")} | details


def _size_on_disk(name: str) -> int | None:
    """Return the bytes of a data source, a model or a scorer, or None if it is not on this disk."""
    if name == RUN_REWARD:
        return 0
    path = parse_scorer(name).local_path
    if not path:
        return None
    if (path / "config.json").is_file():
        return run_folder.size_of(path)
    if not path.is_absolute():
        return None
    try:
        return sum(file.stat().st_size for file, _ in files_of(path))
    except UserError:
        return None
