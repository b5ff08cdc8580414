"""Sampling and scoring a saved model's answers, independently of the stage that trained it."""

from collections import Counter
from pathlib import Path

import torch

from trueup.configs.scorers import terms_of
from trueup.data.formats.load import read_examples
from trueup.data.prompts import Prompt, sample_prompts
from trueup.data.splits import split_of
from trueup.data.types import with_answer
from trueup.stages.engine.alignment.answers import Answer, as_answers
from trueup.stages.engine.alignment.reference import Reference
from trueup.stages.engine.generation.sampler import Request, Sampler
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.scorers.base import Group
from trueup.stages.engine.scorers.loading import open_scorer

CPU = torch.device("cpu")
HELD_OUT = 0.1  # the default share of held-out prompts
MAX_PROMPT_TOKENS = 256


def held_out_prompts(model: Path, file: Path, split: str) -> list[Prompt]:
    """The file's selection or test prompts, encoded for the model."""
    examples, _ = read_examples(file, "prompts")
    held_out = [example for example in examples if split_of(example, HELD_OUT) == split]
    codec = load_policy(model, CPU, "fp32").codec
    return list(sample_prompts(held_out, codec, MAX_PROMPT_TOKENS, 0, Counter()))


def sample(folder: Path, prompts: list[Prompt], temperature: float, max_new_tokens: int = 32) -> list[Answer]:
    """The model's answer to each prompt."""
    policy = load_policy(folder, CPU, "fp32")
    requests = [
        Request(prompt.ids, max_new_tokens, temperature, seed=index) for index, prompt in enumerate(prompts)
    ]
    return as_answers(policy, Sampler(policy).generate(requests))


def sample_with_kl(
    folder: Path, reference: Reference, prompts: list[Prompt], max_new_tokens: int
) -> tuple[list[Answer], list[float]]:
    """An answer to each prompt at temperature 1, and each answer's KL from the reference."""
    policy = load_policy(folder, CPU, "fp32")
    requests = [Request(prompt.ids, max_new_tokens, seed=index) for index, prompt in enumerate(prompts)]
    completions = Sampler(policy).generate(requests)
    return as_answers(policy, completions), reference.kl(completions)


def score_each(scorer_name: Path | str, prompts: list[Prompt], answers: list[Answer]) -> list[float]:
    """The score of each prompt's one answer."""
    scorer = open_scorer(terms_of(str(scorer_name)), CPU, "fp32")
    groups = [
        Group([with_answer(prompt.turns, answer["text"])])
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return [score for (score,) in scorer(groups)]
