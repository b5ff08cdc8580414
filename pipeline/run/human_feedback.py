"""Which of people's judgements a run trains on: all of them, unless it is unfinished and began with fewer."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.schema import Feedback, Recipe
from trueup.data import feedback
from trueup.pipeline.run.run_folder import WORK, Manifest, copy_folder, unfinished_work
from trueup.stages.engine.runtime.checksums import checkpoints_in
from trueup.stages.engine.runtime.process import is_main_process

PIN = Path(WORK, "judgements-used")


def with_feedback(recipe: Recipe, run: Path) -> Recipe:
    lines = feedback.read_lines(run)
    used = _lines_used(run, lines)
    own = feedback.training_files(feedback.standing(lines[:used]))
    return recipe.model_copy(
        update={"feedback": own.model_copy(update={"used": used, "waiting": len(lines) - used})}
    )


def with_feedback_hashes(recipe: Recipe, run: Path) -> Recipe:
    """As `with_feedback`, but it writes no files: each one's SHA-256 stands in place of its path."""
    lines = feedback.read_lines(run)
    texts = feedback.training_texts(feedback.standing(lines[: _lines_used(run, lines)]))
    hashes = {kind: hashlib.sha256(text.encode()).hexdigest() for kind, text in texts.items()}
    return recipe.model_copy(update={"feedback": Feedback.model_validate(hashes)})


def _lines_used(run: Path, lines: list[bytes]) -> int:
    return int((run / PIN).read_bytes()) if (run / PIN).is_file() else len(lines)


@contextmanager
def pinning(recipe: Recipe, run: Path, other: Path | None) -> Iterator[None]:
    """While stages run, and after anything but a mistake has stopped them, later judgements have to wait."""
    if not is_main_process():
        yield
        return
    (run / WORK).mkdir(exist_ok=True)
    if other and (other / feedback.LOG).is_file() and not (run / feedback.LOG).exists():
        copy_folder((other / feedback.LOG).parent, (run / feedback.LOG).parent)
    draft = (run / PIN).with_suffix(".new")
    draft.write_bytes(b"%d" % recipe.feedback.used)
    draft.replace(run / PIN)
    try:
        yield
    except UserError:
        # More judgements may be just what the mistake calls for. A checkpoint is worth waiting for.
        if not any(map(checkpoints_in, unfinished_work(run))):
            (run / PIN).unlink()
        raise
    (run / PIN).unlink()


def people(run: Path, finished: dict[str, Manifest]) -> dict[str, Any]:
    """What there is to say of the judgements, with a win rate for each stage that people have tested."""
    if not (judgements := feedback.standing(feedback.read_lines(run))):
        return {}
    agreed, shared = feedback.agreement(judgements)
    facts: dict[str, Any] = {
        "judgements": len(judgements),
        "people": len({own.person for own in judgements}),
        "written": sum(bool(own.written) for own in judgements),
        "shared_pairs": shared,
        "agreement": agreed / shared if shared else None,
        "verdicts": {},
    }
    for stage, manifest in finished.items():
        if votes := feedback.leads(judgements, manifest["fingerprint"]):
            import numpy as np

            from trueup.stages.engine.statistics import win_rate

            rate, interval = win_rate(np.array(votes))
            facts["verdicts"][stage] = {
                "prompts": len(votes),
                "people_win_rate": rate,
                "people_win_interval": interval,
            }
    return facts


def people_lines(facts: dict[str, Any]) -> list[str]:
    if not facts:
        return []
    who = "1 person" if facts["people"] == 1 else f"{facts['people']} people"
    lines = [f"{facts['judgements']:,} judgements by {who}, {facts['written']:,} with a written answer"]
    if facts["shared_pairs"]:
        lines.append(
            f"they agree on {facts['agreement']:.0%} of {facts['shared_pairs']:,} pairs that two judged"
        )
    for stage, own in facts["verdicts"].items():
        low, high = own["people_win_interval"]
        rate = f"{own['people_win_rate']:.0%} ({low:.0%} to {high:.0%})"
        lines.append(f"{stage} wins {rate} against SFT on {own['prompts']:,} test prompts")
    return lines
