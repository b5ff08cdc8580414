"""This process's rank and world size, from the environment variables that its launcher set."""

import os

from trueup.configs.errors import UserError

# `--processes` puts torch.distributed's `init_method` here. Other launchers set a host and a port instead.
RENDEZVOUS_VARIABLE = "TRUEUP_MEETING_PLACE"
LOST_PEER = 75  # The exit status of a process that stops because another rank has died.


def is_main_process() -> bool:
    """Whether this is rank 0, or the only process."""
    return os.environ.get("RANK", "0") == "0"


def lost_a_peer(error: BaseException) -> bool:
    """Whether an error means that another rank has died. Gloo reports that as a plain RuntimeError."""
    from_process_group = type(error).__module__ == "torch.distributed" or "gloo/transport" in str(error)
    return "WORLD_SIZE" in os.environ and from_process_group


def launched_world_size() -> int:
    """The world size. Raises if `accelerate launch` was set up in a way that trueup cannot follow."""
    for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        if os.environ.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise UserError(
                f"Accelerate is set up for {plugin}. Launch without it, and set zero=2 or zero=3."
            )
    # Accelerate may start one process despite --num_processes. These two variables are the only sign of it.
    if "WORLD_SIZE" not in os.environ and {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys():
        raise UserError(
            "accelerate launch was asked for several processes, and started one. "
            "Add --multi_gpu, also for CPUs, or use trueup's --processes."
        )
    return int(os.environ.get("WORLD_SIZE", "1"))
