"""What a launcher has told this process, through its environment."""

import os

from trueup.configs.errors import UserError

RENDEZVOUS_VARIABLE = "TRUEUP_MEETING_PLACE"  # set by --processes; other launchers name a host and a port
LOST_PEER = 75  # the exit status of a process that ends because another has


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def lost_a_peer(error: BaseException) -> bool:
    """Gloo reports that as a plain RuntimeError."""
    from_group = type(error).__module__ == "torch.distributed" or "gloo/transport" in str(error)
    return "WORLD_SIZE" in os.environ and from_group


def launched_processes() -> int:
    environment = os.environ
    for plugin in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        if environment.get(f"ACCELERATE_USE_{plugin}", "").lower() == "true":
            raise UserError(
                f"Accelerate is set up for {plugin}. Launch without it, and set zero=2 or zero=3."
            )
    # These two are all that is left of --num_processes when Accelerate decides to start one.
    if "WORLD_SIZE" not in environment and {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= environment.keys():
        raise UserError(
            "accelerate launch was asked for several processes, and started one. "
            "Add --multi_gpu, also for CPUs, or use trueup's --processes."
        )
    return int(environment.get("WORLD_SIZE", "1"))
