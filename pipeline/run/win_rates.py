"""Reads an aligning stage's win rates against the SFT model from its manifest, and words them.

The terminal summary, the report and the model card all use these functions. A win rate is stored as two
metrics, `<name>_win_rate` and `<name>_win_interval`, where the name is for example "judge" or "people".
"""

from typing import Any

from trueup.configs.stage_specs import SPECS
from trueup.pipeline.run.run_folder import Manifest
lazy from trueup.stages.engine.statistics import proportion_interval

Metrics = dict[str, Any]

REWARD_ROSE = "the reward rose; not checked independently"


def win_interval(metrics: Metrics, name: str) -> list[float]:
    """Return the ends of a win rate's 95% confidence interval."""
    interval = metrics.get(f"{name}_win_interval")
    if interval:
        return list(interval)
    # A manifest of release 0.1 has only the rate.
    return proportion_interval(metrics[f"{name}_win_rate"], metrics["test_prompts"])


def format_win_rate(metrics: Metrics, name: str) -> str:
    """Format a win rate with its confidence interval, as in "62% (53% to 70%)"."""
    low, high = win_interval(metrics, name)
    return f"{metrics[f'{name}_win_rate']:.0%} ({low:.0%} to {high:.0%})"


def verdict(metrics: Metrics, name: str) -> str:
    """Return "better" or "worse" if a win rate's interval excludes 50%, and else "no gain shown".

    A gain in the reward is not called "better", because hacking the reward gives one too.
    """
    low, high = win_interval(metrics, name)
    if low > 0.5:
        return REWARD_ROSE if name.startswith("reward") else "better"
    if high < 0.5:
        return "worse"
    return "no gain shown"


def scorer_roles(manifest: Manifest) -> list[str]:
    """Return which of "judge" and "reward" scored the final evaluation. The independent judge is first."""
    metrics = manifest["metrics"]
    if not metrics["test_prompts"]:
        return []
    return [role for role in ("judge", "reward") if f"{manifest['stage']}_{role}" in metrics]


def scorer_title(manifest: Manifest, role: str) -> str:
    """Name the scorer behind a win rate, in words that warn the reader when it is not independent."""
    if role == "judge":
        return "the judge"
    # An offline method never sees the reward, but the reward model may have learned from the same pairs.
    is_on_policy = SPECS[manifest["stage"]].on_policy
    return "its own training reward" if is_on_policy else "the reward, not independent"
