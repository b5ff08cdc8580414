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


def clean_up(run: Path | None, *, unfinished: bool, cache: bool, yes: bool) -> None:
    if not run and not cache:
        raise UserError("Name the run folder to clean, or give --cache.")
    if run and not is_run_folder(run):
        raise UserError(f"{run} is not a run folder. Give the --out of a run.")
    with run_folder.exclusive(run) if run else nullcontext():
        reasons = _deletable_in_run(run, unfinished) if run else {}
        if cache:
            reasons |= dict.fromkeys(cache_entries(), "prepared data")
        reasons = _leave_out_links(reasons, run)
        if not reasons:
            console().print("There is nothing to free.")
        elif not _offer_to_delete(reasons, run, yes=yes):
            return
        # The pin keeps newer judgements waiting for unfinished work, and now there is none.
        if run and unfinished and not _link_to(run / PIN, run):
            (run / PIN).unlink(missing_ok=True)


def _leave_out_links(reasons: dict[Path, str], run: Path | None) -> dict[Path, str]:
    """The folders that are not reached through a link. It tells the user about each link."""
    links = {folder: _link_to(folder, run) for folder in reasons}
    for link in dict.fromkeys(filter(None, links.values())):
        console().print(printable(f"{link} is a link, so what it leads to is left alone."), soft_wrap=True)
    return {folder: reason for folder, reason in reasons.items() if not links[folder]}


def _offer_to_delete(reasons: dict[Path, str], run: Path | None, *, yes: bool) -> bool:
    """List the folders, and delete them if the user agrees. Returns whether they were deleted."""
    screen = console()
    sizes = {folder: run_folder.size_of(folder) for folder in reasons}
    table = Table(box=None, pad_edge=False, show_header=False)
    table.add_column(overflow="fold")
    for folder, reason in reasons.items():
        name = folder.relative_to(run) if run and folder.is_relative_to(run) else folder
        table.add_row(printable(str(name)), decimal(sizes[folder]), reason)
    screen.print(table)

    total = decimal(sum(sizes.values()))
    agreed = yes or (sys.stdin.isatty() and typer.confirm(f"Delete these, and free {total}?"))
    if not agreed:
        screen.print(f"Nothing was deleted. --yes frees {total}.")
        return False
    for folder in reasons:
        # It is renamed first, so that an interruption leaves no part of a result under a result's name.
        renamed = folder.with_name(f"deleted-{folder.name.removeprefix('deleted-')}")
        shutil.rmtree(folder.rename(renamed))
    screen.print(f"Freed {total}.")
    return True


def _link_to(path: Path, run: Path | None) -> Path | None:
    """The link, if any, through which a path in the run folder or an entry of the cache is reached."""
    candidates = [path.parent, path] if run and path.parent.parent == run else [path]
    return next((part for part in candidates if part.is_symlink() or part.is_junction()), None)


def _deletable_in_run(run: Path, unfinished: bool) -> dict[Path, str]:
    """The folders that trueup wrote and no longer needs, each with the reason.

    The latest work folder of each stage is among them only if `unfinished` is true.
    """
    replaced = sorted((run / run_folder.HISTORY).glob("*"))
    reasons = {folder: "a replaced result" for folder in replaced if run_folder.read_manifest(folder)}
    work_folders = run_folder.unfinished_work(run)
    latest = {manifest["stage"]: work for work, manifest in work_folders.items()}
    for work in work_folders:
        if work not in latest.values():
            reasons[work] = "unfinished, with settings since changed"
        elif unfinished:
            reasons[work] = "unfinished; a run could go on from it"
    return reasons
