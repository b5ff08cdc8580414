"""Nested dicts and lists of tensors and plain values, as one safetensors file. Reading one runs no code."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


def write_state(state: Any, path: Path) -> None:
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.detach().contiguous()
            return {"$tensor": name}
        if isinstance(value, dict | list):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            inner = {key: outline(item, f"{name}/{key}".lstrip("/")) for key, item in items}
            return inner if isinstance(value, dict) else list(inner.values())
        return value

    shape = json.dumps(outline(state, ""))
    save_file(tensors, path, {"outline": shape})


def read_state(path: Path) -> Any:
    with safe_open(path, "pt") as file:
        return json.loads(
            file.metadata()["outline"],
            object_hook=lambda own: file.get_tensor(own["$tensor"]).clone() if "$tensor" in own else own,
        )
