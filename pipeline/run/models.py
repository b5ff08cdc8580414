"""From a name to the model that writes text: in a run, a stage, a checkpoint, a folder or on the hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, read_settings
from trueup.configs.schema import STANDALONE, Precision
from trueup.data.types import Conversation
from trueup.pipeline.run.run_folder import (
    BEGUN,
    POLICY_STAGES,
    Manifest,
    find_result,
    finished_stages,
    is_run,
    last_policy,
    policy_stages,
    read_manifest,
)
from trueup.stages.engine.job import OUTLINE
from trueup.stages.engine.runtime import checksums
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.hub import model_folder

if TYPE_CHECKING:
    from trueup.stages.engine.generation.sampler import Request
    from trueup.stages.engine.modeling.network import Network


@dataclass(frozen=True)
class Model:
    name: str
    source: str  # a folder or a hub name
    fingerprint: str

    @property
    def folder(self) -> Path:
        """Looked for only when it is needed: a run's given model may be gone, or a download away."""
        return Path(self.source) if manifest_of(Path(self.source)) else model_folder(self.source)


def models_of(run: Path) -> dict[str, Model]:
    """A run's models by stage, the newest last. The given one that it starts from is called "model"."""
    finished, given = finished_stages(run), read_settings(run / SAVED_NAME).get("model")
    models = {"model": Model("model", given, given)} if given else {}
    return models | {s: Model(s, str(run / s), finished[s]["fingerprint"]) for s in policy_stages(finished)}


def run_of(folder: Path) -> Path | None:
    """The run that a stage or a checkpoint is in."""
    places = folder.resolve().parents[:3] if manifest_of(folder) else ()
    return next((above for above in places if is_run(above)), None)


def find_policy(name: str) -> Path:
    path = Path(name).expanduser()
    if is_run(path):
        if policy := last_policy(path):
            return policy
        for stage in sorted(finished_stages(path).keys() & STANDALONE):
            raise _for_one_task(path, stage)
        raise UserError(
            f"{path} has no model that writes text yet. Finish one of {', '.join(POLICY_STAGES)} first."
        )
    if (manifest := manifest_of(path)) and manifest["stage"] not in POLICY_STAGES:
        if manifest["stage"] in STANDALONE:
            raise _for_one_task(path, manifest["stage"])
        raise UserError(f"{path} is a {manifest['stage']} stage, which writes no text. Give its run folder.")
    return path if manifest else model_folder(str(path) if path.exists() else name)


def _for_one_task(path: Path, stage: str) -> UserError:
    task = "labels" if stage == "finetune" else "translation"
    return UserError(
        f"The model in {path} does one task. Use the finished {stage} stage with 'trueup predict', "
        f"'trueup eval --task {task}' or 'trueup export --format hf'."
    )


def manifest_of(folder: Path) -> Manifest | None:
    """That of a stage, or of the stage that a checkpoint is from."""
    return read_manifest(folder.resolve().parent, BEGUN) if is_checkpoint(folder) else read_manifest(folder)


def start_of(folder: Path) -> Path | None:
    """The model that a stage or a checkpoint started from, if it had one."""
    manifest = manifest_of(folder) or {"parents": {}, "inputs": {}}
    run = run_of(folder)
    for stage in ("sft", "pretrain"):
        if fingerprint := manifest["parents"].get(stage):
            return find_result(run, stage, fingerprint) if run else None
    if "model" not in manifest["inputs"]:
        return None
    named = manifest["config"]["model"]
    moved = run and not Path(named).is_dir() and read_settings(run / SAVED_NAME).get("model")
    return model_folder(moved or named)


def open_policy(folder: Path, precision: Precision = "auto") -> Network:
    from trueup.stages.engine.modeling import loading
    from trueup.stages.engine.runtime.device import pick_device

    if not is_checkpoint(folder):
        return loading.load_policy(folder, pick_device("auto"), precision)
    from trueup.stages.engine.modeling.lora import add_adapters, merge_adapters
    from trueup.stages.engine.runtime.state_files import read_state
    from trueup.stages.engine.training.chat_setup import restore_chat_setup

    if wrong := checksums.damaged_file(folder):
        raise UserError(f"{wrong} does not match its hash. Use another checkpoint.")
    manifest, outline = manifest_of(folder) or {}, folder.resolve().parent / OUTLINE
    if outline.is_dir():
        network = loading.randomly_initialised_policy(outline, pick_device("auto"), "fp32")
    elif start := start_of(folder):
        network = loading.load_policy(start, pick_device("auto"), "fp32")
    else:
        raise UserError(f"The model that {folder} started from is gone, and it holds only what was trained.")
    new_tokens = restore_chat_setup(network, manifest["stage"], folder)
    weights = read_state(folder / "weights.safetensors")
    if any("lora_" in name for name in weights):
        add_adapters(network, manifest["config"]["lora.rank"], new_tokens)
    network.load_weights(weights)
    merge_adapters(network)
    return network


def request_for(
    network: Network,
    turns: Conversation,
    temperature: float,
    max_new_tokens: int,
    seed: int | str,
    *,
    quiet: bool = False,
) -> Request:
    """To answer as much of the conversation as fits the model."""
    from trueup.stages.engine.generation.sampler import Request

    codec, context = network.codec, network.max_positions
    fitted = codec.fit_prompt(turns, context - min(max_new_tokens, context // 2))
    ids = codec.encode_prompt(fitted)
    if not 0 < len(ids) < context:
        raise UserError(f"The message takes {len(ids):,} tokens, and this model reads 1 to {context - 1:,}.")
    if len(fitted) < len(turns) and not quiet:
        say("(The context is full, so the model no longer sees the oldest turns.)")
    return Request(ids, min(max_new_tokens, context - len(ids)), temperature, seed)


def is_checkpoint(folder: Path) -> bool:
    return folder.resolve().name.startswith("checkpoint-") and (folder.resolve().parent / BEGUN).is_file()
