"""The facts of a data check, in words."""

from typing import Any

lazy from rich.table import Table
lazy from rich.text import Text

from trueup.data.io.sources import some_names
from trueup.stages.engine.runtime.console import console, printable

Facts = dict[str, Any]

_UNITS = {
    "text": "documents",
    "sft": "chats",
    "preference": "pairs",
    "prompts": "prompts",
    "finetune": "labelled texts",
    "translate": "pairs",
}
# What happens to records that are longer than max_length, by the name of their share in the facts.
_OVERFLOW_OUTCOMES = {
    "without_oldest_turns": "lose their oldest turns",
    "with_cut_answer": "have an answer cut",
    "with_cut_text": "have a text cut",
    "too_long_to_use": "are too long to use",
    "in_several_windows": "take several sequences",
}
MAX_PIECE_CHARACTERS = 300
CLASSES_SHOWN = 8


def summary_lines(facts: Facts) -> list[str]:
    """What a run prints of each stage's data: the counts, and whatever is out of the ordinary."""
    rows = _rows(facts)
    lines = [f"{rows['usable']}, as {next(iter(facts['layouts']))}"]
    unusual = {
        "task": "task" in facts,
        "encoding": set(facts["encodings"]) - {"utf-8"},
        "skipped": "skipped" in rows,
        "dropped": facts["dropped"],
        "noted": facts["notes"],
        "template": facts.get("unrenderable"),
        "malformed": facts["first_malformed"],
        "repeats": facts["kind"] != "text" and (facts["duplicates"] or facts.get("contradictions")),
        "length bias": "longer_wins" in facts,
        "too long": any(facts.get(name) for name in _OVERFLOW_OUTCOMES if name != "in_several_windows"),
    }
    return lines + [f"{title}: {rows[title]}" for title, shown in unusual.items() if shown]


def print_check(facts: Facts) -> None:
    screen = console()
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True, style="bold")
    table.add_column(overflow="fold")
    for title, text in _rows(facts).items():
        table.add_row(title, printable(text))
    screen.print(table)
    kind = facts["kind"]
    if kind == "sft":
        screen.print("\nThe assistant's tokens are between ⟦ and ⟧, and are learned.")
    elif kind == "preference":
        screen.print("\nThe assistant's tokens are between ⟦ and ⟧.")
    for number, sequences in enumerate(facts["examples"], start=1):
        for pieces, name in zip(sequences, _sequence_names(kind, len(sequences)), strict=True):
            screen.print(f"\nExample {number}{name}", style="bold")
            line = Text()
            for piece, is_answer in pieces:
                text = printable(_shortened(piece))
                if is_answer and kind != "text":
                    line.append(f"⟦{text}⟧", "green")
                else:
                    line.append(text)
            screen.print(line)


def _shortened(text: str) -> str:
    if len(text) <= MAX_PIECE_CHARACTERS:
        return text
    half = MAX_PIECE_CHARACTERS // 2
    return f"{text[:half]} [...] {text[-half:]}"


def _sequence_names(kind: str, count: int) -> list[str]:
    if kind == "preference":
        return [", chosen", ", rejected"]
    return [f", sequence {number} of {count}" for number in range(1, count + 1)] if count > 1 else [""]


def _task(facts: Facts) -> str:
    classes = [f"{name} ({count:,})" for name, count in facts["classes"].items()]
    if len(classes) > CLASSES_SHOWN:
        classes[CLASSES_SHOWN:] = ["..."]
    if classes:
        return f"{facts['task']} into {', '.join(classes)}"
    return f"{facts['task']}, as a grade" if facts["graded"] else str(facts["task"])


def _skipped(count: int, names: list[str]) -> str:
    if not count:
        return ""
    files = "file of an unknown type" if count == 1 else "files of unknown types"
    return printable(f"{count:,} {files}: {some_names(names, count)}")


def _layouts(counts: dict[str, int]) -> str:
    if len(counts) == 1:
        return next(iter(counts))
    return "\n".join(f"{layout}, {count:,} records" for layout, count in counts.items())


def _usable(facts: Facts) -> str:
    records = f"{facts['records']:,} {_UNITS[facts['kind']]}"
    if facts["kind"] == "text":
        return f"{records}, {facts['bytes'] / 1e6:,.1f} MB, about {facts['tokens']:,} tokens"
    return f"{records} from {facts['read']:,} records"


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.items())


def _lengths(facts: Facts) -> str:
    text = ", ".join(f"{percentile} {length:,}" for percentile, length in facts["lengths"].items())
    if facts["sampled"] < facts["records"]:
        text += f" (in a sample of {facts['sampled']:,})"
    return text


def _too_long(facts: Facts) -> str:
    outcomes = [f"{facts[name]:.1%} {text}" for name, text in _OVERFLOW_OUTCOMES.items() if facts.get(name)]
    return f"{', '.join(outcomes) or 'none'} at {facts['max_length']:,} tokens"


def _rows(facts: Facts) -> dict[str, str]:
    """The rows of the table, by title. A row with nothing to say is left out."""
    rows = {
        "layout": _layouts(facts["layouts"]),
        "not used": ", ".join(facts["ignored_fields"]),
        "encoding": ", ".join(facts["encodings"]),
        "skipped": _skipped(**facts["skipped_files"]),
        "usable": _usable(facts),
    }
    if "task" in facts:
        rows["task"] = _task(facts)
    rows["dropped"] = _counts(facts["dropped"]) or "none"
    rows["noted"] = _counts(facts["notes"])
    if share := facts.get("unrenderable"):
        rows["template"] = f"{share:.1%} are left out: the chat template cannot show all that they hold"
    if facts["first_malformed"]:
        rows["malformed"] = f"first at {facts['first_malformed']}"
    rows["repeats"] = f"{facts['duplicates']:,} duplicates"
    if facts.get("contradictions"):
        rows["repeats"] += f", {facts['contradictions']:,} pairs that also occur reversed"
    if "longer_wins" in facts:
        rows["length bias"] = f"the longer answer wins {facts['longer_wins']:.1%}"
    rows["tokens"] = _lengths(facts)
    rows["counted by"] = facts.get("tokenizer") or (
        "a tokenizer made from this data; --model gives a model's own"
    )
    rows["too long"] = _too_long(facts)
    return {title: text for title, text in rows.items() if text}
