"""Pretraining text during alignment: its gradient mixed in, as in PPO-ptx, and its loss measured."""

import itertools
import math
import random
from typing import Any

from trueup.data.corpus.corpus import Corpus, open_corpus
from trueup.data.corpus.token_windows import corpus_windows
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.training.causal_lm import Text, next_token_loss, total_nats
from trueup.stages.engine.training.step import LossTerm

WINDOW, WINDOWS_AN_UPDATE, WINDOWS_MEASURED = 128, 4, 128


class Mixing:
    """Made before training. It does nothing unless the stage has a `pretrain_weight`."""

    def __init__(self, job: Job, policy: Network) -> None:
        self._job, self._policy, self._held_out = job, policy, list[Text]()
        if sources := job.recipe.mixed_text_of(job.stage):
            own = job.config.pretrain_data
            corpus = Corpus.open(sources, job.recipe.held_out) if own else open_corpus(job.recipe)
            self._train, unseen = corpus_windows(
                corpus, policy.codec.tokenizer, min(WINDOW, policy.max_positions)
            )
            picked = itertools.islice(range(len(unseen)), 0, None, -(-len(unseen) // WINDOWS_MEASURED) or 1)
            self._held_out = [Text(unseen[index]) for index in picked]
        self._before = job.checkpoints.once("bits per byte", self._bits_per_byte)

    def goals(self, step: int) -> list[LossTerm[Text]]:
        if not (weight := self._job.config.pretrain_weight):
            return []
        picked = random.Random(f"{self._job.recipe.seed} {step}").choices(self._train, k=WINDOWS_AN_UPDATE)
        return [LossTerm(list(map(Text, picked)), next_token_loss, weight, "pretrain_")]

    def measure(self) -> dict[str, Any]:
        if not self._held_out:
            return {}
        return {"bits_per_byte_before": self._before, "bits_per_byte": self._bits_per_byte()}

    def _bits_per_byte(self) -> float | None:
        size = sum(
            len(self._policy.codec.decode_text(text.ids[1:].tolist()).encode()) for text in self._held_out
        )
        return total_nats(self._job, self._policy, self._held_out) / math.log(2) / size if size else None
