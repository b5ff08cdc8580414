"""Texts as hashes of their runs of words, which is how they are compared with one another."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow
import pyarrow.compute
import xxhash
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

OVERLAP_WORDS = 8
BATCH_CHARACTERS = 4_000_000

_PUNCTUATION = "!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~‘’“”«»…–—·「」『』、。"
_ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Grams:
    """The hashes of some texts, end to end, and for each the index of its text."""

    hashes: Hashes
    owners: NDArray[np.int64]
    texts: int

    def runs(self, length: int) -> Grams:
        """Every `length` neighbours within one text, as one hash."""
        count = max(len(self.hashes) - length + 1, 0)
        mixed = self.hashes[:count].copy()
        for shift in range(1, length):
            mixed *= _ODD
            mixed += self.hashes[shift : shift + count]
        inside = self.owners[:count] == self.owners[length - 1 : length - 1 + count]
        return Grams(mixed[inside], self.owners[:count][inside], self.texts)

    def where(self, chosen: NDArray[np.bool_]) -> Grams:
        return Grams(self.hashes[chosen], self.owners[chosen], self.texts)

    def count(self, chosen: NDArray[np.bool_] | slice = slice(None)) -> NDArray[np.int64]:
        """For each text, how many of its hashes there are among the chosen."""
        return np.bincount(self.owners[chosen], minlength=self.texts)


def words_of(texts: Sequence[str]) -> Grams:
    """Words, whatever their case and the punctuation around them."""
    split = pyarrow.compute.utf8_split_whitespace(pyarrow.array(texts, pyarrow.large_string()))
    coded = split.flatten().dictionary_encode()  # so that Python sees each distinct word once
    plain = (
        unicodedata.normalize("NFKC", word).casefold().strip(_PUNCTUATION)
        for word in coded.dictionary.to_pylist()
    )
    table = np.array([xxhash.xxh3_64_intdigest(word.encode()) if word else 0 for word in plain], np.uint64)
    hashes = table[coded.indices.to_numpy()]
    owners = np.repeat(np.arange(len(texts)), np.diff(split.offsets.to_numpy()))
    return Grams(hashes, owners, len(texts)).where(hashes != 0)


def among(hashes: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    """Which of the hashes are in a sorted array."""
    if not len(ordered):
        return np.zeros(len(hashes), bool)
    return ordered[np.minimum(ordered.searchsorted(hashes), len(ordered) - 1)] == hashes


def in_batches(texts: Iterable[str], characters: int = BATCH_CHARACTERS) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 200  # each text has a cost of its own, however short it is
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def quoted(texts: Sequence[str], documents: Iterable[str]) -> NDArray[np.bool_]:
    """Which of the texts are in the documents: each of their runs of words occurs there.

    A text that is shorter than a run must occur whole.
    """
    words = words_of(texts)
    lengths = np.minimum(words.count(), OVERLAP_WORDS)
    runs = {n: words.where(lengths[words.owners] == n).runs(n) for n in np.unique(lengths).tolist() if n}
    wanted = {length: np.unique(grams.hashes) for length, grams in runs.items()}
    missing = {length: np.ones(len(grams.hashes), bool) for length, grams in runs.items()}
    for batch in in_batches(documents) if runs else ():
        batch_words = words_of(batch)
        for length, grams in runs.items():
            found = batch_words.runs(length).hashes
            missing[length] &= ~np.isin(grams.hashes, found[among(found, wanted[length])])
    absent = sum((grams.count(missing[length]) for length, grams in runs.items()), np.zeros(len(texts)))
    return (lengths > 0) & (absent == 0)
