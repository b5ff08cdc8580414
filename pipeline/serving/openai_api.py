"""The OpenAI-compatible routes, and one that scores with the reward model."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi import Request as Call
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from trueup.configs.errors import UserError
from trueup.configs.scorers import terms_of
from trueup.data.chat.codec import ChatCodec
from trueup.data.tokenizer import start_of_text
from trueup.data.types import Tokens
from trueup.pipeline.run.models import Model
from trueup.pipeline.serving.errors import ApiError, refusal
from trueup.pipeline.serving.protocol import ChatBody, CompletionBody, Sampling, ScoreBody, turns_of
from trueup.pipeline.serving.registry import ModelRegistry
from trueup.pipeline.serving.scheduler import Busy, Generation, Piece, Scheduler
from trueup.stages.engine.generation.sampler import Request
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.scorers.base import Group, open_scorer

DEFAULT_MAX_TOKENS = 1024


def new_api(catalogue: ModelRegistry, engine: Scheduler) -> FastAPI:
    # FastAPI's own pages of documentation load their scripts from the internet.
    api = FastAPI(openapi_url=None)
    for kind in (UserError, HTTPException, RequestValidationError, Exception):
        api.add_exception_handler(kind, _as_refusal)

    def named(name: str) -> Model:
        if name not in (models := catalogue.models()):
            raise ApiError(
                404, f"There is no model '{name[:80]}'. Use {', '.join(models)}.", "model_not_found", "model"
            )
        return models[name]

    def described(model: Model) -> dict[str, Any]:
        created = int(Path(model.source).stat().st_mtime) if Path(model.source).exists() else 0
        return {"id": model.name, "object": "model", "created": created, "owned_by": "trueup"}

    @api.get("/models")
    async def models() -> Any:
        return {
            "object": "list",
            "data": [described(model) for model in reversed(catalogue.models().values())],
        }

    @api.get("/models/{name:path}")
    async def model(name: str) -> Any:
        return described(named(name))

    @api.post("/chat/completions")
    async def chat(body: ChatBody, call: Call) -> Response:
        turns = turns_of(body.messages)
        return await _answer(
            engine, named(body.model), body, call, 1, lambda codec: [codec.encode_prompt(turns)]
        )

    @api.post("/completions")
    async def complete(body: CompletionBody, call: Call) -> Response:
        def encode(codec: ChatCodec) -> list[Tokens]:
            # As in pretraining. The caller writes the whole text here, special tokens too.
            words, start = codec.tokenizer, start_of_text(codec.tokenizer)
            texts = words(body.prompt, add_special_tokens=False, verbose=False)["input_ids"]
            return [np.array((start + ids) or [words.eos_token_id], np.int32) for ids in texts]

        return await _answer(engine, named(body.model), body, call, len(body.prompt), encode)

    @api.post("/score")
    async def score(body: ScoreBody) -> Any:
        if not (reward := catalogue.reward()):
            raise ApiError(404, "There is no reward model here. Serve a run that has one.", "model_not_found")
        groups = [Group([turns_of(messages)]) for messages in body.conversations]

        def scores() -> list[list[float]]:
            return engine.loaded(reward, lambda: open_scorer(terms_of(str(reward.folder))))(groups)

        async with engine.room_for(len(groups)):
            return {
                "object": "scores",
                "model": "reward",
                "scores": [own for (own,) in await engine.call(scores)],
            }

    return api


async def _answer(
    engine: Scheduler,
    model: Model,
    body: Sampling,
    call: Call,
    prompts: int,
    encode: Callable[[ChatCodec], list[Tokens]],
) -> Response:
    chats, seed = isinstance(body, ChatBody), secrets.randbits(63) if body.seed is None else body.seed

    def requests(network: Network) -> list[Request]:
        made, wanted = [], body.max_completion_tokens or body.max_tokens
        for ids in encode(network.codec):
            room = network.max_positions - len(ids)
            if not len(ids):
                raise ApiError(400, "The messages have no text to continue.", param="messages")
            if room < (wanted or 1):
                message = f"{len(ids):,} tokens of prompt and {wanted or 1:,} of answer pass the context of"
                raise ApiError(
                    400, f"{message} {network.max_positions:,}. Shorten one.", "context_length_exceeded"
                )
            tokens = wanted or min(room, DEFAULT_MAX_TOKENS)
            made += [
                Request(ids, tokens, body.temperature, f"{seed} {choice}", top_p=body.top_p, top_k=body.top_k)
                for choice in range(body.n)
            ]
        return made

    kind = "chat.completion" + ".chunk" * body.stream if chats else "text_completion"
    head = {"id": f"{'chatcmpl' if chats else 'cmpl'}-{secrets.token_hex(12)}", "object": kind}
    head |= {"created": int(time.time()), "model": model.name}  # type: ignore[dict-item]

    def choice(piece: Piece, *, first: bool = True) -> dict[str, Any]:
        said = ({"role": "assistant"} if first else {}) | {"content": piece.text}
        content = {"delta" if body.stream else "message": said} if chats else {"text": piece.text}
        return {"index": piece.index, **content, "logprobs": None, "finish_reason": piece.ending}

    def usage(generation: Generation) -> dict[str, int]:
        read = sum(len(request.prompt) for request in generation.requests[:: body.n])
        return {
            "prompt_tokens": read,
            "completion_tokens": generation.written,
            "total_tokens": read + generation.written,
        }

    async def events(generation: Generation) -> AsyncIterator[str]:
        for index in range(len(generation.requests) if chats else 0):  # clients expect these in order
            yield _event(head | {"choices": [choice(Piece(index, "", None))]})
        try:
            async for piece in generation:
                yield _event(head | {"choices": [choice(piece, first=False)]})
        except Exception as error:  # the status has been sent
            yield _event(json.loads(bytes(_as_refusal(call, error).body)))
            return
        if body.stream_options.include_usage:
            yield _event(head | {"choices": [], "usage": usage(generation)})
        yield "data: [DONE]\n\n"

    async with AsyncExitStack() as stack:
        generation = await stack.enter_async_context(
            engine.generating(model, prompts * body.n, requests, body.stop, plain_text=not chats)
        )
        if body.stream:
            return _Events(events(generation), stack.pop_all())
        pieces = await _while_connected(call.receive, generation.whole())
        return JSONResponse(head | {"choices": list(map(choice, pieces or ())), "usage": usage(generation)})


class _Events(StreamingResponse):
    """Server-sent events that let go of their generation, however the connection ends."""

    def __init__(self, events: AsyncIterator[str], held: AsyncExitStack) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await _while_connected(receive, self.stream_response(send))


async def _while_connected(receive: Receive, work: Awaitable[Any]) -> Any:
    """The work's result, or None if the client left first. Once the body is read, that is all it can send."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else None
    finally:
        working.cancel()
        leaving.cancel()


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"  # as ASCII, since some clients split lines at U+2028


def _as_refusal(_: Call, error: Exception) -> JSONResponse:
    match error:
        case ApiError():
            return refusal(*error.details)
        case Busy():
            return refusal(429, str(error), "queue_full")
        case UserError():
            return refusal(400, str(error))
        case HTTPException():
            return refusal(error.status_code, error.detail)
        case RequestValidationError():
            problem = error.errors()[0]
            param = (
                None if problem["type"] == "json_invalid" else ".".join(map(str, problem["loc"][1:])) or None
            )
            return refusal(
                400, f"{param or 'The request'}: {problem['msg'].removeprefix('Value error, ')}.", None, param
            )
    return refusal(500, f"The server failed with {type(error).__name__}. Its terminal says more.")
