"""Finds the model that a command's argument names, loads it, and turns a conversation into a request to it.

The argument may be a run folder, a stage, a checkpoint, any Hugging Face folder or a hub name. A policy is a
model that writes text. A task model is a classifier from `finetune` or a translator from `translate`.
"""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, read_settings
from trueup.configs.schema import Precision
from trueup.configs.stage_specs import POLICY_STAGES, STANDALONE
from trueup.data.types import Conversation
from trueup.pipeline.run.run_folder import (
    BEGUN,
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
lazy from trueup.stages.engine.generation.sampler import Request
lazy from trueup.stages.engine.modeling.loading import load_policy, randomly_initialised_policy
lazy from trueup.stages.engine.modeling.lora import add_adapters, merge_adapters
lazy from trueup.stages.engine.modeling.network import Network
lazy from trueup.stages.engine.runtime.device import pick_device
lazy from trueup.stages.engine.runtime.state_files import read_state
lazy from trueup.stages.engine.training.chat_setup import restore_chat_setup


@dataclass(frozen=True)
class Model:
    """A reference to a model that is not loaded."""

    name: str
    source: str  # This is a folder or a hub name.
    fingerprint: str

    @property
    def folder(self) -> Path:
        """The model's folder. It is found only on demand, because it may be gone or may need a download."""
        return Path(self.source) if manifest_of(Path(self.source)) else model_folder(self.source)


def models_of(run: Path) -> dict[str, Model]:
    """Return a run's policies by stage, the newest last. The base model, if any, has the name "model"."""
    finished = finished_stages(run)
    models = {}
    if base_model := base_model_of(run):
        models["model"] = Model("model", base_model, base_model)
    for stage in policy_stages(finished):
        models[stage] = Model(stage, str(run / stage), finished[stage]["fingerprint"])
    return models


def base_model_of(run: Path) -> str | None:
    """Return the `model` key of a run's saved recipe: the folder or hub name that training starts from."""
    recipe = (run / SAVED_NAME).absolute()
    return _parse_base_model(recipe, recipe.read_bytes() if is_run(run) else b"")


@functools.lru_cache(maxsize=8)
def _parse_base_model(recipe: Path, content: bytes) -> str | None:
    """The server asks on every request, and parsing YAML is slow. `content` is only the cache's key."""
    return read_settings(recipe).get("model")


def is_checkpoint(folder: Path) -> bool:
    resolved = folder.resolve()
    return resolved.name.startswith("checkpoint-") and (resolved.parent / BEGUN).is_file()


def manifest_of(folder: Path) -> Manifest | None:
    """Return a stage's manifest or, for a checkpoint, what was recorded when its stage began."""
    return read_manifest(folder.resolve().parent, BEGUN) if is_checkpoint(folder) else read_manifest(folder)


def stage_of(folder: Path) -> str | None:
    """Return the name of the stage that wrote a stage folder or a checkpoint."""
    manifest = manifest_of(folder)
    return manifest["stage"] if manifest else None


def run_of(folder: Path) -> Path | None:
    """Return the run folder that contains a stage or a checkpoint."""
    if not manifest_of(folder):
        return None
    # The deepest case is a checkpoint, which is in run/.work/<stage>/.
    return next(filter(is_run, folder.resolve().parents[:3]), None)


def starting_model_of(folder: Path) -> Path | None:
    """Return the model that a stage or a checkpoint started from, or None if there was none or it is gone."""
    manifest = manifest_of(folder)
    if not manifest:
        return None
    run = run_of(folder)
    for stage in ("sft", "pretrain"):
        if fingerprint := manifest["parents"].get(stage):
            return find_result(run, stage, fingerprint) if run else None
    if "model" not in manifest["inputs"]:
        return None
    name = manifest["config"]["model"]
    if run and not Path(name).is_dir():
        # The model may have moved since the stage ran. The saved recipe has its present place.
        name = base_model_of(run) or name
    return model_folder(name)


def find_policy(name: str) -> Path:
    """Return the folder of the policy that a name stands for. A run folder stands for its newest policy."""
    path = Path(name).expanduser()
    if is_run(path):
        return _newest_policy(path)
    stage = stage_of(path)
    if stage is None:
        return model_folder(str(path) if path.exists() else name)
    if stage in STANDALONE:
        raise _task_model_error(path, stage)
    if stage not in POLICY_STAGES:
        raise UserError(f"{path} is a {stage} stage, which writes no text. Give its run folder.")
    return path


def _newest_policy(run: Path) -> Path:
    if policy := last_policy(run):
        return policy
    finished = finished_stages(run)
    for stage in STANDALONE:
        if stage in finished:
            raise _task_model_error(run, stage)
    raise UserError(
        f"{run} has no model that writes text yet. Finish one of {', '.join(POLICY_STAGES)} first."
    )


def _task_model_error(path: Path, stage: str) -> UserError:
    task = "labels" if stage == "finetune" else "translation"
    return UserError(
        f"The model in {path} does one task. Use the finished {stage} stage with 'trueup predict', "
        f"'trueup eval --task {task}' or 'trueup export --format hf'."
    )


def find_task_models(name: str) -> dict[str, Path]:
    """Return the task models that a name stands for, by task: the folder itself, or stages of that run."""
    path = Path(name).expanduser()
    stages = [path / stage for stage in STANDALONE if read_manifest(path / stage)]
    models = {}
    for folder in (path, *stages):
        if task := trained_task(folder):
            models[task] = folder
    return models


def trained_task(folder: Path) -> str | None:
    """Return "labels" or "translation" for a task model, and None for anything else.

    This reads the model's config and not the manifest, so that it recognises an exported folder too.
    """
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except OSError, ValueError, TypeError:
        return None
    if config.get("model_type") == "marian" and (folder / "tokenizer.json").is_file():
        return "translation"
    return "labels" if "labelling_task" in config else None


def find_any_model(name: str) -> Path:
    """Like `find_policy`, but also accept a reward stage, a task model, or a run of one task model alone."""
    path = Path(name).expanduser()
    if stage_of(path) == "reward" and not is_checkpoint(path):
        return path
    task_models = list(find_task_models(name).values())
    if task_models and len(finished_stages(path)) <= 1:
        return task_models[0]
    return find_policy(name)


def open_policy(folder: Path, precision: Precision = "auto") -> Network:
    """Load a policy onto the best device. A checkpoint is always loaded in fp32."""
    if is_checkpoint(folder):
        return _open_checkpoint(folder)
    return load_policy(folder, pick_device("auto"), precision)


def _open_checkpoint(folder: Path) -> Network:
    """A checkpoint holds only the trained weights, so they are loaded into the model that it started from."""
    if damaged := checksums.damaged_file(folder):
        raise UserError(f"{damaged} does not match its hash. Use another checkpoint.")
    manifest = manifest_of(folder) or {}
    # A stage that trains from scratch saves its config and tokenizer beside its checkpoints.
    outline = folder.resolve().parent / OUTLINE
    if outline.is_dir():
        network = randomly_initialised_policy(outline, pick_device("auto"), "fp32")
    elif starting_model := starting_model_of(folder):
        network = load_policy(starting_model, pick_device("auto"), "fp32")
    else:
        raise UserError(
            f"The model that {folder} started from is gone, and a checkpoint holds only the trained weights. "
            "Restore that model."
        )
    new_tokens = restore_chat_setup(network, manifest["stage"], folder)
    weights = read_state(folder / "weights.safetensors")
    if any("lora_" in name for name in weights):
        add_adapters(network, manifest["config"]["lora.rank"], new_tokens)
    network.load_weights(weights)
    merge_adapters(network)
    return network


def chat_turns(network: Network, turns: Conversation, system_prompt: str | None) -> Conversation:
    """Return what a model is shown of an interactive chat.

    A chat model gets the system prompt and every turn. A base model only continues the last message.
    """
    if not network.codec.is_chat:
        return turns[-1:]
    if system_prompt:
        return [{"role": "system", "content": system_prompt}, *turns]
    return turns


def request_for(
    network: Network,
    turns: Conversation,
    temperature: float,
    max_new_tokens: int,
    seed: int | str,
    *,
    quiet: bool = False,
) -> Request:
    """Tokenise a conversation as a request to the sampler.

    The oldest turns are left out if the context is too short for them. Unless `quiet`, the user is told.
    """
    context_length = network.max_positions
    reserved_for_answer = min(max_new_tokens, context_length // 2)
    kept_turns = network.codec.fit_prompt(turns, context_length - reserved_for_answer)
    token_ids = network.codec.encode_prompt(kept_turns)
    if not 0 < len(token_ids) < context_length:
        raise UserError(
            f"The message takes {len(token_ids):,} tokens, and this model reads 1 to {context_length - 1:,}."
        )
    if len(kept_turns) < len(turns) and not quiet:
        say("(The context is full, so the model no longer sees the oldest turns.)")
    return Request(token_ids, min(max_new_tokens, context_length - len(token_ids)), temperature, seed)
