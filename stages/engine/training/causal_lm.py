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
    """Tokens, and which of them are to be predicted: without a mask, all but the first."""

    ids: Tokens
    mask: NDArray[np.bool_] | None = None

    @property
    def targets(self) -> Indices:
        return np.arange(1, len(self.ids)) if self.mask is None else np.flatnonzero(self.mask[1:]) + 1

    @property
    def sequences(self) -> list[Tokens]:
        return [self.ids]

    @property
    def terms(self) -> int:
        return len(self.targets)


class Texts(Sequence[Text]):
    """Windows as texts, each read from disk when it is asked for."""

    def __init__(self, windows: Sequence[Tokens]) -> None:
        self._windows = windows

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: Any) -> Any:
        return Text(self._windows[index])


def next_token_loss(network: Network, texts: list[Text]) -> dict[str, Tensor]:
    return {"loss": -token_logprobs(network, [t.ids for t in texts], [t.targets for t in texts]).sum()}


def total_nats(job: Job, network: Network, texts: Sequence[Text]) -> float:
    def measure(own: list[Text]) -> list[float]:
        logprobs = infer(network, token_logprobs, [text.ids for text in own], [text.targets for text in own])
        return [-float(values.sum()) for values in logprobs]

    return sum(map_across_ranks(job.accelerator, measure, texts))
