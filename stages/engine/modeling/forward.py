"""The forward pass that every stage uses: from token sequences to hidden states and log-probabilities."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trueup.data.types import Tokens
from trueup.stages.engine.modeling.attention import Attend, PackedAttention
from trueup.stages.engine.modeling.chunked_logprobs import chosen_logprobs
from trueup.stages.engine.modeling.fast_llama import live_projection, read_blocks, run_blocks
from trueup.stages.engine.modeling.memory import retry_on_oom
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices, Packing, pack, split_by_budget


def hidden_states(network: Network, sequences: Sequence[Tokens], wanted: Sequence[Indices]) -> Tensor:
    """(positions, width) last hidden states at each sequence's `wanted` positions, in order."""
    if network.packed:
        packing = pack_for(network, sequences)
        rows = [place[positions] for place, positions in zip(packing.places, wanted, strict=True)]
        attend = PackedAttention(packing, network.device, network.dtype)
        return run_packed(network, packing.tokens, packing.positions, attend, np.concatenate(rows))
    ids, mask = padded(sequences, network.device, "right")
    with network.autocast():
        output = network.model.base_model(input_ids=ids, attention_mask=mask, use_cache=False)
    rows = [number * ids.shape[1] + positions for number, positions in enumerate(wanted)]
    return output.last_hidden_state.flatten(0, 1)[np.concatenate(rows)].float()


def token_logprobs(
    network: Network, sequences: Sequence[Tokens], targets: Sequence[Indices], temperature: float = 1.0
) -> Tensor:
    """(targets,) log-probabilities of the tokens at each sequence's `targets`, given those before them."""
    hidden = hidden_states(network, [ids[:-1] for ids in sequences], [places - 1 for places in targets])
    tokens = np.concatenate([ids[places] for ids, places in zip(sequences, targets, strict=True)])
    return next_logprobs(network, hidden, tokens, temperature)


def next_logprobs(network: Network, hidden: Tensor, tokens: Tokens, temperature: float = 1.0) -> Tensor:
    """(tokens,) log-probabilities that each of the (tokens, width) hidden states gives its token."""
    chosen = torch.as_tensor(tokens, dtype=torch.int64, device=hidden.device)
    padding = -len(tokens) % network.row_multiple
    if padding:
        hidden = F.pad(hidden, (0, 0, 0, padding))
        chosen = F.pad(chosen, (0, padding))
    logprobs = chosen_logprobs(network.model, hidden, chosen, temperature, network.dtype, network.frozen_head)
    return logprobs[: len(tokens)]


@torch.no_grad()
def infer(
    network: Network, forward: Callable[..., Tensor], sequences: Sequence[Tokens], wanted: Sequence[Indices]
) -> list[Tensor]:
    """Run `hidden_states` or `token_logprobs` in micro-batches. Returns a CPU tensor for each sequence."""
    results: dict[int, Tensor] = {}

    def run_remaining() -> None:
        remaining = [index for index in range(len(sequences)) if index not in results]
        for places in split_by_budget([[sequences[i]] for i in remaining], network.token_budget):
            part = [remaining[place] for place in places]
            output = forward(network, [sequences[i] for i in part], [wanted[i] for i in part])
            results.update(zip(part, output.cpu().split([len(wanted[i]) for i in part]), strict=True))

    retry_on_oom(network, run_remaining)
    return [results[index] for index in range(len(sequences))]


def pack_for(network: Network, sequences: Sequence[Tokens]) -> Packing:
    return pack(sequences, network.row_multiple)


def run_packed(
    network: Network,
    tokens: Indices | Tensor,
    positions: Indices | Tensor,
    attend: Attend,
    rows: Indices | None = None,
) -> Tensor:
    """(rows, width) last hidden states of one packed row. `attend` decides which token sees which."""
    body = network.model.base_model
    ids, position_ids = (torch.as_tensor(values, device=network.device) for values in (tokens, positions))
    wanted = None
    if rows is not None:
        wanted = torch.as_tensor(np.pad(rows, (0, -len(rows) % network.row_multiple)), device=ids.device)
    if network.use_fast_path:
        blocks = network.frozen_blocks or read_blocks(body, partial(live_projection, dtype=network.dtype))
        hidden = run_blocks(body, blocks, ids, position_ids, attend, wanted)
    else:
        with network.autocast():
            output = body(
                input_ids=ids[None], position_ids=position_ids[None], use_cache=False, attend=attend
            )
        hidden = output.last_hidden_state[0] if wanted is None else output.last_hidden_state[0, wanted]
    return hidden[: None if rows is None else len(rows)].float()


def padded(sequences: Sequence[Tokens], device: torch.device, side: str) -> tuple[Tensor, Tensor]:
    """Padded ids and their attention mask. The mask comes from lengths, so the padding's id never matters."""
    rows = [torch.as_tensor(ids, dtype=torch.int64) for ids in sequences]
    ids = pad_sequence(rows, batch_first=True, padding_side=side)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    return ids.to(device), mask.to(device)


def last_tokens(sequences: Sequence[Tokens]) -> list[Indices]:
    return [np.array([len(ids) - 1]) for ids in sequences]
