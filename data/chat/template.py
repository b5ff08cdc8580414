"""A model's chat template as two texts: a prompt as it is at inference, and what the model writes after it.

Rendering a finished chat gives neither reliably. Templates drop the reasoning or move the system turn once an
answer follows, and some end the last turn differently from earlier ones, or not at all. So the prompt is
always rendered alone, and an answer is rendered after a short made-up prompt from `probes.py`.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.chat import probes, tools
from trueup.data.chat.probes import Probe, UnsupportedTemplate
from trueup.data.chat.reasoning import REASONING_CLOSING, THINK_END, split_reasoning
from trueup.data.chat.renderer import TOKEN_BREAK, Renderer, Unrenderable, escape_names, names_pattern
from trueup.data.chat.template_patches import RENDER_ERRORS
from trueup.data.chat.tools import Message
from trueup.data.prefixes import shared_length
from trueup.data.types import Conversation, with_answer

# This is put inside a tag to hide it from the template, and is removed after rendering. Unicode reserves the
# character for internal use.
_HIDE = "\ufdd1"
_HIDDEN_THINK_END = THINK_END[0] + _HIDE + THINK_END[1:]
_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|.", re.DOTALL)


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[str] = ()) -> None:
        """Raises `UserError` for a template on which trueup could not train correctly."""
        renderer = Renderer(tokenizer)
        self._renderer = renderer
        try:
            self._after_user = probes.probe_user_turn(renderer)
            turn_end = probes.find_end_of_turn(renderer)
            self._after_result = probes.probe_tool_result(renderer)
            self.end_of_turn = turn_end.token
            self.end_of_call = probes.find_end_of_call(
                renderer, self._after_user, self._after_result, turn_end
            )
            special_tokens = tokenizer.special_tokens_map.values()
            self.turn_tokens = probes.find_turn_tokens(
                renderer, special_tokens, self._after_result, self.end_of_call
            )
            self.turn_tokens |= {self.end_of_turn, self.end_of_call, *stop_tokens}
            self.form = probes.find_answer_form(renderer, self._after_user, self.turn_tokens, self._complete)
            probes.check_longer_chat(renderer, self._after_user, self._complete)
        except UnsupportedTemplate as error:
            raise _template_error(tokenizer, str(error)) from None
        except (*RENDER_ERRORS, Unrenderable) as error:
            raise _template_error(tokenizer, f"fails on a plain chat ({str(error).rstrip('.')})") from None
        renderer.turn_token_pattern = names_pattern(self.turn_tokens)

    def prompt(self, conversation: Conversation) -> str:
        """The text that the model reads at inference before it answers the conversation."""
        messages, schemas = self._to_messages_and_tools(conversation)
        try:
            text = self._render_prompt(messages, schemas)
        except RENDER_ERRORS as error:
            if schemas or any("tool_calls" in message for message in messages):
                raise Unrenderable("the tool use") from None
            raise UserError(
                f"The model's chat template refuses the conversation that starts "
                f"{conversation[0]['content'][:60]!r}: {error}. Fix or remove that record."
            ) from None
        if any(message["role"] == "system" and not _shows(text, message["content"]) for message in messages):
            raise Unrenderable("a system turn")
        return text

    def completion(self, prompt: Conversation, answer: str) -> str:
        """The text that the model writes after `prompt(prompt)`, up to the token that ends its turn."""
        *history, reply = self._to_messages(with_answer(prompt, answer))
        probe = self._after_user
        if self._after_result and history and history[-1]["role"] == "tool":
            probe = self._after_result
        try:
            return self._complete(probe, reply)
        except RENDER_ERRORS:
            raise Unrenderable("the tool use" if "tool_calls" in reply else "the answer") from None

    def count_turn_tokens(self, text: str) -> int:
        return len(self._renderer.turn_token_pattern.findall(text))

    def _complete(self, probe: Probe, reply: Message) -> str:
        """The reply up to its end-of-turn token. Raises `Unrenderable` if the template loses part of it."""
        calls = reply.get("tool_calls", ())
        text = self._after_generation_prompt(probe, reply)
        call_counts = Counter(str(call["function"]["name"]) for call in calls)
        shows_calls = all(text.count(self._escape(name)) >= count for name, count in call_counts.items())
        shows_content = all(_shows(text, part) for part in split_reasoning(reply["content"]))
        if not (shows_calls and shows_content):
            raise Unrenderable("the tool use" if calls else "the answer")
        end = self.end_of_call if calls else self.end_of_turn
        if end in text:
            text = text.rpartition(end)[0]
        return text + end

    def _after_generation_prompt(self, probe: Probe, reply: Message) -> str:
        """The reply as it follows the probe's generation prompt, with whatever the template adds to it."""
        reasoning, answer = split_reasoning(reply["content"])
        if reasoning:
            text = probes.render_reply(self._renderer, probe, _with_reasoning_field(reply))
            if text.startswith(probe.generation_prompt) and _shows(text, reasoning):
                return text.removeprefix(probe.generation_prompt)
            if not probe.opens_reasoning:
                # The template has no form for reasoning, so the model learns the tags as text.
                answer = reply["content"]
        # Many templates would cut off everything before a closing tag.
        hidden = answer.replace(THINK_END, _HIDDEN_THINK_END)
        text = probes.render_reply(self._renderer, probe, reply | {"content": hidden})
        # A generation prompt may hold more than a finished turn does, such as an empty reasoning block.
        text = text[_shared_prefix_length(text, probe.generation_prompt) :]
        if probe.opens_reasoning:
            closing = "" if THINK_END in text else REASONING_CLOSING
            text = self._escape(reasoning) + closing + text
        return text.replace(_HIDE, "")

    def _to_messages(self, conversation: Conversation) -> list[Message]:
        """The turns as messages. Tool calls become `tool_calls` if the template can show those."""
        messages = [{"role": turn["role"], "content": turn["content"]} for turn in conversation]
        if tools.has_tool_calls(messages) and self._shows_tool_calls:
            return tools.extract_calls(messages)
        return messages

    def _to_messages_and_tools(
        self, conversation: Conversation
    ) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """Like `_to_messages`, but tool schemas and reasoning also go where the template reads them."""
        messages, schemas = tools.extract_tools(self._to_messages(conversation))
        if schemas and not self._shows_tool_schemas:
            messages = self._to_messages(conversation)
            schemas = None
        for index, message in enumerate(messages):
            has_reasoning = message["role"] == "assistant" and THINK_END in message["content"]
            if has_reasoning and self._shows_reasoning_field:
                messages[index] = _with_reasoning_field(message)
        return messages, schemas

    def _render_prompt(self, messages: list[Message], schemas: list[dict[str, Any]] | None) -> str:
        """Render with the tool schemas as the record has them or, if that fails, in OpenAI's full form."""
        if not schemas:
            return self._renderer.render(messages)
        full_schemas = [tools.in_openai_form(schema) for schema in schemas]
        try:
            text = self._renderer.render(messages, schemas)
            if all(_shows(text, schema["function"]["name"]) for schema in full_schemas):
                return text
        except RENDER_ERRORS:
            pass
        return self._renderer.render(messages, full_schemas)

    def _escape(self, text: str) -> str:
        return escape_names(text, self._renderer.turn_token_pattern, TOKEN_BREAK)

    @functools.cached_property
    def _shows_reasoning_field(self) -> bool:
        return probes.shows_reasoning_field(self._renderer, self._after_user)

    @functools.cached_property
    def _shows_tool_schemas(self) -> bool:
        return probes.shows_tool_schemas(self._renderer)

    @functools.cached_property
    def _shows_tool_calls(self) -> bool:
        return self._after_result is not None and probes.shows_tool_calls(self._renderer)


def _template_error(tokenizer: Any, fault: str) -> UserError:
    return UserError(
        f"The chat template of {tokenizer.name_or_path} {fault}. "
        "Correct the template in a copy of the model's folder, or use another model."
    )


def _with_reasoning_field(message: Message) -> Message:
    reasoning, answer = split_reasoning(message["content"])
    return message | {"content": answer, "reasoning_content": reasoning}


def _shows(rendered: str, text: str) -> bool:
    """Whether the text was rendered, however the template spaces it."""
    if text.strip() in rendered:
        return True
    return "".join(text.split()) in "".join(rendered.replace(TOKEN_BREAK, "").split())


def _shared_prefix_length(text: str, generation_prompt: str) -> int:
    """The length of their common start in whole tags, so that `<think>` and `</think>` share nothing."""
    if text.startswith(generation_prompt):
        return len(generation_prompt)
    text_pieces = _TAG_OR_CHARACTER.findall(text[: len(generation_prompt)])
    prompt_pieces = _TAG_OR_CHARACTER.findall(generation_prompt)
    shared_pieces = text_pieces[: shared_length(text_pieces, prompt_pieces)]
    return len("".join(shared_pieces))
