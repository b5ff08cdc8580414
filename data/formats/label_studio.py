"""Label Studio's JSON export, in which a task has its texts under `data` and a vote in each annotation."""

from typing import Any

VOTES = "annotations.result.value.selected"


def flatten_task(record: dict[str, Any]) -> dict[str, Any]:
    """A task with its texts as top-level fields and no skipped annotations. Other records are unchanged."""
    texts = record.get("data")
    annotations = record.get("annotations")
    if not (isinstance(texts, dict) and isinstance(annotations, list)):
        return record
    submitted = [item for item in annotations if not (isinstance(item, dict) and item.get("was_cancelled"))]
    return record | texts | {"annotations": submitted}
