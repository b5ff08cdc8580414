"""Hashed word n-grams, by which texts are compared for deduplication and decontamination."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow
import pyarrow.compute
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

# Two texts overlap if they share an n-gram of this many words.
OVERLAP_WORDS = 8
BATCH_CHARACTERS = 4_000_000

_PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~‘’“”«»…–—·「」『』、。"
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class HashedTexts:
    """The hashes of the words or n-grams of several texts, concatenated, each with the index of its text."""

    hashes: Hashes
    text_indices: NDArray[np.int64]
    text_count: int

    def ngrams(self, length: int) -> HashedTexts:
        """One hash for every `length` consecutive words within a text."""
        count = max(len(self.hashes) - length + 1, 0)
        mixed = self.hashes[:count].copy()
        for shift in range(1, length):
            mixed *= _HASH_MULTIPLIER
            mixed += self.hashes[shift : shift + count]
        within_one_text = self.text_indices[:count] == self.text_indices[length - 1 : length - 1 + count]
        return HashedTexts(
            mixed[within_one_text], self.text_indices[:count][within_one_text], self.text_count
        )

    def where(self, mask: NDArray[np.bool_]) -> HashedTexts:
        return HashedTexts(self.hashes[mask], self.text_indices[mask], self.text_count)

    def count(self, mask: NDArray[np.bool_] | slice = slice(None)) -> NDArray[np.int64]:
        """For each text, the number of its hashes, or of those that the mask selects."""
        return np.bincount(self.text_indices[mask], minlength=self.text_count)


def hash_words(texts: Sequence[str]) -> HashedTexts:
    """Hash each word, ignoring its case and the punctuation around it."""
    split = pyarrow.compute.utf8_split_whitespace(pyarrow.array(texts, pyarrow.large_string()))
    coded = split.flatten().dictionary_encode()  # so that Python sees each distinct word once
    normalized = (
        unicodedata.normalize("NFKC", word).casefold().strip(_PUNCTUATION)
        for word in coded.dictionary.to_pylist()
    )
    table = np.array(
        [xxhash.xxh3_64_intdigest(word.encode()) if word else 0 for word in normalized], np.uint64
    )
    hashes = table[coded.indices.to_numpy()]
    text_indices = np.repeat(np.arange(len(texts)), np.diff(split.offsets.to_numpy()))
    return HashedTexts(hashes, text_indices, len(texts)).where(hashes != 0)


def is_in_sorted(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """Like `np.isin`, but without sorting an array that is sorted already."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered[np.minimum(ordered.searchsorted(hashes), len(ordered) - 1)] == hashes


def in_batches(texts: Iterable[str], characters: int = BATCH_CHARACTERS) -> Iterator[list[str]]:
    """Group the texts into batches of about that many characters."""
    batch = []
    size = 0
    for text in texts:
        batch.append(text)
        size += len(text) + 200  # Each text has a fixed cost, however short it is.
        if size >= characters:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def quoted(texts: Sequence[str], documents: Iterable[str]) -> NDArray[np.bool_]:
    """Which of the texts the documents contain, in that all of the text's n-grams occur somewhere in them.

    A text that is shorter than an n-gram must occur whole.
    """
    words = hash_words(texts)
    ngram_sizes = np.minimum(words.count(), OVERLAP_WORDS)
    ngrams_by_size = {}
    for size in np.unique(ngram_sizes[ngram_sizes > 0]).tolist():
        ngrams_by_size[size] = words.where(ngram_sizes[words.text_indices] == size).ngrams(size)
    if not ngrams_by_size:
        return np.zeros(len(texts), bool)

    wanted = {size: np.unique(ngrams.hashes) for size, ngrams in ngrams_by_size.items()}
    missing = {size: np.ones(len(ngrams.hashes), bool) for size, ngrams in ngrams_by_size.items()}
    for batch in in_batches(documents):
        batch_words = hash_words(batch)
        for size, ngrams in ngrams_by_size.items():
            batch_hashes = batch_words.ngrams(size).hashes
            matches = batch_hashes[is_in_sorted(batch_hashes, wanted[size])]
            missing[size] &= ~np.isin(ngrams.hashes, matches)

    is_quoted = ngram_sizes > 0
    for size, ngrams in ngrams_by_size.items():
        is_quoted &= ngrams.count(missing[size]) == 0
    return is_quoted
