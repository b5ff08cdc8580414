"""A task head's answers, and how good they are."""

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
from trueup.stages.engine.statistics import ci_half_width, correlation


def case_outputs(task: Task, outputs: Tensor, sizes: list[int]) -> Tensor:
    """(cases, answers) from the head's (sequences, outputs), where `sizes` are each case's sequences."""
    if task.kind == "multiple-choice":
        return pad_sequence(list(outputs[:, 0].split(sizes)), batch_first=True, padding_value=-torch.inf)
    # The head is linear, so adding its outputs for both orders of a pair is adding their hidden states.
    return outputs.unflatten(0, (len(sizes), -1)).sum(1)


@torch.no_grad()
def answers(network: Network, task: Task, cases: Sequence[LabelledText]) -> list[float]:
    """For each case, what `Task.target` is to be."""
    encoded = encode_task_inputs(task, cases, network.codec.tokenizer)
    sequences = [ids for own in encoded for ids in own]
    hidden = torch.cat(infer(network, hidden_states, sequences, last_tokens(sequences)))
    outputs = case_outputs(task, head_of(network.model)(hidden.to(network.device)), list(map(len, encoded)))
    return list((outputs[:, 0] if task.graded else outputs.argmax(1)).tolist())


def task_scores(task: Task, cases: Sequence[LabelledText], given: Sequence[float]) -> dict[str, Any]:
    ours, wanted = np.array(given), np.array([task.target(case) for case in cases])
    if task.graded:
        return {
            "pearson": correlation(ours, wanted),
            "mean_error": float(abs(ours - wanted).mean() * task.scale),
        }
    right = (ours == wanted).astype(float)
    scores = {"accuracy": float(right.mean()), "accuracy_margin": ci_half_width(right[:, None].tolist())}
    # What always giving the same answer gets.
    scores["majority_accuracy"] = float(np.bincount(wanted.astype(int)).max() / len(wanted))
    return scores | ({"matthews": matthews(ours, wanted)} if task.classes else {})


def matthews(ours: NDArray[Any], wanted: NDArray[Any]) -> float:
    """For any number of classes (Gorodkin, 2004). It is 0 if either side is constant."""
    classes = max(ours.max(), wanted.max()) + 1
    first, second = (np.bincount(own, minlength=classes) / len(own) for own in (ours, wanted))
    spread = np.sqrt((1 - first @ first) * (1 - second @ second))
    return float(((ours == wanted).mean() - first @ second) / spread) if spread else 0.0
