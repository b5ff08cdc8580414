"""Starting the server: what it offers, where it listens, and its routes."""

import socket
import warnings
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import save_recipe, sources_in
from trueup.configs.sources import Source
from trueup.data.formats.load import read_examples
from trueup.pipeline.run.models import Model, find_policy, run_of
from trueup.pipeline.run.resolve import resolve
from trueup.pipeline.run.run_folder import exclusive, is_run, read_manifest
from trueup.pipeline.serving.auth import Access, is_loopback
from trueup.pipeline.serving.registry import ModelRegistry
from trueup.stages.engine.runtime.console import say


def serve(name: str, host: str, port: int, prompts: str | None, out: Path | None, key: str | None) -> None:
    if not key and not is_loopback(host):
        raise UserError(f"Others could reach {host}, so it needs an API key. Set TRUEUP_API_KEY.")
    sources = sources_in(prompts, "ppo") if prompts else []
    if sources:
        read_examples(sources, "prompts")
    catalogue = _catalogue(name, prompts, out)
    if not catalogue.models():
        raise UserError(f"{name} has no model that writes text yet. Finish a stage first.")
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port or --host."
        ) from None
    with listener:
        _listen(listener, catalogue, sources, key)


def _catalogue(name: str, prompts: str | None, out: Path | None) -> ModelRegistry:
    path = Path(name).expanduser().resolve()
    folder = path if is_run(path) else find_policy(name)
    if run := path if folder is path else run_of(folder) if read_manifest(folder) else None:
        if out:
            raise UserError(f"Judgements on {name} go into its own run folder. Leave out --out.")
        return ModelRegistry(run)
    if not prompts:
        return ModelRegistry(None, Model(path.name if path.exists() else name, str(folder), name))
    # Labelling a model that is in no run begins one.
    recipe, run = resolve([f"model={name}", f"ppo.data={prompts}"], out)
    if not is_run(run):
        with exclusive(run):
            save_recipe(recipe, run)
    elif resolve([], run)[0].model != recipe.model:
        raise UserError(f"{run} is a run of another model. Choose another --out.")
    return ModelRegistry(run)


def _listen(
    listener: socket.socket, catalogue: ModelRegistry, prompts: list[Source], key: str | None
) -> None:
    import uvicorn
    from fastapi import FastAPI
    from nicegui import app as pages
    from nicegui import ui

    from trueup.pipeline.serving.chat_page import chat_page
    from trueup.pipeline.serving.label_page import label_page
    from trueup.pipeline.serving.label_queue import LabelQueue
    from trueup.pipeline.serving.openai_api import new_api
    from trueup.pipeline.serving.page_frame import frame
    from trueup.pipeline.serving.scheduler import Scheduler

    engine, app = Scheduler(), FastAPI(openapi_url=None)
    desk = LabelQueue(catalogue.run, engine, prompts) if catalogue.run else None
    engine.sampler([*catalogue.models().values()][-1])  # nothing else uses it yet
    app.mount("/v1", new_api(catalogue, engine))

    @ui.page("/")
    def chat() -> None:
        with frame("/"):
            chat_page(catalogue, engine, 1)

    @ui.page("/side-by-side")
    def side_by_side() -> None:
        with frame("/side-by-side"):
            chat_page(catalogue, engine, 2)

    @ui.page("/label")
    async def label(name: str = "", answers: int = 2) -> None:
        with frame("/label"):
            label_page(desk, "training", name, answers)

    @ui.page("/test")
    async def test(name: str = "") -> None:
        with frame("/test"):
            label_page(desk, "verdict", name, 2)

    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    kept = f"\nJudgements go into {catalogue.run}" if catalogue.run else ""
    pages.on_startup(lambda: say(f"Pages at {address} and the API at {address}/v1{kept}"))
    # NiceGUI looks through all objects for the server, and one of PyTorch's warns when it is looked at.
    warnings.filterwarnings("ignore", "`torch.distributed.reduce_op`", FutureWarning)
    ui.run_with(app, favicon="🎯", show_welcome_message=False)
    config = uvicorn.Config(
        Access(app, key), log_level="warning", proxy_headers=False, timeout_graceful_shutdown=2
    )
    uvicorn.Server(config).run([listener])
