"""The commands that look at a run, a model or data."""

from pathlib import Path
from typing import Annotated

import typer

from trueup.configs.errors import UserError
from trueup.pipeline.cli.options import Examples, Json, Shots

app = typer.Typer()


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(help="A run, a stage, a checkpoint or a Hugging Face folder.")],
    other: Annotated[
        Path | None, typer.Argument(help="Show what differs in this one.", show_default=False)
    ] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Check the hashes of large files too.")] = False,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Show this prompt's tokens, chances and attention.")
    ] = None,
    layer: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Whose attention.  [default: all]")
    ] = None,
    head: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Whose attention.  [default: all]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the status, lineage, data, curves and results of a run or a model, or look at one prompt in it."""
    if (other and prompt is not None) or (prompt is None and (layer, head) != (None, None)):
        raise UserError("--prompt looks into one model, and --layer and --head go with it.")
    if prompt is not None:
        from trueup.pipeline.inspect.token_view import print_look

        return print_look(path, prompt, layer, head, as_json)
    from trueup.pipeline.inspect.show import inspect_pair, inspect_path

    return inspect_pair(Path(path), other, as_json) if other else inspect_path(Path(path), as_json, verify)


@app.command()
def compare(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Any number of times.  [default: held-out ones]")
    ] = None,
    scorer: Annotated[
        str | None, typer.Option(metavar="NAME", help="[default: the run's reward model]")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 96,
    as_json: Json = False,
) -> None:
    """Let the pretrained, SFT and aligned models answer the same prompts, side by side."""
    from trueup.pipeline.inspect.compare import compare_models

    compare_models(folder, prompt or [], scorer, temperature, max_new_tokens, as_json)


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR ...", help="One run, or several to compare.")],
    to: Annotated[
        Path | None, typer.Option(metavar="FILE", help="[default: report.html, in DIR if it is one]")
    ] = None,
) -> None:
    """Write one HTML file that opens offline. Every run ends by writing its own."""
    from trueup.pipeline.report.page import write_report
    from trueup.stages.engine.runtime.console import printable

    print(printable(str(write_report(folders, to))))


@app.command()
def score(
    scorer: Annotated[
        str, typer.Argument(help="A run or model folder, a hub name, file.py:function or chat:MODEL.")
    ],
    data: Annotated[str, typer.Option(metavar="FILE", help="Chats or preference pairs: any source.")],
    as_json: Json = False,
) -> None:
    """Score each answer in a file: a line for each record, with two scores for a pair."""
    from trueup.pipeline.inference.score import score_file

    score_file(scorer, data, as_json)


@app.command("eval")
def evaluate(
    model: Annotated[str, typer.Argument(help="A run folder (its last policy), a stage or a hub name.")],
    task: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="perplexity, lambada, multiple-choice, labels, translation, summary or answer.",
        ),
    ],
    data: Annotated[str, typer.Option(metavar="FILE", help="The text or the problems: any source.")],
    train: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Text for the Markov chains.  [default: they learn as they go]"),
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Of a window.  [default: what the model knows, up to 2,048]"),
    ] = None,
    examples: Examples = None,
    shots: Shots = None,
    as_json: Json = False,
) -> None:
    """Measure a model's perplexity, or how well it does a task."""
    from trueup.pipeline.inference.evaluate import evaluate

    evaluate(
        model, task, data, train=train, max_length=max_length, examples=examples, shots=shots, as_json=as_json
    )


data_app = typer.Typer(
    help="Look at data before training on it.", no_args_is_help=True, rich_markup_mode=None
)

app.add_typer(data_app, name="data")


@data_app.command()
def check(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE ... [key=value ...]",
            help="Files, folders, globs or hub datasets, then keys such as columns or encoding.",
        ),
    ],
    kind: Annotated[
        str,
        typer.Option(metavar="text|sft|preference|prompts|finetune|translate", help="What the data is for."),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose tokenizer and template to use.")
    ] = None,
    max_length: Annotated[int | None, typer.Option(metavar="N", help="Tokens per sequence.")] = None,
    as_json: Json = False,
) -> None:
    """Show the layout, what is dropped or cut, and what a model will see."""
    from trueup.pipeline.preflight.check import check_files

    check_files(arguments, kind, {"model": model, "max_length": max_length}, as_json)
