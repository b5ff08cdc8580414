"""Evaluation tasks in which a model picks among continuations, or has to predict one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import as_text, fields_of, shown
from trueup.data.io.records import ReadStats, read_records
from trueup.data.io.sources import Sources, files_of, name_of


@dataclass(frozen=True)
class Problem:
    options: list[tuple[str, str]]  # each a context and its continuation
    right: int = 0


def read_problems(sources: Sources, convert: Callable[[Any, str], Problem]) -> list[Problem]:
    problems = [
        problem
        for path, source in files_of(sources)
        for problem in read_records(path, source, ReadStats(), _is_header, convert)
    ]
    if not problems:
        raise UserError(f"{name_of(sources)} has no records. Give a file with some.")
    return problems


def last_word(record: Any, where: str) -> Problem:
    """LAMBADA's: a passage, whose last word is to be predicted."""
    text = fields_of(record).get("text") if isinstance(record, dict) else record
    context, _, word = text.rstrip().rpartition(" ") if isinstance(text, str) else ("", "", "")
    if not context:
        raise Malformed(where, "it needs a 'text' of two words or more")
    return Problem([(as_text(context, where, "text"), " " + as_text(word, where, "text"))])


def choice(record: Any, where: str) -> Problem:
    """One context with several continuations or, in a Winograd schema, several contexts with one."""
    fields = fields_of(record) if isinstance(record, dict) else {}

    def texts(name: str) -> list[str]:
        if not isinstance(own := fields[name], list) or len(own) < 2:
            raise Malformed(where, f"'{name}' must list two texts or more, not {shown(own)}")
        return [as_text(text, where, name) for text in own]

    if {"query", "choices", "gold"} <= fields.keys():
        options = [(as_text(fields["query"], where, "query"), text) for text in texts("choices")]
    elif {"context_options", "continuation", "gold"} <= fields.keys():
        options = [
            (text, as_text(fields["continuation"], where, "continuation"))
            for text in texts("context_options")
        ]
    else:
        raise Malformed(
            where,
            f"it needs 'query', 'choices' and 'gold', or 'context_options', 'continuation' and 'gold' "
            f"(found: {', '.join(fields) or 'nothing'})",
        )
    if str(fields["gold"]) not in map(str, range(len(options))):
        raise Malformed(
            where, f"'gold' must be an index from 0 to {len(options) - 1}, not {shown(fields['gold'])}"
        )
    if not all(text.strip() for _, text in options):
        raise Malformed(where, "a continuation is empty")
    return Problem([(context.rstrip(), " " + text.strip()) for context, text in options], int(fields["gold"]))


def _is_header(names: list[str]) -> bool:
    return bool({"text", "gold"} & fields_of(dict.fromkeys(names, "")).keys())
