"""One prompt inside a model: its tokens, what could come next, and where each token looks."""

import base64
import bisect
import itertools
import math
import re
from typing import Any

import numpy as np
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from trueup.data.types import Tokens
from trueup.stages.engine.generation.sampler import Request, Sampler
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.network import Network

TOP, MAX_WEIGHTS, MAX_TOKENS = 8, 800_000, 64


@torch.no_grad()
def look_inside(network: Network, request: Request) -> dict[str, Any]:
    """The model's answer to the request, token by token. It leaves the model on plain attention."""
    reply = Sampler(network).generate([request])[0]
    ids, asked = np.append(request.prompt, reply.tokens).astype(np.int32), len(request.prompt)
    network.model.set_attn_implementation("eager")  # no fused kernel gives its weights
    output = network.model(torch.as_tensor(ids, device=network.device).long()[None], output_attentions=True)
    chances = output.logits[0, asked - 1 : -1].float().softmax(-1)
    top = chances.topk(TOP)
    look = {
        "ids": ids.tolist(),
        "tokens": token_texts(network, ids.tolist()),
        "prompt_tokens": asked,
        "answer": network.codec.decode(reply.tokens),
        "logprobs": answer_logprobs(network, ids, asked),
        # For each token of the answer, the likeliest ones in its place.
        "next": [
            [[token_texts(network, [token])[0], round(chance, 5)] for token, chance in zip(*row, strict=True)]
            for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)
        ],
    }
    layers = [own[0] for own in output.attentions or () if own is not None]
    return look | {"attention": _attention(layers, asked) if layers else None}


def answer_logprobs(network: Network, ids: Tokens, asked: int) -> list[float]:
    return list(infer(network, token_logprobs, [ids], [np.arange(asked, len(ids))])[0].tolist())


def attention_weights(attention: dict[str, Any]) -> Any:
    """(layers, heads, queries, keys) weights, from their stored form."""
    return np.frombuffer(base64.b64decode(attention["weights"]), np.uint8).reshape(attention["shape"]) / 255


def token_texts(network: Network, tokens: list[int]) -> list[str]:
    """A character that tokens share is shown in each, with … where one begins or ends inside it."""
    backend = network.codec.tokenizer.backend_tokenizer
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}

    def as_bytes(token: int) -> bytes:
        text, name = backend.decode([token], skip_special_tokens=False), backend.id_to_token(token) or ""
        if "\ufffd" not in text:
            return str(text or name).encode()
        if fallback := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(fallback[1])
        return bytes(byte_of[c] for c in name) if set(name) <= byte_of.keys() else name.encode()

    pieces = list(map(as_bytes, tokens))
    whole, texts = b"".join(pieces), []
    starts = [0, *(place for place, byte in enumerate(whole) if byte & 0xC0 != 0x80), len(whole)]
    for start, end in itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0)):
        first, last = starts[bisect.bisect_right(starts, start) - 1], starts[bisect.bisect_left(starts, end)]
        texts.append(
            "…" * (first < start) + whole[first:last].decode(errors="backslashreplace") + "…" * (end < last)
        )
    return texts


def _attention(layers: list[torch.Tensor], asked: int) -> dict[str, Any]:
    """As bytes, among the first token, where idle heads look, and those around the prompt's end."""
    length = layers[0].shape[-1]
    room = min(int(math.sqrt(MAX_WEIGHTS / sum(map(len, layers)))), MAX_TOKENS) - 1
    first = max(min(asked - room // 2, length - room), 1)
    places = [0, *range(first, min(first + room, length))]
    weights = torch.stack([own[:, places][:, :, places] for own in layers]).float().cpu()
    encoded = base64.b64encode((weights * 255).round().byte().numpy().tobytes()).decode()
    return {"places": places, "shape": list(weights.shape), "weights": encoded}
