"""The next-token loss, which pretraining and SFT share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trueup.data.types import Tokens
from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import Indices
from trueup.stages.engine.runtime.distributed import map_across_ranks


@dataclass(frozen=True, slots=True)
class Text:
    """Token ids, with a mask of those to predict. Without a mask, all but the first are predicted."""

    ids: Tokens
    mask: NDArray[np.bool_] | None = None

    @property
    def targets(self) -> Indices:
        """The positions of the tokens to predict. Nothing comes before the first, so it is never one."""
        if self.mask is None:
            return np.arange(1, len(self.ids))
        return np.flatnonzero(self.mask[1:]) + 1

    @property
    def sequences(self) -> list[Tokens]:
        return [self.ids]

    @property
    def terms(self) -> int:
        return len(self.targets)


class Texts(Sequence[Text]):
    """A corpus's token windows as texts. Each is read from disk when it is asked for."""

    def __init__(self, windows: Sequence[Tokens]) -> None:
        self._windows = windows

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: Any) -> Any:
        return Text(self._windows[index])


def next_token_loss(network: Network, texts: list[Text]) -> dict[str, Tensor]:
    """The cross-entropy, summed over the texts' target tokens."""
    logprobs = token_logprobs(network, [text.ids for text in texts], [text.targets for text in texts])
    return {"loss": -logprobs.sum()}


def total_nats(job: Job, network: Network, texts: Sequence[Text]) -> float:
    """The same sum without gradients, for any number of texts, which the processes share."""

    def nats_of(shard: list[Text]) -> list[float]:
        sequences = [text.ids for text in shard]
        logprobs = infer(network, token_logprobs, sequences, [text.targets for text in shard])
        return [-float(values.sum()) for values in logprobs]

    return sum(map_across_ranks(job.accelerator, nats_of, texts))
