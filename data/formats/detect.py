"""Which fields of a record hold what. A known layout is a `columns` mapping that nobody had to write.

Nothing is guessed that could flip a preference: a number that names a winner always needs a mapping.
"""

import re
from typing import Any, Literal

import yaml

from trueup.configs.sources import Columns
from trueup.data.formats.label_studio import VOTES
from trueup.data.formats.messages import REASONING_FIELDS, ends_with_answer, holds_turns
from trueup.data.formats.ratings import marks_of
from trueup.data.io.fields import fields_of, first_of, look_up, plain_name

Kind = Literal["sft", "preference", "prompts"]
Mapping = dict[str, Any]  # the keys of `Columns`

VALUES_TO_FILL_IN = ["FIRST_WINS", "SECOND_WINS", "TIE"]
CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("instruction", *CHATS, "prompt", "question", "q", "query", "질문", "input")
_ANSWERS = ("completion", "output", "response", "answer", "a", "답변")
_PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)
_PAIR_SCORES = (
    ["score_chosen", "score_rejected"],
    ["chosen_score", "rejected_score"],
    ["chosen_rating", "rejected_rating"],
    ["chosen_reward", "rejected_reward"],
)
_SWIFT_REJECTED = ("rejected_response", "rejected_messages")  # ms-swift's, beside an ordinary chat
_LISTS = ("answers", "responses", "completions", "candidates", "outputs", "text")
_SCORES = ("scores", "score", "rewards", "reward", "ratings", "rating", "overall_score")
_RANKS = ("ranks", "rank")  # never "ranking", which may just as well list the answers in order
_WINNERS = ("winner", "label", "preferred", "preference", "better", "choice")
_NO_FIELDS = {"each", "min_rating"}  # keys of `Columns` that name no field of an item
_SIDE = re.compile(r"(response|answer|output|completion|conversation|a)(_?)([ab012])")
_NAMED = {
    ("instruction", "output"): "Alpaca",
    ("instruction", "response"): "Dolly",
    ("conversations", None): "ShareGPT",
    ("messages", None): "messages",
}


def recognise(fields: dict[str, Any]) -> Mapping:
    """As much of a mapping as the fields' names settle."""
    mapping: Mapping = {}
    # A "conversation" that is no list is some id or title.
    usable = (name for name in _PROMPTS if name not in CHATS[1:] or isinstance(fields.get(name) or [], list))
    if prompt := first_of(usable, fields):
        more = {"instruction": ("input", "context"), "question": ("context",)}.get(prompt, ())
        joined = [prompt, *(name for name in more if isinstance(fields.get(name), str | int | float))]
        mapping["prompt"] = joined if len(joined) > 1 else prompt
    elif holds_turns(fields.get("text")):
        mapping["prompt"] = "text"
    if system := first_of(("system", "system_prompt"), fields):
        mapping["system"] = system
    answered = prompt in CHATS and ends_with_answer(fields[prompt])
    chosen = prompt if answered else first_of(_ANSWERS, fields)
    rejected = first_of(_SWIFT_REJECTED, fields)
    if chosen and rejected and not first_of(("chosen", "chosen_response"), fields):
        return mapping | {"chosen": chosen, "rejected": rejected}
    answers = _answers(fields)
    if "answer" in answers and answered:
        return mapping  # the other field is a note about the chat, such as the right result
    reasoning = first_of(REASONING_FIELDS, fields)
    if "answer" in answers and reasoning and isinstance(fields[reasoning], str):
        answers["reasoning"] = reasoning
    return mapping | answers


def _answers(fields: dict[str, Any]) -> Mapping:
    for chosen, rejected in _PAIRS:
        if chosen in fields or rejected in fields:
            scores = next((names for names in _PAIR_SCORES if fields.keys() >= set(names)), None)
            return {"chosen": chosen, "rejected": rejected} | ({"scores": scores} if scores else {})
    if sides := _sides(fields):
        scores = [
            f"score_{side[-1]}" if f"score_{side[-1]}" in fields else f"score{side[-1]}" for side in sides
        ]
        if all(name in fields for name in scores):
            return {"answers": sides, "scores": scores}
        votes = VOTES if isinstance(fields.get("annotations"), list) and "data" in fields else None
        if winner := first_of(_WINNERS, fields) or votes:
            return {"answers": sides, "winner": winner}
    for name in _LISTS:
        if isinstance(items := fields.get(name), list) and items:
            inner = fields_of(items[0]) if isinstance(items[0], dict) else {}
            text = first_of(("text", "content", *_ANSWERS), inner)
            for key, names in (("scores", _SCORES), ("ranks", _RANKS)):
                if text and (measure := first_of(names, inner)):
                    return {"answers": f"{name}.{text}", key: f"{name}.{measure}"}
                if isinstance(fields.get(measure := first_of(names, fields) or ""), list):
                    return {"answers": name, key: measure}
    answers = [name for name in _ANSWERS if name in fields]
    # Beside a "response" or some options, an "answer" may be only the right result.
    alone = len(answers) == 1 and not first_of(("b", "choices", "options"), fields)
    judged = bool(answers) and str(fields.get("label")).lower() in ("true", "false")
    return {"answer": answers[0]} if alone or judged or first_of(_ANSWERS[:2], fields) else {}


def _sides(fields: dict[str, Any]) -> list[str]:
    """Two fields such as response_a and response_b."""
    if fields.keys() & {"a", "b", "c"} == {"a", "b"}:
        return ["a", "b"]
    matches = sorted(filter(None, map(_SIDE.fullmatch, fields)), key=lambda match: match[0])
    pair = len(matches) == 2 and matches[0].group(1, 2) == matches[1].group(1, 2)
    return [match[0] for match in matches] if pair else []


def mapping_for(fields: dict[str, Any], columns: Columns | None) -> Mapping:
    """The user's mapping. What it leaves open, the prompt or the answers, is recognised."""
    given = {key: value for key, value in columns or () if value is not None and key not in _NO_FIELDS}
    found = recognise(fields)
    if given.keys() & {"answer", "chosen", "rejected", "answers"}:
        kept = ("prompt", "system", "reasoning") if "answer" in given else ("prompt", "system")
        found = {key: found[key] for key in kept if key in found}
    elif given.keys() & {"scores", "ranks", "winner"} and "chosen" not in found:
        answers = found.get("answers") or found.get("answer") or _sides(fields)
        found = {key: found[key] for key in ("prompt", "system") if key in found}
        found |= {"answers": answers} if answers else {}
    return found | given


def suits(mapping: Mapping, kind: Kind) -> bool:
    """Whether the mapping finds all that `kind` needs."""
    ranked = "chosen" in mapping or (
        "answers" in mapping and bool(mapping.keys() & {"scores", "ranks", "winner"})
    )
    if ranked or kind == "preference":
        return ranked
    whole = kind == "prompts" or mapping.get("prompt") in (*CHATS, "text")
    return "prompt" in mapping and (whole or "answer" in mapping)


def is_usable(fields: dict[str, Any], mapping: Mapping, columns: Columns | None, kind: Kind) -> bool:
    """As `suits`, but lone answers with a rating also give preferences, where a prompt has several."""
    rated = kind == "preference" and suits(mapping, "sft") and marks_of(fields, columns)
    return bool(rated) or suits(mapping, kind)


def names_in(mapping: Mapping) -> list[str]:
    values = (value for key, value in mapping.items() if key != "values")
    return [name for value in values for name in (value if isinstance(value, list) else [value])]


def names_given(columns: Columns | None) -> list[str]:
    return names_in(columns.model_dump(exclude_none=True, exclude=_NO_FIELDS)) if columns else []


def is_header(names: list[str], columns: Columns | None, kind: Kind) -> bool:
    fields = dict.fromkeys(map(plain_name, names), "")
    mapping = mapping_for(fields, columns)
    given = names_given(columns)
    usable = bool(given) or is_usable(fields, mapping, columns, kind)
    return usable and all(look_up(fields, name) is not None for name in given)


def describe(mapping: Mapping) -> str:
    prompt = mapping.get("prompt")
    known = _NAMED.get(
        (prompt[0] if isinstance(prompt, list) and prompt else str(prompt), mapping.get("answer"))
    )
    return f"{known} {flow(mapping)}" if known and "chosen" not in mapping else flow(mapping)


def flow(mapping: Mapping) -> str:
    return yaml.safe_dump(
        mapping, default_flow_style=True, sort_keys=False, allow_unicode=True, width=999
    ).strip()


def suggest(record: dict[str, Any], kind: Kind) -> Mapping:
    """A mapping to start from. It never says which of two answers is the better one."""
    fields = fields_of(record)
    spelled = {plain_name(str(name)): str(name) for name in record}
    found = recognise(fields)
    lists = [
        name
        for name, value in fields.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if kind != "preference" and lists and lists[0] not in CHATS:
        inner = fields | fields_of(fields[lists[0]][0])
        if suits(recognise(inner), kind):
            return {"each": spelled[lists[0]]}
    texts = [name for name, value in fields.items() if isinstance(value, str) and name not in names_in(found)]
    texts = [name for name in texts if " " in fields[name]] or texts
    prompt = found.get("prompt") or (texts.pop(0) if texts and not _sides(fields) else [])
    mapping: Mapping = {"prompt": spelled.get(prompt, prompt) if isinstance(prompt, str) else prompt}
    if kind == "sft":
        likely = [name for name in texts if re.search("answer|response|output|reply", name)] or texts
        mapping["answer"] = spelled[likely[0]] if likely else "ANSWER_FIELD"
    elif kind == "preference" and "chosen" in found:
        mapping |= {key: found[key] for key in ("chosen", "rejected")}
    elif kind == "preference" and (sides := _sides(fields)):
        mapping |= {
            "answers": [spelled[side] for side in sides],
            "winner": found.get("winner", "LABEL_FIELD"),
        }
        mapping["values"] = VALUES_TO_FILL_IN
    elif kind == "preference" and "answer" in found:
        mapping |= {"answers": spelled[found["answer"]], "scores": "SCORE_FIELD"}
    elif kind == "preference":
        mapping |= {"chosen": "BETTER_FIELD", "rejected": "WORSE_FIELD"}
    return mapping
