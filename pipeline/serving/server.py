"""Starts the server. It checks the arguments and opens the port first, before any slow import."""

import socket
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import save_recipe, sources_in
from trueup.configs.stage_specs import DEFAULT_METHOD
from trueup.data.formats.load import read_examples
from trueup.pipeline.run.models import Model, base_model_of, find_policy, is_checkpoint, run_of
from trueup.pipeline.run.resolve import resolve
from trueup.pipeline.run.run_folder import exclusive, is_run
from trueup.pipeline.serving.auth import is_loopback
from trueup.pipeline.serving.registry import ModelRegistry
lazy from trueup.pipeline.serving.app import run_app


def run_server(
    name: str, host: str, port: int, prompts: str | None, out: Path | None, api_key: str | None
) -> None:
    if not api_key and not is_loopback(host):
        raise UserError(f"Others could reach {host}, so it needs an API key. Set TRUEUP_API_KEY.")
    prompt_sources = sources_in(prompts, DEFAULT_METHOD) if prompts else []
    if prompt_sources:
        # A mistake in the file is reported now, and not when someone opens the label page.
        read_examples(prompt_sources, "prompts")
    registry = _open_registry(name, prompts, out)
    if not registry.policies():
        raise UserError(f"{name} has no model that writes text yet. Finish a stage first.")
    with _open_port(host, port) as listener:
        run_app(listener, registry, prompt_sources, api_key)


def _open_port(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None


def _open_registry(name: str, prompts: str | None, out: Path | None) -> ModelRegistry:
    """A run, or a finished stage of one, offers all of the run's models. Anything else offers itself."""
    path = Path(name).expanduser().resolve()
    if is_run(path):
        return _registry_of_run(name, path, out)
    folder = find_policy(name)
    run = run_of(folder)
    if run and not is_checkpoint(folder):
        return _registry_of_run(name, run, out)
    if prompts:
        return ModelRegistry(run=_create_labelling_run(name, prompts, out))
    model_name = path.name if path.exists() else name
    return ModelRegistry(single_model=Model(model_name, str(folder), fingerprint=name))


def _registry_of_run(name: str, run: Path, out: Path | None) -> ModelRegistry:
    if out:
        raise UserError(f"Judgements on {name} go into its own run folder. Leave out --out.")
    return ModelRegistry(run=run)


def _create_labelling_run(name: str, prompts: str, out: Path | None) -> Path:
    """Judgements are kept in a run folder, so labelling a model that is in none begins a run of it."""
    recipe, run = resolve([f"model={name}", f"ppo.data={prompts}"], out)
    if not is_run(run):
        with exclusive(run):
            save_recipe(recipe, run)
    elif base_model_of(run) != recipe.model:
        raise UserError(f"{run} is a run of another model. Choose another --out.")
    return run
