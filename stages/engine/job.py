"""What the runner gives a stage, and what the stage gives back."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trueup.configs.schema import Recipe
from trueup.configs.scorers import Term
from trueup.data.io.sources import Sources
from trueup.stages.engine.runtime.checkpoint import Checkpoints

PAIRS_FILE = "pairs.jsonl"
METRICS_FILE = "metrics.jsonl"
# The folder, beside the checkpoints of a new model, that holds the model's config and tokenizer.
OUTLINE = "outline"


@dataclass(frozen=True)
class Job[Config = Any]:
    """One run of one stage. `Config` is the stage's config class, such as `PpoConfig`."""

    stage: str
    recipe: Recipe
    accelerator: Any
    folder: Path  # where the stage writes; it gets its final name when the stage has finished
    checkpoints: Checkpoints
    data: Sources
    start: Path | None  # the model to start from, or None to make a new one
    start_name: str | None = None  # that model's hub name or folder, as other tools should name it
    scorer: Sequence[Term] = ()  # the reward to train for, or the scorer that labels pairs
    judge: Sequence[Term] = ()  # a scorer that only evaluates
    split_by_first_turn: Sequence[str] = ()  # the run's stages that an earlier release trained

    @property
    def config(self) -> Config:
        """The stage's hyperparameters, with those that it inherits from another stage filled in."""
        return self._config

    @property
    def sharded(self) -> bool:
        """Whether updates go through ZeRO. A single process has no other to share the state with."""
        return bool(self.recipe.zero) and self.accelerator.num_processes > 1

    # This is kept apart from `config`: a cached property is writable, so type checkers would no longer
    # accept a `Job[PpoConfig]` as a `Job[AlignmentConfig]`.
    @cached_property
    def _config(self) -> Any:
        return self.recipe.config_of(self.stage)


@dataclass(frozen=True)
class Result:
    """What a finished stage records in its manifest."""

    metrics: dict[str, Any]
    derived: dict[str, Any]  # the values used for the stage's keys that were null
    counts: Counter[str]  # records used, left out or cut, by reason
    parameters: int | None = None
