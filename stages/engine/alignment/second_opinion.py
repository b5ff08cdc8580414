"""A linear Bradley-Terry model on an answer's n-grams, as a second opinion on a reward model.

It is fitted to the reward model's pairs in seconds. It shares no weights with that model,
so a policy that has found the reward model's blind spots seldom pleases this one too.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor

from trueup.data.chat.codec import Encoded
from trueup.data.splits import evenly_spaced
from trueup.data.types import Conversation
from trueup.stages.engine.alignment.losses import bradley_terry_loss
from trueup.stages.engine.metrics.preference import measure_preferences
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.scorers.base import Scorer
from trueup.stages.engine.scorers.reward_model import encode_for_scoring
from trueup.stages.engine.training.preference_pairs import Ranking, paired

# It is in a folder of its own, since some loaders take every such file beside a model for its weights.
FILE = Path("second_opinion", "weights.safetensors")
# Saved weights depend on these and on `_features`.
HASH_BITS = 18
MAX_ANSWER_TOKENS = 512
CROSSED_TOKENS = 24  # of the prompt's end and of the answer's start

MAX_PROMPTS = 4000
L2_PENALTY = 0.5
LBFGS_ITERATIONS = 30


class NgramModel:
    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    @classmethod
    def fit(cls, rankings: Sequence[Ranking]) -> NgramModel:
        rankings = evenly_spaced(rankings, MAX_PROMPTS)
        features = _FeatureMatrix([chat for ranking in rankings for chat in ranking.chats])
        chosen, rejected = paired(torch.arange(features.rows), rankings)
        weights = torch.zeros(2**HASH_BITS, dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [weights], max_iter=LBFGS_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
        )

        def loss_with_gradient() -> Tensor:
            optimizer.zero_grad()
            scores = features.times(weights)
            loss = bradley_terry_loss(scores[chosen], scores[rejected]).sum()
            loss = loss + L2_PENALTY * weights.square().sum()
            loss.backward()
            return loss.detach()

        optimizer.step(loss_with_gradient)
        return cls(weights.detach().float())

    @classmethod
    def load(cls, folder: Path) -> NgramModel | None:
        """The n-gram model beside a reward model, or None if the folder has none."""
        return cls(load_file(folder / FILE)["weights"]) if (folder / FILE).is_file() else None

    def save(self, folder: Path) -> None:
        (folder / FILE).parent.mkdir(exist_ok=True)
        save_file({"weights": self._weights}, folder / FILE)

    def as_scorer(self, network: Network) -> Scorer:
        """The model as a scorer of texts. `network` must have the tokenizer of the pairs it was fitted to."""

        def score(conversations: list[Conversation]) -> list[float]:
            return self.score([encode_for_scoring(network, turns) for turns in conversations])

        return Scorer([(1.0, score)])

    def score(self, chats: Sequence[Encoded]) -> list[float]:
        return _FeatureMatrix(chats).times(self._weights.double()).tolist() if chats else []


def fit_second_opinion(
    train: Sequence[Ranking], held_out: Sequence[Ranking]
) -> tuple[NgramModel | None, float | None]:
    """The fitted model, or None if held-out pairs do not show it to beat chance, and its accuracy on them."""
    model = NgramModel.fit(train)
    scores = model.score([chat for ranking in held_out for chat in ranking.chats])
    metrics = measure_preferences(scores, held_out)
    beats_chance = not held_out or metrics["accuracy"] - metrics["accuracy_margin"] > 0.5
    return model if beats_chance else None, metrics["accuracy"]


class _FeatureMatrix:
    """A sparse matrix with a row for each chat and a column for each hashed feature."""

    def __init__(self, chats: Sequence[Encoded]) -> None:
        columns, values = zip(*map(_features, chats), strict=True)
        self.rows = len(chats)
        self._row_indices = torch.arange(self.rows).repeat_interleave(torch.tensor(list(map(len, columns))))
        self._columns = torch.from_numpy(np.concatenate(columns))
        self._values = torch.from_numpy(np.concatenate(values))

    def times(self, weights: Tensor) -> Tensor:
        products = weights.index_select(0, self._columns) * self._values
        return products.new_zeros(self.rows).index_add(0, self._row_indices, products)


def _features(chat: Encoded) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The columns and values of the answer's tokens, its bigrams, and its pairs with the prompt's tokens.

    A feature counts once and each group has unit length, so saying more, or saying it again, earns nothing.
    """
    ids = chat.ids.astype(np.uint64)
    answer = ids[chat.answer_mask][-MAX_ANSWER_TOKENS:]
    prompt = ids[~chat.answer_mask][-CROSSED_TOKENS:]
    groups = [
        _hashed(0, np.zeros_like(answer), answer),
        _hashed(1, answer[:-1], answer[1:]),
        _hashed(2, prompt[:, None], answer[None, :CROSSED_TOKENS]),
    ]
    values = [np.full(len(group), max(len(group), 1) ** -0.5) for group in groups]
    return np.concatenate(groups), np.concatenate(values)


def _hashed(group: int, first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.int64]:
    """The distinct columns of pairs of token ids, by Fibonacci hashing."""
    keys = (np.uint64(group) << 60) | (first << 30) | second
    return np.unique((keys * np.uint64(0x9E3779B97F4A7C15)) >> (64 - HASH_BITS)).astype(np.int64)
