"""`--processes N`: running the same command in N processes, which Accelerate joins into one group.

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
from trueup.stages.engine.runtime.process import LOST_PEER, RENDEZVOUS_VARIABLE, launched_world_size
from trueup.stages.engine.runtime.signals import STOP_SIGNALS

GRACE_SECONDS = 10  # how long the other workers get to exit by themselves once one has failed
LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}


def launch_processes(processes: int | None) -> None:
    """Start that many workers, wait for them, and exit with their status.

    It returns instead if no workers are needed, or if this process is one of them.
    """
    launched = launched_world_size()
    if RENDEZVOUS_VARIABLE in os.environ:
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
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
    """Run the workers to their end, and return the exit status. Only rank 0 writes to the terminal."""
    environment = _worker_environment(processes, scratch)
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

        def forward(signal_number: int, _: object) -> None:
            if os.name == "posix":  # Windows signals every process of the console by itself
                for worker in workers:
                    worker.send_signal(signal_number)

        for signal_number in STOP_SIGNALS:
            previous_handler = signal.signal(signal_number, forward)
            stack.callback(signal.signal, signal_number, previous_handler)
        statuses = _wait_for(workers)
    return _report_failure(statuses, logs)


def _worker_environment(processes: int, scratch: Path) -> dict[str, str]:
    cores = os.process_cpu_count() or 1
    defaults = {"OMP_NUM_THREADS": str(max(cores // processes, 1)), "TORCH_CPP_LOG_LEVEL": "ERROR"}
    if loopback := LOOPBACK_INTERFACES.get(sys.platform):
        defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    group = {
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "MASTER_ADDR": "127.0.0.1",
        RENDEZVOUS_VARIABLE: (scratch / "store").as_uri(),
    }
    return defaults | dict(os.environ) | group


def _wait_for(workers: list[subprocess.Popen[bytes]]) -> list[int | None]:
    """Wait until all have finished or one has failed. A worker that then has to be killed has no status."""
    while True:
        statuses = [worker.poll() for worker in workers]
        if any(statuses) or None not in statuses:
            break
        time.sleep(0.05)
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.wait(max(deadline - time.monotonic(), 0))
    statuses = [worker.poll() for worker in workers]
    for worker in workers:
        worker.kill()
        worker.wait()
    return statuses


def _report_failure(statuses: list[int | None], logs: list[Path]) -> int:
    """Show the output of the worker that failed first, unless that is rank 0. Returns the exit status."""
    failures = [(rank, status) for rank, status in enumerate(statuses) if status]
    if not failures:
        return 0
    # A worker that only lost its peer does not know the cause.
    causes = [(rank, status) for rank, status in failures if status != LOST_PEER]
    rank, status = (causes or failures)[0]
    if rank:
        sys.stderr.write(logs[rank].read_text(encoding="utf-8", errors="replace"))
    if status < 0 and -status not in STOP_SIGNALS:
        print(
            f"Process {rank} was killed by signal {-status}. Run the same command to go on.", file=sys.stderr
        )
    return status if status >= 0 else 128 - status


def _exit_with_launcher() -> None:
    os.read(0, 1)  # the launcher never writes to the pipe, so this returns only when it is gone
    os._exit(LOST_PEER)
