"""Labelling: sample several answers to each prompt, and let a scorer turn them into preference pairs."""

import itertools
import random
from collections import Counter
from functools import partial
from typing import Any

from trueup.data.formats.load import read_examples
from trueup.data.prompts import Prompt, default_max_new_tokens, no_prompts, sample_prompts
from trueup.data.splits import split_of
from trueup.data.types import nothing_usable, with_answer
from trueup.stages.engine.alignment.answers import score_texts
from trueup.stages.engine.generation.sampler import Request, Sampler, rows_that_fit
from trueup.stages.engine.job import PAIRS_FILE, Job, Result
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.runtime.console import progress
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.base import Scorer, open_scorer
from trueup.stages.engine.training import supervised


def run(job: Job) -> Result:
    assert job.start and job.scorer
    recipe, config, device = job.recipe, job.recipe.label, job.accelerator.device
    examples, counts = read_examples(job.data, "prompts")
    scorer = open_scorer(job.scorer, device, recipe.precision)
    network = load_policy(job.start, device, recipe.precision)
    codec, length = network.codec, supervised.max_length(job.recipe, job.stage, network.max_positions)
    new_tokens = default_max_new_tokens(examples, codec, length, config.max_new_tokens)
    # Selection prompts give the reward model its held-out pairs. Test prompts stay unseen.
    allowed = [example for example in examples if split_of(example, recipe.held_out) != "test"]
    drawn = sample_prompts(
        allowed, codec, length - new_tokens, recipe.seed, counts, by_record=scorer.takes_record
    )
    prompts = list(itertools.islice(drawn, config.prompts))
    if not prompts:
        raise no_prompts(job.data, "label", counts)

    checkpoints, sampler = job.checkpoints, Sampler(network)
    saved = checkpoints.read("tally") or {"counts": counts, "pairs": 0, "scores": []}
    counts, pairs, scores = Counter(saved["counts"]), saved["pairs"], saved["scores"]

    def states() -> dict[str, Any]:
        own = {"counts": counts, "pairs": pairs, "scores": scores}
        return {"tally": own} if job.accelerator.is_main_process else {}

    # Enough to fill the sampler twice, between which a checkpoint can fall.
    longest = max(len(prompt.ids) for prompt in prompts) + new_tokens
    chunk = (
        -(-2 * rows_that_fit(network, longest) // config.samples_per_prompt) * job.accelerator.num_processes
    )
    with (
        checkpoints.running(job.folder / PAIRS_FILE),
        progress("labelling", len(prompts), checkpoints.step) as advance,
    ):
        for start in range(checkpoints.step, len(prompts), chunk):
            numbered = list(enumerate(prompts[start : start + chunk], start))
            scored = map_across_ranks(
                job.accelerator, partial(scored_answers, job, sampler, scorer, new_tokens), numbered
            )
            for (number, prompt), answers in zip(numbered, scored, strict=True):
                counts["answers cut off"] += config.samples_per_prompt - len(answers)
                scores += [score for _, score in answers]
                rng = random.Random(f"{recipe.seed} {number}")
                for chosen, rejected in preference_pairs(dict(answers), config.flip, rng, counts):
                    sides = {"chosen": with_answer([], chosen), "rejected": with_answer([], rejected)}
                    checkpoints.write({"prompt": prompt.original, **sides})
                    pairs += 1
            advance(len(numbered))
            checkpoints.reached(start + len(numbered), states)
        seconds = checkpoints.clock()
    if not pairs:
        raise nothing_usable(
            job.data,
            counts,
            "The scorer preferred no answer to another. Check it, or raise label.max_new_tokens.",
        )
    metrics = {"prompts": len(prompts), "pairs": pairs, "mean_score": sum(scores) / len(scores)}
    return Result(
        metrics | {"train_seconds": seconds}, {"max_length": length, "max_new_tokens": new_tokens}, counts
    )


def scored_answers(
    job: Job, sampler: Sampler, scorer: Scorer, new_tokens: int, prompts: list[tuple[int, Prompt]]
) -> list[list[tuple[str, float]]]:
    config, codec = job.recipe.label, sampler.network.codec
    each = config.samples_per_prompt
    replies = sampler.generate(
        [
            Request(prompt.ids, new_tokens, config.temperature, f"{job.recipe.seed} label answer {index}")
            for number, prompt in prompts
            for index in range(number * each, (number + 1) * each)
        ]
    )
    # A cut-off answer would be taught as if it had ended. Only a continuation has no end to reach.
    texts = [
        [
            codec.decode(reply.tokens)
            for reply in replies[start : start + each]
            if reply.stopped or not codec.is_chat
        ]
        for start in range(0, len(replies), each)
    ]
    scores = score_texts(scorer, [(prompt, own) for (_, prompt), own in zip(prompts, texts, strict=True)])
    return [list(zip(*own, strict=True)) for own in zip(texts, scores, strict=True)]


def preference_pairs(
    scores: dict[str, float], flip: float, rng: random.Random, counts: Counter[str]
) -> list[tuple[str, str]]:
    """Every two answers that the scorer tells apart, the better first unless the pair is flipped."""
    pairs = []
    for better, worse in itertools.combinations(sorted(scores, key=lambda answer: -scores[answer]), 2):
        if scores[better] == scores[worse]:
            counts["pairs tied"] += 1
        elif rng.random() < flip:
            counts["pairs flipped"] += 1
            pairs.append((worse, better))
        else:
            pairs.append((better, worse))
    return pairs
