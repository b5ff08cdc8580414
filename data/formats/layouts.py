"""The data layouts that trueup reads without a `columns` key, as two tables.

A record's prompt and its answers are found separately, so any row of `PROMPT_LAYOUTS` combines with any row
of `ANSWER_LAYOUTS`. In each table, the first row that matches wins. A row only says which fields hold what:
`parse.py` reads those fields, and `messages.py` reads a field that holds a whole chat.

No row guesses anything that could flip a preference. A number that names a winner always needs `columns`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trueup.data.formats import label_studio
from trueup.data.formats.messages import ends_with_answer, holds_turns
from trueup.data.io.fields import Fields, fields_of, first_of

# Which fields hold what, under the keys of `Columns`. For example, {"prompt": "question", "answer": "reply"}.
type ColumnMapping = dict[str, Any]
# Returns the mapping for a record that has the layout, and None for any other.
type Matcher = Callable[[Fields], ColumnMapping | None]

CHAT_FIELDS = ("messages", "conversations", "conversation")

_ANSWER_FIELDS = ("completion", "output", "response", "answer", "a", "답변")
_ANSWER_LIST_FIELDS = ("answers", "responses", "completions", "candidates", "outputs", "text")
_WINNER_FIELDS = ("winner", "label", "preferred", "preference", "better", "choice")
_PAIR_SCORE_FIELDS = (
    ("score_chosen", "score_rejected"),
    ("chosen_score", "rejected_score"),
    ("chosen_rating", "rejected_rating"),
    ("chosen_reward", "rejected_reward"),
)
_ORDERING_FIELDS = {
    "scores": ("scores", "score", "rewards", "reward", "ratings", "rating", "overall_score"),
    "ranks": ("ranks", "rank"),  # "ranking" is left out, because it may just as well list answers in order
}
_SIDE_FIELD = re.compile(r"(?P<stem>(?:response|answer|output|completion|conversation|a)_?)[ab012]")


@dataclass(frozen=True)
class Layout:
    name: str
    match: Matcher


def _prompt_in(name: str, *, followed_by: tuple[str, ...] = ()) -> Matcher:
    """Match a prompt in the field `name`. Any text in the `followed_by` fields is appended to it."""

    def match(fields: Fields) -> ColumnMapping | None:
        if name not in fields:
            return None
        appended = [other for other in followed_by if isinstance(fields.get(other), str | int | float)]
        return {"prompt": [name, *appended] if appended else name}

    return match


def _message_list_in(name: str) -> Matcher:
    """Match a chat in the field `name`. A "conversation" that is not a list is usually an id or a title."""

    def match(fields: Fields) -> ColumnMapping | None:
        # An empty value matches, because a table's header is tested as a record of empty cells.
        if name in fields and isinstance(fields[name] or [], list):
            return {"prompt": name}
        return None

    return match


def _chat_as_text(fields: Fields) -> ColumnMapping | None:
    return {"prompt": "text"} if holds_turns(fields.get("text")) else None


def _pair_in(chosen: str, rejected: str) -> Matcher:
    """Match a preference pair. One of its two fields is enough, so that an error can name the other."""

    def match(fields: Fields) -> ColumnMapping | None:
        if chosen not in fields and rejected not in fields:
            return None
        mapping: ColumnMapping = {"chosen": chosen, "rejected": rejected}
        for score_fields in _PAIR_SCORE_FIELDS:
            if all(name in fields for name in score_fields):
                return mapping | {"scores": list(score_fields)}
        return mapping

    return match


def _ms_swift_pair(fields: Fields) -> ColumnMapping | None:
    """Match an ordinary SFT record, whose answer is the chosen one, with a rejected answer beside it."""
    rejected = first_of(("rejected_response", "rejected_messages"), fields)
    if not rejected or first_of(("chosen", "chosen_response"), fields):
        return None
    chosen = answered_chat_field(fields) or first_of(_ANSWER_FIELDS, fields)
    return {"chosen": chosen, "rejected": rejected} if chosen else None


def _two_scored_answers(fields: Fields) -> ColumnMapping | None:
    sides = side_fields(fields)
    scores = [first_of((f"score_{side[-1]}", f"score{side[-1]}"), fields) for side in sides]
    return {"answers": sides, "scores": scores} if sides and all(scores) else None


def _two_answers_and_winner(fields: Fields) -> ColumnMapping | None:
    winner = first_of(_WINNER_FIELDS, fields)
    sides = side_fields(fields) if winner else []
    return {"answers": sides, "winner": winner} if sides else None


def _label_studio_votes(fields: Fields) -> ColumnMapping | None:
    is_task = "data" in fields and isinstance(fields.get("annotations"), list)
    sides = side_fields(fields) if is_task else []
    return {"answers": sides, "winner": label_studio.VOTES} if sides else None


def _ordered_answer_list(fields: Fields) -> ColumnMapping | None:
    """Match a list of answers whose scores or ranks are inside its items, or in a parallel list."""
    for name in _ANSWER_LIST_FIELDS:
        items = fields.get(name)
        if not (isinstance(items, list) and items):
            continue
        item_fields = fields_of(items[0])
        text_field = first_of(("text", "content", *_ANSWER_FIELDS), item_fields)
        for key, candidates in _ORDERING_FIELDS.items():
            inside_items = first_of(candidates, item_fields)
            if text_field and inside_items:
                return {"answers": f"{name}.{text_field}", key: f"{name}.{inside_items}"}
            beside_list = first_of(candidates, fields)
            if isinstance(fields.get(beside_list or ""), list):
                return {"answers": name, key: beside_list}
    return None


def _single_answer(fields: Fields) -> ColumnMapping | None:
    candidates = [name for name in _ANSWER_FIELDS if name in fields]
    if not candidates:
        return None
    # Beside a "response" or some options, an "answer" may be only the gold result. The name must be one
    # that always means a model's answer, or the only candidate, or else have a KTO label.
    has_clear_name = candidates[0] in ("completion", "output")
    stands_alone = len(candidates) == 1 and not first_of(("b", "choices", "options"), fields)
    has_kto_label = str(fields.get("label")).lower() in ("true", "false")
    return {"answer": candidates[0]} if has_clear_name or stands_alone or has_kto_label else None


PROMPT_LAYOUTS = (
    Layout("Alpaca or Dolly instruction", _prompt_in("instruction", followed_by=("input", "context"))),
    # These three hold a list of messages, which `messages.read_turns` reads.
    Layout("OpenAI messages", _prompt_in("messages")),
    Layout("ShareGPT conversations", _message_list_in("conversations")),
    Layout("LMSYS conversation", _message_list_in("conversation")),
    Layout("TRL or verl prompt", _prompt_in("prompt")),
    Layout("GSM8K or SQuAD question", _prompt_in("question", followed_by=("context",))),
    Layout("Korean Chatbot_data Q", _prompt_in("q")),
    Layout("ms-swift query", _prompt_in("query")),
    Layout("Korean question", _prompt_in("질문")),
    Layout("OpenAI preference input, or plain input", _prompt_in("input")),
    # This holds a whole chat as one text, which `transcripts.py` takes apart.
    Layout("Guanaco transcript, or text with a chat template", _chat_as_text),
)

ANSWER_LAYOUTS = (
    # `parse._pair_entry` reads these four.
    Layout("ms-swift rejected_response", _ms_swift_pair),
    # Anthropic HH (hh-rlhf) has no prompt field. Each side is a whole `Human:` transcript.
    Layout("TRL, UltraFeedback binarized or Anthropic HH pair", _pair_in("chosen", "rejected")),
    Layout("OpenAI preference pair", _pair_in("preferred_output", "non_preferred_output")),
    Layout("chosen_response and rejected_response", _pair_in("chosen_response", "rejected_response")),
    # `parse._ranking_entry` reads these four.
    Layout("WebGPT answer_0 and answer_1 with scores", _two_scored_answers),
    Layout("Chatbot Arena response_a and response_b with a winner", _two_answers_and_winner),
    Layout("Label Studio pairwise votes", _label_studio_votes),
    Layout("UltraFeedback or Nectar list with scores or ranks", _ordered_answer_list),
    # `parse._chat_entry` reads this one, and `ratings.py` any rating of it, such as a KTO label.
    Layout("TRL completion, Alpaca output or Dolly response", _single_answer),
)

# The names that `data check` prints, by the fields of the prompt and of the answer.
DISPLAY_NAMES = {
    ("instruction", "output"): "Alpaca",
    ("instruction", "response"): "Dolly",
    ("conversations", None): "ShareGPT",
    ("messages", None): "messages",
}


def first_match(layouts: tuple[Layout, ...], fields: Fields) -> ColumnMapping:
    """The mapping of the first layout that the record has, or an empty one."""
    for layout in layouts:
        mapping = layout.match(fields)
        if mapping:
            return mapping
    return {}


def answered_chat_field(fields: Fields) -> str | None:
    """The name of the prompt's field, if that holds a list of messages which ends with an answer."""
    name = first_match(PROMPT_LAYOUTS, fields).get("prompt")
    return name if name in CHAT_FIELDS and ends_with_answer(fields[name]) else None


def side_fields(fields: Fields) -> list[str]:
    """The two fields that hold compared answers, such as response_a and response_b, or an empty list."""
    if "a" in fields and "b" in fields and "c" not in fields:
        return ["a", "b"]
    matches = list(filter(None, map(_SIDE_FIELD.fullmatch, fields)))
    if len(matches) == 2 and matches[0]["stem"] == matches[1]["stem"]:
        return sorted(match[0] for match in matches)
    return []
