"""A check that keeps a run from spending hours on a reward model that has learned nothing."""

from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.configs.stage_specs import SPECS
from trueup.pipeline.run.fingerprints import Step
from trueup.pipeline.run.run_folder import Manifest, read_manifest
from trueup.stages.engine.runtime.console import say

# A run of up to this many episodes only tries the pipeline out, and loses little to a bad reward model.
TRIAL_EPISODES = 256
# If length decides this share of the pairs, length is taken to be what they are meant to teach.
INTENDED_LENGTH_BIAS = 0.9


def check_reward_model(recipe: Recipe, run: Path, step: Step, *, may_stop: bool) -> None:
    """Warn, or stop the run, before a stage optimises the run's reward model if that model is weak."""
    manifest = read_manifest(run / "reward")
    uses_reward_model = any(term.path == str(run / "reward") for term in step.scorer)
    if not (manifest and SPECS[step.stage].on_policy and uses_reward_model):
        return
    weakness = _weakness(manifest["metrics"])
    if not weakness:
        return
    config = recipe.config_of(step.stage)
    is_trial = config.iterations * config.batch_size <= TRIAL_EPISODES
    if is_trial or not may_stop or not config.guard:
        say(f"\n{weakness} Expect little good from {step.stage}.")
        return
    advice = "".join(f"\n  - {remedy}" for remedy in _remedies(manifest))
    raise UserError(
        f"{weakness} So {step.stage} was not started. What would help:{advice}\n"
        f"To go on all the same, give this --out to 'trueup {step.stage}'."
    )


def _weakness(metrics: dict[str, Any]) -> str | None:
    """A sentence on how the reward model falls short, or None if it does not or was not measured."""
    margin = metrics.get("accuracy_margin")
    if margin is None:
        return None
    accuracy = metrics["accuracy"]
    length_accuracy = max(metrics["longer_wins_accuracy"], 1 - metrics["longer_wins_accuracy"])
    if accuracy - margin <= 0.5:
        shortfall = "not shown to be better than chance"
    elif accuracy <= length_accuracy < INTENDED_LENGTH_BIAS:
        shortfall = f"no better than going by length alone, which gets {length_accuracy:.1%}"
    else:
        return None
    pairs = metrics["held_out_pairs"]
    return f"With {accuracy:.1%} ± {margin:.1%} on {pairs:,} held-out pairs, the reward model is {shortfall}."


def _remedies(manifest: Manifest) -> list[str]:
    remedies = []
    if manifest["metrics"]["accuracy_margin"] > 0.08:
        remedies.append("hold out more pairs, to measure it better (held_out)")
    if manifest["config"]["epochs"] < 1:
        remedies.append("train it for a whole epoch (reward.steps, reward.epochs)")
    training_pairs = manifest["data"].get("training pairs", 0)
    if training_pairs < 20_000:
        remedies.append(f"give it more than {training_pairs:,} pairs (reward.data, label.prompts)")
    remedies.append("look for flipped or contradicting pairs (trueup data check)")
    remedies.append("start from a larger model (model)")
    return remedies
