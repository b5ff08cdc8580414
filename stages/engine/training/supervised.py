"""The steps that every stage which trains a model takes around the loop."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.schema import OptimizationConfig, Recipe
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.loading import save_model
from trueup.stages.engine.modeling.lora import add_adapters, merge_adapters
from trueup.stages.engine.modeling.network import DEFAULT_MAX_LENGTH, Network
from trueup.stages.engine.training.loop import Batch, fit, shuffled_batches
from trueup.stages.engine.training.optim import adamw, default_learning_rate, trapezoidal_schedule
from trueup.stages.engine.training.step import Loss, Trainable

LORA_FROM_PARAMETERS = 50_000_000


def max_length(recipe: Recipe, stage: str, context: int, default: int = DEFAULT_MAX_LENGTH) -> int:
    wanted: int | None = getattr(recipe, stage).max_length
    if wanted and wanted > context:
        raise UserError(
            f"{stage}.max_length={wanted}, but the model's context is {context} tokens. Lower it."
        )
    return wanted or min(default, context)


def uses_lora(recipe: Recipe, stage: str, size: int) -> bool:
    wanted: bool | None = getattr(recipe, stage).lora
    adapts = recipe.finetune.pretrained if stage == "finetune" else stage != "pretrain"
    by_default = adapts and bool(recipe.model) and size >= LORA_FROM_PARAMETERS
    return by_default if wanted is None else wanted


def make_trainable(
    job: Job, network: Network, lr_scale: float = 1.0, new_tokens: Sequence[int] = ()
) -> dict[str, Any]:
    """Add adapters if the stage trains with them. Returns the `lora` and `learning_rate` to use."""
    config = job.config
    size = network.parameter_count
    use_lora = uses_lora(job.recipe, job.stage, size)
    if use_lora:
        add_adapters(network, job.recipe.lora.rank, new_tokens)
    return {
        "lora": use_lora,
        "learning_rate": config.learning_rate or lr_scale * default_learning_rate(size, use_lora),
    }


def step_count(config: OptimizationConfig, per_epoch: int, default_epochs: float) -> int:
    return config.steps or math.ceil((config.epochs or default_epochs) * per_epoch)


def schedule[Item: Trainable](
    job: Job, items: Sequence[Item], default_epochs: float, size: Callable[[Item], int] | None = None
) -> tuple[Callable[[int], Iterator[Batch[Item]]], dict[str, Any]]:
    """A fixed set of items as batches from any step on, and the `steps` and `epochs` to run."""
    config: OptimizationConfig = job.config

    def places(item: Item) -> int:
        return min(size(item), config.batch_size) if size else 1

    per_epoch = math.ceil((sum(map(places, items)) if size else len(items)) / config.batch_size)
    steps = step_count(config, per_epoch, default_epochs)
    batches = partial(shuffled_batches, items, config.batch_size, job.recipe.seed, places)
    return batches, {"steps": steps, "epochs": round(steps / per_epoch, 3)}


def supervise[Item: Trainable](
    job: Job,
    network: Network,
    items: Sequence[Item],
    loss: Loss[Item],
    rate: float,
    default_epochs: float,
    *,
    size: Callable[[Item], int] | None = None,
    optimizers: Sequence[Any] = (),
    warmup: float = 0.05,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Train on a fixed set of items. Returns the loop's metrics, and the `steps` and `epochs` that it ran."""
    batches, length = schedule(job, items, default_epochs, size)
    optimizers = optimizers or [adamw(network.model.parameters(), rate)]
    rates = partial(trapezoidal_schedule, steps=length["steps"], warmup=warmup)
    return fit(job, network, batches, loss, optimizers, length["steps"], rates=rates), length


def save_merged(job: Job, network: Network) -> int:
    """Save the stage's model as a stock fp32 folder. Returns its number of parameters."""
    if job.accelerator.is_main_process:
        merge_adapters(network)
        save_model(network, job.folder)
    return network.parameter_count
