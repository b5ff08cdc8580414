"""A nested state dict as one safetensors file. Unlike a pickle, such a file runs no code when it is read.

The nesting and the plain values are stored as JSON in the file's metadata. There, each tensor is replaced
by `{"$tensor": its name in the file}`.
"""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

STRUCTURE_KEY = "outline"
TENSOR_KEY = "$tensor"


def write_state(state: Any, path: Path) -> None:
    """Write nested dicts and lists of tensors and JSON values."""
    tensors: dict[str, Tensor] = {}

    def extract_tensors(value: Any, name: str) -> Any:
        name = name.lstrip("/")
        if isinstance(value, Tensor):
            tensors[name] = value.detach().contiguous()
            return {TENSOR_KEY: name}
        if isinstance(value, dict):
            return {key: extract_tensors(item, f"{name}/{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [extract_tensors(item, f"{name}/{index}") for index, item in enumerate(value)]
        return value

    structure = extract_tensors(state, "")
    save_file(tensors, path, metadata={STRUCTURE_KEY: json.dumps(structure)})


def read_state(path: Path) -> Any:
    """Read what `write_state` wrote, with the tensors on the CPU. As in any JSON, dict keys are strings."""
    with safe_open(path, "pt") as file:

        def insert_tensor(json_object: dict[str, Any]) -> Any:
            if TENSOR_KEY not in json_object:
                return json_object
            # The clone outlives the memory-mapped file, which a later checkpoint deletes.
            return file.get_tensor(json_object[TENSOR_KEY]).clone()

        return json.loads(file.metadata()[STRUCTURE_KEY], object_hook=insert_tensor)
