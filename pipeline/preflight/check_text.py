"""The facts of a data check, in words."""

from typing import Any

from rich.table import Table
from rich.text import Text

from trueup.data.io.sources import some_names
from trueup.stages.engine.runtime.console import console, printable

Facts = dict[str, Any]

_UNITS = {"text": "documents", "sft": "chats", "preference": "pairs", "prompts": "prompts"}
_UNITS |= {"finetune": "labelled texts", "translate": "pairs"}
_FATES = {
    "without_oldest_turns": "lose their oldest turns",
    "with_cut_answer": "have an answer cut",
    "with_cut_text": "have a text cut",
    "too_long_to_use": "are too long to use",
    "in_several_windows": "take several sequences",
}
PIECE_CHARACTERS, CLASSES_SHOWN = 300, 8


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
        "too long": any(facts.get(name) for name in _FATES if name != "in_several_windows"),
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
    if facts["kind"] in ("sft", "preference"):
        screen.print(
            "\nThe assistant's tokens are between ⟦ and ⟧"
            + (", and are learned." if facts["kind"] == "sft" else ".")
        )
    for number, sequences in enumerate(facts["examples"], start=1):
        for pieces, side in zip(sequences, _sequence_names(facts["kind"], len(sequences)), strict=True):
            screen.print(f"\nExample {number}{side}", style="bold")
            line = Text()
            for piece, marked in pieces:
                half = PIECE_CHARACTERS // 2
                piece = printable(
                    piece if len(piece) <= PIECE_CHARACTERS else f"{piece[:half]} [...] {piece[-half:]}"
                )
                highlighted = marked and facts["kind"] != "text"
                line.append(f"⟦{piece}⟧" if highlighted else piece, "green" if highlighted else None)
            screen.print(line)


def _sequence_names(kind: str, count: int) -> list[str]:
    if kind == "preference":
        return [", chosen", ", rejected"]
    return [f", sequence {number} of {count}" for number in range(1, count + 1)] if count > 1 else [""]


def _task(facts: Facts) -> str:
    classes = [f"{name} ({count:,})" for name, count in facts["classes"].items()]
    listed = ", ".join(classes[:CLASSES_SHOWN]) + ", ..." * (len(classes) > CLASSES_SHOWN)
    return facts["task"] + (f" into {listed}" if classes else ", as a grade" * facts["graded"])


def _skipped(count: int, names: list[str]) -> str:
    if not count:
        return ""
    files = "file of an unknown type" if count == 1 else "files of unknown types"
    return printable(f"{count:,} {files}: {some_names(names, count)}")


def _rows(facts: Facts) -> dict[str, str]:
    unit, several = _UNITS[facts["kind"]], len(facts["layouts"]) > 1
    sample = f" (in a sample of {facts['sampled']:,})" if facts["sampled"] < facts["records"] else ""
    counted = facts.get("tokenizer") or "a tokenizer made from this data; --model gives a model's own"
    fates = [f"{facts[name]:.1%} {text}" for name, text in _FATES.items() if facts.get(name)]
    rows: dict[str, Any] = {
        "layout": "\n".join(
            f"{name}, {count:,} records" if several else name for name, count in facts["layouts"].items()
        ),
        "not used": ", ".join(facts["ignored_fields"]),
        "encoding": ", ".join(facts["encodings"]),
        "skipped": _skipped(**facts["skipped_files"]),
        "usable": f"{facts['records']:,} {unit} from {facts['read']:,} records",
        "task": "task" in facts and _task(facts),
        "dropped": ", ".join(f"{count:,} {reason}" for reason, count in facts["dropped"].items()) or "none",
        "noted": ", ".join(f"{count:,} {note}" for note, count in facts["notes"].items()),
        "template": facts.get("unrenderable")
        and f"{facts['unrenderable']:.1%} are left out: the chat template cannot show all that they hold",
        "malformed": facts["first_malformed"] and f"first at {facts['first_malformed']}",
        "repeats": f"{facts['duplicates']:,} duplicates",
        "length bias": "longer_wins" in facts and f"the longer answer wins {facts['longer_wins']:.1%}",
        "tokens": ", ".join(f"{name} {length:,}" for name, length in facts["lengths"].items()) + sample,
        "counted by": counted,
        "too long": f"{', '.join(fates) or 'none'} at {facts['max_length']:,} tokens",
    }
    if facts["kind"] == "text":
        rows["usable"] = (
            f"{facts['records']:,} documents, {facts['bytes'] / 1e6:,.1f} MB, "
            f"about {facts['tokens']:,} tokens"
        )
    if facts.get("contradictions"):
        rows["repeats"] += f", {facts['contradictions']:,} pairs that also occur reversed"
    return {title: text for title, text in rows.items() if text}
