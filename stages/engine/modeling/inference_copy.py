"""A copy of a model for inference, with its adapters merged and its weights laid out for the device."""

import copy
import itertools
import platform
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trueup.stages.engine.modeling.chunked_logprobs import head_matrix
from trueup.stages.engine.modeling.fast_llama import Projection, read_blocks
from trueup.stages.engine.modeling.lora import LINEAR, merged_weight
from trueup.stages.engine.modeling.network import HEADS, Network

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


class FrozenLinear(nn.Module):
    """A linear layer without gradients. On an x86 CPU, its weight is packed ahead for oneDNN."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.offset = None if bias is None else bias.detach().to(dtype)
        self.matrix = weight.to(dtype).contiguous()
        supported = _ONEDNN and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
        # Packing a large matrix ahead speeds up small batches; for a small one the call costs more.
        if supported and weight.device.type == "cpu" and weight.numel() >= 1 << 16:
            self.matrix = torch.ops.mkldnn._reorder_linear_weight(self.matrix, 32)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self.dtype)
        if self.matrix.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise.default(
                inputs, self.matrix, self.offset, "none", [], ""
            )
        return F.linear(inputs, self.matrix, self.offset)


@torch.no_grad()
def inference_copy(network: Network) -> Network:
    """A snapshot of the network. Adapters are merged into the copy, so the trained weights do not change."""
    model = network.model
    # deepcopy uses the objects in its memo instead of copying, so tensors are shared and layers replaced.
    memo: dict[int, object] = {id(t): t for t in itertools.chain(model.parameters(), model.buffers())}
    memo[id(model.config)] = model.config

    def join(layers: list[Any]) -> Projection:
        """Fuse the layers into one matrix product. The layers themselves stay out of the copy."""
        memo.update({id(layer): nn.Identity() for layer in layers})
        weights, biases = zip(*map(merged_weight, layers), strict=True)
        bias = None if biases[0] is None else torch.cat(biases)
        linear = FrozenLinear(
            torch.cat([weight.to(network.dtype) for weight in weights]), bias, network.dtype
        )
        widths = [len(weight) for weight in weights]
        return lambda inputs: linear.forward(inputs).split_with_sizes(widths, 1)

    blocks = read_blocks(model.base_model, join) if network.use_fast_path else None
    output_layer = model.get_output_embeddings()
    # A model on the stock forward may read its layers' weights directly, so only its output layer is frozen.
    freezes_all = network.packed or model.config.is_encoder_decoder
    for name, module in model.named_modules():
        taken = id(module) in memo or "lora_" in name or "base_layer" in name or name in HEADS
        is_linear = isinstance(getattr(module, "base_layer", module), LINEAR)
        if is_linear and not taken and (freezes_all or module is output_layer):
            weight, bias = merged_weight(module)
            if module is output_layer:
                weight = head_matrix(weight, model.config, network.dtype)
            memo[id(module)] = FrozenLinear(weight, bias, network.dtype)
    return replace(network, model=copy.deepcopy(model, memo), adapter=None, frozen_blocks=blocks)
