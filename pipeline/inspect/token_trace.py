"""Traces a model's greedy answer to one prompt: its tokens, their probabilities and the attention weights.

A trace is a JSON object. `trueup inspect --prompt` prints it, and the report draws it and caches it.
"""

import base64
import bisect
import functools
import itertools
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.convert_slow_tokenizer import bytes_to_unicode

from trueup.configs.errors import UserError
from trueup.configs.stage_specs import ALIGNING
from trueup.data.types import Tokens
from trueup.pipeline.run.models import open_policy, request_for, stage_of, starting_model_of
from trueup.stages.engine.generation.sampler import Sampler
from trueup.stages.engine.modeling.forward import infer, token_logprobs
from trueup.stages.engine.modeling.network import Network

Trace = dict[str, Any]

MAX_NEW_TOKENS = 32
# Every head's attention weights are in memory at once, and they grow with the square of the length.
MAX_PROMPT_TOKENS = 512
TOP_K = 8  # This many of the likeliest tokens are listed for each position of the answer.
# These two limits keep the attention view small enough to embed in the report.
MAX_ATTENTION_WEIGHTS = 800_000
MAX_ATTENTION_TOKENS = 64


def trace_prompt(folder: Path, prompt: str) -> Trace:
    """Trace the model in a folder. An aligned model also gets each token's log-ratio to the SFT model."""
    # The first model is freed when this call returns, before the reference model is loaded.
    trace = _trace_greedy_answer(open_policy(folder, "fp32"), prompt)
    trace["log_ratios"] = None
    reference = starting_model_of(folder) if stage_of(folder) in ALIGNING else None
    if reference:
        token_ids = np.array(trace["ids"], np.int32)
        reference_logprobs = _answer_logprobs(
            open_policy(reference, "fp32"), token_ids, trace["prompt_tokens"]
        )
        trace["log_ratios"] = np.subtract(trace["logprobs"], reference_logprobs).tolist()
    return trace


def decode_attention(attention: dict[str, Any]) -> NDArray[Any]:
    """Return the (layers, heads, queries, keys) weights from a trace's "attention" object."""
    quantised = np.frombuffer(base64.b64decode(attention["weights"]), np.uint8)
    return quantised.reshape(attention["shape"]) / 255


def token_texts(network: Network, token_ids: list[int]) -> list[str]:
    """Return each token's text.

    A character that is split over several tokens is shown in each of them. An ellipsis marks the side on
    which a token begins or ends inside a character.
    """
    backend = network.codec.tokenizer.backend_tokenizer
    pieces = [_token_bytes(backend, token_id) for token_id in token_ids]
    data = b"".join(pieces)
    # In UTF-8, every byte but a continuation byte (10xxxxxx) starts a character.
    character_starts = [offset for offset, byte in enumerate(data) if byte & 0xC0 != 0x80]
    boundaries = [0, *character_starts, len(data)]

    texts = []
    for start, end in itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0)):
        widened_start = boundaries[bisect.bisect_right(boundaries, start) - 1]
        widened_end = boundaries[bisect.bisect_left(boundaries, end)]
        text = data[widened_start:widened_end].decode(errors="backslashreplace")
        if widened_start < start:
            text = "…" + text
        if end < widened_end:
            text += "…"
        texts.append(text)
    return texts


@torch.no_grad()
def _trace_greedy_answer(network: Network, prompt: str) -> Trace:
    """This switches the network to eager attention for good, because no fused kernel returns its weights."""
    turns = [{"role": "user", "content": prompt}]
    request = request_for(network, turns, temperature=0.0, max_new_tokens=MAX_NEW_TOKENS, seed=0)
    prompt_length = len(request.prompt)
    if prompt_length > MAX_PROMPT_TOKENS:
        raise UserError(f"The prompt takes {prompt_length:,} tokens. Give up to {MAX_PROMPT_TOKENS}.")
    (completion,) = Sampler(network).generate([request])
    token_ids = completion.token_ids

    network.model.set_attn_implementation("eager")
    batch = torch.as_tensor(token_ids, device=network.device).long()[None]
    output = network.model(batch, output_attentions=True)
    # A hybrid model has layers without attention.
    attentions = [layer[0] for layer in output.attentions or () if layer is not None]
    return {
        "prompt": prompt,
        "ids": token_ids.tolist(),
        "tokens": token_texts(network, token_ids.tolist()),
        "prompt_tokens": prompt_length,
        "answer": network.codec.decode(completion.tokens),
        "logprobs": _answer_logprobs(network, token_ids, prompt_length),
        "next": [_top_tokens(network, logits) for logits in output.logits[0, prompt_length - 1 : -1]],
        "attention": _encode_attention(attentions, prompt_length) if attentions else None,
    }


def _answer_logprobs(network: Network, token_ids: Tokens, prompt_length: int) -> list[float]:
    answer_positions = np.arange(prompt_length, len(token_ids))
    (logprobs,) = infer(network, token_logprobs, [token_ids], [answer_positions])
    return list(logprobs.tolist())


def _top_tokens(network: Network, logits: torch.Tensor) -> list[list[Any]]:
    """Return [text, probability] for the likeliest tokens at one position."""
    top = logits.float().softmax(-1).topk(TOP_K)
    return [
        [token_texts(network, [token_id])[0], round(probability, 5)]
        for token_id, probability in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def _encode_attention(layers: list[torch.Tensor], prompt_length: int) -> dict[str, Any]:
    """Quantise each layer's (heads, queries, keys) weights to bytes, for a limited set of positions.

    The positions are a window around the end of the prompt, and the first token, which is the attention sink.
    """
    length = layers[0].shape[-1]
    head_count = sum(map(len, layers))
    max_positions = min(math.isqrt(MAX_ATTENTION_WEIGHTS // head_count), MAX_ATTENTION_TOKENS)
    window = max_positions - 1
    start = max(min(prompt_length - window // 2, length - window), 1)
    positions = [0, *range(start, min(start + window, length))]
    weights = torch.stack([layer[:, positions][:, :, positions] for layer in layers]).float().cpu()
    quantised = (weights * 255).round().byte().numpy()
    encoded = base64.b64encode(quantised.tobytes()).decode()
    return {"places": positions, "shape": list(weights.shape), "weights": encoded}


def _token_bytes(backend: Any, token_id: int) -> bytes:
    text = backend.decode([token_id], skip_special_tokens=False)
    token = backend.id_to_token(token_id) or ""
    if "\ufffd" not in text:
        return str(text or token).encode()
    # The token is only part of a character, so its bytes have to be read from its vocabulary entry.
    if byte_fallback := re.fullmatch("<0x(..)>", token):
        return bytes.fromhex(byte_fallback[1])
    byte_of = _byte_level_alphabet()
    if set(token) <= byte_of.keys():
        return bytes(byte_of[character] for character in token)
    return token.encode()


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """Map each character of a byte-level BPE vocabulary to the byte that it stands for."""
    return {character: byte for byte, character in bytes_to_unicode().items()}
