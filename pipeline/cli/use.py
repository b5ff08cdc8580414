"""The commands that use a model: `chat`, `predict`, `serve` and `export`."""

from pathlib import Path
from typing import Annotated

import typer

from trueup.pipeline.cli.options import Examples, Shots
lazy from trueup.pipeline.export.export import export_model
lazy from trueup.pipeline.inference.chat import ChatOptions, run_chat
lazy from trueup.pipeline.inference.predict import print_predictions
lazy from trueup.pipeline.serving.server import run_server

app = typer.Typer()

ModelName = Annotated[
    str,
    typer.Argument(
        help="The model: a run folder, a stage or other model folder, or a hub name. "
        "A run folder stands for its newest model."
    ),
]
Temperature = Annotated[
    float, typer.Option(min=0, help="The sampling temperature. Use 0 for greedy decoding.")
]
MaxNewTokens = Annotated[int, typer.Option(min=1, help="End an answer after this many tokens.")]


@app.command()
def chat(
    model: ModelName,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Answer this one message and exit.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Begin the conversation with this system prompt.")
    ] = None,
    temperature: Temperature = 0.7,
    top_p: Annotated[
        float,
        typer.Option(min=0, max=1, help="Sample from the likeliest tokens that add up to this probability."),
    ] = 1.0,
    top_k: Annotated[
        int, typer.Option(min=0, help="Sample from this many of the likeliest tokens. Use 0 for no limit.")
    ] = 0,
    seed: Annotated[
        int | None, typer.Option(help="Seed the sampling, so that answers can be repeated.")
    ] = None,
    max_new_tokens: MaxNewTokens = 256,
    best_of: Annotated[
        int,
        typer.Option(
            min=1, max=1024, metavar="N", help="Sample N answers and show the one that scores best."
        ),
    ] = 1,
    scorer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Use this scorer for --best-of.  [default: the run's reward model]"
        ),
    ] = None,
) -> None:
    """Chat with a model in the terminal."""
    options = ChatOptions(
        system_prompt=system,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        max_new_tokens=max_new_tokens,
        best_of=best_of,
        scorer=scorer,
    )
    run_chat(model, prompt, options)


@app.command()
def predict(
    model: Annotated[
        str, typer.Argument(help="The model: a run folder, a stage or other model folder, or a hub name.")
    ],
    texts: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TEXT ...]",
            help="One input: a text, a pair of texts, or a question and its choices. "
            "Without it, each line of standard input is an input, with tabs between its texts.",
            show_default=False,
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The task is labels, translation, summary or answer.  "
            "[default: the task that the model was trained for]",
        ),
    ] = None,
    examples: Examples = None,
    shots: Shots = None,
) -> None:
    """Label, translate, summarise or answer texts.

    A model from 'finetune' or 'translate' does the task that it was trained for. Any other model gets a
    zero-shot or few-shot prompt, as GPT-2 did.
    """
    print_predictions(model, texts or [], task, examples, shots)


@app.command()
def serve(
    model: Annotated[
        str,
        typer.Argument(
            help="What to serve: a run folder, a model folder or a hub name. A run offers all its models."
        ),
    ],
    host: Annotated[
        str,
        typer.Option(
            metavar="H", help="Listen on this address. Any but a loopback address needs an API key."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="Listen on this port. Use 0 for any free port.")
    ] = 8000,
    prompts: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Label answers to these prompts.  [default: the run's prompts]"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Keep judgements in this run folder, if the model is not in one.  [default: runs/default]",
        ),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="TRUEUP_API_KEY", metavar="KEY", help="Require clients to send this key."),
    ] = None,
) -> None:
    """Serve an OpenAI-compatible API, and pages to chat and label."""
    run_server(model, host, port, prompts, out, api_key)


@app.command()
def export(
    model: ModelName,
    export_format: Annotated[
        str,
        typer.Option(
            "--format", metavar="hf|gguf", help="Use hf for transformers, or gguf for llama.cpp and Ollama."
        ),
    ],
    to: Annotated[
        Path, typer.Option(metavar="PATH", help="Write to this new folder, or to this new .gguf file.")
    ],
    gguf_type: Annotated[
        str | None,
        typer.Option(
            "--type", metavar="f16|q8_0", help="Store a GGUF's weights as this type.  [default: f16]"
        ),
    ] = None,
) -> None:
    """Export a model for transformers, llama.cpp or Ollama."""
    export_model(model, export_format, to, gguf_type)
