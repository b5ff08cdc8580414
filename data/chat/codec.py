"""Conversations to token ids and back. Every stage encodes through here, so they all see the same ids.

For each assistant turn, the model sees the tokens that it would see at inference. It learns that answer, its
reasoning and the token that ends the turn, and nothing else.
"""

import bisect
import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trueup.data.chat.renderer import TOKEN_BREAK
from trueup.data.chat.template import ChatTemplate
from trueup.data.chat.template_patches import accept_plain_chats, think_by_default
from trueup.data.prefixes import shared_length
from trueup.data.tokenizer import (
    CONTINUATION_TEMPLATE,
    add_chat_template,
    has_chat_template,
    set_template,
    token_ids,
)
from trueup.data.types import SEPARATOR, Conversation, Example, Tokens, with_answer

# This much of a text's end is enough to tell how whatever follows it is tokenised.
_CONTEXT_CHARACTERS = 64


@dataclass(frozen=True)
class Encoded:
    """One training sequence with its loss mask."""

    ids: Tokens
    answer_mask: NDArray[np.bool_]  # true on what the assistant writes, with the token that ends its turn
    shortened: bool = False  # the oldest turns were left out
    cut: bool = False  # the last answer lost its end, and so has no end-of-turn token


@dataclass(frozen=True)
class _Sequence:
    """A sequence while it is being built."""

    text: str
    ids: list[int]
    mask: list[bool]
    retokenises: bool = True  # tokenising `text` as a whole gives `ids` again

    def encoded(self, max_length: int | None, shortened: bool) -> Encoded:
        ids = np.array(self.ids[:max_length], np.int32)
        mask = np.array(self.mask[:max_length], bool)
        return Encoded(ids, mask, shortened, cut=len(ids) < len(self.ids))


class ChatCodec:
    """A tokenizer with its chat template, and the ids of the tokens that structure and end a turn."""

    def __init__(self, tokenizer: Any, eos_ids: Iterable[int] = ()) -> None:
        """`eos_ids` are the model's own end-of-sequence tokens, from its generation config."""
        self.tokenizer = tokenizer
        self.is_chat = has_chat_template(tokenizer)
        if not tokenizer.chat_template:
            set_template(tokenizer, CONTINUATION_TEMPLATE)
        accept_plain_chats(tokenizer)
        self.eos_ids = {
            token for token in (*eos_ids, tokenizer.eos_token_id) if token in range(len(tokenizer))
        }
        self.template = ChatTemplate(tokenizer, tokenizer.convert_ids_to_tokens(sorted(self.eos_ids)))

        id_of = tokenizer.convert_tokens_to_ids
        self.end_of_turn: int = id_of(self.template.end_of_turn)
        self.end_of_call: int = id_of(self.template.end_of_call)
        self.stop_tokens = {self.end_of_turn, self.end_of_call, *self.eos_ids}
        self.turn_tokens: set[int] = set(id_of(list(self.template.turn_tokens)))
        # These are left out of an answer before it is decoded. `AnswerForm.read` needs to see the others.
        self.unspoken_tokens = self.turn_tokens - set(id_of(list(self.template.form.markup_tokens)))

    def encode_prompt(self, prompt: Conversation) -> Tokens:
        return np.array(self._tokenize(self.template.prompt(prompt)), np.int32)

    def fit_prompt(self, prompt: Conversation, room: int) -> Conversation:
        """Drop as few of the oldest turns as it takes to fit `room` tokens.

        The system turn and the last user turn always stay, so the result may still be too long.
        """
        system = prompt[:1] if prompt[0]["role"] == "system" else []
        questions = [
            index
            for index, turn in enumerate(prompt)
            if turn["role"] == "user" and not turn["content"].startswith("<tool_response>")
        ]

        def without_exchanges(count: int) -> Conversation:
            return system + prompt[questions[count] :]

        def fits(turns: Conversation) -> bool:
            return len(self.encode_prompt(turns)) <= room

        if len(questions) < 2 or fits(prompt):
            return prompt
        # If no smaller count fits, the search returns the largest, which leaves only the last question.
        counts = range(len(questions) - 1)
        fewest = bisect.bisect_left(counts, True, lo=1, key=lambda count: fits(without_exchanges(count)))
        return without_exchanges(fewest)

    def encode(self, example: Example, max_length: int, *, cut: bool = True) -> list[Encoded]:
        """One sequence for each answer, all with the same prompt.

        To fit `max_length`, the oldest turns are dropped first. Then, with `cut`, answers are truncated.
        """
        prompt, sequences = self._fit(example, max_length)
        shortened = len(prompt) < len(example.prompt)
        return [sequence.encoded(max_length if cut else None, shortened) for sequence in sequences]

    def encode_chat(self, example: Example, max_length: int) -> list[Encoded]:
        """The sequences that train on every assistant turn of a chat.

        That is one sequence, unless the template renders a turn differently once another follows it.
        """
        prompt, (last_turn_only,) = self._fit(example, max_length)
        shortened = len(prompt) < len(example.prompt)
        earlier_answers = [
            index
            for index, turn in enumerate(prompt)
            if index > 0
            and turn["role"] == "assistant"
            and index - len(prompt) not in example.untrained_turns
        ]
        if not earlier_answers:
            return [last_turn_only.encoded(max_length, shortened)]

        turns = with_answer(prompt, example.answers[0])
        sequences: list[_Sequence] = []
        for index in [*earlier_answers, len(prompt)]:
            context = turns[:index]
            text = self.template.prompt(context)
            if sequences and sequences[-1].retokenises and text.startswith(sequences[-1].text):
                previous = sequences.pop()
                before = self._append_text(previous, text.removeprefix(previous.text), trained=False)
            else:
                before = self._prompt_sequence(text)
            sequences.append(self._append_answer(before, context, turns[index]["content"]))
        return [sequence.encoded(max_length, shortened) for sequence in sequences]

    def decode(self, answer: Sequence[int]) -> str:
        """The text of an answer that the model wrote, with any reasoning between `<think>` tags."""
        return self.template.form.read(self.decode_without(answer, self.unspoken_tokens))

    def decode_text(self, tokens: Sequence[int]) -> str:
        """Plain text that the model read or continued, outside any chat."""
        return self.decode_without(tokens, self.turn_tokens)

    def decode_without(self, tokens: Sequence[int], left_out: set[int]) -> str:
        kept = [token for token in tokens if token not in left_out]
        return str(self.tokenizer.backend_tokenizer.decode(kept, skip_special_tokens=False))

    def _fit(self, example: Example, max_length: int) -> tuple[Conversation, list[_Sequence]]:
        """The prompt without the turns that do not fit, and its sequence with each answer."""

        def with_answers(prompt: Conversation) -> tuple[_Sequence, list[_Sequence]]:
            before = self._prompt_sequence(self.template.prompt(prompt))
            return before, [self._append_answer(before, prompt, answer) for answer in example.answers]

        before, sequences = with_answers(example.prompt)
        excess = max(len(sequence.ids) for sequence in sequences) - max_length
        if excess <= 0:
            return example.prompt, sequences
        prompt = self.fit_prompt(example.prompt, len(before.ids) - excess)
        if len(prompt) < len(example.prompt):
            _, sequences = with_answers(prompt)
        return prompt, sequences

    def _prompt_sequence(self, prompt_text: str) -> _Sequence:
        ids = self._tokenize(prompt_text)
        return _Sequence(prompt_text, ids, [False] * len(ids))

    def _append_answer(self, before: _Sequence, prompt: Conversation, answer: str) -> _Sequence:
        if self.is_chat:
            return self._append_text(before, self.template.completion(prompt, answer), trained=True)
        # A model that does not chat continues one text, so a token may span the prompt's end.
        separator = "" if answer[:1].isspace() else prompt[-1].get(SEPARATOR, "")
        text = before.text + self.template.completion(prompt, separator + answer)
        ids = self._tokenize(text)
        shared = shared_length(before.ids, ids)
        return _Sequence(text, ids, before.mask[:shared] + [True] * (len(ids) - shared))

    def _append_text(self, sequence: _Sequence, text: str, *, trained: bool) -> _Sequence:
        """The sequence with more text. Its earlier tokens never change, just as during generation."""
        first, *pieces = text.split(TOKEN_BREAK)
        context = sequence.text[-_CONTEXT_CHARACTERS:].rpartition(TOKEN_BREAK)[2]
        joined = self._tokenize_after(context, first)
        ids = self._tokenize_apart(first) if joined is None else joined
        for piece in pieces:
            ids += self._tokenize_apart(piece)
        retokenises = sequence.retokenises and joined is not None
        return _Sequence(
            sequence.text + text, sequence.ids + ids, sequence.mask + [trained] * len(ids), retokenises
        )

    def _tokenize(self, text: str) -> list[int]:
        first, *pieces = text.split(TOKEN_BREAK)
        ids = token_ids(self.tokenizer, first)
        for piece in pieces:
            ids += self._tokenize_apart(piece)
        return ids

    def _tokenize_after(self, context: str, text: str) -> list[int] | None:
        """The text's tokens where it follows the context, or None if that changes the context's tokens."""
        alone = token_ids(self.tokenizer, context)
        together = token_ids(self.tokenizer, context + text)
        return together[len(alone) :] if together[: len(alone)] == alone else None

    def _tokenize_apart(self, text: str) -> list[int]:
        """Tokens for the middle of a text. Given it alone, SentencePiece would put a space before it."""
        for context in ("\n", self.template.end_of_turn):
            ids = self._tokenize_after(context, text)
            if ids:
                return ids
        return token_ids(self.tokenizer, text)


def codec_for_training(tokenizer: Any, *, chats: bool, thinks: bool = False) -> ChatCodec:
    """A codec on a copy of the tokenizer, with the template that a stage would train with.

    `chats` gives a base model a chat template, and `thinks` switches the template's thinking mode on.
    """
    tokenizer = copy.deepcopy(tokenizer)
    if chats and not has_chat_template(tokenizer):
        add_chat_template(tokenizer)
    if thinks and tokenizer.chat_template:
        think_by_default(tokenizer)
    return ChatCodec(tokenizer)
