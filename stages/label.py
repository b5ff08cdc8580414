"""Labelling: sample several answers to each prompt, and let a scorer turn them into preference pairs."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trueup.configs.stage_configs import LabelConfig
from trueup.data.formats.load import read_examples
from trueup.data.prompts import Prompt, default_max_new_tokens, no_prompts, sample_prompts
from trueup.data.splits import split_of
from trueup.data.types import nothing_usable, with_answer
from trueup.stages.engine.alignment.answers import as_answers, score_locally
from trueup.stages.engine.generation.sampler import Request, Sampler, rows_that_fit
from trueup.stages.engine.job import PAIRS_FILE, Job, Result
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import progress
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.base import Scorer
from trueup.stages.engine.scorers.loading import open_scorer
from trueup.stages.engine.training import supervised

TOTALS_FILE = "tally"  # the name under which checkpoints store `Totals`


@dataclass
class Totals:
    """What has been labelled so far. Checkpoints store the fields under their names."""

    counts: Counter[str]
    pairs: int = 0
    scores: list[float] = field(default_factory=list)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Totals:
        return cls(Counter(state["counts"]), state["pairs"], state["scores"])


def run(job: Job[LabelConfig]) -> Result:
    assert job.start and job.scorer
    recipe = job.recipe
    config = job.config
    checkpoints = job.checkpoints
    examples, counts = read_examples(job.data, "prompts")
    scorer = open_scorer(job.scorer, job.accelerator.device, recipe.precision)
    network = load_policy(job.start, job.accelerator.device, recipe.precision)

    max_length = supervised.max_length(recipe, job.stage, network.max_positions)
    max_new_tokens = default_max_new_tokens(examples, network.codec, max_length, config.max_new_tokens)
    # Selection prompts give the reward model its held-out pairs. Test prompts stay unseen.
    allowed = [example for example in examples if split_of(example, recipe.held_out) != "test"]
    max_prompt_tokens = max_length - max_new_tokens
    shuffled = sample_prompts(
        allowed, network.codec, max_prompt_tokens, recipe.seed, counts, by_record=scorer.takes_record
    )
    prompts = list(itertools.islice(shuffled, config.prompts))
    if not prompts:
        raise no_prompts(job.data, job.stage, counts)

    saved = checkpoints.read(TOTALS_FILE)
    totals = Totals.from_state_dict(saved) if saved else Totals(counts)

    def get_states() -> dict[str, Any]:
        return {TOTALS_FILE: vars(totals)} if job.accelerator.is_main_process else {}

    answer_and_score = partial(scored_answers, job, Sampler(network), scorer, max_new_tokens)
    chunk_size = prompts_per_chunk(job, network, prompts, max_new_tokens)
    with (
        checkpoints.running(job.folder / PAIRS_FILE),
        progress("labelling", len(prompts), checkpoints.step) as advance,
    ):
        for start in range(checkpoints.step, len(prompts), chunk_size):
            chunk = list(enumerate(prompts[start : start + chunk_size], start))
            scored = map_across_ranks(job.accelerator, answer_and_score, chunk)
            for (index, prompt), answers in zip(chunk, scored, strict=True):
                write_pairs(job, index, prompt, answers, totals)
            advance(len(chunk))
            checkpoints.reached(start + len(chunk), get_states)
        seconds = checkpoints.update_clock()

    if not totals.pairs:
        advice = "The scorer preferred no answer to another. Check it, or raise label.max_new_tokens."
        raise nothing_usable(job.data, totals.counts, advice)
    metrics = {
        "prompts": len(prompts),
        "pairs": totals.pairs,
        "mean_score": sum(totals.scores) / len(totals.scores),
        "train_seconds": seconds,
    }
    return Result(metrics, {"max_length": max_length, "max_new_tokens": max_new_tokens}, totals.counts)


def prompts_per_chunk(
    job: Job[LabelConfig], network: Network, prompts: list[Prompt], max_new_tokens: int
) -> int:
    """The prompts to label between two chances of a checkpoint: enough to fill each sampler twice."""
    longest = max(len(prompt.ids) for prompt in prompts) + max_new_tokens
    per_process = math.ceil(2 * rows_that_fit(network, longest) / job.config.samples_per_prompt)
    return per_process * job.accelerator.num_processes


def scored_answers(
    job: Job[LabelConfig],
    sampler: Sampler,
    scorer: Scorer,
    max_new_tokens: int,
    prompts: list[tuple[int, Prompt]],
) -> list[list[tuple[str, float]]]:
    """For each prompt, which comes with its index in the run, the usable answers and their scores."""
    config = job.config
    codec = sampler.network.codec
    samples = config.samples_per_prompt
    requests = [
        Request(prompt.ids, max_new_tokens, config.temperature, seed=f"{job.recipe.seed} label answer {row}")
        for index, prompt in prompts
        for row in range(index * samples, (index + 1) * samples)
    ]
    groups = itertools.batched(sampler.generate(requests), samples, strict=True)
    work = []
    for (_, prompt), completions in zip(prompts, groups, strict=True):
        # A chat answer that was cut off would be taught as if it had ended. A continuation need not end.
        usable = [completion for completion in completions if completion.stopped or not codec.is_chat]
        work.append((prompt, as_answers(sampler.network, usable)))
    return [
        [(answer["text"], scorer.total(parts)) for answer, parts in zip(answers, scores, strict=True)]
        for (_, answers), scores in zip(work, score_locally(scorer, work), strict=True)
    ]


def write_pairs(
    job: Job[LabelConfig], index: int, prompt: Prompt, answers: list[tuple[str, float]], totals: Totals
) -> None:
    """Append one prompt's pairs to the pairs file, and add them to the totals."""
    totals.counts["answers cut off"] += job.config.samples_per_prompt - len(answers)
    totals.scores += [score for _, score in answers]
    rng = random.Random(f"{job.recipe.seed} {index}")
    for chosen, rejected in preference_pairs(dict(answers), job.config.flip, rng, totals.counts):
        sides = {"chosen": with_answer([], chosen), "rejected": with_answer([], rejected)}
        job.checkpoints.write({"prompt": prompt.original, **sides})
        totals.pairs += 1


def preference_pairs(
    scores: dict[str, float], flip: float, rng: random.Random, counts: Counter[str]
) -> list[tuple[str, str]]:
    """Every two answers with different scores, the better first. A share `flip` of the pairs is reversed."""
    best_first = sorted(scores, key=lambda answer: -scores[answer])
    pairs = []
    for better, worse in itertools.combinations(best_first, 2):
        if scores[better] == scores[worse]:
            counts["pairs tied"] += 1
        elif rng.random() < flip:
            counts["pairs flipped"] += 1
            pairs.append((worse, better))
        else:
            pairs.append((better, worse))
    return pairs
