"""The error for a record in no known layout, with a `columns` mapping for the user to start from."""

import re
import shlex

from trueup.configs.stage_specs import ExampleKind
from trueup.data.formats import detect
from trueup.data.formats.layouts import CHAT_FIELDS, ColumnMapping, side_fields
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import Fields, fields_of, normalize_name
from trueup.data.types import Record

VALUES_TO_FILL_IN = ["FIRST_WINS", "SECOND_WINS", "TIE"]


def unknown_layout_error(record: Record, kind: ExampleKind, where: str, missing_field: str) -> Malformed:
    present = ", ".join(str(name) for name, value in record.items() if value is not None)
    suggestion = shlex.quote(detect.inline_yaml(_suggest_mapping(record, kind)))
    return Malformed(
        where,
        f"no '{missing_field}' field (found: {present or 'nothing'})",
        f"If the file has a layout of its own, map it, starting from\n  columns={suggestion}\n"
        "(sft.columns in a run, and so on). Otherwise fix the record",
    )


def _suggest_mapping(record: Record, kind: ExampleKind) -> ColumnMapping:
    """A guess, with capitals for what the user must fill in. It never guesses which answer is better."""
    fields = fields_of(record)
    spelling = {normalize_name(str(name)): str(name) for name in record}
    nested = _nested_records_field(fields, kind)
    if nested:
        return {"each": spelling[nested]}

    detected = detect.detect_mapping(fields)
    sides = side_fields(fields)
    text_fields = _unmapped_text_fields(fields, detected)
    prompt = detected.get("prompt", [])
    if not prompt and text_fields and not sides:
        prompt = text_fields.pop(0)
    mapping = {"prompt": spelling.get(prompt, prompt) if isinstance(prompt, str) else prompt}

    if kind == "prompts":
        return mapping
    if kind == "sft":
        named_like_answers = [name for name in text_fields if re.search("answer|response|output|reply", name)]
        candidates = named_like_answers or text_fields
        return mapping | {"answer": spelling[candidates[0]] if candidates else "ANSWER_FIELD"}
    if "chosen" in detected:
        return mapping | {"chosen": detected["chosen"], "rejected": detected["rejected"]}
    if sides:
        return mapping | {
            "answers": [spelling[side] for side in sides],
            "winner": detected.get("winner", "LABEL_FIELD"),
            "values": VALUES_TO_FILL_IN,
        }
    if "answer" in detected:
        return mapping | {"answers": spelling[detected["answer"]], "scores": "SCORE_FIELD"}
    return mapping | {"chosen": "BETTER_FIELD", "rejected": "WORSE_FIELD"}


def _nested_records_field(fields: Fields, kind: ExampleKind) -> str | None:
    """The record's first list of objects, if its items would be usable under `columns.each`."""
    if kind == "preference":
        return None
    for name, value in fields.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            item_mapping = detect.detect_mapping(fields | fields_of(value[0]))
            return name if name not in CHAT_FIELDS and detect.is_complete(item_mapping, kind) else None
    return None


def _unmapped_text_fields(fields: Fields, mapping: ColumnMapping) -> list[str]:
    """The text fields that the mapping does not use. If some have several words, only those are returned."""
    mapped = detect.mapped_fields(mapping)
    names = [name for name, value in fields.items() if isinstance(value, str) and name not in mapped]
    return [name for name in names if " " in fields[name]] or names
