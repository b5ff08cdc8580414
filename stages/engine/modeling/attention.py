"""Attention over packed sequences. It is the only part of a model that needs to tell them apart.

A model whose attention is set to `IMPLEMENTATION` is called with an `attend=` function, which its layers pass
down. Being a forward argument, the function is also there when gradient checkpointing recomputes a layer.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from trueup.stages.engine.modeling.packing import Indices, Packing, round_up

IMPLEMENTATION = "trueup"
MAX_EAGER_TOKENS = 2048  # the longest sequence for which a CPU uses eager attention
SPAN_TOKENS = 192  # the most queries of one sequence in a call of eager attention


@dataclass(frozen=True)
class LayerRules:
    """The settings of one layer's attention: its scale, its sliding window and the cap on its scores."""

    index: int
    scale: float | None
    window: int | None
    softcap: float | None


# Takes (tokens, heads, dim) queries, keys and values, and returns (tokens, heads, dim) outputs.
Attend = Callable[[LayerRules, Tensor, Tensor, Tensor], Tensor]


def _dispatch(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls in place of its own attention, with (1, heads, tokens, dim) tensors."""
    rules = LayerRules(
        index=module.layer_idx,
        scale=options.get("scaling"),
        window=options.get("sliding_window"),
        softcap=options.get("softcap"),
    )
    with torch.autocast(query.device.type, enabled=False):  # `attend` picks its own types
        output = attend(rules, *(states[0].transpose(0, 1) for states in (query, key, value)))
    return output.to(value.dtype)[None], None


AttentionInterface.register(IMPLEMENTATION, _dispatch)


def attention_bias(positions: Tensor, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """The additive (batch, 1, queries, keys) causal mask for queries at (batch, queries) `positions`."""
    distance = positions[:, None, :, None] - torch.arange(keys, device=positions.device)
    masked = distance < 0
    if window:
        masked |= distance >= window
    return torch.zeros(masked.shape, dtype=dtype, device=masked.device).masked_fill_(masked, -torch.inf)


def fused_attention(
    rules: LayerRules, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """Attention over (batch, heads, length, dim) tensors. It is causal when there is no `bias`."""
    if rules.softcap:  # no fused kernel caps its scores
        return eager_attention(rules, query, key, value, bias)
    groups = query.shape[1] // key.shape[1]
    # Only the CPU's fused kernel takes grouped queries together with a mask.
    if groups > 1 and bias is not None and query.device.type != "cpu":
        key = key.repeat_interleave(groups, 1)
        value = value.repeat_interleave(groups, 1)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=rules.scale, enable_gqa=grouped
    )


def eager_attention(
    rules: LayerRules, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """Attention as two plain matrix products. Heads that share keys become one head with more queries."""
    assert bias is not None
    key = key.contiguous() * (rules.scale or query.shape[-1] ** -0.5)
    scores = query.reshape(*key.shape[:2], -1, key.shape[3]) @ key.mT
    if rules.softcap:
        scores = rules.softcap * torch.tanh(scores / rules.softcap)
    weights = (scores.view(*query.shape[:3], -1) + bias).softmax(-1)
    return (weights.view(scores.shape) @ value).view(*query.shape[:3], -1)


@dataclass(frozen=True)
class _Bucket:
    """Sequences of similar length, padded to attend in one call."""

    positions: Tensor  # (batch, queries)
    keys: int
    causal: bool  # every sequence is queried from its first token


class _Span(NamedTuple):
    """A run of one sequence's positions that are queried together."""

    place: Indices  # where each token of the sequence lies in the packed row
    first: int  # the first position that is queried
    first_used: int  # the first position whose output is used; another span computes the earlier ones
    end: int


class PackedAttention:
    """Gathers each sequence's queries, keys and values, attends, and scatters the outputs back."""

    def __init__(self, packing: Packing, device: torch.device, dtype: torch.dtype) -> None:
        # The fused CPU kernel gains nothing from bf16, and eager attention is twice as fast. But it keeps
        # its scores for the backward pass, which takes too much memory in long sequences.
        cpu = device.type == "cpu"
        longest = max(map(len, packing.places))
        self._eager = cpu and dtype == torch.bfloat16 and longest <= MAX_EAGER_TOKENS
        self._dtype = torch.float32 if cpu and not self._eager else dtype
        multiple = 16 if self._eager else 1  # a bf16 kernel is generated for each new shape
        self._buckets: list[_Bucket] = []
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        query_places: list[Indices] = []
        key_places: list[Indices] = []
        output_places = np.zeros(len(packing.tokens), np.int64)
        filled = 0
        for spans in _group(_spans(packing, self._eager), call_cost=128**2 if cpu else 1024**2):
            keys = round_up(max(span.end for span in spans), multiple)
            queries = round_up(max(span.end - span.first for span in spans), multiple)
            # Padding repeats the last token: as a key nothing sees it, and as a query nothing reads it.
            positions = [np.minimum(span.first + np.arange(queries), span.end - 1) for span in spans]
            for (place, first, first_used, end), position in zip(spans, positions, strict=True):
                query_places.append(place[position])
                key_places.append(place[np.minimum(np.arange(keys), end - 1)])
                output_places[place[first_used:end]] = filled + np.arange(first_used, end) - first
                filled += queries
            causal = not self._eager and not any(span.first for span in spans)
            self._buckets.append(_Bucket(torch.as_tensor(np.stack(positions), device=device), keys, causal))
        self._query_places = torch.as_tensor(np.concatenate(query_places), device=device)
        self._key_places = torch.as_tensor(np.concatenate(key_places), device=device)
        self._output_places = torch.as_tensor(output_places, device=device)

    def __call__(self, rules: LayerRules, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attention = eager_attention if self._eager else fused_attention
        query_sizes = [bucket.positions.numel() for bucket in self._buckets]
        key_sizes = [len(bucket.positions) * bucket.keys for bucket in self._buckets]
        gathered = zip(
            query.to(self._dtype).index_select(0, self._query_places).split(query_sizes),
            key.to(self._dtype).index_select(0, self._key_places).split(key_sizes),
            value.to(self._dtype).index_select(0, self._key_places).split(key_sizes),
            strict=True,
        )
        outputs = []
        for number, (bucket, states) in enumerate(zip(self._buckets, gathered, strict=True)):
            q, k, v = (part.unflatten(0, (len(bucket.positions), -1)).transpose(1, 2) for part in states)
            output = attention(rules, q, k, v, self._bias(number, rules))
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return concatenate(outputs).index_select(0, self._output_places)

    def _bias(self, number: int, rules: LayerRules) -> Tensor | None:
        bucket = self._buckets[number]
        window = rules.window if rules.window and rules.window < bucket.keys else None
        if bucket.causal and not window and not rules.softcap:
            return None
        if (number, window) not in self._biases:
            self._biases[number, window] = attention_bias(bucket.positions, bucket.keys, window, self._dtype)
        return self._biases[number, window]


def concatenate(parts: list[Tensor]) -> Tensor:
    """Like `torch.cat`, but a single tensor is not copied."""
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _spans(packing: Packing, eager: bool) -> list[_Span]:
    spans = []
    for place, shared in zip(packing.places, packing.shared, strict=True):
        if eager:  # in short spans, most of the masked half of the scores is never computed
            count = math.ceil((len(place) - shared) / SPAN_TOKENS)
            cuts = np.linspace(shared, len(place), count + 1).astype(int)
            spans += [_Span(place, first, first, end) for first, end in pairwise(cuts.tolist())]
        elif shared < len(place):
            # Querying a short shared prefix again costs less than the mask that leaving it out would need.
            first = shared if 2 * shared > len(place) else 0
            spans.append(_Span(place, first, shared, len(place)))
    return spans


def _group(spans: list[_Span], call_cost: int) -> list[list[_Span]]:
    """Group spans so that the padding in a group costs less than another call, in query-key pairs."""
    groups: list[list[_Span]] = []
    queries = keys = useful = 0
    for span in sorted(spans, key=lambda span: (span.first > 0, -span.end)):
        span_queries = span.end - span.first
        queries = max(queries, span_queries)
        keys = max(keys, span.end)
        useful += span_queries * span.end
        if groups and (len(groups[-1]) + 1) * queries * keys - useful <= call_cost:
            groups[-1].append(span)
        else:
            groups.append([span])
            queries = span_queries
            keys = span.end
            useful = queries * keys
    return groups
