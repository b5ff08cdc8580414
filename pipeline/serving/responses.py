"""The response bodies of /chat/completions and /completions, whole or as server-sent events."""

import json
import secrets
import time
from typing import Any

from trueup.pipeline.serving.protocol import ChatBody, GenerationBody
from trueup.pipeline.serving.scheduler import Chunk, Generation

Json = dict[str, Any]
END_OF_STREAM = "data: [DONE]\n\n"


class ResponseFormat:
    """Formats the response to one request. All its events share an id and a time."""

    def __init__(self, body: GenerationBody) -> None:
        self._body = body
        self._is_chat = isinstance(body, ChatBody)
        if self._is_chat:
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            id_prefix = "cmpl"
            object_type = "text_completion"
        self._header = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": object_type,
            "created": int(time.time()),
            "model": body.model,
        }

    def whole_response(self, answers: list[Chunk], generation: Generation) -> Json:
        choices = [self._choice(answer, with_role=True) for answer in answers]
        return self._header | {"choices": choices, "usage": self._usage(generation)}

    def opening_events(self, generation: Generation) -> list[str]:
        """A chat stream first gives the role of each choice, because clients expect the choices in order."""
        if not self._is_chat:
            return []
        choices = [
            self._choice(Chunk(index, ""), with_role=True) for index in range(len(generation.requests))
        ]
        return [server_sent_event(self._header | {"choices": [choice]}) for choice in choices]

    def chunk_event(self, chunk: Chunk) -> str:
        return server_sent_event(self._header | {"choices": [self._choice(chunk, with_role=False)]})

    def usage_event(self, generation: Generation) -> str:
        return server_sent_event(self._header | {"choices": [], "usage": self._usage(generation)})

    def _choice(self, chunk: Chunk, *, with_role: bool) -> Json:
        choice: Json = {"index": chunk.index}
        if self._is_chat:
            role = {"role": "assistant"} if with_role else {}
            choice["delta" if self._body.stream else "message"] = role | {"content": chunk.text}
        else:
            choice["text"] = chunk.text
        return choice | {"logprobs": None, "finish_reason": chunk.finish_reason}

    def _usage(self, generation: Generation) -> dict[str, int]:
        # Each prompt has `n` consecutive requests, and is counted only once.
        prompt_tokens = sum(len(request.prompt) for request in generation.requests[:: self._body.n])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": generation.completion_tokens,
            "total_tokens": prompt_tokens + generation.completion_tokens,
        }


def server_sent_event(content: Json) -> str:
    """The JSON is escaped to ASCII, because some clients split lines at U+2028."""
    return f"data: {json.dumps(content)}\n\n"
