"""The ranks that share a stage's work."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradientAccumulationPlugin, gather_object

from trueup.configs.errors import UserError
from trueup.configs.schema import Device
from trueup.stages.engine.runtime.device import pick_device
from trueup.stages.engine.runtime.process import RENDEZVOUS_VARIABLE, launched_processes

# How long a process waits for a silent one. The first may be saving a large model.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def start_accelerator(wanted: Device) -> Accelerator:
    device, launched = pick_device(wanted), launched_processes()
    here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if launched > 1 and (
        device.type == "mps" or (device.type == "cuda" and here > torch.cuda.device_count())
    ):
        raise UserError(f"There is no GPU here for each of {here} processes. Start fewer, or set device=cpu.")
    if launched > 1 and not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "gloo" if device.type == "cpu" else "nccl",
            os.environ.get(RENDEZVOUS_VARIABLE),
            COLLECTIVE_TIMEOUT,
            launched,
            int(os.environ["RANK"]),
        )
    # Looking for unused weights also keeps DDP from regrouping its sums after the first update, which
    # would make a resumed run round otherwise than an unbroken one.
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="no",
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),  # whatever a launcher says
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    if accelerator.num_processes != launched:
        raise UserError(
            f"{launched} processes were launched, but Accelerate finds {accelerator.num_processes}."
        )
    return accelerator


def gather_from_ranks[Item](own: Item) -> list[Item]:
    """Each process's value, the first's first. Every process gets them."""
    return list(gather_object([own]))


def map_across_ranks[Item, Outcome](
    accelerator: Accelerator, work: Callable[[list[Item]], list[Outcome]], items: Sequence[Item]
) -> list[Outcome]:
    """Each process does `work` on a run of the items. All of them get all outcomes, in order."""
    rank, count = accelerator.process_index, accelerator.num_processes
    own = list(items[len(items) * rank // count : len(items) * (rank + 1) // count])
    return list(gather_object(work(own) if own else []))
