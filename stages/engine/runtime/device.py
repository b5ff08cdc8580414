"""The device, the precision that suits it, and its memory."""

import ctypes
import os
import platform

import torch

from trueup.configs.errors import UserError
from trueup.configs.schema import Device, Precision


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
