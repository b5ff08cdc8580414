"""`trueup inspect`: print the state of a run, a stage, a checkpoint or a model, or how two differ."""

import json
from pathlib import Path
from typing import Any

from rich.table import Table

from trueup.configs.errors import UserError
from trueup.pipeline.inspect.curves import curve, curve_names, sparkline
from trueup.pipeline.inspect.diff import Facts, differences
from trueup.pipeline.inspect.status import Entry, facts_of, survey
from trueup.pipeline.run.formatting import duration, format_value, one_line_values
from trueup.pipeline.run.human_feedback import feedback_lines, summarise_feedback
from trueup.pipeline.run.run_folder import HISTORY, is_run
from trueup.pipeline.run.summary import describe_result
from trueup.stages.engine.runtime.console import console, printable

SPARKLINE_POINTS = 32
FINGERPRINT_DIGITS = 12


def print_status(path: Path, as_json: bool, verify: bool) -> None:
    entries = survey(path, verify=verify)
    described = list(zip(entries, facts_of(entries, verify=verify), strict=True))
    history = sorted(folder.name for folder in (path / HISTORY).glob("*"))
    feedback = summarise_feedback(path, {entry.name: entry.manifest for entry in entries if entry.finished})

    if as_json:
        if is_run(path):
            output = {
                "stages": {entry.name: facts for entry, facts in described if entry.finished},
                "unfinished": {entry.name: facts for entry, facts in described if not entry.finished},
                "history": history,
                "feedback": feedback,
            }
        else:
            ((_, output),) = described
        print(json.dumps(output, indent=2))
        return

    screen = console()
    for index, (entry, facts) in enumerate(described):
        if index:
            screen.print()
        screen.print(printable(_heading(entry)), style="bold")
        details = _details(entry, facts, verbose=not is_run(path))
        if details:
            screen.print(_table([(f"  {title}", text) for title, text in details.items()]))
    if not entries:
        screen.print("No stage has its input yet.")
    if feedback:
        screen.print("\nfeedback", style="bold")
        screen.print("\n".join(f"  {line}" for line in feedback_lines(feedback)))
    if history:
        screen.print(printable(f"\nReplaced results in {HISTORY}: {', '.join(history)}"))


def print_differences(first: Path, second: Path, as_json: bool) -> None:
    if is_run(first) != is_run(second):
        raise UserError(
            "One of the two is a run and the other is not. Give two runs, or two stages or models."
        )
    differing = differences([_facts_by_stage(first), _facts_by_stage(second)])
    if as_json:
        print(json.dumps({"differences": differing}, indent=2))
    elif differing:
        rows = [(key, *map(format_value, values)) for key, values in differing.items()]
        console().print(_table([("", str(first), str(second)), *rows]))
    else:
        console().print("They do not differ.")


def _facts_by_stage(path: Path) -> dict[str, Facts]:
    entries = survey(path)
    if not is_run(path):
        # Without a name, it is compared with the other folder even if that is of another stage.
        return {"": facts_of(entries)[0]}
    finished = [entry for entry in entries if entry.finished]
    return {entry.name: facts for entry, facts in zip(finished, facts_of(finished), strict=True)}


def _table(rows: list[tuple[str, ...]]) -> Table:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    for _ in rows[0][1:]:
        table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _heading(entry: Entry) -> str:
    heading = entry.name
    if fingerprint := entry.manifest.get("fingerprint"):
        heading += f" {fingerprint[:FINGERPRINT_DIGITS]}"
    heading += f"  {entry.state}"
    if entry.state == "finished":
        heading += f" in {duration(entry.manifest['metrics']['seconds'])}"
    return heading


def _details(entry: Entry, facts: Facts, *, verbose: bool) -> dict[str, str]:
    """Return the rows under an entry's heading, by title. `verbose` adds every setting and metric."""
    details = {}
    if entry.finished:
        details["result"] = describe_result(facts)
    for name in curve_names(entry.log):
        _, values = curve(entry.log, "step", name, SPARKLINE_POINTS)
        if values:
            details[name] = f"{sparkline(values)} {values[0]:.3g} -> {values[-1]:.3g}"
    if "parents" in facts:
        details["built on"] = _lineage(facts)
    details["data"] = "; ".join(f"{count:,} {reason}" for reason, count in facts.get("data", {}).items())
    if verbose:
        details["model"] = _assignments(facts.get("model", {}), " ")
    if "bytes" in facts:
        details["size"] = _size(entry, facts)
    details["adapter"] = _adapter(entry, facts)
    if entry.status in ("running", "interrupted"):
        details["folder"] = str(Path(*entry.folder.parts[-2:]))
    details["config"] = _assignments(facts.get("config", {}), "\n" if verbose else " ")
    if verbose and entry.finished:
        details["metrics"] = _assignments(facts["metrics"], "\n")
        libraries = _assignments(facts["libraries"], "\n")
        details["made"] = f"{facts['finished']} on {facts['device']}\n{libraries}"
    return {title: text for title, text in details.items() if text}


def _assignments(values: dict[str, Any], separator: str) -> str:
    return separator.join(f"{key}={format_value(value)}" for key, value in one_line_values(values).items())


def _lineage(facts: Facts) -> str:
    origins = [facts["config"]["model"]] if "model" in facts["inputs"] else []
    for stage, fingerprint in facts["parents"].items():
        origins.append(f"{stage} {fingerprint[:FINGERPRINT_DIGITS]}")
    return ", ".join(origins) or "nothing: trained from scratch"


def _size(entry: Entry, facts: Facts) -> str:
    text = f"{facts['bytes'] / 1e6:,.1f} MB; hashes: {facts.get('hashes')}"
    if not facts.get("parameters"):
        return text
    noun = "trained parameters" if entry.status == "checkpoint" else "parameters"
    return f"{facts['parameters']:,} {noun}, {text}"


def _adapter(entry: Entry, facts: Facts) -> str:
    if adapter := facts.get("adapter"):
        return f"rank {adapter['rank']}, {adapter['parameters']:,} parameters"
    config = facts.get("config", {})
    if not config.get("lora"):
        return ""
    return f"rank {config['lora.rank']}, merged" if entry.finished else f"rank {config['lora.rank']}"
