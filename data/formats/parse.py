"""A record under its mapping: whole conversations, and what the record says of them."""

import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.sources import Columns, Source
from trueup.data.formats import detect, preferences
from trueup.data.formats.detect import CHATS, Kind, Mapping
from trueup.data.formats.label_studio import flatten_task
from trueup.data.formats.messages import (
    FROM_TEMPLATE,
    NOTE,
    NotText,
    add_reasoning,
    ends_with_answer,
    read_tools,
    read_turns,
    with_tools,
)
from trueup.data.formats.preferences import Verdict
from trueup.data.formats.ratings import Marks, marks_of
from trueup.data.formats.transcripts import without_template_marks
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import as_number, as_text, fields_of, look_up, plain_name, shown
from trueup.data.io.records import ReadStats, read_records
from trueup.data.prefixes import shared_length
from trueup.data.types import SEPARATOR, Conversation, Record

CHAT_CHARACTERS, CHAT_TURNS = 1_000_000, 2_000
# Stands for the prompt where a file has none by design. An empty cell in a prompt column is a mistake.
NO_PROMPT = {"role": "user", "content": "", "absent": "yes"}

SHARED_PROMPT = "texts whose shared start is their prompt"
JOINED_PREFILL = "answers joined to the start that their prompt gives"
PREFILL_LEFT_OUT = "prompts without the start of an answer that they end with"

CONTRADICTED = "whose scores prefer the rejected answer"

_TOOLS = ("tools", "functions")
# Where a prompt that two texts share ends, by preference: a question or a line, or else a sentence.
_PROMPT_ENDS = (re.compile(r"[?？:](?=\s)|\S(?=[ \t]*\n)"), re.compile(r"[.!。](?=\s)"))


@dataclass(frozen=True)
class Entry:
    """With neither verdicts nor a score, it is one chat or prompt. With no conversation, it is not text."""

    where: str
    conversations: list[Conversation]
    verdicts: list[Verdict] | None = None
    score: float | None = None  # of a lone answer, to be compared with those of other records
    record: Record | None = None
    marks: Marks = field(default_factory=dict)  # the fields that may rate a lone answer
    left_out: str | None = None  # the reason, if the record itself says not to learn from it


def read_entries(path: Path, source: Source, kind: Kind, stats: ReadStats) -> Iterator[Entry]:
    columns = source.columns
    descriptions: dict[str, str] = {}
    prompts: set[str | None] = set()  # the fields in which the file's records have had theirs
    unmet = set(detect.names_given(columns))  # a misspelt optional field would be silently left out

    def convert(record: Any, where: str) -> list[Entry]:
        if isinstance(record, str) and kind == "prompts":
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise Malformed(where, f"the record is {shown(record)}, not an object with fields")
        entries = []
        for item in each_item(flatten_task(record), columns, where):
            fields = fields_of(item)
            mapping = detect.mapping_for(fields, columns)
            marks = _marks(fields, mapping, columns) if kind != "prompts" else {}
            mapped_chat = (
                (kind == "sft" or marks)
                and columns
                and isinstance(columns.prompt, str)
                and _is_chat(fields, columns.prompt)
            )
            if not (detect.is_usable(fields, mapping, columns, kind) or mapped_chat):
                raise _unknown(item, kind, where, _lacking(mapping, kind))
            try:
                readable = {name: value for name, value in item.items() if not isinstance(value, Malformed)}
                entries.append(replace(_entry(fields, mapping, kind, where), record=readable, marks=marks))
            except NotText:
                entries.append(Entry(where, []))
            if _lost_its_prompt(entries[-1], fields, mapping, prompts):
                raise _unknown(item, kind, where, "instruction" if "instruction" in prompts else "prompt")
            if (key := str(mapping)) not in descriptions:
                descriptions[key] = detect.describe(mapping)
                read_unasked = ["history", *(name for name in _TOOLS if read_tools(fields.get(name)))]
                stats.ignored.update(name for name in _unused(fields, mapping) if name not in read_unasked)
            unmet.difference_update(
                [
                    name
                    for name in unmet
                    if plain_name(name) in map(plain_name, item) or look_up(fields, name) is not None
                ]
            )
            stats.layouts[descriptions[key]] += 1
        return entries

    is_header = partial(detect.is_header, columns=columns, kind=kind)
    for entries in read_records(path, source, stats, is_header, convert):
        yield from entries
    if unmet and descriptions:
        raise UserError(f"No record of {path} has the field '{min(unmet)}'. Correct it in the columns key.")


def each_item(record: dict[str, Any], columns: Columns | None, where: str) -> list[dict[str, Any]]:
    """The record or, under `each`, the items of that list, with the record's other fields."""
    if not (columns and columns.each):
        return [record]
    items = look_up(fields_of(record), columns.each)
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise Malformed(where, f"'{columns.each}' must be a list of objects, not {shown(items)}")
    outer = {name: value for name, value in record.items() if value is not items}
    return [outer | item for item in items]


def _entry(fields: dict[str, Any], mapping: Mapping, kind: Kind, where: str) -> Entry:
    def value(name: str) -> Any:
        if (found := look_up(fields, name)) is None:
            raise Malformed(where, f"no '{name}' field (found: {', '.join(fields) or 'nothing'})")
        return found

    def values(key: str) -> list[tuple[str, Any]]:
        """The named values under a key that lists fields, or names one that holds a list."""
        if isinstance(mapping[key], list):
            return [(name, value(name)) for name in mapping[key]]
        found = value(mapping[key])
        items = (
            found
            if isinstance(found, list) and not (key == "answers" and _is_chat(fields, mapping[key]))
            else [found]
        )
        return [(mapping[key], item) for item in items]

    prompt, tools = _prompt(fields, mapping, value, where), _tools(fields, mapping, where)

    def finished(turns: Conversation) -> Conversation:
        return _within_limits(with_tools(turns, tools), where)

    def conversation(name: str, answer: Any) -> Conversation:
        if name == mapping.get("prompt"):  # ms-swift's chosen answer is the chat's last turn
            return finished(prompt)
        turns = read_turns(answer, "assistant", where, name)
        if turns[0]["role"] != "assistant":  # it is a whole conversation, and repeats the prompt
            lacks_system = prompt[0]["role"] == "system" != turns[0]["role"]
            return finished(prompt[:1] + turns if lacks_system else turns)
        if mapping.get("chosen") == mapping.get("prompt", ()):
            return finished(prompt[:-1] + turns)
        turns[-1] = add_reasoning(turns[-1], _reasoning(fields, mapping, where))
        return finished(_continued(prompt, turns) if isinstance(answer, str) else prompt + turns)

    if "chosen" in mapping:
        names = [mapping["chosen"], mapping.get("rejected", "rejected")]
        names = names if kind == "preference" or look_up(fields, names[1]) is not None else names[:1]
        for name in names:
            if isinstance(value(name), int | float):  # most likely the index of an answer
                raise Malformed(where, f"'{name}' must be text, not {shown(value(name))}")
        conversations = _with_shared_prompt([conversation(name, value(name)) for name in names])
        left_out = _contradicted_by_scores(fields, mapping, where) if kind == "preference" else None
        return Entry(where, conversations, [(0, len(names) - 1)], left_out=left_out)
    if not detect.suits(mapping, "preference"):
        if name := mapping.get("answer"):
            return Entry(where, [conversation(name, value(name))])
        if (
            kind == "prompts"
            and prompt[-1]["role"] == "assistant"
            and mapping["prompt"] not in (*CHATS, "text")
        ):
            prompt[-1] = prompt[-1] | {NOTE: PREFILL_LEFT_OUT}
        return Entry(where, [finished(prompt)])

    answers = values("answers")
    if not 0 < len(answers) <= preferences.MAX_ANSWERS:
        raise Malformed(
            where, f"it has {len(answers)} answers, and 1 to {preferences.MAX_ANSWERS} are allowed"
        )
    conversations = _with_shared_prompt([conversation(*answer) for answer in answers])
    if kind == "prompts":  # which answer is better does not matter
        return Entry(where, conversations[:1])
    if "winner" in mapping:
        labels = [label for _, label in values("winner")]
        if len(answers) == 2:  # among votes, an annotation of another kind is none
            labels = [label for label in labels if label is not None]
        if not labels:
            return Entry(where, conversations, left_out="without a vote")
        return Entry(where, conversations, preferences.from_labels(labels, len(answers), mapping, where))
    key, sign = ("scores", 1) if "scores" in mapping else ("ranks", -1)
    scores = [sign * as_number(number, where, name) for name, number in values(key)]
    if len(scores) != len(answers):
        raise Malformed(where, f"it has {len(answers)} answers, but {len(scores)} {key} in '{mapping[key]}'")
    if len(scores) == 1:
        return Entry(where, conversations, score=scores[0])
    return Entry(where, conversations, preferences.from_scores(scores))


def _prompt(
    fields: dict[str, Any], mapping: Mapping, value: Callable[[str], Any], where: str
) -> Conversation:
    names = mapping.get("prompt", [])
    if not names:
        prompt = [NO_PROMPT]
    elif isinstance(names, list) or names == "instruction":
        names = names if isinstance(names, list) else [names]
        found = [value(name) if name == names[0] else look_up(fields, name) for name in names]
        parts = [
            as_text(part, where, name) for name, part in zip(names, found, strict=True) if part is not None
        ]
        prompt = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
    elif names in CHATS and not isinstance(value(names), list):
        raise Malformed(where, f"'{names}' must be a list of objects with a 'role' and a 'content'")
    else:
        prompt = read_turns(value(names), "user", where, names)
    if isinstance(history := fields.get("history"), list) and history and len(prompt) == 1:
        if all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):  # Alpaca's
            history = [
                {"role": role, "content": text}
                for exchange in history
                for role, text in zip(("user", "assistant"), exchange, strict=True)
            ]
        prompt = read_turns(history, "user", where, "history") + prompt
    if (
        "system" in mapping
        and (system := look_up(fields, mapping["system"]))
        and prompt[0]["role"] != "system"
    ):
        prompt = read_turns(system, "system", where, mapping["system"]) + prompt
    return prompt


def _tools(fields: dict[str, Any], mapping: Mapping, where: str) -> list[dict[str, Any]] | None:
    if name := mapping.get("tools"):
        if (tools := read_tools(look_up(fields, name))) is None:
            raise Malformed(
                where, f"'{name}' must be a list of tools' schemas, not {shown(look_up(fields, name))}"
            )
        return tools
    prompt = look_up(fields, mapping["prompt"]) if isinstance(mapping.get("prompt"), str) else None
    beside_messages = fields_of(prompt) if isinstance(prompt, dict) else {}  # as in OpenAI's pairs
    found = (read_tools(place.get(name)) for place in (fields, beside_messages) for name in _TOOLS)
    return next(filter(None, found), None)


def _reasoning(fields: dict[str, Any], mapping: Mapping, where: str) -> str:
    names = mapping.get("reasoning", [])
    found = {name: look_up(fields, name) for name in ([names] if isinstance(names, str) else names)}
    return "\n\n".join(as_text(text, where, name) for name, text in found.items() if text is not None)


def _marks(fields: dict[str, Any], mapping: Mapping, columns: Columns | None) -> Marks:
    if detect.suits(mapping, "preference"):
        return {}
    return marks_of(fields, columns, list(map(plain_name, detect.names_in(mapping))))


def _continued(prompt: Conversation, answer: Conversation) -> Conversation:
    """The prompt with an answer given as text. If the prompt starts that answer, they are one turn."""
    if any(turn.get(NOTE) == FROM_TEMPLATE for turn in prompt):
        answer = [turn | {"content": without_template_marks(turn["content"])} for turn in answer]
    if prompt[-1]["role"] != "assistant":
        return prompt + answer
    joined = {"content": prompt[-1]["content"] + answer[0]["content"], NOTE: JOINED_PREFILL}
    return [*prompt[:-1], answer[0] | joined, *answer[1:]]


def _with_shared_prompt(conversations: list[Conversation]) -> list[Conversation]:
    """Texts that have no prompt and start with the same question or sentence take that as their prompt."""
    if len(conversations) < 2 or any(turns[-2:-1] != [NO_PROMPT] for turns in conversations):
        return conversations
    texts = [turns[-1]["content"] for turns in conversations]
    shared = texts[0][: shared_length(min(texts), max(texts))]
    ends = next(filter(None, ([match.end() for match in end.finditer(shared)] for end in _PROMPT_ENDS)), None)
    if not ends:
        return conversations
    rest = shared[ends[-1] :]
    separator = rest[: len(rest) - len(rest.lstrip())]
    prompt = {"role": "user", "content": shared[: ends[-1]], SEPARATOR: separator}
    return [
        [*turns[:-2], prompt, turns[-1] | {"content": text[ends[-1] + len(separator) :], NOTE: SHARED_PROMPT}]
        for turns, text in zip(conversations, texts, strict=True)
    ]


def _contradicted_by_scores(fields: dict[str, Any], mapping: Mapping, where: str) -> str | None:
    """Why to leave a pair out, if its own scores do not prefer the chosen answer."""
    names = mapping.get("scores")
    found = {name: look_up(fields, name) for name in names} if isinstance(names, list) else {}
    if len(found) != 2 or any(score in (None, "") for score in found.values()):
        return None
    chosen, rejected = (as_number(score, where, name) for name, score in found.items())
    if chosen > rejected:
        return None
    return "tied" if chosen == rejected else CONTRADICTED


def _is_chat(fields: dict[str, Any], name: str) -> bool:
    found = look_up(fields, name)
    first = found[0] if isinstance(found, list) and found else None
    return (
        isinstance(first, dict)
        and bool(fields_of(first).keys() & {"role", "from"})
        and not ends_with_answer([first])
    )


def _within_limits(turns: Conversation, where: str) -> Conversation:
    if len(turns) > CHAT_TURNS or sum(len(turn["content"]) for turn in turns) > CHAT_CHARACTERS:
        raise Malformed(
            where, f"the chat has more than {CHAT_CHARACTERS:,} characters or {CHAT_TURNS:,} turns"
        )
    return turns


def _lost_its_prompt(
    entry: Entry, fields: dict[str, Any], mapping: Mapping, prompts: set[str | None]
) -> bool:
    """A file may have no prompts, or call them "input", but not in some of its records only."""
    name = mapping.get("prompt")
    name = name[0] if name and isinstance(name, list) else name
    if not entry.conversations or name == [] or not (name or NO_PROMPT in entry.conversations[0]):
        return False
    doubtful = {None, "input"} if not isinstance(fields.get("input"), dict) else {None}
    if name not in doubtful and prompts & doubtful:
        raise Malformed(
            entry.where, f"this record has a '{name}', and earlier ones have none", "Give them one"
        )
    if name in doubtful and prompts - doubtful:
        return True
    # Beside other prose, the prompt is more likely under an unknown name than absent.
    others = () if name else (fields[other] for other in _unused(fields, mapping))
    if any(isinstance(v, list | dict) or (isinstance(v, str) and " " in v.strip()) for v in others):
        return True
    prompts.add(name)
    return False


def _unused(fields: dict[str, Any], mapping: Mapping) -> list[str]:
    used = {plain_name(part) for name in detect.names_in(mapping) for part in (name, name.partition(".")[0])}
    return [name for name in fields if name not in used]


def _lacking(mapping: Mapping, kind: Kind) -> str:
    return "chosen" if kind == "preference" else "completion" if "prompt" in mapping else "prompt"


def _unknown(record: dict[str, Any], kind: Kind, where: str, lacking: str) -> Malformed:
    found = ", ".join(str(name) for name, value in record.items() if value is not None) or "nothing"
    mapping = shlex.quote(detect.flow(detect.suggest(record, kind)))
    return Malformed(
        where,
        f"no '{lacking}' field (found: {found})",
        f"If the file has a layout of its own, map it, starting from\n  columns={mapping}\n"
        "(sft.columns in a run, and so on). Otherwise fix the record",
    )
