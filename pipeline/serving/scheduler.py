"""One thread that owns the models. Requests join its samplers midway, so that they share each step."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from trueup.configs.errors import UserError
from trueup.pipeline.run.models import Model, open_policy
from trueup.stages.engine.generation.detokenizer import IncrementalDetokenizer
from trueup.stages.engine.generation.sampler import Completion, Request, Sampler
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.device import release_memory

MAX_ANSWERS = 256  # being written or waiting


class Busy(UserError):
    """The queue is full."""


@dataclass(frozen=True)
class Piece:
    index: int  # of the answer
    text: str
    ending: str | None  # on its last piece: "stop" or "length"


@dataclass
class Generation:
    """The answers to some requests. Only the engine's thread writes to its replies."""

    stops: Sequence[str]
    rows: dict[int, tuple[Completion, IncrementalDetokenizer]] = field(
        default_factory=dict
    )  # those still being written
    requests: Sequence[Request] = ()
    written: int = 0  # tokens of the finished ones
    abandoned: bool = False
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    news: asyncio.Queue[Piece | Exception] = field(default_factory=asyncio.Queue)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        left = len(self.requests)
        while left:
            if isinstance(piece := await self.news.get(), Exception):
                raise piece
            left -= bool(piece.ending)
            yield piece

    async def whole(self) -> list[Piece]:
        pieces = [piece async for piece in self]
        by_answer = ([own for own in pieces if own.index == index] for index in range(len(self.requests)))
        return [
            Piece(own[0].index, "".join(piece.text for piece in own), own[-1].ending) for own in by_answer
        ]

    def tell(self, news: Piece | Exception) -> None:
        if not self.abandoned:
            self.loop.call_soon_threadsafe(self.news.put_nowait, news)


class Scheduler:
    def __init__(self) -> None:
        self.answers = 0
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._loaded: dict[str, tuple[str, Any]] = {}
        self._active: dict[Sampler, list[Generation]] = {}
        threading.Thread(target=self._work, daemon=True).start()

    async def call[Value](self, task: Callable[[], Value]) -> Value:
        """Run it between two steps. Tokenizers and models are not safe in two threads at once."""
        result: Future[Value] = Future()
        self._tasks.put((task, result))
        return await asyncio.wrap_future(result)

    def loaded[Value](self, model: Model, load: Callable[[], Value]) -> Value:
        """In a task: the model as `load` gave it, or anew if a run has replaced it."""
        if self._loaded.get(model.name, ("",))[0] != model.fingerprint:
            self._loaded.pop(model.name, None)
            self._loaded[model.name] = (model.fingerprint, load())
        return self._loaded[model.name][1]

    def sampler(self, model: Model) -> Sampler:
        return self.loaded(model, lambda: Sampler(open_policy(model.folder)))

    @asynccontextmanager
    async def room_for(self, count: int) -> AsyncIterator[None]:
        if self.answers + count > MAX_ANSWERS:
            raise Busy(
                f"The queue is full, at {self.answers} of {MAX_ANSWERS} answers. Try again in a moment."
            )
        self.answers += count
        try:
            yield
        finally:
            self.answers -= count

    @asynccontextmanager
    async def generating(
        self,
        model: Model,
        count: int,
        requests: Callable[[Network], list[Request]],
        stops: Sequence[str] = (),
        *,
        plain_text: bool = False,
    ) -> AsyncIterator[Generation]:
        """`count` answers. Whatever is unfinished when the block is left is given up."""
        generation = Generation(stops)

        def begin() -> None:
            sampler = self.sampler(model)
            generation.requests = requests(sampler.network)
            for index, request in enumerate(generation.requests):
                pieces = IncrementalDetokenizer(sampler.network.codec, stops, plain_text=plain_text)
                generation.rows[index] = (sampler.submit(request), pieces)
            self._active.setdefault(sampler, []).append(generation)

        async with self.room_for(count):
            try:
                await self.call(begin)
                yield generation
            finally:
                generation.abandoned = True

    def _work(self) -> None:
        while True:
            # Only those that are here now, or a stream of newcomers would keep everyone waiting.
            for _ in range(self._tasks.qsize() if self._active else 1):
                task, result = self._tasks.get()
                if result.set_running_or_notify_cancel():
                    try:
                        result.set_result(task())
                    except Exception as error:
                        result.set_exception(error)
            for sampler, generations in list(self._active.items()):
                try:
                    sampler.step()
                    generations[:] = filter(_goes_on, generations)
                except Exception as error:  # such as too little memory; the next request gets a clean start
                    logging.exception("Generation failed")
                    while generations:
                        generations.pop().tell(error)
                if not generations:
                    del self._active[sampler]
                    sampler.reset()
                    release_memory()


def _goes_on(generation: Generation) -> bool:
    """Pass on what the last step wrote."""
    for index, (reply, pieces) in list(generation.rows.items()):
        text, ending = pieces.add(reply.tokens[len(pieces.tokens) :]), None
        reply.cancelled = pieces.stopped or generation.abandoned
        if reply.done:
            text += pieces.finish()
            ending = "stop" if reply.stopped or pieces.stopped else "length"
            generation.written += len(pieces.tokens)
            del generation.rows[index]
        if text or ending:
            generation.tell(Piece(index, text, ending))
    return bool(generation.rows)
