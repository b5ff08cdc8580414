"""Saving a stage's state while it runs, and loading it to resume."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

lazy import torch
lazy from safetensors import SafetensorError

from trueup.configs.errors import Interrupted
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.setbacks import Setback
from trueup.stages.engine.runtime.signals import deferred_signals
lazy from trueup.stages.engine.runtime.distributed import gather_from_ranks
lazy from trueup.stages.engine.runtime.state_files import read_state, write_state

# Returns the states that this process writes into a checkpoint, by file name. It is called on every process.
type GetStates = Callable[[], dict[str, Any]]

CHECKPOINTS_KEPT = 2  # the newest, and one to fall back on if the newest is damaged


class Checkpoints:
    """The checkpoints and the log of one stage. All processes must call each method together."""

    def __init__(
        self, work: Path, accelerator: Any, minutes: float, check_inputs: Callable[[], None] = lambda: None
    ) -> None:
        """Find the newest intact checkpoint in the folder `work`.

        Args:
            minutes: The time between checkpoints.
            check_inputs: Raises if one of the stage's inputs was edited. It is called when the loop starts,
                and before each save.
        """
        self._work = work
        self._draft = work / "draft"
        self._accelerator = accelerator
        self._interval_seconds = 60 * minutes
        self._check_inputs = check_inputs
        self._log: IO[str] | None = None

        self.last: Path | None = self._find_newest()
        saved = json.loads((self.last / checksums.PROGRESS_FILE).read_bytes()) if self.last else {}
        self.step: int = saved.get("step", 0)
        self.finished: bool = saved.get("finished", False)  # only evaluating and saving the model are left
        self.seconds: float = saved.get("seconds", 0.0)  # spent in the loop, over all attempts
        self._computed_once: dict[str, Any] = saved.get("known", {})

    def once[Value](self, name: str, compute: Callable[[], Value]) -> Value:
        """Compute a value and keep it in checkpoints, so that a resumed stage reads it back instead.

        The value must be one that JSON can hold.
        """
        if name not in self._computed_once:
            self._computed_once[name] = compute()
        return self._computed_once[name]

    def read(self, name: str) -> Any:
        """The state of that name in the last checkpoint, or None if there is none."""
        if not self.last:
            return None
        path = self.last / f"{name}.safetensors"
        return read_state(path) if path.is_file() else None

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        """Open the log, start the clock, and hold back Ctrl-C and SIGTERM until a checkpoint can be saved.

        The log is reset to the last checkpoint's copy. The stage must have read all its data by now,
        because later edits of the data are taken to be harmless.
        """
        self._check_inputs()
        with ExitStack() as stack:
            if self._is_main:
                if self.last:
                    shutil.copyfile(self.last / log.name, log)
                mode = "a" if self.last else "w"
                self._log = stack.enter_context(log.open(mode, encoding="utf-8", newline="\n"))
            self._signals = stack.enter_context(deferred_signals())
            self._saved_at = self._clocked_at = time.perf_counter()
            yield
        if self._signals:  # The signal came during the last save.
            raise Interrupted(self._signals[0], self.step)

    def write(self, *records: dict[str, Any]) -> None:
        """Append lines to the log. Only the main process writes."""
        if self._log:
            self._log.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            self._log.flush()

    def update_clock(self) -> float:
        """Add the time since the last call to `seconds`, and return the total."""
        now = time.perf_counter()
        self.seconds += now - self._clocked_at
        self._clocked_at = now
        return round(self.seconds, 3)

    def reached(self, step: int, get_states: GetStates) -> None:
        """Mark a point from which the stage could resume, and save a checkpoint there if one is due.

        If any process has received a signal, all of them save and raise `Interrupted`.
        """
        is_due = time.perf_counter() - self._saved_at >= self._interval_seconds
        signal = max(self._signals, default=0)
        if self._accelerator.num_processes > 1:
            votes = torch.tensor([[is_due, signal]], dtype=torch.int64, device=self._accelerator.device)
            is_due, signal = self._accelerator.gather(votes).amax(0).tolist()
        if is_due or signal:
            self.save(step, get_states)
        if signal:
            raise Interrupted(signal, step)

    def save(self, step: int, get_states: GetStates, *, finished: bool = False) -> None:
        """Write a checkpoint. It appears by a rename, so it is there either whole or not at all."""
        suffix = "-final" if finished else ""
        target = self._work / f"checkpoint-{step:08}{suffix}"
        if target == self.last:
            return
        self.update_clock()
        states = get_states()
        self._check_inputs()

        with self._failing_together():
            if self._is_main:
                shutil.rmtree(self._draft, ignore_errors=True)
                self._draft.mkdir()
        with self._failing_together():
            for name, state in states.items():
                write_state(state, self._draft / f"{name}.safetensors")
        with self._failing_together():
            if self._is_main:
                self._publish_draft(target, step, finished)
                self._delete_old_checkpoints()

        self.last = target
        self.step = step
        self.finished = finished
        self._saved_at = time.perf_counter()

    def describe_last(self) -> str:
        """A sentence for an error message, which says where the last checkpoint is."""
        if not self.last:
            return "No checkpoint had been written yet."
        return f"The last good state, of step {self.step:,}, is in {self.last}."

    @property
    def _is_main(self) -> bool:
        return bool(self._accelerator.is_main_process)

    def _find_newest(self) -> Path | None:
        """Only the main process verifies the checksums. The others take its choice."""
        newest = checksums.newest_intact_checkpoint(self._work) if self._is_main else None
        name = gather_from_ranks(newest.name if newest else None)[0]
        return self._work / name if name else None

    @contextmanager
    def _failing_together(self) -> Iterator[None]:
        """Wait for all processes at the end of the block, and raise in all if any could not write."""
        failure = None
        try:
            yield
        except (OSError, SafetensorError) as error:
            failure = getattr(error, "strerror", None) or str(error)
        failures = [message for message in gather_from_ranks(failure) if message]
        if failures:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise Setback(
                f"Cannot write a checkpoint in {self._work} ({failures[0]}). {self.describe_last()} "
                "Make room, with 'trueup clean' for one, and run the same command again."
            )

    def _publish_draft(self, target: Path, step: int, finished: bool) -> None:
        assert self._log
        log = Path(self._log.name)
        shutil.copyfile(log, self._draft / log.name)
        progress = {"step": step, "finished": finished, "seconds": self.seconds, "known": self._computed_once}
        (self._draft / checksums.PROGRESS_FILE).write_text(json.dumps(progress), encoding="utf-8")
        checksums.write_checksums(self._draft)
        self._draft.rename(target)
        checksums.sync_to_disk(self._work)

    def _delete_old_checkpoints(self) -> None:
        for old in checksums.checkpoints_in(self._work)[:-CHECKPOINTS_KEPT]:
            # Renaming it first means that a crash cannot leave half a checkpoint under a checkpoint's name.
            shutil.rmtree(old.rename(self._draft))
