"""From a recipe to its stages: what each one reads, its fingerprint, and whether it has to run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from trueup.configs.errors import UserError
from trueup.configs.recipe import COLUMN_KEYS, PATH_KEYS
from trueup.configs.schema import Recipe, is_legacy_value
from trueup.configs.scorers import RUN_REWARD, Term, parse_scorer, terms_of
from trueup.configs.sources import Source
from trueup.configs.stage_specs import DEFAULT_METHOD, SPECS, STAGES
from trueup.data.io.sources import content_hash
from trueup.pipeline.run.fingerprints import (
    READING,
    READING_REVISION,
    Inputs,
    Step,
    changes,
    data_inputs,
    model_inputs,
    scorer_inputs,
)
from trueup.pipeline.run.run_folder import find_result, read_manifest, work_folder
from trueup.stages.engine.job import PAIRS_FILE
from trueup.stages.engine.runtime.checksums import checkpoints_in, step_of

# It is given a stage, a key and the names in that key. If it returns the key's inputs, they are not hashed.
Assume = Callable[[str, str, list[str]], Inputs | None]


class Decision(NamedTuple):
    result: Path | None  # a finished result to reuse, or None if the stage has to run
    reason: str  # the stage's line in the printed plan


@dataclass(frozen=True)
class _OutsideInput:
    """A key that names a model, data or a scorer for a stage to read."""

    key: str
    names: list[str]
    hash_content: Callable[[], Inputs]


def missing_input(stage: str) -> UserError:
    return UserError(f"{stage} needs {SPECS[stage].needs}.")


def plan_steps(
    recipe: Recipe,
    run: Path,
    wanted: list[str],
    adopt: Callable[[Step], Step],
    assume: Assume = lambda *_: None,
) -> list[Step]:
    """The wanted stages and those they are built on, in order.

    `adopt` may give a step the fingerprint that an earlier release gave it.
    """
    steps: dict[str, Step] = {}

    def plan(stage: str) -> Step:
        if stage not in steps:
            steps[stage] = adopt(_new_step(recipe, run, stage, plan, assume))
        return steps[stage]

    for stage in wanted:
        plan(stage)
    return [steps[stage] for stage in STAGES if stage in steps]


def decide(step: Step, run: Path, other: Path | None) -> Decision:
    """Whether the step can reuse a result of this run, or of the `other` run that `--from` names."""
    if result := find_result(run, step.stage, step.fingerprint):
        is_current = result == run / step.stage
        return Decision(result, "skip: up to date" if is_current else "skip: restored from .history")
    if other and (result := find_result(other, step.stage, step.fingerprint)):
        return Decision(result, f"skip: copied from {other}")
    if checkpoints := checkpoints_in(work_folder(run, step.stage, step.fingerprint)):
        return Decision(None, f"run: going on from step {step_of(checkpoints[-1]):,}")
    if step.outdated:
        return Decision(None, f"run: {step.outdated}")
    manifest = read_manifest(run / step.stage) or (other and read_manifest(other / step.stage))
    return Decision(None, f"run: {changes(step, manifest)}" if manifest else "run: no result yet")


def hash_outside_inputs(recipe: Recipe, stage: str) -> Inputs:
    """The hashes of the models, data and scorers that a stage's keys name, as they are now."""
    inputs: Inputs = {}
    for outside in _outside_inputs(recipe, stage):
        inputs |= outside.hash_content()
    return inputs


def learns_from_labels(recipe: Recipe, stage: str) -> bool:
    """Whether the stage's data is the pairs that the label stage writes."""
    needs_pairs = SPECS[stage].data_kind == "preference" and not recipe.data_of(stage)
    return needs_pairs and recipe.enables("label")


def data_keys(recipe: Recipe, stage: str) -> dict[str, list[Source]]:
    """The sources that the stage reads, by key. The label stage's pairs are not among them."""
    spec = SPECS[stage]
    if (spec.aligning or spec.data_kind == "prompts") and not recipe.prompts_of(stage):
        raise UserError(f"{stage} needs prompts: set {stage}.data.")
    data = {f"{stage}.data": recipe.data_of(stage)}
    if stage == "pretrain":
        data["pretrain.exclude"] = recipe.pretrain.excluded
    if spec.aligning:
        data[f"{stage}.pretrain_data"] = recipe.mixed_text_of(stage)
    if spec.aligning and not spec.on_policy:
        data[f"{DEFAULT_METHOD}.data"] = recipe.prompts_of(stage)
    return {key: sources for key, sources in data.items() if sources}


def scorer_keys(recipe: Recipe, stage: str) -> dict[str, tuple[str, list[Term]]]:
    """For each role that the stage has, "scorer" or "judge", its key and the scorers in that key."""
    if stage == "label":
        terms = terms_of(recipe.label.scorer)
        if any(term.path == RUN_REWARD for term in terms):
            raise UserError(
                f"label.scorer cannot be {RUN_REWARD}, which learns from the labels. Name another."
            )
        return {"scorer": ("label.scorer", terms)}
    if not SPECS[stage].aligning:
        return {}
    config = recipe.config_of(stage)
    default_reward = RUN_REWARD if recipe.enables("reward") else None
    return {
        "scorer": (f"{stage}.reward", terms_of(config.reward or default_reward)),
        "judge": (f"{stage}.judge", terms_of(config.judge or recipe.label.scorer)),
    }


def _new_step(
    recipe: Recipe, run: Path, stage: str, plan_parent: Callable[[str], Step], assume: Assume
) -> Step:
    if not recipe.enables(stage):
        raise missing_input(stage)
    parents = {}

    def add_parent(parent: str) -> Path:
        """Record that the stage is built on `parent`, and return the folder of that stage's result."""
        parents[parent] = plan_parent(parent).fingerprint
        return run / parent

    starting_stage = _starting_stage(recipe, stage)
    start = str(add_parent(starting_stage)) if starting_stage else recipe.model

    data = recipe.data_of(stage)
    if learns_from_labels(recipe, stage):
        data = [Source(path=str(add_parent("label") / PAIRS_FILE))]
    data += recipe.feedback_of(stage)

    scorers: dict[str, list[Term]] = {"scorer": [], "judge": []}
    for role, (_, terms) in scorer_keys(recipe, stage).items():
        for term in terms:
            path = str(add_parent("reward")) if term.path == RUN_REWARD else term.path
            scorers[role].append(term.model_copy(update={"path": path}))

    inputs = _fingerprint_inputs(recipe, run, stage, assume)
    return Step(stage, start, data, scorers["scorer"], scorers["judge"], inputs, parents)


def _starting_stage(recipe: Recipe, stage: str) -> str | None:
    """The stage whose model this one starts from. It is None if that is `model` or a new model."""
    candidates = SPECS[stage].starts_from
    for candidate in candidates:
        if recipe.enables(candidate):
            return candidate
    if candidates and not recipe.model:
        raise UserError(
            f"{stage} needs a model to start from: set model= to a hub name or folder, or pretrain.data."
        )
    return None


def _fingerprint_inputs(recipe: Recipe, run: Path, stage: str, assume: Assume) -> Inputs:
    inputs = _settings(recipe, stage) | {READING: READING_REVISION}
    for outside in _outside_inputs(recipe, stage):
        _check_outside_stages(run, outside)
        inputs |= assume(stage, outside.key, outside.names) or outside.hash_content()
    if feedback := recipe.feedback_of(stage):
        names = [source.path for source in feedback]
        inputs |= assume(stage, "feedback", names) or {"feedback": content_hash(feedback)}
    return inputs


def _settings(recipe: Recipe, stage: str) -> Inputs:
    """The settings that shape a stage's result. Sources count by their content, and the device not at all."""
    settings: Inputs = {"seed": recipe.seed, "held_out": recipe.held_out, "precision": recipe.precision}
    config = recipe.config_of(stage)
    for name, value in config:
        key = f"{stage}.{name}"
        if value is None or is_legacy_value(key, value) or key in (*PATH_KEYS, *COLUMN_KEYS):
            continue
        settings[key] = value
    lora = getattr(config, "lora", False)
    # With `lora` null, a given model gets adapters if it turns out to be large.
    if lora or (lora is None and recipe.model):
        settings["lora.rank"] = recipe.lora.rank
    return settings


def _outside_inputs(recipe: Recipe, stage: str) -> list[_OutsideInput]:
    inputs = []
    if recipe.model and not _starting_stage(recipe, stage):
        inputs.append(_OutsideInput("model", [recipe.model], partial(model_inputs, "model", recipe.model)))
    for key, sources in data_keys(recipe, stage).items():
        names = [source.path for source in sources]
        inputs.append(_OutsideInput(key, names, partial(data_inputs, key, sources)))
    for role, (key, terms) in scorer_keys(recipe, stage).items():
        # The default reward, which is the run's reward model alone, is covered by the step's parents.
        is_default = role == "scorer" and terms == [Term(path=RUN_REWARD)]
        if terms and not is_default:
            names = [term.path for term in terms]
            inputs.append(_OutsideInput(key, names, partial(scorer_inputs, key, terms)))
    return inputs


def _check_outside_stages(run: Path, outside: _OutsideInput) -> None:
    for name in outside.names:
        path = parse_scorer(name).local_path
        if path and any(path.is_relative_to(run / stage) for stage in STAGES):
            raise UserError(
                f"{outside.key} is inside a stage of {run}, which a rerun replaces. Choose another --out."
            )
