"""A model's answers to prompts, measured apart from the stage that made it."""

from pathlib import Path

import torch

from trueup.configs.scorers import terms_of
from trueup.data.prompts import Prompt
from trueup.data.types import with_answer
from trueup.stages.engine.alignment.answers import Answer, as_answers
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.generation.sampler import Request, Sampler
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.scorers.base import Group, open_scorer

CPU = torch.device("cpu")


def sample(
    folder: Path, reference: Reference, prompts: list[Prompt], new_tokens: int
) -> tuple[list[Answer], list[float]]:
    """An answer to each prompt at temperature 1, and each one's KL."""
    policy = load_policy(folder, CPU, "fp32")
    replies = Sampler(policy).generate([Request(p.ids, new_tokens, seed=n) for n, p in enumerate(prompts)])
    return as_answers(policy, replies), reference.kl(replies)


def scores(scorer: Path | str, prompts: list[Prompt], answers: list[Answer]) -> list[float]:
    groups = [Group([with_answer(p.turns, a["text"])]) for p, a in zip(prompts, answers, strict=True)]
    return [score for (score,) in open_scorer(terms_of(str(scorer)), CPU, "fp32")(groups)]
