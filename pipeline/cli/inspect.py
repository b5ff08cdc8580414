"""The commands that examine runs, models and data, such as `inspect`, `report` and `eval`."""

from pathlib import Path
from typing import Annotated

import typer

from trueup.configs.errors import UserError
from trueup.pipeline.cli.options import Examples, Json, Shots
from trueup.pipeline.cli.use import MaxNewTokens, ModelName, Temperature
lazy from trueup.pipeline.inference.evaluate import print_evaluation
lazy from trueup.pipeline.inference.score import score_file
lazy from trueup.pipeline.inspect.compare import print_comparison
lazy from trueup.pipeline.inspect.show import print_differences, print_status
lazy from trueup.pipeline.inspect.token_view import print_trace
lazy from trueup.pipeline.preflight.check import check_files
lazy from trueup.pipeline.report.page import write_report
lazy from trueup.stages.engine.runtime.console import printable

app = typer.Typer()


@app.command()
def inspect(
    path: Annotated[
        str, typer.Argument(help="The folder to inspect: a run, a stage, a checkpoint or any model.")
    ],
    other: Annotated[
        Path | None,
        typer.Argument(help="Give a second folder to see only how the two differ.", show_default=False),
    ] = None,
    verify: Annotated[bool, typer.Option("--verify", help="Check the hashes of large files too.")] = False,
    prompt: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT",
            help="Show the model's answer to this prompt, with its token probabilities and attention.",
        ),
    ] = None,
    layer: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Show the attention of this layer.  [default: the mean of all]"
        ),
    ] = None,
    head: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Show the attention of this head.  [default: the mean of all]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the status, lineage and results of a run or a model."""
    if prompt is not None:
        if other:
            raise UserError("--prompt works on one model. Leave out the second folder.")
        print_trace(path, prompt, layer, head, as_json)
    elif layer is not None or head is not None:
        raise UserError("--layer and --head choose the attention to show for a prompt. Add --prompt TEXT.")
    elif other:
        print_differences(Path(path), other, as_json)
    else:
        print_status(Path(path), as_json, verify)


@app.command()
def compare(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The run folder whose models are compared.")],
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT",
            help="Answer this prompt. Repeat the option for more.  [default: held-out prompts]",
        ),
    ] = None,
    scorer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Score the answers with this scorer.  [default: the run's reward model]"
        ),
    ] = None,
    temperature: Temperature = 1.0,
    max_new_tokens: MaxNewTokens = 96,
    as_json: Json = False,
) -> None:
    """Let a run's models answer the same prompts, side by side."""
    print_comparison(folder, prompt or [], scorer, temperature, max_new_tokens, as_json)


@app.command()
def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR ...", help="Give one run folder, or several to compare them.")
    ],
    to: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write the report to this file.  "
            "[default: report.html in DIR, or in the current folder for several runs]",
        ),
    ] = None,
) -> None:
    """Write an HTML report that opens offline. Every run also writes one when it ends."""
    path = write_report(folders, to)
    print(printable(str(path)))


@app.command()
def score(
    scorer: Annotated[
        str,
        typer.Argument(
            help="The scorer: a run folder (its reward model), a model folder, a hub name, "
            "file.py:function or chat:MODEL."
        ),
    ],
    data: Annotated[
        str,
        typer.Option(
            metavar="FILE", help="Score the chats or preference pairs in this file, folder or hub dataset."
        ),
    ],
    as_json: Json = False,
) -> None:
    """Score each answer in a file. Each record gets a line, which for a pair has two scores."""
    score_file(scorer, data, as_json)


@app.command("eval")
def evaluate(
    model: ModelName,
    task: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="The task is perplexity, lambada, multiple-choice, labels, translation, summary or answer.",
        ),
    ],
    data: Annotated[str, typer.Option(metavar="FILE", help="Evaluate on this file, folder or hub dataset.")],
    train: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="For perplexity, train the Markov-chain baselines on this text. "
            "Without it, they learn from --data as they go through it.",
        ),
    ] = None,
    max_length: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="For perplexity, use a sliding window of this many tokens.  "
            "[default: the length that trueup pretrained the model at, or else its context, up to 2,048]",
        ),
    ] = None,
    examples: Examples = None,
    shots: Shots = None,
    as_json: Json = False,
) -> None:
    """Measure a model's perplexity, or how well it does a task."""
    print_evaluation(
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
            help="Give files, folders, globs or hub datasets, and then any keys for reading them, "
            "such as columns or encoding.",
        ),
    ],
    kind: Annotated[
        str,
        typer.Option(
            metavar="text|sft|preference|prompts|finetune|translate", help="Read the data as this kind."
        ),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Use this model's tokenizer and chat template.")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(metavar="N", help="Show what a limit of N tokens per sequence would cut.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the data's format, what is dropped or truncated, and what a model will see."""
    check_files(arguments, kind, {"model": model, "max_length": max_length}, as_json)
