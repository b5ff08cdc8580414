"""Checks the arguments of `trueup export` and writes its files. It never replaces an existing file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.pipeline.export.files import copy_model, remove_local_paths
from trueup.pipeline.export.model_card import model_card
from trueup.pipeline.export.ollama import modelfile
from trueup.pipeline.run.models import find_any_model, find_policy, is_checkpoint, open_policy
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.console import printable
from trueup.stages.engine.runtime.setbacks import reporting_full_disk
lazy from trueup.pipeline.export.gguf_writer import write_gguf
lazy from trueup.stages.engine.modeling.loading import save_model
lazy from trueup.stages.engine.training.zero import deepspeed_hidden

GGUF_TYPES = ("f16", "q8_0")


def export_model(name: str, export_format: str, target: Path, gguf_type: str | None) -> None:
    if export_format == "hf" and gguf_type is None:
        _export_hf(find_any_model(name), target)
    elif export_format == "gguf" and gguf_type in (None, *GGUF_TYPES):
        _export_gguf(find_policy(name), target, gguf_type or "f16")
    else:
        raise UserError("Give --format hf, or --format gguf with --type f16 or q8_0.")


def _export_hf(folder: Path, target: Path) -> None:
    """Write the model and a model card. The logs and the manifest stay behind: they hold paths and data."""
    _check_hashes(folder)
    _check_new_or_empty(target)
    with _staging_folder(target, target) as staging:
        if is_checkpoint(folder):
            with deepspeed_hidden():
                save_model(open_policy(folder), staging)
        else:
            copy_model(folder, staging)
        remove_local_paths(staging)
        card = staging / "README.md"
        card.write_text(model_card(folder, target.resolve().name), encoding="utf-8")
        checksums.apply_umask_to_weights(staging, card)


def _export_gguf(folder: Path, target: Path, gguf_type: str) -> None:
    """Write a GGUF file and an Ollama Modelfile. `target` is the .gguf file, or else a folder for both."""
    _check_hashes(folder)
    if target.suffix.lower() == ".gguf":
        gguf_path = target
        modelfile_path = target.with_suffix(".Modelfile")
        _check_new(gguf_path)
        _check_new(modelfile_path)
    else:
        gguf_path = target / "model.gguf"
        modelfile_path = target / "Modelfile"
        _check_new_or_empty(target)
    with _staging_folder(gguf_path.parent, target) as staging:
        network = open_policy(folder, "fp32")
        write_gguf(network, staging / gguf_path.name, gguf_type)
        (staging / modelfile_path.name).write_text(modelfile(network.codec, gguf_path.name), encoding="utf-8")


def _check_hashes(folder: Path) -> None:
    hashes = folder / checksums.CHECKSUMS_FILE
    if hashes.is_file() and (damaged := checksums.damaged_file(folder)):
        raise UserError(f"{damaged} has changed since it was made. Restore it, or delete {hashes}.")


def _check_new(path: Path) -> None:
    if path.exists():
        raise UserError(f"{path} exists, and is left as it is. Choose another --to.")


def _check_new_or_empty(folder: Path) -> None:
    if not folder.is_dir() or any(folder.iterdir()):
        _check_new(folder)


@contextmanager
def _staging_folder(destination: Path, target: Path) -> Iterator[Path]:
    """Yield a temporary folder whose files are moved to `destination`, and printed, once all are written.

    `target` is the `--to` argument, which error messages name.
    """
    try:
        destination.mkdir(parents=True, exist_ok=True)
        with (
            reporting_full_disk(target),
            tempfile.TemporaryDirectory(dir=destination, prefix=".export-") as name,
        ):
            staging = Path(name)
            yield staging
            for path in sorted(staging.iterdir()):
                moved = path.rename(destination / path.name)
                print(printable(str(moved)))
    except OSError as error:
        raise UserError(f"Cannot write {target} ({error.strerror or error}). Choose another --to.") from None
