"""Conversations to token ids. Every stage encodes through here, so they all see the same ids."""

import bisect
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from trueup.configs.errors import UserError
from trueup.data.examples import Example, with_answer
from trueup.data.tokenizer import CONTINUATION_TEMPLATE, has_chat_template, set_template
from trueup.data.turns import Conversation

Tokens = NDArray[np.int32]

# Put inside a special token's name in users' text. The text is tokenised in pieces between these marks,
# so the name stays text and cannot forge a turn. U+FDD0 is reserved for such internal use.
_BREAK = "\ufdd0"


@dataclass(frozen=True)
class Encoded:
    ids: Tokens
    answer_mask: NDArray[np.bool_]  # true on the assistant's text and the token that ends its turn
    shortened: bool = False  # the oldest turns were left out
    cut: bool = False  # the last answer lost its end, and so has no end-of-turn token


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}


def special_names(tokenizer: Any) -> re.Pattern[str]:
    names = (re.escape(name) for name in special_tokens(tokenizer).values() if len(name) > 1)
    return re.compile("|".join(names) or "(?!)")


def defused(conversation: Conversation, names: re.Pattern[str], mark: str) -> Conversation:
    """With the mark inside each of those names, so that it stays text."""
    return [
        {**turn, "content": names.sub(lambda match: match[0][0] + mark + match[0][1:], turn["content"])}
        for turn in conversation
    ]


class ChatCodec:
    """A tokenizer with its template, and what follows from them."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.is_chat = has_chat_template(tokenizer)
        if not tokenizer.chat_template:
            set_template(tokenizer, CONTINUATION_TEMPLATE)
        special, self._special_names = special_tokens(tokenizer), special_names(tokenizer)

        probe = self._render(with_answer([{"role": "user", "content": "Q"}], "ANSWER"))
        ending = [token for token in self._tokenize(probe.rpartition("ANSWER")[2])[0] if token in special]
        if not ending:
            raise UserError(
                f"The chat template of {tokenizer.name_or_path} ends an answer with no special token, "
                "so the model could not learn to stop. Use a model whose template has one."
            )
        self.end_of_turn: int = ending[0]
        self.stop_tokens: set[int] = {self.end_of_turn, tokenizer.eos_token_id} - {None}

    def encode_prompt(self, prompt: Conversation) -> Tokens:
        return np.array(self._tokenize(self._render(prompt, cue=True))[0], np.int32)

    def fit_prompt(self, prompt: Conversation, room: int) -> Conversation:
        """Leave out the fewest oldest turns for the prompt to fit. The system and last user turn stay."""
        system = prompt[:1] if prompt[0]["role"] == "system" else []
        openings = [index for index, turn in enumerate(prompt) if turn["role"] == "user"][1:]

        def from_opening(count: int) -> Conversation:
            return system + prompt[openings[count - 1] :] if count else prompt

        def fits(count: int) -> bool:
            return len(self.encode_prompt(from_opening(count))) <= room

        if not openings or fits(0):
            return prompt
        return from_opening(bisect.bisect_left(range(len(openings)), True, lo=1, key=fits))

    def encode(self, example: Example, max_length: int, *, cut: bool = True) -> list[Encoded]:
        """The prompt with each answer. Old turns go first, alike for all answers; then answers are cut."""
        prompt = example.prompt
        whole = [self._whole(prompt, answer) for answer in example.answers]
        if (excess := max(len(ids) for _, ids, _ in whole) - max_length) > 0:
            prompt = self.fit_prompt(prompt, len(self.encode_prompt(prompt)) - excess)
            whole = [self._whole(prompt, answer) for answer in example.answers]
        answered = [index for index, turn in enumerate(prompt) if turn["role"] == "assistant" and index]
        answered = [index for index in answered if index - len(prompt) not in example.untaught]
        *earlier, last = (self._render(prompt[:index], cue=True) for index in [*answered, len(prompt)])
        encoded = []
        for text, ids, ends in whole:
            # Some templates rewrite history as a chat grows. Such turns are context, and are not taught.
            starts = [len(before) for before in earlier if text.startswith(before)]
            starts.append(len(last if text.startswith(last) else os.path.commonprefix([text, last])))  # noqa: RUF071
            mask = np.zeros(len(ids), bool)
            for start in starts:
                first = bisect.bisect_right(ends, start)
                mask[first : ids.index(self.end_of_turn, first) + 1] = True
            kept = max_length if cut else len(ids)
            tokens = np.array(ids[:kept], np.int32)
            encoded.append(Encoded(tokens, mask[:kept], len(prompt) < len(example.prompt), len(ids) > kept))
        return encoded

    def decode(self, answer: list[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode(answer, skip_special_tokens=True))

    def _whole(self, prompt: Conversation, answer: str) -> tuple[str, list[int], list[int]]:
        """A finished conversation's text and tokens, up to the last end of turn."""
        text = self._render(with_answer(prompt, answer))
        ids, ends = self._tokenize(text)
        length = len(ids) - ids[::-1].index(self.end_of_turn)
        return text, ids[:length], ends[:length]

    def _render(self, conversation: Conversation, *, cue: bool = False) -> str:
        safe = defused(conversation, self._special_names, _BREAK)
        try:
            return str(self.tokenizer.apply_chat_template(safe, tokenize=False, add_generation_prompt=cue))
        except TemplateError as error:
            raise UserError(
                f"The model's chat template refuses the conversation that starts "
                f"{conversation[0]['content'][:60]!r}: {error}. Fix or remove that record."
            ) from None

    def _tokenize(self, text: str) -> tuple[list[int], list[int]]:
        """Token ids, and the character at which each token ends."""
        backend = self.tokenizer.backend_tokenizer
        # The wrapper leaves its last call's settings on the backend.
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = False
        ids: list[int] = []
        ends: list[int] = []
        offset = 0
        for piece in text.split(_BREAK):
            encoding = backend.encode(piece, add_special_tokens=False)
            ids += encoding.ids
            ends += [offset + end for _, end in encoding.offsets]
            offset += len(piece) + 1
        return ids, ends
