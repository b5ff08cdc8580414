"""Bigram and trigram models over tokens, as baselines for a language model's perplexity."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

ORDERS = (1, 2)  # A Markov chain's order is the number of tokens in its context.


class MarkovBaseline:
    """A Markov chain for each order, smoothed towards the order below it (Witten and Bell, 1991)."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._ngram_counts = Counter[tuple[int, ...]]()
        self._context_counts = Counter[tuple[int, ...]]()
        self._distinct_followers = Counter[tuple[int, ...]]()

    def train(self, token_ids: Sequence[int]) -> None:
        for position in range(1, len(token_ids)):
            self._count_ngrams(token_ids, position)

    def nats(self, documents: Iterable[Sequence[int]], *, train_online: bool) -> list[float]:
        """Return each order's total negative log-likelihood of all but the documents' first tokens.

        With `train_online`, each token is added to the counts once it has been predicted.
        """
        totals = [0.0] * len(ORDERS)
        for token_ids in documents:
            for position in range(1, len(token_ids)):
                probability = self._interpolate(token_ids, position, 0, 1 / self._vocab_size)
                for index, order in enumerate(ORDERS):
                    probability = self._interpolate(token_ids, position, order, probability)
                    totals[index] -= math.log(probability)
                if train_online:
                    self._count_ngrams(token_ids, position)
        return totals

    def _interpolate(self, token_ids: Sequence[int], position: int, order: int, lower_order: float) -> float:
        """Return a token's probability at one order, given its probability at the order below."""
        if order > position:
            return lower_order
        ngram = tuple(token_ids[position - order : position + 1])
        context = ngram[:-1]
        followers = self._distinct_followers[context]
        if not followers:
            return lower_order
        smoothed_count = self._ngram_counts[ngram] + followers * lower_order
        return smoothed_count / (self._context_counts[context] + followers)

    def _count_ngrams(self, token_ids: Sequence[int], position: int) -> None:
        """Count the n-grams that end at a position."""
        for order in range(min(max(ORDERS), position) + 1):
            ngram = tuple(token_ids[position - order : position + 1])
            context = ngram[:-1]
            if ngram not in self._ngram_counts:
                self._distinct_followers[context] += 1
            self._ngram_counts[ngram] += 1
            self._context_counts[context] += 1
