"""Sending each update's metrics to TensorBoard, Weights & Biases or MLflow. No text is ever sent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

lazy from accelerate.tracking import MLflowTracker, TensorBoardTracker, WandBTracker
lazy from wandb import Settings

from trueup.stages.engine.job import Job

PROJECT = "trueup"


@contextmanager
def tracking(job: Job) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Start the recipe's trackers, and yield a function that sends them a line of the log."""
    names = job.recipe.track if job.accelerator.is_main_process else None
    trackers = [_new_tracker(job, name) for name in names or ()]

    def track(line: dict[str, Any]) -> None:
        for tracker in trackers:
            numbers = {name: value for name, value in line.items() if isinstance(value, int | float)}
            tracker.log(numbers, step=line["step"])

    with ExitStack() as stack:
        for tracker in trackers:
            tracker.start()
            stack.callback(tracker.finish)
        yield track


def _new_tracker(job: Job, name: str) -> Any:
    # The work folder's name has the stage and its fingerprint, so a changed stage gets curves of its own.
    work = job.folder.parent
    run = work.parents[1]
    if name == "tensorboard":
        return TensorBoardTracker(work.name, run / name, purge_step=job.checkpoints.step + 1)
    if name == "mlflow":
        return MLflowTracker(PROJECT, run_name=f"{run.name}/{work.name}")
    # By default wandb would also upload the terminal's output, the command line and the git state.
    settings = Settings(console="off", x_disable_meta=True, disable_git=True, disable_code=True)
    return WandBTracker(PROJECT, group=run.name, name=work.name, dir=run, settings=settings)
