"""Saving a stage's state as it goes, and finding it again. Every process calls each method together."""

import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError

from trueup.configs.errors import Interrupted
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.distributed import gather_from_ranks
from trueup.stages.engine.runtime.setbacks import Setback
from trueup.stages.engine.runtime.signals import deferred_signals
from trueup.stages.engine.runtime.state_files import read_state, write_state

# By file name, the states that this process writes. It is called on all of them.
States = Callable[[], dict[str, Any]]

KEPT = 2  # the newest, and one to fall back on if that is damaged


class Checkpoints:
    def __init__(
        self, work: Path, accelerator: Any, minutes: float, check_inputs: Callable[[], None] = lambda: None
    ) -> None:
        """`check_inputs` raises if an input was edited. It is called as the loop starts, and at each save."""
        self._check_inputs = check_inputs
        self._work, self._accelerator, self._interval = work, accelerator, 60 * minutes
        name = gather_from_ranks(
            getattr(checksums.newest_intact_checkpoint(work), "name", None) if self._is_main else None
        )[0]
        self.last: Path | None = work / name if name else None
        saved = json.loads((self.last / checksums.PROGRESS_FILE).read_bytes()) if self.last else {}
        self.step: int = saved.get("step", 0)
        self.finished: bool = saved.get("finished", False)  # only measuring and saving the result are left
        self.seconds: float = saved.get("seconds", 0.0)  # of work, over all attempts
        self._known: dict[str, Any] = saved.get("known", {})
        self._log: IO[str] | None = None

    def once[Value](self, name: str, compute: Callable[[], Value]) -> Value:
        """A value that JSON can hold, which a resumed stage does not compute again."""
        if name not in self._known:
            self._known[name] = compute()
        return self._known[name]

    def read(self, name: str) -> Any:
        """That state in the checkpoint, or None if there is none."""
        path = self.last and self.last / f"{name}.safetensors"
        return read_state(path) if path and path.is_file() else None

    @contextmanager
    def running(self, log: Path) -> Iterator[None]:
        """The time in which checkpoints are written. `log` is put back as the last one had it.

        The stage must have read all its data by now: later edits of it are taken to be harmless.
        """
        self._check_inputs()
        if self._is_main and self.last:
            shutil.copyfile(self.last / log.name, log)
        opened = (
            log.open("a" if self.last else "w", encoding="utf-8", newline="\n") if self._is_main else None
        )
        with opened or nullcontext() as self._log, deferred_signals() as self._signals:
            self._saved_at = self._counted_at = time.perf_counter()
            yield
        if self._signals:  # it came during the last save
            raise Interrupted(self._signals[0], self.step)

    def write(self, *records: dict[str, Any]) -> None:
        if self._log:
            self._log.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
            self._log.flush()

    def clock(self) -> float:
        now = time.perf_counter()
        self.seconds, self._counted_at = self.seconds + now - self._counted_at, now
        return round(self.seconds, 3)

    def reached(self, step: int, states: States) -> None:
        """At a point from which the work can go on: save if it is time, and stop if any process was told."""
        due = time.perf_counter() - self._saved_at >= self._interval
        votes = [due, max(self._signals, default=0)]
        if self._accelerator.num_processes > 1:
            shared = torch.tensor([votes], dtype=torch.int64, device=self._accelerator.device)
            votes = self._accelerator.gather(shared).amax(0).tolist()
        if any(votes):
            self.save(step, states)
        if votes[1]:
            raise Interrupted(votes[1], step)

    def save(self, step: int, states: States, *, finished: bool = False) -> None:
        """Write a checkpoint, which appears by a rename, whole or not at all."""
        target, draft = self._work / f"checkpoint-{step:08}{'-final' * finished}", self._work / "draft"
        if target == self.last:
            return
        self.clock()
        own = states()
        self._check_inputs()

        def prepare() -> None:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()

        def write() -> None:
            for name, state in own.items():
                write_state(state, draft / f"{name}.safetensors")

        def publish() -> None:
            assert self._log
            shutil.copyfile(self._log.name, draft / Path(self._log.name).name)
            progress = {"step": step, "finished": finished, "seconds": self.seconds, "known": self._known}
            (draft / checksums.PROGRESS_FILE).write_text(json.dumps(progress), encoding="utf-8")
            checksums.write_checksums(draft)
            draft.rename(target)
            checksums.sync_to_disk(self._work)
            for old in checksums.checkpoints_in(self._work)[:-KEPT]:
                shutil.rmtree(old.rename(draft))  # renamed first, so that no half of one is left

        for act in (prepare, write, publish):
            failure = None
            try:
                if self._is_main or act is write:
                    act()
            except (OSError, SafetensorError) as error:
                failure = getattr(error, "strerror", None) or str(error)
            if failure := next(filter(None, gather_from_ranks(failure)), None):
                shutil.rmtree(draft, ignore_errors=True)
                raise Setback(
                    f"Cannot write a checkpoint in {self._work} ({failure}). {self.whereabouts()} "
                    "Make room, with 'trueup clean' for one, and run the same command again."
                )
        self.last, self.step, self.finished = target, step, finished
        self._saved_at = time.perf_counter()

    def whereabouts(self) -> str:
        if not self.last:
            return "No checkpoint had been written yet."
        return f"The last good state, of step {self.step:,}, is in {self.last}."

    @property
    def _is_main(self) -> bool:
        return bool(self._accelerator.is_main_process)
