"""The command line: its commands, and how an error becomes a message and an exit status."""

import io
import os
import sys

import typer

from trueup.configs.errors import Interrupted, UserError
from trueup.pipeline.cli import inspect, train, use
from trueup.stages.engine.runtime.process import LOST_PEER, is_main_process, lost_a_peer
from trueup.stages.engine.runtime.setbacks import reporting_full_disk
lazy from trueup.stages.engine.runtime.console import printable

app = typer.Typer(
    help="Train a chat model, from raw text to alignment. Try 'trueup run' for a demo.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _group in (train, use, inspect):
    app.add_typer(_group.app)


def main() -> None:
    _restart_in_utf8()
    # Redirected streams default to a code page on Windows, and most of those have no Korean.
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        _check_arguments()
        with reporting_full_disk("to the disk"):
            try:
                app(prog_name="trueup")
            finally:
                _flush_output()
    except UserError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except Interrupted as stop:
        if is_main_process():
            print(stop, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except RuntimeError as error:
        if not lost_a_peer(error):
            raise
        print(f"Lost touch with another process ({error}). Run the same command to go on.", file=sys.stderr)
        sys.exit(LOST_PEER)


def _restart_in_utf8() -> None:
    """Under the C locale, Python can neither decode an argument nor open a path that is not ASCII."""
    if sys.getfilesystemencoding() != "ascii" or os.environ.get("PYTHONUTF8") == "1":
        return
    arguments = sys.argv[1:]
    # If the arguments differ, another program has called `main`, and that one must not be restarted.
    if arguments and sys.orig_argv[-len(arguments) :] == arguments:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})


def _check_arguments() -> None:
    """Refuse an argument that cannot be decoded, unless it names a file that exists."""
    for argument in sys.argv[1:]:
        try:
            argument.encode()
        except UnicodeEncodeError:
            if not (os.path.lexists(argument) or os.path.lexists(argument.partition("=")[2])):
                raise UserError(
                    f"The argument {os.fsencode(argument)!r} is not valid {sys.getfilesystemencoding()}. "
                    "Set the terminal to UTF-8, and set LC_ALL=C.UTF-8."
                ) from None


def _flush_output() -> None:
    """Write what is buffered now, while a full disk can still be reported."""
    try:
        sys.stdout.flush()
    except OSError as error:
        # Python flushes once more as it exits, and would print the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # a reader such as `head` has closed the pipe
            raise
