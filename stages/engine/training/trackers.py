"""The numbers of each update, sent to TensorBoard, Weights & Biases or MLflow. No text is ever sent."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trueup.stages.engine.job import Job

PROJECT = "trueup"


@contextmanager
def tracking(job: Job) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields the function that takes a line of the log."""
    trackers = [_tracker(job, name) for name in job.recipe.track or () if job.accelerator.is_main_process]

    def track(line: dict[str, Any]) -> None:
        for tracker in trackers:
            tracker.log({k: v for k, v in line.items() if isinstance(v, int | float)}, step=line["step"])

    with ExitStack() as stack:
        for tracker in trackers:
            tracker.start()
            stack.callback(tracker.finish)
        yield track


def _tracker(job: Job, name: str) -> Any:
    from accelerate import tracking

    # The work folder's name has the stage and its fingerprint, so a changed stage gets curves of its own.
    work = job.folder.parent
    run = work.parents[1]
    if name == "tensorboard":
        return tracking.TensorBoardTracker(work.name, run / name, purge_step=job.checkpoints.step + 1)
    if name == "mlflow":
        return tracking.MLflowTracker(PROJECT, run_name=f"{run.name}/{work.name}")
    from wandb import Settings

    # By default it would also upload the terminal's output, the command line and the git state.
    settings = Settings(console="off", x_disable_meta=True, disable_git=True, disable_code=True)
    return tracking.WandBTracker(PROJECT, group=run.name, name=work.name, dir=run, settings=settings)
