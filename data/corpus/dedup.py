"""Deduplicating documents in one pass that remembers only hashes: exact, by MinHash LSH, and by n-grams."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from trueup.data.corpus.ngrams import OVERLAP_WORDS, HashedTexts, Hashes, is_in_sorted

# Two documents share a band with a chance of 81% at a Jaccard similarity of 0.9, and of 3% at 0.7.
SHINGLE_WORDS = 5
BANDS = 8
BAND_ROWS = 16

# MinHash cannot see a repeat that was cut into other documents. For that, one n-gram in 8 is sampled: those
# whose hash starts with three zero bits. A document repeats earlier text if most of its samples are known.
SAMPLED_BITS = 3
MIN_SAMPLES = 6
REPEATED_SHARE = 0.8

REASONS = ("exact duplicates", "near duplicates", "repeating earlier text")


class _HashSet:
    """A growing set that takes 8 bytes per hash, where Python's set takes ten times that."""

    def __init__(self) -> None:
        self._sorted_runs: list[Hashes] = []

    def add(self, batch: HashedTexts) -> NDArray[np.bool_]:
        """Add the hashes, and return which of them an earlier text had, in this batch or an earlier one."""
        distinct, first_positions, inverse = np.unique(batch.hashes, return_index=True, return_inverse=True)
        runs = self._sorted_runs
        in_earlier_batch = np.zeros(len(distinct), bool)
        for run in runs:
            in_earlier_batch |= is_in_sorted(distinct, run)
        runs.append(distinct[~in_earlier_batch])
        # Merging runs of like size keeps them few, and moves each hash a logarithmic number of times.
        while len(runs) > 1 and len(runs[-2]) <= 2 * len(runs[-1]):
            runs.append(np.concatenate([runs.pop(), runs.pop()]))
            runs[-1].sort(kind="stable")
        first_text_with_hash = batch.text_indices[first_positions][inverse]
        return in_earlier_batch[inverse] | (first_text_with_hash < batch.text_indices)


class Deduplicator:
    def __init__(self) -> None:
        self._documents = _HashSet()
        self._bands = _HashSet()
        self._samples = _HashSet()

    def add_batch(self, words: HashedTexts, unit_hashes: Sequence[float]) -> dict[str, NDArray[np.bool_]]:
        """Remember the next documents. For each of `REASONS`, return which of them repeat earlier ones."""
        count = words.text_count
        documents = HashedTexts(np.array(unit_hashes).view(np.uint64), np.arange(count), count)
        is_exact = self._documents.add(documents)

        bands = _minhash_bands(words.ngrams(SHINGLE_WORDS))
        is_near = bands.count(self._bands.add(bands)) > 0

        ngrams = words.ngrams(OVERLAP_WORDS)
        samples = ngrams.where(ngrams.hashes >> np.uint64(64 - SAMPLED_BITS) == 0)
        sample_counts = samples.count()
        repeated_counts = samples.count(self._samples.add(samples))
        is_contained = (sample_counts >= MIN_SAMPLES) & (repeated_counts >= REPEATED_SHARE * sample_counts)

        return dict(zip(REASONS, (is_exact, is_near, is_contained), strict=True))


def _minhash_bands(shingles: HashedTexts) -> HashedTexts:
    """For each text that has shingles, a hash of each band of its MinHash signature."""
    sizes = shingles.count()
    text_indices = np.flatnonzero(sizes)
    offsets = np.concatenate([[0], np.cumsum(sizes[text_indices])]).astype(np.uint64)
    signatures = RMinHash.digest_matrix_from_flat_token_hashes(shingles.hashes, offsets, BANDS * BAND_ROWS, 0)
    bands = np.array(signatures.to_rows(), np.uint64).reshape(-1, BANDS, BAND_ROWS)
    multipliers = np.random.default_rng(0).integers(2**64, size=(BANDS, BAND_ROWS), dtype=np.uint64)
    hashes = (bands * multipliers).sum(2, dtype=np.uint64)
    return HashedTexts(hashes.ravel(), text_indices.repeat(BANDS), shingles.text_count)
