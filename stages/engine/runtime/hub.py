"""Finding a named model on disk or on the hub, and hashing a model or scorer for fingerprints."""

import hashlib
import re
from pathlib import Path

lazy from huggingface_hub import snapshot_download, try_to_load_from_cache

from trueup.configs.errors import UserError
from trueup.configs.scorers import CHAT_PREFIX, parse_scorer
from trueup.data.io.sources import file_hash

MODEL_FILE_PATTERNS = ("*.json", "*.safetensors", "*.jinja", "*.txt", "*.model")
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer.model")
TEMPLATE_FOLDER = "additional_chat_templates"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def model_folder(name: str, key: str = "model") -> Path:
    """The folder of a local model, or the snapshot of a hub model, which is downloaded if it is not cached.

    `key` is the recipe key that error messages name.
    """
    if (Path(name) / "config.json").is_file():
        return Path(name)
    if Path(name).exists() or not _HUB_NAME.fullmatch(name) or name.endswith(".py"):
        if key == "model":
            choices = "a folder with a config.json, or a hub name"
        else:
            choices = "a folder with a config.json, a hub name, a function as file.py:function, or check:KIND"
        raise UserError(f"{key}: {name} is not a model. Give {choices}.")
    try:
        return _cached_snapshot(name) or _download_snapshot(name)
    except Exception as error:  # The hub client raises its own errors, its transport's and the system's.
        raise UserError(
            f"{key}: {name} is not a folder here, and the hub did not provide it ({type(error).__name__}). "
            "Check the name and the connection; a private model needs 'hf auth login'."
        ) from None


def source_hash(name: str, key: str) -> str:
    """What stands for a model or a scorer in a stage's fingerprint.

    That is the hash of a function's file or a local model's files, a hub model's revision, or the name
    and URL of a judge on a server.
    """
    scorer = parse_scorer(name)
    if scorer.kind == "check":
        return name
    if scorer.kind == "function":
        return f"{scorer.function}@{file_hash(Path(scorer.source))}"
    if scorer.kind == "chat_judge":
        return name if scorer.url else CHAT_PREFIX + source_hash(scorer.source, key)
    folder = model_folder(name, key)
    if not Path(name).is_dir():
        return f"{name}@{folder.name}"  # A snapshot's folder is named after its commit.
    listing = "".join(path.name + file_hash(path) for path in _top_level_files(folder))
    return hashlib.sha256(listing.encode()).hexdigest()


def model_files(folder: Path) -> list[Path]:
    """The files of a model's folder that a fingerprint covers."""
    return [*_top_level_files(folder), *extra_templates(folder)]


def extra_templates(folder: Path) -> list[Path]:
    """The files of a model's named chat templates, such as one for tool use."""
    return sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))


def _top_level_files(folder: Path) -> list[Path]:
    return sorted(path for pattern in MODEL_FILE_PATTERNS for path in folder.glob(pattern))


def _cached_snapshot(name: str) -> Path | None:
    """A complete snapshot in the cache. It is used without asking the hub for a newer revision."""
    config_file = try_to_load_from_cache(name, "config.json")
    if not isinstance(config_file, str):
        return None
    snapshot = Path(config_file).parent
    # An interrupted download, or another tool's partial one, leaves a snapshot that lacks files.
    return snapshot if _has_all_weights(snapshot) and _has_tokenizer(snapshot) else None


def _download_snapshot(name: str) -> Path:
    # Subfolders hold other formats of the same weights. Only named chat templates are wanted from them.
    in_subfolders = [f"*/{pattern}" for pattern in MODEL_FILE_PATTERNS if pattern != "*.jinja"]
    folder = snapshot_download(name, allow_patterns=list(MODEL_FILE_PATTERNS), ignore_patterns=in_subfolders)
    return Path(folder)


def _has_all_weights(snapshot: Path) -> bool:
    weight_files = sorted(snapshot.glob("model*.safetensors"))
    if not weight_files:
        return False
    sharded = re.search(r"-of-(\d+)", weight_files[0].name)  # As in model-00001-of-00003.safetensors.
    shard_count = int(sharded[1]) if sharded else 1
    return len(weight_files) == shard_count


def _has_tokenizer(snapshot: Path) -> bool:
    has_vocabulary = any((snapshot / name).exists() for name in VOCABULARY_FILES)
    return has_vocabulary and (snapshot / "tokenizer_config.json").exists()
