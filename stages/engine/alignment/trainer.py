"""The course that PPO, GRPO and DPO share: baselines, guarded training, the verdict, and saving."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trueup.stages.engine.alignment.context import AlignmentContext
from trueup.stages.engine.alignment.final_eval import Verdict
from trueup.stages.engine.alignment.guard import Guard
from trueup.stages.engine.alignment.ptx import Mixing
from trueup.stages.engine.job import Result
from trueup.stages.engine.modeling.lora import save_adapter
from trueup.stages.engine.training import supervised
from trueup.stages.engine.training.loop import Batch, Carried, fit
from trueup.stages.engine.training.optim import adamw
from trueup.stages.engine.training.step import Loss, Trainable


def align[Item: Trainable](
    setting: AlignmentContext,
    guard: Guard,
    batches: Callable[[int], Iterator[Batch[Item]]],
    loss: Loss[Item],
    steps: int,
    measure: Callable[[], dict[str, Any]],
    carried: Mapping[str, Carried],
    shown: Sequence[str],
) -> Result:
    """`measure` gives the stage's own metrics, of the model that the guard has kept."""
    job, policy = setting.job, setting.policy
    verdict, mixing = Verdict(setting), Mixing(job, policy)

    def guarded(start: int) -> Iterator[Batch[Item]]:
        source, between_rounds = batches(start), True
        for step in itertools.count(start):
            if (between_rounds and guard.stops_at(step)) or not (batch := next(source, None)):
                return
            yield replace(batch, mixed=mixing.goals(step))
            between_rounds = batch.resumable

    optimizer = adamw(policy.model.parameters(), setting.derived["learning_rate"])
    timing = fit(
        job, policy, guarded, loss, [optimizer], steps, carried={"guard": guard, **carried}, shown=shown
    )
    metrics = guard.conclude(timing["steps"])
    metrics |= measure() | verdict.measure() | mixing.measure() | timing
    if policy.adapter and job.accelerator.is_main_process:
        assert job.start_name
        save_adapter(policy, job.folder / "adapter", job.start_name)
    return Result(metrics, setting.derived, setting.counts, supervised.save_merged(job, policy))
