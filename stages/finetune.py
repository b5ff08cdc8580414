"""GPT-1's fine-tuning: a linear head for one task, while the model goes on predicting text."""

import copy
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.data.chat.codec import ChatCodec
from trueup.data.formats.labelled import read_labelled_texts, split_hash_of_text
from trueup.data.formats.task_encoding import TASK_TOKENS, Task, encode_task_inputs, task_of, with_task_tokens
from trueup.data.io.records import ReadStats
from trueup.data.splits import split_train_held_out
from trueup.data.types import Tokens, nothing_usable
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.classification import answers, case_outputs, task_scores
from trueup.stages.engine.metrics.likelihood import plain_ids
from trueup.stages.engine.modeling import loading
from trueup.stages.engine.modeling.forward import hidden_states, last_tokens, next_logprobs
from trueup.stages.engine.modeling.lora import merge_adapters
from trueup.stages.engine.modeling.network import Network, head_name
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.training import supervised

MAX_LENGTH, MAX_HELD_OUT = 512, 2000


@dataclass(frozen=True, slots=True)
class Lesson:
    sequences: list[Tokens]
    target: float
    terms: int = 1


def run(job: Job) -> Result:
    assert job.start
    config, stats = job.recipe.finetune, ReadStats()
    cases = read_labelled_texts(job.data, stats, labelled=True)
    task, counts = task_of(cases, config.task), stats.dropped
    taught, unseen = split_train_held_out(cases, job.recipe.held_out, split_hash_of_text)
    if not taught:
        raise nothing_usable(job.data, counts, "Add records, or lower held_out.")
    unseen = unseen[:MAX_HELD_OUT]
    counts.update({"training records": len(taught), "held-out records": len(unseen)})

    load = loading.load_policy if config.pretrained else loading.randomly_initialised_policy
    network = load(job.start, job.accelerator.device, job.recipe.precision)
    tokenizer = task_tokenizer(job.recipe, network.codec.tokenizer, network.max_positions)
    teach_marks(network, tokenizer)
    classifier = empty_classifier(network, task)
    derived = supervised.make_trainable(job, network)
    width = network.model.get_output_embeddings().weight.shape[1]
    network.model.score = nn.Linear(width, classifier.config.num_labels, bias=False, device=network.device)
    nn.init.zeros_(network.model.score.weight)

    encoded = encode_task_inputs(task, taught, tokenizer)
    counts["at max_length"] = sum(max(map(len, own)) == tokenizer.model_max_length for own in encoded)
    lessons = [Lesson(own, task.target(case)) for own, case in zip(encoded, taught, strict=True)]
    loss = partial(task_loss, task=task, lm_weight=config.lm_weight)
    timing, schedule = supervised.supervise(
        job, network, lessons, loss, derived["learning_rate"], config.epochs
    )

    given = map_across_ranks(job.accelerator, partial(answers, network, task), unseen)
    metrics = task_scores(task, unseen, given) if unseen else {}
    if job.accelerator.is_main_process:
        merge_adapters(network)
        setattr(classifier, classifier.base_model_prefix, network.model.base_model)
        setattr(classifier, head_name(classifier), network.model.score)
        loading.save_plain(classifier, tokenizer, job.folder)
    derived |= schedule | {"task": task.kind, "max_length": tokenizer.model_max_length}
    return Result(metrics | timing, derived, counts, network.parameter_count)


def task_loss(network: Network, lessons: list[Lesson], task: Task, lm_weight: float) -> dict[str, Tensor]:
    """For each case, the task's loss plus `lm_weight` times the mean next-token loss of its texts."""
    sequences = [ids for lesson in lessons for ids in lesson.sequences]
    wanted = last_tokens(sequences) if not lm_weight else [np.arange(len(ids)) for ids in sequences]
    hidden, ends = hidden_states(network, sequences, wanted), np.cumsum(list(map(len, wanted))) - 1
    outputs = case_outputs(task, network.model.score(hidden[ends]), [len(own.sequences) for own in lessons])
    targets = torch.tensor([lesson.target for lesson in lessons], device=network.device)
    if task.graded:
        sums = {"task_loss": F.mse_loss(outputs[:, 0], targets, reduction="sum")}
    else:
        sums = {"task_loss": F.cross_entropy(outputs, targets, reduction="sum")}
        sums["accuracy"] = (outputs.argmax(1) == targets).sum()
    if not lm_weight:
        return {"loss": sums.pop("task_loss")} | sums
    # The marks say nothing about the text, so they are not to be predicted.
    following = np.concatenate([np.roll(ids, -1) for ids in sequences])
    taught = ~np.isin(following, network.codec.tokenizer.convert_tokens_to_ids(TASK_TOKENS))
    taught[ends] = False
    owners = np.repeat(np.arange(len(lessons)), [sum(map(len, own.sequences)) for own in lessons])[taught]
    shares = torch.as_tensor(1 / np.bincount(owners)[owners], dtype=torch.float32, device=network.device)
    sums["lm_loss"] = -next_logprobs(network, hidden[torch.as_tensor(taught)], following[taught]) @ shares
    return {"loss": sums["task_loss"] + lm_weight * sums["lm_loss"]} | sums


@torch.no_grad()
def teach_marks(network: Network, tokenizer: Any) -> None:
    """The marks start as tokens of like meaning. So adapters can do without training them, which is slow."""
    loading.fit_embeddings(network.model, tokenizer)
    alike = [tokenizer.eos_token_id, *(ids[-1] for ids in plain_ids(network, ["\n", "="]))]
    weight = network.model.get_input_embeddings().weight
    weight[tokenizer.convert_tokens_to_ids(TASK_TOKENS)] = weight[alike]
    network.codec = ChatCodec(tokenizer)


def task_tokenizer(recipe: Recipe, tokenizer: Any, context: int) -> Any:
    return with_task_tokens(tokenizer, supervised.max_length(recipe, "finetune", context, MAX_LENGTH))


def empty_classifier(network: Network, task: Task) -> Any:
    """The stock class that the result is saved as, without weights."""
    config = copy.deepcopy(network.model.config)
    config.id2label = dict(enumerate(task.classes or ["score"]))
    config.label2id = {name: number for number, name in config.id2label.items()}
    config.pad_token_id, config.labelling_task = network.codec.tokenizer.pad_token_id, asdict(task)
    config.problem_type = "single_label_classification" if task.classes else "regression"
    try:
        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    except ValueError:
        raise UserError(
            f"transformers has no classifier for {config.model_type} models. Start from another architecture."
        ) from None
