"""Beam search through a Marian model. It finds the same text as `generate`, with less work.

A sentence's beams are the queries of one attention call. They share the source's keys, and also one store of
all the keys that any of them has made, of which each sees its ancestors'. So no key is copied for a beam.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trueup.data.types import Tokens
from trueup.stages.engine.modeling.forward import padded
from trueup.stages.engine.modeling.network import Network

BLOCK = 64  # tokens of the vocabulary that are passed over together if none is likely


@torch.inference_mode()
def beam_search(
    network: Network, sources: Sequence[Tokens], limits: Sequence[int], beams: int
) -> list[list[int]]:
    """For each source, the tokens with the best mean log-probability, the end of the text counted.

    A search is over when `beams` texts have ended. They end at their `limits` at the latest.
    """
    config = network.model.config
    device = network.device
    decoder = _Decoder(network, sources)
    best = [(-torch.inf, list[int]())] * len(sources)  # each source's best score and finished text
    numbers = torch.arange(len(sources), device=device)  # the sources that are still being searched
    last = torch.tensor(limits, device=device)
    texts = torch.full((len(sources), 1, 1), config.decoder_start_token_id, device=device)
    scores = torch.zeros(len(sources), 1, device=device)
    ended = torch.zeros_like(numbers)
    while len(numbers):
        logprobs = decoder.advance(texts[:, :, -1])
        length = texts.shape[2]
        cut = last == length
        if cut.any():
            logprobs[cut] = -torch.inf
            logprobs[cut, :, config.eos_token_id] = 0
        # Twice as many, so that enough go on even if every beam ends.
        scores, parents, tokens = _likeliest(scores, logprobs, 2 * beams)
        ends = tokens == config.eos_token_id
        for row, place in (ends[:, :beams] & (ended < beams)[:, None]).nonzero().tolist():
            number = int(numbers[row])
            mean = float(scores[row, place]) / length
            if mean > best[number][0]:
                best[number] = mean, texts[row, parents[row, place], 1:].tolist()
        ended += ends[:, :beams].sum(1) + beams * cut
        scores, places = scores.masked_fill(ends, -torch.inf).topk(beams)
        parents, tokens = parents.gather(1, places), tokens.gather(1, places)
        texts = torch.cat([texts.take_along_dim(parents[..., None], 1), tokens[..., None]], 2)
        decoder.follow(parents)
        # Dropping sentences copies the others' keys, so it waits until there are a few.
        if 8 * (ended >= beams).sum() >= len(numbers) or cut.any():
            kept = (ended < beams).nonzero()[:, 0]
            numbers, last, texts, scores, ended = (
                state[kept] for state in (numbers, last, texts, scores, ended)
            )
            decoder.keep(kept)
    return [tokens for _, tokens in best]


def _likeliest(scores: Tensor, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Scores, beams and tokens of each sentence's best continuations. They lie in its best blocks."""
    spare = -logprobs.shape[2] % BLOCK
    if spare:
        logprobs = F.pad(logprobs, (0, spare), value=-torch.inf)
    blocks = logprobs.unflatten(2, (-1, BLOCK))
    peaks = (blocks.amax(3) + scores[..., None]).flatten(1)
    chosen = peaks.topk(min(count, peaks.shape[1])).indices
    beams, numbers = chosen // blocks.shape[2], chosen % blocks.shape[2]
    rows = torch.arange(len(scores), device=scores.device)[:, None]
    best, places = (blocks[rows, beams, numbers] + scores.gather(1, beams)[..., None]).flatten(1).topk(count)
    return best, beams.gather(1, places // BLOCK), numbers.gather(1, places // BLOCK) * BLOCK + places % BLOCK


class _Decoder:
    """The stock decoder's layers, one position at a time, on (sentences, beams, width) states."""

    def __init__(self, network: Network, sources: Sequence[Tokens]) -> None:
        self._model = network.model
        self._body = network.model.get_decoder()
        self._position = 0
        ids, mask = padded(sources, network.device, "right")
        with network.autocast():
            read = self._model.get_encoder()(ids, mask).last_hidden_state
        self._source = [_keys_and_values(layer.encoder_attn, read) for layer in self._body.layers]
        self._target = [both[..., :0, :] for both in self._source]
        self._source_mask = mask.bool()[:, None]
        self._ancestors = self._source_mask[..., :0]  # (sentences, beams, keys)

    def advance(self, tokens: Tensor) -> Tensor:
        """(sentences, beams, vocabulary) log-probabilities of what follows (sentences, beams) tokens."""
        body, model = self._body, self._model
        hidden = body.embed_tokens(tokens) * body.embed_scale + body.embed_positions.weight[self._position]
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
        self._ancestors = torch.cat([self._ancestors, itself.expand(len(tokens), -1, -1)], 2)
        self._position += 1
        for index, layer in enumerate(body.layers):
            self._target[index] = torch.cat(
                [self._target[index], _keys_and_values(layer.self_attn, hidden)], 3
            )
            read = _attend(layer.self_attn, hidden, self._target[index], self._ancestors)
            hidden = layer.self_attn_layer_norm(hidden + read)
            read = _attend(layer.encoder_attn, hidden, self._source[index], self._source_mask)
            hidden = layer.encoder_attn_layer_norm(hidden + read)
            hidden = layer.final_layer_norm(hidden + layer.fc2(layer.activation_fn(layer.fc1(hidden))))
        return model.lm_head(hidden).float().add_(model.final_logits_bias[0]).log_softmax(2)

    def follow(self, parents: Tensor) -> None:
        """Each new beam goes on from the old one that (sentences, beams) `parents` names."""
        self._ancestors = self._ancestors.take_along_dim(parents[..., None], 1)

    def keep(self, sentences: Tensor) -> None:
        self._source = [both[:, sentences] for both in self._source]
        self._target = [both[:, sentences] for both in self._target]
        self._source_mask = self._source_mask[sentences]
        self._ancestors = self._ancestors[sentences]


def _heads(attention: Any, states: Tensor) -> Tensor:
    """Split the states into heads, in fp32, in which a CPU attends faster."""
    return states.float().unflatten(2, (attention.num_heads, -1)).transpose(1, 2)


def _keys_and_values(attention: Any, states: Tensor) -> Tensor:
    """The keys and values of the states, as one (2, sentences, heads, positions, dim) tensor."""
    return torch.stack([_heads(attention, layer(states)) for layer in (attention.k_proj, attention.v_proj)])


def _attend(attention: Any, states: Tensor, both: Tensor, visible: Tensor) -> Tensor:
    queries = _heads(attention, attention.q_proj(states))
    mixed = F.scaled_dot_product_attention(queries, both[0], both[1], visible[:, None])
    return attention.out_proj(mixed.transpose(1, 2).flatten(2))
