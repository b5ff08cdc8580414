"""The pretraining loss during alignment: mixed into each update as in PPO-ptx (Ouyang et al., 2022)."""

import random
from collections.abc import Sequence
from typing import Any

from trueup.configs.stage_configs import AlignmentConfig
from trueup.data.corpus.corpus import Corpus, open_corpus
from trueup.data.corpus.token_windows import corpus_windows
from trueup.data.splits import evenly_spaced
from trueup.data.types import Tokens
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.statistics import bits_per_byte
from trueup.stages.engine.training.causal_lm import Text, next_token_loss, total_nats
from trueup.stages.engine.training.step import WeightedLoss

WINDOW_TOKENS = 128
WINDOWS_PER_UPDATE = 4
MAX_HELD_OUT_WINDOWS = 128


class PretrainingMix:
    """Adds the pretraining loss to updates, and measures it on held-out text before and after training.

    It does nothing unless the stage has a `pretrain_weight`. With a weight of 0 it only measures.
    """

    def __init__(self, job: Job[AlignmentConfig], policy: Network) -> None:
        self._job = job
        self._policy = policy
        self._train: Sequence[Tokens] = ()
        self._held_out: list[Text] = []
        self._bits_per_byte_before: float | None = None

        sources = job.recipe.mixed_text_of(job.stage)
        if not sources:
            return
        if job.config.pretrain_data:
            corpus = Corpus.open(sources, job.recipe.held_out)
        else:
            corpus = open_corpus(job.recipe)
        window_tokens = min(WINDOW_TOKENS, policy.max_positions)
        self._train, held_out = corpus_windows(corpus, policy.codec.tokenizer, window_tokens)
        self._held_out = [Text(ids) for ids in evenly_spaced(held_out, MAX_HELD_OUT_WINDOWS)]

    def record_baseline(self) -> None:
        """Measure the SFT model. Call this before training."""
        self._bits_per_byte_before = self._job.checkpoints.once("bits per byte", self._bits_per_byte)

    def weighted_losses(self, step: int) -> list[WeightedLoss[Text]]:
        """What to add to the loss of that step."""
        weight = self._job.config.pretrain_weight
        if not weight:
            return []
        rng = random.Random(f"{self._job.recipe.seed} {step}")
        texts = [Text(window) for window in rng.choices(self._train, k=WINDOWS_PER_UPDATE)]
        return [WeightedLoss(texts, next_token_loss, weight, log_prefix="pretrain_")]

    def evaluate(self) -> dict[str, Any]:
        if not self._held_out:
            return {}
        return {"bits_per_byte_before": self._bits_per_byte_before, "bits_per_byte": self._bits_per_byte()}

    def _bits_per_byte(self) -> float | None:
        decode = self._policy.codec.decode_text
        byte_count = sum(len(decode(text.ids[1:].tolist()).encode()) for text in self._held_out)
        if not byte_count:
            return None
        return bits_per_byte(total_nats(self._job, self._policy, self._held_out), byte_count)
