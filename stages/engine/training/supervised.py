"""The defaults and the steps that stages share before and after training: lengths, LoRA, and saving."""

from collections.abc import Sequence
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.configs.stage_configs import (
    AlignmentConfig,
    FinetuneConfig,
    SupervisedConfig,
)
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.loading import save_model
from trueup.stages.engine.modeling.lora import add_adapters, merge_adapters
from trueup.stages.engine.modeling.network import DEFAULT_MAX_LENGTH, Network
from trueup.stages.engine.training.optim import default_learning_rate

LORA_FROM_PARAMETERS = 50_000_000


def max_length(recipe: Recipe, stage: str, max_positions: int, default: int = DEFAULT_MAX_LENGTH) -> int:
    """The stage's `max_length`, or else as much of `default` as fits the model's context."""
    configured: int | None = getattr(recipe, stage).max_length
    if configured and configured > max_positions:
        raise UserError(
            f"{stage}.max_length={configured}, but the model's context is {max_positions} tokens. Lower it."
        )
    return configured or min(default, max_positions)


def uses_lora(recipe: Recipe, stage: str, parameter_count: int) -> bool:
    """Whether the stage trains LoRA adapters. Unless its config says, it does on a large published model."""
    config: SupervisedConfig | AlignmentConfig = getattr(recipe, stage)
    if config.lora is not None:
        return config.lora
    if isinstance(config, FinetuneConfig) and not config.pretrained:
        return False
    return bool(recipe.model) and parameter_count >= LORA_FROM_PARAMETERS


def make_trainable(
    job: Job[SupervisedConfig | AlignmentConfig],
    network: Network,
    lr_scale: float = 1.0,
    new_tokens: Sequence[int] = (),
) -> dict[str, Any]:
    """Add LoRA adapters if the stage trains with them. Returns the `lora` and `learning_rate` to use.

    Args:
        lr_scale: The stage's factor on the default learning rate.
        new_tokens: The ids of tokens whose embeddings are trained along with the adapters.
    """
    parameter_count = network.parameter_count
    use_lora = uses_lora(job.recipe, job.stage, parameter_count)
    if use_lora:
        add_adapters(network, job.recipe.lora.rank, new_tokens)
    lr = job.config.learning_rate or lr_scale * default_learning_rate(parameter_count, use_lora)
    return {"lora": use_lora, "learning_rate": lr}


def save_merged(job: Job, network: Network) -> int:
    """Merge any adapters, and save the model as a stock fp32 folder. Returns its number of parameters."""
    if job.accelerator.is_main_process:
        merge_adapters(network)
        save_model(network, job.folder)
    return network.parameter_count
