"""Starting the process group, and sharing work and values between its ranks."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradientAccumulationPlugin, gather_object

from trueup.configs.errors import UserError
from trueup.configs.schema import Device
from trueup.stages.engine.runtime.device import pick_device
from trueup.stages.engine.runtime.process import RENDEZVOUS_VARIABLE, launched_world_size

# How long a rank waits for the others in a collective. It is long because rank 0 may be saving a large model.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


def start_accelerator(requested_device: Device) -> Accelerator:
    """Choose the device and, if a launcher started several processes, join their process group."""
    device = pick_device(requested_device)
    world_size = launched_world_size()
    if world_size > 1:
        _check_gpu_count(device)
        _join_process_group(device, world_size)
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        # trueup does its own mixed precision and gradient accumulation, whatever a launcher asks for.
        mixed_precision="no",
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
        # This also keeps DDP from rebuilding its gradient buckets after the first update, which would make
        # a resumed run round differently from an uninterrupted one.
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    if accelerator.num_processes != world_size:
        raise UserError(
            f"{world_size} processes were launched, but Accelerate finds {accelerator.num_processes}."
        )
    return accelerator


def _check_gpu_count(device: torch.device) -> None:
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    too_few_gpus = device.type == "cuda" and local_world_size > torch.cuda.device_count()
    if too_few_gpus or device.type == "mps":
        raise UserError(
            f"There is no GPU here for each of {local_world_size} processes. Start fewer, or set device=cpu."
        )


def _join_process_group(device: torch.device, world_size: int) -> None:
    if torch.distributed.is_initialized():
        return
    torch.distributed.init_process_group(
        backend="gloo" if device.type == "cpu" else "nccl",
        init_method=os.environ.get(RENDEZVOUS_VARIABLE),
        timeout=COLLECTIVE_TIMEOUT,
        world_size=world_size,
        rank=int(os.environ["RANK"]),
    )


def gather_from_ranks[Item](value: Item) -> list[Item]:
    """An all-gather: every rank gets every rank's value, in rank order. All ranks must call it."""
    return list(gather_object([value]))


def map_across_ranks[Item, Output](
    accelerator: Accelerator, process_shard: Callable[[list[Item]], list[Output]], items: Sequence[Item]
) -> list[Output]:
    """Give each rank a contiguous shard of the items, and return all outputs, in order, on every rank."""
    rank = accelerator.process_index
    world_size = accelerator.num_processes
    start = len(items) * rank // world_size
    end = len(items) * (rank + 1) // world_size
    shard = list(items[start:end])
    outputs = process_shard(shard) if shard else []
    return list(gather_object(outputs))
