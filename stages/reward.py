"""The reward model: a scalar head that learns to score preferred answers higher."""

import itertools
from collections import Counter
from typing import Any

from torch import Tensor

from trueup.data.formats.load import read_examples
from trueup.data.prompts import default_max_new_tokens, sample_prompts
from trueup.data.splits import split_train_held_out
from trueup.data.types import Conversation, Example, with_answer
from trueup.stages.engine.alignment.answers import sample_answers
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.preference import measure_preferences
from trueup.stages.engine.modeling.forward import last_tokens
from trueup.stages.engine.modeling.loading import load_policy, new_reward_model
from trueup.stages.engine.modeling.network import Network, head_of
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.models import RewardModel, head_scores
from trueup.stages.engine.statistics import mean
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.preference_pairs import Ranking, preference_loss, split_rankings

PROBED_PROMPTS = 16


def run(job: Job) -> Result:
    assert job.start
    examples, counts = read_examples(job.data, "preference")
    sft_answers = job.checkpoints.once("SFT answers", lambda: sample_sft_answers(job, examples))
    network = new_reward_model(job.start, job.accelerator.device, job.recipe.precision)
    length = supervised.max_length(job.recipe, job.stage, network.max_positions)
    train, held_out = split_rankings(job, examples, network.codec, length, counts)

    derived = supervised.make_trainable(job, network, lr_scale=0.5)
    head_of(network.model).requires_grad_(True)
    timing, schedule = supervised.supervise(
        job,
        network,
        train,
        ranking_loss,
        derived["learning_rate"],
        1,
        size=lambda r: r.terms,
    )

    # The loss sees only differences, so the zero point is set afterwards.
    scorer = RewardModel(network)
    network.model.config.reward_offset = 0.0
    network.model.config.reward_offset = mean(map_across_ranks(job.accelerator, scorer, sft_answers)) or 0.0
    scores = map_across_ranks(
        job.accelerator, scorer.score_ids, [ids for r in held_out for ids in r.sequences]
    )
    metrics = measure_preferences(scores, held_out)
    metrics |= probe(job, scorer, [ranking.examples[0] for ranking in held_out[:PROBED_PROMPTS]])
    metrics |= {"reward_offset": scorer.offset, **timing}
    return Result(
        metrics, derived | schedule | {"max_length": length}, counts, supervised.save_merged(job, network)
    )


def ranking_loss(network: Network, rankings: list[Ranking]) -> dict[str, Tensor]:
    sequences = [ids for ranking in rankings for ids in ranking.sequences]
    return preference_loss(head_scores(network, sequences, last_tokens(sequences)), rankings)


def sample_sft_answers(job: Job, examples: list[Example]) -> list[Conversation]:
    """The SFT model's answers to some training prompts. They are to average zero."""
    assert job.start
    examples = split_train_held_out(examples, job.recipe.held_out)[0]
    if not job.recipe.reward.calibration_prompts:
        return []
    policy = load_policy(job.start, job.accelerator.device, job.recipe.precision)
    length = min(
        policy.max_positions, max(supervised.max_length(job.recipe, job.stage, policy.max_positions), 512)
    )
    new_tokens = default_max_new_tokens(examples, policy.codec, length, None)
    drawn = sample_prompts(examples, policy.codec, length - new_tokens, job.recipe.seed, Counter())
    prompts = list(itertools.islice(drawn, job.recipe.reward.calibration_prompts))
    replies = sample_answers(job, policy, prompts, new_tokens, 1.0, "sampling SFT answers")
    return [
        with_answer(p.turns, policy.codec.decode(r.tokens)) for p, r in zip(prompts, replies, strict=True)
    ]


def probe(job: Job, scorer: RewardModel, examples: list[Example]) -> dict[str, Any]:
    """Scores of answers that PPO could drift to. Accuracy says nothing about them."""
    chosen = [example.answers[0] for example in examples]
    kinds = {
        "chosen": chosen,
        "empty": [""] * len(chosen),
        "repetitive": [" ".join(answer.split()[:3] * 8) for answer in chosen],
        "cut_off": [answer[: len(answer) // 2] for answer in chosen],
        "off_topic": chosen[1:] + chosen[:1],
    }
    # In one call, so that each prompt is read once.
    conversations = [
        with_answer(example.prompt, own[index])
        for index, example in enumerate(examples)
        for own in kinds.values()
    ]
    scores = map_across_ranks(job.accelerator, scorer, conversations)
    return {f"{kind}_answer_score": mean(scores[index :: len(kinds)]) for index, kind in enumerate(kinds)}
