"""What a token costs on this device, from a short benchmark of two layers with random weights."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from trueup.stages.engine.generation.kv_cache import PaddedCache, SlotCache
from trueup.stages.engine.modeling.chunked_logprobs import chosen_logprobs
from trueup.stages.engine.modeling.forward import hidden_states
from trueup.stages.engine.modeling.inference_copy import inference_copy
from trueup.stages.engine.modeling.lora import add_adapters
from trueup.stages.engine.modeling.network import Network


@dataclass(frozen=True)
class TokenCosts:
    """Seconds for one token. A token that needs logits pays for the transformer and for the logits."""

    read: float  # a forward pass without gradients
    train: float  # a forward and a backward pass
    decode: float  # one step of generation
    read_logits: float
    train_logits: float


def shallow_model(config: Any) -> Any:
    """A model of that architecture with random weights and at most two layers."""
    config = copy.deepcopy(config)
    config.num_hidden_layers = min(config.num_hidden_layers, 2)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[0], config.layer_types[-1]][: config.num_hidden_layers]
    return AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )


def measure_token_costs(
    shallow: Network,
    *,
    layers: int,
    sequence_length: int,
    tokens_per_forward: int,
    decode_rows: int,
    lora_rank: int | None,
) -> TokenCosts:
    """Time a copy of the shallow model, and scale the costs to a model with that many layers."""
    network = replace(shallow, model=copy.deepcopy(shallow.model))
    depth_factor = layers / network.model.config.num_hidden_layers
    rng = np.random.default_rng(0)
    batch_size = max(tokens_per_forward // sequence_length, 1)
    sequences = list(rng.integers(256, size=(batch_size, sequence_length), dtype=np.int32))
    token_count = batch_size * sequence_length
    targets = torch.zeros(min(token_count, 256), dtype=torch.int64, device=network.device)
    hidden = torch.randn(len(targets), network.hidden_size, device=network.device, requires_grad=True)

    def run_transformer() -> torch.Tensor:
        return hidden_states(network, sequences, [np.arange(sequence_length)] * batch_size).sum()

    def run_head() -> torch.Tensor:
        return chosen_logprobs(network.model, hidden, targets, 1.0, network.dtype, network.frozen_head).sum()

    def with_backward(forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        loss = forward()
        loss.backward()
        return loss

    with torch.no_grad():
        read_seconds = seconds_of(run_transformer)
        read_logits_seconds = seconds_of(run_head)
        frozen = inference_copy(network)
        cache = SlotCache(frozen) if frozen.packed else PaddedCache(frozen)
        prompt_length = min(sequence_length, network.max_positions - 8)
        cache.extend([sequences[0][:prompt_length]] * decode_rows, prompt_length + 8)
        decode_seconds = seconds_of(lambda: cache.advance(targets[:1].repeat(decode_rows)).sum())
    if lora_rank:
        add_adapters(network, lora_rank)
    train_seconds = seconds_of(lambda: with_backward(run_transformer))
    train_logits_seconds = seconds_of(lambda: with_backward(run_head))
    return TokenCosts(
        read=read_seconds * depth_factor / token_count,
        train=train_seconds * depth_factor / token_count,
        decode=decode_seconds * depth_factor / decode_rows,
        read_logits=read_logits_seconds / len(targets),
        train_logits=train_logits_seconds / len(targets),
    )


def seconds_of(work: Callable[[], torch.Tensor]) -> float:
    """The time of the faster of two runs, after one run to warm up."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work().item()  # reading a value waits for the device
        times.append(time.perf_counter() - started)
    return min(times[1:])
