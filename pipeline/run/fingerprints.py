"""What a stage's fingerprint is made of, and how to describe a change in it.

A fingerprint is the hash of a stage's inputs, which are its settings and the content of what it reads, and of
its parents' fingerprints. A result is reused for as long as its fingerprint stays the same.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import PATH_KEYS
from trueup.configs.schema import legacy_values
from trueup.configs.scorers import RUN_REWARD, Term, parse_scorer
from trueup.configs.sources import Source
from trueup.configs.stage_specs import STAGES
from trueup.data.io.sources import content_hash, file_hash, files_of, suffix
from trueup.pipeline.run.run_folder import Manifest
from trueup.stages.engine.runtime.hub import extra_templates, source_hash
from trueup.stages.engine.scorers.imports import imports_hash

# This input is the revision of how data is read. Fingerprints from before release 0.4 do not have it.
READING = "reading"
READING_REVISION = 2
# A detail is something that a content hash does not cover. Each is a separate input, such as
# `sft.data.format`. The values are the messages for a change in it.
DETAILS = {
    "format": "the extension of {} changed",
    "imports": "a module that {} imports changed",
    "templates": "a chat template of {} changed",
}

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Step:
    """One stage of a plan, with everything that it reads.

    Attributes:
        start: The model to start from: the `model` key, or the folder of an earlier stage.
        data: The sources to train on. They may be files in an earlier stage's folder.
        scorer: The terms of the training reward, or for `label`, of the scorer that ranks the answers.
        judge: The terms of the scorer that only evaluates.
        inputs: The settings and content hashes, by key.
        parents: The fingerprints of the stages that this one is built on.
        outdated: Why an earlier release's result for the same settings cannot be reused.
        omitted: The inputs that an adopted fingerprint from before release 0.4 leaves out.
        recorded_fingerprint: The fingerprint under which the run folder already has these inputs.
    """

    stage: str
    start: str | None
    data: list[Source]
    scorer: list[Term]
    judge: list[Term]
    inputs: Inputs
    parents: dict[str, str]
    outdated: str | None = None
    omitted: Inputs = field(default_factory=dict)
    recorded_fingerprint: str | None = None

    @property
    def fingerprint(self) -> str:
        return self.recorded_fingerprint or _hash_of([self.stage, self.inputs, self.parents])


def data_inputs(key: str, sources: list[Source]) -> Inputs:
    try:
        formats = [suffix(path) for path, _ in files_of(sources)]
        content = content_hash(sources)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    extensions = formats[0] if len(set(formats)) == 1 else _hash_of(formats)
    return {key: content, f"{key}.format": extensions}


def model_inputs(key: str, name: str) -> Inputs:
    return {key: source_hash(name, key)} | _template_inputs(key, [name])


def scorer_inputs(key: str, terms: list[Term]) -> Inputs:
    hashes: list[Any] = []
    for term in terms:
        content = RUN_REWARD if term.path == RUN_REWARD else source_hash(term.path, key)
        has_options = term != Term(path=term.path)
        hashes.append([content, term.weight, term.question] if has_options else content)
    inputs = {key: hashes[0] if len(hashes) == 1 else hashes}
    scorers = [parse_scorer(term.path) for term in terms]
    imports = [imports_hash(Path(scorer.source)) for scorer in scorers if scorer.kind == "function"]
    if imports:
        inputs[f"{key}.imports"] = _hash_of(imports)
    return inputs | _template_inputs(key, [term.path for term in terms])


def local_model(name: str) -> Path | None:
    """The folder behind the name of a model, a reward model or a chat judge, if it is a local one."""
    path = parse_scorer(name).local_path
    return path if path and path.is_dir() else None


def detailed_key(key: str) -> str | None:
    """The key that an input such as `sft.data.format` is a detail of, or None for any other input."""
    base, _, detail = key.rpartition(".")
    return base if base in PATH_KEYS and detail in DETAILS else None


def as_in_earlier_releases(inputs: Inputs) -> Inputs:
    """The inputs without those that releases before 0.4 did not have."""
    return {key: value for key, value in inputs.items() if key != READING and not detailed_key(key)}


def changes(step: Step, manifest: Manifest) -> str:
    """Why the result with that manifest cannot be reused for the step."""
    if step.outdated:
        return step.outdated
    old = manifest["inputs"]
    new = step.inputs
    if READING not in old or READING not in new:
        old = as_in_earlier_releases(old)
        new = as_in_earlier_releases(new)
    old = old | manifest["parents"]
    new = new | step.parents
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    # When an input itself has changed, a change in its details is not worth listing.
    reasons = [
        change_of(key, old.get(key), new.get(key)) for key in changed if detailed_key(key) not in changed
    ]
    return ", ".join(reasons) or "an earlier release made it"


def change_of(key: str, old: Any, new: Any) -> str:
    """Describe the change of one input. Hashes are not shown."""
    if base := detailed_key(key):
        return DETAILS[key.rpartition(".")[2]].format(base)
    if key in (*PATH_KEYS, *STAGES, "feedback"):
        return f"{key} changed"
    return f"{key} changed from {_shown(key, old)} to {_shown(key, new)}"


def _shown(key: str, value: Any) -> object:
    """A setting that is missing from the inputs is null, or has its legacy value."""
    return legacy_values().get(key, "null") if value is None else value


def _template_inputs(key: str, names: list[str]) -> Inputs:
    folders = filter(None, map(local_model, names))
    templates = [[path.name, file_hash(path)] for folder in folders for path in extra_templates(folder)]
    return {f"{key}.templates": _hash_of(templates)} if templates else {}


def _hash_of(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
