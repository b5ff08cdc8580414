"""A pretraining corpus: deduplicated, cleared of evaluation text, and split into train and held-out text."""

import heapq
import itertools
import json
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueup.configs.errors import UserError
from trueup.configs.schema import Recipe
from trueup.data.corpus.dedup import Deduplicator
from trueup.data.corpus.documents import holds_records, read_documents
from trueup.data.corpus.ngrams import OVERLAP_WORDS, Hashes, hash_words, in_batches, is_in_sorted
from trueup.data.io.cache import cached
from trueup.data.io.records import ReadStats, read_records
from trueup.data.io.sources import Sources, content_hash, file_version, files_of, name_of
from trueup.data.splits import copies, unit_hash
from trueup.data.types import nothing_usable

# More held-out text than this makes the measurement slower, not better.
HELD_OUT_BYTES = 500_000

SAMPLE_DOCUMENTS = 200

# For each document read: its `unit_hash`, its UTF-8 bytes (0 if it is left out), and its copies in an epoch.
_INDEX_ROW = np.dtype([("draw", np.float64), ("bytes", np.int32), ("copies", np.int8)])

# The files of an entry in the cache.
_INDEX_FILE = "survey.bin"
_SAMPLE_FILE = "sample.json"
_STATS_FILE = "account.json"


@dataclass(frozen=True)
class Corpus:
    sources: Sources
    key: list[Any]  # what identifies its content in the cache
    stats: ReadStats
    index: NDArray[Any]  # one `_INDEX_ROW` for each document read
    sample: list[str]  # a fair sample of the documents that are kept
    held_out_share: float

    @classmethod
    def open(
        cls, sources: Sources, held_out: float, exclude: Sources = (), deduplicate: bool = True
    ) -> Corpus:
        """Read and index the sources, unless the cache has their index. No text is kept but the sample."""
        formats = ["".join(path.suffixes).lower() for path, _ in [*files_of(sources), *files_of(exclude)]]
        sources_hash = content_hash(sources)
        exclude_hash = content_hash(exclude)
        key = [sources_hash, exclude_hash, formats, deduplicate]

        def build(folder: Path) -> None:
            with _refuse_edits(sources, sources_hash), _refuse_edits(exclude, exclude_hash):
                _write_index(sources, exclude, deduplicate, folder)

        entry = cached("corpus", key, build)
        stats = _load_stats(entry / _STATS_FILE)
        index = np.fromfile(entry / _INDEX_FILE, _INDEX_ROW)
        size = int(index["bytes"].sum())
        if not size:
            raise nothing_usable(sources, stats.dropped, "Give a file with text to learn from.")
        sample = json.loads((entry / _SAMPLE_FILE).read_bytes())
        held_out_share = min(held_out, HELD_OUT_BYTES / size)
        corpus = cls(sources, [*key, held_out], stats, index, sample, held_out_share)
        if corpus.held_out_bytes == size:
            raise UserError(
                f"All of {name_of(sources)} fell into the held-out share. Add text, or set held_out=0."
            )
        return corpus

    @property
    def size(self) -> int:
        """The UTF-8 bytes of all the documents that are kept."""
        return int(self.index["bytes"].sum())

    @property
    def held_out_bytes(self) -> int:
        return int(self.index["bytes"][self.index["draw"] < self.held_out_share].sum())

    @property
    def passes(self) -> float:
        """An epoch's size relative to the corpus. Source weights and the held-out share move it from 1."""
        trained = self.index[self.index["draw"] >= self.held_out_share]
        return float(trained["bytes"].astype(np.int64) @ trained["copies"] / self.size)

    def documents_with_copies(self) -> Iterator[tuple[str, int | None]]:
        """Each document in use, with its number of copies in an epoch, or None if it is held out."""
        with _refuse_edits(self.sources, self.key[0]):
            for (document, _), row in zip(read_documents(self.sources), self.index, strict=True):
                draw, size, copy_count = row.item()
                if not size:
                    continue
                if draw < self.held_out_share:
                    yield document, None
                elif copy_count:
                    yield document, copy_count

    def documents(self, *, held_out: bool, max_bytes: int | None = None) -> Iterator[str]:
        """The held-out or the training documents. `max_bytes` takes a random sample of about that size."""
        share = (max_bytes or self.size) / self.size
        rng = random.Random(0)
        for document, copy_count in self.documents_with_copies():
            is_held_out = copy_count is None
            if is_held_out == held_out and rng.random() < share:
                yield document


def open_corpus(recipe: Recipe) -> Corpus:
    config = recipe.pretrain
    return Corpus.open(recipe.data_of("pretrain"), recipe.held_out, config.excluded, config.deduplicate)


@contextmanager
def _refuse_edits(sources: Sources, expected_hash: object) -> Iterator[None]:
    """Fail if the files change during the block, so that no new text is cached under the old text's hash."""
    before = [file_version(path) for path, _ in files_of(sources)]
    yield
    after = [file_version(path) for path, _ in files_of(sources)]
    if after != before or content_hash(sources) != expected_hash:
        raise UserError(f"{name_of(sources)} changed while it was read. Run the same command again.")


def _write_index(sources: Sources, exclude: Sources, deduplicate: bool, folder: Path) -> None:
    """Read the corpus once, and write its index, its sample and its statistics into the folder."""
    stats = ReadStats()
    deduplicator = Deduplicator()
    evaluation_ngrams = _ngrams_of_all_text(exclude)
    sample: list[tuple[float, str]] = []
    for_documents, for_weights = itertools.tee(read_documents(sources, stats))
    weights = (weight for _, weight in for_weights)
    with (folder / _INDEX_FILE).open("wb") as file:
        for batch in in_batches(document for document, _ in for_documents):
            draws = [unit_hash(document) for document in batch]
            rows = [
                (draw, len(document.encode()), copies(next(weights), str(draw)))
                for draw, document in zip(draws, batch, strict=True)
            ]
            index = np.array(rows, _INDEX_ROW)

            words = hash_words(batch)
            dropped_by_reason = {}
            if len(evaluation_ngrams):
                ngrams = words.ngrams(OVERLAP_WORDS)
                overlaps = ngrams.count(is_in_sorted(ngrams.hashes, evaluation_ngrams))
                dropped_by_reason["overlapping evaluation text"] = overlaps > 0
            if deduplicate:
                dropped_by_reason |= deduplicator.add_batch(words, draws)
            # A document is counted under the first reason that applies, after which its size is zero.
            for reason, is_dropped in dropped_by_reason.items():
                stats.dropped[reason] += int(np.count_nonzero(index["bytes"][is_dropped]))
                index["bytes"][is_dropped] = 0
            file.write(index.tobytes())

            kept = [(draws[position], batch[position]) for position in np.flatnonzero(index["bytes"])]
            sample = heapq.nlargest(SAMPLE_DOCUMENTS, sample + kept)
    (folder / _SAMPLE_FILE).write_text(json.dumps([document for _, document in sample]), encoding="utf-8")
    (folder / _STATS_FILE).write_text(json.dumps(vars(stats)), encoding="utf-8")


def _load_stats(path: Path) -> ReadStats:
    fields = json.loads(path.read_bytes())
    for name, value in fields.items():
        if isinstance(value, dict):
            fields[name] = Counter(value)
    return ReadStats(**fields)


def _ngrams_of_all_text(sources: Sources) -> Hashes:
    """The sorted, distinct n-gram hashes of all the text in the files, whatever their layout."""
    hashes = [hash_words(batch).ngrams(OVERLAP_WORDS).hashes for batch in in_batches(_all_texts(sources))]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *hashes]))


def _all_texts(sources: Sources) -> Iterator[str]:
    for path, source in files_of(sources):
        if holds_records(path, source):
            records = read_records(
                path, source, ReadStats(), is_header=lambda _: False, convert=lambda record, _: record
            )
            for record in records:
                yield from _strings_in(record)
        else:
            for document, _ in read_documents([source.model_copy(update={"path": str(path)})]):
                yield document


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.encode(errors="replace").decode()  # Arrow refuses half of a surrogate pair.
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)
    elif isinstance(value, dict):
        # The keys count too, because in a table without a header they are the first row.
        yield from _strings_in([*value, *value.values()])
