"""Chooses which files of a model's folder an export copies, and removes local paths from them."""

import json
import shutil
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.pipeline.run.privacy import is_absolute
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.hub import extra_templates

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
CONFIGS = ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
# The tokenizers of transformers' language models look for their files under these names.
TOKENIZER_FILES = (
    "tokenizer.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "emoji.json",
    "tekken.json",
    "tiktoken.model",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
)
LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt")
_PATH_KEY_SUFFIXES = ("_path", "_file", "_dir")


def copy_model(folder: Path, target: Path) -> None:
    """Copy what the model and its tokenizer need, and their licence."""
    for path in _exported_files(folder):
        copy = target / path.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def _exported_files(folder: Path) -> list[Path]:
    """Only known files are exported, because anything else in the folder may be private."""
    names = [*CONFIGS, *TOKENIZER_FILES, *LICENCES]
    versioned_tokenizers = _read_json(folder / "tokenizer_config.json").get("fast_tokenizer_files", [])
    names += [Path(name).name for name in versioned_tokenizers]
    files = [folder / name for name in names if (folder / name).is_file()]
    files += [*_weight_files(folder), *extra_templates(folder)]
    if not (folder / checksums.CHECKSUMS_FILE).is_file():
        return files
    # A file that someone added after the stage finished is no part of the model.
    hashes = _read_json(folder / checksums.CHECKSUMS_FILE)
    return [path for path in files if path.relative_to(folder).as_posix() in hashes]


def remove_local_paths(folder: Path) -> None:
    """Rewrite a folder's configs without the paths that the model and its tokenizer were loaded from."""
    for path in (folder / name for name in CONFIGS):
        content = _read_json(path)
        public = _without_paths(content)
        if public != content:
            path.write_text(json.dumps(public, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _weight_files(folder: Path) -> list[Path]:
    """Return the weight files that transformers would load. It prefers a single file to shards."""
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    names = set(_read_json(folder / WEIGHTS_INDEX).get("weight_map", {}).values())
    shards = [folder / Path(name).name for name in sorted(names)]
    if not shards or not all(path.is_file() for path in shards):
        raise UserError(
            f"{folder} lacks {WEIGHTS}, or some of its shards. Give a whole model in safetensors."
        )
    return [folder / WEIGHTS_INDEX, *shards]


def _without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items() if not _is_local_path(key, item)}
    return value


def _is_local_path(key: str, value: Any) -> bool:
    """The key must look like a path's too, because a token or a label may begin with a slash."""
    return key.endswith(_PATH_KEY_SUFFIXES) and isinstance(value, str) and is_absolute(value)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except ValueError, TypeError:
        raise UserError(f"{path} is not a JSON object. Restore it.") from None
