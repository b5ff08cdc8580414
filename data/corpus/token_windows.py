"""A corpus as training sequences, tokenised once and then mapped from disk. None spans two documents."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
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
    def __init__(self, folder: Path, side: str, dtype: Any) -> None:
        self._tokens = np.memmap(folder / "tokens.bin", dtype, "r")
        self._spans = np.fromfile(folder / f"{side}.bin", np.int64).reshape(-1, 2)

    def __len__(self) -> int:
        return len(self._spans)

    def __getitem__(self, index: Any) -> Any:
        start, end = self._spans[index]
        return np.array(self._tokens[start:end], np.int32)

    @property
    def targets(self) -> int:
        return int(np.diff(self._spans).sum()) - len(self)


def corpus_tokenizer(corpus: Corpus, vocab_size: int, context: int) -> Any:
    """A new tokenizer for the corpus's training side."""

    def build(folder: Path) -> None:
        documents = corpus.documents(held_out=False, most_bytes=TOKENIZER_BYTES)
        train_tokenizer(documents, vocab_size, context).save_pretrained(folder)

    return load_tokenizer(cached("tokenizer", [corpus.key, vocab_size, context], build))


def corpus_windows(corpus: Corpus, tokenizer: Any, max_length: int) -> tuple[Windows, Windows]:
    """The training and the held-out windows. In either, every token and every end is predicted once."""
    backend = tokenizer.backend_tokenizer
    opening, end = start_of_text(tokenizer) or [tokenizer.eos_token_id], tokenizer.eos_token_id
    dtype = np.uint16 if len(tokenizer) <= 1 << 16 else np.int32
    backend.no_padding()
    backend.no_truncation()

    def encoded() -> Iterator[tuple[list[int], int | None]]:
        backend.encode_special_tokens = True  # a special token's name in a document is text
        texts, uses = itertools.tee(corpus.weighted())
        for batch in in_batches((text for text, _ in texts), 1_000_000):
            for encoding in backend.encode_batch_fast(batch, add_special_tokens=False):
                yield [*opening, *encoding.ids, end], next(uses)[1]

    def build(folder: Path) -> None:
        with ExitStack() as stack:
            tokens, train, held_out = (
                stack.enter_context((folder / f"{name}.bin").open("wb"))
                for name in ("tokens", "train", "held_out")
            )
            offset = 0
            for ids, times in encoded():
                spans = np.array(window_spans(len(ids), max_length), np.int64) + offset
                (held_out if times is None else train).write(spans.tobytes() * (times or 1))
                tokens.write(np.array(ids, dtype).tobytes())
                offset += len(ids)

    identity = hashlib.sha256(backend.to_str().encode()).hexdigest()
    entry = cached("tokens", [corpus.key, identity, opening, end, max_length], build)
    return Windows(entry, "train", dtype), Windows(entry, "held_out", dtype)


def window_spans(length: int, max_length: int) -> list[tuple[int, int]]:
    """Windows of even size: a short last one would teach its tokens with almost no context."""
    targets = length - 1
    stride = -(-targets // -(-targets // (max_length - 1)))
    return [(start, min(start + stride + 1, length)) for start in range(0, targets, stride)]
