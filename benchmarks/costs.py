"""The FLOPs of a model's forward pass, and a device's peak FLOP/s, for model FLOPs utilisation (MFU)."""

import time
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Flops:
    """Forward FLOPs per token, in the weight matrices alone. Attention and adapters count as overhead.

    Training costs twice this with frozen weights, and three times with trained ones.
    """

    blocks: int  # The transformer blocks.
    head: int  # The language-model head.

    @classmethod
    def of(cls, model: Any) -> Flops:
        layers = (layer for layer in model.base_model.modules() if not isinstance(layer, torch.nn.Embedding))
        weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        parameter_count = sum(weight.numel() for weight in weights)
        # Each parameter costs one multiplication and one addition.
        return cls(blocks=2 * parameter_count, head=2 * model.get_output_embeddings().weight.numel())


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """The FLOP/s of the fastest among the large matrix products that run in about `seconds`."""
    size = 1024 if device.type == "cpu" else 4096
    matrix = torch.randn(size, size, device=device).to(dtype)
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < seconds:  # The first product is a warm-up.
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()  # Reading a value waits for the device.
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
