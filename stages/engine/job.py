"""What the runner gives a stage, and what the stage gives back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trueup.configs.schema import Recipe
from trueup.configs.scorers import Term
from trueup.data.io.sources import Sources

if TYPE_CHECKING:
    from trueup.stages.engine.runtime.checkpoint import Checkpoints

PAIRS_FILE = "pairs.jsonl"
METRICS_FILE = "metrics.jsonl"
OUTLINE = "outline"  # beside the checkpoints of a new model: its config and tokenizer


@dataclass(frozen=True)
class Job:
    stage: str
    recipe: Recipe
    accelerator: Any
    folder: Path  # to write into; it gets its final name when the stage has finished
    checkpoints: Checkpoints
    data: Sources
    start: Path | None  # the model to start from, or None to make a new one
    start_name: str | None = None  # that model as other tools should name it
    scorer: Sequence[Term] = ()
    judge: Sequence[Term] = ()
    split_by_first_turn: Sequence[str] = ()  # the run's stages that an earlier release trained

    @property
    def config(self) -> Any:
        return self.recipe.keys_of(self.stage)

    @property
    def sharded(self) -> bool:
        """Whether updates go through ZeRO. One process has nobody to share with."""
        return bool(self.recipe.zero) and self.accelerator.num_processes > 1


@dataclass(frozen=True)
class Result:
    metrics: dict[str, Any]
    derived: dict[str, Any]  # the values used for the stage's keys that were null
    counts: Counter[str]  # records used, left out or cut, by reason
    parameters: int | None = None
