"""Leaving the random generators and loggers of a program that calls trueup as they were.

The stages seed the global generators, which only suits a process that runs nothing but trueup.
Nothing here imports a library that is not loaded yet, so a run that skips every stage stays quick.
"""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

lazy import numpy as np
lazy import torch


@contextmanager
def preserving_caller_state() -> Iterator[None]:
    """Afterwards, a library that was loaded is as it was, and any other is as if it were freshly imported."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        _preserve_numpy_generator(restore)
        _preserve_torch_generators(restore)
        _preserve_log_levels(restore)
        yield


def _is_loaded(module: str) -> bool:
    return sys.modules.get(module) is not None


def _preserve_log_levels(restore: ExitStack) -> None:
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            restore.callback(logger.setLevel, logger.level)


def _preserve_numpy_generator(restore: ExitStack) -> None:
    if _is_loaded("numpy"):
        restore.callback(np.random.set_state, np.random.get_state())
    else:
        restore.callback(_reseed_numpy)


def _reseed_numpy() -> None:
    if _is_loaded("numpy"):
        np.random.seed()


def _preserve_torch_generators(restore: ExitStack) -> None:
    if not _is_loaded("torch"):
        restore.callback(_reseed_torch)
        return
    restore.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    else:
        # Reading the state would start CUDA. It has drawn nothing yet, so its seed is all of its state.
        restore.callback(torch.cuda.manual_seed_all, torch.initial_seed())
    if torch.backends.mps.is_available():
        restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())


def _reseed_torch() -> None:
    if _is_loaded("torch"):
        torch.seed()
