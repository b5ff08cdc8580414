"""Running one stage: its work folder, its job, its manifest, and what can go wrong on the way."""

import gc
import importlib
import time
from contextlib import nullcontext
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from trueup.configs.errors import UserError
from trueup.configs.schema import ALIGNING, Recipe
from trueup.pipeline.execution.edits import Watch
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import Step
from trueup.pipeline.run.upgrade import is_from_earlier_release, stages_of_earlier_releases
from trueup.stages.engine.job import Job
from trueup.stages.engine.runtime.checkpoint import Checkpoints
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.distributed import gather_from_ranks
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.runtime.setbacks import Setback
from trueup.stages.engine.training.zero import deepspeed_hidden

LIBRARIES = ("trueup", "torch", "transformers", "peft", "accelerate", "tokenizers")


def train(recipe: Recipe, run: Path, step: Step, planned: list[Step], accelerator: Any) -> None:
    """Run one of the planned steps."""
    say(f"\n{step.stage}")
    watch = Watch(recipe, step, planned)
    _stop_together(watch.edit_since_plan())
    try:
        _train(recipe, run, step, watch, accelerator)
    except torch.OutOfMemoryError:
        raise UserError(
            f"{step.stage} does not fit in the device's memory. Lower {step.stage}.max_length, set "
            "gradient_checkpointing=true, or train adapters (the stage's lora key)."
        ) from None
    except Exception:
        # A file that is rewritten while it is read can fail in any way, and the edit is the thing to report.
        if message := watch.edit_since_start():
            raise Setback(message) from None
        raise


def _stop_together(message: str | None) -> None:
    """Stop all processes if any has a reason to."""
    for reason in filter(None, gather_from_ranks(message)):
        raise Setback(reason)


def _train(recipe: Recipe, run: Path, step: Step, watch: Watch, accelerator: Any) -> None:
    def check_inputs() -> None:
        _stop_together(watch.check_and_mark_read())

    started = time.perf_counter()
    shared = recipe.model_dump(include={"model", "seed", "held_out", "precision"})
    manifest: dict[str, Any] = {
        "stage": step.stage,
        "fingerprint": step.fingerprint,
        "parents": step.parents,
        "inputs": step.inputs,
        "config": shared | {"lora.rank": recipe.lora.rank} | recipe.keys_of(step.stage).model_dump(),
        "device": accelerator.device.type,
        "processes": accelerator.num_processes,
        "libraries": {name: version(name) for name in LIBRARIES},
    }
    work = run_folder.work_folder(run, step.stage, step.fingerprint)
    if accelerator.is_main_process:
        run_folder.begin_work(work, manifest)
    accelerator.wait_for_everyone()
    if not all(gather_from_ranks(work.is_dir())):
        raise UserError(f"Not every process sees {run}. Put --out on a disk that all the machines share.")
    checkpoints = Checkpoints(work, accelerator, recipe.checkpoint_minutes, check_inputs)
    earlier = checkpoints.seconds
    if checkpoints.last:
        say(f"  Going on from {checkpoints.last.name}.")
    start = model_folder(step.start) if step.start else None
    folder = work / run_folder.RESULT
    job = Job(
        step.stage,
        recipe,
        accelerator,
        folder,
        checkpoints,
        step.data,
        start,
        step.start,
        step.scorer,
        step.judge,
        _split_by_first_turn(run, step, manifest),
    )
    gc.collect()  # an earlier stage's models refer to themselves, and would stay in memory
    module = importlib.import_module(f"trueup.stages.{step.stage}")
    # Seeded for each stage, so that its result does not depend on which stages ran before it.
    torch.manual_seed(recipe.seed)
    with nullcontext() if job.sharded else deepspeed_hidden():
        result = module.run(job)
    check_inputs()

    counts = {reason: count for reason, count in result.counts.items() if count}
    say("  " + "; ".join(f"{count:,} {reason}" for reason, count in counts.items()))
    if accelerator.is_main_process:
        manifest |= {
            "config": manifest["config"] | result.derived,
            "data": counts,
            "parameters": result.parameters,
            "metrics": result.metrics | {"seconds": round(earlier + time.perf_counter() - started, 3)},
            "zero": recipe.zero if job.sharded else 0,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        run_folder.write_manifest(folder, manifest)
        run_folder.finish_work(run, work)
    accelerator.wait_for_everyone()


def _split_by_first_turn(run: Path, step: Step, manifest: dict[str, Any]) -> list[str]:
    """The stages that this one learns from, itself included, that an earlier release trained."""
    earlier = [stage for stage in stages_of_earlier_releases(run) if stage not in ALIGNING]
    return [*earlier, step.stage] if is_from_earlier_release(manifest) else earlier
