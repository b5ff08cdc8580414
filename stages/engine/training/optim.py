"""Optimizers, their default rates and their schedules."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MAX_GRAD_NORM = 1.0  # the most that an optimizer's gradient may measure
MUON_LR = 0.02
ADAMW_LR = 3e-3  # in Muon's place, at width 128


def default_learning_rate(size: int, lora: bool) -> float:
    """A fine-tuning rate for a model of `size` parameters.

    The curves pass through commonly used values: for 1M, 135M and 1.5B parameters they give about
    1e-3, 9e-5 and 3e-5, and with adapters 3e-3, 5e-4 and 2e-4.
    """
    millions = max(size / 1e6, 1)
    return float(f"{3e-3 * millions**-0.35 if lora else 1e-3 * millions**-0.5:.2g}")


def adamw(parameters: Iterable[Any], rate: float) -> torch.optim.AdamW:
    trained = [item for item in parameters if isinstance(item, dict) or item.requires_grad]
    return torch.optim.AdamW(trained, lr=rate, betas=(0.9, 0.95), weight_decay=0.0, fused=True)


def scratch_optimizers(
    model: Any, rate: float, dtype: torch.dtype, *, sharded: bool
) -> list[torch.optim.Optimizer]:
    """Muon for the blocks' matrices and AdamW for the rest. `rate` is Muon's, and scales the others.

    Muon needs whole matrices, so under ZeRO AdamW takes those too.
    """
    scale, narrow = rate / MUON_LR, 128 / model.config.hidden_size
    head = model.get_output_embeddings().weight
    tables = {module.weight: None for module in model.modules() if isinstance(module, nn.Embedding)}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    matrices = [w for w in trained if w.ndim == 2 and w not in tables and w is not head]
    # Embeddings that are also the output layer start small, and take that layer's rate.
    tied = head in tables
    groups = [
        *([] if tied else [{"params": list(tables), "lr": 0.15 * scale}]),
        {
            "params": [w for w in trained if w in tables] if tied else [head],
            "lr": 0.008 * scale * narrow**0.5,
        },
        {"params": [weight for weight in trained if weight.ndim == 1], "lr": 0.008 * scale},
    ]
    if sharded:
        return [adamw([{"params": matrices, "lr": ADAMW_LR * scale * narrow}, *groups], rate)]
    transposed = any(isinstance(module, Conv1D) for module in model.modules())  # as GPT-2 stores them
    return [Muon(matrices, rate, dtype, transposed), adamw(groups, rate)]


def moments(optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> list[dict[str, Tensor]]:
    """What the optimizer remembers of each weight. Rates and all else come from the recipe."""
    return [optimizer.state.get(weight, {}) for weight in weights]


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, weights: Iterable[Tensor], saved: list[dict[str, Tensor]]
) -> None:
    for weight, own in zip(weights, saved, strict=True):
        optimizer.state[weight] = {name: value.to(weight.device) for name, value in own.items()}


def trapezoidal_schedule(step: int, steps: int, warmup: float) -> float:
    """A linear warm-up over that share of the steps, a flat rate, then linear decay over the last 70%."""
    return min(1.0, (step + 1) / max(warmup * steps, 1), (steps - step) / (0.7 * steps))


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024).

    `torch.optim.Muon` takes one matrix at a time and always in bf16, which most CPUs run many times slower
    than fp32. This one takes all matrices of a shape together, in the type that suits the device.
    """

    def __init__(
        self, matrices: Iterable[nn.Parameter], rate: float, dtype: torch.dtype, transposed: bool = False
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": rate, "momentum": 0.95})
        self._dtype, self._transposed = dtype, transposed

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, 1 - group["momentum"])
            updates = orthogonalise(gradients.lerp_(state["momentum"], group["momentum"]).to(self._dtype))
            rows, columns = (matrices[0].T if self._transposed else matrices[0]).shape
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.add_(update, alpha=-group["lr"] * max(1, rows / columns) ** 0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """(batch, rows, columns) matrices with their singular values moved near 1, by Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        wide = torch.baddbmm(
            wide, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), wide, beta=3.4445
        )
    return wide.mT if tall else wide
