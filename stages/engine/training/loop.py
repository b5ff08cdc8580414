"""The training loop, as an object that a stage drives.

    trainer = Trainer(job, network, optimizers, steps)
    with trainer.running():
        for iteration in trainer.iterations():
            trainer.update(batch, loss)

The stage decides what to train on. The trainer owns the optimizers, the learning rate schedule, the log and
the checkpoints.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Protocol

import torch

from trueup.configs.errors import UserError
from trueup.stages.engine.job import METRICS_FILE, Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import progress
from trueup.stages.engine.training.optim import LrSchedule, trapezoidal_schedule
from trueup.stages.engine.training.step import Loss, Trainable, Updater, WeightedLoss
from trueup.stages.engine.training.trackers import tracking
from trueup.stages.engine.training.zero import ZeroUpdater


class Stateful(Protocol):
    """An object that checkpoints save. Its state is nested dicts and lists of tensors and plain values."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any) -> None: ...


class Trainer:
    """Updates a network's weights, logs each update, and saves and resumes from checkpoints."""

    def __init__(
        self,
        job: Job,
        network: Network,
        optimizers: Sequence[torch.optim.Optimizer],
        steps: int,
        *,
        lr_schedule: LrSchedule | None = None,
        steps_per_iteration: int = 1,
        stateful: Mapping[str, Stateful] | None = None,
        progress_metrics: Sequence[str] = ("loss",),
    ) -> None:
        """Prepare for `steps` updates in all.

        Args:
            lr_schedule: Gives each step's factor on the peak learning rate. By default it is trapezoidal.
            steps_per_iteration: The updates that the stage makes in each iteration. Checkpoints are saved
                only between iterations.
            stateful: Other objects to save in checkpoints, by file name. With any, ZeRO also gathers the
                network's weights between iterations, so that the stage can sample from it.
            progress_metrics: The logged values that the progress bar shows.
        """
        self.step = job.checkpoints.step  # the updates made so far, including those before a resume
        self._job = job
        self._network = network
        self._optimizers = optimizers
        self._steps = steps
        self._lr_schedule = lr_schedule or partial(trapezoidal_schedule, steps=steps)
        self._steps_per_iteration = steps_per_iteration
        self._stateful = stateful or {}
        self._progress_metrics = progress_metrics

    @property
    def metrics(self) -> dict[str, Any]:
        """The number of updates made and the time that they took, for the stage's manifest."""
        return {"steps": self.step, "train_seconds": round(self._job.checkpoints.seconds, 3)}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Resume from the last checkpoint if there is one, and save a final one when the block ends."""
        checkpoints = self._job.checkpoints
        if checkpoints.last:
            self._load_checkpoint()
        with checkpoints.running(self._job.folder / METRICS_FILE):
            if checkpoints.finished:
                yield
                return
            with (
                closing(self._open_updater()) as self._updater,
                progress("training", self._steps, self.step) as self._advance_progress,
                tracking(self._job) as self._track,
            ):
                yield
                checkpoints.save(self.step, partial(self._states, with_optimizer=False), finished=True)
        # The optimizers' state is as large as the model or larger, and evaluation needs the room.
        del self._updater, self._optimizers

    def iterations(self) -> Iterator[int]:
        """Yield the numbers of the remaining iterations, and save a checkpoint between two when it is due.

        The stage may leave the loop early with `break`.
        """
        checkpoints = self._job.checkpoints
        if checkpoints.finished:
            return
        for iteration in range(self._iteration, self._steps // self._steps_per_iteration):
            yield iteration
            if self.step < self._steps:
                if self._stateful:
                    self._updater.gather_weights()
                checkpoints.reached(self.step, self._states)

    def remaining[Batch](self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Go through `iterations`, yielding each one's batch. `batches` has one for each, from the first."""
        upcoming = itertools.islice(batches, self._iteration, None)
        for _ in self.iterations():
            yield next(upcoming)

    def update[Item: Trainable](
        self, batch: Sequence[Item], loss: Loss[Item], logs: Mapping[str, Any] | None = None
    ) -> None:
        """Make one optimizer step on the batch's mean loss, and log it together with `logs`.

        Every process passes the same batch. It is split into micro-batches, which the processes share.
        """
        self._update([WeightedLoss(batch, loss)], logs)

    def fit[Item: Trainable](self, batches: Iterable[Sequence[Item]], loss: Loss[Item]) -> None:
        """Run the whole loop, for a stage that has nothing to do between two updates."""
        with self.running():
            for batch in self.remaining(batches):
                self.update(batch, loss)

    @property
    def _iteration(self) -> int:
        return self.step // self._steps_per_iteration

    def _update(self, losses: Sequence[WeightedLoss[Any]], logs: Mapping[str, Any] | None) -> None:
        checkpoints = self._job.checkpoints
        step_metrics = self._updater.update(losses, self._lr_schedule(self.step))
        if not math.isfinite(step_metrics["gradient_norm"]):
            # The state is still that of the last update, unless other objects or DeepSpeed have moved on.
            if not self._stateful and not self._updater.sharded:
                checkpoints.save(self.step, self._states)
            raise self._diverged(f"at step {self.step + 1}: the loss or its gradient is not finite")
        self.step += 1

        line = {"step": self.step, **step_metrics, "seconds": checkpoints.update_clock(), **(logs or {})}
        checkpoints.write(line)
        self._track(line)
        self._advance_progress(1, "  ".join(f"{name} {line[name]:.3f}" for name in self._progress_metrics))

    def _open_updater(self) -> Updater:
        job = self._job
        updater: Updater
        if job.sharded:
            updater = ZeroUpdater(job, self._network, self._optimizers, keep_on_device=bool(self._stateful))
        else:
            updater = Updater(job, self._network, self._optimizers)
        if job.checkpoints.last:
            state = job.checkpoints.read(updater.file_name)
            if state is None:
                raise _launched_differently(job)
            updater.load_state_dict(state)
        return updater

    def _load_checkpoint(self) -> None:
        checkpoints = self._job.checkpoints
        self._network.load_weights(checkpoints.read("weights"))
        for name, component in self._stateful.items():
            component.load_state_dict(checkpoints.read(name))

    def _states(self, *, with_optimizer: bool = True) -> dict[str, Any]:
        """What this process writes into a checkpoint, by file name."""
        self._updater.gather_weights()
        weights = self._network.trained_weights
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise self._diverged("in its last update: the weights are not finite")
        is_main = self._job.accelerator.is_main_process
        states: dict[str, Any] = {}
        if is_main:
            states["weights"] = weights
            states |= {name: component.state_dict() for name, component in self._stateful.items()}
        if with_optimizer and (is_main or self._updater.sharded):
            states[self._updater.file_name] = self._updater.state_dict()
        return states

    def _diverged(self, cause: str) -> UserError:
        stage = self._job.stage
        return UserError(
            f"{stage} diverged {cause}. {self._job.checkpoints.describe_last()} "
            f"Lower {stage}.learning_rate, or set precision=fp32."
        )


def _launched_differently(job: Job) -> UserError:
    """The error for a checkpoint whose optimizer state was sharded in another way."""
    assert job.checkpoints.last
    # The file is called "optimizer", or under ZeRO something like "optimizer-zero3-1-of-4".
    name_parts = next(job.checkpoints.last.glob("optimizer*")).stem.split("-")
    settings = "zero=0"
    if len(name_parts) > 1:
        settings = f"zero={name_parts[1].removeprefix('zero')} on {name_parts[-1]} processes"
    return UserError(
        f"{job.stage} was begun with {settings}, and its optimizer's state fits no other launch. "
        "Go on that way, or give up its progress with 'trueup clean --unfinished'."
    )
