"""A stock transformers model, with what the engine needs to know to run it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from trueup.data.chat.codec import ChatCodec
from trueup.stages.engine.modeling.attention import IMPLEMENTATION
from trueup.stages.engine.modeling.fast_llama import Block

DEFAULT_MAX_LENGTH = 2048
HEADS = ("score", "classifier")  # the second is CTRL's name for it


def max_positions_of(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or DEFAULT_MAX_LENGTH


def head_name(model: Any) -> str:
    """The attribute that holds a classifier's linear head."""
    return next(name for name in HEADS if hasattr(model, name))


def head_of(model: Any) -> Any:
    return getattr(model, head_name(model))


@dataclass
class Allowance:
    """The share of the usual budgets that fits the device. Copies of a network have it in common."""

    share: float = 1.0


@dataclass
class Network:
    """A model on its device, with its tokenizer, its precision and the forward pass chosen for it."""

    model: Any
    codec: ChatCodec
    dtype: torch.dtype  # the type of matrix products
    folder: Path | None = None  # where the weights came from
    adapter: Any = None  # the PeftModel around `model`, whose layers it has changed in place
    use_fast_path: bool = False  # run through `fast_llama.py` instead of the stock modules
    frozen_blocks: list[Block] | None = None  # the fast path's fused weights, in an inference copy
    frozen_head: torch.Tensor | None = None  # the output layer's weight in `dtype`, while adapters train
    allowance: Allowance = field(default_factory=Allowance)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def packed(self) -> bool:
        """Whether batches are packed into one row. Otherwise they are padded."""
        return bool(self.model.config._attn_implementation == IMPLEMENTATION)

    @property
    def use_cuda_graphs(self) -> bool:
        """Whether decoding steps are CUDA graphs. Only the fast path is known to allow that."""
        return self.device.type == "cuda" and self.use_fast_path

    @property
    def hidden_size(self) -> int:
        return int(self.model.config.hidden_size)

    @property
    def parameter_count(self) -> int:
        """The number of parameters, without those of adapters."""
        return sum(weight.numel() for name, weight in self.model.named_parameters() if "lora_" not in name)

    @property
    def trained_weights(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        for name, weight in self.trained_weights.items():
            weight.copy_(weights[name])

    @property
    def max_positions(self) -> int:
        return max_positions_of(self.model.config)

    @property
    def memory_budget(self) -> int:
        """Bytes that the activations of one forward, or a KV cache, may take."""
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory // 3)
        # On a CPU, larger batches than this are no faster: they only fall out of the caches.
        return 3 << 29

    @property
    def activation_bytes(self) -> int:
        """Bytes for one token in one layer. Training keeps some 30 fp32 values for each hidden unit."""
        return 120 * self.hidden_size

    @property
    def token_budget(self) -> int:
        """The most tokens in one micro-batch."""
        return self.budget_for(self.model.config.num_hidden_layers)

    def budget_for(self, layers: int) -> int:
        per_token = self.activation_bytes * layers
        most = 4096 if self.device.type == "cpu" else 65536
        usual = min(max(self.memory_budget // per_token, 256), most)
        return max(int(usual * self.allowance.share), 1)

    @property
    def row_multiple(self) -> int:
        """Token counts are padded to a multiple of this, since a bf16 kernel is generated for each shape."""
        return 32 if self.dtype == torch.bfloat16 else 1

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
