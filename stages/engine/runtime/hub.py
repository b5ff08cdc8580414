"""Where a named model is on disk, and what identifies a model or a scorer."""

import hashlib
import re
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.scorers import split_chat, split_function
from trueup.data.io.sources import file_hash

MODEL_FILES = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model")
TEMPLATE_FOLDER = "additional_chat_templates"


def source_hash(name: str, key: str) -> str:
    """What identifies a model or scorer: its source, its files' content, or its hub revision."""
    if function := split_function(name):
        return f"{function[1]}@{file_hash(function[0])}"
    if judge := split_chat(name):
        return name if judge[1] else f"chat:{source_hash(judge[0], key)}"
    folder = model_folder(name, key)
    if not Path(name).is_dir():
        return f"{name}@{folder.name}"
    files = _main_files(folder)
    return hashlib.sha256("".join(path.name + file_hash(path) for path in files).encode()).hexdigest()


def extra_templates(folder: Path) -> list[Path]:
    """A model's named chat templates, such as one for tools."""
    return sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))


def model_files(folder: Path) -> list[Path]:
    """The files of a model's folder that a fingerprint covers."""
    return [*_main_files(folder), *extra_templates(folder)]


def _main_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in MODEL_FILES for path in folder.glob(pattern))


def model_folder(name: str, key: str = "model") -> Path:
    """A folder as it is, or a hub model's snapshot. A cached snapshot is used without asking the hub."""
    if (Path(name) / "config.json").is_file():
        return Path(name)
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith(".py"):
        hint = " or a function as file.py:function" if key != "model" else ""
        raise UserError(f"{key}: {name} is not a model. Give a folder with a config.json, a hub name{hint}.")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json")
        if isinstance(cached, str) and _is_whole(Path(cached).parent):
            return Path(cached).parent
        # Subfolders hold other forms of the same weights. Only named chat templates are wanted from them.
        nested = [f"*/{pattern}" for pattern in MODEL_FILES if pattern != "*.jinja"]
        return Path(snapshot_download(name, allow_patterns=list(MODEL_FILES), ignore_patterns=nested))
    except Exception as error:  # the hub client raises its own, its transport's and the system's errors
        raise UserError(
            f"{key}: {name} is not a folder here, and the hub did not provide it ({type(error).__name__}). "
            "Check the name and the connection; a private model needs 'hf auth login'."
        ) from None


def _is_whole(snapshot: Path) -> bool:
    """Whether an interrupted download, or another tool's partial one, can be ruled out."""
    weights = sorted(snapshot.glob("model*.safetensors"))
    shards = re.search(r"-of-(\d+)", weights[0].name) if weights else None
    has_tokenizer = (snapshot / "tokenizer_config.json").exists() and any(
        (snapshot / name).exists()
        for name in ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model")
    )
    return len(weights) == (int(shards[1]) if shards else 1) and has_tokenizer
