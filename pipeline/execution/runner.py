"""Carrying out a plan: check the inputs, then run, restore or skip each stage."""

import importlib.util
import os
import shutil
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import is_run_folder, save_recipe
from trueup.configs.schema import ALIGNING, STAGES, STANDALONE, Recipe
from trueup.data import feedback
from trueup.pipeline.execution.reward_check import check_reward_model
from trueup.pipeline.execution.undoing import state_before, undoing_mistakes
from trueup.pipeline.preflight.check import check_steps, read_steps
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import Step
from trueup.pipeline.run.human_feedback import pinning, with_feedback
from trueup.pipeline.run.plan import NEEDS, decide, has_input, missing_input, plan_steps
from trueup.pipeline.run.summary import duration
from trueup.pipeline.run.upgrade import Adoptions
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.process import is_main_process, launched_processes
from trueup.stages.engine.runtime.setbacks import reporting_full_disk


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
    considered = STAGES[: STAGES.index(until) + 1] if until else STAGES
    judged = other if other and not (run / feedback.LOG).exists() else run
    recipe = _with_method(with_feedback(recipe, judged), until)
    idle = [stage for stage in considered if not has_input(recipe, stage)]
    for stage in idle:
        asked = stage == until or stage in (recipe.align or ()) or getattr(recipe, stage).data
        # Other methods borrow PPO's prompts, with or without PPO.
        borrowed = stage == "ppo" and any(has_input(recipe, other) for other in ALIGNING)
        if asked and (stage == until or not (borrowed or _unwanted(recipe, stage))):
            raise missing_input(stage)
    if len(idle) == len(considered):
        raise UserError(
            "Nothing to run: no stage has its input. Set pretrain.data, or model= with sft.data or "
            "reward.data. To change the demo, name it: trueup run demo key=value."
        )
    adoptions = Adoptions(recipe, run, other, deciding=True)
    steps = plan_steps(recipe, run, [stage for stage in considered if stage not in idle], adoptions.adopt)
    _carry_out(recipe, run, steps, other, idle, adoptions, base, dry=dry, gated=True)


def run_stage(recipe: Recipe, run: Path, stage: str, base: Recipe | None = None) -> None:
    """Bring one stage up to date. Those it is built on must have been run."""
    recipe = _with_method(with_feedback(recipe, run), stage)
    adoptions = Adoptions(recipe, run, deciding=True)
    steps = plan_steps(recipe, run, [stage], adoptions.adopt)
    for step in steps[:-1]:
        found, reason = decide(step, run, None)
        if not found:
            raise UserError(
                f"{stage} is built on {step.stage}, which still has to {reason}. "
                f"Give the same arguments to 'trueup run --until {stage}' to do both."
            )
    _carry_out(recipe, run, steps, None, [], adoptions, base, dry=False, gated=False)


def _with_method(recipe: Recipe, stage: str | None) -> Recipe:
    """An aligning stage that is asked for joins the recipe, so that a later `run` keeps its result."""
    if not stage or not _unwanted(recipe, stage):
        return recipe
    return recipe.model_copy(update={"align": [*(m for m in recipe.methods if has_input(recipe, m)), stage]})


def _unwanted(recipe: Recipe, stage: str) -> bool:
    return stage in ALIGNING and stage not in recipe.methods


def _carry_out(
    recipe: Recipe,
    run: Path,
    steps: list[Step],
    other: Path | None,
    idle: list[str],
    adoptions: Adoptions,
    base: Recipe | None,
    *,
    dry: bool,
    gated: bool,
) -> None:
    with reporting_full_disk(f"in {run}", "Checkpoints and finished stages are safe."), ExitStack() as held:
        # A new folder is made only when the inputs have passed their checks.
        if not dry and (existed := is_run_folder(run)):
            held.enter_context(run_folder.exclusive(run))
        decisions = {step.stage: decide(step, run, other) for step in steps}
        due = [step for step in steps if not decisions[step.stage][0]]
        leftover = [stage for stage in idle if run_folder.read_manifest(run / stage)]
        if due:
            _check_libraries(recipe)
        contents = read_steps(recipe, due)
        _print_plan(recipe, run, {stage: text for stage, (_, text) in decisions.items()}, idle, leftover)
        if due:
            # A finished stage that the first is built on may still be in the history or in another run.
            places = {str(run / stage): str(found) for stage, (found, _) in decisions.items()}
            checked = check_steps(recipe, contents, places.get(due[0].start or "", due[0].start))
            if dry:
                _print_estimates(recipe, due, *checked)
            del checked, contents  # each stage reads its own again, and the others' need no memory meanwhile
        if dry:
            return

        accelerator = _join(recipe, due) if due or "WORLD_SIZE" in os.environ else None
        if not existed:
            held.enter_context(run_folder.exclusive(run))
        held.enter_context(pinning(recipe, run, other))
        before = state_before(run, base)
        if is_main_process():
            adoptions.save()
            save_recipe(recipe, run)
        for step in steps:
            if step in due:
                from trueup.pipeline.execution.execute import train

                assert accelerator
                accelerator.wait_for_everyone()
                check_reward_model(recipe, run, step, may_stop=gated)
                with undoing_mistakes(recipe, run, step, before):
                    train(recipe, run, step, steps, accelerator)
            elif is_main_process():
                _reuse(run, step, other)
        # Last, so that a command that fails takes no result away. A rerun parent has shelved its own.
        for stage in reversed(leftover):
            if is_main_process() and (run / stage).exists():
                run_folder.shelve(run, stage)
    if is_main_process() and _needs_report(run):
        _report(run)


def _needs_report(run: Path) -> bool:
    report, log = run / run_folder.REPORT, run / feedback.LOG
    return not run_folder.is_report(report) or (
        log.exists() and log.stat().st_mtime >= report.stat().st_mtime
    )


def _report(run: Path) -> None:
    from trueup.pipeline.report.page import write_report

    try:
        write_report([run])
    except UserError as error:  # the results are safe, so this is no failure of the run
        say(str(error))


def _check_libraries(recipe: Recipe) -> None:
    needed: dict[str, str] = {name: f"track={name}" for name in recipe.track or ()}
    if recipe.zero and launched_processes() > 1:
        needed["deepspeed"] = f"zero={recipe.zero}"
    for name, key in needed.items():
        if not importlib.util.find_spec(name):
            raise UserError(f"{key} needs a library that is not installed. Run: pip install {name}")


def _print_plan(
    recipe: Recipe, run: Path, decisions: dict[str, str], idle: list[str], leftover: list[str]
) -> None:
    say(f"Plan for {run}")
    # A run of the chain is not told of the stages beside it, nor the other way round.
    unmentioned = STAGES if decisions.keys() & STANDALONE else STANDALONE
    for stage in STAGES:
        if stage in decisions:
            say(f"  {stage:<8} {decisions[stage]}")
        elif stage in leftover or (
            stage in idle and stage not in unmentioned and not _unwanted(recipe, stage)
        ):
            cause = "not in align" if _unwanted(recipe, stage) else f"needs {NEEDS[stage]}"
            say(f"  {stage:<8} skip: {cause}{'; its old result moves to .history' * (stage in leftover)}")
    if recipe.feedback.waiting > 0:
        say(f"  {recipe.feedback.waiting:,} newer judgements wait until this unfinished run is through.")
    if recipe.zero and launched_processes() == 1:
        say(f"  zero={recipe.zero} has no effect on one process.")


def _join(recipe: Recipe, due: list[Step]) -> Any:
    """Start the device and meet the other processes. All have made their plan before the folder changes."""
    from trueup.stages.engine.runtime.distributed import gather_from_ranks, start_accelerator

    accelerator = start_accelerator(recipe.device)
    plans = gather_from_ranks([step.fingerprint for step in due])
    if any(plan != plans[0] for plan in plans):
        raise UserError(
            "The processes disagree on what to run. Give all the same recipe, data and shared --out."
        )
    return accelerator


def _print_estimates(recipe: Recipe, due: list[Step], *checked: Any) -> None:
    from trueup.pipeline.preflight.estimate import estimate_steps

    estimates = estimate_steps(recipe, due, *checked)
    say("Estimates for one process on this machine")
    for stage, own in estimates.items():
        say(
            f"  {stage:<8} {duration(own.seconds):>8}{own.memory / 1e9:>7.1f} GB of memory"
            f"{own.disk / 1e6:>8,.0f} MB of disk"
        )
    say(f"  {'in all':<9}{duration(sum(own.seconds for own in estimates.values())):>8}")


def _reuse(run: Path, step: Step, other: Path | None) -> None:
    # Looked up again, because installing an earlier stage may have shelved this one.
    found, _ = decide(step, run, other)
    assert found
    work = run_folder.work_folder(run, step.stage, step.fingerprint)
    if found.parent not in (run, run / run_folder.HISTORY):
        run_folder.begin_work(work, run_folder.read_manifest(found) or {})
        try:
            run_folder.copy_folder(found, work / run_folder.RESULT)
        except OSError:
            shutil.rmtree(work / run_folder.RESULT, ignore_errors=True)  # it may be what filled the disk
            raise
        found = work / run_folder.RESULT
    if found != run / step.stage:
        run_folder.install(run, step.stage, found)
    shutil.rmtree(work, ignore_errors=True)  # also what a kill just after finishing left
