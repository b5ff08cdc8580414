"""What a token costs on this device, from a short trial of the engine on two layers with random weights."""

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
class Costs:
    """Seconds for one token. A token with logits also pays for those."""

    read: float
    train: float
    decode: float
    read_logits: float
    train_logits: float


def shallow_model(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.num_hidden_layers = min(config.num_hidden_layers, 2)
    if getattr(config, "layer_types", None):
        config.layer_types = [config.layer_types[0], config.layer_types[-1]][: config.num_hidden_layers]
    return AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False
    )


def rehearse(network: Network, depth: int, length: int, tokens: int, rows: int, rank: int | None) -> Costs:
    """For a model of `depth` layers, `tokens` in a forward, `rows` in the sampler, and that `length`."""
    network = replace(network, model=copy.deepcopy(network.model))
    deeper = depth / network.model.config.num_hidden_layers
    rng = np.random.default_rng(0)
    sequences = list(rng.integers(256, size=(max(tokens // length, 1), length), dtype=np.int32))
    count = len(sequences) * length
    targets = torch.zeros(min(count, 256), dtype=torch.int64, device=network.device)
    states = torch.randn(len(targets), network.hidden_size, device=network.device, requires_grad=True)

    def body() -> torch.Tensor:
        return hidden_states(network, sequences, [np.arange(length)] * len(sequences)).sum()

    def logits() -> torch.Tensor:
        return chosen_logprobs(network.model, states, targets, 1.0, network.dtype, network.frozen_head).sum()

    def trained(forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        (loss := forward()).backward()
        return loss

    with torch.no_grad():
        read, read_logits = seconds_of(body), seconds_of(logits)
        frozen = inference_copy(network)
        cache = SlotCache(frozen) if frozen.packed else PaddedCache(frozen)
        start = min(length, network.max_positions - 8)
        cache.extend([sequences[0][:start]] * rows, start + 8)
        decode = seconds_of(lambda: cache.advance(targets[:1].repeat(rows)).sum())
    if rank:
        add_adapters(network, rank)
    train, train_logits = seconds_of(lambda: trained(body)), seconds_of(lambda: trained(logits))
    return Costs(
        read * deeper / count,
        train * deeper / count,
        decode * deeper / rows,
        read_logits / len(targets),
        train_logits / len(targets),
    )


def seconds_of(work: Callable[[], torch.Tensor]) -> float:
    """The better of two runs after a first, which pays for setting things up."""
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work().item()  # reading a value waits for the device
        times.append(time.perf_counter() - started)
    return min(times[1:])
