"""Settings and metrics as short text."""

from typing import Any

_LONG = ("samples", "checks", "scores", "mistakes", "calibration", "by_file")


def plain_values(values: dict[str, Any]) -> dict[str, Any]:
    """Those that are set, and that fit a line."""
    return {key: value for key, value in values.items() if value is not None and key not in _LONG}


def shown(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {shown(own)}" for key, own in plain_values(value).items()) + "}"
    if isinstance(value, bool):
        return str(value).lower()
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
