"""Puts the API and the pages together as one web application, and runs it."""

import socket
import warnings

import nicegui
import uvicorn
from fastapi import FastAPI
from nicegui import ui

from trueup.configs.sources import Source
from trueup.pipeline.serving.auth import AccessControl
from trueup.pipeline.serving.chat_page import chat_page
from trueup.pipeline.serving.label_page import label_page
from trueup.pipeline.serving.label_queue import LabelQueue
from trueup.pipeline.serving.openai_api import create_api
from trueup.pipeline.serving.page_frame import page_frame
from trueup.pipeline.serving.registry import ModelRegistry
from trueup.pipeline.serving.scheduler import Scheduler
from trueup.stages.engine.runtime.console import say


def run_app(
    listener: socket.socket, registry: ModelRegistry, prompt_sources: list[Source], api_key: str | None
) -> None:
    """Serve on an open socket until the process is stopped."""
    scheduler = Scheduler()
    label_queue = LabelQueue(registry.run, scheduler, prompt_sources) if registry.run else None
    # The newest model is loaded now, so that the first request is quick.
    # That is safe in this thread only because the scheduler has no work yet.
    *_, newest_policy = registry.policies().values()
    scheduler.load_sampler(newest_policy)

    app = FastAPI(openapi_url=None)
    app.mount("/v1", create_api(registry, scheduler))
    _register_pages(registry, scheduler, label_queue)
    nicegui.app.on_startup(lambda: _announce(listener, registry))
    # NiceGUI searches all live objects for the server, and one of PyTorch's warns when it is inspected.
    warnings.filterwarnings("ignore", "`torch.distributed.reduce_op`", FutureWarning)
    ui.run_with(app, favicon="🎯", show_welcome_message=False)

    config = uvicorn.Config(
        AccessControl(app, api_key), log_level="warning", proxy_headers=False, timeout_graceful_shutdown=2
    )
    uvicorn.Server(config).run([listener])


def _register_pages(registry: ModelRegistry, scheduler: Scheduler, label_queue: LabelQueue | None) -> None:
    """A page function's parameters come from the URL's query string."""

    @ui.page("/")
    def chat() -> None:
        with page_frame("/"):
            chat_page(registry, scheduler, side_by_side=False)

    @ui.page("/side-by-side")
    def side_by_side() -> None:
        with page_frame("/side-by-side"):
            chat_page(registry, scheduler, side_by_side=True)

    @ui.page("/label")
    async def label(name: str = "", answers: int = 2) -> None:
        with page_frame("/label"):
            label_page(label_queue, "training", name, answers)

    @ui.page("/test")
    async def test(name: str = "") -> None:
        with page_frame("/test"):
            label_page(label_queue, "verdict", name, 2)


def _announce(listener: socket.socket, registry: ModelRegistry) -> None:
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    say(f"Pages at {address} and the API at {address}/v1")
    if registry.run:
        say(f"Judgements go into {registry.run}")
