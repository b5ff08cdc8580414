"""Finding out whether the packed forward is right for a model, by trying it."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueup.configs.errors import UserError
from trueup.stages.engine.modeling.attention import IMPLEMENTATION, LayerRules, PackedAttention
from trueup.stages.engine.modeling.chunked_logprobs import finish_logits
from trueup.stages.engine.modeling.fast_llama import MODEL_TYPES
from trueup.stages.engine.modeling.forward import run_packed
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.packing import pack
from trueup.stages.engine.runtime.console import say


@torch.no_grad()
def choose_forward(network: Network) -> None:
    """Switch a freshly loaded fp32 model to packed attention, unless that changes what it computes."""
    model = network.model
    rng = np.random.default_rng(0)
    ids = rng.integers(model.get_input_embeddings().weight.shape[0], size=(2, 8), dtype=np.int32)
    ids[1, :5] = ids[0, :5]
    batch = torch.as_tensor(ids, dtype=torch.int64, device=network.device)
    stock_states: list[Tensor] = []
    body = getattr(model.base_model, "decoder", model.base_model)  # OPT calls that directly
    hook = body.register_forward_hook(lambda *call: stock_states.append(call[2].last_hidden_state))
    logits = model(input_ids=batch, attention_mask=torch.ones_like(batch), use_cache=False).logits
    hook.remove()

    layer = model.get_output_embeddings()
    if not stock_states or (
        layer is not None and not _close(finish_logits(layer(stock_states[0]), model.config), logits)
    ):
        raise UserError(
            f"trueup cannot reproduce the logits of this {model.config.model_type} model. "
            "Use another architecture, such as Qwen3, Llama or GPT-2."
        )
    stock = model.config._attn_implementation
    model.set_attn_implementation(IMPLEMENTATION)
    if not (network.packed and _packing_agrees(replace(network, dtype=torch.float32), ids, stock_states[0])):
        model.set_attn_implementation(stock)
        say(
            f"  {model.config.model_type} models cannot be packed, so this one runs in slower padded batches."
        )
    elif model.config.model_type in MODEL_TYPES and model.config.hidden_act == "silu":
        network.use_fast_path = _packing_agrees(
            replace(network, dtype=torch.float32, use_fast_path=True), ids, stock_states[0]
        )


def _packing_agrees(network: Network, ids: Any, expected: Tensor) -> bool:
    """Whether the packed forward gives the stock model's hidden states, and would on longer input too."""
    packing = pack(list(ids))
    packed = PackedAttention(packing, network.device, network.dtype)
    layers: list[LayerRules] = []

    def attend(rules: LayerRules, *states: Tensor) -> Tensor:
        layers.append(rules)
        return packed(rules, *states)

    try:
        hidden = run_packed(network, packing.tokens, packing.positions, attend)
    except TypeError, AttributeError, ValueError, RuntimeError:
        return False  # the model does not hand `attend` down, or needs a mask of its own

    # A short trial shows neither windows and chunks that only a mask applies, nor positions that are
    # scaled by the longest sequence in the batch.
    config = network.model.config
    kinds = set(getattr(config, "layer_types", None) or ())
    windowed = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    return (
        kinds <= {"full_attention", "sliding_attention"}
        and rope not in ("dynamic", "longrope")
        and windowed == any(rules.window for rules in layers)
        and len({rules.index for rules in layers}) == len(layers) == config.num_hidden_layers
        and _close(hidden[np.stack(packing.places)], expected)
    )


def _close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= 1e-4 * expected.abs().max().clamp(min=1))
