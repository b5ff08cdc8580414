"""The pages for talking to one model, or to two side by side."""

import asyncio
import secrets

from nicegui import ui

from trueup.configs.errors import UserError
from trueup.data.types import Conversation, with_answer
from trueup.pipeline.run.models import request_for
from trueup.pipeline.serving.page_frame import card, turn
from trueup.pipeline.serving.registry import ModelRegistry
from trueup.pipeline.serving.scheduler import Scheduler
from trueup.stages.engine.generation.sampler import Request
from trueup.stages.engine.modeling.network import Network
from trueup.stages.engine.runtime.console import printable

ANSWER_TOKENS = 512


class Pane:
    """One model's side of the conversation."""

    def __init__(self, catalogue: ModelRegistry, engine: Scheduler, name: str) -> None:
        self._catalogue, self._engine, self._history = catalogue, engine, Conversation()
        with card():
            self._model = ui.select(list(catalogue.models()), value=name, label="Model").classes("w-48")
            # A reversed column stays scrolled to its end as it grows.
            with ui.element().classes("w-full flex flex-col-reverse no-wrap overflow-auto max-h-[55vh]"):
                self._turns = ui.column().classes("w-full gap-2 turns")

    def clear(self) -> None:
        self._history = []
        self._turns.clear()

    async def answer(self, message: str, system: str, temperature: float) -> None:
        turns, text = [*self._history, {"role": "user", "content": message}], ""
        with self._turns:
            turn("user", message)
            label = turn("assistant", "…")

        def requests(network: Network) -> list[Request]:
            asked = [{"role": "system", "content": system}] * bool(system) + turns
            asked = asked if network.codec.is_chat else turns[-1:]
            return [request_for(network, asked, temperature, ANSWER_TOKENS, secrets.randbits(63), quiet=True)]

        try:
            if not (model := self._catalogue.models().get(self._model.value)):
                raise UserError("A rerun has replaced this model. Load the page again.")
            async with self._engine.generating(model, 1, requests) as generation:
                async for piece in generation:
                    text += piece.text
                    label.set_text(printable(text))
        except UserError as error:
            label.classes("text-negative").set_text(str(error))
        finally:
            if text:
                self._history = with_answer(turns, text)


def chat_page(catalogue: ModelRegistry, engine: Scheduler, sides: int) -> None:
    names = list(catalogue.models())
    with ui.element().classes("columns"):
        panes = [
            Pane(catalogue, engine, name) for name in ([names[0], *names] if sides > 1 else names)[-sides:]
        ]
    answering: list[asyncio.Future[list[None]]] = []

    def stop() -> None:
        while answering:
            answering.pop().cancel()

    def send() -> None:
        if (text := message.value.strip()) and all(own.done() for own in answering):
            message.value = ""
            answering[:] = [
                asyncio.gather(*(pane.answer(text, system.value, temperature.value) for pane in panes))
            ]

    def clear() -> None:
        stop()
        for pane in panes:
            pane.clear()

    ui.context.client.on_disconnect(stop)
    with ui.row().classes("w-full items-center"):
        message = (
            ui.input("Message").props("outlined autofocus bg-color=white maxlength=100000").classes("grow")
        )
        # The Enter that completes a Korean syllable is not one to send on.
        message.on("keydown.enter", send, js_handler="(event) => event.isComposing || emit()")
        ui.button("Send", on_click=send).props("no-caps unelevated")
        ui.button("Stop", on_click=stop).props("no-caps flat")
        ui.button("Clear", on_click=clear).props("no-caps flat")
    with ui.expansion("System prompt and temperature").classes("w-full text-grey-8"):
        system = ui.input("System prompt").props("maxlength=100000").classes("w-full")
        temperature = ui.slider(min=0, max=1.5, step=0.1, value=0.7).props("label-always").classes("mt-8")
