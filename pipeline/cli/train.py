"""The commands that make or tidy a run."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

app = typer.Typer()

STAGE_HELP = {
    "pretrain": "Train a tokenizer and a new model on text, or continue a given model.",
    "sft": "Teach the model to answer as in example chats.",
    "label": "Sample answers and let a scorer rank them into preference pairs.",
    "reward": "Train a reward model on preference pairs.",
    "ppo": "Optimise the model for a reward, and compare it with the SFT model.",
    "dpo": "Align the model on preference pairs directly, with the same verdict as PPO.",
    "grpo": "Optimise the model for a reward without a critic, with the same verdict as PPO.",
    "finetune": "Give the model a head for one task with labels, as GPT-1 did.",
    "translate": "Train an encoder-decoder to translate. 'trueup predict' then uses it.",
}

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [key=value ...]",
        help="A YAML file or a built-in name, then settings. By default, the recipe saved in --out.",
        show_default=False,
    ),
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder.  [default: runs/<recipe name>]")
]
Processes = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Share the work among N processes, one for each GPU.")
]


class CommandWithKeys(TyperCommand):
    """A command whose help lists the keys that apply to it."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from trueup.configs.schema import describe_keys

        rows = [
            (f"{key}={'null' if default is None else str(default).lower()}", meaning)
            for key, (default, meaning) in describe_keys().items()
            if self.name == "run" or key.rpartition(".")[0] in ("", "lora", self.name)
        ]
        with formatter.section("Keys and defaults (after the semicolon: what null means)"):
            formatter.write_dl(rows)


@app.command(cls=CommandWithKeys)
def run(
    arguments: Arguments = None,
    out: Out = None,
    other: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Reuse that run's recipe and matching stages."),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="STAGE", help="Stop after this stage.")] = None,
    processes: Processes = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the inputs, and estimate time, memory and disk.")
    ] = False,
) -> None:
    """Run every stage that is not up to date. On its own, the demo."""
    from trueup.pipeline.execution.launcher import become
    from trueup.pipeline.execution.runner import run_chain
    from trueup.pipeline.run.resolve import resolve, without_overrides
    from trueup.pipeline.run.summary import print_summary

    arguments = arguments or ([] if out or other else ["demo"])
    recipe, folder = resolve(arguments, out, other)
    base = without_overrides(arguments, folder, other)
    if not dry_run:
        become(processes)
    run_chain(recipe, folder, other=other, until=until, dry=dry_run, base=base)
    if not dry_run:
        print_summary(folder)


def stage(
    context: typer.Context, arguments: Arguments = None, out: Out = None, processes: Processes = None
) -> None:
    from trueup.pipeline.execution.launcher import become
    from trueup.pipeline.execution.runner import run_stage
    from trueup.pipeline.run.resolve import resolve, without_overrides
    from trueup.pipeline.run.summary import print_summary

    recipe, folder = resolve(arguments or [], out)
    base = without_overrides(arguments or [], folder)
    become(processes)
    run_stage(recipe, folder, str(context.info_name), base)
    print_summary(folder)


for _name, _help in STAGE_HELP.items():
    app.command(_name, cls=CommandWithKeys, help=_help)(stage)


@app.command()
def init(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE ...]", help="Text, chats, pairs or prompts.", show_default=False),
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model to start from.")] = None,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The recipe to write.")] = Path("mine.yaml"),
) -> None:
    """Write a commented recipe, with each of your files in the stage that can use it."""
    from trueup.pipeline.execution.init import write_starter

    write_starter(files or [], model, to)


@app.command()
def clean(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="A run folder.", show_default=False)
    ] = None,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Also the checkpoints that a run could go on from.")
    ] = False,
    cache: Annotated[bool, typer.Option("--cache", help="The prepared data that all runs share.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Delete without asking.")] = False,
) -> None:
    """Show the replaced results and abandoned checkpoints of a run, and offer to delete them."""
    from trueup.pipeline.execution.clean import clean

    clean(folder, unfinished=unfinished, cache=cache, yes=yes)
