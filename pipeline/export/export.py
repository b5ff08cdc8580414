"""Choosing what to write and where. Nothing that exists is ever replaced."""

import tempfile
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.schema import STANDALONE
from trueup.pipeline.export.files import copy_model, remove_local_paths
from trueup.pipeline.export.model_card import PIPELINE_TAGS, model_card
from trueup.pipeline.run.models import find_policy, is_checkpoint, open_policy
from trueup.pipeline.run.run_folder import finished_stages, read_manifest
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.console import printable
from trueup.stages.engine.runtime.setbacks import reporting_full_disk


def export_model(name: str, form: str, target: Path, kind: str | None) -> None:
    if form not in ("hf", "gguf") or kind not in ((None, "f16", "q8_0") if form == "gguf" else (None,)):
        raise UserError("Give --format hf, or --format gguf with --type f16 or q8_0.")
    folder = Path(name)
    if len(finished := list(finished_stages(folder))) == 1 and finished[0] in STANDALONE:  # it has no policy
        folder /= finished[0]
    as_it_is = form == "hf" and (read_manifest(folder) or {}).get("stage") in PIPELINE_TAGS
    folder = folder if as_it_is else find_policy(name)
    if (folder / checksums.CHECKSUMS_FILE).is_file() and (wrong := checksums.damaged_file(folder)):
        raise UserError(
            f"{wrong} has changed since it was made. "
            f"Restore it, or delete {folder / checksums.CHECKSUMS_FILE}."
        )
    as_file = form == "gguf" and target.suffix.lower() == ".gguf"
    names = (target.name, f"{target.stem}.Modelfile") if as_file else ("model.gguf", "Modelfile")
    for path in [target.with_name(own) for own in names] if as_file else [target]:
        if path.exists() and (as_file or not path.is_dir() or any(path.iterdir())):
            raise UserError(f"{path} exists, and is left as it is. Choose another --to.")
    try:
        home = target.parent if as_file else target
        home.mkdir(parents=True, exist_ok=True)
        with reporting_full_disk(target), tempfile.TemporaryDirectory(dir=home, prefix=".export-") as scratch:
            if form == "hf":
                _write_folder(folder, Path(scratch), target.resolve().name)
            else:
                from trueup.pipeline.export.gguf_writer import write_gguf

                write_gguf(folder, Path(scratch, names[0]), Path(scratch, names[1]), kind or "f16")
            for path in sorted(Path(scratch).iterdir()):
                print(printable(str(path.rename(home / path.name))))
    except OSError as error:
        raise UserError(f"Cannot write {target} ({error.strerror or error}). Choose another --to.") from None


def _write_folder(folder: Path, target: Path, title: str) -> None:
    """The model alone: the logs and the manifest have paths, prompts and answers in them."""
    if is_checkpoint(folder):
        from trueup.stages.engine.modeling.loading import save_model
        from trueup.stages.engine.training.zero import deepspeed_hidden

        with deepspeed_hidden():
            save_model(open_policy(folder), target)
    else:
        copy_model(folder, target)
    remove_local_paths(target)
    card = target / "README.md"
    card.write_text(model_card(folder, title), encoding="utf-8")
    checksums.share_weights(target, card)
