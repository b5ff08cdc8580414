"""One update of the weights from a batch, in one process or shared out by DDP."""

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
from trueup.stages.engine.training.optim import MAX_GRAD_NORM, load_optimizer_state, moments


class Trainable(Protocol):
    """Sequences that must go through one forward, and how many terms they add to the loss."""

    @property
    def sequences(self) -> Sequence[Tokens]: ...

    @property
    def terms(self) -> int: ...


# Sums over the items' terms, never means: "loss" is minimised and the rest is logged.
type Loss[Item: Trainable] = Callable[[Network, list[Item]], dict[str, Tensor]]


@dataclass(frozen=True)
class LossTerm[Item: Trainable]:
    """Items whose mean loss an update lowers."""

    items: Sequence[Item]
    loss: Loss[Item]
    weight: float = 1.0
    prefix: str = ""  # of its names in the log


class Objective(nn.Module):
    """Everything trainable behind one forward, which is where DDP and DeepSpeed put their hooks."""

    def __init__(self, network: Network, parts: nn.Module | None = None) -> None:
        super().__init__()
        self.parts = parts or nn.ParameterList(network.trained_weights.values())
        self._network = network

    def forward(self, loss: Loss[Any], items: list[Any], weight: float) -> dict[str, Tensor]:
        return {name: total * weight for name, total in loss(self._network, items).items()}


class Updater:
    """Every process holds the whole model, and all make the same update."""

    sharded = False

    def __init__(self, job: Job, network: Network, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._accelerator, self._network, self._optimizers = job.accelerator, network, optimizers
        if job.recipe.gradient_checkpointing:
            network.use_fast_path = False  # checkpointing lives in the stock modules
            _checkpoint_layers(network.model)
        self._groups = [(group, group["lr"]) for optimizer in optimizers for group in optimizer.param_groups]
        self._keys = [[weight for group in o.param_groups for weight in group["params"]] for o in optimizers]
        self.name = "optimizer"  # of the file that holds its state
        self._objective = self._prepare()

    def update(self, goals: Sequence[LossTerm[Any]], rate_factor: float) -> dict[str, float]:
        """Returns what to log. If that is not finite, neither was the gradient."""
        for group, peak in self._groups:
            group["lr"] = peak * rate_factor
        accumulate = partial(self._accumulate, goals)
        if self._accelerator.num_processes == 1:  # one of several processes cannot start again by itself
            means = retry_on_oom(self._network, accumulate, self._objective.zero_grad)
        else:
            means = accumulate()
        norm = self._step(sum(means.values()))
        return means | {"learning_rate": self._groups[0][0]["lr"], "gradient_norm": norm}

    def gather(self) -> None:
        """Bring the stage's network up to date with the updates."""

    def close(self) -> None:
        self._accelerator.free_memory()

    def state(self) -> Any:
        return list(map(moments, self._optimizers, self._keys, strict=True))

    def restore(self, state: Any) -> None:
        for optimizer, keys, own in zip(self._optimizers, self._keys, state, strict=True):
            load_optimizer_state(optimizer, keys, own)

    def _prepare(self) -> Any:
        return self._accelerator.prepare_model(Objective(self._network))

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._accelerator.no_sync(self._objective)

    def _backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    def _step(self, total: float) -> float:
        """Step, unless the loss or a gradient is not finite. Returns the first optimizer's gradient norm."""
        norms = [float(self._accelerator.clip_grad_norm_(weights, MAX_GRAD_NORM)) for weights in self._keys]
        if not math.isfinite(sum(norms) + total):
            return math.nan
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return norms[0]

    def _accumulate(self, goals: Sequence[LossTerm[Any]]) -> dict[str, float]:
        """Leave the gradient of the goals' mean losses on the weights, however they have to be split."""
        accelerator, processes = self._accelerator, self._accelerator.num_processes
        totals: dict[str, Tensor] = {}
        for goal in goals:
            terms = sum(item.terms for item in goal.items)
            parts = split_by_budget([i.sequences for i in goal.items], self._network.token_budget, processes)
            own = parts[accelerator.process_index :: processes]
            for number, part in enumerate(own, start=1):
                with self._accumulating(last=goal is goals[-1] and number == len(own)):
                    # A process without work runs some at zero weight, or the others would wait for ever.
                    items = [goal.items[index] for index in part or [0]]
                    sums = self._objective(goal.loss, items, bool(part) / terms)
                    # DDP and DeepSpeed average gradients, and these must add up.
                    self._backward(sums["loss"] * (processes * goal.weight))
                for name, value in sums.items():
                    totals[goal.prefix + name] = totals.get(goal.prefix + name, 0) + value.detach()
        values = accelerator.reduce(torch.stack(list(totals.values())), "sum")
        return dict(zip(totals, values.tolist(), strict=True))


def _checkpoint_layers(model: Any) -> None:
    model.activation_checkpointing_enable({"use_reentrant": False})
    # Layers recompute only in training mode. Their children stay in eval mode, which keeps dropout off.
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False) and not hasattr(module, "config_class"):
            module.training = True
