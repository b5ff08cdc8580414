"""The predictions of a model with a task head, and their accuracy or correlation with the labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trueup.data.formats.labelled import LabelledText
from trueup.data.formats.task_encoding import Task, encode_task_inputs
from trueup.stages.engine.modeling.forward import hidden_states, infer, last_tokens
from trueup.stages.engine.modeling.network import Network, head_of
from trueup.stages.engine.statistics import accuracy_metrics, correlation


def example_logits(task: Task, outputs: Tensor, sequence_counts: list[int]) -> Tensor:
    """(examples, classes or choices) logits. A regression task has one column, which is its prediction.

    Args:
        task: The task that the head was trained on.
        outputs: (sequences, head outputs) for the sequences of all examples, in order.
        sequence_counts: How many sequences each example has: one per choice, or per order of a pair.
    """
    if task.kind == "multiple-choice":
        choice_logits = outputs[:, 0].split(sequence_counts)
        return pad_sequence(list(choice_logits), batch_first=True, padding_value=-torch.inf)
    # The head is linear, so adding its outputs for both orders of a pair is adding their hidden states.
    return outputs.unflatten(0, (len(sequence_counts), -1)).sum(1)


@torch.no_grad()
def answers(network: Network, task: Task, examples: Sequence[LabelledText]) -> list[float]:
    """Each example's predicted class index or normalised value, which is what `Task.target` gives."""
    encoded = encode_task_inputs(task, examples, network.codec.tokenizer)
    sequences = [token_ids for example_sequences in encoded for token_ids in example_sequences]
    last_states = torch.cat(infer(network, hidden_states, sequences, last_tokens(sequences)))
    head_outputs = head_of(network.model)(last_states.to(network.device))
    logits = example_logits(task, head_outputs, [len(example_sequences) for example_sequences in encoded])
    predictions = logits[:, 0] if task.graded else logits.argmax(1)
    return predictions.tolist()


def task_scores(task: Task, examples: Sequence[LabelledText], predictions: Sequence[float]) -> dict[str, Any]:
    """Correlation and mean absolute error for a regression task, and accuracy for any other."""
    predicted = np.array(predictions)
    targets = np.array([task.target(example) for example in examples])
    if task.graded:
        return {
            "pearson": correlation(predicted, targets),
            "mean_error": float(abs(predicted - targets).mean() * task.scale),
        }
    metrics = accuracy_metrics(predicted == targets)
    # The baseline of always predicting the most common label.
    metrics["majority_accuracy"] = float(np.bincount(targets.astype(int)).max() / len(targets))
    if task.classes:
        metrics["matthews"] = matthews_correlation(predicted, targets)
    return metrics


def matthews_correlation(predicted: NDArray[Any], targets: NDArray[Any]) -> float:
    """The Matthews correlation for any number of classes (Gorodkin, 2004). 0 if either side is constant."""
    class_count = max(predicted.max(), targets.max()) + 1
    predicted_shares = np.bincount(predicted, minlength=class_count) / len(predicted)
    target_shares = np.bincount(targets, minlength=class_count) / len(targets)
    normalizer = np.sqrt((1 - predicted_shares @ predicted_shares) * (1 - target_shares @ target_shares))
    if not normalizer:
        return 0.0
    accuracy = (predicted == targets).mean()
    chance_accuracy = predicted_shares @ target_shares
    return float((accuracy - chance_accuracy) / normalizer)
