"""GPT-1's fine-tuning (Radford et al., 2018): a linear head for a task, and an auxiliary language-model loss.

Each record becomes one or more sequences, which special task tokens delimit. The head reads the hidden state
at the last token. It is put on the language model, so that one forward serves both losses, and only the saved
model is a stock classifier.
"""

import copy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.configs.stage_configs import FinetuneConfig
from trueup.data.chat.codec import ChatCodec
from trueup.data.formats.labelled import labelled_split_hash, read_labelled_texts
from trueup.data.formats.task_encoding import TASK_TOKENS, Task, encode_task_inputs, task_of, with_task_tokens
from trueup.data.io.records import ReadStats
from trueup.data.splits import split_train_held_out
from trueup.data.types import Tokens, nothing_usable
from trueup.stages.engine.job import Job, Result
from trueup.stages.engine.metrics.classification import answers, example_logits, task_scores
from trueup.stages.engine.metrics.likelihood import encode_plain
from trueup.stages.engine.modeling import loading
from trueup.stages.engine.modeling.forward import hidden_states, last_tokens, next_logprobs
from trueup.stages.engine.modeling.lora import merge_adapters
from trueup.stages.engine.modeling.network import Network, head_name
from trueup.stages.engine.runtime.distributed import map_across_ranks
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.batches import plan_batches
from trueup.stages.engine.training.loop import Trainer
from trueup.stages.engine.training.optim import adamw

DEFAULT_MAX_LENGTH = 512
MAX_HELD_OUT = 2000


@dataclass(frozen=True, slots=True)
class EncodedRecord:
    sequences: list[Tokens]  # several for multiple choice and similarity
    target: float  # the index of a class or a choice, or a grade
    terms: int = 1


def run(job: Job[FinetuneConfig]) -> Result:
    assert job.start
    config = job.config
    stats = ReadStats()
    records = read_labelled_texts(job.data, stats, labelled=True)
    task = task_of(records, config.task)
    counts = stats.dropped
    train_records, held_out = split_train_held_out(records, job.recipe.held_out, labelled_split_hash)
    if not train_records:
        raise nothing_usable(job.data, counts, "Add records, or lower held_out.")
    held_out = held_out[:MAX_HELD_OUT]
    counts.update({"training records": len(train_records), "held-out records": len(held_out)})

    load = loading.load_policy if config.pretrained else loading.randomly_initialised_policy
    network = load(job.start, job.accelerator.device, job.recipe.precision)
    tokenizer = task_tokenizer(job.recipe, network.codec.tokenizer, network.max_positions)
    network = add_task_embeddings(network, tokenizer)
    classifier = empty_classifier(network, task)
    derived = supervised.make_trainable(job, network)
    add_head(network, classifier.config.num_labels)

    encoded = encode_task_inputs(task, train_records, tokenizer)
    train = list(map(EncodedRecord, encoded, map(task.target, train_records), strict=True))
    max_length = tokenizer.model_max_length
    counts["at max_length"] = sum(max(map(len, sequences)) == max_length for sequences in encoded)

    batches, length = plan_batches(job, train)
    lr = derived["learning_rate"]
    trainer = Trainer(job, network, [adamw(network.model.parameters(), lr)], length.steps)
    trainer.fit(batches, partial(task_loss, task=task, lm_weight=config.lm_weight))

    predictions = map_across_ranks(job.accelerator, partial(answers, network, task), held_out)
    metrics = task_scores(task, held_out, predictions) if held_out else {}
    if job.accelerator.is_main_process:
        save_classifier(job, network, classifier)
    derived |= length.derived | {"task": task.kind, "max_length": max_length}
    return Result(metrics | trainer.metrics, derived, counts, network.parameter_count)


def task_loss(
    network: Network, records: list[EncodedRecord], task: Task, lm_weight: float
) -> dict[str, Tensor]:
    """The task's loss plus `lm_weight` times the language-model loss, summed over the records."""
    sequences = [ids for record in records for ids in record.sequences]
    # Only the language-model loss needs the hidden states before the last.
    positions = [np.arange(len(ids)) for ids in sequences] if lm_weight else last_tokens(sequences)
    hidden = hidden_states(network, sequences, positions)
    last_rows = np.cumsum(list(map(len, positions))) - 1

    sequence_counts = [len(record.sequences) for record in records]
    outputs = example_logits(task, network.model.score(hidden[last_rows]), sequence_counts)
    targets = torch.tensor([record.target for record in records], device=network.device)
    if task.graded:
        loss = F.mse_loss(outputs[:, 0], targets, reduction="sum")
        logs = {}
    else:
        loss = F.cross_entropy(outputs, targets, reduction="sum")
        logs = {"accuracy": (outputs.argmax(1) == targets).sum()}
    if not lm_weight:
        return {"loss": loss, **logs}
    lm_loss = language_model_loss(network, records, hidden, last_rows)
    return {"loss": loss + lm_weight * lm_loss, "task_loss": loss, **logs, "lm_loss": lm_loss}


def language_model_loss(
    network: Network, records: list[EncodedRecord], hidden: Tensor, last_rows: np.ndarray
) -> Tensor:
    """The sum of each record's mean next-token loss.

    Args:
        hidden: (tokens, hidden_size) hidden states of all the records' sequences, one after another.
        last_rows: The row of each sequence's last token, which has no next token.
    """
    next_ids = np.concatenate([np.roll(ids, -1) for record in records for ids in record.sequences])
    # The task tokens say nothing about the text, so they are not to be predicted.
    is_target = ~np.isin(next_ids, network.codec.tokenizer.convert_tokens_to_ids(TASK_TOKENS))
    is_target[last_rows] = False

    record_lengths = [sum(map(len, record.sequences)) for record in records]
    record_of_target = np.repeat(np.arange(len(records)), record_lengths)[is_target]
    targets_in_record = np.bincount(record_of_target)[record_of_target]
    weights = torch.as_tensor(1 / targets_in_record, dtype=torch.float32, device=network.device)
    return -next_logprobs(network, hidden[torch.as_tensor(is_target)], next_ids[is_target]) @ weights


def task_tokenizer(recipe: Recipe, tokenizer: Any, max_positions: int) -> Any:
    """The model's tokenizer with the task tokens, and with the stage's `max_length`."""
    max_length = supervised.max_length(recipe, "finetune", max_positions, DEFAULT_MAX_LENGTH)
    return with_task_tokens(tokenizer, max_length)


@torch.no_grad()
def add_task_embeddings(network: Network, tokenizer: Any) -> Network:
    """Give the model embeddings for the tokenizer's task tokens. Returns a network with that tokenizer.

    They start as copies of tokens of similar meaning, so that LoRA need not train them, which is slow.
    """
    loading.fit_embeddings(network.model, tokenizer)
    similar_ids = [tokenizer.eos_token_id, *(ids[-1] for ids in encode_plain(network, ["\n", "="]))]
    embeddings = network.model.get_input_embeddings().weight
    embeddings[tokenizer.convert_tokens_to_ids(TASK_TOKENS)] = embeddings[similar_ids]
    return replace(network, codec=ChatCodec(tokenizer))


def add_head(network: Network, label_count: int) -> None:
    """Put the task's linear head on the language model, as `score`. It starts at zero."""
    input_size = network.model.get_output_embeddings().weight.shape[1]
    network.model.score = nn.Linear(input_size, label_count, bias=False, device=network.device)
    nn.init.zeros_(network.model.score.weight)


def empty_classifier(network: Network, task: Task) -> Any:
    """The stock classifier that the result is saved as, without weights. Making it early fails early."""
    config = copy.deepcopy(network.model.config)
    config.id2label = dict(enumerate(task.classes or ["score"]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.pad_token_id = network.codec.tokenizer.pad_token_id
    config.labelling_task = asdict(task)
    config.problem_type = "single_label_classification" if task.classes else "regression"
    try:
        with torch.device("meta"):
            return AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    except ValueError:
        raise UserError(
            f"transformers has no classifier for {config.model_type} models. Start from another architecture."
        ) from None


def save_classifier(job: Job, network: Network, classifier: Any) -> None:
    """Merge any adapters, move the trained body and head into the empty classifier, and save that."""
    merge_adapters(network)
    setattr(classifier, classifier.base_model_prefix, network.model.base_model)
    setattr(classifier, head_name(classifier), network.model.score)
    loading.save_plain(classifier, network.codec.tokenizer, job.folder)
