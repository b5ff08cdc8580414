"""The commands that start, continue or clean up a run."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from trueup.configs.stage_specs import SPECS
lazy from trueup.configs.key_reference import default_as_typed, keys_of_section
lazy from trueup.pipeline.execution.clean import clean_up
lazy from trueup.pipeline.execution.init import write_starter
lazy from trueup.pipeline.execution.launcher import launch_processes
lazy from trueup.pipeline.execution.runner import run_chain, run_stage
lazy from trueup.pipeline.run.resolve import resolve, without_overrides
lazy from trueup.pipeline.run.summary import print_summary

app = typer.Typer()

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [key=value ...]",
        help="Give a YAML file or a built-in name, then any keys to override. "
        "Without a recipe, the one saved in --out is used.",
        show_default=False,
    ),
]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The run folder to write to.  [default: runs/<recipe name>]"),
]
Processes = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Share the work among N processes, one for each GPU.")
]


class CommandWithKeys(TyperCommand):
    """A command whose help lists the keys that apply to it."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        stages = [self.name] if self.name in SPECS else list(SPECS)
        rows = []
        for section in (None, *stages):
            for key, field in keys_of_section(section).items():
                rows.append((f"{key}={default_as_typed(field)}", field.description))
        with formatter.section("Keys and their defaults"):
            formatter.write_dl(rows)


@app.command(cls=CommandWithKeys)
def run(
    arguments: Arguments = None,
    out: Out = None,
    other: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Take that run's recipe, and copy its matching stages."),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")] = None,
    processes: Processes = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Train nothing. Check the inputs, and estimate time, memory and disk."
        ),
    ] = False,
) -> None:
    """Run every stage that is not up to date. Without arguments, run the demo."""
    if not arguments:
        arguments = [] if out or other else ["demo"]
    recipe, folder = resolve(arguments, out, other)
    base = without_overrides(arguments, folder, other)
    if not dry_run:
        launch_processes(processes)
    run_chain(recipe, folder, other=other, until=until, dry=dry_run, base=base)
    if not dry_run:
        print_summary(folder)


def stage(
    context: typer.Context, arguments: Arguments = None, out: Out = None, processes: Processes = None
) -> None:
    """Run the one stage that the command is named after."""
    recipe, folder = resolve(arguments or [], out)
    base = without_overrides(arguments or [], folder)
    launch_processes(processes)
    run_stage(recipe, folder, str(context.info_name), base)
    print_summary(folder)


for _spec in SPECS.values():
    app.command(_spec.name, cls=CommandWithKeys, help=_spec.help)(stage)


@app.command()
def init(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE ...]",
            help="Your files of text, chats, preference pairs or prompts.",
            show_default=False,
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to start from.")] = None,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The recipe file to write.")] = Path("mine.yaml"),
) -> None:
    """Write a commented recipe, with each of your files in the stage that can use it."""
    write_starter(files or [], model, to)


@app.command()
def clean(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The run folder to clean.", show_default=False)
    ] = None,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also delete the checkpoints that a run could resume from.")
    ] = False,
    cache: Annotated[
        bool, typer.Option("--cache", help="Delete the cache of prepared data that all runs share.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """Show the replaced results and abandoned checkpoints of a run, and offer to delete them."""
    clean_up(folder, unfinished=unfinished, cache=cache, yes=yes)
