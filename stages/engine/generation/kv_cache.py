"""The sampler's KV caches, which hold each row's keys and values between decoding steps.

Both caches hold rows 0 to n-1. `extend` adds rows after them, `advance` feeds every row one token, and
`keep` drops rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trueup.data.types import Tokens
from trueup.stages.engine.generation.cuda_graphs import capture_cuda_graph
from trueup.stages.engine.modeling.attention import (
    LayerRules,
    PackedAttention,
    attention_bias,
    concatenate,
    fused_attention,
)
from trueup.stages.engine.modeling.forward import pack_for, padded, run_packed
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import split_by_budget

RESUMED_TOKENS = 512  # the most that `resume` reads in one forward


class SlotCache:
    """Preallocated keys and values, a slot for each row, for a model with packed attention."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._layers: dict[int, list[Tensor]] = {}  # keys and values, each (slots, heads, capacity, dim)
        self._lengths = np.empty(0, np.int64)
        self._slots = self._capacity = 0
        self._graphs: dict[int, Callable[..., Tensor]] = {}  # by their number of rows

    def extend(self, prompts: Sequence[Tokens], capacity: int) -> Tensor:
        """Prefill new rows, and return their (prompts, width) last states. Rows may grow to `capacity`."""
        network = self._network
        first = len(self._lengths)
        self._lengths = np.append(self._lengths, [len(prompt) for prompt in prompts])
        self._make_room(capacity)
        hidden = torch.empty(len(prompts), network.hidden_size, device=network.device)
        for part in split_by_budget([[prompt] for prompt in prompts], network.token_budget):
            hidden[part] = self._prefill([prompts[i] for i in part], first + np.array(part))
        return hidden

    def resume(self, prompt: Tokens, known: int, capacity: int) -> Tensor:
        """Like `extend` for a single row, whose first `known` tokens are cached from an earlier request."""
        network = self._network
        self._lengths = np.array([len(prompt)])
        self._make_room(capacity)
        for start in range(known, len(prompt), RESUMED_TOKENS):
            tokens = prompt[start : start + RESUMED_TOKENS].astype(np.int64)
            positions = torch.arange(start, start + len(tokens), device=network.device)
            attend = partial(self._attend_after, positions, start + len(tokens))
            hidden = run_packed(network, tokens, positions, attend, np.array([len(tokens) - 1]))
        return hidden

    def _attend_after(
        self, positions: Tensor, end: int, rules: LayerRules, query: Tensor, *new: Tensor
    ) -> Tensor:
        keys, values = (store[:1, :, :end] for store in self._write(rules, positions * 0, positions, *new))
        bias = attention_bias(positions[None], end, rules.window, keys.dtype)
        queries = query.to(keys.dtype).transpose(0, 1)[None]
        return fused_attention(rules, queries, keys, values, bias)[0].transpose(0, 1)

    def _make_room(self, capacity: int) -> None:
        # Both sizes are set together, or many short rows and then one long row would leave many long slots.
        if len(self._lengths) > self._slots or capacity > self._capacity:
            self._slots = len(self._lengths)
            self._capacity = capacity

    def advance(self, tokens: Tensor) -> Tensor:
        """Decode (rows,) tokens, and return (rows, width) hidden states without waiting for the device."""
        network = self._network
        lengths = self._lengths
        self._lengths = lengths + 1
        positions = torch.from_numpy(lengths).to(network.device, non_blocking=True)
        if not network.use_cuda_graphs:
            all_rows = [(slice(0, len(lengths)), int(lengths.max()) + 1)]
            bands = _bands(lengths + 1) if network.device.type == "cpu" else all_rows
            return self._decode(bands, tokens, positions)
        # A graph has fixed shapes: a power of two of rows, and every position. Spare rows use free slots.
        rows = min(1 << (len(lengths) - 1).bit_length(), self._slots)
        inputs = [F.pad(values, (0, rows - len(lengths))) for values in (tokens, positions)]
        if rows not in self._graphs:
            self._graphs[rows] = capture_cuda_graph(
                partial(self._decode, [(slice(0, rows), self._capacity)]), *inputs
            )
        return self._graphs[rows](*inputs)[: len(lengths)]

    def _decode(self, bands: list[tuple[slice, int]], tokens: Tensor, positions: Tensor) -> Tensor:
        slots = torch.arange(len(tokens), device=tokens.device)
        biases: dict[int | None, list[Tensor]] = {}

        def attend(rules: LayerRules, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self._write(rules, slots, positions, key, value)
            if rules.window not in biases:
                biases[rules.window] = [
                    attention_bias(positions[rows, None], length, rules.window, keys.dtype)
                    for rows, length in bands
                ]
            # Heads that share keys become the queries of one head, so that the keys are read once.
            grouped = query.to(keys.dtype).view(len(tokens), keys.shape[1], -1, keys.shape[3])
            outputs = [
                fused_attention(rules, grouped[rows], keys[rows, :, :length], values[rows, :, :length], bias)
                for (rows, length), bias in zip(bands, biases[rules.window], strict=True)
            ]
            return concatenate(outputs).flatten(1, 2)

        return run_packed(self._network, tokens, positions, attend)

    def keep(self, alive: list[int]) -> list[int]:
        """Drop all other rows. Returns the old number of each row, in the new order."""
        holes = sorted(set(range(len(alive))) - set(alive))
        movers = alive[len(alive) - len(holes) :]
        order = np.arange(len(alive))
        order[holes] = movers
        if holes:
            length = self._lengths[movers].max()
            targets, sources = torch.tensor([holes, movers], device=self._network.device)
            for stores in self._layers.values():
                for store in stores:
                    store[:, :, :length].index_copy_(
                        0, targets, store[:, :, :length].index_select(0, sources)
                    )
        self._lengths = self._lengths[order]
        return list(order)

    def _prefill(self, prompts: list[Tokens], slots: Any) -> Tensor:
        device = self._network.device
        packing = pack_for(self._network, prompts)
        packed = PackedAttention(packing, device, self._network.dtype)
        places = torch.as_tensor(np.concatenate(packing.places), device=device)
        rows = torch.as_tensor(np.repeat(slots, [len(prompt) for prompt in prompts]), device=device)
        positions = torch.as_tensor(packing.positions, device=device)[places]

        def attend(rules: LayerRules, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self._write(rules, rows, positions, key[places], value[places])
            return packed(rules, query, key, value)

        last = np.array([place[-1] for place in packing.places])
        return run_packed(self._network, packing.tokens, packing.positions, attend, last)

    def _write(self, rules: LayerRules, slots: Tensor, positions: Tensor, *states: Tensor) -> list[Tensor]:
        """Store a layer's new keys and values, and return all of that layer's."""
        stores = self._layers.get(rules.index)
        if stores is None:
            dtype = self._network.dtype
            stores = [
                new.new_zeros(self._slots, new.shape[1], self._capacity, new.shape[2], dtype=dtype)
                for new in states
            ]
        elif (stores[0].shape[0], stores[0].shape[2]) != (self._slots, self._capacity):
            growth = (0, 0, 0, self._capacity - stores[0].shape[2], 0, 0, 0, self._slots - stores[0].shape[0])
            stores = [F.pad(store, growth) for store in stores]
            self._graphs.clear()  # they use the old tensors
        for store, new in zip(stores, states, strict=True):
            store[slots, :, positions] = new.to(store.dtype)
        self._layers[rules.index] = stores
        return stores


def _bands(lengths: Any) -> list[tuple[slice, int]]:
    """Runs of rows and their longest length, cut where reading padding would cost more than another call."""
    call_cost = 256  # in cache positions
    bands = []
    start = longest = used = 0
    for row, length in enumerate(lengths.tolist()):
        if (row + 1 - start) * max(longest, length) - used - length > call_cost:
            bands.append((slice(start, row), longest))
            start = row
            longest = used = 0
        longest = max(longest, length)
        used += length
    return [*bands, (slice(start, len(lengths)), longest)]


class PaddedCache:
    """The model's own cache over left-padded rows, for any other model."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._rows: list[Tokens] = []
        self._cache: Any = None

    def extend(self, prompts: Sequence[Tokens], capacity: int) -> Tensor:
        # Such a cache takes no new rows, so all of them are read again.
        self._rows += prompts
        self._cache = None
        ids, self._mask = padded(self._rows, self._network.device, "left")
        return self._run(ids)[-len(prompts) :]

    def advance(self, tokens: Tensor) -> Tensor:
        self._rows = list(map(np.append, self._rows, tokens.int().cpu().numpy(), strict=True))
        self._mask = F.pad(self._mask, (0, 1), value=1)
        return self._run(tokens[:, None])

    def keep(self, alive: list[int]) -> list[int]:
        self._rows = [self._rows[row] for row in alive]
        if alive:
            self._mask = self._mask[alive]
            self._cache.reorder_cache(torch.tensor(alive, device=self._network.device))
        return alive

    def _run(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with self._network.autocast():
            output = self._network.model.base_model(
                input_ids=ids,
                attention_mask=self._mask,
                position_ids=positions,
                cache=self._cache,
                use_cache=True,
            )
        self._cache = output.cache
        return output.last_hidden_state[:, -1].float()
