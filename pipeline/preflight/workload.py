"""How many tokens each stage will read, train on and generate, from the previews of its data."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from trueup.configs.schema import Recipe
from trueup.configs.scorers import parse_scorer
from trueup.configs.stage_configs import FinetuneConfig, TranslateConfig
from trueup.configs.stage_specs import SPECS
from trueup.data.formats.load import read_examples
from trueup.data.prompts import default_max_new_tokens, sample_prompts
from trueup.data.splits import evenly_spaced, prompt_key, split_pairs, split_train_held_out
from trueup.data.stats import Report
from trueup.pipeline.run.fingerprints import Step
from trueup.stages import finetune, pretrain, sft
from trueup.stages.engine.alignment import guard
from trueup.stages.engine.generation.sampler import MAX_ROWS
from trueup.stages.engine.metrics.corruptions import PROBED_PROMPTS
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import pack
from trueup.stages.engine.training import preference_pairs, supervised
from trueup.stages.engine.training.batches import TrainingLength

# Mean lengths of prompts and answers are measured on this many examples.
_MEASURED_EXAMPLES = 64


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A stage's tokens, by what is done with them. A prefix that sequences share counts once."""

    sequence_length: float
    tokens_per_step: float = 0  # in one optimizer step
    read: float = 0  # go through a forward pass without gradients
    trained: float = 0  # go through a forward and a backward pass
    decoded: float = 0  # are generated one at a time
    read_with_logits: float = 0  # those of the read tokens that need logits
    trained_with_logits: float = 0  # those of the trained tokens that need logits
    decode_rows: int = 1  # the number of sequences that are generated at once


@dataclass(frozen=True)
class _Sampling:
    """What a stage's prompts, and the answers that it samples for them, are expected to be like."""

    distinct_prompts: int
    prompt_tokens: float
    answer_tokens: float

    @property
    def sequence_length(self) -> float:
        return self.prompt_tokens + self.answer_tokens


@dataclass(frozen=True)
class _Pairs:
    """What a stage's preference pairs are expected to be like."""

    sequence_length: float
    tokens_per_pair: float  # that a pair adds to a packed batch
    answer_tokens: float
    prompts_per_pair: float
    trained: float  # a pair counts once for each epoch
    held_out: int


def workload_of(recipe: Recipe, step: Step, report: Report | None, network: Network) -> Workload:
    """`report` is None if the stage's data is still to be made by the label stage."""
    spec = SPECS[step.stage]
    scoring_models = sum(
        parse_scorer(term.path).kind in ("model", "chat_judge") for term in (*step.scorer, *step.judge)
    )
    if spec.on_policy:
        return _on_policy(recipe, step.stage, network, scoring_models)
    if spec.aligning:
        return _aligning_on_pairs(recipe, step.stage, report, network, scoring_models)
    if step.stage == "reward":
        return _reward(recipe, report, network)
    if step.stage == "label":
        return _label(recipe, network, scoring_models)
    assert report
    if step.stage == "pretrain":
        return _pretrain(recipe, report, network.parameter_count)
    if step.stage == "sft":
        return _sft(recipe, report)
    return _finetune(recipe, report)


def trained_records(config: FinetuneConfig | TranslateConfig, report: Report) -> int:
    """The number of records in all the optimizer steps of a standalone stage."""
    return TrainingLength.of(config, report.facts["training_records"]).steps * config.batch_size


def _pretrain(recipe: Recipe, report: Report, parameters: int) -> Workload:
    config = recipe.pretrain
    facts = report.facts
    document_length = facts["tokens"] / facts["records"]
    sequence_length = document_length / math.ceil(document_length / facts["max_length"])
    tokens_per_epoch = max(round(facts["tokens"] * facts["passes"]), 1)
    default_epochs = pretrain.default_epochs(recipe, parameters, tokens_per_epoch)
    length = TrainingLength.of(config, math.ceil(tokens_per_epoch / sequence_length), default_epochs)
    trained = length.epochs * tokens_per_epoch
    evaluations = 2 if recipe.model else 1  # a given model is also measured before training
    evaluated = facts["tokens"] * facts["held_out"] * evaluations
    return Workload(
        sequence_length=sequence_length,
        tokens_per_step=config.batch_size * sequence_length,
        read=evaluated,
        trained=trained,
        read_with_logits=evaluated,
        trained_with_logits=trained,
    )


def _sft(recipe: Recipe, report: Report) -> Workload:
    config = recipe.sft
    tokens_per_chat = _packed_tokens_per_record(report, config.batch_size)
    answer_lengths = [sum(int(sequence.answer_mask.sum()) for sequence in chat) for chat in report.sample]
    answer_tokens = float(np.mean(answer_lengths))
    train, held_out = split_train_held_out(report.examples, recipe.held_out)
    length = TrainingLength.of(config, max(len(train), 1), sft.default_epochs(len(train)))
    trained_chats = length.epochs * len(train)
    evaluated_chats = 2 * min(len(held_out), sft.MAX_HELD_OUT_CHATS)  # before and after training
    return Workload(
        sequence_length=_mean_sequence_length(report),
        tokens_per_step=config.batch_size * tokens_per_chat,
        read=evaluated_chats * tokens_per_chat,
        trained=trained_chats * tokens_per_chat,
        read_with_logits=evaluated_chats * answer_tokens,
        trained_with_logits=trained_chats * answer_tokens,
    )


def _label(recipe: Recipe, network: Network, scoring_models: int) -> Workload:
    sampling = _sampling(recipe, "label", network)
    # Half of the held-out prompts are test prompts, which are not labelled.
    prompts = min(recipe.label.prompts, sampling.distinct_prompts * (1 - recipe.held_out / 2))
    answer_tokens = prompts * recipe.label.samples_per_prompt * sampling.answer_tokens
    return Workload(
        sequence_length=sampling.sequence_length,
        read=prompts * sampling.prompt_tokens * (1 + scoring_models) + answer_tokens * scoring_models,
        decoded=answer_tokens,
        decode_rows=MAX_ROWS,
    )


def _reward(recipe: Recipe, report: Report | None, network: Network) -> Workload:
    config = recipe.reward
    sampling = _sampling(recipe, "reward" if report else "label", network)
    pairs = _pairs(recipe, "reward", report, network)
    calibration_prompts = min(config.calibration_prompts, sampling.distinct_prompts)
    read = pairs.held_out * pairs.tokens_per_pair
    read += calibration_prompts * (2 * sampling.prompt_tokens + sampling.answer_tokens)
    # A probe adds about five answers to its prompt, and training's corruptions about one and a half.
    read += min(pairs.held_out, PROBED_PROMPTS) * (pairs.sequence_length + 5 * pairs.answer_tokens)
    tokens_per_pair = pairs.tokens_per_pair
    if config.corruption_weight != 0:
        tokens_per_pair += 1.5 * pairs.answer_tokens * pairs.prompts_per_pair
    return Workload(
        sequence_length=pairs.sequence_length,
        tokens_per_step=config.batch_size * tokens_per_pair,
        read=read,
        trained=pairs.trained * tokens_per_pair,
        decoded=calibration_prompts * sampling.answer_tokens,
        decode_rows=max(calibration_prompts, 1),
    )


def _aligning_on_pairs(
    recipe: Recipe, stage: str, report: Report | None, network: Network, scoring_models: int
) -> Workload:
    sampling = _sampling(recipe, stage, network)
    pairs = _pairs(recipe, stage, report, network)
    evaluated_answers = _evaluated_answers(recipe, stage, sampling, round(pairs.trained))
    # The reference model reads every pair, and the policy reads the held-out ones too.
    read_in_pairs = (pairs.trained + 2 * pairs.held_out) * pairs.tokens_per_pair
    trained = pairs.trained * pairs.tokens_per_pair
    return Workload(
        sequence_length=pairs.sequence_length,
        tokens_per_step=recipe.config_of(stage).batch_size * pairs.tokens_per_pair,
        read=read_in_pairs + evaluated_answers * sampling.sequence_length * (1 + scoring_models),
        trained=trained,
        decoded=evaluated_answers * sampling.answer_tokens,
        # About half of a pair's tokens are in its answers.
        read_with_logits=read_in_pairs / 2,
        trained_with_logits=trained / 2,
        decode_rows=MAX_ROWS,
    )


def _on_policy(recipe: Recipe, stage: str, network: Network, scoring_models: int) -> Workload:
    config = recipe.config_of(stage)
    sampling = _sampling(recipe, stage, network)
    episodes = config.iterations * config.batch_size
    evaluated_answers = _evaluated_answers(recipe, stage, sampling, episodes)
    # The episodes of one prompt share its tokens.
    prompt_share = sampling.prompt_tokens / config.samples_per_prompt
    episode_tokens = prompt_share + sampling.answer_tokens
    # The sampler reads the prompt. The reference model, and a reward model if any, read the whole episode.
    read = episodes * (prompt_share + episode_tokens * (1 + min(scoring_models, 1)))
    read += evaluated_answers * sampling.sequence_length * (1 + scoring_models)
    return Workload(
        sequence_length=sampling.sequence_length,
        tokens_per_step=config.batch_size * episode_tokens,
        read=read,
        trained=episodes * config.epochs * episode_tokens,
        decoded=(episodes + evaluated_answers) * sampling.answer_tokens,
        read_with_logits=(episodes + evaluated_answers / 2) * sampling.answer_tokens,
        trained_with_logits=episodes * config.epochs * sampling.answer_tokens,
        decode_rows=config.batch_size,
    )


def _finetune(recipe: Recipe, report: Report) -> Workload:
    config = recipe.finetune
    tokens_per_record = report.facts["tokens_per_record"]
    held_out = min(report.facts["records"] * recipe.held_out, finetune.MAX_HELD_OUT)
    trained = trained_records(config, report) * tokens_per_record
    return Workload(
        sequence_length=tokens_per_record / report.facts["sequences_per_record"],
        tokens_per_step=config.batch_size * tokens_per_record,
        read=held_out * tokens_per_record,
        trained=trained,
        trained_with_logits=trained if config.lm_weight else 0,
    )


def _pairs(recipe: Recipe, stage: str, report: Report | None, network: Network) -> _Pairs:
    config = recipe.config_of(stage)
    if report:
        examples = report.examples
        sequence_length = _mean_sequence_length(report)
        # An answer that is in several pairs is read only once.
        answers = {(prompt_key(pair.prompt), answer) for pair in examples for answer in pair.answers}
        distinct_share = len(answers) / (2 * len(examples))
        tokens_per_pair = _packed_tokens_per_record(report, config.batch_size) * distinct_share
        texts = [pair.answers[0] for pair in evenly_spaced(examples, _MEASURED_EXAMPLES)]
        answer_tokens = float(np.mean([len(ids) for ids in network.codec.tokenizer(texts)["input_ids"]]))
        prompts_per_pair = len({prompt for prompt, _ in answers}) / len(examples)
        training_pairs, held_out_pairs = map(len, split_pairs(examples, recipe.held_out, Counter()))
    else:
        sampling = _sampling(recipe, "label", network)
        samples = recipe.label.samples_per_prompt
        prompts = min(recipe.label.prompts, sampling.distinct_prompts)
        pairs_per_prompt = math.comb(samples, 2) / 2  # about half of the pairs are ties
        prompts_per_pair = 1 / pairs_per_prompt
        answer_tokens = sampling.answer_tokens
        sequence_length = sampling.sequence_length
        tokens_per_pair = (sampling.prompt_tokens + samples * sampling.answer_tokens) / pairs_per_prompt
        training_pairs = round(prompts * pairs_per_prompt)
        held_out_pairs = round(prompts * pairs_per_prompt * recipe.held_out / 2)
    length = TrainingLength.of(config, max(training_pairs, 1))
    return _Pairs(
        sequence_length=sequence_length,
        tokens_per_pair=tokens_per_pair,
        answer_tokens=answer_tokens,
        prompts_per_pair=prompts_per_pair,
        trained=length.epochs * training_pairs,
        held_out=min(held_out_pairs, preference_pairs.MAX_HELD_OUT_PROMPTS),
    )


def _evaluated_answers(recipe: Recipe, stage: str, sampling: _Sampling, training_answers: int) -> float:
    """The number of answers that the guard and the final evaluation sample."""
    config = recipe.config_of(stage)
    test_prompts = min(config.test_prompts, sampling.distinct_prompts * recipe.held_out / 2)
    # Each test prompt gets the policy's answer, two greedy ones, and those of the best-of-n baseline.
    answers: float = test_prompts * (3 + config.best_of)
    if config.guard:
        guard_prompts, checks = guard.eval_budget(training_answers)
        answers += guard_prompts * (checks + 1)
    return answers


def _mean_sequence_length(report: Report) -> float:
    return float(np.mean([len(sequence.ids) for record in report.sample for sequence in record]))


def _packed_tokens_per_record(report: Report, batch_size: int) -> float:
    tokens = 0
    for batch in itertools.batched(report.sample, batch_size, strict=False):
        tokens += len(pack([sequence.ids for record in batch for sequence in record]).tokens)
    return tokens / len(report.sample)


def _sampling(recipe: Recipe, stage: str, network: Network) -> _Sampling:
    """Answers are taken to be as long as those that SFT teaches, or else two thirds of their limit."""
    codec = network.codec
    examples, _ = read_examples(recipe.prompts_of(stage) + recipe.feedback_of(stage), "prompts")
    max_length = supervised.max_length(recipe, stage, network.max_positions)
    configured = getattr(recipe.config_of(stage), "max_new_tokens", None)
    max_new_tokens = default_max_new_tokens(examples, codec, max_length, configured)

    max_prompt_tokens = max_length - max_new_tokens
    prompts = sample_prompts(
        evenly_spaced(examples, _MEASURED_EXAMPLES), codec, 1 << 30, recipe.seed, Counter()
    )
    prompt_ids = [prompt.ids[-max_prompt_tokens:] for prompt in prompts]

    answer_tokens = max_new_tokens * 2 / 3
    if recipe.sft.data:
        chats, _ = read_examples(recipe.data_of("sft"), "sft")
        answers = [chat.answers[0] for chat in evenly_spaced(chats, _MEASURED_EXAMPLES)]
        answer_ids = codec.tokenizer(answers, verbose=False)["input_ids"]
        answer_tokens = float(np.mean([min(len(ids) + 1, max_new_tokens) for ids in answer_ids]))
    return _Sampling(
        distinct_prompts=len({prompt_key(example.prompt) for example in examples}),
        prompt_tokens=len(pack(prompt_ids).tokens) / max(len(prompt_ids), 1),
        answer_tokens=answer_tokens,
    )
