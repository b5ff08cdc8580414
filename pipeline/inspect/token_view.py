"""`trueup inspect MODEL --prompt TEXT`: print a model's answer to one prompt, token by token."""

import json
from typing import Any

from rich.table import Table
from rich.text import Text

from trueup.configs.errors import UserError
from trueup.pipeline.run.models import find_policy
from trueup.stages.engine.runtime.console import console, printable
lazy from trueup.pipeline.inspect.token_trace import Trace, decode_attention, trace_prompt

MAX_RUNNERS_UP = 4
MIN_RUNNER_UP_PROBABILITY = 0.005  # Anything lower would be printed as 0%.
TOKEN_COLUMN_WIDTH = 14
_SHADES = " ·░▒▓█"


def print_trace(name: str, prompt: str, layer: int | None, head: int | None, as_json: bool) -> None:
    """Print the trace of a prompt. Attention is averaged over the layers or heads unless one is chosen."""
    folder = find_policy(name)
    trace = trace_prompt(folder, prompt)
    weights = decode_attention(trace["attention"]) if trace["attention"] else None
    layer_count, head_count = (0, 0) if weights is None else weights.shape[:2]
    _check_index("layer", layer, layer_count)
    _check_index("head", head, head_count)
    if as_json:
        if weights is not None:
            trace["attention"]["weights"] = weights.round(3).tolist()
        print(json.dumps(trace, ensure_ascii=False))
        return

    screen = console()
    tokens = list(map(visible_token, trace["tokens"]))
    prompt_length = trace["prompt_tokens"]
    screen.print(f"The prompt's {prompt_length} tokens", style="bold")
    screen.print(" ".join(tokens[:prompt_length]), overflow="fold")
    screen.print("\nThe greedy answer", style="bold")
    screen.print(_answer_table(trace, tokens[prompt_length:]))
    if trace["log_ratios"]:
        total = sum(trace["log_ratios"])
        screen.print(f"vs SFT is the log-ratio to the SFT model. Its sum is {total:+.2f} nats.")
    if weights is not None:
        attended = [tokens[position] for position in trace["attention"]["places"]]
        _print_attention(weights, attended, layer, head)


def visible_token(text: str) -> str:
    """Replace a token's whitespace and control characters with symbols that can be seen."""
    return printable(text).replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")


def _check_index(option: str, index: int | None, count: int) -> None:
    if index is not None and index >= count:
        raise UserError(
            f"--{option} {index} is out of range: the model has {count}, counted from 0. Give a lower one."
        )


def _answer_table(trace: Trace, answer_tokens: list[str]) -> Table:
    log_ratios = trace["log_ratios"]
    table = Table("token", "probability", box=None, pad_edge=False)
    if log_ratios:
        table.add_column("vs SFT")
    table.add_column("runners-up")
    for index, top_tokens in enumerate(trace["next"]):
        _, greedy_probability = top_tokens[0]
        row = [answer_tokens[index], f"{greedy_probability:.0%}"]
        if log_ratios:
            row.append(f"{log_ratios[index]:+.2f}")
        runners_up = [
            f"{visible_token(text)} {probability:.0%}"
            for text, probability in top_tokens[1 : 1 + MAX_RUNNERS_UP]
            if probability >= MIN_RUNNER_UP_PROBABILITY
        ]
        table.add_row(*row, "  ".join(runners_up))
    return table


def _print_attention(weights: Any, tokens: list[str], layer: int | None, head: int | None) -> None:
    """Print (layers, heads, queries, keys) weights as a heat map with a row for each query token."""
    layer_count, head_count = weights.shape[:2]
    layer_title = "all layers"
    head_title = "all heads"
    if layer is not None:
        weights = weights[[layer]]
        layer_title = f"layer {layer}"
    if head is not None:
        weights = weights[:, [head]]
        head_title = f"head {head}"

    screen = console()
    screen.print(f"\nAttention of each token to those before it: {layer_title}, {head_title}", style="bold")
    for token, row in zip(tokens, weights.mean((0, 1)), strict=True):
        label = Text(token)
        label.truncate(TOKEN_COLUMN_WIDTH, overflow="ellipsis", pad=True)
        screen.print(label + " " + "".join(map(_shade, row)).rstrip())
    screen.print(f"Pick one with --layer 0 to {layer_count - 1} and --head 0 to {head_count - 1}.")


def _shade(weight: float) -> str:
    """Most weights are small, so the square root is taken to keep them visible."""
    return _SHADES[round((len(_SHADES) - 1) * weight**0.5)]
