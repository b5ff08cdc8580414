"""Running a chat template's Jinja, so that nothing in a user's text can forge a turn."""

import re
from collections.abc import Iterable
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.chat.template_patches import policy_template
from trueup.data.chat.tools import Message, json_text
from trueup.data.tokenizer import markup_tokens, token_ids

# This is put inside a turn token's name in a user's text. The text is tokenised in pieces between these
# marks, so the name stays text. Unicode reserves the character for internal use.
TOKEN_BREAK = "\ufdd0"

_MATCHES_NOTHING = "(?!)"


class Unrenderable(UserError):
    """The template would lose part of one conversation. A stage drops that record, and counts it."""

    def __init__(self, part: str) -> None:
        super().__init__(f"The model's chat template cannot show {part} of this conversation.")
        self.reason = f"dropped: the chat template cannot show {part}"


class Renderer:
    """A tokenizer's `apply_chat_template`, with turn tokens escaped in whatever it is given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._markup_tokens = markup_tokens(tokenizer)
        # A tokenizer may have a second template for tool use. A reward model's template wraps the policy's.
        self._source = policy_template(tokenizer.get_chat_template())
        self.source_with_tools = policy_template(tokenizer.get_chat_template(tools=[]))
        # `ChatTemplate` sets these two once it has probed the template.
        self.turn_token_pattern = re.compile(_MATCHES_NOTHING)
        self.arguments_as_json = False

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, *, generation_prompt: bool = True
    ) -> str:
        if self.arguments_as_json:
            messages = [_with_arguments_as_json(message) for message in messages]
        text = self._tokenizer.apply_chat_template(
            escape_names(messages, self.turn_token_pattern, TOKEN_BREAK),
            tools=escape_names(tools, self.turn_token_pattern, TOKEN_BREAK),
            chat_template=self.source_with_tools if tools else self._source,
            add_generation_prompt=generation_prompt,
            tokenize=False,
        )
        return str(text)

    def markup_in(self, text: str) -> list[str]:
        """The special tokens and tag-like added tokens in the text, in order."""
        tokens = token_ids(self._tokenizer, text)
        return [self._markup_tokens[token] for token in tokens if token in self._markup_tokens]


def names_pattern(names: Iterable[str]) -> re.Pattern[str]:
    """A pattern that matches any of the token names. One of a single character cannot be escaped."""
    longest_first = sorted((name for name in names if len(name) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)


def escape_names(value: Any, names: re.Pattern[str], mark: str) -> Any:
    """Put the mark inside each of the names, in a text or in all the texts of nested lists and dicts."""
    if isinstance(value, str):
        return names.sub(lambda match: match[0][0] + mark + match[0][1:], value)
    if isinstance(value, dict):
        return {
            escape_names(key, names, mark): escape_names(item, names, mark) for key, item in value.items()
        }
    if isinstance(value, list):
        return [escape_names(item, names, mark) for item in value]
    return value


def _with_arguments_as_json(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json_text(arguments)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return message | {"tool_calls": calls}
