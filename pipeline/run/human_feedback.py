"""Decides which human judgements a run trains on, and summarises them.

A run trains on all the judgements in its log, with one exception. People may go on labelling while it trains,
and new judgements would change its fingerprints and make its checkpoints useless. So a run pins the number of
log lines that it began with, and keeps to that number until it has finished.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import numpy as np

from trueup.configs.atomic import write_atomically
from trueup.configs.errors import UserError
from trueup.configs.schema import Feedback, Recipe
from trueup.data import feedback
from trueup.pipeline.run.run_folder import WORK, Manifest, copy_folder, unfinished_work
from trueup.pipeline.run.win_rates import format_win_rate
from trueup.stages.engine.runtime.checksums import checkpoints_in
from trueup.stages.engine.runtime.process import is_main_process
lazy from trueup.stages.engine.statistics import win_rate

PIN = Path(WORK, "judgements-used")  # This file holds the pinned number of log lines.


def with_feedback(recipe: Recipe, run: Path) -> Recipe:
    """Write the run's judgements as training files, and return a recipe whose `feedback` names them."""
    lines = feedback.read_log_lines(run)
    used = _count_lines_used(run, lines)
    files = feedback.training_files(feedback.active_judgements(lines[:used]))
    files = files.model_copy(update={"used": used, "waiting": len(lines) - used})
    return recipe.model_copy(update={"feedback": files})


def with_feedback_hashes(recipe: Recipe, run: Path) -> Recipe:
    """Like `with_feedback`, but write nothing: each file's SHA-256 stands in place of its path."""
    lines = feedback.read_log_lines(run)
    used = _count_lines_used(run, lines)
    texts = feedback.training_texts(feedback.active_judgements(lines[:used]))
    hashes = {kind: hashlib.sha256(text.encode()).hexdigest() for kind, text in texts.items()}
    return recipe.model_copy(update={"feedback": Feedback.model_validate(hashes)})


def _count_lines_used(run: Path, lines: list[bytes]) -> int:
    return int((run / PIN).read_bytes()) if (run / PIN).is_file() else len(lines)


@contextmanager
def pinning_feedback(recipe: Recipe, run: Path, other: Path | None) -> Iterator[None]:
    """Pin the judgements in use while stages run. The pin outlasts an interruption or a crash.

    `other` is the run that `--from` names. Its judgements are copied if this run has none.
    """
    if not is_main_process():
        yield
        return
    (run / WORK).mkdir(exist_ok=True)
    if other and (other / feedback.LOG).is_file() and not (run / feedback.LOG).exists():
        copy_folder((other / feedback.LOG).parent, (run / feedback.LOG).parent)
    write_atomically(run / PIN, str(recipe.feedback.used))
    try:
        yield
    except UserError:
        # More judgements may be the cure for this error, so the pin stays only to protect a checkpoint.
        if not any(map(checkpoints_in, unfinished_work(run))):
            (run / PIN).unlink()
        raise
    (run / PIN).unlink()


def summarise_feedback(run: Path, finished: dict[str, Manifest]) -> dict[str, Any]:
    """Count a run's judgements, and give a human win rate for each finished stage that people have tested.

    The result is the "feedback" object of `trueup inspect --json`. It is empty if there are no judgements.
    """
    judgements = feedback.active_judgements(feedback.read_log_lines(run))
    if not judgements:
        return {}
    verdicts = {}
    for stage, manifest in finished.items():
        vote_margins = feedback.vote_margins(judgements, manifest["fingerprint"])
        if vote_margins:
            rate, interval = win_rate(np.array(vote_margins))
            verdicts[stage] = {
                "prompts": len(vote_margins),
                "people_win_rate": rate,
                "people_win_interval": interval,
            }
    agreed_pairs, shared_pairs = feedback.agreement(judgements)
    return {
        "judgements": len(judgements),
        "people": len({judgement.person for judgement in judgements}),
        "written": sum(bool(judgement.written) for judgement in judgements),
        "shared_pairs": shared_pairs,
        "agreement": agreed_pairs / shared_pairs if shared_pairs else None,
        "verdicts": verdicts,
    }


def feedback_count_lines(summary: dict[str, Any]) -> list[str]:
    """Say how many judgements there are, and how often two people agree."""
    people = "1 person" if summary["people"] == 1 else f"{summary['people']} people"
    lines = [
        f"{summary['judgements']:,} judgements by {people}, {summary['written']:,} with a written answer"
    ]
    if summary["shared_pairs"]:
        lines.append(
            f"they agree on {summary['agreement']:.0%} of {summary['shared_pairs']:,} pairs that two judged"
        )
    return lines


def feedback_lines(summary: dict[str, Any]) -> list[str]:
    """Put the result of `summarise_feedback` into words: the counts, and then each human win rate."""
    lines = feedback_count_lines(summary)
    for stage, metrics in summary["verdicts"].items():
        rate = format_win_rate(metrics, "people")
        lines.append(f"{stage} wins {rate} against SFT on {metrics['prompts']:,} test prompts")
    return lines
