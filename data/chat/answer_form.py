"""What a model writes around its reasoning and its answer, and reading those back out of its output."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from trueup.data.chat.reasoning import THINK_END, THINK_START


@dataclass(frozen=True)
class AnswerForm:
    """A turn is `before_answer`, the answer and `after_answer`, which ends with the end-of-turn token.

    With reasoning, it starts with `before_reasoning`, the reasoning and `after_reasoning` instead.
    """

    before_answer: str = ""
    after_answer: str = ""
    before_reasoning: str = ""
    after_reasoning: str = ""
    opened_by_prompt: str = ""  # the start tag of the reasoning, if the generation prompt ends with it
    markup_tokens: tuple[str, ...] = ()  # turn tokens that stand inside a turn, such as gpt-oss's channels
    trims_start: bool = False  # the template strips the space from that side of an answer
    trims_end: bool = False

    def read(self, output: str, *, finished: bool = True) -> str:
        """A model's output as an answer's text, with any reasoning between `<think>` tags.

        Unless it is `finished`, only the part that later output cannot change is returned.
        """
        if self.opened_by_prompt:
            return self.opened_by_prompt + self._without_markup(output, finished)
        if THINK_END in self.after_reasoning:
            opening = closing = ""  # the model writes the very tags
        else:
            opening, closing = self.before_reasoning.strip(), self.after_reasoning.strip()
        header = "" if THINK_END in self.before_answer else self.before_answer
        start = output.lstrip()
        if not finished and any(mark and mark.startswith(start) for mark in (opening, header.lstrip())):
            return ""
        if opening and start.startswith(opening):
            reasoning, closed, answer = start.removeprefix(opening).partition(closing)
            if closed:
                return THINK_START + self._without_markup(reasoning + THINK_END + answer, finished)
            reasoning = reasoning if finished else without_unfinished_mark(reasoning, [closing])
            return THINK_START + self._without_markup(reasoning, finished)
        if header.strip() and start.startswith(header.lstrip()):  # a decoder may drop its leading space
            return self._without_markup(start.removeprefix(header.lstrip()), finished)
        return self._without_markup(output.removeprefix(header), finished)

    def _without_markup(self, text: str, finished: bool) -> str:
        if not self.markup_tokens:
            return text
        text = text if finished else without_unfinished_mark(text, self.markup_tokens)
        return re.sub("|".join(map(re.escape, self.markup_tokens)), "", text)


def without_unfinished_mark(text: str, marks: Iterable[str]) -> str:
    """The text less any end of it that could be the start of one of the marks."""
    end = len(text)
    for mark in marks:
        starts = range(max(len(text) - len(mark) + 1, 0), end)
        end = next((start for start in starts if mark.startswith(text[start:])), end)
    return text[:end]
