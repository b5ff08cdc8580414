"""`trueup compare`: the same prompts answered by each model of a run, with their scores."""

import json
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from trueup.configs.errors import UserError
from trueup.configs.schema import ALIGNING
from trueup.data.types import with_answer
from trueup.pipeline.inference.score import named_scorer
from trueup.pipeline.run.models import models_of, open_policy, request_for
from trueup.pipeline.run.run_folder import finished_stages, policy_stages
from trueup.stages.engine.runtime.console import console, printable
from trueup.stages.engine.scorers.base import Group, open_scorer

PROMPTS_SHOWN, NARROWEST_COLUMN = 3, 24


def compare_models(
    run: Path, prompts: list[str], scorer: str | None, temperature: float, max_new_tokens: int, as_json: bool
) -> None:
    finished = finished_stages(run)
    if not policy_stages(finished):
        raise UserError(
            f"{run} has no model that writes text. Give a run that has finished a stage with one."
        )
    models = {name: model.folder for name, model in models_of(run).items()}
    samples = (
        s["prompt"] for stage in ALIGNING if stage in finished for s in finished[stage]["metrics"]["samples"]
    )
    if not (prompts := prompts or list(dict.fromkeys(samples))[:PROMPTS_SHOWN]):
        raise UserError(f"{run} has no held-out prompts on record yet. Give --prompt TEXT.")
    # Never the recipe's own scorer unasked: it may be someone else's code.
    scorer = scorer or (str(run) if "reward" in finished else None)
    scoring = open_scorer(named_scorer(scorer)) if scorer else None

    asked = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts = {name: _answers(folder, asked, temperature, max_new_tokens) for name, folder in models.items()}
    results: list[dict[str, Any]] = []
    for index, turns in enumerate(asked):
        own = [answers[index] for answers in texts.values()]
        scores: Any = (
            scoring([Group([with_answer(turns, text) for text in own])])[0] if scoring else [None] * len(own)
        )
        answers = {
            name: {"text": text, "score": score}
            for name, text, score in zip(models, own, scores, strict=True)
        }
        results.append({"prompt": prompts[index], "answers": answers})
    if as_json:
        print(json.dumps({"comparisons": results}, ensure_ascii=False))
        return
    for number, result in enumerate(results):
        console().print(printable("\n" * bool(number) + result["prompt"]), style="bold")
        console().print(_side_by_side(result["answers"]))


def _answers(folder: Path, asked: list[Any], temperature: float, max_new_tokens: int) -> list[str]:
    from trueup.stages.engine.generation.sampler import Sampler

    network = open_policy(folder)
    # Every model draws the same random numbers, so what differs is the model.
    requests = [
        request_for(network, turns, temperature, max_new_tokens, seed) for seed, turns in enumerate(asked)
    ]
    return [network.codec.decode(reply.tokens) for reply in Sampler(network).generate(requests)]


def _side_by_side(answers: dict[str, Any]) -> Table:
    """In columns while they fit, and else in rows."""
    titles = [
        name if own["score"] is None else f"{name}, reward {own['score']:+.2f}"
        for name, own in answers.items()
    ]
    texts = [printable(own["text"].strip()) for own in answers.values()]
    wide = console().width // len(answers) >= NARROWEST_COLUMN
    table = Table(box=box.SQUARE, show_header=wide, show_lines=True, expand=True)
    for title in titles if wide else ("", ""):
        table.add_column(title, overflow="fold", ratio=1 if wide or table.columns else None)
    for row in [texts] if wide else zip(titles, texts, strict=True):
        table.add_row(*row)
    return table
