"""The fast path: a forward pass through Llama-style blocks that uses the stock model's weights.

It leaves out the casts, copies and Python calls of the stock modules and of peft's layers, which matters most
in a decoding step. `compatibility.py` checks it against the stock model whenever a model is loaded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trueup.stages.engine.modeling.attention import Attend, LayerRules

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

# Linear layers that read the same (tokens, width) input, as one call with an output for each.
Projection = Callable[[Tensor], Sequence[Tensor]]
Norm = Callable[[Tensor], Tensor]


@dataclass(frozen=True, slots=True)
class Block:
    rules: LayerRules
    attention_norm: Norm
    query_key_value: Projection
    head_norms: tuple[Norm, Norm] | None
    attention_output: Projection
    mlp_norm: Norm
    gate_up: Projection
    down: Projection


def read_blocks(body: Any, join: Callable[[list[Any]], Projection]) -> list[Block]:
    """The model's blocks, with `join` making a projection of each group of linear layers."""
    blocks = []
    for index, layer in enumerate(body.layers):
        attention = layer.self_attn
        mlp = layer.mlp
        window = getattr(attention, "sliding_window", getattr(body.config, "sliding_window", None))
        blocks.append(
            Block(
                LayerRules(index, attention.scaling, window, None),
                _norm(layer.input_layernorm),
                join([attention.q_proj, attention.k_proj, attention.v_proj]),
                (_norm(attention.q_norm), _norm(attention.k_norm)) if hasattr(attention, "q_norm") else None,
                join([attention.o_proj]),
                _norm(layer.post_attention_layernorm),
                join([mlp.gate_proj, mlp.up_proj]),
                join([mlp.down_proj]),
            )
        )
    return blocks


def run_blocks(
    body: Any, blocks: list[Block], ids: Tensor, positions: Tensor, attend: Attend, rows: Tensor | None
) -> Tensor:
    """(rows, width) last hidden states of (tokens,) ids. Without `rows`, those of all tokens."""
    hidden = body.embed_tokens(ids)
    cos, sin = (table[0, :, None] for table in body.rotary_emb(hidden, positions[None]))
    # RoPE's rotate_half becomes a roll, with its sign folded into the sines.
    half = cos.shape[-1] // 2
    sin = torch.cat([-sin[..., :half], sin[..., half:]], -1)
    shape = (len(ids), -1, 2 * half)
    for block in blocks:
        query, key, value = block.query_key_value(block.attention_norm(hidden))
        query, key = query.view(shape), key.view(shape)
        if block.head_norms:
            query, key = block.head_norms[0](query.float()), block.head_norms[1](key.float())
        heads = torch.cat([query, key], 1).float()
        heads = (heads * cos).addcmul_(heads.roll(half, -1), sin)
        query, key = heads.split_with_sizes([query.shape[1], key.shape[1]], 1)
        mixed = attend(block.rules, query, key, value.view(shape))
        if block is blocks[-1] and rows is not None:  # no later layer looks at the other tokens
            hidden, mixed = hidden.index_select(0, rows), mixed.index_select(0, rows)
        hidden = hidden + block.attention_output(mixed.flatten(1))[0]
        gate, up = block.gate_up(block.mlp_norm(hidden))
        hidden = hidden + block.down(F.silu(gate) * up)[0]
    return _norm(body.norm)(hidden)


def live_projection(layers: list[Any], dtype: torch.dtype) -> Projection:
    """A projection for training. It reads the weights and adapters on each call, so gradients reach them."""
    bases = [getattr(layer, "base_layer", layer) for layer in layers]

    def project(inputs: Tensor) -> list[Tensor]:
        inputs = inputs.to(dtype)
        outputs = [
            F.linear(inputs, b.weight.to(dtype), None if b.bias is None else b.bias.to(dtype)) for b in bases
        ]
        if bases[0] is not layers[0] and not layers[0].disable_adapters:
            lora_a = torch.cat([layer.lora_A["default"].weight for layer in layers]).to(dtype)
            low_rank_states = F.linear(inputs, lora_a).chunk(len(layers), 1)
            for layer, output, states in zip(layers, outputs, low_rank_states, strict=True):
                lora_b = (layer.lora_B["default"].weight * layer.scaling["default"]).to(dtype)
                output.addmm_(states.contiguous(), lora_b.T)
        return outputs

    return project


def _norm(module: Any) -> Norm:
    weight = module.weight
    epsilon = module.variance_epsilon
    if torch.is_grad_enabled() and weight.device.type == "cpu":
        return lambda states: _RmsNorm.apply(states, weight, epsilon)
    return partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)


class _RmsNorm(torch.autograd.Function):
    """RMSNorm with a closed-form gradient. On a CPU, autograd takes twice the passes and saved tensors."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scale = length.square_().div_(states.shape[-1]).add_(epsilon).rsqrt_()
        unit = states * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        unit, scale, weight = ctx.saved_tensors
        product = upstream * unit
        along = (product @ weight)[..., None]
        gradient = (upstream * weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return gradient, product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None
