"""The command line: its commands, and how it ends."""

import io
import sys

import typer

from trueup.configs.errors import Interrupted, UserError
from trueup.pipeline.commands import measuring, training, using
from trueup.stages.engine.processes import LOST_PEER, is_main_process, lost_a_peer

app = typer.Typer(
    help="From raw text to an aligned chat model. Try 'trueup run'.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _group in (training, using, measuring):
    app.add_typer(_group.app)


def main() -> None:
    # Redirected streams default to a code page on Windows, and most of those have no Korean.
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        app(prog_name="trueup")
    except UserError as error:
        from trueup.stages.engine.terminal import printable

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
