"""The reward model: the SFT model with a scalar head, which learns to score preferred answers higher.

Beside the user's pairs, it learns that an answer beats its own corruptions, such as its doubled form.
"""

import itertools
import random
from collections import Counter
from functools import partial

from torch import Tensor

from trueup.configs.stage_configs import RewardConfig
from trueup.data.chat.codec import ChatCodec
from trueup.data.corruptions import TRAINED, UNSEEN, kinds_that_labels_prefer
from trueup.data.formats.load import read_examples
from trueup.data.prompts import default_max_new_tokens, sample_prompts
from trueup.data.splits import split_train_held_out
from trueup.data.types import Conversation, Example, with_answer
from trueup.stages.engine.alignment.answers import sample_completions
from trueup.stages.engine.alignment.losses import bradley_terry_loss, preference_accuracy
from trueup.stages.engine.alignment.second_opinion import fit_second_opinion
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.corruptions import probe_with_corruptions
from trueup.stages.engine.metrics.preference import count_cycles, measure_preferences
from trueup.stages.engine.modeling.forward import last_tokens
from trueup.stages.engine.modeling.loading import load_policy, new_reward_model
from trueup.stages.engine.modeling.network import Network, head_of
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.scorers.reward_model import RewardModel, head_scores
from trueup.stages.engine.statistics import mean
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.batches import plan_batches
from trueup.stages.engine.training.corrupted_pairs import Corrupter, RankingWithCorruptions
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import adamw
from trueup.stages.engine.training.preference_pairs import paired, split_rankings

LR_SCALE = 0.5  # the factor on the default learning rate for fine-tuning
DEFAULT_CORRUPTION_WEIGHT = 0.5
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

    corruption_weight = job.config.corruption_weight
    if corruption_weight is None:
        corruption_weight = DEFAULT_CORRUPTION_WEIGHT
    preferred_kinds = kinds_that_labels_prefer(pair for ranking in train for pair in ranking.examples)
    kinds = corruption_kinds(network.codec, preferred_kinds)
    trained_kinds = [kind for kind in kinds if kind in TRAINED and corruption_weight]
    corrupter = Corrupter(network.codec, max_length, train, trained_kinds)
    with trainer.running():
        for rankings in trainer.remaining(batches):
            batch = corrupter.for_training(rankings, random.Random(f"{job.recipe.seed} {trainer.step}"))
            trainer.update(batch, partial(reward_loss, corruption_weight))

    # The guard of a later stage takes this model's scores as a second opinion.
    ngram_model, ngram_accuracy = fit_second_opinion(train, held_out)
    if ngram_model and job.accelerator.is_main_process:
        ngram_model.save(job.folder)

    scorer = RewardModel(network)
    set_zero_point(job, scorer, sft_answers)
    score = partial(map_across_ranks, job.accelerator, scorer.score_ids)
    metrics = measure_preferences(score([ids for ranking in held_out for ids in ranking.sequences]), held_out)
    prober = Corrupter(network.codec, max_length, held_out, kinds)
    metrics |= {
        "corruptions": probe_with_corruptions(score, prober, held_out, trained_kinds),
        "corruptions_preferred": preferred_kinds,
        "ngram_accuracy": ngram_accuracy,
        **count_cycles(train),
        "reward_offset": scorer.offset,
        **trainer.metrics,
    }
    derived |= length.derived | {"max_length": max_length, "corruption_weight": corruption_weight}
    return Result(metrics, derived, counts, supervised.save_merged(job, network))


def reward_loss(
    corruption_weight: float, network: Network, batch: list[RankingWithCorruptions]
) -> dict[str, Tensor]:
    """The Bradley-Terry loss of the scores at the last tokens, summed over a micro-batch's pairs.

    Each pair also adds the mean loss of its prompt's best answer against that answer's corruptions.
    """
    rankings = [item.ranking for item in batch]
    labelled = [ids for ranking in rankings for ids in ranking.sequences]
    sequences = labelled + [ids for item in batch for ids in item.corrupted.sequences]
    scores = head_scores(network, sequences, last_tokens(sequences))

    chosen, rejected = paired(scores, rankings)
    preference_loss = bradley_terry_loss(chosen, rejected).sum()

    corruption_loss = scores.new_zeros(())
    by_prompt = scores[len(labelled) :].split([len(item.corrupted.sequences) for item in batch])
    for item, prompt_scores in zip(batch, by_prompt, strict=True):
        if item.corrupted.kinds:
            losses = bradley_terry_loss(prompt_scores[0], prompt_scores[1:])
            corruption_loss = corruption_loss + item.terms * losses.mean()
    return {
        "loss": preference_loss + corruption_weight * corruption_loss,
        "preference_loss": preference_loss,
        "corruption_loss": corruption_loss,
        "accuracy": preference_accuracy(chosen, rejected).sum(),
    }


def corruption_kinds(codec: ChatCodec, preferred_kinds: list[str]) -> list[str]:
    """The corruptions that make an answer worse. A model that only continues text may stop anywhere."""
    harmless = preferred_kinds if codec.is_chat else [*preferred_kinds, "cut_off"]
    return [kind for kind in TRAINED | UNSEEN if kind not in harmless]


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
