"""The pages on which people judge answers: to train on, or to test the aligned model."""

import asyncio
import random
from collections import deque
from functools import partial
from urllib.parse import urlencode

from nicegui import events, ui

from trueup.configs.errors import UserError
from trueup.data import feedback
from trueup.data.feedback import Judgement, Purpose, Question, Undo
from trueup.pipeline.serving.label_queue import LabelQueue
from trueup.pipeline.serving.page_frame import card, said, turn

AHEAD = 2  # items that are being made while one is judged
_ABOUT = {
    "training": "Pick the better answer. The next 'trueup run' learns from your judgements.",
    "verdict": "One answer is the SFT model's and one the aligned model's. Nothing is trained on these.",
}


def label_page(desk: LabelQueue | None, purpose: Purpose, name: str, answers: int) -> None:
    if not desk:
        ui.label("Judgements are kept in a run folder. Serve one, or start the server with --prompts FILE.")
    elif name.strip():
        LabelSession(desk, purpose, name.strip()[:80], min(max(answers, 2), 4))
    else:
        with card().classes("max-w-md"):
            ui.label(_ABOUT[purpose])
            person = ui.input("Your name, to go with your judgements").props("autofocus").classes("w-full")
            with ui.row().classes("items-center").set_visibility(purpose == "training"):
                ui.label("Answers at a time")
                count = ui.toggle([2, 3, 4], value=2).props("unelevated")

            def start() -> None:
                ui.navigate.to("?" + urlencode({"name": person.value, "answers": count.value}))

            person.on("keydown.enter", start, js_handler="(event) => event.isComposing || emit()")
            ui.button("Start", on_click=start).props("no-caps unelevated")


class LabelSession:
    """One person's page. A judgement is on the disk before the next item shows."""

    def __init__(self, desk: LabelQueue, purpose: Purpose, person: str, count: int) -> None:
        self._desk, self._purpose, self._person, self._count = desk, purpose, person, count
        self._coming: deque[asyncio.Future[Question]] = deque()
        self._question: Question | None = None
        self._order: list[int] = []
        self._ranked: list[int] | None = None  # while ranking: the answers chosen so far, best first
        self._writing = False
        self._actions = {"T": ("Tie", self._tie), "S": ("Skip", self._judge), "U": ("Undo", self._undo)}
        if purpose == "training":
            self._actions = {
                "R": ("Rank all", self._rank),
                **self._actions,
                "W": ("Write a better one", self._write),
            }
        self._view = ui.column().classes("w-full")
        ui.keyboard(self._key, repeating=False)
        ui.context.client.on_delete(lambda: [own.cancel() for own in self._coming])
        self._advance()

    def _advance(self) -> None:
        while len(self._coming) <= AHEAD:
            self._coming.append(
                asyncio.ensure_future(self._desk.next_for(self._person, self._purpose, self._count))
            )
        self._present(None)
        self._coming[0].add_done_callback(self._arrived)

    def _arrived(self, coming: asyncio.Future[Question]) -> None:
        if coming.cancelled() or self._question or coming is not self._coming[0]:  # an undo came between
            return
        self._coming.popleft()
        if error := coming.exception():
            with self._view.clear():
                said(str(error)).classes("text-negative")
                ui.button("Try the next", on_click=self._advance).props("no-caps unelevated")
        else:
            self._present(coming.result())

    def _present(self, question: Question | None) -> None:
        self._question, self._ranked, self._writing = question, None, False
        count = len(question.answers) if question else 0
        self._order = random.sample(range(count), count)
        self._draw()

    def _draw(self) -> None:
        done = len(self._desk.made_by(self._person, self._purpose))
        agreed, shared = feedback.agreement(list(self._desk.judgements.values()))
        agreement = f" People agree on {agreed / shared:.0%} of {shared:,} shared pairs." if shared else ""
        with self._view.clear():
            said(f"{self._person}: {done:,} saved.{agreement}").classes("text-grey-8 progress")
            if not self._question:
                ui.spinner(size="lg")
                return
            with card().classes("prompt"):
                for own in self._question.prompt:
                    turn(own["role"], own["content"]).classes(remove="self-end")
            with ui.element().classes("columns"):
                for number, index in enumerate(self._order, start=1):
                    with card().classes("answer cursor-pointer").on("click", partial(self._pick, index)):
                        place = (
                            self._ranked.index(index) + 1 if self._ranked and index in self._ranked else None
                        )
                        ui.badge(
                            f"ranked {place}" if place else str(number),
                            color="positive" if place else "primary",
                        )
                        said(self._question.answers[index].text)
            if self._writing:
                self._draw_editor()
                return
            hint = "Now choose from best to worst. R goes back." if self._ranked is not None else None
            ui.label(hint or f"Press 1 to {len(self._order)}, or click the best answer.").classes(
                "text-grey-8"
            )
            with ui.row():
                for key, (title, action) in self._actions.items():
                    ui.button(f"{title} ({key})", on_click=lambda action=action: action()).props(
                        "no-caps outline"
                    )

    def _draw_editor(self) -> None:
        text = (
            ui.textarea("Your answer")
            .props("outlined autofocus bg-color=white maxlength=100000")
            .classes("w-full")
        )

        def save() -> None:
            if text.value.strip():
                self._judge(written=text.value.strip())

        text.on("keydown.ctrl.enter", save).on("keydown.meta.enter", save).on("keydown.esc", self._write)
        with ui.row():
            ui.button("Save (Ctrl+Enter)", on_click=save).props("no-caps unelevated")
            ui.button("Cancel (Esc)", on_click=self._write).props("no-caps outline")

    def _key(self, event: events.KeyEventArguments) -> None:
        held = event.modifiers
        if not event.action.keydown or held.ctrl or held.meta or held.alt or self._writing:
            return
        # By the key's place, so that it works with a Korean layout too.
        key = event.key.code.removeprefix("Key").removeprefix("Digit").removeprefix("Numpad")
        if key in self._actions:
            self._actions[key][1]()
        elif key.isdigit() and 0 < int(key) <= len(self._order):
            self._pick(self._order[int(key) - 1])

    def _pick(self, index: int) -> None:
        if self._writing or index in (self._ranked or ()):
            return
        chosen, count = [*(self._ranked or ()), index], len(self._order)
        # The last place follows from the others, but people press its key, which must not hit the next item.
        if self._ranked is None or len(chosen) == count:
            self._judge([chosen.index(own) + 1 if own in chosen else len(chosen) + 1 for own in range(count)])
        else:
            self._ranked = chosen
            self._draw()

    def _tie(self) -> None:
        self._judge([1] * len(self._order))

    def _rank(self) -> None:
        self._ranked = [] if self._ranked is None else None
        self._draw()

    def _write(self) -> None:
        self._writing = bool(self._question) and not self._writing
        self._draw()

    def _judge(self, ranks: list[int] | None = None, written: str | None = None) -> None:
        if self._question:
            asked = self._question.model_dump(include=set(Question.model_fields))
            if self._saved(
                Judgement(**asked, person=self._person, shown=self._order, ranks=ranks, written=written)
            ):
                self._advance()

    def _undo(self) -> None:
        made = self._desk.made_by(self._person, self._purpose)
        if made and self._saved(Undo(undo=made[-1].id, person=self._person)):
            if self._question:
                self._coming.appendleft(asyncio.get_running_loop().create_future())
                self._coming[0].set_result(self._question)
            self._present(made[-1])

    def _saved(self, record: Judgement | Undo) -> bool:
        try:
            self._desk.record(record)
        except UserError as error:
            ui.notify(str(error), type="negative")
            return False
        return True
