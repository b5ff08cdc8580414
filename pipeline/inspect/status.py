"""What is in a run, a stage, a checkpoint or a Hugging Face folder, and what state it is in.

It never imports torch, runs no scorer, asks no hub, writes nothing, and hashes only what takes a moment.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, build_recipe, read_settings
from trueup.configs.schema import STAGES
from trueup.configs.scorers import CHAT, OWN_REWARD, split_function
from trueup.data.io.sources import combined_hash, files_of
from trueup.pipeline.inspect.curves import Line, read_log
from trueup.pipeline.run import run_folder
from trueup.pipeline.run.fingerprints import Inputs, changes, detailed_key
from trueup.pipeline.run.human_feedback import with_feedback_hashes
from trueup.pipeline.run.plan import has_input, plan_steps
from trueup.pipeline.run.run_folder import BEGUN, RESULT, Manifest, is_run, read_manifest
from trueup.pipeline.run.upgrade import Adoptions
from trueup.stages.engine.runtime import checksums

# Without --verify, the most that is hashed: of a run's own files, and of one of its inputs.
CHECKED_BYTES, CHECKED_INPUT_BYTES = 2_000_000_000, 50_000_000
IN_DOUBT = "may be stale"  # an error message follows it


@dataclass(frozen=True)
class Item:
    """A stage, finished or not, a checkpoint, or someone else's model."""

    name: str
    folder: Path
    status: str  # finished, stale, running, interrupted, not started, checkpoint or model
    why: str
    manifest: Manifest  # of an unfinished stage, what was known when it began
    log: list[Line]

    @property
    def finished(self) -> bool:
        return "metrics" in self.manifest

    @property
    def state(self) -> str:
        return f"{self.status}: {self.why}" if self.why else self.status


def survey(path: Path, *, thorough: bool = False) -> list[Item]:
    if is_run(path):
        return _run(path.resolve(), thorough)
    whole = path.resolve()
    if manifest := read_manifest(path):
        known = _run(whole.parent, thorough) if is_run(whole.parent) else []
        alone = Item(manifest["stage"], whole, "finished", "", manifest, read_log(path))
        return [next((item for item in known if item.folder == whole), alone)]
    if begun := read_manifest(path, BEGUN):
        return [_unfinished(whole, begun, running=False)]
    if whole in checksums.checkpoints_in(whole.parent) and (begun := read_manifest(whole.parent, BEGUN)):
        return [
            Item(
                begun["stage"],
                whole,
                "checkpoint",
                f"step {checksums.step_of(whole):,}",
                begun,
                read_log(path),
            )
        ]
    if any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        return [Item(whole.name, whole, "model", "", {}, [])]
    raise UserError(
        f"{path} is not a run, a stage, a checkpoint or a Hugging Face folder. Give one of those."
    )


def facts_of(items: list[Item], *, thorough: bool = False) -> list[dict[str, Any]]:
    """For each, its manifest and what its files say."""
    facts, room = [], math.inf if thorough else CHECKED_BYTES
    for item in items:
        own: dict[str, Any] = item.manifest | {"status": item.status, "why": item.why or None}
        if item.finished or item.status in ("checkpoint", "model"):
            with suppress(FileNotFoundError):  # a run may prune or replace it meanwhile
                own |= {"bytes": run_folder.size_of(item.folder), **_model_facts(item.folder)}
                if not (item.folder / checksums.CHECKSUMS_FILE).exists() and item.status != "checkpoint":
                    own["hashes"] = "none recorded"
                elif own["bytes"] > room:
                    own["hashes"] = "not checked, for their size; add --verify"
                else:
                    room -= own["bytes"]
                    wrong = checksums.damaged_file(item.folder)
                    own["hashes"] = f"{wrong.name} has changed or is missing" if wrong else "match"
        facts.append(own)
    return facts


def _run(run: Path, thorough: bool) -> list[Item]:
    finished, works = run_folder.finished_stages(run), run_folder.unfinished_work(run)
    active = next(reversed(works), None) if works and run_folder.is_busy(run) else None
    latest = {begun["stage"]: work for work, begun in works.items()}
    wanted, doubts = _against_recipe(run, finished, thorough)
    items = []
    for stage in STAGES:
        if manifest := finished.get(stage):
            status, why = doubts.get(stage, ("finished", ""))
            items.append(Item(stage, run / stage, status, why, manifest, read_log(run / stage)))
        if (work := latest.get(stage)) and works[work]["fingerprint"] != (manifest or {}).get("fingerprint"):
            items.append(_unfinished(work, works[work], running=work == active))
        elif stage in wanted and not manifest:
            items.append(Item(stage, run / stage, "not started", "", {}, []))
    return items


def _unfinished(work: Path, begun: Manifest, *, running: bool) -> Item:
    saved = checksums.checkpoints_in(work)
    log = read_log(work / RESULT) or (read_log(saved[-1]) if saved else [])
    reached = [f"at step {log[-1]['step']:,}"] if log else []
    reached.append(f"saved at step {checksums.step_of(saved[-1]):,}" if saved else "no checkpoint yet")
    return Item(begun["stage"], work, "running" if running else "interrupted", ", ".join(reached), begun, log)


def _against_recipe(
    run: Path, finished: dict[str, Manifest], thorough: bool
) -> tuple[list[str], dict[str, tuple[str, str]]]:
    """The stages that the saved recipe asks for, and the status of each finished one that is in doubt."""
    try:
        recipe = with_feedback_hashes(build_recipe(read_settings(run / SAVED_NAME)), run)
    except UserError as error:
        return [], dict.fromkeys(finished, ("finished", f"{IN_DOUBT}, as the recipe is not valid: {error}"))
    wanted, unread = [stage for stage in STAGES if has_input(recipe, stage)], dict[str, str]()

    def assume(stage: str, key: str, names: list[str]) -> Inputs | None:
        """The recorded hashes of an input that is not to be read now."""
        if key == "feedback":  # its names are its hashes already
            return {key: combined_hash([(source.path, source) for source in recipe.feedback_of(stage)])}
        sizes = list(map(_input_bytes, names))
        if None not in sizes and (thorough or sum(filter(None, sizes)) <= CHECKED_INPUT_BYTES):
            return None
        if any(size is None and Path(name).is_absolute() for name, size in zip(names, sizes, strict=True)):
            unread[stage] = f"{key} is gone"
        elif None not in sizes:
            unread[stage] = f"{key} is large, and only --verify reads it"
        recorded = finished.get(stage, {}).get("inputs", {})
        details = {name: value for name, value in recorded.items() if detailed_key(name) == key}
        return {key: recorded.get(key, "unread")} | details

    doubts = {stage: ("stale", "the recipe no longer has it") for stage in finished if stage not in wanted}
    try:
        adoptions = Adoptions(recipe, run, deciding=False)
        steps = plan_steps(
            recipe, run, [stage for stage in finished if stage in wanted], adoptions.adopt, assume
        )
    except UserError as error:
        return wanted, dict.fromkeys(finished, ("finished", f"{IN_DOUBT}: {error}"))
    for step in (step for step in steps if step.stage in finished):
        if step.fingerprint != finished[step.stage]["fingerprint"]:
            doubts[step.stage] = ("stale", changes(step, finished[step.stage]))
        elif step.stage in unread:
            doubts[step.stage] = ("finished", unread[step.stage])
    return wanted, doubts


def _input_bytes(name: str) -> int | None:
    """None for an input that is not on this disk."""
    path = (split_function(name) or (Path(name.removeprefix(CHAT)), ""))[0]
    if name == OWN_REWARD:
        return 0
    if (path / "config.json").is_file():
        return run_folder.size_of(path)
    try:
        return sum(own.stat().st_size for own, _ in files_of(path)) if path.is_absolute() else None
    except UserError:
        return None


def _model_facts(folder: Path) -> dict[str, Any]:
    def content(*names: str) -> dict[str, Any]:
        path = next((folder / name for name in names if (folder / name).is_file()), None)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except ValueError, TypeError:
            return {}

    config, adapter = content("config.json"), content("adapter/adapter_config.json", "adapter_config.json")
    shape = {
        "layers": ("num_hidden_layers", "n_layer", "decoder_layers"),
        "width": ("hidden_size", "n_embd", "d_model"),
        "vocabulary": ("vocab_size",),
    }
    model = {"type": config.get("model_type")} | {
        title: next((config[key] for key in keys if key in config), None) for title, keys in shape.items()
    }
    model["chat_template"] = (folder / "chat_template.jinja").is_file() or "chat_template" in content(
        "tokenizer_config.json"
    )
    facts: dict[str, Any] = {"model": model} if config else {}
    if count := _parameters([*folder.glob("model*.safetensors"), *folder.glob("weights.safetensors")]):
        facts["parameters"] = count
    if adapter:
        weights = [*folder.glob("adapter/*.safetensors"), *folder.glob("adapter_model.safetensors")]
        facts["adapter"] = {"rank": adapter.get("r"), "parameters": _parameters(weights)}
    return facts


def _parameters(paths: list[Path]) -> int:
    total = 0
    for path in paths:
        with suppress(SafetensorError), safe_open(path, "numpy") as file:
            shapes = (file.get_slice(name).get_shape() for name in file.keys())  # noqa: SIM118
            total += sum(math.prod(own) for own in shapes if own[:2] != [1, 1])  # not GPT-2's causal masks
    return total
