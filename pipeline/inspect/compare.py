"""`trueup compare`: let each policy of a run answer the same prompts, and score the answers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from trueup.configs.errors import UserError
from trueup.configs.stage_specs import ALIGNING
from trueup.data.types import Conversation, with_answer
from trueup.pipeline.inference.score import scorer_terms
from trueup.pipeline.run.models import models_of, open_policy, request_for
from trueup.pipeline.run.run_folder import Manifest, finished_stages, policy_stages
from trueup.stages.engine.runtime.console import console, printable
from trueup.stages.engine.scorers.base import Group, Scorer
from trueup.stages.engine.scorers.loading import open_scorer
lazy from trueup.stages.engine.generation.sampler import Sampler

DEFAULT_PROMPT_COUNT = 3
MIN_COLUMN_WIDTH = 24

ScoredAnswers = dict[str, dict[str, Any]]  # Each model's name maps to its answer's "text" and "score".


def print_comparison(
    run: Path,
    prompts: list[str],
    scorer_name: str | None,
    temperature: float,
    max_new_tokens: int,
    as_json: bool,
) -> None:
    finished = finished_stages(run)
    if not policy_stages(finished):
        raise UserError(
            f"{run} has no model that writes text. Give a run that has finished a stage with one."
        )
    folders = {name: model.folder for name, model in models_of(run).items()}
    prompts = prompts or _held_out_prompts(finished)[:DEFAULT_PROMPT_COUNT]
    if not prompts:
        raise UserError(f"{run} has no held-out prompts on record yet. Give --prompt TEXT.")
    # The default is the reward model and never the recipe's scorer, which may be someone else's code.
    if not scorer_name and "reward" in finished:
        scorer_name = str(run)
    scorer = open_scorer(scorer_terms(scorer_name)) if scorer_name else None

    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    texts_by_model = {
        name: _sample_answers(folder, conversations, temperature, max_new_tokens)
        for name, folder in folders.items()
    }
    comparisons: list[dict[str, Any]] = []
    for index, prompt in enumerate(prompts):
        texts = {name: model_texts[index] for name, model_texts in texts_by_model.items()}
        comparisons.append({"prompt": prompt, "answers": _score(scorer, conversations[index], texts)})

    if as_json:
        print(json.dumps({"comparisons": comparisons}, ensure_ascii=False))
        return
    screen = console()
    for index, comparison in enumerate(comparisons):
        if index:
            screen.print()
        screen.print(printable(comparison["prompt"]), style="bold")
        screen.print(_answer_table(comparison["answers"]))


def _held_out_prompts(finished: dict[str, Manifest]) -> list[str]:
    """Return the distinct prompts among the samples of the aligning stages' final evaluations."""
    prompts = []
    for stage, manifest in finished.items():
        if stage in ALIGNING:
            prompts += [sample["prompt"] for sample in manifest["metrics"]["samples"]]
    return list(dict.fromkeys(prompts))


def _sample_answers(
    folder: Path, conversations: list[Conversation], temperature: float, max_new_tokens: int
) -> list[str]:
    network = open_policy(folder)
    # Every model gets the same seeds, so that their answers differ only because the models do.
    requests = [
        request_for(network, turns, temperature, max_new_tokens, seed)
        for seed, turns in enumerate(conversations)
    ]
    return [network.codec.decode(completion.tokens) for completion in Sampler(network).generate(requests)]


def _score(scorer: Scorer | None, prompt: Conversation, texts: dict[str, str]) -> ScoredAnswers:
    scores: Sequence[float | None] = [None] * len(texts)
    if scorer:
        (scores,) = scorer([Group([with_answer(prompt, text) for text in texts.values()])])
    return {name: {"text": texts[name], "score": score} for name, score in zip(texts, scores, strict=True)}


def _answer_table(answers: ScoredAnswers) -> Table:
    """Give each model a column if the terminal is wide enough, and otherwise a row."""
    titles = [
        name if answer["score"] is None else f"{name}, reward {answer['score']:+.2f}"
        for name, answer in answers.items()
    ]
    texts = [printable(answer["text"].strip()) for answer in answers.values()]
    fits_in_columns = console().width // len(answers) >= MIN_COLUMN_WIDTH
    table = Table(box=box.SQUARE, show_header=fits_in_columns, show_lines=True, expand=True)
    if fits_in_columns:
        for title in titles:
            table.add_column(title, overflow="fold", ratio=1)
        table.add_row(*texts)
    else:
        table.add_column(overflow="fold")
        table.add_column(overflow="fold", ratio=1)
        for title, text in zip(titles, texts, strict=True):
            table.add_row(title, text)
    return table
