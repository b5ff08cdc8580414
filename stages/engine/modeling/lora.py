"""LoRA adapters, through peft."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
lazy from peft import LoraConfig, get_peft_model

from trueup.stages.engine.modeling.chunked_logprobs import head_matrix
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.modeling.quiet import quiet_transformers
from trueup.stages.engine.runtime.device import release_memory

LINEAR = (nn.Linear, Conv1D)


def add_adapters(network: Network, rank: int, new_tokens: Sequence[int] = ()) -> None:
    """Freeze the model and put adapters on its linear layers. The rows of `new_tokens` are trained too."""
    model = network.model
    names = {module: name for name, module in model.named_modules()}
    layers = [module for module in model.base_model.modules() if isinstance(module, LINEAR)]
    embeddings = [model.get_input_embeddings()]
    if new_tokens and model.get_output_embeddings().weight is not embeddings[0].weight:
        embeddings.append(model.get_output_embeddings())
    config = LoraConfig(
        r=rank,
        lora_alpha=2 * rank,
        target_modules=[names[layer] for layer in layers],
        fan_in_fan_out=isinstance(layers[0], Conv1D),
        trainable_token_indices={names[layer]: list(new_tokens) for layer in embeddings}
        if new_tokens
        else None,
        task_type="CAUSAL_LM" if model.can_generate() else None,
    )
    network.adapter = get_peft_model(model, config).eval()
    # Frozen weights need no fp32 copy while training. `merge_adapters` reads the exact ones again.
    for layer in layers:
        layer.weight.data = layer.weight.data.to(network.dtype)
    head = model.get_output_embeddings()
    if head is not None and not new_tokens:
        network.frozen_head = head_matrix(head.weight, model.config, network.dtype)
    release_memory()


def save_adapter(network: Network, folder: Path, base: str) -> None:
    """Save a PEFT adapter for `base`, a hub name or a folder. A folder's path is left out, as private."""
    public = Path(base).name if Path(base).is_absolute() else base
    network.adapter.peft_config["default"].base_model_name_or_path = public
    network.adapter.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # peft's model card is an empty form


@quiet_transformers()
def merge_adapters(network: Network) -> None:
    """Fold the adapters into the fp32 weights for good, so that the model is a stock one again."""
    if network.adapter is None:
        return
    network.frozen_head = None
    release_memory()
    if network.dtype != torch.float32:
        exact = type(network.model).from_pretrained(
            network.folder,
            config=type(network.model.config).from_pretrained(network.folder),
            dtype=torch.float32,
            attn_implementation="eager",
            use_safetensors=True,
            use_kernels=False,
        )
        for name, module in network.model.named_modules():
            if hasattr(module, "lora_B"):
                module.base_layer.weight.data = exact.get_submodule(name).weight.data.to(network.device)
    network.model, network.adapter = network.adapter.merge_and_unload(), None


def merged_weight(layer: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A linear layer's (outputs, inputs) weight with its adapter added to a copy, and its bias."""
    base = getattr(layer, "base_layer", layer)
    weight = base.weight.detach()
    if base is not layer:
        weight = layer.get_delta_weight("default").detach().add_(weight)
    return weight.T if isinstance(base, Conv1D) else weight, base.bias
