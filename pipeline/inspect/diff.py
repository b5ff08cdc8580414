"""What differs between the stages of several runs."""

from typing import Any

from trueup.pipeline.run.formatting import plain_values

PARTS = ("config", "inputs", "data", "metrics", "model", "adapter", "libraries")


def differences(
    sides: list[dict[str, dict[str, Any]]], parts: tuple[str, ...] = PARTS
) -> dict[str, list[Any]]:
    """By dotted name, each side's value. A side has the facts of each of its stages."""
    found: dict[str, list[Any]] = {}
    for stage in dict.fromkeys(stage for side in sides for stage in side):
        if not all(stage in side for side in sides):
            found[stage] = ["finished" if stage in side else None for side in sides]
        if sum(stage in side for side in sides) < 2:
            continue
        flat = [_flat(side[stage], parts) if stage in side else None for side in sides]
        for key in dict.fromkeys(key for own in flat for key in own or ()):
            values = [own.get(key) for own in flat if own is not None]
            if any(value != values[0] for value in values):
                found[f"{stage} {key}".strip()] = [own and own.get(key) for own in flat]
    return found


def _flat(facts: dict[str, Any], parts: tuple[str, ...]) -> dict[str, Any]:
    flat = {"parameters": facts.get("parameters")}
    for part in parts:
        values = plain_values(facts.get(part, {}))
        if part == "inputs":  # its settings are in the config, so only the hashes are news
            values = {
                key: f"{own[:-56]}…" for key, own in values.items() if isinstance(own, str) and len(own) >= 64
            }
        flat |= {f"{part}.{key}": value for key, value in values.items()}
    return flat
