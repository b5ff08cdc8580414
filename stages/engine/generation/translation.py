"""Translating with an encoder-decoder, by beam search."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.types import Tokens
from trueup.stages.engine.generation.beam_search import beam_search
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.network import Network

BEAM_TOKENS = 16384  # the most source tokens, times beams, in one search
BEAM_ROWS = 512  # the most beams in one search


def sentence_ids(tokenizer: Any, texts: Sequence[str]) -> list[Tokens]:
    """Tokenise sentences. Each ends with the end-of-text token."""
    encoded = tokenizer(list(texts), split_special_tokens=True, verbose=False)["input_ids"] if texts else []
    return [np.array(ids, np.int32) for ids in encoded]


def translator(network: Network) -> Callable[[Sequence[str]], list[str]]:
    """A function that translates sentences with an inference copy of the network."""
    return partial(_translate, inference_copy(network))


def _translate(network: Network, texts: Sequence[str]) -> list[str]:
    tokenizer = network.codec.tokenizer
    context = network.max_positions
    sources = sentence_ids(tokenizer, texts)
    results: dict[int, str] = {}
    remaining = sorted(range(len(texts)), key=lambda index: len(sources[index]))
    if remaining and len(sources[remaining[-1]]) > context:
        longest = remaining[-1]
        raise UserError(
            f"{texts[longest][:40]!r} takes {len(sources[longest]):,} tokens, and this model reads "
            f"{context:,}. Give it a sentence at a time."
        )
    beams = network.model.generation_config.num_beams or 1
    while remaining:
        count = max(min(BEAM_TOKENS // len(sources[remaining[-1]]), BEAM_ROWS) // beams, 1)
        part = remaining[-count:]
        remaining = remaining[:-count]
        limits = [min(3 * len(sources[index]) + 10, context) - 1 for index in part]
        translated = beam_search(network, [sources[index] for index in part], limits, beams)
        results.update(zip(part, tokenizer.batch_decode(translated, skip_special_tokens=True), strict=True))
    return [" ".join(results[index].split()) for index in range(len(texts))]
