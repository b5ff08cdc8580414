"""The commands that put a model to use."""

from pathlib import Path
from typing import Annotated

import typer

from trueup.pipeline.cli.options import Examples, Shots

app = typer.Typer()


@app.command()
def chat(
    model: Annotated[
        str, typer.Argument(help="A run folder (its last policy), a stage folder or a hub name.")
    ],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this and leave.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system prompt.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.7,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Sample within this share of the chances.")
    ] = 1.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample among so many tokens; 0 is all.")] = 0,
    seed: Annotated[int | None, typer.Option(help="For the same answers again.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    best_of: Annotated[
        int, typer.Option(min=1, max=1024, metavar="N", help="Sample N answers and show the best-scored.")
    ] = 1,
    scorer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Who picks it.  [default: the run's reward model]")
    ] = None,
) -> None:
    """Talk to a model."""
    from trueup.pipeline.inference.chat import Options, chat

    chat(model, prompt, Options(system, temperature, top_p, top_k, seed, max_new_tokens, best_of), scorer)


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A run folder, a stage or a hub name.")],
    texts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TEXT ...]",
            help="A text, a pair, or a question and choices.  [default: lines of input, with tabs between]",
            show_default=False,
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="labels, translation, summary or answer.  [default: its own]"),
    ] = None,
    examples: Examples = None,
    shots: Shots = None,
) -> None:
    """Translate or label texts with a model trained for it, or prompt any other as GPT-2 was."""
    from trueup.pipeline.inference.predict import predict

    predict(model, texts or [], task, examples, shots)


@app.command()
def serve(
    model: Annotated[
        str, typer.Argument(help="A run folder (all its models), a model folder or a hub name.")
    ],
    host: Annotated[str, typer.Option(metavar="H", help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    prompts: Annotated[
        str | None, typer.Option(metavar="FILE", help="To label.  [default: the run's]")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For judgements on a model in no run.  [default: runs/default]"),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="TRUEUP_API_KEY", metavar="KEY", help="What clients must send.")
    ] = None,
) -> None:
    """Serve an OpenAI-compatible API, and pages to chat, compare and label."""
    from trueup.pipeline.serving.server import serve

    serve(model, host, port, prompts, out, api_key)


@app.command()
def export(
    model: Annotated[str, typer.Argument(help="A run folder (its last policy), a stage or a hub name.")],
    form: Annotated[
        str, typer.Option("--format", metavar="hf|gguf", help="For transformers, or llama.cpp and Ollama.")
    ],
    to: Annotated[Path, typer.Option(metavar="PATH", help="A new folder, or a new .gguf file.")],
    kind: Annotated[
        str | None, typer.Option("--type", metavar="f16|q8_0", help="Of a GGUF.  [default: f16]")
    ] = None,
) -> None:
    """Write a model in a form to hand on."""
    from trueup.pipeline.export.export import export_model

    export_model(model, form, to, kind)
