"""Formats settings, metrics and durations as short text, for the terminal, the report and the model card."""

from typing import Any

# These metrics hold lists of samples or whole tables, which do not fit on a line.
_BULKY_METRICS = ("samples", "checks", "scores", "mistakes", "calibration", "by_file")


def one_line_values(values: dict[str, Any]) -> dict[str, Any]:
    """Return the settings or metrics that are not null and are short enough to show on a line."""
    return {key: value for key, value in values.items() if value is not None and key not in _BULKY_METRICS}


def format_value(value: Any) -> str:
    """Format a setting or a metric much as YAML would, with floats to four significant digits."""
    match value:
        case None:
            return "-"
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.4g}"
        case list():
            return f"[{', '.join(map(format_value, value))}]"
        case dict():
            entries = [f"{key}: {format_value(item)}" for key, item in one_line_values(value).items()]
            return "{" + ", ".join(entries) + "}"
    return str(value)


def duration(seconds: float) -> str:
    """Format a duration in seconds below ten minutes, in minutes below ten hours, and else in hours."""
    if seconds < 10 * 60:
        return f"{seconds:.0f} s"
    if seconds < 10 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h"
