"""Not spending hours on a reward model that has learned nothing."""

from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.pipeline.run.plan import Step
from trueup.pipeline.run.run_folder import read_manifest
from trueup.stages.engine.runtime.console import say

TRIAL_EPISODES = 256  # up to here a run only tries the chain out, and little is lost
LENGTH_IS_THE_POINT = 0.9  # where length decides this share of the pairs, it is what they are about


def check_reward_model(recipe: Recipe, run: Path, step: Step, *, may_stop: bool) -> None:
    """Before a stage that optimises the run's reward model."""
    manifest = read_manifest(run / "reward")
    if (
        step.stage not in ("ppo", "grpo")
        or not manifest
        or all(t.path != str(run / "reward") for t in step.scorer)
    ):
        return
    metrics, config = manifest["metrics"], recipe.keys_of(step.stage)
    accuracy, margin, pairs = (
        metrics.get(name) for name in ("accuracy", "accuracy_margin", "held_out_pairs")
    )
    if margin is None:
        return
    by_length = max(metrics["longer_wins_accuracy"], 1 - metrics["longer_wins_accuracy"])
    if accuracy - margin <= 0.5:
        shortfall = "not shown to be better than chance"
    elif accuracy <= by_length < LENGTH_IS_THE_POINT:
        shortfall = f"no better than going by length alone, which gets {by_length:.1%}"
    else:
        return
    finding = (
        f"With {accuracy:.1%} ± {margin:.1%} on {pairs:,} held-out pairs, the reward model is {shortfall}."
    )
    if not may_stop or config.guard is False or config.rounds * config.batch_size <= TRIAL_EPISODES:
        say(f"\n{finding} Expect little good from {step.stage}.")
        return
    trained = manifest["data"].get("training pairs", 0)
    remedies = {
        "hold out more pairs, to measure it better (held_out)": margin > 0.08,
        "train it for a whole epoch (reward.steps, reward.epochs)": manifest["config"]["epochs"] < 1,
        f"give it more than {trained:,} pairs (reward.data, label.prompts)": trained < 20_000,
        "look for flipped or contradicting pairs (trueup data check)": True,
        "start from a larger model (model)": True,
    }
    advice = "".join(f"\n  - {remedy}" for remedy, applies in remedies.items() if applies)
    raise UserError(
        f"{finding} So {step.stage} was not started. What would help:{advice}\n"
        f"To go on all the same, give this --out to 'trueup {step.stage}'."
    )
