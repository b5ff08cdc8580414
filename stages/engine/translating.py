"""Translating with an encoder-decoder, by beam search."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from trueup.configs.errors import UserError
from trueup.data.chat import Tokens
from trueup.stages.engine.forward import padded
from trueup.stages.engine.network import Network

BEAM_TOKENS = 1024  # of source text in one search


def sentence_ids(tokenizer: Any, texts: Sequence[str]) -> list[Tokens]:
    """Each ends with the end-of-text token."""
    encoded = tokenizer(list(texts), split_special_tokens=True, verbose=False)["input_ids"] if texts else []
    return [np.array(ids, np.int32) for ids in encoded]


@torch.no_grad()
def translate(network: Network, texts: Sequence[str]) -> list[str]:
    tokenizer, context = network.codec.tokenizer, network.context
    sources, results = sentence_ids(tokenizer, texts), dict[int, str]()
    left = sorted(range(len(texts)), key=lambda index: len(sources[index]))
    if left and len(sources[left[-1]]) > context:
        raise UserError(
            f"{texts[left[-1]][:40]!r} takes {len(sources[left[-1]]):,} tokens, and this model reads "
            f"{context:,}. Give it a sentence at a time."
        )
    while left:
        # Only sources of one length go together, so that no translation depends on its neighbours.
        length = len(sources[left[-1]])
        part = [i for i in left[-max(BEAM_TOKENS // length, 1) :] if len(sources[i]) == length]
        del left[-len(part) :]
        ids, mask = padded([sources[index] for index in part], network.device, "right")
        with network.autocast():
            found = network.model.generate(ids, attention_mask=mask, max_length=min(3 * length + 10, context))
        results.update(zip(part, tokenizer.batch_decode(found, skip_special_tokens=True), strict=True))
    return [" ".join(results[index].split()) for index in range(len(texts))]
