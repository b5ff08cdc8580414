"""Sampling answers to prompts, scoring them, and what can be said of them without a scorer."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypedDict

import numpy as np
import torch
import xxhash
from accelerate.utils import set_seed
from numpy.typing import NDArray

from trueup.data.prompts import Prompt
from trueup.data.types import Tokens, with_answer
from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import progress
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.base import Group, Scorer


class Answer(TypedDict):
    """A reply in a form that a checkpoint can hold."""

    text: str
    tokens: list[int]
    stopped: bool


def sample_answers(
    job: Job,
    network: Network,
    prompts: Sequence[Prompt],
    new_tokens: int,
    temperature: float,
    title: str = "",
) -> list[Completion]:
    """An answer to each prompt, with a progress bar if there is a title. A run draws the same numbers."""
    if not prompts:
        return []
    requests = [
        Request(prompt.ids, new_tokens, temperature, f"{job.recipe.seed} answer {number}")
        for number, prompt in enumerate(prompts)
    ]
    own = -(-len(requests) // job.accelerator.num_processes)
    with progress(title, own) if title else nullcontext() as advance:
        return map_across_ranks(
            job.accelerator, partial(Sampler(network).generate, advance=advance), requests
        )


def as_answers(network: Network, replies: Sequence[Completion]) -> list[Answer]:
    return [Answer(text=network.codec.decode(r.tokens), tokens=r.tokens, stopped=r.stopped) for r in replies]


def whole_ids(reply: Completion) -> Tokens:
    return np.concatenate([reply.request.prompt, np.array(reply.tokens, np.int32)])


def score_texts(scorer: Scorer, work: Sequence[tuple[Prompt, Sequence[str]]]) -> list[list[float]]:
    """The scores of each prompt's answers, in this process."""
    groups = [Group([with_answer(p.original, text) for text in texts], p.record) for p, texts in work]
    # A user's function may draw random numbers, and must draw the same ones after a resume.
    with torch.random.fork_rng(devices=[]):
        set_seed(xxhash.xxh32_intdigest(ascii([group.conversations for group in groups]).encode()))
        return scorer(groups)


def score_answers(
    job: Job, scorer: Scorer, prompts: Sequence[Prompt], *sides: Sequence[Answer]
) -> NDArray[np.float64]:
    """(sides, prompts) scores, where each side has an answer to each prompt."""
    work = [
        (prompt, [answer["text"] for answer in own]) for prompt, *own in zip(prompts, *sides, strict=True)
    ]
    return (
        np.array(map_across_ranks(job.accelerator, partial(score_texts, scorer), work))
        .reshape(-1, len(sides))
        .T
    )


def traits(answers: Sequence[Answer]) -> dict[str, NDArray[np.float64]]:
    """Each answer's tokens, whether it ended, and the share of its pairs of tokens that are repeats."""
    pairs = [list(itertools.pairwise(answer["tokens"])) for answer in answers]
    return {
        "length": np.array([len(answer["tokens"]) for answer in answers], float),
        "stop_rate": np.array([answer["stopped"] for answer in answers], float),
        "repetition": np.array([1 - len(set(own)) / len(own) if own else 0.0 for own in pairs]),
    }


def diversity(answers: Sequence[Answer]) -> float:
    """The share of distinct ones among all the answers' pairs of tokens (Li et al., 2016)."""
    pairs = [pair for answer in answers for pair in itertools.pairwise(answer["tokens"])]
    return len(set(pairs)) / max(len(pairs), 1)


def describe(answers: Sequence[Answer]) -> dict[str, float]:
    return {name: float(own.mean()) for name, own in traits(answers).items()} | {
        "diversity": diversity(answers)
    }
