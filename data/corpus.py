"""A corpus as training sequences. No sequence spans two documents."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trueup.data.chat import Tokens
from trueup.data.files import read_documents
from trueup.data.splits import unit_hash
from trueup.data.tokenizer import start_of_text

# More held-out text than this makes the measurement slower, not better.
HELD_OUT_BYTES = 500_000


@dataclass(frozen=True)
class Corpus:
    path: Path
    size: int  # UTF-8 bytes
    held_out_share: float

    @classmethod
    def open(cls, path: Path, held_out: float) -> "Corpus":
        size = sum(len(document.encode()) for document in read_documents(path))
        return cls(path, size, min(held_out, HELD_OUT_BYTES / size))

    def documents(self, *, held_out: bool) -> Iterator[str]:
        for document in read_documents(self.path):
            if (unit_hash(document) < self.held_out_share) == held_out:
                yield document


def encode_documents(documents: Iterator[str], tokenizer: Any, max_length: int) -> list[Tokens]:
    """Windows in which every token of every document, and its end, is predicted exactly once."""
    opening = start_of_text(tokenizer) or [tokenizer.eos_token_id]
    windows = []
    while batch := list(itertools.islice(documents, 1000)):
        encoded = tokenizer(
            batch, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False
        )
        for ids in encoded["input_ids"]:
            tokens = np.array([*opening, *ids, tokenizer.eos_token_id], np.int32)
            # Even windows: a short last one would teach its tokens with almost no context.
            targets = len(tokens) - 1
            stride = -(-targets // -(-targets // (max_length - 1)))
            windows += [tokens[start : start + stride + 1] for start in range(0, targets, stride)]
    return windows
