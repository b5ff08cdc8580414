"""One optimizer step: micro-batches, gradient accumulation and clipping, in one process or with DDP."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from trueup.data.types import Tokens
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.memory import retry_on_oom
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import split_by_budget
from trueup.stages.engine.training.optim import MAX_GRAD_NORM, load_optimizer_state, optimizer_state


class Trainable(Protocol):
    """An item of a batch. It is never split across micro-batches."""

    @property
    def sequences(self) -> Sequence[Tokens]:
        """The token sequences that must go through one forward together."""

    @property
    def terms(self) -> int:
        """How many terms the item adds to the loss, such as tokens or pairs. The mean is over all terms."""


# A loss function takes a micro-batch and returns sums over its terms, never means. The sum called "loss" is
# minimised, and the others are only logged.
type Loss[Item: Trainable] = Callable[[Network, list[Item]], dict[str, Tensor]]


@dataclass(frozen=True)
class WeightedLoss[Item: Trainable]:
    """A batch and its loss function. An update minimises the weighted sum of such batches' mean losses."""

    items: Sequence[Item]
    loss: Loss[Item]
    weight: float = 1.0
    log_prefix: str = ""


class Objective(nn.Module):
    """A module that holds all trained weights and computes the loss. DDP and DeepSpeed put hooks on it."""

    def __init__(self, network: Network, trained: nn.Module | None = None) -> None:
        super().__init__()
        self.trained = trained or nn.ParameterList(network.trained_weights.values())
        self._network = network

    def forward(self, loss: Loss[Any], items: list[Any], scale: float) -> dict[str, Tensor]:
        return {name: total * scale for name, total in loss(self._network, items).items()}


class Updater:
    """Makes optimizer steps where every process holds the whole model and the optimizers' whole state."""

    sharded = False

    def __init__(self, job: Job, network: Network, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self.file_name = "optimizer"  # of the checkpoint file that holds the optimizers' state
        self._accelerator = job.accelerator
        self._network = network
        self._optimizers = optimizers
        if job.recipe.gradient_checkpointing:
            enable_gradient_checkpointing(network)
        self._groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._peak_lrs = [group["lr"] for group in self._groups]
        self._weights_by_optimizer = [_weights_of(optimizer) for optimizer in optimizers]
        self._objective = self._prepare()

    def update(self, losses: Sequence[WeightedLoss[Any]], lr_factor: float) -> dict[str, float]:
        """Make one step at `lr_factor` times the peak learning rate. Returns the values to log.

        The logged gradient norm is NaN if the loss or a gradient was not finite.
        """
        for group, peak_lr in zip(self._groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_factor
        accumulate = partial(self._accumulate_gradients, losses)
        if self._accelerator.num_processes == 1:
            means = retry_on_oom(self._network, accumulate, self._objective.zero_grad)
        else:  # One of several processes cannot start the batch again by itself.
            means = accumulate()
        gradient_norm = self._step(sum(means.values()))
        return means | {"learning_rate": self._groups[0]["lr"], "gradient_norm": gradient_norm}

    def gather_weights(self) -> None:
        """Bring the stage's network up to date with the updates. Without sharding it always is."""

    def restart_from(self, weights: dict[str, Tensor]) -> None:
        """Go on from these trained weights, without the momentum and the step sizes of the path so far."""
        self._load_weights(weights)
        for optimizer in self._optimizers:
            for moments in optimizer.state.values():
                for moment in moments.values():
                    moment.zero_()

    def close(self) -> None:
        self._accelerator.free_memory()

    def state_dict(self) -> Any:
        return list(map(optimizer_state, self._optimizers, self._weights_by_optimizer, strict=True))

    def load_state_dict(self, state: Any) -> None:
        for optimizer, weights, saved in zip(
            self._optimizers, self._weights_by_optimizer, state, strict=True
        ):
            load_optimizer_state(optimizer, weights, saved)

    def _load_weights(self, weights: dict[str, Tensor]) -> None:
        self._network.load_weights(weights)

    def _prepare(self) -> Any:
        return self._accelerator.prepare_model(Objective(self._network))

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        return nullcontext() if enabled else self._accelerator.no_sync(self._objective)

    def _backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def _step(self, total_loss: float) -> float:
        """Step, unless the loss or a gradient is not finite. Returns the first optimizer's gradient norm."""
        norms = [
            float(self._accelerator.clip_grad_norm_(weights, MAX_GRAD_NORM))
            for weights in self._weights_by_optimizer
        ]
        if not math.isfinite(sum(norms) + total_loss):
            return math.nan
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return norms[0]

    def _accumulate_gradients(self, losses: Sequence[WeightedLoss[Any]]) -> dict[str, float]:
        """Leave the gradient of the mean losses on the weights. Returns the means, over all processes."""
        processes = self._accelerator.num_processes
        totals: dict[str, Tensor] = {}
        for weighted in losses:
            count = sum(item.terms for item in weighted.items)
            micro_batches = self._micro_batches(weighted.items)
            for number, items in enumerate(micro_batches, start=1):
                is_last = weighted is losses[-1] and number == len(micro_batches)
                # A process without work runs one item at zero weight, or the others would wait for ever.
                scale = 1 / count if items else 0.0
                with self._gradient_sync(enabled=is_last):
                    shares = self._objective(weighted.loss, items or [weighted.items[0]], scale)
                    # DDP and DeepSpeed average the processes' gradients, but these have to add up.
                    self._backward(shares["loss"] * (processes * weighted.weight))
                for name, share in shares.items():
                    key = weighted.log_prefix + name
                    totals[key] = totals.get(key, 0) + share.detach()
        means = self._accelerator.reduce(torch.stack(list(totals.values())), "sum")
        return dict(zip(totals, means.tolist(), strict=True))

    def _micro_batches[Item: Trainable](self, items: Sequence[Item]) -> list[list[Item]]:
        """This process's share of the items. All processes get equally many lists, so some may be empty."""
        processes = self._accelerator.num_processes
        parts = split_by_budget([item.sequences for item in items], self._network.token_budget, processes)
        local_parts = parts[self._accelerator.process_index :: processes]
        return [[items[index] for index in part] for part in local_parts]


def enable_gradient_checkpointing(network: Network) -> None:
    """Make the network's layers recompute their activations. Only the stock modules can do that."""
    network.use_fast_path = False
    network.model.activation_checkpointing_enable({"use_reentrant": False})
    # Layers recompute only in training mode. Their children stay in eval mode, which keeps dropout off.
    for module in network.model.modules():
        if getattr(module, "gradient_checkpointing", False) and not hasattr(module, "config_class"):
            module.training = True


def _weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
