"""A corpus without its duplicates and without evaluation text, and which of it is held out."""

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
from trueup.data.corpus.dedup import Duplicates
from trueup.data.corpus.documents import holds_records, read_documents
from trueup.data.corpus.ngrams import OVERLAP_WORDS, Hashes, among, in_batches, words_of
from trueup.data.io.cache import cached
from trueup.data.io.records import ReadStats, read_records
from trueup.data.io.sources import Sources, content_hash, file_version, files_of, name_of
from trueup.data.splits import copies, unit_hash
from trueup.data.types import nothing_usable

# More held-out text than this makes the measurement slower, not better.
HELD_OUT_BYTES = 500_000

SAMPLE_DOCUMENTS = 200

# For each document read: its `unit_hash`, its UTF-8 bytes (0 if it is left out), and its copies in an epoch.
_SURVEY = np.dtype([("draw", np.float64), ("bytes", np.int32), ("copies", np.int8)])


@dataclass(frozen=True)
class Corpus:
    sources: Sources
    key: list[Any]  # what identifies its content in the cache
    stats: ReadStats
    survey: NDArray[Any]
    sample: list[str]  # a fair one, of the documents kept
    held_out_share: float

    @classmethod
    def open(
        cls, sources: Sources, held_out: float, exclude: Sources = (), deduplicate: bool = True
    ) -> Corpus:
        """Reads everything once, the first time. Of most documents only the verdict is kept."""
        formats = ["".join(path.suffixes).lower() for path, _ in [*files_of(sources), *files_of(exclude)]]
        key = [content_hash(sources), content_hash(exclude), formats, deduplicate]

        def build(folder: Path) -> None:
            with _unedited(sources, key[0]), _unedited(exclude, key[1]):
                _survey(sources, exclude, deduplicate, folder)

        entry = cached("corpus", key, build)
        saved = json.loads((entry / "account.json").read_bytes())
        stats = ReadStats(
            **saved | {name: Counter(own) for name, own in saved.items() if isinstance(own, dict)}
        )
        survey = np.fromfile(entry / "survey.bin", _SURVEY)
        if not (size := int(survey["bytes"].sum())):
            raise nothing_usable(sources, stats.dropped, "Give a file with text to learn from.")
        sample = json.loads((entry / "sample.json").read_bytes())
        corpus = cls(sources, [*key, held_out], stats, survey, sample, min(held_out, HELD_OUT_BYTES / size))
        if corpus.held_out_bytes == size:
            raise UserError(
                f"All of {name_of(sources)} fell into the held-out share. Add text, or set held_out=0."
            )
        return corpus

    @property
    def size(self) -> int:
        """UTF-8 bytes."""
        return int(self.survey["bytes"].sum())

    @property
    def held_out_bytes(self) -> int:
        return int(self.survey["bytes"][self.survey["draw"] < self.held_out_share].sum())

    @property
    def passes(self) -> float:
        """The bytes of an epoch over those of the corpus, which weights and the held-out share change."""
        trained = self.survey[self.survey["draw"] >= self.held_out_share]
        return float(trained["bytes"].astype(np.int64) @ trained["copies"] / self.size)

    def weighted(self) -> Iterator[tuple[str, int | None]]:
        """Each document in use, with the times that an epoch trains on it, or None if it is held out."""
        with _unedited(self.sources, self.key[0]):
            for (document, _), entry in zip(read_documents(self.sources), self.survey, strict=True):
                draw, size, times = entry.item()
                if size and (times or draw < self.held_out_share):
                    yield document, None if draw < self.held_out_share else times

    def documents(self, *, held_out: bool, most_bytes: int | None = None) -> Iterator[str]:
        """Those of one side. With `most_bytes`, about that much, from all over the corpus."""
        share, rng = (most_bytes or self.size) / self.size, random.Random(0)
        return (
            text for text, times in self.weighted() if (times is None) == held_out and rng.random() < share
        )


def open_corpus(recipe: Recipe) -> Corpus:
    config = recipe.pretrain
    return Corpus.open(
        recipe.data_of("pretrain"), recipe.held_out, config.excluded, config.deduplicate is not False
    )


@contextmanager
def _unedited(sources: Sources, expected_hash: object) -> Iterator[None]:
    """Fail if the files are edited, so that the cache never keeps new text under the old text's hash."""
    before = [file_version(path) for path, _ in files_of(sources)]
    yield
    after = [file_version(path) for path, _ in files_of(sources)]
    if after != before or content_hash(sources) != expected_hash:
        raise UserError(f"{name_of(sources)} changed while it was read. Run the same command again.")


def _survey(sources: Sources, exclude: Sources, deduplicate: bool, folder: Path) -> None:
    stats, duplicates, forbidden = ReadStats(), Duplicates(), _evaluation_runs(exclude)
    sample: list[tuple[float, str]] = []
    documents, weights = itertools.tee(read_documents(sources, stats))
    with (folder / "survey.bin").open("wb") as file:
        for batch in in_batches(document for document, _ in documents):
            draws = [unit_hash(document) for document in batch]
            rows = [
                (draw, len(text.encode()), copies(next(weights)[1], str(draw)))
                for draw, text in zip(draws, batch, strict=True)
            ]
            survey = np.array(rows, _SURVEY)
            words = words_of(batch)
            reasons = duplicates.find(words, draws) if deduplicate else {}
            if len(forbidden):
                runs = words.runs(OVERLAP_WORDS)
                reasons = {
                    "overlapping evaluation text": runs.count(among(runs.hashes, forbidden)) > 0
                } | reasons
            for reason, found in reasons.items():
                stats.dropped[reason] += int(np.count_nonzero(survey["bytes"][found]))
                survey["bytes"][found] = 0
            file.write(survey.tobytes())
            kept = ((draws[index], batch[index]) for index in np.flatnonzero(survey["bytes"]))
            sample = heapq.nlargest(SAMPLE_DOCUMENTS, [*sample, *kept])
    (folder / "sample.json").write_text(json.dumps([text for _, text in sample]), encoding="utf-8")
    (folder / "account.json").write_text(json.dumps(vars(stats)), encoding="utf-8")


def _evaluation_runs(sources: Sources) -> Hashes:
    """The sorted runs of words in all the text of the files, whatever their layout."""

    def texts() -> Iterator[str]:
        for path, source in files_of(sources):
            if holds_records(path, source):
                for strings in read_records(
                    path, source, ReadStats(), lambda _: False, lambda r, _: _strings(r)
                ):
                    yield from strings
            else:
                yield from (
                    text for text, _ in read_documents([source.model_copy(update={"path": str(path)})])
                )

    runs = [words_of(batch).runs(OVERLAP_WORDS).hashes for batch in in_batches(texts())]
    return np.unique(np.concatenate([np.empty(0, np.uint64), *runs]))


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = [*value, *value.values()] if isinstance(value, dict) else value  # a table may have no header
        return [text for item in items for text in _strings(item)]
    return [value.encode(errors="replace").decode()] if isinstance(value, str) else []
