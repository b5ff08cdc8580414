"""Translating with an encoder-decoder, by beam search."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.types import Tokens
from trueup.stages.engine.generation.beam_search import beam_search
from trueup.stages.engine.modeling.network import Network

BEAM_TOKENS, BEAM_ROWS = 16384, 512  # the most in one search, of source tokens times beams and of beams


def sentence_ids(tokenizer: Any, texts: Sequence[str]) -> list[Tokens]:
    """Each ends with the end-of-text token."""
    encoded = tokenizer(list(texts), split_special_tokens=True, verbose=False)["input_ids"] if texts else []
    return [np.array(ids, np.int32) for ids in encoded]


def translate(network: Network, texts: Sequence[str]) -> list[str]:
    tokenizer, context = network.codec.tokenizer, network.max_positions
    sources, results = sentence_ids(tokenizer, texts), dict[int, str]()
    left = sorted(range(len(texts)), key=lambda index: len(sources[index]))
    if left and len(sources[left[-1]]) > context:
        raise UserError(
            f"{texts[left[-1]][:40]!r} takes {len(sources[left[-1]]):,} tokens, and this model reads "
            f"{context:,}. Give it a sentence at a time."
        )
    beams = network.model.generation_config.num_beams or 1
    while left:
        count = max(min(BEAM_TOKENS // len(sources[left[-1]]), BEAM_ROWS) // beams, 1)
        left, part = left[:-count], left[-count:]
        limits = [min(3 * len(sources[index]) + 10, context) - 1 for index in part]
        found = beam_search(network, [sources[index] for index in part], limits, beams)
        results.update(zip(part, tokenizer.batch_decode(found, skip_special_tokens=True), strict=True))
    return [" ".join(results[index].split()) for index in range(len(texts))]
