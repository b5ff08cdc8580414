"""Tokens as they come, turned into pieces of text of whole characters, up to any stop string."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from trueup.data.chat.answer_form import AnswerForm, without_unfinished_mark
from trueup.data.chat.codec import ChatCodec


class IncrementalDetokenizer:
    """The pieces join to `ChatCodec.decode` of the tokens or, for `plain_text`, to `decode_text`."""

    def __init__(self, codec: ChatCodec, stops: Sequence[str] = (), *, plain_text: bool = False) -> None:
        self._codec, self._stops, self._decoder = codec, stops, DecodeStream(skip_special_tokens=False)
        self._form = AnswerForm() if plain_text else codec.template.form
        self._left_out = codec.turn_tokens if plain_text else codec.unspoken_tokens
        self.tokens: list[int] = []  # those taken, which end with a stop string
        self.stopped = False
        self._output = ""  # as the model wrote it
        self._released = 0  # characters of the text

    def add(self, tokens: Sequence[int]) -> str:
        """The text that is certain now. What may be the start of a stop string is held back."""
        text = ""
        for token in tokens:
            if self.stopped:
                break
            self.tokens.append(token)
            if token not in self._left_out:
                self._output += self._decoder.step(self._codec.tokenizer.backend_tokenizer, token) or ""
                text += self._release(finished=False)
        return text

    def finish(self) -> str:
        """What was held back, and bytes that never became a whole character."""
        if self.stopped:
            return ""
        self._output = self._codec.decode_without(self.tokens, self._left_out)
        return self._release(finished=True)

    def _release(self, *, finished: bool) -> str:
        text = self._form.read(self._output, finished=finished)[self._released :]
        if places := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(places)]
        text = text if finished else without_unfinished_mark(text, self._stops)
        self._released += len(text)
        return text
