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
    trims_start: bool = False  # whether the template strips whitespace from the start of an answer
    trims_end: bool = False  # the same for its end

    def read(self, output: str, *, finished: bool = True) -> str:
        """A model's output as an answer's text, with any reasoning between `<think>` tags.

        Unless it is `finished`, only the part that later output cannot change is returned.
        """
        if self.opened_by_prompt:
            return self.opened_by_prompt + self._without_markup(output, finished)
        opening = self.before_reasoning.strip()
        closing = self.after_reasoning.strip()
        if THINK_END in self.after_reasoning:
            opening = ""  # The model writes the `<think>` tags itself, so there is nothing to translate.
        header = "" if THINK_END in self.before_answer else self.before_answer
        trimmed = output.lstrip()
        may_become_mark = any(mark and mark.startswith(trimmed) for mark in (opening, header.lstrip()))
        if may_become_mark and not finished:
            return ""
        if opening and trimmed.startswith(opening):
            reasoning, closed, answer = trimmed.removeprefix(opening).partition(closing)
            if closed:
                return THINK_START + self._without_markup(reasoning + THINK_END + answer, finished)
            if not finished:
                reasoning = without_unfinished_mark(reasoning, [closing])
            return THINK_START + self._without_markup(reasoning, finished)
        # A decoder may drop the header's leading space.
        if header.strip() and trimmed.startswith(header.lstrip()):
            return self._without_markup(trimmed.removeprefix(header.lstrip()), finished)
        return self._without_markup(output.removeprefix(header), finished)

    def _without_markup(self, text: str, finished: bool) -> str:
        if not self.markup_tokens:
            return text
        if not finished:
            text = without_unfinished_mark(text, self.markup_tokens)
        return re.sub("|".join(map(re.escape, self.markup_tokens)), "", text)


def without_unfinished_mark(text: str, marks: Iterable[str]) -> str:
    """The text without its longest ending that could be the start of one of the marks."""
    end = len(text)
    for mark in marks:
        earliest = max(len(text) - len(mark) + 1, 0)
        for start in range(earliest, end):
            if mark.startswith(text[start:]):
                end = start
                break
    return text[:end]
