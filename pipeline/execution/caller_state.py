"""Leaving the random generators and loggers of a program that calls trueup as they were.

The stages seed the global generators and silence transformers, which only suits a process of trueup's own.
Nothing here imports a library that is not loaded yet, so a run that skips every stage stays quick.
"""

import logging
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

lazy import numpy as np
lazy import torch
lazy from huggingface_hub import utils as hub_utils
lazy from transformers import logging as transformers_logging


@contextmanager
def preserving_caller_state() -> Iterator[None]:
    """Afterwards, a library that was loaded is as it was, and any other is as if it were freshly imported."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        _preserve_numpy_generator(restore)
        _preserve_torch_generators(restore)
        _preserve_transformers_output(restore)
        _preserve_log_levels(restore)
        if _is_loaded("transformers"):
            transformers_logging.set_verbosity_error()
            transformers_logging.disable_progress_bar()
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


def _preserve_transformers_output(restore: ExitStack) -> None:
    """Turning off the progress bars of transformers also turns off those of the hub."""
    if _is_loaded("huggingface_hub"):
        restore.callback(_show_hub_bars, not hub_utils.are_progress_bars_disabled())
    if _is_loaded("transformers"):
        restore.callback(_show_transformers_bars, transformers_logging.is_progress_bar_enabled())
    else:
        restore.callback(_reset_transformers_output)


def _reset_transformers_output() -> None:
    if _is_loaded("transformers"):
        transformers_logging.set_verbosity_warning()
        transformers_logging.enable_progress_bar()


def _show_hub_bars(shown: bool) -> None:
    if shown:
        hub_utils.enable_progress_bars()
    else:
        hub_utils.disable_progress_bars()


def _show_transformers_bars(shown: bool) -> None:
    if shown:
        transformers_logging.enable_progress_bar()
    else:
        transformers_logging.disable_progress_bar()
