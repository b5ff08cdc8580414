"""`run --dry-run`: each stage's time, memory and disk, from its tokens and a rehearsal on this device."""

import copy
import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from trueup.configs.schema import ALIGNING, FinetuneConfig, Recipe, TranslateConfig
from trueup.configs.scorers import split_function
from trueup.data.chat.codec import codec_for_training
from trueup.data.formats.load import read_examples
from trueup.data.prompts import default_max_new_tokens, sample_prompts
from trueup.data.splits import prompt_key, split_train_held_out
from trueup.data.stats import Report
from trueup.data.types import Example
from trueup.pipeline.preflight.microbench import rehearse, seconds_of, shallow_model
from trueup.pipeline.preflight.preview import Outline
from trueup.pipeline.run.plan import Step, has_input
from trueup.stages import finetune, pretrain, reward, sft, translate
from trueup.stages.engine.alignment import final_eval, guard
from trueup.stages.engine.generation.sampler import MAX_ROWS, rows_that_fit
from trueup.stages.engine.modeling.loading import as_network, as_translator
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import pack
from trueup.stages.engine.runtime.device import pick_device
from trueup.stages.engine.training import preference_pairs, supervised

# What a rehearsal on two layers leaves out: the optimizer, and weights that do not stay in a cache.
OVERHEAD = 1.25
TOKENISED_A_SECOND = 500_000


@dataclass(frozen=True)
class Work:
    """Tokens, by what is done with them. A shared prefix counts once."""

    length: float  # of one sequence
    update: float = 0  # tokens in one update
    read: float = 0
    train: float = 0
    decode: float = 0
    read_logits: float = 0
    train_logits: float = 0
    rows: int = 1  # sampled at once


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: float  # bytes
    disk: float


@dataclass(frozen=True)
class Sampling:
    prompts: int  # distinct ones
    prompt: float  # tokens of one
    answer: float  # tokens that an answer is expected to take


def estimate_steps(
    recipe: Recipe, due: list[Step], outline: Outline | None, reports: dict[str, Report]
) -> dict[str, Estimate]:
    decoders = [step for step in due if step.stage != "translate"]
    estimates = _of_decoders(recipe, decoders, outline, reports) if decoders and outline else {}
    return estimates | ({"translate": _translate(recipe, reports["translate"])} if due != decoders else {})


def _of_decoders(
    recipe: Recipe, due: list[Step], outline: Outline, reports: dict[str, Report]
) -> dict[str, Estimate]:
    codec = codec_for_training(outline.tokenizer, chats=has_input(recipe, "sft"))
    shallow = as_network(
        shallow_model(outline.config), codec.tokenizer, pick_device(recipe.device), recipe.precision
    )
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(
            copy.deepcopy(outline.config), attn_implementation="eager", trust_remote_code=False
        )
    sized = replace(shallow, model=whole)
    depth, estimates = outline.config.num_hidden_layers, {}
    for step in due:
        work = _work(recipe, step, reports, sized)
        lora = step.stage != "label" and supervised.uses_lora(recipe, step.stage, sized.parameter_count)
        tokens = min(work.update or math.inf, shallow.budget_for(depth))
        costs = rehearse(
            shallow,
            depth,
            max(round(work.length), 2),
            int(tokens),
            min(work.rows, rows_that_fit(sized, round(work.length))),
            recipe.lora.rank if lora else None,
        )
        seconds = sum(getattr(work, name) * cost for name, cost in vars(costs).items())
        seconds += work.decode * costs.read_logits
        activations = max(tokens, work.length) * shallow.activation_bytes * depth * shallow.dtype.itemsize / 4
        weights = 4 if lora or step.stage == "label" else 16  # with gradients and two moments
        copies = (3 if step.stage in ALIGNING else step.stage == "label") * shallow.dtype.itemsize
        estimates[step.stage] = Estimate(
            OVERHEAD * seconds + _fixed_seconds(step, reports, sized.parameter_count),
            0.7e9 + (weights + copies) * sized.parameter_count + activations,
            8 * work.decode if step.stage == "label" else 4 * sized.parameter_count,
        )
    return estimates


def _fixed_seconds(step: Step, reports: dict[str, Report], parameters: int) -> float:
    """Loading, saving and tokenising."""
    report = reports.get(step.stage)
    tokenising = 0.0
    if report and step.stage not in ("ppo", "grpo"):
        tokenising = report.facts.get("tokens", 0) / TOKENISED_A_SECOND + len(report.examples) * 3e-4
    return 0.5 + 2e-8 * parameters + tokenising


def _work(recipe: Recipe, step: Step, reports: dict[str, Report], network: Network) -> Work:
    scoring = sum(not split_function(term.path) for term in (*step.scorer, *step.judge))  # by models
    match step.stage:
        case "pretrain":
            return _pretrain(recipe, reports["pretrain"], network.parameter_count)
        case "sft":
            return _sft(recipe, reports["sft"])
        case "label":
            own, each = _sampling(recipe, "label", network), recipe.label.samples_per_prompt
            prompts = min(recipe.label.prompts, own.prompts * (1 - recipe.held_out / 2))
            answers = prompts * each * own.answer
            return Work(
                own.prompt + own.answer,
                read=prompts * own.prompt * (1 + scoring) + answers * scoring,
                decode=answers,
                rows=MAX_ROWS,
            )
        case "reward":
            return _reward(recipe, reports.get("reward"), network)
        case "finetune":
            return _finetune(recipe, reports["finetune"])
        case "dpo":
            return _dpo(recipe, reports.get("dpo"), network, scoring)
    return _online(recipe, step.stage, _sampling(recipe, step.stage, network), scoring)


def _pretrain(recipe: Recipe, report: Report, parameters: int) -> Work:
    facts, config = report.facts, recipe.pretrain
    document = facts["tokens"] / facts["records"]
    length = document / math.ceil(document / facts["max_length"])
    tokens = max(round(facts["tokens"] * facts["passes"]), 1)
    per_epoch = math.ceil(tokens / length / config.batch_size)
    steps = supervised.step_count(config, per_epoch, pretrain.default_epochs(recipe, parameters, tokens))
    held_out = facts["tokens"] * facts["held_out"] * (2 if recipe.model else 1)
    trained = steps * tokens / per_epoch
    return Work(length, config.batch_size * length, held_out, trained, 0, held_out, trained)


def _sft(recipe: Recipe, report: Report) -> Work:
    length, own = _tokens(report, recipe.sft.batch_size)
    taught = float(np.mean([sum(chat.answer_mask.sum() for chat in chats) for chats in report.sample]))
    train, unseen = map(len, split_train_held_out(report.examples, recipe.held_out))
    per_epoch = max(math.ceil(train / recipe.sft.batch_size), 1)
    trained = supervised.step_count(recipe.sft, per_epoch, sft.default_epochs(train)) * train / per_epoch
    measured = 2 * min(unseen, sft.MAX_HELD_OUT_CHATS)
    return Work(
        length,
        recipe.sft.batch_size * own,
        measured * own,
        trained * own,
        0,
        measured * taught,
        trained * taught,
    )


def _steps(config: FinetuneConfig | TranslateConfig, report: Report) -> int:
    per_epoch = math.ceil(report.facts["training_records"] / config.batch_size)
    return supervised.step_count(config, per_epoch, config.epochs)


def _finetune(recipe: Recipe, report: Report) -> Work:
    config, facts = recipe.finetune, report.facts
    own = facts["tokens_per_record"]
    trained = _steps(config, report) * config.batch_size * own
    return Work(
        own / facts["sequences_per_record"],
        config.batch_size * own,
        min(facts["records"] * recipe.held_out, finetune.MAX_HELD_OUT) * own,
        trained,
        train_logits=trained if config.lm_weight else 0,
    )


def _translate(recipe: Recipe, report: Report) -> Estimate:
    """An encoder-decoder is rehearsed whole, on as many sentences of the mean length as one forward takes."""
    config, tokens = recipe.translate, report.facts["tokens_per_record"]
    model = translate.new_model(recipe, report.tokenizer)
    network = as_translator(model, report.tokenizer, pick_device(recipe.device), recipe.precision)
    count, ids = (
        min(math.ceil(network.token_budget / tokens), config.batch_size),
        np.ones(round(tokens / 2), np.int32),
    )
    model.train()

    def learn() -> torch.Tensor:
        loss = translate.smoothed_loss(network, [translate.Sentence(ids, ids)] * count, 0.1)["loss"]
        loss.backward()
        return loss

    # Searching for a held-out sentence costs about as much as learning one for each beam.
    searched = min(report.facts["records"] * recipe.held_out, translate.MAX_HELD_OUT) * config.beams
    return Estimate(
        OVERHEAD * seconds_of(learn) / count * (_steps(config, report) * config.batch_size + searched),
        0.7e9 + 16 * network.parameter_count + count * tokens * network.activation_bytes * config.size,
        4 * network.parameter_count,
    )


def _pairs(
    recipe: Recipe, stage: str, report: Report | None, network: Network
) -> tuple[float, float, float, int]:
    """A sequence's length, the tokens that a pair adds to a batch, and the pairs trained on and held out."""
    config = getattr(recipe, stage)
    if report:
        length, own = _tokens(report, config.batch_size)
        # An answer that is in several pairs is read once.
        own *= len({(prompt_key(e.prompt), a) for e in report.examples for a in e.answers}) / (
            2 * len(report.examples)
        )
        train, unseen = map(len, split_train_held_out(report.examples, recipe.held_out))
    else:  # about half of the labelled pairs are ties
        sampling = _sampling(recipe, "label", network)
        each, prompts = recipe.label.samples_per_prompt, min(recipe.label.prompts, sampling.prompts)
        pairs = math.comb(each, 2) / 2
        length, own = sampling.prompt + sampling.answer, (sampling.prompt + each * sampling.answer) / pairs
        train, unseen = round(prompts * pairs), round(prompts * pairs * recipe.held_out / 2)
    per_epoch = max(math.ceil(train / config.batch_size), 1)
    trained = supervised.step_count(config, per_epoch, 1) * train / per_epoch
    return length, own, trained, min(unseen, preference_pairs.MAX_HELD_OUT_PROMPTS)


def _reward(recipe: Recipe, report: Report | None, network: Network) -> Work:
    config, sampling = recipe.reward, _sampling(recipe, "reward" if report else "label", network)
    length, own, trained, unseen = _pairs(recipe, "reward", report, network)
    calibration = min(config.calibration_prompts, sampling.prompts)
    read = unseen * own + calibration * (2 * sampling.prompt + sampling.answer)
    read += 2 * min(unseen, reward.PROBED_PROMPTS) * length
    return Work(
        length,
        config.batch_size * own,
        read,
        trained * own,
        calibration * sampling.answer,
        rows=max(calibration, 1),
    )


def _dpo(recipe: Recipe, report: Report | None, network: Network, scoring: int) -> Work:
    sampling = _sampling(recipe, "dpo", network)
    length, own, trained, unseen = _pairs(recipe, "dpo", report, network)
    watched = _watched(recipe, "dpo", sampling, round(trained))
    read = (trained + 2 * unseen) * own
    return Work(
        length,
        recipe.dpo.batch_size * own,
        read + watched * (sampling.prompt + sampling.answer) * (1 + scoring),
        trained * own,
        watched * sampling.answer,
        read / 2,  # about half of the tokens are answers
        trained * own / 2,
        MAX_ROWS,
    )


def _online(recipe: Recipe, stage: str, own: Sampling, scoring: int) -> Work:
    config = getattr(recipe, stage)
    episodes = config.rounds * config.batch_size
    watched = _watched(recipe, stage, own, episodes)
    prompt, length = own.prompt / config.samples_per_prompt, own.prompt + own.answer
    episode = prompt + own.answer
    read = episodes * (prompt + episode * (1 + min(scoring, 1))) + watched * length * (1 + scoring)
    answers, trained = episodes * own.answer, episodes * config.epochs
    return Work(
        length,
        config.batch_size * episode,
        read,
        trained * episode,
        answers + watched * own.answer,
        answers + watched * own.answer / 2,
        trained * own.answer,
        config.batch_size,
    )


def _watched(recipe: Recipe, stage: str, own: Sampling, answers: int) -> float:
    """The answers that the guard and the verdict sample."""
    config = getattr(recipe, stage)
    prompts, checks = (0, 0) if config.guard is False else guard.effort(answers)
    tested = min(config.test_prompts, own.prompts * recipe.held_out / 2)
    return float(prompts * (checks + 1) + tested * (2 + (config.best_of or final_eval.BEST_OF)))


def _tokens(report: Report, batch_size: int) -> tuple[float, float]:
    """The mean length of a sequence, and the tokens that a record adds to a batch."""
    batches = [
        report.sample[start : start + batch_size] for start in range(0, len(report.sample), batch_size)
    ]
    packed = sum(len(pack([chat.ids for chats in batch for chat in chats]).tokens) for batch in batches)
    return float(np.mean([len(chat.ids) for chats in report.sample for chat in chats])), packed / len(
        report.sample
    )


def _sampling(recipe: Recipe, stage: str, network: Network) -> Sampling:
    """Answers are taken to be as long as those that SFT teaches, or else two thirds of their limit."""
    examples = read_examples(recipe.prompts_of(stage) + recipe.feedback_of(stage), "prompts")[0]
    length, codec = supervised.max_length(recipe, stage, network.max_positions), network.codec
    room = default_max_new_tokens(
        examples, codec, length, getattr(recipe.keys_of(stage), "max_new_tokens", None)
    )
    drawn = sample_prompts(_some(examples), codec, 1 << 30, recipe.seed, Counter())
    prompts = [prompt.ids[room - length :] for prompt in drawn]
    distinct = len({prompt_key(example.prompt) for example in examples})
    answer = room * 2 / 3
    if recipe.sft.data:
        chats = read_examples(recipe.data_of("sft"), "sft")[0]
        taught = codec.tokenizer([chat.answers[0] for chat in _some(chats)], verbose=False)["input_ids"]
        answer = float(np.mean([min(len(ids) + 1, room) for ids in taught]))
    return Sampling(distinct, len(pack(prompts).tokens) / max(len(prompts), 1), answer)


def _some(examples: list[Example]) -> list[Example]:
    return examples[:: math.ceil(len(examples) / 64)]
