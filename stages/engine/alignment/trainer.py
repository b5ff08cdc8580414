"""The trainer of all aligning stages: the plain one, plus the guard, PPO-ptx and the final evaluation."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, override

from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.final_eval import FinalEvaluation
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.ptx import PretrainingMix
from trueup.stages.engine.job import Result
from trueup.stages.engine.modeling.lora import save_adapter
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.loop import Stateful, Trainer
from trueup.stages.engine.training.optim import adamw
from trueup.stages.engine.training.step import Loss, Trainable, WeightedLoss


class AlignmentTrainer(Trainer):
    """A stage drives it like a `Trainer`, and then calls `evaluate_and_save`."""

    def __init__(
        self,
        context: AlignmentContext,
        guard: Guard,
        steps: int,
        *,
        derived: Mapping[str, Any],
        counts: Mapping[str, int],
        progress_metrics: Sequence[str],
        steps_per_iteration: int = 1,
        stateful: Mapping[str, Stateful] | None = None,
    ) -> None:
        """`derived` and `counts` are the stage's part of its `Result`. The other options are `Trainer`'s."""
        job = context.job
        policy = context.policy
        super().__init__(
            job,
            policy,
            [adamw(policy.model.parameters(), context.derived["learning_rate"])],
            steps,
            lr_schedule=guard.lr_schedule,
            steps_per_iteration=steps_per_iteration,
            stateful={"guard": guard, **(stateful or {})},
            progress_metrics=progress_metrics,
        )
        self.guard = guard
        self._counts = Counter(counts)
        test_prompts = context.prompts("test", job.config.test_prompts, self._counts)
        self._counts["test prompts"] = len(test_prompts)
        self._final_evaluation = FinalEvaluation(context, test_prompts)
        self._pretraining_mix = PretrainingMix(job, policy)
        self._derived = {
            **context.derived,
            **derived,
            "guard": guard.enabled,
            "kl_budget": guard.kl_budget,
            "best_of": self._final_evaluation.best_of,
        }

    @override
    @contextmanager
    def running(self) -> Iterator[None]:
        """Measure the SFT model before the block, and load the guard's best policy after it."""
        # These come first because resuming loads a checkpoint's weights into the policy.
        self.guard.record_baseline()
        self._final_evaluation.record_baselines()
        self._pretraining_mix.record_baseline()
        with super().running():
            yield
        self._guard_metrics = self.guard.restore_best_policy(self.step)

    @override
    def iterations(self) -> Iterator[int]:
        """Yield the numbers of the remaining iterations, until the guard stops the run."""
        for iteration in super().iterations():
            if not self.guard.approve_policy(self.step, self._updater.restart_from):
                return
            yield iteration

    @override
    def update[Item: Trainable](
        self, batch: Sequence[Item], loss: Loss[Item], logs: Mapping[str, Any] | None = None
    ) -> None:
        """Make one optimizer step on the batch's mean loss, plus the pretraining loss if it has a weight."""
        self._update([WeightedLoss(batch, loss), *self._pretraining_mix.weighted_losses(self.step)], logs)

    def evaluate_and_save(self, stage_metrics: Mapping[str, Any] | None = None) -> Result:
        """Compare the policy with the SFT model, and save it. This merges its adapters, so call it last."""
        job = self._job
        policy = self._network
        metrics = {
            **self._guard_metrics,
            **(stage_metrics or {}),
            **self._final_evaluation.evaluate(),
            **self._pretraining_mix.evaluate(),
            **self.metrics,
        }
        if policy.adapter and job.accelerator.is_main_process:
            assert job.start_name
            save_adapter(policy, job.folder / "adapter", job.start_name)
        return Result(metrics, self._derived, self._counts, supervised.save_merged(job, policy))
