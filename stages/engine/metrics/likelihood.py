"""The log-likelihood of texts and continuations, for perplexity and multiple-choice benchmarks."""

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

MIN_CHUNK_TOKENS = 16


def encode_plain(network: Network, texts: Sequence[str]) -> list[list[int]]:
    """Each text's token ids. No special token is added, and the name of one is read as ordinary text."""
    encoded = network.codec.tokenizer(
        list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    return list(encoded["input_ids"])


def document_start_ids(network: Network) -> list[int]:
    """The token ids that precede a document: BOS, or else the EOS that would end the previous document."""
    tokenizer = network.codec.tokenizer
    return start_of_text(tokenizer) or [tokenizer.eos_token_id]


def continuations(network: Network, pairs: Sequence[tuple[str, str]]) -> list[Text]:
    """Encode (context, continuation) pairs so that only the continuation's tokens are predicted.

    As in lm-eval, a pair is tokenised as one text, and a context that is too long loses its start.
    """
    tokenizer = network.codec.tokenizer
    bos_ids = start_of_text(tokenizer)
    contexts = encode_plain(network, [context for context, _ in pairs])
    joined = encode_plain(network, [context + continuation for context, continuation in pairs])
    max_length = network.max_positions + 1  # The last token is only predicted, so it takes no position.
    texts = []
    for context_ids, joined_ids, (_, continuation) in zip(contexts, joined, pairs, strict=True):
        continuation_ids = joined_ids[len(context_ids) :]
        if not continuation_ids:  # It has merged into the context's last token.
            continuation_ids = encode_plain(network, [continuation])[0]
        if len(continuation_ids) > network.max_positions:
            raise UserError(
                f"The continuation {continuation[:40]!r} is longer than the model's context. Remove it."
            )
        prefix_ids = (bos_ids + context_ids) or [tokenizer.eos_token_id]
        token_ids = np.array(prefix_ids + continuation_ids, np.int32)[-max_length:]
        continuation_start = len(token_ids) - len(continuation_ids)
        texts.append(Text(token_ids, np.arange(len(token_ids)) >= continuation_start))
    return texts


def sliding_windows(token_ids: Tokens, length: int) -> Iterator[Text]:
    """Cover a document with windows of `length` input tokens, at a stride of half a window.

    Every token but the first is predicted once. After the first window, each has at least half a window
    of context.
    """
    stride = max(length // 2, 1)
    first_target = 1
    end = min(len(token_ids), length + 1)
    while first_target < len(token_ids):
        start = max(end - length - 1, 0)
        yield Text(token_ids[start:end], np.arange(start, end) >= first_target)
        first_target = end
        end = min(len(token_ids), end + stride)


def logprobs_and_hits(network: Network, sequences: Sequence[Tokens], targets: Sequence[Indices]) -> Tensor:
    """(target tokens, 2): each token's log-probability, and 1 if greedy decoding would choose it, else 0.

    `targets` holds each sequence's positions to predict.
    """
    model = network.model
    inputs = [token_ids[:-1] for token_ids in sequences]
    states = hidden_states(network, inputs, [positions - 1 for positions in targets])
    target_ids = [token_ids[positions] for token_ids, positions in zip(sequences, targets, strict=True)]
    labels = torch.as_tensor(np.concatenate(target_ids), device=network.device).long()
    # The logits are computed in chunks, because (tokens, vocabulary) of them may not fit in memory.
    chunk_size = max(CHUNK_ELEMENTS[network.device.type] // model.config.vocab_size, MIN_CHUNK_TOKENS)
    chunks = []
    for chunk_states, chunk_labels in zip(states.split(chunk_size), labels.split(chunk_size), strict=True):
        logits = finish_logits(model.get_output_embeddings()(chunk_states), model.config)
        logprobs = logits.gather(1, chunk_labels[:, None])[:, 0] - logits.logsumexp(1)
        is_greedy = logits.argmax(1) == chunk_labels
        chunks.append(torch.stack([logprobs, is_greedy], 1))
    return torch.cat(chunks)
