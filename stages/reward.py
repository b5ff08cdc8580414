"""The reward model: a scalar head that learns to score preferred answers higher."""

import itertools
from collections import Counter
from typing import Any

from torch import Tensor

from trueup.data.examples import Example, with_answer
from trueup.data.layouts import read_examples
from trueup.data.prompts import answer_room, draw_prompts
from trueup.data.splits import divide
from trueup.data.turns import Conversation
from trueup.stages.engine import tuning
from trueup.stages.engine.answers import sample_answers
from trueup.stages.engine.evidence import measure_preferences
from trueup.stages.engine.hardware import spread
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.models import load_policy, new_reward_model
from trueup.stages.engine.network import Network, head_of
from trueup.stages.engine.rankings import Ranking, divided_rankings, preference_loss
from trueup.stages.engine.scorers import RewardModel, head_scores, last_tokens
from trueup.stages.engine.statistics import mean

PROBED_PROMPTS = 16


def run(job: Job) -> Result:
    assert job.start
    examples, counts = read_examples(job.data, "preference")
    sft_answers = job.checkpoints.once("SFT answers", lambda: sample_sft_answers(job, examples))
    network = new_reward_model(job.start, job.accelerator.device, job.recipe.precision)
    length = tuning.max_length(job.recipe, job.stage, network.context)
    train, held_out = divided_rankings(job, examples, network.codec, length, counts)

    derived = tuning.make_trainable(job, network, rate_share=0.5)
    head_of(network.model).requires_grad_(True)
    timing, schedule = tuning.supervise(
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
    network.model.config.reward_offset = mean(spread(job.accelerator, scorer, sft_answers)) or 0.0
    scores = spread(job.accelerator, scorer.score_ids, [ids for r in held_out for ids in r.sequences])
    metrics = measure_preferences(scores, held_out)
    metrics |= probe(job, scorer, [ranking.examples[0] for ranking in held_out[:PROBED_PROMPTS]])
    metrics |= {"reward_offset": scorer.offset, **timing}
    return Result(
        metrics, derived | schedule | {"max_length": length}, counts, tuning.save_merged(job, network)
    )


def ranking_loss(network: Network, rankings: list[Ranking]) -> dict[str, Tensor]:
    sequences = [ids for ranking in rankings for ids in ranking.sequences]
    return preference_loss(head_scores(network, sequences, last_tokens(sequences)), rankings)


def sample_sft_answers(job: Job, examples: list[Example]) -> list[Conversation]:
    """The SFT model's answers to some training prompts. They are to average zero."""
    assert job.start
    examples = divide(examples, job.recipe.held_out)[0]
    if not job.recipe.reward.calibration_prompts:
        return []
    policy = load_policy(job.start, job.accelerator.device, job.recipe.precision)
    length = min(policy.context, max(tuning.max_length(job.recipe, job.stage, policy.context), 512))
    new_tokens = answer_room(examples, policy.codec, length, None)
    drawn = draw_prompts(examples, policy.codec, length - new_tokens, job.recipe.seed, Counter())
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
    scores = spread(job.accelerator, scorer, conversations)
    return {f"{kind}_answer_score": mean(scores[index :: len(kinds)]) for index, kind in enumerate(kinds)}
