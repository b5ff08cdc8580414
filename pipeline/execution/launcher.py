"""`--processes N`: the same command again in N processes, which Accelerate then joins into one group.

torchrun would do, but it listens on every network interface, and leaves its workers running when it is
killed itself.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.stages.engine.runtime.process import LOST_PEER, RENDEZVOUS_VARIABLE, launched_processes
from trueup.stages.engine.runtime.signals import STOP_SIGNALS

GRACE_SECONDS = 10  # for the others to end by themselves, once one has failed
LOOPBACK = {"linux": "lo", "darwin": "lo0"}


def become(processes: int | None) -> None:
    """Return in each of that many processes. One that has to start them waits, and exits as they did."""
    launched = launched_processes()
    if RENDEZVOUS_VARIABLE in os.environ:
        threading.Thread(target=_end_with_launcher, daemon=True).start()
    if processes in (None, launched):
        return
    if "WORLD_SIZE" in os.environ:
        raise UserError(
            f"--processes {processes}, but the launcher started {launched}. Leave the option out."
        )
    assert processes
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(_supervise(processes, Path(scratch)))


def _supervise(processes: int, scratch: Path) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(cores // processes, 1)), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if loopback := LOOPBACK.get(sys.platform):
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    group = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes), "MASTER_ADDR": "127.0.0.1"}
    environment = defaults | dict(os.environ) | group | {RENDEZVOUS_VARIABLE: (scratch / "store").as_uri()}
    logs = [scratch / f"{rank}.log" for rank in range(processes)]
    with ExitStack() as stack:
        workers = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", "trueup.pipeline", *sys.argv[1:]],
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=stack.enter_context(log.open("wb")) if rank else None,
                stderr=subprocess.STDOUT if rank else None,
                start_new_session=True,  # so that Ctrl-C reaches them once, through this process
            )
            for rank, log in enumerate(logs)
        ]

        def forward(number: int, _: object) -> None:
            for worker in workers if os.name == "posix" else ():  # Windows tells the whole console
                worker.send_signal(number)

        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, forward))
        while not any(statuses := [worker.poll() for worker in workers]) and None in statuses:
            time.sleep(0.05)
        deadline = time.monotonic() + GRACE_SECONDS
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(max(deadline - time.monotonic(), 0))
        statuses = [worker.poll() for worker in workers]
        for worker in workers:
            worker.kill()
            worker.wait()
    return _report(statuses, logs)


def _report(statuses: list[int | None], logs: list[Path]) -> int:
    """The first process has spoken for itself. Another is heard if it is the one that knows the cause."""
    failed = [(rank, status) for rank, status in enumerate(statuses) if status]
    rank, status = min(failed, key=lambda own: own[1] == LOST_PEER, default=(0, 0))
    if rank:
        sys.stderr.write(logs[rank].read_text(encoding="utf-8", errors="replace"))
    if status < 0 and -status not in STOP_SIGNALS:
        print(
            f"Process {rank} was killed by signal {-status}. Run the same command to go on.", file=sys.stderr
        )
    return status if status >= 0 else 128 - status


def _end_with_launcher() -> None:
    os.read(0, 1)  # it writes nothing, so this returns when it is gone
    os._exit(LOST_PEER)
