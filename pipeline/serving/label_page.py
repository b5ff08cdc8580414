"""The pages on which people judge answers, either to train on or to test the aligned model blind."""

import asyncio
import random
from collections import deque
from collections.abc import Callable
from functools import partial
from urllib.parse import urlencode

from nicegui import events, ui

from trueup.configs.errors import UserError
from trueup.data.feedback import Judgement, Purpose, Question, Undo
from trueup.pipeline.serving.label_queue import LabelQueue
from trueup.pipeline.serving.page_frame import MAX_INPUT_LENGTH, card, message_bubble, on_enter, plain_text

PREFETCHED_QUESTIONS = 2  # These are sampled while the person is judging the present one.
ANSWER_COUNTS = [2, 3, 4]
MAX_NAME_LENGTH = 80
_INSTRUCTIONS = {
    "training": "Pick the better answer. The next 'trueup run' learns from your judgements.",
    "verdict": "One answer is the SFT model's and one the aligned model's. Nothing is trained on these.",
}


def label_page(queue: LabelQueue | None, purpose: Purpose, name: str, answer_count: int) -> None:
    """Draw the labelling page, or a form that asks for the person's name if the URL has none."""
    person = name.strip()[:MAX_NAME_LENGTH]
    if not queue:
        ui.label("Judgements are kept in a run folder. Serve one, or start the server with --prompts FILE.")
    elif person:
        answer_count = min(max(answer_count, ANSWER_COUNTS[0]), ANSWER_COUNTS[-1])
        LabelSession(queue, purpose, person, answer_count)
    else:
        _draw_name_form(purpose)


def _draw_name_form(purpose: Purpose) -> None:
    with card().classes("max-w-md"):
        ui.label(_INSTRUCTIONS[purpose])
        name = ui.input("Your name, to go with your judgements").props("autofocus").classes("w-full")
        with ui.row().classes("items-center").set_visibility(purpose == "training"):
            ui.label("Answers at a time")
            answer_count = ui.toggle(ANSWER_COUNTS, value=2).props("unelevated")

        def start() -> None:
            ui.navigate.to("?" + urlencode({"name": name.value, "answers": answer_count.value}))

        on_enter(name, start)
        ui.button("Start", on_click=start).props("no-caps unelevated")


class LabelSession:
    """One person's labelling page. Each judgement is on the disk before the next question appears."""

    def __init__(self, queue: LabelQueue, purpose: Purpose, person: str, answer_count: int) -> None:
        self._queue = queue
        self._purpose = purpose
        self._person = person
        self._answer_count = answer_count
        self._upcoming: deque[asyncio.Future[Question]] = deque()
        self._question: Question | None = None  # This is None while the next one is being sampled.
        self._screen_order: list[int] = []  # The answers are shuffled, so that position biases nothing.
        self._ranking: list[int] | None = None  # In ranking mode, these are the picks so far, best first.
        self._is_writing = False

        # Each keyboard shortcut maps to a button's title and its action.
        self._actions: dict[str, tuple[str, Callable[[], None]]] = {
            "R": ("Rank all", self._toggle_ranking),
            "T": ("Tie", self._tie),
            "S": ("Skip", self._skip),
            "U": ("Undo", self._undo),
            "W": ("Write a better one", self._toggle_writing),
        }
        if purpose == "verdict":
            del self._actions["R"], self._actions["W"]

        self._view = ui.column().classes("w-full")
        ui.keyboard(self._on_key, repeating=False)
        ui.context.client.on_delete(self._cancel_upcoming)
        self._advance()

    def _advance(self) -> None:
        """Move on to the next question, with a spinner until it is ready."""
        while len(self._upcoming) <= PREFETCHED_QUESTIONS:
            question = self._queue.next_question(self._person, self._purpose, self._answer_count)
            self._upcoming.append(asyncio.ensure_future(question))
        self._show(None)
        self._upcoming[0].add_done_callback(self._on_question_ready)

    def _cancel_upcoming(self) -> None:
        for future in self._upcoming:
            future.cancel()

    def _on_question_ready(self, future: asyncio.Future[Question]) -> None:
        # An undo may have put another question on the screen in the meantime.
        if future.cancelled() or self._question or future is not self._upcoming[0]:
            return
        self._upcoming.popleft()
        if error := future.exception():
            with self._view.clear():
                plain_text(str(error)).classes("text-negative")
                ui.button("Try the next", on_click=self._advance).props("no-caps unelevated")
        else:
            self._show(future.result())

    def _show(self, question: Question | None) -> None:
        self._question = question
        self._ranking = None
        self._is_writing = False
        count = len(question.answers) if question else 0
        self._screen_order = random.sample(range(count), count)
        self._draw()

    def _draw(self) -> None:
        with self._view.clear():
            self._draw_progress()
            if not self._question:
                ui.spinner(size="lg")
                return
            self._draw_question(self._question)
            if self._is_writing:
                self._draw_editor()
            else:
                self._draw_buttons()

    def _draw_progress(self) -> None:
        saved = len(self._queue.judgements_by(self._person, self._purpose))
        text = f"{self._person}: {saved:,} saved."
        if shared := self._queue.shared_pairs:
            text += f" People agree on {self._queue.agreed_pairs / shared:.0%} of {shared:,} shared pairs."
        plain_text(text).classes("text-grey-8 progress")

    def _draw_question(self, question: Question) -> None:
        with card().classes("prompt"):
            for turn in question.prompt:
                message_bubble(turn["role"], turn["content"]).classes(remove="self-end")
        ranking = self._ranking or []
        with ui.element().classes("columns"):
            for number, index in enumerate(self._screen_order, start=1):
                with card().classes("answer cursor-pointer").on("click", partial(self._pick, index)):
                    if index in ranking:
                        ui.badge(f"ranked {ranking.index(index) + 1}", color="positive")
                    else:
                        ui.badge(str(number), color="primary")
                    plain_text(question.answers[index].text)

    def _draw_buttons(self) -> None:
        if self._ranking is None:
            hint = f"Press 1 to {len(self._screen_order)}, or click the best answer."
        else:
            hint = "Now choose from best to worst. R goes back."
        ui.label(hint).classes("text-grey-8")
        with ui.row():
            for key, (title, action) in self._actions.items():
                ui.button(f"{title} ({key})", on_click=action).props("no-caps outline")

    def _draw_editor(self) -> None:
        editor = ui.textarea("Your answer").props(f"outlined autofocus bg-color=white {MAX_INPUT_LENGTH}")
        editor.classes("w-full")

        def save() -> None:
            if text := editor.value.strip():
                self._submit(written=text)

        editor.on("keydown.ctrl.enter", save)
        editor.on("keydown.meta.enter", save)
        editor.on("keydown.esc", self._toggle_writing)
        with ui.row():
            ui.button("Save (Ctrl+Enter)", on_click=save).props("no-caps unelevated")
            ui.button("Cancel (Esc)", on_click=self._toggle_writing).props("no-caps outline")

    def _on_key(self, event: events.KeyEventArguments) -> None:
        has_modifier = event.modifiers.ctrl or event.modifiers.meta or event.modifiers.alt
        if not event.action.keydown or has_modifier or self._is_writing:
            return
        # The code names the physical key, so the shortcuts also work with a Korean keyboard layout.
        key = event.key.code.removeprefix("Key").removeprefix("Digit").removeprefix("Numpad")
        if key in self._actions:
            _, action = self._actions[key]
            action()
        elif key.isdigit() and 0 < int(key) <= len(self._screen_order):
            self._pick(self._screen_order[int(key) - 1])

    def _pick(self, index: int) -> None:
        """Pick the best answer or, in ranking mode, the best of those that are left."""
        earlier_picks = self._ranking or []
        if self._is_writing or index in earlier_picks:
            return
        picks = [*earlier_picks, index]
        count = len(self._screen_order)
        # The last rank follows from the others, but it is waited for all the same.
        # People press its key anyway, and that key press must not judge the next question.
        if self._ranking is not None and len(picks) < count:
            self._ranking = picks
            self._draw()
            return
        ranks = [len(picks) + 1] * count  # The answers that were not picked tie for last place.
        for rank, picked in enumerate(picks, start=1):
            ranks[picked] = rank
        self._submit(ranks=ranks)

    def _tie(self) -> None:
        self._submit(ranks=[1] * len(self._screen_order))

    def _skip(self) -> None:
        self._submit()

    def _toggle_ranking(self) -> None:
        self._ranking = [] if self._ranking is None else None
        self._draw()

    def _toggle_writing(self) -> None:
        self._is_writing = bool(self._question) and not self._is_writing
        self._draw()

    def _submit(self, *, ranks: list[int] | None = None, written: str | None = None) -> None:
        if not self._question:
            return
        # The question may be an earlier judgement, whose id, person and ranks must not be copied.
        question = self._question.model_dump(include=set(Question.model_fields))
        judgement = Judgement(
            **question, person=self._person, shown=self._screen_order, ranks=ranks, written=written
        )
        if self._try_to_save(judgement):
            self._advance()

    def _undo(self) -> None:
        """Withdraw the person's last judgement, and show its question again before the present one."""
        judgements = self._queue.judgements_by(self._person, self._purpose)
        if not judgements:
            return
        last = judgements[-1]
        if not self._try_to_save(Undo(undo=last.id, person=self._person)):
            return
        if self._question:
            postponed = asyncio.get_running_loop().create_future()
            postponed.set_result(self._question)
            self._upcoming.appendleft(postponed)
        self._show(last)

    def _try_to_save(self, record: Judgement | Undo) -> bool:
        try:
            self._queue.save(record)
        except UserError as error:
            ui.notify(str(error), type="negative")
            return False
        return True
