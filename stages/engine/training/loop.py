"""The one training loop. A stage supplies batches and a loss; everything else happens here."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch

from trueup.configs.errors import UserError
from trueup.stages.engine.job import METRICS_FILE, Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import progress
from trueup.stages.engine.training.optim import trapezoidal_schedule
from trueup.stages.engine.training.step import Loss, LossTerm, Trainable, Updater
from trueup.stages.engine.training.trackers import tracking
from trueup.stages.engine.training.zero import ZeroUpdater


@dataclass(frozen=True)
class Batch[Item: Trainable]:
    """The items of one update, the same on every process, and anything to log with it."""

    items: Sequence[Item]
    logs: dict[str, Any] = field(default_factory=dict)
    mixed: Sequence[LossTerm[Any]] = ()  # other losses to lower in the same update
    resumable: bool = True  # the batches that follow can be made again from a checkpoint


class Carried(Protocol):
    """What a stage keeps from batch to batch, as dicts and lists of tensors and plain values."""

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


def fit[Item: Trainable](
    job: Job,
    network: Network,
    batches: Callable[[int], Iterable[Batch[Item]]],
    loss: Loss[Item],
    optimizers: Sequence[torch.optim.Optimizer],
    steps: int,
    *,
    carried: Mapping[str, Carried] | None = None,
    rates: Callable[[int], float] | None = None,
    shown: Sequence[str] = ("loss",),
) -> dict[str, Any]:
    """Make up to `steps` updates, going on from the last checkpoint. Returns their number and their time.

    `batches(n)` gives those that follow the first n. With `carried`, they may depend on the network.
    `rates` gives each step's share of the peak learning rate.
    """
    checkpoints, carried = job.checkpoints, carried or {}
    if checkpoints.last:
        network.load_weights(checkpoints.read("weights"))
        for name, own in carried.items():
            own.restore(checkpoints.read(name))
    done, rates = checkpoints.step, rates or partial(trapezoidal_schedule, steps=steps, warmup=0.05)
    with checkpoints.running(job.folder / METRICS_FILE):
        if not checkpoints.finished:
            with (
                closing(_updater(job, network, optimizers, samples=bool(carried))) as updater,
                progress("training", steps, done) as advance,
                tracking(job) as track,
            ):
                states = partial(_states, job, network, carried, updater)
                for step, batch in zip(range(done, steps), batches(done), strict=False):
                    goals = [LossTerm(batch.items, loss), *batch.mixed]
                    line = updater.update(goals, rates(step))
                    if not math.isfinite(line["gradient_norm"]):
                        if not carried and not updater.sharded:  # nothing has moved on since the last update
                            checkpoints.save(done, states)
                        raise _diverged(job, f"at step {step + 1}: the loss or its gradient is not finite")
                    done = step + 1
                    line = {"step": done, **line, "seconds": checkpoints.clock(), **batch.logs}
                    checkpoints.write(line)
                    track(line)
                    advance(1, "  ".join(f"{name} {line[name]:.3f}" for name in shown))
                    if batch.resumable and done < steps:
                        if carried:
                            updater.gather()
                        checkpoints.reached(done, states)
                checkpoints.save(done, partial(states, moments=False), finished=True)
    return {"steps": done, "train_seconds": round(checkpoints.seconds, 3)}


def _updater(
    job: Job, network: Network, optimizers: Sequence[torch.optim.Optimizer], *, samples: bool
) -> Updater:
    updater = (
        ZeroUpdater(job, network, optimizers, samples=samples)
        if job.sharded
        else Updater(job, network, optimizers)
    )
    if last := job.checkpoints.last:
        if (state := job.checkpoints.read(updater.name)) is None:
            _, *launch = next(last.glob("optimizer*")).stem.split("-")
            settings = f"zero={launch[0][-1]} on {launch[-1]} processes" if launch else "zero=0"
            raise UserError(
                f"{job.stage} was begun with {settings}, and its optimizer's state fits no other launch. "
                "Go on that way, or give up its progress with 'trueup clean --unfinished'."
            )
        updater.restore(state)
    return updater


def _states(
    job: Job, network: Network, carried: Mapping[str, Carried], updater: Updater, *, moments: bool = True
) -> dict[str, Any]:
    updater.gather()
    weights = network.trained_weights
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise _diverged(job, "in its last update: the weights are not finite")
    is_main = job.accelerator.is_main_process
    states = {"weights": weights, **{name: own.state() for name, own in carried.items()}} if is_main else {}
    return states | ({updater.name: updater.state()} if moments and (is_main or updater.sharded) else {})


def _diverged(job: Job, cause: str) -> UserError:
    return UserError(
        f"{job.stage} diverged {cause}. {job.checkpoints.whereabouts()} "
        f"Lower {job.stage}.learning_rate, or set precision=fp32."
    )


def shuffled_batches[Item: Trainable](
    items: Sequence[Item], batch_size: int, seed: int, size: Callable[[Item], int], start: int = 0
) -> Iterator[Batch[Item]]:
    """Batches of `batch_size` for ever, in a new order each epoch. An epoch's last batch may be smaller."""
    return itertools.islice(_epochs(items, batch_size, random.Random(seed), size), start, None)


def _epochs[Item: Trainable](
    items: Sequence[Item], batch_size: int, rng: random.Random, size: Callable[[Item], int]
) -> Iterator[Batch[Item]]:
    while True:
        batch: list[Item] = []
        filled = 0
        for item in map(items.__getitem__, rng.sample(range(len(items)), len(items))):
            batch.append(item)
            filled += size(item)
            # The overshoot counts against the next batch, so that batches have the asked size on average.
            if filled >= batch_size:
                yield Batch(batch)
                batch, filled = [], filled % batch_size
        if batch:
            yield Batch(batch)
