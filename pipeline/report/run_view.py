"""Collects what the report's templates show of one run. No absolute path or URL may remain in it."""

import gc
import hashlib
import json
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trueup.configs.atomic import write_atomically
from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, SCORER_KEYS, build_recipe, read_settings, settings_of
from trueup.configs.schema import describe_keys
from trueup.configs.scorers import parse_scorer
from trueup.configs.stage_specs import ALIGNING, STANDALONE
from trueup.pipeline.inspect.curves import LogLine
from trueup.pipeline.inspect.status import MAY_BE_STALE, Entry, survey
from trueup.pipeline.run.human_feedback import summarise_feedback
from trueup.pipeline.run.privacy import public_name, public_path, public_text
from trueup.pipeline.run.run_folder import Manifest, last_policy
lazy from trueup.pipeline.inspect.token_trace import trace_prompt

TRACE_CACHE = ".look.json"
MAX_TRACED_CHARACTERS = 200
MAX_TRAINING_SAMPLES = 6


@dataclass(frozen=True)
class RunView:
    name: str
    stages: list[Entry]
    manifests: dict[str, Manifest]  # Only finished stages have one.
    feedback: dict[str, Any]
    trace: dict[str, Any] | None
    arguments: list[str]  # With these arguments, `trueup run` reproduces the run.

    @property
    def aligned(self) -> list[Entry]:
        return [entry for entry in self.stages if entry.finished and entry.name in ALIGNING]

    @property
    def standalone(self) -> list[Entry]:
        return [entry for entry in self.stages if entry.finished and entry.name in STANDALONE]

    @property
    def reward_metrics(self) -> dict[str, Any]:
        return self.manifests.get("reward", {}).get("metrics", {})

    @property
    def longest_stage_seconds(self) -> float:
        """The graph's time bars are scaled by this, so it is never zero."""
        return max((manifest["metrics"]["seconds"] for manifest in self.manifests.values()), default=0) or 1

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The graph of stages, as (parent, child) indices into `stages`."""
        names = [entry.name for entry in self.stages]
        edges = []
        for row, entry in enumerate(self.stages):
            parents = entry.manifest.get("parents", ())
            edges += [(names.index(parent), row) for parent in parents if parent in names]
        return edges

    @property
    def training_samples(self) -> dict[str, list[LogLine]]:
        """For each aligning stage, a few answers from evenly spaced steps of its training."""
        samples = {}
        for entry in self.stages:
            if entry.name in ALIGNING and (lines := _training_samples(entry)):
                samples[entry.name] = lines
        return samples

    @property
    def stages_by_environment(self) -> dict[str, list[str]]:
        """The finished stages, grouped by the library versions and the hardware that they ran on."""
        groups: dict[str, list[str]] = {}
        for stage, manifest in self.manifests.items():
            versions = ", ".join(f"{library} {version}" for library, version in manifest["libraries"].items())
            count = manifest["processes"]
            processes = "1 process" if count == 1 else f"{count} processes"
            groups.setdefault(f"{versions}, on {manifest['device']} with {processes}", []).append(stage)
        return groups


def view_run(run: Path, name: str, *, with_trace: bool) -> RunView:
    stages = [_without_private_text(entry) for entry in survey(run)]
    manifests = {entry.name: entry.manifest for entry in stages if entry.finished}
    return RunView(
        name=name,
        stages=stages,
        manifests=manifests,
        feedback=summarise_feedback(run, manifests),
        trace=_cached_trace(run, manifests) if with_trace else None,
        arguments=_reproducing_arguments(run),
    )


def _without_private_text(entry: Entry) -> Entry:
    """Remove error messages from a stage's note, and the URLs of LLM judges from its inputs."""
    note = public_text(entry.note)
    if note.startswith(MAY_BE_STALE):
        note = f"{MAY_BE_STALE}, and 'trueup inspect' says why"
    inputs = dict(entry.manifest.get("inputs", {}))
    for key, value in inputs.items():
        if isinstance(value, str) and parse_scorer(value).kind == "chat_judge":
            # The hash still shows when two runs used different URLs.
            inputs[key] = f"{public_name(value)}@{hashlib.sha256(value.encode()).hexdigest()}"
    return replace(entry, note=note, manifest=entry.manifest | {"inputs": inputs})


def _training_samples(entry: Entry) -> list[LogLine]:
    """The guard's checks are preferred to the logged rollouts, because they all answer the same prompt."""
    checks = entry.manifest.get("metrics", {}).get("checks")
    lines = checks or [line for line in entry.log if "sample" in line]
    if not lines:
        return []
    last = len(lines) - 1
    indices = {last * number // (MAX_TRAINING_SAMPLES - 1) for number in range(MAX_TRAINING_SAMPLES)}
    return [lines[index] for index in sorted(indices)]


def _cached_trace(run: Path, manifests: dict[str, Manifest]) -> dict[str, Any] | None:
    """Trace the run's newest policy. It is cached, since loading a model is by far the slowest part."""
    policy = last_policy(run)
    if not policy or policy.name not in manifests:  # A running command may have finished it just now.
        return None
    manifest = manifests[policy.name]
    with suppress(OSError, ValueError, KeyError):
        cached = json.loads((run / TRACE_CACHE).read_bytes())
        if cached["fingerprint"] == manifest["fingerprint"]:
            return dict(cached)

    gc.collect()  # At the end of a run, this frees the last stage's models before another is loaded.
    try:
        trace = trace_prompt(policy, _prompt_to_trace(manifest))
    except (UserError, RuntimeError) as error:
        # Memory may be short, for example. The rest of the report is still worth having.
        return {"failure": public_text(str(error).replace(str(run), run.name))}
    trace |= {"stage": policy.name, "fingerprint": manifest["fingerprint"]}
    with suppress(OSError):
        write_atomically(run / TRACE_CACHE, json.dumps(trace))
    return trace


def _prompt_to_trace(manifest: Manifest) -> str:
    if samples := manifest["metrics"].get("samples"):
        return samples[0]["prompt"][-MAX_TRACED_CHARACTERS:]
    return "Once upon a time" if manifest["stage"] == "pretrain" else "Hello!"


def _reproducing_arguments(run: Path) -> list[str]:
    """Return a quoted `key=value` for each setting that is not a default, with paths relative to the run."""
    try:
        recipe = build_recipe(read_settings(run / SAVED_NAME))
    except UserError:
        return [SAVED_NAME]
    settings = settings_of(recipe, lambda path: public_path(run, path))
    settings |= {key: _without_urls(settings[key]) for key in SCORER_KEYS}
    known_keys = describe_keys()
    arguments = []
    for key, value in settings.items():
        default = known_keys[key][0]
        if value != default and key != "about":
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            arguments.append(shlex.quote(f"{key}={text}"))
    return arguments


def _without_urls(scoring: Any) -> Any:
    """Replace each LLM judge's URL in the value of a scorer key with a placeholder."""
    if isinstance(scoring, list):
        return [_without_urls(term) for term in scoring]
    if isinstance(scoring, dict):
        return scoring | {"path": _without_urls(scoring["path"])}
    url = parse_scorer(scoring or "").url
    return f"{public_name(scoring)}@URL" if url else scoring
