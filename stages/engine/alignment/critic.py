"""The critic's memory: what the tokens of an answer so far have earned.

A hidden state says little about what was written long before, so on long answers a head on it cannot tell
which token made the difference. A ridge regression of rewards on summed embeddings can, from few episodes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trueup.data.types import Tokens

DECAY = 0.95  # for each batch, since the policy moves on


class BagOfTokensBaseline:
    def __init__(self, embeddings: Tensor) -> None:
        self._embeddings = embeddings
        width = embeddings.shape[1]
        self.memory: list[Any] = [torch.zeros(width, width), torch.zeros(width), 0.0]

    @torch.no_grad()
    def values(self, answers: Sequence[Tokens], scores: Tensor) -> Tensor:
        """(episodes, tokens) worth of the tokens before each, by earlier batches. Then it learns."""
        gram, moment, count = self.memory
        ids = torch.cat([torch.as_tensor(answer, dtype=torch.int64) for answer in answers])
        vectors = F.layer_norm(self._embeddings[ids.to(self._embeddings.device)].float().cpu(), moment.shape)
        each = (vectors - vectors.mean(0)).split([len(answer) for answer in answers])
        # This penalty expects the tokens to explain about half of the rewards' variance.
        penalty = gram.trace() / max(count, 1) + 1e-3
        weights = torch.linalg.solve(gram + penalty * torch.eye(len(gram)), moment)
        worth = pad_sequence([rows @ weights for rows in each], batch_first=True)

        sums = torch.stack([rows.sum(0) for rows in each])
        self.memory = [
            DECAY * gram + sums.T @ sums,
            DECAY * moment + sums.T @ (scores - scores.mean()),
            DECAY * count + len(answers),
        ]
        return worth.cumsum(1) - worth
