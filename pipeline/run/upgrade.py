"""Adopting the results and checkpoints that earlier releases recorded under other fingerprints.

An adopted stage keeps its old fingerprint, so that the stages built on it stay valid. There are two cases.

- The user had set a key to its `LegacyValue`, which was then part of the fingerprint and no longer is.
  `read_manifest` drops such inputs, so these results are found by comparing inputs.
- Before release 0.4, fingerprints left out details such as file extensions and a scorer's imports. These are
  recorded at adoption, so that a later change to them still reruns the stage.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import names_in
from trueup.configs.schema import Recipe
from trueup.configs.sources import Source
from trueup.data.io.sources import suffix
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import READING, Step, as_in_earlier_releases, change_of, detailed_key
from trueup.pipeline.run.rereading import reading_change
from trueup.pipeline.run.run_folder import BEGUN, MANIFEST, Manifest, find_result, read_manifest, work_folder
from trueup.stages.engine.runtime.checksums import checkpoints_in

ADOPTIONS = ".adoptions.json"


def is_from_earlier_release(manifest: Manifest) -> bool:
    """Whether a release before 0.4 made or began the stage. It takes a manifest or a begun.json."""
    return READING not in manifest["inputs"]


def why_outdated(
    recipe: Recipe, stage: str, manifest: Manifest, start: str | None, data: list[Source]
) -> str | None:
    """Why this release would not train a stage as an earlier release did, or None if it would.

    It may be slow. A run asks once for each result, a dry run asks too, and `inspect` never does.

    Args:
        manifest: That of the old result, or the begun.json of the old checkpoint.
        start: The folder or hub name of the model that the stage started from, if it had one.
        data: The stage's sources, where they are now.
    """
    config = manifest["config"]
    sources = {"data": data}
    if config.get("exclude"):
        sources["exclude"] = recipe.pretrain.excluded
    if config.get("pretrain_data"):
        sources["pretrain_data"] = recipe.mixed_text_of(stage)
    for key, current in sources.items():
        # People's judgements come after the sources that the config names.
        for name, source in zip(names_in(config.get(key)), current, strict=False):
            before = suffix(Path(name))
            now = suffix(Path(source.path))
            # Without an extension it may have been a folder, whose files the manifest does not list.
            if Path(source.path).is_file() and before[1:].isalnum() and before != now:
                return change_of(f"{stage}.{key}.format", before, now)
    return reading_change(recipe, stage, manifest, start, data)


def stages_of_earlier_releases(run: Path) -> list[str]:
    """The run's finished stages that a release before 0.4 made."""
    finished = run_folder.finished_stages(run)
    return [stage for stage, manifest in finished.items() if is_from_earlier_release(manifest)]


class Adoptions:
    """The decisions on a run's old results, by fingerprint. `other` is the run that `--from` names.

    Unless it is `deciding`, a result that no run has decided on yet is assumed to be reusable.
    """

    def __init__(self, recipe: Recipe, run: Path, other: Path | None = None, *, deciding: bool) -> None:
        self._recipe = recipe
        self._run = run
        self._runs = [run, other] if other else [run]
        self._deciding = deciding
        self._saved = _read_decisions(run)
        self._decisions = (_read_decisions(other) if other else {}) | self._saved

    def adopt(self, step: Step) -> Step:
        """The step with an earlier release's fingerprint, if that has a reusable result or checkpoint."""
        step = self._with_recorded_fingerprint(step)
        if run_folder.has_fingerprint(self._run / step.stage, step.fingerprint):
            return step
        inputs = as_in_earlier_releases(step.inputs)
        omitted = {key: value for key, value in step.inputs.items() if key not in inputs}
        old = replace(step, inputs=inputs, omitted=omitted, recorded_fingerprint=None)
        old = self._with_recorded_fingerprint(old)
        manifest = self._manifest_of(old)
        if not manifest:
            return step
        details = _details_of(step)
        reason = self._changed_detail(details) or self._decide(old, manifest, details)
        return replace(step, outdated=reason) if reason else old

    def save(self) -> None:
        if self._decisions != self._saved:
            run_folder.write_manifest(self._run, {"decisions": self._decisions}, ADOPTIONS)

    def _with_recorded_fingerprint(self, step: Step) -> Step:
        """The step with the fingerprint of a result or checkpoint that has the same inputs and parents."""
        for manifest in self._manifests_of(step.stage):
            if manifest.get("inputs") == step.inputs and manifest.get("parents") == step.parents:
                return replace(step, recorded_fingerprint=manifest["fingerprint"])
        return step

    def _manifests_of(self, stage: str) -> Iterator[Manifest]:
        """The manifests of the stage's results, the current one first, and then those of its checkpoints."""
        files = [(folder, MANIFEST) for run in self._runs for folder in run_folder.result_folders(run, stage)]
        work_folders = sorted((self._run / run_folder.WORK).glob(f"{stage}-*"))
        files += [(work, BEGUN) for work in work_folders if checkpoints_in(work)]
        for folder, name in files:
            # A damaged manifest is reported only if the run turns out to need it.
            with suppress(UserError):
                if manifest := read_manifest(folder, name):
                    yield manifest

    def _decide(self, old: Step, manifest: Manifest, details: dict[str, Any]) -> str | None:
        decision = self._decisions.get(old.fingerprint)
        # A result that was refused for an extension gets another look when the file is named back.
        if decision and (decision["details"] == details or not self._deciding):
            return decision["outdated"]
        if not self._deciding:
            return None
        start = old.start and self._current_location(old.start, old)
        data = []
        for source in old.data:
            if place := self._current_location(source.path, old):
                data.append(source.model_copy(update={"path": place}))
        reason = why_outdated(self._recipe, old.stage, manifest, start, data)
        self._decisions[old.fingerprint] = {"stage": old.stage, "outdated": reason, "details": details}
        return reason

    def _changed_detail(self, details: dict[str, Any]) -> str | None:
        """A detail that has changed since any result with the same data or scorer content was adopted."""
        adopted = [decision["details"] for decision in self._decisions.values() if not decision["outdated"]]
        for recorded in adopted:
            for key in sorted(recorded.keys() & details.keys()):
                before = recorded[key]
                now = details[key]
                if before["content"] == now["content"] and before["value"] != now["value"]:
                    return change_of(key, before["value"], now["value"])
        return None

    def _manifest_of(self, old: Step) -> Manifest | None:
        if result := self._find(old.stage, old.fingerprint):
            return read_manifest(result)
        work = work_folder(self._run, old.stage, old.fingerprint)
        return read_manifest(work, BEGUN) if checkpoints_in(work) else None

    def _current_location(self, name: str, step: Step) -> str | None:
        """Where a model or file is now. A parent's result may still be in the history or the other run."""
        for parent, fingerprint in step.parents.items():
            if Path(name).is_relative_to(self._run / parent):
                result = self._find(parent, fingerprint)
                return str(result / Path(name).relative_to(self._run / parent)) if result else None
        return name

    def _find(self, stage: str, fingerprint: str) -> Path | None:
        results = (find_result(run, stage, fingerprint) for run in self._runs)
        return next(filter(None, results), None)


def _details_of(step: Step) -> dict[str, Any]:
    """The inputs that an old fingerprint lacks, each with the content hash of the key that it details."""
    details = {}
    for key, value in step.inputs.items():
        if base := detailed_key(key):
            details[key] = {"content": step.inputs[base], "value": value}
    return details


def _read_decisions(run: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((run / ADOPTIONS).read_bytes())["decisions"])
    except FileNotFoundError:
        return {}
    except ValueError, KeyError, TypeError:
        raise UserError(
            f"{run / ADOPTIONS} is damaged. Delete it, and the next run writes it anew."
        ) from None
