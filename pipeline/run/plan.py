"""From a recipe to its stages: what each one reads, its fingerprint, and whether it has to run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import COLUMN_KEYS, PATH_KEYS
from trueup.configs.schema import ALIGNING, STAGES, Recipe
from trueup.configs.scorers import CHAT, OWN_REWARD, Term, terms_of
from trueup.configs.sources import Source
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

NEEDS = {
    "pretrain": "text: set pretrain.data",
    "sft": "chats: set sft.data",
    "label": "a scorer: set label.scorer",
    "reward": "pairs: set reward.data, or label.scorer to make some",
    "ppo": "a reward: set ppo.reward, or reward.data to train one",
    "dpo": "pairs: set dpo.data, or label.scorer to make some",
    "grpo": "a reward: set grpo.reward, or reward.data to train one",
    "finetune": "labelled texts: set finetune.data",
    "translate": "sentences with their translations: set translate.data",
}

# Given a stage, a key and the names in it, it may return the key's inputs, and the names are then not read.
Assume = Callable[[str, str, list[str]], Inputs | None]


def has_input(recipe: Recipe, stage: str) -> bool:
    labelled = recipe.label.scorer
    pairs = recipe.reward.data or labelled or recipe.feedback.pairs
    found = {
        "pretrain": recipe.pretrain.data,
        "sft": recipe.sft.data or recipe.feedback.chats,
        "label": labelled,
        "reward": pairs,
        "ppo": recipe.ppo.reward or pairs,
        "dpo": recipe.dpo.data or pairs,
        "grpo": recipe.grpo.reward or recipe.ppo.reward or pairs,
        "finetune": recipe.finetune.data,
        "translate": recipe.translate.data,
    }
    return bool(found[stage]) and (stage not in ALIGNING or stage in recipe.methods)


def missing_input(stage: str) -> UserError:
    return UserError(f"{stage} needs {NEEDS[stage]}.")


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

    def step_for(stage: str) -> Step:
        if stage in steps:
            return steps[stage]
        if not has_input(recipe, stage):
            raise missing_input(stage)
        parents = {}

        def built_on(parent: str) -> Path:
            parents[parent] = step_for(parent).fingerprint
            return run / parent

        parent = _start(recipe, stage)
        start = str(built_on(parent)) if parent else recipe.model
        data = recipe.data_of(stage)
        if not data and stage in ("reward", "dpo") and recipe.label.scorer:
            data = [Source(path=str(built_on("label") / PAIRS_FILE))]
        scorers: dict[str, list[Term]] = {"scorer": [], "judge": []}
        for role, (_, terms) in scorer_keys(recipe, stage).items():
            for term in terms:
                own = {"path": str(built_on("reward"))} if term.path == OWN_REWARD else {}
                scorers[role].append(term.model_copy(update=own))

        inputs = _settings(recipe, stage) | {READING: READING_REVISION}
        for key, names, read in _readers(recipe, stage):
            _check_outside(run, key, names)
            inputs |= assume(stage, key, names) or read()
        if judged := recipe.feedback_of(stage):
            names = [source.path for source in judged]
            inputs |= assume(stage, "feedback", names) or {"feedback": content_hash(judged)}
        step = Step(stage, start, data + judged, scorers["scorer"], scorers["judge"], inputs, parents)
        steps[stage] = adopt(step)
        return steps[stage]

    for stage in wanted:
        step_for(stage)
    return [steps[stage] for stage in STAGES if stage in steps]


def outside_inputs(recipe: Recipe, stage: str) -> Inputs:
    """The hashes of the models, data and scorers that a stage's keys name, as they are now."""
    inputs: Inputs = {}
    for _, _, read in _readers(recipe, stage):
        inputs |= read()
    return inputs


def _readers(recipe: Recipe, stage: str) -> list[tuple[str, list[str], Callable[[], Inputs]]]:
    """Each key that names something for the stage to read, its names, and a function that hashes them."""
    readers: list[tuple[str, list[str], Callable[[], Inputs]]] = []
    if recipe.model and not _start(recipe, stage):
        readers.append(("model", [recipe.model], partial(model_inputs, "model", recipe.model)))
    for key, sources in data_keys(recipe, stage).items():
        readers.append((key, [source.path for source in sources], partial(data_inputs, key, sources)))
    for role, (key, terms) in scorer_keys(recipe, stage).items():
        is_default = role == "scorer" and terms == [Term(path=OWN_REWARD)]  # which shows in the parents
        if terms and not is_default:
            readers.append((key, [term.path for term in terms], partial(scorer_inputs, key, terms)))
    return readers


def _check_outside(run: Path, key: str, names: list[str]) -> None:
    for name in names:
        if any(Path(name.removeprefix(CHAT)).is_relative_to(run / stage) for stage in STAGES):
            raise UserError(
                f"{key} is inside a stage of {run}, which a rerun replaces. Choose another --out."
            )


def _start(recipe: Recipe, stage: str) -> str | None:
    """The stage whose model this one starts from, if that is not `model` or a new one."""
    if stage == "translate":
        return None
    earlier = [name for name in ("pretrain", "sft") if STAGES.index(name) < STAGES.index(stage)]
    trained = [name for name in earlier if has_input(recipe, name)]
    if stage != "pretrain" and not trained and not recipe.model:
        raise UserError(
            f"{stage} needs a model to start from: set model= to a hub name or folder, or pretrain.data."
        )
    return trained[-1] if trained else None


def data_keys(recipe: Recipe, stage: str) -> dict[str, list[Source]]:
    """The files that the stage reads, by key. With no pairs here, it reads the run's labels."""
    data = {f"{stage}.data": recipe.data_of(stage)}
    if stage in ("label", *ALIGNING) and not recipe.prompts_of(stage):
        raise UserError(f"{stage} needs prompts: set {stage}.data.")
    if stage == "pretrain":
        data["pretrain.exclude"] = recipe.pretrain.excluded
    if stage in ALIGNING:
        data[f"{stage}.pretrain_data"] = recipe.mixed_text_of(stage)
    if stage == "dpo":
        data["ppo.data"] = recipe.prompts_of(stage)
    return {key: sources for key, sources in data.items() if sources}


def scorer_keys(recipe: Recipe, stage: str) -> dict[str, tuple[str, list[Term]]]:
    """By role, the key and what it names."""
    if stage == "label":
        if any(term.path == OWN_REWARD for term in terms_of(recipe.label.scorer)):
            raise UserError(
                f"label.scorer cannot be {OWN_REWARD}, which learns from the labels. Name another."
            )
        return {"scorer": ("label.scorer", terms_of(recipe.label.scorer))}
    if stage not in ALIGNING:
        return {}
    config = recipe.keys_of(stage)
    reward = config.reward or (OWN_REWARD if has_input(recipe, "reward") else None)
    return {
        "scorer": (f"{stage}.reward", terms_of(reward)),
        "judge": (f"{stage}.judge", terms_of(config.judge or recipe.label.scorer)),
    }


def _settings(recipe: Recipe, stage: str) -> dict[str, Any]:
    """The keys that shape a stage's result. Sources count by their content, and the device not at all."""
    own = {f"{stage}.{key}": value for key, value in recipe.keys_of(stage).model_dump().items()}
    settings = {"seed": recipe.seed, "held_out": recipe.held_out, "precision": recipe.precision}
    settings |= {
        key: value
        for key, value in own.items()
        if value is not None and key not in (*PATH_KEYS, *COLUMN_KEYS)
    }
    if settings.get(f"{stage}.lora", stage in ("sft", "reward", "finetune") and recipe.model):
        settings["lora.rank"] = recipe.lora.rank
    return settings


def decide(step: Step, run: Path, other: Path | None) -> tuple[Path | None, str]:
    """A finished result that serves for the step, if there is one, and what to tell the user."""
    if found := find_result(run, step.stage, step.fingerprint):
        return found, "skip: up to date" if found == run / step.stage else "skip: restored from .history"
    if other and (found := find_result(other, step.stage, step.fingerprint)):
        return found, f"skip: copied from {other}"
    if saved := checkpoints_in(work_folder(run, step.stage, step.fingerprint)):
        return None, f"run: going on from step {step_of(saved[-1]):,}"
    if step.outdated:
        return None, f"run: {step.outdated}"
    manifest = read_manifest(run / step.stage) or (other and read_manifest(other / step.stage))
    return None, f"run: {changes(step, manifest) if manifest else 'no result yet'}"
