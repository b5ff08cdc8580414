"""The reward model: the SFT model with a scalar head, which learns to score preferred answers higher."""

import itertools
from collections import Counter
from typing import Any

from torch import Tensor

from trueup.configs.stage_configs import RewardConfig
from trueup.data.formats.load import read_examples
from trueup.data.prompts import default_max_new_tokens, sample_prompts
from trueup.data.splits import split_train_held_out
from trueup.data.types import Conversation, Example, with_answer
from trueup.stages.engine.alignment.answers import sample_completions
from trueup.stages.engine.alignment.losses import bradley_terry_loss, preference_accuracy
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.preference import measure_preferences
from trueup.stages.engine.modeling.forward import last_tokens
from trueup.stages.engine.modeling.loading import load_policy, new_reward_model
from trueup.stages.engine.modeling.network import Network, head_of
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.reward_model import RewardModel, head_scores
from trueup.stages.engine.statistics import mean
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.batches import plan_batches
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import adamw
from trueup.stages.engine.training.preference_pairs import Ranking, paired, split_rankings

LR_SCALE = 0.5  # the factor on the default learning rate for fine-tuning
PROBED_PROMPTS = 16
MIN_CALIBRATION_LENGTH = 512  # tokens for a prompt and its sampled answer, however short `max_length` is


def run(job: Job[RewardConfig]) -> Result:
    assert job.start
    examples, counts = read_examples(job.data, "preference")
    sft_answers = job.checkpoints.once("SFT answers", lambda: sample_sft_answers(job, examples))
    network = new_reward_model(job.start, job.accelerator.device, job.recipe.precision)
    max_length = supervised.max_length(job.recipe, job.stage, network.max_positions)
    train, held_out = split_rankings(job, examples, network.codec, max_length, counts)

    derived = supervised.make_trainable(job, network, LR_SCALE)
    head_of(network.model).requires_grad_(True)  # Adding adapters freezes the new head too.
    batches, length = plan_batches(job, train, size_of=lambda ranking: ranking.terms)
    lr = derived["learning_rate"]
    trainer = Trainer(job, network, [adamw(network.model.parameters(), lr)], length.steps)
    trainer.fit(batches, ranking_loss)

    scorer = RewardModel(network)
    set_zero_point(job, scorer, sft_answers)
    held_out_sequences = [ids for ranking in held_out for ids in ranking.sequences]
    scores = map_across_ranks(job.accelerator, scorer.score_ids, held_out_sequences)
    metrics = measure_preferences(scores, held_out)
    metrics |= score_bad_answers(job, scorer, [ranking.examples[0] for ranking in held_out[:PROBED_PROMPTS]])
    metrics |= {"reward_offset": scorer.offset, **trainer.metrics}

    derived |= length.derived | {"max_length": max_length}
    return Result(metrics, derived, counts, supervised.save_merged(job, network))


def ranking_loss(network: Network, rankings: list[Ranking]) -> dict[str, Tensor]:
    """The Bradley-Terry loss of the scores at the last tokens, summed over a micro-batch's pairs."""
    sequences = [ids for ranking in rankings for ids in ranking.sequences]
    chosen, rejected = paired(head_scores(network, sequences, last_tokens(sequences)), rankings)
    return {
        "loss": bradley_terry_loss(chosen, rejected).sum(),
        "accuracy": preference_accuracy(chosen, rejected).sum(),
    }


def sample_sft_answers(job: Job[RewardConfig], examples: list[Example]) -> list[Conversation]:
    """The SFT model's answers to some training prompts, which will set the zero point of the scores."""
    assert job.start
    recipe = job.recipe
    if not job.config.calibration_prompts:
        return []
    train, _ = split_train_held_out(examples, recipe.held_out)
    policy = load_policy(job.start, job.accelerator.device, recipe.precision)
    max_length = max(supervised.max_length(recipe, job.stage, policy.max_positions), MIN_CALIBRATION_LENGTH)
    max_length = min(max_length, policy.max_positions)
    max_new_tokens = default_max_new_tokens(train, policy.codec, max_length, None)
    shuffled = sample_prompts(train, policy.codec, max_length - max_new_tokens, recipe.seed, Counter())
    prompts = list(itertools.islice(shuffled, job.config.calibration_prompts))
    completions = sample_completions(job, policy, prompts, max_new_tokens, 1.0, "sampling SFT answers")
    return [
        with_answer(prompt.turns, policy.codec.decode(completion.tokens))
        for prompt, completion in zip(prompts, completions, strict=True)
    ]


def set_zero_point(job: Job, scorer: RewardModel, sft_answers: list[Conversation]) -> None:
    """Shift the scores so that the SFT model's answers average zero. The loss sees only differences."""
    model_config = scorer.network.model.config
    model_config.reward_offset = 0.0
    model_config.reward_offset = mean(map_across_ranks(job.accelerator, scorer, sft_answers)) or 0.0


def score_bad_answers(job: Job, scorer: RewardModel, examples: list[Example]) -> dict[str, Any]:
    """Mean scores of the kinds of answer that PPO could drift to. Accuracy on pairs says nothing of them."""
    chosen = [example.answers[0] for example in examples]
    kinds = {
        "chosen": chosen,
        "empty": [""] * len(chosen),
        "repetitive": [" ".join(answer.split()[:3] * 8) for answer in chosen],
        "cut_off": [answer[: len(answer) // 2] for answer in chosen],
        "off_topic": chosen[1:] + chosen[:1],
    }
    # All kinds are scored in one call, so that each prompt is read once.
    conversations = [
        with_answer(example.prompt, answers[index])
        for index, example in enumerate(examples)
        for answers in kinds.values()
    ]
    scores = map_across_ranks(job.accelerator, scorer, conversations)
    return {f"{kind}_answer_score": mean(scores[index :: len(kinds)]) for index, kind in enumerate(kinds)}
