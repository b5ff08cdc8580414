"""`trueup inspect MODEL --prompt TEXT`: one prompt, token by token."""

import json
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from trueup.configs.errors import UserError
from trueup.configs.schema import ALIGNING
from trueup.pipeline.run.models import find_policy, manifest_of, open_policy, request_for, start_of
from trueup.stages.engine.runtime.console import console, printable

ANSWER_TOKENS = 32
MAX_PROMPT_TOKENS = 512  # every head's weights are held at once, and they grow with its square
_SHADES = " ·░▒▓█"


def take_look(folder: Path, prompt: str) -> dict[str, Any]:
    """The likeliest answer. That of an aligned model comes with each token's log-ratio to the SFT model."""
    import numpy as np

    from trueup.pipeline.inspect.token_trace import answer_logprobs, look_inside

    network = open_policy(folder, "fp32")
    request = request_for(network, [{"role": "user", "content": prompt}], 0.0, ANSWER_TOKENS, 0)
    if len(request.prompt) > MAX_PROMPT_TOKENS:
        raise UserError(f"The prompt takes {len(request.prompt):,} tokens. Give up to {MAX_PROMPT_TOKENS}.")
    look = {"prompt": prompt, **look_inside(network, request), "log_ratios": None}
    del network, request
    if (manifest_of(folder) or {}).get("stage") in ALIGNING and (start := start_of(folder)):
        before = answer_logprobs(
            open_policy(start, "fp32"), np.array(look["ids"], np.int32), look["prompt_tokens"]
        )
        look["log_ratios"] = [own - other for own, other in zip(look["logprobs"], before, strict=True)]
    return look


def print_look(name: str, prompt: str, layer: int | None, head: int | None, as_json: bool) -> None:
    look = take_look(find_policy(name), prompt)
    from trueup.pipeline.inspect.token_trace import attention_weights

    weights = attention_weights(look["attention"]) if look["attention"] else None
    for title, wanted, axis in (("layer", layer, 0), ("head", head, 1)):
        if wanted is not None and wanted >= (count := 0 if weights is None else weights.shape[axis]):
            raise UserError(
                f"--{title} {wanted}, but the model has {count}, counted from 0. Give a lower one."
            )
    if as_json:
        if weights is not None:
            look["attention"]["weights"] = weights.round(3).tolist()
        print(json.dumps(look, ensure_ascii=False))
        return

    screen, asked = console(), look["prompt_tokens"]
    tokens = list(map(visible, look["tokens"]))
    screen.print(f"The prompt's {asked} tokens", style="bold")
    screen.print(" ".join(tokens[:asked]), overflow="fold")
    screen.print("\nThe likeliest answer", style="bold")
    ratios = look["log_ratios"]
    table = Table("token", "chance", *(["vs SFT"] if ratios else []), "runners-up", box=None, pad_edge=False)
    for index, ((_, chance), *others) in enumerate(look["next"]):
        rest = "  ".join(f"{visible(text)} {own:.0%}" for text, own in others[:4] if own >= 0.005)
        ratio = [f"{ratios[index]:+.2f}"] if ratios else []
        table.add_row(tokens[asked + index], f"{chance:.0%}", *ratio, rest)
    screen.print(table)
    if ratios:
        screen.print(f"vs SFT is the log-ratio of the two models' chances. In all: {sum(ratios):+.2f} nats.")
    if weights is not None:
        _print_attention(weights, [tokens[place] for place in look["attention"]["places"]], layer, head)


def visible(token: str) -> str:
    return printable(token).replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")


def _print_attention(weights: Any, tokens: list[str], layer: int | None, head: int | None) -> None:
    screen = console()
    chosen = weights[slice(None) if layer is None else [layer]][:, slice(None) if head is None else [head]]
    which = (
        f"all {title}s" if own is None else f"{title} {own}"
        for title, own in (("layer", layer), ("head", head))
    )
    screen.print(f"\nAttention of each token to those before it: {', '.join(which)}", style="bold")
    for token, row in zip(tokens, chosen.mean((0, 1)), strict=True):
        label = Text(token)
        label.truncate(14, overflow="ellipsis", pad=True)
        screen.print(
            label + " " + "".join(_SHADES[round((len(_SHADES) - 1) * own**0.5)] for own in row).rstrip()
        )
    screen.print(f"--layer 0 to {len(weights) - 1} and --head 0 to {weights.shape[1] - 1} pick one.")
