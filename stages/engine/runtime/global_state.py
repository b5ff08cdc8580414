"""Process-wide state that a run changes and must put back for a program that calls trueup as a library."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

lazy import numpy as np
lazy import torch
lazy import transformers


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide the warnings and progress bars of transformers within the block, or the decorated function.

    They would break up trueup's own progress bars, and trueup checks for missing weights itself.
    """
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    # `disable_progress_bar` would also reset the hub client's settings, which cannot all be read back.
    tqdm_hook = transformers.logging.set_tqdm_hook(_disabled_progress_bar)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(tqdm_hook)
        transformers.logging.set_verbosity(verbosity)


def _disabled_progress_bar(tqdm: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return tqdm(*args, **kwargs | {"disable": True})


@contextmanager
def preserved_random_state() -> Iterator[None]:
    """Restore the global random generators of Python, NumPy and torch after the block.

    It never imports torch itself, so that a run with nothing to train stays quick.
    """
    with ExitStack() as on_exit:
        on_exit.callback(random.setstate, random.getstate())
        on_exit.callback(np.random.set_state, np.random.get_state())
        if "torch" in sys.modules:
            on_exit.enter_context(_preserved_torch_generators())
        else:
            on_exit.callback(_reseed_torch_if_imported)
        yield


@contextmanager
def _preserved_torch_generators() -> Iterator[None]:
    seed = torch.initial_seed()
    cpu_state = torch.get_rng_state()
    # Reading CUDA's state would initialise it. Until it is initialised it has drawn nothing, so the seed
    # is all that there is to restore.
    cuda_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    mps_state = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    try:
        yield
    finally:
        torch.manual_seed(seed)
        torch.set_rng_state(cpu_state)
        torch.cuda.set_rng_state_all(cuda_states)
        if mps_state is not None:
            torch.mps.set_rng_state(mps_state)


def _reseed_torch_if_imported() -> None:
    """A caller who imports torch later expects a random seed, and would otherwise get the recipe's."""
    if "torch" in sys.modules:
        torch.seed()
