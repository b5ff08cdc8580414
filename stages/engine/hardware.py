"""The device, the precision that suits it, and the processes that share the work."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradientAccumulationPlugin, gather_object

from trueup.configs.errors import UserError
from trueup.configs.schema import Device, Precision
from trueup.stages.engine.processes import MEETING_PLACE, launched_processes

# How long a process waits for a silent one. The first may be saving a large model.
PATIENCE = timedelta(minutes=30)


def pick_device(wanted: Device) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted != "auto" and not present[wanted]:
        raise UserError(f"device={wanted}, but PyTorch finds no such device here. Use device=auto.")
    _keep_freed_memory()
    # PyTorch and oneDNN each keep CPU kernels for 1,024 shapes, which add up to most of a gigabyte.
    for name in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")
    return torch.device(next(name for name in present if present[name]) if wanted == "auto" else wanted)


def pick_dtype(wanted: Precision, device: torch.device, width: int) -> torch.dtype:
    """The type of matrix products. Trained weights, the residual stream and losses are always fp32."""
    if wanted != "auto":
        return torch.bfloat16 if wanted == "bf16" else torch.float32
    if device.type == "cuda":
        suited = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # Without these instructions bf16 is many times slower. In narrow models the casts eat the gain.
        features = torch.cpu.get_capabilities()
        suited = device.type == "cpu" and width >= 256 and bool(features.get("avx512_bf16"))
    return torch.bfloat16 if suited else torch.float32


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
            os.environ.get(MEETING_PLACE),
            PATIENCE,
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


def from_all[Item](own: Item) -> list[Item]:
    """Each process's value, the first's first. Every process gets them."""
    return list(gather_object([own]))


def spread[Item, Outcome](
    accelerator: Accelerator, work: Callable[[list[Item]], list[Outcome]], items: Sequence[Item]
) -> list[Outcome]:
    """Each process does `work` on a run of the items. All of them get all outcomes, in order."""
    rank, count = accelerator.process_index, accelerator.num_processes
    own = list(items[len(items) * rank // count : len(items) * (rank + 1) // count])
    return list(gather_object(work(own) if own else []))


def release_memory() -> None:
    """Give the system back what `_keep_freed_memory` holds on to, between phases that need other sizes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _keep_freed_memory() -> None:
    """By default glibc returns each large tensor to the system, and the next one faults in page by page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 1 << 26)  # M_MMAP_THRESHOLD
        mallopt(-1, (1 << 31) - 1)  # M_TRIM_THRESHOLD
