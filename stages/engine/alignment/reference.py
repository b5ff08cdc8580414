"""The SFT model, from which an aligned model's distance is measured."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trueup.data.types import Tokens
from trueup.stages.engine.alignment.answers import whole_ids
from trueup.stages.engine.generation.sampler import Completion
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices


class Reference:
    """The policy as it is when this is made, which is before any update or checkpoint reaches it."""

    def __init__(self, policy: Network) -> None:
        # With adapters, switching them off gives it for free.
        self._network = policy if policy.adapter else replace(policy, model=copy.deepcopy(policy.model))

    def logprobs(
        self, sequences: Sequence[Tokens], targets: Sequence[Indices], temperature: float = 1.0
    ) -> list[Tensor]:
        with self._network.adapter.disable_adapter() if self._network.adapter else nullcontext():
            return infer(self._network, partial(token_logprobs, temperature=temperature), sequences, targets)

    def log_ratios(self, replies: Sequence[Completion]) -> list[Tensor]:
        """For each reply, (tokens,) log-probabilities as sampled minus the reference's."""
        targets = [len(reply.request.prompt) + np.arange(len(reply.tokens)) for reply in replies]
        own = self.logprobs(list(map(whole_ids, replies)), targets, replies[0].request.temperature)
        return [torch.tensor(reply.logprobs) - values for reply, values in zip(replies, own, strict=True)]

    def kl(self, replies: Sequence[Completion]) -> list[float]:
        """For each reply, an estimate of the KL divergence of its policy from the reference."""
        return [float(ratios.sum()) for ratios in self.log_ratios(replies)]
