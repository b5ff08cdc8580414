"""A corpus as training sequences, tokenised once and then mapped from disk. None spans two documents."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trueup.data.corpus.corpus import Corpus
from trueup.data.corpus.ngrams import in_batches
from trueup.data.io.cache import cached
from trueup.data.tokenizer import load_tokenizer, start_of_text, train_tokenizer
from trueup.data.types import Tokens

# A tokenizer learns no more from text beyond this.
TOKENIZER_BYTES = 100_000_000


class Windows(Sequence[Tokens]):
    """The sequences of one split, as spans of a memory-mapped file of token ids."""

    def __init__(self, folder: Path, split: str, dtype: Any) -> None:
        self._tokens = np.memmap(folder / "tokens.bin", dtype, "r")
        self._spans = np.fromfile(folder / f"{split}.bin", np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: Any) -> Any:
        start, end = self._spans[index]
        return np.array(self._tokens[start:end], np.int32)

    @property
    def targets(self) -> int:
        """The number of tokens that are predicted, which is all but the first of each window."""
        return int(np.diff(self._spans).sum()) - len(self)


def corpus_tokenizer(corpus: Corpus, vocab_size: int, context: int) -> Any:
    """A tokenizer that is trained on the corpus's training split, or loaded from the cache."""

    def build(folder: Path) -> None:
        documents = corpus.documents(held_out=False, max_bytes=TOKENIZER_BYTES)
        train_tokenizer(documents, vocab_size, context).save_pretrained(folder)

    return load_tokenizer(cached("tokenizer", [corpus.key, vocab_size, context], build))


def corpus_windows(corpus: Corpus, tokenizer: Any, max_length: int) -> tuple[Windows, Windows]:
    """The training and the held-out windows. In either, every token and every end is predicted once."""
    backend = tokenizer.backend_tokenizer
    end = tokenizer.eos_token_id
    opening = start_of_text(tokenizer) or [end]
    dtype = np.uint16 if len(tokenizer) <= 1 << 16 else np.int32
    backend.no_padding()
    backend.no_truncation()

    def encoded_documents() -> Iterator[tuple[list[int], int | None]]:
        backend.encode_special_tokens = True  # A special token's name in a document is plain text.
        for_documents, for_copies = itertools.tee(corpus.documents_with_copies())
        copy_counts = (copy_count for _, copy_count in for_copies)
        for batch in in_batches((document for document, _ in for_documents), 1_000_000):
            for encoding in backend.encode_batch_fast(batch, add_special_tokens=False):
                yield [*opening, *encoding.ids, end], next(copy_counts)

    def build(folder: Path) -> None:
        with (
            (folder / "tokens.bin").open("wb") as tokens,
            (folder / "train.bin").open("wb") as train_spans,
            (folder / "held_out.bin").open("wb") as held_out_spans,
        ):
            offset = 0
            for ids, copy_count in encoded_documents():
                spans = np.array(window_spans(len(ids), max_length), np.int64) + offset
                if copy_count is None:
                    held_out_spans.write(spans.tobytes())
                else:
                    train_spans.write(spans.tobytes() * copy_count)
                tokens.write(np.array(ids, dtype).tobytes())
                offset += len(ids)

    tokenizer_hash = hashlib.sha256(backend.to_str().encode()).hexdigest()
    entry = cached("tokens", [corpus.key, tokenizer_hash, opening, end, max_length], build)
    return Windows(entry, "train", dtype), Windows(entry, "held_out", dtype)


def window_spans(length: int, max_length: int) -> list[tuple[int, int]]:
    """Windows of even size: a short last one would teach its tokens with almost no context."""
    targets = length - 1
    window_count = math.ceil(targets / (max_length - 1))
    stride = math.ceil(targets / window_count)
    return [(start, min(start + stride + 1, length)) for start in range(0, targets, stride)]
