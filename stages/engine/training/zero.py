"""Optimizer steps through DeepSpeed's ZeRO-2 and ZeRO-3, which give each process a shard of the state.

DeepSpeed's checkpoints are pickles, so they are not used. The weights are gathered instead, and each process
writes its shard of the optimizer's state as safetensors.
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
lazy import deepspeed

from trueup.stages.engine.job import Job
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.training.optim import MAX_GRAD_NORM
from trueup.stages.engine.training.step import Objective, Updater

# DeepSpeed's default buckets take gigabytes, however small the model.
MAX_BUCKET_ELEMENTS = 50_000_000


class ZeroUpdater(Updater):
    """Makes optimizer steps with sharded state.

    Under ZeRO-3 every forward gathers the weights, so all ranks must run equally many. Generation ends at
    different steps on each rank, so ZeRO-3 trains a sharded copy of the model. The stage's network stays
    whole, to sample from, evaluate and save.
    """

    sharded = True

    def __init__(
        self, job: Job, network: Network, optimizers: Sequence[torch.optim.Optimizer], *, keep_on_device: bool
    ) -> None:
        """Unless `keep_on_device` is set, the whole network waits on the CPU while ZeRO-3 trains its copy."""
        self._zero_stage = job.recipe.zero
        self._whole_network = network
        _set_up_deepspeed(job.accelerator.device)
        if self._zero_stage == 3:
            model, optimizers = copy.deepcopy((network.model, optimizers))
            if not keep_on_device:
                network.model.cpu()
            # DeepSpeed fetches a layer's weights when its module is called, which the fast path never does.
            network = replace(
                network, model=model.float(), adapter=None, use_fast_path=False, frozen_head=None
            )
        super().__init__(job, network, optimizers)
        rank = job.accelerator.process_index
        processes = job.accelerator.num_processes
        self.file_name = f"optimizer-zero{self._zero_stage}-{rank + 1}-of-{processes}"
        # DeepSpeed has replaced the optimizer's weights with flat fp32 shards, which now key its state.
        zero = self._objective.optimizer
        if self._zero_stage == 3:
            self._weights_by_optimizer = [zero.fp32_partitioned_groups_flat]
        else:
            self._weights_by_optimizer = [zero.single_partition_of_fp32_groups]

    @torch.no_grad()
    def gather_weights(self) -> None:
        if self._zero_stage == 3:
            for name, shard in self._network.trained_weights.items():
                whole = deepspeed.utils.safe_get_full_fp32_param(shard)
                self._whole_network.model.get_parameter(name).copy_(whole)

    def close(self) -> None:
        self._objective.destroy()
        self._whole_network.model.to(self._accelerator.device)
        for weight in self._whole_network.trained_weights.values():
            weight.data = weight.data.clone()  # ZeRO-2 made them views of one buffer

    @torch.no_grad()
    def _load_weights(self, weights: dict[str, Tensor]) -> None:
        """DeepSpeed's optimizer has its own fp32 shards of the weights, which must change too."""
        self._whole_network.load_weights(weights)
        for name, shard in self._network.trained_weights.items():
            whole = weights[name].to(self._accelerator.device)
            deepspeed.utils.safe_set_full_fp32_param(shard, whole)
            if self._zero_stage == 3:
                with deepspeed.zero.GatheredParameters(shard, modifier_rank=0):
                    shard.copy_(whole)

    def _prepare(self) -> Any:
        (optimizer,) = self._optimizers
        model = self._network.model
        objective = Objective(self._network, model if self._zero_stage == 3 else None)
        trained_elements = sum(weight.numel() for weight in self._network.trained_weights.values())
        bucket = min(trained_elements, MAX_BUCKET_ELEMENTS)
        config = {
            "train_micro_batch_size_per_gpu": 1,  # DeepSpeed uses this only to count samples.
            "managed_gradient_accumulation": False,  # A batch has any number of micro-batches.
            "gradient_clipping": MAX_GRAD_NORM,
            "zero_optimization": {
                "stage": self._zero_stage,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": 2 * bucket,
            },
        }
        engine = deepspeed.initialize(model=objective, optimizer=optimizer, config=config)[0]
        head = model.get_output_embeddings()
        if self._zero_stage == 3 and head is not None:
            # The loss reads these without calling their module. New tokens' rows are on the input side.
            for weight in dict.fromkeys([*head.parameters(), *model.get_input_embeddings().parameters()]):
                deepspeed.zero.register_external_parameter(objective, weight)
        return engine

    def _gradient_sync(self, enabled: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, loss: Tensor) -> None:
        self._objective.backward(loss)

    def _step(self, total_loss: float) -> float:
        if not math.isfinite(total_loss):
            return math.nan
        self._objective.step()
        norm = float(self._objective.get_global_grad_norm())
        return norm if norm >= 0 else math.nan  # DeepSpeed reports -1 for a norm that is not finite.


@contextmanager
def deepspeed_hidden() -> Iterator[None]:
    """Make DeepSpeed look uninstalled within the block.

    Accelerate imports it to save any model, which takes seconds, and fails without the CUDA toolkit.
    """
    hidden = "deepspeed" not in sys.modules
    if hidden:
        sys.modules["deepspeed"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hidden:
            del sys.modules["deepspeed"]


def _set_up_deepspeed(device: torch.device) -> None:
    # DeepSpeed reads this when it is imported. Without it, it would take a GPU although device=cpu.
    os.environ["DS_ACCELERATOR"] = device.type
    # On a CPU it would compile an operator that only its inference uses, which needs a C++ compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # The line above has imported it, which sets its logger's level, so this has to come afterwards.
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # DeepSpeed calls deprecated functions, which a user can do nothing about.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
