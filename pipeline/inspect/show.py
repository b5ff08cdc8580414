"""`trueup inspect`: the state of a run, a stage, a checkpoint or a model, or what differs between two."""

import json
from pathlib import Path
from typing import Any

from rich.table import Table

from trueup.configs.errors import UserError
from trueup.pipeline.inspect.curves import curve, curve_names, sparkline
from trueup.pipeline.inspect.diff import differences
from trueup.pipeline.inspect.status import Item, facts_of, survey
from trueup.pipeline.run.formatting import plain_values, shown
from trueup.pipeline.run.human_feedback import people, people_lines
from trueup.pipeline.run.run_folder import HISTORY, is_run
from trueup.pipeline.run.summary import achievement, duration
from trueup.stages.engine.runtime.console import console, printable

SPARK_POINTS = 32


def inspect_path(path: Path, as_json: bool, thorough: bool = False) -> None:
    items = survey(path, thorough=thorough)
    facts = facts_of(items, thorough=thorough)
    history = sorted(folder.name for folder in (path / HISTORY).glob("*"))
    judged = people(path, {item.name: item.manifest for item in items if item.finished})
    if as_json:
        done, rest = (
            {i.name: own for i, own in zip(items, facts, strict=True) if i.finished == s}
            for s in (True, False)
        )
        print(
            json.dumps(
                {"stages": done, "unfinished": rest, "history": history, "feedback": judged}
                if is_run(path)
                else facts[0],
                indent=2,
            )
        )
        return

    screen = console()
    for number, (item, own) in enumerate(zip(items, facts, strict=True)):
        took = (
            f" in {duration(own['metrics']['seconds'])}" if item.finished and item.state == "finished" else ""
        )
        title = " ".join(filter(None, [item.name, own.get("fingerprint", "")[:12]]))
        screen.print(printable(f"{chr(10) * bool(number)}{title}  {item.state}{took}"), style="bold")
        if details := _details(item, own, whole=not is_run(path)):
            screen.print(_table(*((f"  {title}", text) for title, text in details.items())))
    if not items:
        screen.print("No stage has its input yet.")
    if judged:
        screen.print("\nfeedback", style="bold")
        screen.print("\n".join(f"  {line}" for line in people_lines(judged)))
    if history:
        screen.print(printable(f"\nReplaced results in {HISTORY}: {', '.join(history)}"))


def inspect_pair(first: Path, second: Path, as_json: bool) -> None:
    if is_run(first) != is_run(second):
        raise UserError(
            "One of the two is a run and the other is not. Give two runs, or two stages or models."
        )
    sides = []
    for path in (first, second):
        items = [item for item in survey(path) if item.finished or not is_run(path)]
        sides.append(
            {i.name if is_run(path) else "": own for i, own in zip(items, facts_of(items), strict=True)}
        )
    found = differences(sides)
    if as_json:
        print(json.dumps({"differences": found}, indent=2))
        return
    rows = [(key, *map(shown, values)) for key, values in found.items()]
    console().print(_table(("", str(first), str(second)), *rows) if rows else "They do not differ.")


def _table(*rows: tuple[str, ...]) -> Table:
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(no_wrap=True)
    for _ in rows[0][1:]:
        table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _details(item: Item, facts: dict[str, Any], whole: bool) -> dict[str, str]:
    """An item's lines. On its own it also gets a line for each setting and metric."""

    def listed(values: dict[str, Any], between: str = "\n") -> str:
        return between.join(f"{key}={shown(value)}" for key, value in plain_values(values).items())

    details = {"result": achievement(facts)} if item.finished else {}
    for name in curve_names(item.log):
        if values := curve(item.log, "step", name, SPARK_POINTS)[1]:
            details[name] = f"{sparkline(values)} {values[0]:.3g} -> {values[-1]:.3g}"
    if "parents" in facts:
        origins = [f"{parent} {fingerprint[:12]}" for parent, fingerprint in facts["parents"].items()]
        given = [facts["config"]["model"]] if "model" in facts["inputs"] else []
        details["built on"] = ", ".join(given + origins) or "nothing: trained from scratch"
    details["data"] = "; ".join(f"{count:,} {reason}" for reason, count in facts.get("data", {}).items())
    details["model"] = listed(facts.get("model", {}), " ") if whole else ""
    if "bytes" in facts:
        kind = "trained parameters" if item.status == "checkpoint" else "parameters"
        parameters = f"{facts['parameters']:,} {kind}, " if facts.get("parameters") else ""
        details["size"] = f"{parameters}{facts['bytes'] / 1e6:,.1f} MB; hashes: {facts.get('hashes')}"
    if adapter := facts.get("adapter"):
        details["adapter"] = f"rank {adapter['rank']}, {adapter['parameters']:,} parameters"
    elif facts.get("config", {}).get("lora"):
        details["adapter"] = f"rank {facts['config']['lora.rank']}{', merged' * item.finished}"
    if item.status in ("running", "interrupted"):
        details["folder"] = str(Path(*item.folder.parts[-2:]))
    details["config"] = listed(facts.get("config", {}), "\n" if whole else " ")
    if whole and item.finished:
        details["metrics"] = listed(facts["metrics"])
        details["made"] = f"{facts['finished']} on {facts['device']}\n{listed(facts['libraries'])}"
    return {title: text for title, text in details.items() if text}
