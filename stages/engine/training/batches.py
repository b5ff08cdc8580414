"""Batches of a fixed training set, and the number of steps to train on them."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trueup.configs.stage_configs import OptimizationConfig
from trueup.stages.engine.job import Job


@dataclass(frozen=True)
class TrainingLength:
    steps: int
    steps_per_epoch: int

    @classmethod
    def of(cls, config: OptimizationConfig, size: int, default_epochs: float = 1.0) -> TrainingLength:
        """The length of training on `size` items, where the config's `steps` and `epochs` may be unset."""
        steps_per_epoch = math.ceil(size / config.batch_size)
        steps = config.steps or math.ceil((config.epochs or default_epochs) * steps_per_epoch)
        return cls(steps, steps_per_epoch)

    @property
    def epochs(self) -> float:
        return self.steps / self.steps_per_epoch

    @property
    def derived(self) -> dict[str, Any]:
        """The values of the keys `steps` and `epochs`, for the stage's manifest."""
        return {"steps": self.steps, "epochs": round(self.epochs, 3)}


def plan_batches[Item](
    job: Job[OptimizationConfig],
    items: Sequence[Item],
    default_epochs: float = 1.0,
    size_of: Callable[[Item], int] | None = None,
) -> tuple[Iterator[list[Item]], TrainingLength]:
    """Endless shuffled batches of the items, and how many of them to train on.

    `size_of` gives the places that an item takes in a batch. Without it, each takes one.
    """
    batch_size = job.config.batch_size

    def places(item: Item) -> int:
        return min(size_of(item), batch_size) if size_of else 1

    # Without `size_of` the items are not read, since a corpus would have to be loaded from disk.
    total = sum(map(places, items)) if size_of else len(items)
    batches = shuffled_batches(items, batch_size, job.recipe.seed, places)
    return batches, TrainingLength.of(job.config, total, default_epochs)


def shuffled_batches[Item](
    items: Sequence[Item], batch_size: int, seed: int, size_of: Callable[[Item], int]
) -> Iterator[list[Item]]:
    """Endless batches of `batch_size`, in a new order each epoch. An epoch's last batch may be smaller."""
    rng = random.Random(seed)
    while True:
        batch: list[Item] = []
        filled = 0
        for index in rng.sample(range(len(items)), len(items)):
            item = items[index]
            batch.append(item)
            filled += size_of(item)
            if filled >= batch_size:
                yield batch
                batch = []
                # The overshoot counts against the next batch, so that the average batch has the asked size.
                filled %= batch_size
        if batch:
            yield batch
