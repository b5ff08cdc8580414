"""Optimizers, their default learning rates, and learning rate schedules."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

MAX_GRAD_NORM = 1.0  # each optimizer's gradient is clipped to this norm
WARMUP_SHARE = 0.05
DECAY_SHARE = 0.7

# Peak learning rates for a new model. The others scale with Muon's.
MUON_LR = 0.02
ADAMW_MATRIX_LR = 3e-3  # where AdamW takes Muon's place, at a hidden size of 128
EMBEDDING_LR = 0.15
HEAD_LR = 0.008  # at a hidden size of 128
VECTOR_LR = 0.008  # for norms and biases

# Takes a step's number, from 0, and returns its factor on the peak learning rate.
type LrSchedule = Callable[[int], float]


def default_learning_rate(parameter_count: int, lora: bool) -> float:
    """A learning rate for fine-tuning a model of that size.

    The curves pass through commonly used values: for 1M, 135M and 1.5B parameters they give about
    1e-3, 9e-5 and 3e-5, and with adapters 3e-3, 5e-4 and 2e-4.
    """
    millions = max(parameter_count / 1e6, 1)
    lr = 3e-3 * millions**-0.35 if lora else 1e-3 * millions**-0.5
    return float(f"{lr:.2g}")


def trapezoidal_schedule(step: int, steps: int, warmup: float = WARMUP_SHARE) -> float:
    """Linear warm-up over the share `warmup` of the steps, a flat part, then linear decay over 70%."""
    rising = (step + 1) / max(warmup * steps, 1)
    falling = (steps - step) / (DECAY_SHARE * steps)
    return min(1.0, rising, falling)


def inverse_sqrt_schedule(step: int, warmup_steps: int) -> float:
    """Linear warm-up, then decay with the inverse square root of the step (Vaswani et al., 2017)."""
    return min((step + 1) / warmup_steps, math.sqrt(warmup_steps / (step + 1)))


def adamw(parameters: Iterable[Any], lr: float) -> torch.optim.AdamW:
    """AdamW for parameter groups, or for those of the parameters that require a gradient."""
    trained = [item for item in parameters if isinstance(item, dict) or item.requires_grad]
    return torch.optim.AdamW(trained, lr=lr, betas=(0.9, 0.95), weight_decay=0.0, fused=True)


def scratch_optimizers(
    model: Any, muon_lr: float, dtype: torch.dtype, *, sharded: bool
) -> list[torch.optim.Optimizer]:
    """The optimizers for a new model: Muon for the blocks' matrices, and AdamW for the rest.

    Muon needs whole matrices, so under ZeRO AdamW takes those too.
    """
    lr_scale = muon_lr / MUON_LR
    width_scale = 128 / model.config.hidden_size
    head = model.get_output_embeddings().weight
    # A dict keeps the order, and finds tensors by identity where a list would compare their values.
    embeddings = dict.fromkeys(layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    matrices = [w for w in trained if w.ndim == 2 and w not in embeddings and w is not head]
    vectors = [weight for weight in trained if weight.ndim == 1]

    head_lr = HEAD_LR * lr_scale * width_scale**0.5
    if head in embeddings:
        # Embeddings that are also the output layer start small, and take that layer's learning rate.
        groups = [{"params": [weight for weight in trained if weight in embeddings], "lr": head_lr}]
    else:
        groups = [
            {"params": list(embeddings), "lr": EMBEDDING_LR * lr_scale},
            {"params": [head], "lr": head_lr},
        ]
    groups.append({"params": vectors, "lr": VECTOR_LR * lr_scale})

    if sharded:
        matrix_group = {"params": matrices, "lr": ADAMW_MATRIX_LR * lr_scale * width_scale}
        return [adamw([matrix_group, *groups], muon_lr)]
    transposed = any(isinstance(module, Conv1D) for module in model.modules())  # as GPT-2 stores its matrices
    return [Muon(matrices, muon_lr, dtype, transposed), adamw(groups, muon_lr)]


def optimizer_state(optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> list[dict[str, Tensor]]:
    """The optimizer's moments for each weight. Its hyperparameters are left out: the recipe has them."""
    return [optimizer.state.get(weight, {}) for weight in weights]


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, weights: Iterable[Tensor], saved: list[dict[str, Tensor]]
) -> None:
    for weight, moments in zip(weights, saved, strict=True):
        optimizer.state[weight] = {name: value.to(weight.device) for name, value in moments.items()}


class Muon(torch.optim.Optimizer):
    """SGD with Nesterov momentum, whose updates are orthogonalised (Jordan et al., 2024).

    `torch.optim.Muon` takes one matrix at a time and always in bf16, which most CPUs run many times slower
    than fp32. This one takes all matrices of a shape together, in the type that suits the device.
    """

    def __init__(
        self, matrices: Iterable[nn.Parameter], lr: float, dtype: torch.dtype, transposed: bool = False
    ) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "momentum": 0.95})
        self._dtype = dtype
        self._transposed = transposed

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            state = self.state[matrices[0]]  # The first matrix holds the momentum of its whole group.
            if not state:
                state["momentum"] = torch.zeros_like(gradients)
            state["momentum"].lerp_(gradients, 1 - group["momentum"])
            nesterov = gradients.lerp_(state["momentum"], group["momentum"])
            updates = orthogonalise(nesterov.to(self._dtype))
            rows, columns = (matrices[0].T if self._transposed else matrices[0]).shape
            step_size = group["lr"] * max(1, rows / columns) ** 0.5
            for matrix, update in zip(matrices, updates, strict=True):
                matrix.add_(update, alpha=-step_size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of (batch, rows, columns) matrices near 1, by Newton-Schulz steps."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = wide @ wide.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        wide = torch.baddbmm(wide, polynomial, wide, beta=3.4445)
    return wide.mT if is_tall else wide
