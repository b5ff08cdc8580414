"""`trueup clean`: the one command that deletes results. It shows them first."""

import shutil
import sys
from contextlib import nullcontext
from pathlib import Path

import typer
from rich.filesize import decimal
from rich.table import Table

from trueup.configs.errors import UserError
from trueup.configs.recipe import is_run_folder
from trueup.data.io.cache import cache_entries
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.human_feedback import PIN
from trueup.stages.engine.runtime.console import console, printable


def clean(run: Path | None, *, unfinished: bool, cache: bool, yes: bool) -> None:
    if not run and not cache:
        raise UserError("Name the run folder to clean, or give --cache.")
    if run and not is_run_folder(run):
        raise UserError(f"{run} is not a run folder. Give the --out of a run.")
    with run_folder.exclusive(run) if run else nullcontext():
        reasons = _in_run(run, unfinished) if run else {}
        reasons |= dict.fromkeys(cache_entries() if cache else (), "prepared data")
        screen = console()
        links = {folder: _link_to(folder, run) for folder in reasons}
        for link in dict.fromkeys(filter(None, links.values())):
            screen.print(printable(f"{link} is a link, so what it leads to is left alone."), soft_wrap=True)
        reasons = {folder: reason for folder, reason in reasons.items() if not links[folder]}
        unpins = run and unfinished and not _link_to(run / PIN, run)
        if run and unpins and not reasons:
            (run / PIN).unlink(missing_ok=True)
        if not reasons:
            screen.print("There is nothing to free.")
            return
        sizes = {folder: run_folder.size_of(folder) for folder in reasons}
        table = Table(box=None, pad_edge=False, show_header=False)
        table.add_column(overflow="fold")
        for folder, reason in reasons.items():
            name = folder.relative_to(run) if run and folder.is_relative_to(run) else folder
            table.add_row(printable(str(name)), decimal(sizes[folder]), reason)
        screen.print(table)
        total = decimal(sum(sizes.values()))
        if not (yes or (sys.stdin.isatty() and typer.confirm(f"Delete these, and free {total}?"))):
            screen.print(f"Nothing was deleted. --yes frees {total}.")
            return
        for folder in reasons:
            # Renamed first, so that an interruption leaves no part of a result under a result's name.
            shutil.rmtree(folder.rename(folder.with_name(f"deleted-{folder.name.removeprefix('deleted-')}")))
        if run and unpins:
            (run / PIN).unlink(missing_ok=True)
        screen.print(f"Freed {total}.")


def _link_to(path: Path, run: Path | None) -> Path | None:
    """The link, if any, through which a path in the run folder or an entry of the cache is reached."""
    steps = [path.parent, path] if run and path.parent.parent == run else [path]
    return next((step for step in steps if step.is_symlink() or step.is_junction()), None)


def _in_run(run: Path, unfinished: bool) -> dict[Path, str]:
    """Only folders that trueup wrote, and of each stage's unfinished work not the latest, unless asked."""
    replaced = sorted((run / run_folder.HISTORY).glob("*"))
    reasons = {folder: "a replaced result" for folder in replaced if run_folder.read_manifest(folder)}
    works = run_folder.unfinished_work(run)
    latest = {manifest["stage"]: work for work, manifest in works.items()}
    for work in works:
        if work not in latest.values():
            reasons[work] = "unfinished, with settings since changed"
        elif unfinished:
            reasons[work] = "unfinished; a run could go on from it"
    return reasons
