"""Messages and progress bars. They go to standard error, which leaves standard output for results."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Importing Rich draws from Python's global random generator, which importing trueup must not do.
lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from trueup.stages.engine.runtime.process import is_main_process

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but the tab and the newline.
# Ten minutes of history keep an estimate of the remaining time on screen when single steps are slow.
SPEED_ESTIMATE_SECONDS = 600
MIN_LOGGED_SECONDS_LEFT = 10  # A job that is closer than this to its end logs no more progress lines.


def console(*, stderr: bool = False) -> Console:
    """A Rich console that prints text literally, with no markup or emoji codes, and only on rank 0."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=not is_main_process())


def printable(text: str) -> str:
    """Escape control characters, so that text from a model or a file cannot send commands to a terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    """Print a message to standard error, on rank 0 only."""
    console(stderr=True).print(printable(message), soft_wrap=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show a progress bar that starts at `done`. Yields the function `advance(amount, status)`."""
    stderr_console = console(stderr=True)
    with Progress(
        TextColumn("  {task.description}"),
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        TextColumn("{task.fields[status]}"),
        console=stderr_console,
        refresh_per_second=2,
        speed_estimate_period=SPEED_ESTIMATE_SECONDS,
    ) as bar:
        task_id = bar.add_task(title, total=total, completed=done, status="")
        (task,) = bar.tasks

        def quarters_done() -> float:
            return 4 * task.completed // max(total, 1)

        def advance(amount: int = 1, status: str = "") -> None:
            quarters_before = quarters_done()
            bar.update(task_id, advance=amount, status=status)
            # A log file shows no live bar, so it gets a line at each quarter of a long job.
            passed_a_quarter = quarters_before < quarters_done() < 4
            if passed_a_quarter and not stderr_console.is_terminal:
                seconds_left = task.time_remaining or 0
                if seconds_left >= MIN_LOGGED_SECONDS_LEFT:
                    say(f"  {title} {task.completed:.0f}/{total}, {seconds_left:.0f} s left  {status}")

        yield advance
