"""Taking a failed command's settings out of the run folder again.

The recipe is saved before the first stage starts, because a run that is killed must resume from it.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, build_recipe, read_settings, save_recipe, settings_of
from trueup.configs.schema import Recipe, describe_keys
from trueup.configs.stage_specs import STAGES
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import Step
from trueup.stages.engine.runtime.checksums import checkpoints_in
from trueup.stages.engine.runtime.process import is_main_process
from trueup.stages.engine.runtime.setbacks import ScorerFailure, Setback


@dataclass(frozen=True)
class FolderState:
    """A run folder as a command found it."""

    recipe: Recipe | None  # in a new folder, the command's recipe without its overrides
    fingerprints: dict[str, str]  # of the finished stages


def state_before(run: Path, base: Recipe | None) -> FolderState:
    with suppress(UserError):  # a saved recipe that is not valid is nothing to go back to
        if run_folder.is_run(run):
            base = build_recipe(read_settings(run / SAVED_NAME))
    return FolderState(base, _fingerprints(run))


@contextmanager
def undoing_mistakes(recipe: Recipe, run: Path, step: Step, before: FolderState) -> Iterator[None]:
    """If the step fails on a mistake, go back to the earlier settings, and add that to the message."""
    try:
        yield
    except Setback:
        raise
    except UserError as error:
        if is_main_process():
            with suppress(OSError):  # on a full disk, the first failure is the one to report
                if note := _undo(recipe, run, step, before, error):
                    error.args = (f"{error}\n{note}",)
        raise


def _undo(recipe: Recipe, run: Path, step: Step, before: FolderState, error: UserError) -> str | None:
    """Put earlier settings back, and if need be earlier results. Returns a note if anything was undone."""
    work = run_folder.work_folder(run, step.stage, step.fingerprint)
    has_checkpoint = bool(checkpoints_in(work))
    if not before.recipe or not _differing_keys(recipe, before.recipe):
        return None
    if has_checkpoint and isinstance(error, ScorerFailure):
        return None
    has_new_results = _fingerprints(run) != before.fingerprints
    kept = _without_keys_from(step.stage, recipe, before.recipe) if has_new_results else before.recipe
    note = ""
    if not kept:
        # The mistake is in a setting that the new results were made with.
        if not before.fingerprints:
            return None
        kept = before.recipe
        _restore_results(run, before.fingerprints)
        note = f" The earlier results are back, and the new ones wait in {run_folder.HISTORY}."
    save_recipe(kept, run)
    if not has_checkpoint:
        shutil.rmtree(work, ignore_errors=True)
    return f"Not saved in {SAVED_NAME}: {', '.join(_differing_keys(recipe, kept))}.{note}"


def _without_keys_from(failed: str, recipe: Recipe, earlier: Recipe) -> Recipe | None:
    """The recipe with the earlier keys for the failed stage and those after it.

    None if the failed stage's keys were not changed, or if the mix is not a valid recipe.
    """
    if getattr(recipe, failed) == getattr(earlier, failed):
        return None
    position = STAGES.index(failed)
    mixed = recipe.model_copy(update={stage: getattr(earlier, stage) for stage in STAGES[position:]})
    align = [stage for stage in mixed.align or () if mixed.enables(stage)]
    try:
        build_recipe(settings_of(mixed, str))
    except UserError:
        return None
    return mixed.model_copy(update={"align": align or None})


def _restore_results(run: Path, fingerprints: dict[str, str]) -> None:
    for stage, fingerprint in reversed(_fingerprints(run).items()):
        if fingerprints.get(stage) != fingerprint:
            run_folder.shelve(run, stage)
    for stage, fingerprint in fingerprints.items():
        result = run_folder.find_result(run, stage, fingerprint)
        if result and result != run / stage:
            run_folder.install(run, stage, result)


def _differing_keys(first: Recipe, second: Recipe) -> list[str]:
    first_settings = settings_of(first, str)
    second_settings = settings_of(second, str)
    return [
        key
        for key, (default, _) in describe_keys().items()
        if first_settings.get(key, default) != second_settings.get(key, default)
    ]


def _fingerprints(run: Path) -> dict[str, str]:
    return {stage: manifest["fingerprint"] for stage, manifest in run_folder.finished_stages(run).items()}
