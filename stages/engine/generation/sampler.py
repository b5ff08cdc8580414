"""The sampler, with continuous batching: each row has its own position, settings and random stream.

It samples from the model's distribution at a temperature, unless a request asks for top-k or top-p. Those
stored in a checkpoint are ignored, because training scores tokens under the plain distribution.
"""

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from trueup.data.types import Tokens
from trueup.stages.engine.generation.kv_cache import PaddedCache, SlotCache
from trueup.stages.engine.modeling.chunked_logprobs import finish_logits
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.memory import retry_on_oom
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import common_prefix

MAX_ROWS = 256
# Tokens drawn before the host looks at them, which makes it wait for a GPU. Those after a stop are discarded.
TOKENS_AHEAD = {"cpu": 1, "mps": 8, "cuda": 8}


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy
    seed: int | str = 0  # the same seed draws the same numbers, whatever else is in the batch
    keep_states: bool = False
    top_p: float = 1.0
    top_k: int = 0  # 0 is all


@dataclass
class Completion:
    """The tokens that have been sampled for a request so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)  # with the stop token, if one came
    logprobs: list[float] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)  # the hidden state that each token was drawn from
    stopped: bool = False  # the model ended the completion itself
    cancelled: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or self.cancelled or len(self.tokens) >= self.request.max_new_tokens

    @property
    def token_ids(self) -> Tokens:
        """The prompt and the sampled tokens as one sequence."""
        return np.append(self.request.prompt, self.tokens).astype(np.int32)


class Sampler:
    """Samples from the network as it was when the sampler was made."""

    def __init__(self, network: Network) -> None:
        self.network = inference_copy(network)
        self.reset()

    def reset(self) -> None:
        """Forget every request and free the cache."""
        self._cache = SlotCache(self.network) if self.network.packed else PaddedCache(self.network)
        self._waiting: deque[Completion] = deque()
        self._rows: list[tuple[Completion, random.Random]] = []
        # What `stream` has left in the cache for its next request.
        self._cached_tokens = np.empty(0, np.int32)

    def submit(self, request: Request) -> Completion:
        """Queue a request. Its completion fills up as `step` is called."""
        self._waiting.append(Completion(request))
        return self._waiting[-1]

    @torch.inference_mode()
    def step(self) -> int:
        """Draw tokens for every row, letting waiting requests join. Returns how many completions ended."""
        device = self.network.device
        model = self.network.model
        tokens = torch.tensor([completion.tokens[-1] for completion, _ in self._rows], device=device)
        joining = [completion.request for completion in self._admit()]
        completions = [completion for completion, _ in self._rows]
        if not completions:
            return 0
        temperatures = [completion.request.temperature for completion in completions]
        room = min(completion.request.max_new_tokens - len(completion.tokens) for completion in completions)
        drawn = []
        for _ in range(1 if joining else min(room, TOKENS_AHEAD[device.type])):
            states = [self._cache.advance(tokens)] if len(tokens) else []
            if joining:
                states.append(
                    self._prefill(
                        joining, max(_full_length(completion.request) for completion in completions)
                    )
                )
            hidden = torch.cat(states)
            with self.network.autocast():
                logits = finish_logits(model.get_output_embeddings()(hidden), model.config)
            logits = apply_top_k_top_p(logits, [completion.request for completion in completions])
            tokens, logprobs = sample_tokens(logits, temperatures, [rng.random() for _, rng in self._rows])
            drawn.append((tokens, logprobs, hidden))
        for tokens, logprobs, hidden in drawn:
            for row, (completion, token, logprob) in enumerate(
                zip(completions, tokens.tolist(), logprobs.tolist(), strict=True)
            ):
                if not completion.done:
                    completion.tokens.append(token)
                    completion.logprobs.append(logprob)
                    completion.stopped = token in self.network.codec.stop_tokens
                    if completion.request.keep_states:
                        completion.states.append(hidden[row])
        alive = [row for row, (completion, _) in enumerate(self._rows) if not completion.done]
        if len(alive) < len(self._rows):
            self._rows = [self._rows[row] for row in self._cache.keep(alive)]
        return len(completions) - len(alive)

    def generate(
        self, requests: Sequence[Request], advance: Callable[[int], None] | None = None
    ) -> list[Completion]:
        """Complete all requests. `advance` is told how many ended in each step."""
        # Longest first: neighbours then have similar lengths, and equal prompts are read together.
        order = sorted(
            range(len(requests)), key=lambda i: (-len(requests[i].prompt), requests[i].prompt.tobytes())
        )
        completions: dict[int, Completion] = {}

        def run_remaining() -> None:
            completions.update(
                {
                    i: self.submit(requests[i])
                    for i in order
                    if i not in completions or not completions[i].done
                }
            )
            while self._rows or self._waiting:
                ended = self.step()
                if advance and ended:
                    advance(ended)

        self.reset()
        retry_on_oom(self.network, run_remaining, self.reset)
        self.reset()
        return [completions[index] for index in range(len(requests))]

    def stream(self, request: Request) -> Iterator[int]:
        """Yield one request's tokens. A prefix that it shares with the last request is not read again."""
        known = min(common_prefix(self._cached_tokens, request.prompt), len(request.prompt) - 1)
        if known and isinstance(self._cache, SlotCache):
            self._waiting, self._rows, self._cached_tokens = deque(), [], request.prompt[:known]
        else:
            self.reset()
        completion = self.submit(request)
        while not completion.done:
            yielded = len(completion.tokens)
            self.step()
            self._cached_tokens = np.append(request.prompt, completion.tokens[:-1]).astype(np.int32)
            yield from completion.tokens[yielded:]

    def _prefill(self, requests: list[Request], capacity: int) -> Tensor:
        if len(self._cached_tokens) and isinstance(self._cache, SlotCache):
            return self._cache.resume(requests[0].prompt, len(self._cached_tokens), capacity)
        return self._cache.extend([request.prompt for request in requests], capacity)

    def _admit(self) -> list[Completion]:
        """Give rows to the waiting requests that fit in memory, and return them."""
        while self._waiting and self._waiting[0].cancelled:
            self._waiting.popleft()
        if not self._waiting:
            return []
        longest = max(
            _full_length(completion.request) for completion in [self._waiting[0], *(r for r, _ in self._rows)]
        )
        slots = rows_that_fit(self.network, longest)
        # Reading prompts costs a forward of its own, so requests join in groups.
        if slots - len(self._rows) < min(len(self._waiting), max(slots // 4, 1)):
            return []
        joining = []
        while self._waiting:
            length = _full_length(self._waiting[0].request)
            if length > longest:
                longest = length
                slots = rows_that_fit(self.network, length)
            if len(self._rows) >= slots:
                break
            completion = self._waiting.popleft()
            if not completion.cancelled:
                joining.append(completion)
                self._rows.append((completion, random.Random(completion.request.seed)))
        return joining


def rows_that_fit(network: Network, length: int) -> int:
    """How many rows of that length are sampled at once."""
    config = network.model.config
    heads = getattr(config, "num_attention_heads", 1)
    shared = heads // (getattr(config, "num_key_value_heads", None) or heads)
    per_token = 8 * config.num_hidden_layers * network.hidden_size // shared
    usual = min(network.memory_budget // (per_token * length), MAX_ROWS)
    return max(int(usual * network.allowance.share), 1)


def sample_tokens(logits: Tensor, temperatures: list[float], uniforms: list[float]) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probabilities from (rows, vocabulary) logits, by inverse transform sampling."""
    rows = [[max(t, 1e-5) if t else 1.0 for t in temperatures], uniforms, [not t for t in temperatures]]
    settings = torch.tensor(rows).to(logits.device, non_blocking=True)
    scaled = logits / settings[0, :, None] if set(temperatures) - {0, 1} else logits
    probabilities = scaled.softmax(-1)
    if any(temperatures):
        cumulative = probabilities.cumsum(-1)
        # The threshold is above zero and at most the total, so it never lands on a token without mass.
        tokens = torch.searchsorted(cumulative, settings[1, :, None].clamp(min=1e-12) * cumulative[:, -1:])
        tokens.clamp_(max=logits.shape[1] - 1)  # so that a diverged model shows in its log-probabilities
    if not all(temperatures):
        best = logits.max(-1, keepdim=True).indices
        tokens = torch.where(settings[2, :, None] > 0, best, tokens) if any(temperatures) else best
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def apply_top_k_top_p(logits: Tensor, requests: list[Request]) -> Tensor:
    """(rows, vocabulary) logits, without the tokens that a row's top-k or top-p leaves out."""
    for row, request in enumerate(requests):
        if request.temperature and (request.top_k or request.top_p < 1):
            probabilities = (logits[row] / max(request.temperature, 1e-5)).softmax(-1)
            # Nothing rarer than this can be needed to fill the share, which spares sorting most tokens.
            likely = int((probabilities > (1 - request.top_p) / len(probabilities)).sum().clamp(min=1))
            top = probabilities.topk(min(request.top_k or likely, likely))
            kept = max(int((top.values.cumsum(0) - top.values < request.top_p).sum()), 1)
            left_out = torch.ones_like(probabilities, dtype=torch.bool).index_fill_(
                0, top.indices[:kept], False
            )
            logits[row].masked_fill_(left_out, -torch.inf)
    return logits


def _full_length(request: Request) -> int:
    return len(request.prompt) + request.max_new_tokens
