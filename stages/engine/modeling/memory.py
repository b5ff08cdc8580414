"""Going on with smaller pieces of work when the device runs out of memory."""

from collections.abc import Callable

import torch

from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import say

SMALLEST_SHARE = 1 / 256


def retry_on_oom[Outcome](
    network: Network, attempt: Callable[[], Outcome], undo: Callable[[], None] = lambda: None
) -> Outcome:
    """Call `attempt` until it fits, halving the network's budgets for good after each failure."""
    while True:
        try:
            return attempt()
        except torch.OutOfMemoryError:
            if network.allowance.share <= SMALLEST_SHARE:
                raise
        # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
        undo()
        network.allowance.share /= 2
        say(f"  Out of memory; going on with {network.token_budget:,} tokens in each forward.")
