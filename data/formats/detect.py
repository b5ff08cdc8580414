"""A record's column mapping: the user's `columns` key, completed from the known layouts in `layouts.py`."""

import yaml

from trueup.configs.sources import Columns
from trueup.configs.stage_specs import ExampleKind
from trueup.data.formats.layouts import (
    ANSWER_LAYOUTS,
    CHAT_FIELDS,
    DISPLAY_NAMES,
    PROMPT_LAYOUTS,
    ColumnMapping,
    answered_chat_field,
    first_match,
    side_fields,
)
from trueup.data.formats.messages import REASONING_FIELDS
from trueup.data.formats.ratings import rating_candidates
from trueup.data.io.fields import Fields, as_list, first_of, look_up, normalize_name

# A prompt in one of these fields is a whole conversation, which may include the answer.
WHOLE_CHAT_FIELDS = (*CHAT_FIELDS, "text")

_ANSWER_KEYS = {"answer", "chosen", "rejected", "answers"}
_ORDERING_KEYS = {"scores", "ranks", "winner"}
_KEYS_WITHOUT_FIELD = {"each", "min_rating"}  # the keys of `Columns` that name no field of an item


def detect_mapping(fields: Fields) -> ColumnMapping:
    """As much of a mapping as the known layouts settle."""
    mapping = first_match(PROMPT_LAYOUTS, fields)
    system = first_of(("system", "system_prompt"), fields)
    if system:
        mapping["system"] = system
    answers = first_match(ANSWER_LAYOUTS, fields)
    if "answer" in answers:
        if answered_chat_field(fields):
            return mapping  # The other field is a note about the chat, such as the gold result.
        reasoning = first_of(REASONING_FIELDS, fields)
        if reasoning and isinstance(fields[reasoning], str):
            answers["reasoning"] = reasoning
    return mapping | answers


def mapping_for(fields: Fields, columns: Columns | None) -> ColumnMapping:
    """The user's mapping, with the prompt or the answers detected if it leaves them open."""
    given = {
        key: value for key, value in columns or () if value is not None and key not in _KEYS_WITHOUT_FIELD
    }
    detected = detect_mapping(fields)
    if given.keys() & _ANSWER_KEYS:
        kept_keys = ("prompt", "system", "reasoning") if "answer" in given else ("prompt", "system")
        detected = _subset(detected, kept_keys)
    elif given.keys() & _ORDERING_KEYS and "chosen" not in detected:
        answers = detected.get("answers") or detected.get("answer") or side_fields(fields)
        detected = _subset(detected, ("prompt", "system"))
        if answers:
            detected["answers"] = answers
    return detected | given


def compares_answers(mapping: ColumnMapping) -> bool:
    """Whether the mapping finds a preference: a pair, or answers with scores, ranks or a winner."""
    return "chosen" in mapping or ("answers" in mapping and bool(mapping.keys() & _ORDERING_KEYS))


def is_complete(mapping: ColumnMapping, kind: ExampleKind) -> bool:
    """Whether the mapping finds all that this kind of data needs. A preference serves every kind."""
    if compares_answers(mapping):
        return True
    if kind == "preference" or "prompt" not in mapping:
        return False
    return kind == "prompts" or mapping["prompt"] in WHOLE_CHAT_FIELDS or "answer" in mapping


def is_usable(mapping: ColumnMapping, kind: ExampleKind, *, rated: bool) -> bool:
    """Like `is_complete`, but rated single answers count as preferences, since a prompt may have several."""
    if is_complete(mapping, kind):
        return True
    return kind == "preference" and is_complete(mapping, "sft") and rated


def is_header(names: list[str], columns: Columns | None, kind: ExampleKind) -> bool:
    """Whether a table's row has all the fields that the user named or, if there are none, a known layout."""
    fields = dict.fromkeys(map(normalize_name, names), "")
    required = fields_named_by_user(columns)
    if required:
        return all(look_up(fields, name) is not None for name in required)
    return is_usable(mapping_for(fields, columns), kind, rated=bool(rating_candidates(fields, columns)))


def mapped_fields(mapping: ColumnMapping) -> list[str]:
    """The names of all the fields that the mapping uses."""
    return [name for key, names in mapping.items() if key != "values" for name in as_list(names)]


def unmapped_fields(fields: Fields, mapping: ColumnMapping) -> list[str]:
    """The names of the record's fields that the mapping uses neither directly nor as the start of a path."""
    used = set()
    for name in mapped_fields(mapping):
        used.add(normalize_name(name))
        used.add(normalize_name(name.partition(".")[0]))
    return [name for name in fields if name not in used]


def fields_named_by_user(columns: Columns | None) -> list[str]:
    if not columns:
        return []
    return mapped_fields(columns.model_dump(exclude_none=True, exclude=_KEYS_WITHOUT_FIELD))


def main_prompt_field(mapping: ColumnMapping) -> str | None:
    """The prompt's field, or the first of them if several are joined."""
    return next(iter(as_list(mapping.get("prompt", []))), None)


def describe(mapping: ColumnMapping) -> str:
    """The mapping as `data check` prints it, after the layout's name if it has a well-known one."""
    name = DISPLAY_NAMES.get((main_prompt_field(mapping) or "", mapping.get("answer")))
    if name and "chosen" not in mapping:
        return f"{name} {inline_yaml(mapping)}"
    return inline_yaml(mapping)


def inline_yaml(mapping: ColumnMapping) -> str:
    """The mapping on one line, as a user would write it after `columns=`."""
    text = yaml.safe_dump(mapping, default_flow_style=True, sort_keys=False, allow_unicode=True, width=999)
    return text.strip()


def _subset(mapping: ColumnMapping, keys: tuple[str, ...]) -> ColumnMapping:
    return {key: mapping[key] for key in keys if key in mapping}
