"""Attention over packed sequences: the only part of a model that needs to tell them apart.

A model switched to `IMPLEMENTATION` is called with `attend=`, which the layers hand down. As a forward
argument it is also there when gradient checkpointing runs a layer again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from trueup.stages.engine.packing import Indices, Packing

IMPLEMENTATION = "trueup"


@dataclass(frozen=True)
class LayerRules:
    """How one layer attends."""

    index: int
    scale: float | None
    window: int | None
    softcap: float | None


# (tokens, heads, dim) queries, keys and values to (tokens, heads, dim) outputs
Attend = Callable[[LayerRules, Tensor, Tensor, Tensor], Tensor]


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    rules = LayerRules(module.layer_idx, *map(options.get, ("scaling", "sliding_window", "softcap")))
    with torch.autocast(query.device.type, enabled=False):  # `attend` picks its own types
        output = attend(rules, *(states[0].transpose(0, 1) for states in (query, key, value)))
    return output.to(value.dtype)[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attention_bias(positions: Tensor, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """(batch, 1, queries, keys): 0 where a query at (batch, queries) `positions` may look, else -inf."""
    distance = positions[:, None, :, None] - torch.arange(keys, device=positions.device)
    hidden = (distance < 0) | (distance >= window) if window else distance < 0
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, -torch.inf)


def attention(rules: LayerRules, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """Attention over (batch, heads, length, dim) tensors. It is causal when there is no `bias`."""
    groups = query.shape[1] // key.shape[1]
    # Only the CPU kernel shares key heads under a mask, and no fused kernel caps its scores.
    if groups > 1 and (rules.softcap or (bias is not None and query.device.type != "cpu")):
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if not rules.softcap:
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            bias,
            is_causal=bias is None,
            scale=rules.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
    assert bias is not None
    scores = query @ key.mT * (rules.scale or query.shape[-1] ** -0.5)
    return (rules.softcap * torch.tanh(scores / rules.softcap) + bias).softmax(-1).to(value.dtype) @ value


@dataclass(frozen=True)
class _Bucket:
    """Sequences of similar length, padded to attend in one call."""

    positions: Tensor  # (batch, queries)
    keys: int
    causal: bool  # every sequence is queried from its first token


class PackedAttention:
    """Gathers each sequence's queries, keys and values, attends, and scatters the outputs back."""

    def __init__(self, packing: Packing, device: torch.device) -> None:
        lengths = [len(place) for place in packing.places]
        # Querying a short borrowed prefix again costs less than the mask that leaving it out would need.
        firsts = [
            shared * (2 * shared > length) for shared, length in zip(packing.shared, lengths, strict=True)
        ]
        live = [index for index, length in enumerate(lengths) if packing.shared[index] < length]
        self._buckets: list[_Bucket] = []
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        query_places: list[Indices] = []
        key_places: list[Indices] = []
        output_places = np.zeros(len(packing.tokens), np.int64)
        filled = 0
        for members in _bucket_members(live, firsts, lengths):
            keys = max(lengths[index] for index in members)
            queries = max(lengths[index] - firsts[index] for index in members)
            # Padding repeats the last token: as a key nothing sees it, and as a query nothing reads it.
            positions = [np.minimum(firsts[i] + np.arange(queries), lengths[i] - 1) for i in members]
            for index, position in zip(members, positions, strict=True):
                place, shared = packing.places[index], packing.shared[index]
                query_places.append(place[position])
                key_places.append(place[np.minimum(np.arange(keys), len(place) - 1)])
                output_places[place[shared:]] = filled + np.arange(shared, len(place)) - firsts[index]
                filled += queries
            causal = not any(firsts[index] for index in members)
            self._buckets.append(_Bucket(torch.as_tensor(np.stack(positions), device=device), keys, causal))
        self._query_places = torch.as_tensor(np.concatenate(query_places), device=device)
        self._key_places = torch.as_tensor(np.concatenate(key_places), device=device)
        self._output_places = torch.as_tensor(output_places, device=device)

    def __call__(self, rules: LayerRules, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The CPU kernel is slower in bf16 than in fp32, even where bf16 matrix products are fast.
        dtype = torch.float32 if value.device.type == "cpu" else value.dtype
        query_sizes = [bucket.positions.numel() for bucket in self._buckets]
        key_sizes = [len(bucket.positions) * bucket.keys for bucket in self._buckets]
        gathered = zip(
            query.to(dtype).index_select(0, self._query_places).split(query_sizes),
            key.to(dtype).index_select(0, self._key_places).split(key_sizes),
            value.to(dtype).index_select(0, self._key_places).split(key_sizes),
            strict=True,
        )
        outputs = []
        for number, (bucket, states) in enumerate(zip(self._buckets, gathered, strict=True)):
            q, k, v = (part.unflatten(0, (len(bucket.positions), -1)).transpose(1, 2) for part in states)
            output = attention(rules, q, k, v, self._bias(number, rules, dtype))
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._output_places)

    def _bias(self, number: int, rules: LayerRules, dtype: torch.dtype) -> Tensor | None:
        bucket = self._buckets[number]
        window = rules.window if rules.window and rules.window < bucket.keys else None
        if bucket.causal and not window and not rules.softcap:
            return None
        if (number, window) not in self._biases:
            self._biases[number, window] = attention_bias(bucket.positions, bucket.keys, window, dtype)
        return self._biases[number, window]


def _bucket_members(live: list[int], firsts: list[int], lengths: list[int]) -> list[list[int]]:
    """Group sequences so that the padding in a group costs less than another call would."""
    call_cost = 128 * 128  # in query-key pairs
    buckets: list[list[int]] = []
    queries = keys = useful = 0
    for index in sorted(live, key=lambda i: (firsts[i] > 0, -lengths[i])):
        own_queries, own_keys = lengths[index] - firsts[index], lengths[index]
        queries, keys = max(queries, own_queries), max(keys, own_keys)
        useful += own_queries * own_keys
        if buckets and (len(buckets[-1]) + 1) * queries * keys - useful <= call_cost:
            buckets[-1].append(index)
        else:
            buckets.append([index])
            queries, keys, useful = own_queries, own_keys, own_queries * own_keys
    return buckets
