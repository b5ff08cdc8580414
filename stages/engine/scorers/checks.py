"""Built-in scorers that check an answer against its record's gold column. Each gives 1 or 0."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

lazy import jsonschema
lazy from referencing import Registry
lazy from referencing.exceptions import Unresolvable

from trueup.configs.errors import UserError
from trueup.data.chat.reasoning import split_reasoning
from trueup.data.final_answers import final_choice, final_number, same_answer
from trueup.data.types import Conversation, Record, column_value

# A dot leads into a nested field. The last is where verl's files have the answer.
GOLD_COLUMNS = ("answer", "solution", "ground_truth", "reward_model.ground_truth")
_JSON_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class _UnusableGold(Exception):
    """Its message says what the gold value should have been."""


def _exact(reply: str, question: str, gold: Any) -> bool:
    accepted = gold if isinstance(gold, list) else [gold]
    return any(same_answer(reply, str(answer)) for answer in accepted)


def _number(reply: str, question: str, gold: Any) -> bool:
    is_float = isinstance(gold, float) and math.isfinite(gold)
    # Fifteen digits leave out a float's rounding error, as in 0.30000000000000004.
    expected = Fraction(f"{gold:.15g}") if is_float else final_number(str(gold))
    if expected is None:
        raise _UnusableGold("one number")
    return final_number(reply, question) == expected


def _choice(reply: str, question: str, gold: Any) -> bool:
    expected = final_choice(str(gold))
    if expected is None:
        raise _UnusableGold("one letter from A to J")
    return final_choice(reply) == expected


def _regex(reply: str, question: str, gold: Any) -> bool:
    try:
        return bool(re.fullmatch(str(gold), split_reasoning(reply)[1].strip(), re.DOTALL))
    except re.PatternError as error:
        raise _UnusableGold(f"a regular expression ({error})") from None


def _json(reply: str, question: str, gold: Any) -> bool:
    try:
        schema = json.loads(gold) if isinstance(gold, str) else gold
        validator_class = jsonschema.validators.validator_for(schema)
        validator_class.check_schema(schema)
    except ValueError, TypeError, jsonschema.SchemaError:
        raise _UnusableGold("a JSON Schema") from None
    # A schema ignores the keywords that it does not know, so an example in its place would accept anything.
    if not (isinstance(schema, dict) and schema.keys() & validator_class.VALIDATORS.keys()):
        raise _UnusableGold("a JSON Schema")
    text = split_reasoning(reply)[1].strip()
    fenced = _JSON_FENCE.fullmatch(text)
    try:
        # Without a registry of its own, the validator would download any URL that the schema refers to.
        return validator_class(schema, registry=Registry()).is_valid(
            json.loads(fenced[1] if fenced else text)
        )
    except ValueError, RecursionError:
        return False
    except Unresolvable:
        raise _UnusableGold("a JSON Schema that refers to no other file") from None


CHECKS: dict[str, Callable[[str, str, Any], bool]] = {
    "exact": _exact,
    "number": _number,
    "choice": _choice,
    "regex": _regex,
    "json": _json,
}


@dataclass(frozen=True)
class Check:
    kind: str
    column: str  # empty for the first of `GOLD_COLUMNS` that a record has
    takes_record = True
    checks_answers = True

    def __post_init__(self) -> None:
        if self.kind not in CHECKS:
            raise UserError(f"check:{self.kind} is not a check. Choose from {', '.join(CHECKS)}.")

    def __call__(self, conversations: list[Conversation], records: list[Record]) -> list[float]:
        return list(map(self.score, conversations, records, strict=True))

    def score(self, conversation: Conversation, record: Record) -> float:
        *_, question, reply = (turn["content"] for turn in conversation)
        column, gold = self._gold(record, question)
        try:
            return float(CHECKS[self.kind](reply, question, gold))
        except _UnusableGold as wanted:
            raise UserError(
                f"check:{self.kind} needs {wanted} in the column '{column}', but for the prompt "
                f"{question[:60]!r} that column has {str(gold)[-60:]!r}."
            ) from None

    def _gold(self, record: Record, question: str) -> tuple[str, Any]:
        columns = [self.column] if self.column else GOLD_COLUMNS
        for column in columns:
            gold = column_value(record, column)
            if gold is not None and str(gold).strip():
                return column, gold
        raise UserError(
            f"check:{self.kind} finds no right answer for the prompt {question[:60]!r}. It looked in "
            f"{', '.join(columns)}, and the record has {', '.join(map(str, record)) or 'no columns'}. "
            f"Fill the column, or name it as check:{self.kind}:COLUMN."
        )
