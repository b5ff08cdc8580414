"""Carrying out a plan: check the inputs, then run, restore or skip each stage."""

import importlib.util
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import is_run_folder, save_recipe
from trueup.configs.schema import Recipe
from trueup.configs.stage_specs import ALIGNING, DEFAULT_METHOD, SPECS, STAGES
from trueup.data import feedback
from trueup.pipeline.execution.reward_check import check_reward_models
from trueup.pipeline.execution.undoing import state_before, undoing_mistakes
from trueup.pipeline.preflight.check import check_steps, read_steps
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import Step
from trueup.pipeline.run.human_feedback import pinning_feedback, with_feedback
from trueup.pipeline.run.plan import Decision, decide, missing_input, plan_steps
from trueup.pipeline.run.upgrade import Adoptions
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.process import is_main_process, launched_world_size
from trueup.stages.engine.runtime.setbacks import reporting_full_disk

# A run that skips every stage uses none of these, and so does not load torch.
lazy from trueup.pipeline.execution.execute import execute_step
lazy from trueup.pipeline.preflight.estimate import print_estimates
lazy from trueup.pipeline.report.page import write_report
lazy from trueup.stages.engine.runtime.distributed import gather_from_ranks, start_accelerator


@dataclass(frozen=True)
class Plan:
    """What a command is going to do to a run folder.

    Attributes:
        other: The run that `--from` names.
        steps: The stages to bring up to date, in order.
        idle: The stages that the command covers but that the recipe does not enable.
        adoptions: The decisions on results of earlier releases.
        base: The recipe without the command's overrides, to go back to if they are a mistake.
    """

    recipe: Recipe
    run: Path
    other: Path | None
    steps: list[Step]
    idle: list[str]
    adoptions: Adoptions
    base: Recipe | None


def run_chain(
    recipe: Recipe,
    run: Path,
    *,
    other: Path | None = None,
    until: str | None = None,
    dry: bool = False,
    base: Recipe | None = None,
) -> None:
    """Bring every stage that has its input up to date. `base` is the recipe without its overrides."""
    if until and until not in STAGES:
        raise UserError(f"--until {until} is not a stage. Choose from {', '.join(STAGES)}.")
    covered = STAGES[: STAGES.index(until) + 1] if until else STAGES
    run_with_feedback = other if other and not (run / feedback.LOG).exists() else run
    recipe = _with_method(with_feedback(recipe, run_with_feedback), until)

    enabled = [stage for stage in covered if recipe.enables(stage)]
    idle = [stage for stage in covered if stage not in enabled]
    for stage in idle:
        if stage == until or _is_asked_for(recipe, stage):
            raise missing_input(stage)
    if not enabled:
        raise UserError(
            "Nothing to run: no stage has its input. Set pretrain.data, or model= with sft.data or "
            "reward.data. To change the demo, name it: trueup run demo key=value."
        )
    adoptions = Adoptions(recipe, run, other, deciding=True)
    steps = plan_steps(recipe, run, enabled, adoptions.adopt)
    _carry_out(Plan(recipe, run, other, steps, idle, adoptions, base), dry=dry)


def run_stage(recipe: Recipe, run: Path, stage: str, base: Recipe | None = None) -> None:
    """Bring one stage up to date. Those it is built on must have been run."""
    recipe = _with_method(with_feedback(recipe, run), stage)
    adoptions = Adoptions(recipe, run, deciding=True)
    steps = plan_steps(recipe, run, [stage], adoptions.adopt)
    for parent in steps[:-1]:
        decision = decide(parent, run, None)
        if not decision.result:
            raise UserError(
                f"{stage} is built on {parent.stage}, which still has to {decision.reason}. "
                f"Give the same arguments to 'trueup run --until {stage}' to do both."
            )
    _carry_out(Plan(recipe, run, None, steps, [], adoptions, base), dry=False)


def _with_method(recipe: Recipe, stage: str | None) -> Recipe:
    """Add an aligning stage that a command names to `align`, so that a later `run` keeps its result."""
    if not stage or not recipe.leaves_out(stage):
        return recipe
    enabled = [method for method in recipe.methods if recipe.enables(method)]
    return recipe.model_copy(update={"align": [*enabled, stage]})


def _is_asked_for(recipe: Recipe, stage: str) -> bool:
    """Whether the recipe means the stage to run, so that it is a mistake for it to lack its input."""
    if recipe.leaves_out(stage):
        return False
    # The other methods borrow PPO's prompts, whether or not PPO itself runs.
    if stage == DEFAULT_METHOD and any(recipe.enables(method) for method in ALIGNING):
        return False
    return stage in (recipe.align or ()) or bool(getattr(recipe, stage).data)


def _carry_out(plan: Plan, *, dry: bool) -> None:
    run = plan.run
    with reporting_full_disk(f"in {run}", "Checkpoints and finished stages are safe."), ExitStack() as held:
        # Locking a new folder would create it, so that waits until the inputs have passed their checks.
        existed = is_run_folder(run)
        if existed and not dry:
            held.enter_context(run_folder.exclusive(run))
        decisions = {step.stage: decide(step, run, plan.other) for step in plan.steps}
        due = [step for step in plan.steps if not decisions[step.stage].result]
        leftover = [stage for stage in plan.idle if run_folder.read_manifest(run / stage)]
        _check_and_print(plan, decisions, due, leftover, estimate=dry)
        if dry:
            return

        accelerator = _join_processes(plan.recipe, due) if due or "WORLD_SIZE" in os.environ else None
        if not existed:
            held.enter_context(run_folder.exclusive(run))
        held.enter_context(pinning_feedback(plan.recipe, run, plan.other))
        _run_steps(plan, due, accelerator)
        # This comes last, so that a command that fails takes no result away. A leftover that was built on
        # a stage which has been rerun is shelved already.
        for stage in reversed(leftover):
            if is_main_process() and (run / stage).exists():
                run_folder.shelve(run, stage)
    if is_main_process() and _needs_report(run):
        _report(run)


def _check_and_print(
    plan: Plan, decisions: dict[str, Decision], due: list[Step], leftover: list[str], *, estimate: bool
) -> None:
    """Read and check the data of the stages that are due, and print the plan.

    The data is freed on return. Each stage reads its own again, so the others' takes no memory meanwhile.
    """
    if not due:
        _print_plan(plan, decisions, leftover)
        return
    _check_libraries(plan.recipe)
    contents = read_steps(plan.recipe, due)
    _print_plan(plan, decisions, leftover)

    # The finished stage that the first one starts from may still be in the history or in the other run.
    start = due[0].start
    for stage, decision in decisions.items():
        if due[0].start == str(plan.run / stage):
            start = str(decision.result)
    outline, reports = check_steps(plan.recipe, contents, start)
    if estimate:
        print_estimates(plan.recipe, due, outline, reports)


def _run_steps(plan: Plan, due: list[Step], accelerator: Any) -> None:
    before = state_before(plan.run, plan.base)
    if is_main_process():
        plan.adoptions.save()
        save_recipe(plan.recipe, plan.run)
    for step in plan.steps:
        if step in due:
            accelerator.wait_for_everyone()
            check_reward_models(plan.recipe, step)
            with undoing_mistakes(plan.recipe, plan.run, step, before):
                execute_step(plan.recipe, plan.run, step, plan.steps, accelerator)
        elif is_main_process():
            _reuse_result(plan.run, step, plan.other)


def _check_libraries(recipe: Recipe) -> None:
    settings_by_library: dict[str, str] = {name: f"track={name}" for name in recipe.track or ()}
    if recipe.zero and launched_world_size() > 1:
        settings_by_library["deepspeed"] = f"zero={recipe.zero}"
    for library, setting in settings_by_library.items():
        if not importlib.util.find_spec(library):
            raise UserError(f"{setting} needs a library that is not installed. Run: pip install {library}")


def _print_plan(plan: Plan, decisions: dict[str, Decision], leftover: list[str]) -> None:
    recipe = plan.recipe
    say(f"Plan for {plan.run}")
    # A run of the chain does not list the idle standalone stages, and a standalone run lists no idle stage.
    is_standalone_run = any(SPECS[stage].standalone for stage in decisions)
    for stage, spec in SPECS.items():
        cause = "not in align" if recipe.leaves_out(stage) else f"needs {spec.needs}"
        if stage in decisions:
            say(f"  {stage:<8} {decisions[stage].reason}")
        elif stage in leftover:
            say(f"  {stage:<8} skip: {cause}; its old result moves to .history")
        elif stage in plan.idle and not (is_standalone_run or spec.standalone or recipe.leaves_out(stage)):
            say(f"  {stage:<8} skip: {cause}")
    if recipe.feedback.waiting > 0:
        say(f"  {recipe.feedback.waiting:,} newer judgements wait until this unfinished run is through.")
    if recipe.zero and launched_world_size() == 1:
        say(f"  zero={recipe.zero} has no effect on one process.")


def _join_processes(recipe: Recipe, due: list[Step]) -> Any:
    """Start the accelerator and wait for all ranks, so that each has its plan before the folder changes."""
    accelerator = start_accelerator(recipe.device)
    plans = gather_from_ranks([step.fingerprint for step in due])
    if any(plan != plans[0] for plan in plans):
        raise UserError(
            "The processes disagree on what to run. Give all the same recipe, data and shared --out."
        )
    return accelerator


def _reuse_result(run: Path, step: Step, other: Path | None) -> None:
    # The result is looked up again, because installing an earlier stage may have shelved it.
    result = decide(step, run, other).result
    assert result
    work = run_folder.work_folder(run, step.stage, step.fingerprint)
    if result.parent not in (run, run / run_folder.HISTORY):
        run_folder.begin_work(work, run_folder.read_manifest(result) or {})
        try:
            run_folder.copy_folder(result, work / run_folder.RESULT)
        except OSError:
            shutil.rmtree(work / run_folder.RESULT, ignore_errors=True)  # it may be what filled the disk
            raise
        result = work / run_folder.RESULT
    if result != run / step.stage:
        run_folder.install(run, step.stage, result)
    # A run that was killed just after the stage had finished also leaves a work folder behind.
    shutil.rmtree(work, ignore_errors=True)


def _needs_report(run: Path) -> bool:
    """Whether the report is missing, or older than people's latest judgement."""
    report = run / run_folder.REPORT
    if not run_folder.is_report(report):
        return True
    log = run / feedback.LOG
    return log.exists() and log.stat().st_mtime >= report.stat().st_mtime


def _report(run: Path) -> None:
    try:
        write_report([run])
    except UserError as error:  # the results are safe, so the run has not failed
        say(str(error))
