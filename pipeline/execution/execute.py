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
from trueup.configs.schema import Recipe
from trueup.configs.stage_specs import ALIGNING
from trueup.pipeline.execution.edits import InputWatcher
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import Step
from trueup.pipeline.run.run_folder import Manifest
from trueup.pipeline.run.upgrade import is_from_earlier_release, stages_of_earlier_releases
from trueup.stages.engine.job import Job
from trueup.stages.engine.runtime.checkpoint import Checkpoints
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.distributed import gather_from_ranks
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.runtime.setbacks import Setback
from trueup.stages.engine.training.zero import deepspeed_hidden

LIBRARIES = ("trueup", "torch", "transformers", "peft", "accelerate", "tokenizers")


def execute_step(recipe: Recipe, run: Path, step: Step, planned: list[Step], accelerator: Any) -> None:
    """Run one of the planned steps, and install its result in the run folder."""
    say(f"\n{step.stage}")
    watcher = InputWatcher(recipe, step, planned)
    _stop_together(watcher.edit_since_plan())
    try:
        _run_in_work_folder(recipe, run, step, watcher, accelerator)
    except torch.OutOfMemoryError:
        raise UserError(
            f"{step.stage} does not fit in the device's memory. Lower {step.stage}.max_length, set "
            "gradient_checkpointing=true, or train adapters (the stage's lora key)."
        ) from None
    except Exception:
        # A file that is rewritten while it is read can fail in any way, and the edit is the thing to report.
        if message := watcher.edit_since_start():
            raise Setback(message) from None
        raise


def _stop_together(message: str | None) -> None:
    """Stop all processes if any has a reason to."""
    for reason in filter(None, gather_from_ranks(message)):
        raise Setback(reason)


def _run_in_work_folder(
    recipe: Recipe, run: Path, step: Step, watcher: InputWatcher, accelerator: Any
) -> None:
    def check_inputs() -> None:
        _stop_together(watcher.check_and_mark_read())

    started = time.perf_counter()
    manifest = _initial_manifest(recipe, step, accelerator)
    work = run_folder.work_folder(run, step.stage, step.fingerprint)
    if accelerator.is_main_process:
        run_folder.begin_work(work, manifest)
    accelerator.wait_for_everyone()
    if not all(gather_from_ranks(work.is_dir())):
        raise UserError(f"Not every process sees {run}. Put --out on a disk that all the machines share.")
    checkpoints = Checkpoints(work, accelerator, recipe.checkpoint_minutes, check_inputs)
    seconds_before_resume = checkpoints.seconds
    if checkpoints.last:
        say(f"  Going on from {checkpoints.last.name}.")
    start = model_folder(step.start) if step.start else None
    folder = work / run_folder.RESULT
    job = Job(
        stage=step.stage,
        recipe=recipe,
        accelerator=accelerator,
        folder=folder,
        checkpoints=checkpoints,
        data=step.data,
        start=start,
        start_name=step.start,
        scorer=step.scorer,
        judge=step.judge,
        split_by_first_turn=_split_by_first_turn(run, step, manifest),
    )
    gc.collect()  # an earlier stage's models refer to themselves, and would stay in memory
    module = importlib.import_module(f"trueup.stages.{step.stage}")
    # Each stage is seeded anew, so that its result does not depend on which stages ran before it.
    torch.manual_seed(recipe.seed)
    with nullcontext() if job.sharded else deepspeed_hidden():
        result = module.run(job)
    check_inputs()

    counts = {reason: count for reason, count in result.counts.items() if count}
    say("  " + "; ".join(f"{count:,} {reason}" for reason, count in counts.items()))
    if accelerator.is_main_process:
        seconds = seconds_before_resume + time.perf_counter() - started
        manifest |= {
            "config": manifest["config"] | result.derived,
            "data": counts,
            "parameters": result.parameters,
            "metrics": result.metrics | {"seconds": round(seconds, 3)},
            "zero": recipe.zero if job.sharded else 0,
            "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        }
        run_folder.write_manifest(folder, manifest)
        run_folder.finish_work(run, work)
    accelerator.wait_for_everyone()


def _initial_manifest(recipe: Recipe, step: Step, accelerator: Any) -> Manifest:
    """The part of the manifest that is known before the stage runs."""
    config = recipe.model_dump(include={"model", "seed", "held_out", "precision"})
    config["lora.rank"] = recipe.lora.rank
    config |= recipe.config_of(step.stage).model_dump()
    return {
        "stage": step.stage,
        "fingerprint": step.fingerprint,
        "parents": step.parents,
        "inputs": step.inputs,
        "config": config,
        "device": accelerator.device.type,
        "processes": accelerator.num_processes,
        "libraries": {name: version(name) for name in LIBRARIES},
    }


def _split_by_first_turn(run: Path, step: Step, manifest: Manifest) -> list[str]:
    """The stages that this one learns from, itself included, that a release before 0.4 trained."""
    earlier = [stage for stage in stages_of_earlier_releases(run) if stage not in ALIGNING]
    return [*earlier, step.stage] if is_from_earlier_release(manifest) else earlier
