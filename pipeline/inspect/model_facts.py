"""Reads a model's architecture and size from its config and its safetensors headers, without torch."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

# Architectures give the same dimension different names in their configs.
_CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "decoder_layers"),
    "width": ("hidden_size", "n_embd", "d_model"),
    "vocabulary": ("vocab_size",),
}


def model_facts(folder: Path) -> dict[str, Any]:
    """Return whichever of "model", "parameters" and "adapter" the files in a folder tell."""
    facts: dict[str, Any] = {}
    if config := _read_json(folder / "config.json"):
        facts["model"] = _architecture(folder, config)

    weight_files = [*folder.glob("model*.safetensors"), *folder.glob("weights.safetensors")]
    if count := _count_parameters(weight_files):
        facts["parameters"] = count

    # A stage keeps its adapter in a subfolder, but the folder may also be an adapter itself.
    for adapter in (folder / "adapter", folder):
        if config := _read_json(adapter / "adapter_config.json"):
            count = _count_parameters(list(adapter.glob("adapter_model.safetensors")))
            facts["adapter"] = {"rank": config.get("r"), "parameters": count}
            break
    return facts


def _architecture(folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    architecture = {"type": config.get("model_type")}
    for dimension, keys in _CONFIG_KEYS.items():
        architecture[dimension] = next((config[key] for key in keys if key in config), None)
    has_template_file = (folder / "chat_template.jinja").is_file()
    tokenizer_config = _read_json(folder / "tokenizer_config.json")
    architecture["chat_template"] = has_template_file or "chat_template" in tokenizer_config
    return architecture


def _read_json(path: Path) -> dict[str, Any]:
    """A missing or damaged file counts as empty, so that the rest of the folder is still described."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except ValueError, TypeError:
        return {}


def _count_parameters(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(SafetensorError), safe_open(path, "numpy") as file:
            shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
            # GPT-2's checkpoints also hold causal masks, whose shape is (1, 1, context, context).
            total += sum(math.prod(shape) for shape in shapes if shape[:2] != [1, 1])
    return total
