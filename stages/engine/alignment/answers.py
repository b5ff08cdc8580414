"""Sampling answers to prompts, scoring them, and the statistics of answers that need no scorer."""

import itertools
import math
import unicodedata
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
from trueup.data.sentences import repeats_sentence
from trueup.data.types import with_answer
from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import progress
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.base import Group, PartScores, Scorer

type Floats = NDArray[np.float64]


class Answer(TypedDict):
    """A finished and decoded `Completion`. It is a dict because checkpoints store answers as JSON."""

    text: str
    tokens: list[int]
    stopped: bool  # whether the model ended the answer before the token limit


def sample_completions(
    job: Job,
    network: Network,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    temperature: float,
    title: str = "",
) -> list[Completion]:
    """One completion for each prompt, with a progress bar if there is a title.

    The seed depends only on the prompt's position, so two models are compared on the same random numbers.
    """
    if not prompts:
        return []
    requests = [
        Request(prompt.ids, max_new_tokens, temperature, seed=f"{job.recipe.seed} answer {index}")
        for index, prompt in enumerate(prompts)
    ]
    requests_per_process = math.ceil(len(requests) / job.accelerator.num_processes)
    with progress(title, requests_per_process) if title else nullcontext() as advance:
        generate = partial(Sampler(network).generate, advance=advance)
        return map_across_ranks(job.accelerator, generate, requests)


def as_answers(network: Network, completions: Sequence[Completion]) -> list[Answer]:
    decode = network.codec.decode
    return [Answer(text=decode(c.tokens), tokens=c.tokens, stopped=c.stopped) for c in completions]


def score_locally(scorer: Scorer, work: Sequence[tuple[Prompt, Sequence[Answer]]]) -> list[list[PartScores]]:
    """The scores of each prompt's answers by each of the scorer's parts, computed in this process alone."""
    groups = []
    for prompt, answers in work:
        conversations = [with_answer(prompt.original, answer["text"]) for answer in answers]
        groups.append(Group(conversations, prompt.record, [answer["tokens"] for answer in answers]))
    # A user's function may draw random numbers, and must draw the same ones after a resume.
    seed = xxhash.xxh32_intdigest(ascii([group.conversations for group in groups]).encode())
    with torch.random.fork_rng(devices=[]):
        set_seed(seed)
        return scorer.score_parts(groups)


def score_answers(job: Job, scorer: Scorer, prompts: Sequence[Prompt], *sets: Sequence[Answer]) -> Floats:
    """(sets, prompts) scores, where each set has one answer to each prompt. The processes share the work."""
    work = [(prompt, answers) for prompt, *answers in zip(prompts, *sets, strict=True)]
    by_prompt = map_across_ranks(job.accelerator, partial(score_locally, scorer), work)
    scores = [scorer.total(part_scores) for answers in by_prompt for part_scores in answers]
    return np.array(scores).reshape(-1, len(sets)).T


def answer_statistics(answers: Sequence[Answer]) -> dict[str, Floats]:
    """A value of each statistic for each answer. `repetition` is the share of its bigrams that repeat."""
    return {
        "length": np.array([len(answer["tokens"]) for answer in answers], float),
        "stop_rate": np.array([answer["stopped"] for answer in answers], float),
        "repetition": np.array([_repetition(answer["tokens"]) for answer in answers]),
        "repeated_sentence": np.array([repeats_sentence(answer["text"]) for answer in answers], float),
        "silence": np.array([_says_nothing(answer["text"]) for answer in answers], float),
    }


def diversity(answers: Sequence[Answer]) -> float:
    """The share of distinct token bigrams over all the answers, or distinct-2 (Li et al., 2016)."""
    bigrams = [bigram for answer in answers for bigram in itertools.pairwise(answer["tokens"])]
    return len(set(bigrams)) / max(len(bigrams), 1)


def describe(answers: Sequence[Answer]) -> dict[str, float]:
    """The mean of each of the answers' statistics, and their diversity."""
    means = {name: float(values.mean()) for name, values in answer_statistics(answers).items()}
    return means | {"diversity": diversity(answers)}


def _says_nothing(text: str) -> bool:
    """Whether the text has no letter, digit or symbol, but at most spaces and punctuation."""
    return not any(unicodedata.category(character)[0] in "LNS" for character in text)


def _repetition(tokens: list[int]) -> float:
    bigrams = list(itertools.pairwise(tokens))
    return 1 - len(set(bigrams)) / len(bigrams) if bigrams else 0.0
