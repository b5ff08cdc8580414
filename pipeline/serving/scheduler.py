"""Continuous batching for the server: requests join a running batch, and share each decoding step.

One worker thread owns all models and tokenizers, because they are not safe to use from two threads at once.
The event loop hands it tasks, and gets the generated text back through asyncio queues.
"""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any, Literal

from trueup.configs.errors import UserError
from trueup.pipeline.run.models import Model, open_policy
from trueup.stages.engine.generation.detokenizer import IncrementalDetokenizer
from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.device import release_memory

MAX_ANSWERS = 256  # This limits the answers that are being sampled, scored or queued at one time.

FinishReason = Literal["stop", "length"]


class QueueFull(UserError):
    """Accepting a request would exceed `MAX_ANSWERS`."""


@dataclass(frozen=True)
class Chunk:
    """New text of one answer. Only an answer's last chunk has a finish reason."""

    index: int  # This is the answer's position among the generation's requests.
    text: str
    finish_reason: FinishReason | None = None


class Generation:
    """The answers to one client's requests. The event loop iterates over it to get their chunks.

    `start`, `publish_new_text` and `publish` run in the worker thread.
    """

    def __init__(self) -> None:
        self.requests: Sequence[Request] = ()
        self.completion_tokens = 0  # This counts the tokens of the finished answers.
        self.abandoned = False
        self._unfinished: dict[int, tuple[Completion, IncrementalDetokenizer]] = {}
        self._loop = asyncio.get_running_loop()
        self._outbox: asyncio.Queue[Chunk | Exception] = asyncio.Queue()

    @property
    def done(self) -> bool:
        return not self._unfinished

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        remaining = len(self.requests)
        while remaining:
            chunk = await self._outbox.get()
            if isinstance(chunk, Exception):
                raise chunk
            if chunk.finish_reason:
                remaining -= 1
            yield chunk

    async def collect(self) -> list[Chunk]:
        """Wait for all the answers, and return each as a single chunk, in the order of the requests."""
        texts = [""] * len(self.requests)
        answers = []
        async for chunk in self:
            texts[chunk.index] += chunk.text
            if chunk.finish_reason:
                answers.append(Chunk(chunk.index, texts[chunk.index], chunk.finish_reason))
        return sorted(answers, key=lambda answer: answer.index)

    def start(
        self, sampler: Sampler, requests: list[Request], stops: Sequence[str], plain_text: bool
    ) -> None:
        self.requests = requests
        for index, request in enumerate(requests):
            detokenizer = IncrementalDetokenizer(sampler.network.codec, stops, plain_text=plain_text)
            self._unfinished[index] = (sampler.submit(request), detokenizer)

    def publish_new_text(self) -> None:
        """Publish what the last step sampled. Cancel the answers that hit a stop string or are abandoned."""
        for index, (completion, detokenizer) in list(self._unfinished.items()):
            new_tokens = completion.tokens[len(detokenizer.tokens) :]
            text = detokenizer.add(new_tokens)
            completion.cancelled = detokenizer.stopped or self.abandoned
            if completion.done:
                text += detokenizer.finish()
                self.completion_tokens += len(detokenizer.tokens)
                del self._unfinished[index]
                self.publish(
                    Chunk(index, text, "stop" if completion.stopped or detokenizer.stopped else "length")
                )
            elif text:
                self.publish(Chunk(index, text))

    def publish(self, event: Chunk | Exception) -> None:
        if not self.abandoned:
            self._loop.call_soon_threadsafe(self._outbox.put_nowait, event)


class Scheduler:
    def __init__(self) -> None:
        self._reserved_answers = 0
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._loaded: dict[str, tuple[str, Any]] = {}  # A model's name maps to its fingerprint and itself.
        self._active: dict[Sampler, list[Generation]] = {}
        threading.Thread(target=self._run_worker, daemon=True).start()

    async def run_in_worker[Value](self, task: Callable[[], Value]) -> Value:
        """Run a task in the worker thread, between two decoding steps."""
        result: Future[Value] = Future()
        self._tasks.put((task, result))
        return await asyncio.wrap_future(result)

    def load_cached[Value](self, model: Model, load: Callable[[], Value]) -> Value:
        """In the worker, call `load` on a model's first use, and again when a rerun has replaced it."""
        fingerprint = self._loaded[model.name][0] if model.name in self._loaded else None
        if fingerprint != model.fingerprint:
            self._loaded.pop(model.name, None)  # The old model is freed before the new one is loaded.
            self._loaded[model.name] = (model.fingerprint, load())
        return self._loaded[model.name][1]

    def load_sampler(self, model: Model) -> Sampler:
        return self.load_cached(model, lambda: Sampler(open_policy(model.folder)))

    @contextmanager
    def reserving(self, count: int) -> Iterator[None]:
        """Hold `count` places in the queue for the length of the block, or raise `QueueFull`."""
        if self._reserved_answers + count > MAX_ANSWERS:
            raise QueueFull(
                f"The queue is full, at {self._reserved_answers} of {MAX_ANSWERS} answers. "
                "Try again in a moment."
            )
        self._reserved_answers += count
        try:
            yield
        finally:
            self._reserved_answers -= count

    @asynccontextmanager
    async def generating(
        self,
        model: Model,
        count: int,
        make_requests: Callable[[Network], list[Request]],
        stops: Sequence[str] = (),
        *,
        plain_text: bool = False,
    ) -> AsyncIterator[Generation]:
        """Sample answers from a model. Those that are unfinished when the block ends are cancelled.

        Args:
            count: The number of requests that `make_requests` will return.
            make_requests: It runs in the worker thread, so it may use the model's tokenizer.
            stops: Strings that end an answer.
            plain_text: Whether to decode the answers as continuations of text, and not as chat turns.
        """
        generation = Generation()

        def start() -> None:
            sampler = self.load_sampler(model)
            generation.start(sampler, make_requests(sampler.network), stops, plain_text)
            self._active.setdefault(sampler, []).append(generation)

        with self.reserving(count):
            try:
                await self.run_in_worker(start)
                yield generation
            finally:
                generation.abandoned = True

    def _run_worker(self) -> None:
        while True:
            # With nothing to decode, the worker blocks until a task comes. Otherwise it takes only the tasks
            # that are already waiting, so that a stream of new requests cannot stall the running ones.
            task_count = self._tasks.qsize() if self._active else 1
            for _ in range(task_count):
                self._run_next_task()
            for sampler in list(self._active):
                self._step(sampler)

    def _run_next_task(self) -> None:
        task, result = self._tasks.get()
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(task())
            except Exception as error:
                result.set_exception(error)

    def _step(self, sampler: Sampler) -> None:
        """Run one decoding step of a model, and free its KV cache if no generation needs it any more."""
        generations = self._active[sampler]
        try:
            sampler.step()
            for generation in generations:
                generation.publish_new_text()
            generations[:] = [generation for generation in generations if not generation.done]
        except Exception as error:
            # Memory may have run out, for example. These requests fail, and the next gets a clean start.
            logging.exception("Generation failed")
            for generation in generations:
                generation.publish(error)
            generations.clear()
        if not generations:
            del self._active[sampler]
            sampler.reset()
            release_memory()
