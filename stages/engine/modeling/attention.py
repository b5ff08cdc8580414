"""Attention over packed sequences: the only part of a model that needs to tell them apart.

A model switched to `IMPLEMENTATION` is called with `attend=`, which the layers hand down. As a forward
argument it is also there when gradient checkpointing runs a layer again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from trueup.stages.engine.modeling.packing import Indices, Packing

IMPLEMENTATION = "trueup"
# The longest sequence that a CPU attends stepwise, and the queries in one step.
STEPWISE_TOKENS, SPAN_TOKENS = 2048, 192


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


def fused_attention(
    rules: LayerRules, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """Attention over (batch, heads, length, dim) tensors. It is causal when there is no `bias`."""
    if rules.softcap:  # no fused kernel caps its scores
        return stepwise_attention(rules, query, key, value, bias)
    groups = query.shape[1] // key.shape[1]
    if groups > 1 and bias is not None and query.device.type != "cpu":  # only there are masked heads shared
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    shared = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=rules.scale, enable_gqa=shared
    )


def stepwise_attention(
    rules: LayerRules, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> Tensor:
    """The same as two matrix products, in which the heads that share keys are one head with more queries."""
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
    """The queries from `first` up to `end` of a sequence, of which those from `own` on are not borrowed."""

    place: Indices
    first: int
    own: int
    end: int


class PackedAttention:
    """Gathers each sequence's queries, keys and values, attends, and scatters the outputs back."""

    def __init__(self, packing: Packing, device: torch.device, dtype: torch.dtype) -> None:
        # The fused CPU kernel gains nothing from bf16, and plain products are twice as fast. They keep
        # their scores for backward, though, which takes too much memory in long sequences.
        cpu = device.type == "cpu"
        self._stepwise = cpu and dtype == torch.bfloat16 and max(map(len, packing.places)) <= STEPWISE_TOKENS
        self._dtype = torch.float32 if cpu and not self._stepwise else dtype
        multiple = 16 if self._stepwise else 1  # a bf16 kernel is generated for each new shape
        self._buckets: list[_Bucket] = []
        self._biases: dict[tuple[int, int | None], Tensor] = {}
        query_places: list[Indices] = []
        key_places: list[Indices] = []
        output_places = np.zeros(len(packing.tokens), np.int64)
        filled = 0
        for spans in _group(_spans(packing, self._stepwise), call_cost=128**2 if cpu else 1024**2):
            keys = -(-max(span.end for span in spans) // multiple) * multiple
            queries = -(-max(span.end - span.first for span in spans) // multiple) * multiple
            # Padding repeats the last token: as a key nothing sees it, and as a query nothing reads it.
            positions = [np.minimum(span.first + np.arange(queries), span.end - 1) for span in spans]
            for (place, first, own, end), position in zip(spans, positions, strict=True):
                query_places.append(place[position])
                key_places.append(place[np.minimum(np.arange(keys), end - 1)])
                output_places[place[own:end]] = filled + np.arange(own, end) - first
                filled += queries
            causal = not self._stepwise and not any(span.first for span in spans)
            self._buckets.append(_Bucket(torch.as_tensor(np.stack(positions), device=device), keys, causal))
        self._query_places = torch.as_tensor(np.concatenate(query_places), device=device)
        self._key_places = torch.as_tensor(np.concatenate(key_places), device=device)
        self._output_places = torch.as_tensor(output_places, device=device)

    def __call__(self, rules: LayerRules, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        attention = stepwise_attention if self._stepwise else fused_attention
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
            outputs.append(attention(rules, q, k, v, self._bias(number, rules)).transpose(1, 2).flatten(0, 1))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._output_places)

    def _bias(self, number: int, rules: LayerRules) -> Tensor | None:
        bucket = self._buckets[number]
        window = rules.window if rules.window and rules.window < bucket.keys else None
        if bucket.causal and not window and not rules.softcap:
            return None
        if (number, window) not in self._biases:
            self._biases[number, window] = attention_bias(bucket.positions, bucket.keys, window, self._dtype)
        return self._biases[number, window]


def _spans(packing: Packing, stepwise: bool) -> list[_Span]:
    spans = []
    for place, shared in zip(packing.places, packing.shared, strict=True):
        if stepwise:  # in short spans, most of the masked half of the scores is never computed
            cuts = np.linspace(shared, len(place), -((shared - len(place)) // SPAN_TOKENS) + 1).astype(int)
            spans += [_Span(place, first, first, end) for first, end in pairwise(cuts.tolist())]
        elif shared < len(place):
            # Querying a short borrowed prefix again costs less than the mask that leaving it out would need.
            spans.append(_Span(place, shared * (2 * shared > len(place)), shared, len(place)))
    return spans


def _group(spans: list[_Span], call_cost: int) -> list[list[_Span]]:
    """Group spans so that the padding in a group costs less than another call, in query-key pairs."""
    groups: list[list[_Span]] = []
    queries = keys = useful = 0
    for span in sorted(spans, key=lambda span: (span.first > 0, -span.end)):
        own_queries = span.end - span.first
        queries, keys = max(queries, own_queries), max(keys, span.end)
        useful += own_queries * span.end
        if groups and (len(groups[-1]) + 1) * queries * keys - useful <= call_cost:
            groups[-1].append(span)
        else:
            groups.append([span])
            queries, keys, useful = own_queries, span.end, own_queries * span.end
    return groups
