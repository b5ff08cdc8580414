"""The routes under /v1: those of OpenAI's API, and /score for the reward model."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import FastAPI
from fastapi import Request as HttpRequest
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
from trueup.pipeline.serving.errors import ApiError
from trueup.pipeline.serving.protocol import ChatBody, CompletionBody, ScoreBody, turns_of
from trueup.pipeline.serving.registry import ModelRegistry
from trueup.pipeline.serving.responses import END_OF_STREAM, ResponseFormat, server_sent_event
from trueup.pipeline.serving.scheduler import Generation, QueueFull, Scheduler
from trueup.stages.engine.generation.sampler import Request
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.scorers.base import Group
from trueup.stages.engine.scorers.loading import open_scorer

DEFAULT_MAX_TOKENS = 1024


def create_api(registry: ModelRegistry, scheduler: Scheduler) -> FastAPI:
    # FastAPI's documentation pages are off, because they load their scripts from the internet.
    api = FastAPI(openapi_url=None)
    for error_type in (UserError, HTTPException, RequestValidationError, Exception):
        api.add_exception_handler(error_type, _error_response)

    @api.get("/models")
    async def list_models() -> Any:
        newest_first = reversed(registry.policies().values())
        return {"object": "list", "data": [_model_object(model) for model in newest_first]}

    @api.get("/models/{name:path}")
    async def get_model(name: str) -> Any:
        return _model_object(_find_model(registry, name))

    @api.post("/chat/completions")
    async def chat_completions(body: ChatBody, http_request: HttpRequest) -> Response:
        return await _generate(scheduler, _find_model(registry, body.model), body, http_request)

    @api.post("/completions")
    async def completions(body: CompletionBody, http_request: HttpRequest) -> Response:
        return await _generate(scheduler, _find_model(registry, body.model), body, http_request)

    @api.post("/score")
    async def score(body: ScoreBody) -> Any:
        model = registry.reward_model()
        if not model:
            raise ApiError(404, "There is no reward model here. Serve a run that has one.", "model_not_found")
        groups = [Group([turns_of(messages)]) for messages in body.conversations]

        def score_groups() -> list[float]:
            scorer = scheduler.load_cached(model, lambda: open_scorer(terms_of(str(model.folder))))
            return [group_scores[0] for group_scores in scorer(groups)]

        with scheduler.reserving(len(groups)):
            scores = await scheduler.run_in_worker(score_groups)
        return {"object": "scores", "model": "reward", "scores": scores}

    return api


def _find_model(registry: ModelRegistry, name: str) -> Model:
    policies = registry.policies()
    if name not in policies:
        message = f"There is no model '{name[:80]}'. Use one of {', '.join(policies)}."
        raise ApiError(404, message, "model_not_found", "model")
    return policies[name]


def _model_object(model: Model) -> dict[str, Any]:
    source = Path(model.source)
    created = int(source.stat().st_mtime) if source.exists() else 0
    return {"id": model.name, "object": "model", "created": created, "owned_by": "trueup"}


async def _generate(
    scheduler: Scheduler, model: Model, body: ChatBody | CompletionBody, http_request: HttpRequest
) -> Response:
    is_completion = isinstance(body, CompletionBody)
    prompt_count = len(body.prompt) if isinstance(body, CompletionBody) else 1
    response_format = ResponseFormat(body)
    generating = scheduler.generating(
        model, prompt_count * body.n, partial(_make_requests, body), body.stop, plain_text=is_completion
    )
    async with AsyncExitStack() as stack:
        generation = await stack.enter_async_context(generating)
        if body.stream:
            events = _stream_events(generation, response_format, body.stream_options.include_usage)
            # The stream outlives this function, so it takes over the duty to end the generation.
            return _EventStream(events, stack.pop_all())
        answers = await _unless_disconnected(http_request.receive, generation.collect())
        return JSONResponse(response_format.whole_response(answers or [], generation))


def _make_requests(body: ChatBody | CompletionBody, network: Network) -> list[Request]:
    """Return `body.n` requests for each prompt. Unlike the chat page, the API never shortens a prompt."""
    seed = secrets.randbits(63) if body.seed is None else body.seed
    requests = []
    for token_ids in _encode_prompts(body, network.codec):
        if not len(token_ids):
            raise ApiError(400, "The messages have no text to continue.", param="messages")
        max_tokens = _answer_length(body.max_completion_tokens or body.max_tokens, len(token_ids), network)
        requests += [
            Request(
                token_ids,
                max_tokens,
                body.temperature,
                f"{seed} {choice}",
                top_p=body.top_p,
                top_k=body.top_k,
            )
            for choice in range(body.n)
        ]
    return requests


def _encode_prompts(body: ChatBody | CompletionBody, codec: ChatCodec) -> list[Tokens]:
    if isinstance(body, ChatBody):
        return [codec.encode_prompt(turns_of(body.messages))]
    # A completion's prompt starts like a pretraining document. It may spell out special tokens.
    tokenizer = codec.tokenizer
    start_ids = start_of_text(tokenizer)
    prompts = tokenizer(body.prompt, add_special_tokens=False, verbose=False)["input_ids"]
    # The model needs at least one token, so an empty prompt becomes the end of the previous document.
    return [np.array((start_ids + token_ids) or [tokenizer.eos_token_id], np.int32) for token_ids in prompts]


def _answer_length(requested: int | None, prompt_length: int, network: Network) -> int:
    """Return the most tokens that an answer may have, or refuse if the context has no room for them."""
    available = network.max_positions - prompt_length
    needed = requested or 1
    if available < needed:
        message = (
            f"The prompt's {prompt_length:,} tokens and the answer's {needed:,} do not fit the model's "
            f"context of {network.max_positions:,}. Shorten the prompt, or lower max_tokens."
        )
        raise ApiError(400, message, "context_length_exceeded")
    return requested or min(available, DEFAULT_MAX_TOKENS)


async def _stream_events(
    generation: Generation, response_format: ResponseFormat, include_usage: bool
) -> AsyncIterator[str]:
    for event in response_format.opening_events(generation):
        yield event
    try:
        async for chunk in generation:
            yield response_format.chunk_event(chunk)
    except Exception as error:
        # The status line has already been sent, so the error has to be an event.
        yield server_sent_event(_as_api_error(error).body())
        return
    if include_usage:
        yield response_format.usage_event(generation)
    yield END_OF_STREAM


class _EventStream(StreamingResponse):
    """A stream of server-sent events that closes `cleanup` however the connection ends."""

    def __init__(self, events: AsyncIterator[str], cleanup: AsyncExitStack) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._cleanup = cleanup

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._cleanup:
            await _unless_disconnected(receive, self.stream_response(send))


async def _unless_disconnected[Value](receive: Receive, work: Awaitable[Value]) -> Value | None:
    """Return the work's result, or cancel it and return None if the client disconnects first."""
    work_task = asyncio.ensure_future(work)
    # The body has been read, so the only message that can still arrive is a disconnect.
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work_task, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return work_task.result() if work_task.done() else None
    finally:
        work_task.cancel()
        disconnect.cancel()


def _error_response(_: HttpRequest, error: Exception) -> JSONResponse:
    return _as_api_error(error).response()


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case QueueFull():
            return ApiError(429, str(error), "queue_full")
        case UserError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case RequestValidationError():
            return _invalid_request(error.errors()[0])
    return ApiError(500, f"The server failed with {type(error).__name__}. Its terminal says more.")


def _invalid_request(problem: dict[str, Any]) -> ApiError:
    """Convert one of pydantic's validation errors, whose location is "body" and then the path to a field."""
    param = None
    if problem["type"] != "json_invalid":
        param = ".".join(map(str, problem["loc"][1:])) or None
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param or 'The request'}: {reason}.", param=param)
