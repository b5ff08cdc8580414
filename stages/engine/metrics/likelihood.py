"""How likely a model finds texts and continuations."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trueup.configs.errors import UserError
from trueup.data.tokenizer import start_of_text
from trueup.data.types import Tokens
from trueup.stages.engine.modeling.chunked_logprobs import CHUNK_ELEMENTS, finish_logits
from trueup.stages.engine.modeling.forward import hidden_states
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices
from trueup.stages.engine.training.causal_lm import Text


def plain_ids(network: Network, texts: Sequence[str]) -> list[list[int]]:
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    return list(network.codec.tokenizer(list(texts), **options)["input_ids"])


def opening_ids(network: Network) -> list[int]:
    """What comes before a document: the BOS token, or else the end of the one before."""
    return start_of_text(network.codec.tokenizer) or [network.codec.tokenizer.eos_token_id]


def continuations(network: Network, options: Sequence[tuple[str, str]]) -> list[Text]:
    """Each context and its continuation are tokenised as one text, as lm-eval does."""
    words, texts = network.codec.tokenizer, []
    start = start_of_text(words)
    contexts, wholes = (
        plain_ids(network, own) for own in ([c for c, _ in options], [c + t for c, t in options])
    )
    for context, whole, (_, text) in zip(contexts, wholes, options, strict=True):
        own = whole[len(context) :] or plain_ids(network, [text])[0]
        if len(own) > network.max_positions:
            raise UserError(f"The continuation {text[:40]!r} is longer than the model's context. Remove it.")
        ids = np.array((start + context or [words.eos_token_id]) + own, np.int32)[
            -network.max_positions - 1 :
        ]
        texts.append(Text(ids, np.arange(len(ids)) >= len(ids) - len(own)))
    return texts


def sliding_windows(ids: Tokens, length: int) -> Iterator[Text]:
    """Every token but the first is predicted once, after at least half a window where there is that much."""
    done = 1
    while done < len(ids):
        end = min(len(ids), length + 1 if done == 1 else done + max(length // 2, 1))
        start = max(end - length - 1, 0)
        yield Text(ids[start:end], np.arange(start, end) >= done)
        done = end


def logprobs_and_hits(network: Network, sequences: Sequence[Tokens], targets: Sequence[Indices]) -> Tensor:
    """(targets, 2): each token's log-probability, and whether it was the likeliest."""
    hidden = hidden_states(network, [ids[:-1] for ids in sequences], [places - 1 for places in targets])
    tokens = np.concatenate([ids[places] for ids, places in zip(sequences, targets, strict=True)])
    chosen, model, rows = torch.as_tensor(tokens, device=network.device).long(), network.model, []
    size = max(CHUNK_ELEMENTS[network.device.type] // model.config.vocab_size, 16)
    for states, own in zip(hidden.split(size), chosen.split(size), strict=True):
        logits = finish_logits(model.get_output_embeddings()(states), model.config)
        logprobs = logits.gather(1, own[:, None])[:, 0] - logits.logsumexp(1)
        rows.append(torch.stack([logprobs, logits.argmax(1) == own], 1))
    return torch.cat(rows)
