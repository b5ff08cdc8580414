"""Messages and progress bars. They go to standard error, which leaves standard output to results."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

from trueup.stages.engine.runtime.process import is_main_process

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(*, stderr: bool = False) -> Console:
    """A console on which text is only ever text: no markup, no emoji codes."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, quiet=not is_main_process())


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(message: str) -> None:
    console(stderr=True).print(printable(message), soft_wrap=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """A bar with the time remaining. Yields `advance(amount, status)`."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    screen = console(stderr=True)
    columns = (
        TextColumn("  {task.description}"),
        BarColumn(bar_width=16),
        MofNCompleteColumn(),
        TimeRemainingColumn(compact=True, elapsed_when_finished=True),
        TextColumn("{task.fields[status]}"),
    )
    # Estimating from ten minutes of history keeps a time on screen when single steps are slow.
    with Progress(*columns, console=screen, refresh_per_second=2, speed_estimate_period=600) as bar:
        task = bar.add_task(title, total=total, completed=done, status="")

        def advance(amount: int = 1, status: str = "") -> None:
            state = bar.tasks[0]
            quarter = 4 * state.completed // max(total, 1)
            bar.update(task, advance=amount, status=status)
            # A log file shows no live bar, so it gets a line at each quarter of a long job.
            crossed = quarter < 4 * state.completed // max(total, 1) < 4
            if not screen.is_terminal and crossed and (left := state.time_remaining or 0) >= 10:
                say(f"  {title} {state.completed:.0f}/{total}, {left:.0f} s left  {status}")

        yield advance
