"""Finding the documents that repeat earlier ones, in one pass that remembers only hashes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from rensa import RMinHash

from trueup.data.corpus.ngrams import OVERLAP_WORDS, Grams, among

# Two documents share a band with a chance of 81% at a Jaccard similarity of 0.9, and of 3% at 0.7.
SHINGLE_WORDS, BANDS, BAND_ROWS = 5, 8, 16
# MinHash cannot see a repeat that was cut into other documents. For that, one run of words in 8 is kept.
SAMPLED_BITS, MIN_SAMPLES, REPEATED_SHARE = 3, 6, 0.8

REASONS = ("exact duplicates", "near duplicates", "repeating earlier text")


class _Seen:
    """A growing set at 8 bytes a hash, where Python's takes ten times that."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.uint64]] = []

    def before(self, grams: Grams) -> NDArray[np.bool_]:
        """Which of the hashes an earlier text had, in this call or another. They are all remembered."""
        distinct, first, inverse = np.unique(grams.hashes, return_index=True, return_inverse=True)
        known = np.zeros(len(distinct), bool)
        for run in self._runs:
            known |= among(distinct, run)
        self._runs.append(distinct[~known])
        # Merging runs of like size keeps them few, and moves each hash a logarithmic number of times.
        while len(self._runs) > 1 and len(self._runs[-2]) <= 2 * len(self._runs[-1]):
            self._runs.append(np.concatenate([self._runs.pop(), self._runs.pop()]))
            self._runs[-1].sort(kind="stable")
        return known[inverse] | (grams.owners[first][inverse] < grams.owners)


class Duplicates:
    def __init__(self) -> None:
        self._texts, self._bands, self._samples = _Seen(), _Seen(), _Seen()

    def find(self, words: Grams, draws: Sequence[float]) -> dict[str, NDArray[np.bool_]]:
        """By reason, which documents of the next batch repeat. `draws` are their `unit_hash`es."""
        whole = Grams(np.array(draws).view(np.uint64), np.arange(words.texts), words.texts)
        bands = _bands(words.runs(SHINGLE_WORDS))
        runs = words.runs(OVERLAP_WORDS)
        samples = runs.where(runs.hashes >> np.uint64(64 - SAMPLED_BITS) == 0)
        repeated, sampled = samples.count(self._samples.before(samples)), samples.count()
        exact, near = self._texts.before(whole), bands.count(self._bands.before(bands)) > 0
        contained = (sampled >= MIN_SAMPLES) & (repeated >= REPEATED_SHARE * sampled)
        return dict(zip(REASONS, (exact, near, contained), strict=True))


def _bands(shingles: Grams) -> Grams:
    """For each text that has shingles, a hash of each band of its MinHash signature."""
    sizes = shingles.count()
    owners = np.flatnonzero(sizes)
    offsets = np.concatenate([[0], np.cumsum(sizes[owners])]).astype(np.uint64)
    rows = RMinHash.digest_matrix_from_flat_token_hashes(
        shingles.hashes, offsets, BANDS * BAND_ROWS, 0
    ).to_rows()
    mixers = np.random.default_rng(0).integers(2**64, size=(BANDS, BAND_ROWS), dtype=np.uint64)
    hashes = (np.array(rows, np.uint64).reshape(-1, BANDS, BAND_ROWS) * mixers).sum(2, dtype=np.uint64)
    return Grams(hashes.ravel(), owners.repeat(BANDS), shingles.texts)
