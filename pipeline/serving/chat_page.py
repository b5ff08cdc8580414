"""The pages for chatting with one model, or with two side by side."""

import asyncio
import secrets

from nicegui import ui

from trueup.configs.errors import UserError
from trueup.data.types import Conversation, with_answer
from trueup.pipeline.run.models import chat_turns, request_for
from trueup.pipeline.serving.page_frame import MAX_INPUT_LENGTH, card, message_bubble, on_enter
from trueup.pipeline.serving.registry import ModelRegistry
from trueup.pipeline.serving.scheduler import Scheduler
from trueup.stages.engine.generation.sampler import Request
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import printable

MAX_NEW_TOKENS = 512


class ChatPane:
    """One model's side of the conversation, with a menu to choose the model."""

    def __init__(self, registry: ModelRegistry, scheduler: Scheduler, model_name: str) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._history: Conversation = []
        with card():
            self._menu = ui.select(list(registry.policies()), value=model_name, label="Model").classes("w-48")
            # A reversed column stays scrolled to its end as it grows.
            with ui.element().classes("w-full flex flex-col-reverse no-wrap overflow-auto max-h-[55vh]"):
                self._transcript = ui.column().classes("w-full gap-2 turns")

    def clear(self) -> None:
        self._history = []
        self._transcript.clear()

    async def answer(self, message: str, system_prompt: str, temperature: float) -> None:
        """Stream the answer into the pane. If it is cancelled, the text so far stays in the conversation."""
        turns = [*self._history, {"role": "user", "content": message}]
        with self._transcript:
            message_bubble("user", message)
            bubble = message_bubble("assistant", "…")

        def make_requests(network: Network) -> list[Request]:
            prompt = chat_turns(network, turns, system_prompt)
            return [
                request_for(network, prompt, temperature, MAX_NEW_TOKENS, secrets.randbits(63), quiet=True)
            ]

        text = ""
        try:
            model = self._registry.policies().get(self._menu.value)
            if not model:
                raise UserError("A rerun has replaced this model. Load the page again.")
            async with self._scheduler.generating(model, 1, make_requests) as generation:
                async for chunk in generation:
                    text += chunk.text
                    bubble.set_text(printable(text))
        except UserError as error:
            bubble.classes("text-negative").set_text(str(error))
        finally:
            if text:
                self._history = with_answer(turns, text)


def chat_page(registry: ModelRegistry, scheduler: Scheduler, *, side_by_side: bool) -> None:
    """Draw the page with the newest model and, if `side_by_side`, with the one before it."""
    *older_names, newest_name = registry.policies()
    names = [newest_name]
    if side_by_side:
        names.insert(0, older_names[-1] if older_names else newest_name)
    with ui.element().classes("columns"):
        panes = [ChatPane(registry, scheduler, name) for name in names]
    answering: asyncio.Future[list[None]] | None = None

    def stop() -> None:
        nonlocal answering
        if answering:
            answering.cancel()
            answering = None

    def send() -> None:
        nonlocal answering
        text = message.value.strip()
        if not text or (answering and not answering.done()):
            return
        message.value = ""
        answers = [pane.answer(text, system_prompt.value, temperature.value) for pane in panes]
        answering = asyncio.gather(*answers)

    def clear() -> None:
        stop()
        for pane in panes:
            pane.clear()

    ui.context.client.on_disconnect(stop)
    with ui.row().classes("w-full items-center"):
        message = ui.input("Message").props(f"outlined autofocus bg-color=white {MAX_INPUT_LENGTH}")
        message.classes("grow")
        on_enter(message, send)
        ui.button("Send", on_click=send).props("no-caps unelevated")
        ui.button("Stop", on_click=stop).props("no-caps flat")
        ui.button("Clear", on_click=clear).props("no-caps flat")
    with ui.expansion("System prompt and temperature").classes("w-full text-grey-8"):
        system_prompt = ui.input("System prompt").props(MAX_INPUT_LENGTH).classes("w-full")
        temperature = ui.slider(min=0, max=1.5, step=0.1, value=0.7).props("label-always").classes("mt-8")
