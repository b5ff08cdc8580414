"""What a stage's fingerprint is made of, and how to name a difference in it."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import PATH_KEYS
from trueup.configs.schema import STAGES
from trueup.configs.scorers import OWN_REWARD, Term, split_chat, split_function
from trueup.configs.sources import Source
from trueup.data.io.sources import content_hash, file_hash, files_of, suffix
from trueup.pipeline.run.run_folder import Manifest
from trueup.stages.engine.runtime.hub import extra_templates, source_hash
from trueup.stages.engine.scorers.imports import imports_hash

# The revision of how data is read. Releases before it had no such input, so no fingerprint equals theirs.
READING, READING_REVISION = "reading", 2
# What an input's content hash leaves out. Each detail is an input of its own, such as `sft.data.format`.
DETAILS = {
    "format": "the extension of {} changed",
    "imports": "a module that {} imports changed",
    "templates": "a chat template of {} changed",
}

Inputs = dict[str, Any]


@dataclass(frozen=True)
class Step:
    stage: str
    # Each source is a key's value, or the path of an earlier stage's result.
    start: str | None
    data: list[Source]
    scorer: list[Term]
    judge: list[Term]
    inputs: Inputs  # settings and content hashes, by key
    parents: dict[str, str]  # fingerprints, by stage
    outdated: str | None = None  # why an earlier release's result for the same settings does not serve
    omitted: Inputs = field(default_factory=dict)  # the inputs that an adopted fingerprint leaves out

    @property
    def fingerprint(self) -> str:
        content = json.dumps([self.stage, self.inputs, self.parents], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()


def data_inputs(key: str, sources: list[Source]) -> Inputs:
    try:
        formats = [suffix(path) for path, _ in files_of(sources)]
        content = content_hash(sources)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    return {key: content, f"{key}.format": formats[0] if len(set(formats)) == 1 else _hash_of(formats)}


def model_inputs(key: str, name: str) -> Inputs:
    return {key: source_hash(name, key)} | _template_inputs(key, [name])


def scorer_inputs(key: str, terms: list[Term]) -> Inputs:
    hashes: list[Any] = []
    for term in terms:
        own = OWN_REWARD if term.path == OWN_REWARD else source_hash(term.path, key)
        hashes.append(own if term == Term(path=term.path) else [own, term.weight, term.question])
    inputs = {key: hashes[0] if len(hashes) == 1 else hashes}
    functions = filter(None, (split_function(term.path) for term in terms))
    if imports := [imports_hash(path) for path, _ in functions]:
        inputs[f"{key}.imports"] = _hash_of(imports)
    return inputs | _template_inputs(key, [term.path for term in terms])


def local_model(name: str) -> Path | None:
    """The folder behind the name of a model, a reward model or a chat judge, if it is a local one."""
    model, url = split_chat(name) or (name, None)
    return Path(model) if not url and Path(model).is_dir() else None


def detailed_key(key: str) -> str | None:
    """The key that an input such as `sft.data.format` is a detail of, or None for any other input."""
    base, _, detail = key.rpartition(".")
    return base if base in PATH_KEYS and detail in DETAILS else None


def as_in_earlier_releases(inputs: Inputs) -> Inputs:
    """The inputs without those that earlier releases did not have."""
    return {key: value for key, value in inputs.items() if key != READING and not detailed_key(key)}


def changes(step: Step, manifest: Manifest) -> str:
    """Why the result with that manifest does not serve for the step."""
    if step.outdated:
        return step.outdated
    old, new = manifest["inputs"], step.inputs
    if READING not in old or READING not in new:
        old = as_in_earlier_releases(old)
        new = as_in_earlier_releases(new)
    old = old | manifest["parents"]
    new = new | step.parents
    changed = [key for key in old | new if old.get(key) != new.get(key)]
    # Of an input that has changed itself, the details are no news.
    reasons = [
        change_of(key, old.get(key), new.get(key)) for key in changed if detailed_key(key) not in changed
    ]
    return ", ".join(reasons) or "an earlier release made it"


def change_of(key: str, old: Any, new: Any) -> str:
    if base := detailed_key(key):
        return DETAILS[key.rpartition(".")[2]].format(base)
    if key in (*PATH_KEYS, *STAGES, "feedback"):
        return f"{key} changed"
    return f"{key} changed from {old} to {new}".replace("None", "null")


def _template_inputs(key: str, names: list[str]) -> Inputs:
    folders = filter(None, map(local_model, names))
    templates = [[path.name, file_hash(path)] for folder in folders for path in extra_templates(folder)]
    return {f"{key}.templates": _hash_of(templates)} if templates else {}


def _hash_of(values: list[Any]) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
