"""What a model's forward costs in arithmetic, and how much of that a device does in a second."""

import time
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Flops:
    """FLOPs for one token, in the weight matrices alone. Attention and adapters count as overhead.

    Training costs twice this with frozen weights, and three times with trained ones.
    """

    blocks: int
    head: int

    @classmethod
    def of(cls, model: Any) -> Flops:
        layers = (layer for layer in model.base_model.modules() if not isinstance(layer, torch.nn.Embedding))
        weights = sum(weight.numel() for layer in layers for weight in layer.parameters(recurse=False))
        return cls(2 * weights, 2 * model.get_output_embeddings().weight.numel())


def matmul_rate(device: torch.device, dtype: torch.dtype, seconds: float = 0.3) -> float:
    """FLOPs a second in the fastest of the large products that fit in about that time."""
    size = 1024 if device.type == "cpu" else 4096
    matrix = torch.randn(size, size, device=device).to(dtype)
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < seconds:
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
