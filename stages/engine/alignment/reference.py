"""The reference model: the frozen SFT model, from which the policy's KL divergence is measured."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trueup.data.types import Tokens
from trueup.stages.engine.generation.sampler import Completion
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices


class Reference:
    """The policy as it is when this is made, which must be before any update or checkpoint reaches it."""

    def __init__(self, policy: Network) -> None:
        # A policy with adapters needs no copy: with the adapters switched off, it is the reference.
        self._network = policy if policy.adapter else replace(policy, model=copy.deepcopy(policy.model))

    def logprobs(
        self, sequences: Sequence[Tokens], targets: Sequence[Indices], temperature: float = 1.0
    ) -> list[Tensor]:
        """For each sequence, the (targets,) log-probabilities of the tokens at its target positions."""
        adapter = self._network.adapter
        with adapter.disable_adapter() if adapter else nullcontext():
            return infer(self._network, partial(token_logprobs, temperature=temperature), sequences, targets)

    def log_ratios(self, completions: Sequence[Completion]) -> list[Tensor]:
        """For each completion, the (tokens,) log-probabilities as sampled minus those under the reference."""
        sequences = [completion.token_ids for completion in completions]
        targets = [len(c.request.prompt) + np.arange(len(c.tokens)) for c in completions]
        reference_logprobs = self.logprobs(sequences, targets, completions[0].request.temperature)
        return [
            torch.tensor(completion.logprobs) - logprobs
            for completion, logprobs in zip(completions, reference_logprobs, strict=True)
        ]

    def kl(self, completions: Sequence[Completion]) -> list[float]:
        """For each completion, its summed log-ratio. The mean of these estimates KL(policy || reference)."""
        return [float(log_ratio.sum()) for log_ratio in self.log_ratios(completions)]
