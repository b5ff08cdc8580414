"""Updates through DeepSpeed, which gives each process a shard: ZeRO-2 and ZeRO-3.

Its own checkpoints are pickles, so they are not used. Weights are gathered, and each process writes the
moments of its shard as safetensors.
"""

import copy
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.training.optim import MAX_GRAD_NORM
from trueup.stages.engine.training.step import Objective, Updater


class ZeroUpdater(Updater):
    """ZeRO-3 trains a sharded twin. The stage's network stays whole, to sample from, measure and save."""

    sharded = True

    def __init__(
        self, job: Job, network: Network, optimizers: Sequence[torch.optim.Optimizer], *, samples: bool
    ) -> None:
        self._stage, self._whole = job.recipe.zero, network
        self._deepspeed = _import_deepspeed(job.accelerator.device)
        if self._stage == 3:
            model, optimizers = copy.deepcopy((network.model, optimizers))
            if not samples:  # until the end, it is only written to
                network.model.cpu()
            # DeepSpeed fetches a layer's weights when its module is called, which our own blocks never do.
            network = replace(
                network, model=model.float(), adapter=None, use_fast_path=False, frozen_head=None
            )
        super().__init__(job, network, optimizers)
        rank, processes = job.accelerator.process_index, job.accelerator.num_processes
        self.name = f"optimizer-zero{self._stage}-{rank + 1}-of-{processes}"
        zero = self._objective.optimizer
        self._keys = [
            zero.fp32_partitioned_groups_flat if self._stage == 3 else zero.single_partition_of_fp32_groups
        ]

    @torch.no_grad()
    def gather(self) -> None:
        if self._stage == 3:
            for name, shard in self._network.trained_weights.items():
                whole = self._deepspeed.utils.safe_get_full_fp32_param(shard)
                self._whole.model.get_parameter(name).copy_(whole)

    def close(self) -> None:
        self._objective.destroy()
        self._whole.model.to(self._accelerator.device)
        for weight in self._whole.trained_weights.values():
            weight.data = weight.data.clone()  # ZeRO-2 made them views of one buffer

    def _prepare(self) -> Any:
        (optimizer,), model = self._optimizers, self._network.model
        objective = Objective(self._network, model if self._stage == 3 else None)
        # DeepSpeed's default buckets take gigabytes, however small the model.
        bucket = min(sum(weight.numel() for weight in self._network.trained_weights.values()), 50_000_000)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # it only counts with this
            "managed_gradient_accumulation": False,  # a batch has any number of forwards
            "gradient_clipping": MAX_GRAD_NORM,
            "zero_optimization": {
                "stage": self._stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": 2 * bucket,
            },
        }
        engine = self._deepspeed.initialize(model=objective, optimizer=optimizer, config=config)[0]
        if self._stage == 3 and (head := model.get_output_embeddings()) is not None:
            # The loss reads these without calling their module. New tokens' rows are on the input side.
            for weight in dict.fromkeys([*head.parameters(), *model.get_input_embeddings().parameters()]):
                self._deepspeed.zero.register_external_parameter(objective, weight)
        return engine

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self._objective.backward(loss)

    def _step(self, total: float) -> float:
        if not math.isfinite(total):
            return math.nan
        self._objective.step()
        norm = float(self._objective.get_global_grad_norm())
        return norm if norm >= 0 else math.nan  # DeepSpeed marks a bad one with -1


@contextmanager
def deepspeed_hidden() -> Iterator[None]:
    """Accelerate imports it to save any model. That takes seconds, and fails without the CUDA toolkit."""
    if hidden := "deepspeed" not in sys.modules:
        sys.modules["deepspeed"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["deepspeed"]


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type  # it would take a GPU although device=cpu
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # its own calls
    # On a CPU it would compile an operator that only its inference uses, which needs a C++ compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
