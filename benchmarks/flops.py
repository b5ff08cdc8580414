"""How far a job is from the machine's limit: the model's FLOPs against the best matrix product rate."""

import timeit
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from trueup.stages.engine.hardware import pick_dtype


@dataclass(frozen=True)
class Forward:
    """FLOPs for one token, in the weight matrices alone. Attention and adapters count as overhead.

    Training costs twice this with frozen weights, and three times with trained ones.
    """

    blocks: int
    head: int

    @classmethod
    def of(cls, folder: Path) -> "Forward":
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        layers = (
            module for module in model.base_model.modules() if not isinstance(module, torch.nn.Embedding)
        )
        weights = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))
        return cls(2 * weights, 2 * model.get_output_embeddings().weight.numel())


def matmul_rate() -> float:
    """CPU FLOPs a second on a large product, in the type that trueup picks here."""
    dtype = pick_dtype("auto", torch.device("cpu"), 576)
    inputs, weight = torch.randn(2048, 576).to(dtype), torch.randn(1536, 576).to(dtype)
    seconds = min(timeit.repeat(lambda: torch.nn.functional.linear(inputs, weight), number=1, repeat=200))
    return 2 * len(inputs) * weight.numel() / seconds
