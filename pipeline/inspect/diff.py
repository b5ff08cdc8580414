"""Finds the settings, inputs and metrics that differ between the stages of several runs."""

from typing import Any

from trueup.pipeline.run.formatting import one_line_values

ALL_SECTIONS = ("config", "inputs", "data", "metrics", "model", "adapter", "libraries")
SHA256_DIGITS = 64
DIGITS_SHOWN = 8

Facts = dict[str, Any]  # This is a stage's manifest, perhaps with more from `status.facts_of`.


def differences(
    runs: list[dict[str, Facts]], sections: tuple[str, ...] = ALL_SECTIONS
) -> dict[str, list[Any]]:
    """Return each run's value of everything that differs, under a name such as "ppo config.steps".

    Each run maps its stages to their facts. A stage that some run lacks gets an entry under its own name.
    """
    differing: dict[str, list[Any]] = {}
    for stage in dict.fromkeys(stage for run in runs for stage in run):
        if not all(stage in run for run in runs):
            differing[stage] = ["finished" if stage in run else None for run in runs]
        columns = [_flatten(run[stage], sections) if stage in run else {} for run in runs]
        for key in dict.fromkeys(key for column in columns for key in column):
            # A run that lacks the stage is left out of the comparison.
            first, *others = [column.get(key) for column in columns if column]
            if any(value != first for value in others):
                differing[f"{stage} {key}".strip()] = [column.get(key) for column in columns]
    return differing


def _flatten(facts: Facts, sections: tuple[str, ...]) -> dict[str, Any]:
    flat = {"parameters": facts.get("parameters")}
    for section in sections:
        values = one_line_values(facts.get(section, {}))
        if section == "inputs":
            values = _short_hashes(values)
        flat |= {f"{section}.{key}": value for key, value in values.items()}
    return flat


def _short_hashes(inputs: dict[str, Any]) -> dict[str, str]:
    """Keep the inputs that end with a hash, and shorten it. The others only repeat the config."""
    return {
        key: value[: DIGITS_SHOWN - SHA256_DIGITS] + "…"
        for key, value in inputs.items()
        if isinstance(value, str) and len(value) >= SHA256_DIGITS
    }
