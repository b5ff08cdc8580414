"""A model's chat template as two texts: a prompt as it is at inference, and what the model writes after it.

Rendering a finished chat gives neither reliably. Templates drop the reasoning or move the system turn once an
answer follows, and some end the last turn otherwise than earlier ones, or not at all. So the prompt is always
rendered alone, and the form of an answer is learned from how the template renders it after a short probe.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from trueup.configs.errors import UserError
from trueup.data.chat import tools
from trueup.data.chat.answer_form import AnswerForm
from trueup.data.chat.reasoning import (
    REASONING_CLOSING,
    THINK_END,
    THINK_START,
    split_reasoning,
    with_reasoning,
)
from trueup.data.chat.template_patches import RENDER_ERRORS, policy_template
from trueup.data.chat.tools import Message
from trueup.data.prefixes import shared_length
from trueup.data.tokenizer import TURN_END, TURN_START, markup_tokens, token_ids
from trueup.data.types import Conversation

# Put inside a turn token's name in users' text. The text is tokenised in pieces between these marks, so the
# name stays text and cannot forge a turn. Unicode reserves this character and the next for internal use.
TOKEN_BREAK = "\ufdd0"
# Put inside a tag to hide it from the template, and taken out again after rendering.
_HIDE = "\ufdd1"
# These are part of a turn's text, also for a model that has a token for each.
TEXT_TAGS = (THINK_START, THINK_END, *tools.TOOL_TAGS)

_SYSTEM, _QUESTION, _FOLLOW_UP = "Answer as a grocer would.", "Which fruit is green?", "And which is yellow?"
_REASONING, _ANSWER, _SECOND_ANSWER = "Limes are green.", "A lime.", "A lemon."
_ARGUMENT, _RESULT = "greenish", "Three limes are left."
_TOOL = tools.in_openai_form({"name": "find_fruit", "description": "Looks a fruit up by its colour."})
_CALL = {"name": "find_fruit", "arguments": {"colour": _ARGUMENT}}

_TAG_OR_CHARACTER = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|.", re.DOTALL)


class Unrenderable(UserError):
    """The template would lose part of one conversation. A stage leaves that record out, and counts it."""

    def __init__(self, part: str) -> None:
        super().__init__(f"The model's chat template cannot show {part} of this conversation.")
        self.reason = f"dropped: the chat template cannot show {part}"


@dataclass(frozen=True)
class _Probe:
    """A short prompt, and what the template puts after the text of its last message."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    generation_prompt: str

    @property
    def opens_reasoning(self) -> bool:
        return self.generation_prompt.rstrip().endswith(THINK_START)


class ChatTemplate:
    def __init__(self, tokenizer: Any, stop_tokens: Iterable[str] = ()) -> None:
        """Raises `UserError` for a template on which trueup could not train correctly."""
        self._tokenizer, self._markup = tokenizer, markup_tokens(tokenizer)
        self._source = policy_template(tokenizer.get_chat_template())
        self._source_with_tools = policy_template(tokenizer.get_chat_template(tools=[_TOOL]))
        self._turn_token_names = re.compile("(?!)")
        self._quotes_arguments = False
        try:
            self._after_user = self._probe([_turn("user", _QUESTION)])
            self.end_of_turn, self._next_turn_ends_it = self._find_end_of_turn()
            self._after_result = self._probe_tool_result()
            self.end_of_call = self._find_end_of_call()
            self.turn_tokens = self._find_turn_tokens() | set(stop_tokens)
            self.form = self._find_answer_form()
            self._check()
        except (*RENDER_ERRORS, Unrenderable) as error:
            raise self._refusal(f"fails on a plain chat ({str(error).rstrip('.')})") from None
        self._turn_token_names = names_pattern(self.turn_tokens)

    def prompt(self, conversation: Conversation) -> str:
        """The text that the model reads at inference before it answers the conversation."""
        messages, offered = self._as_messages(conversation)
        try:
            text = self._render_with_tools(messages, offered)
        except RENDER_ERRORS as error:
            if offered or any("tool_calls" in message for message in messages):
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
        *history, message = self._with_calls([*prompt, _turn("assistant", answer)])
        follows_result = bool(history) and history[-1]["role"] == "tool"
        probe = (self._after_result if follows_result else None) or self._after_user
        try:
            return self._completion(probe, message)
        except RENDER_ERRORS:
            raise Unrenderable("the tool use" if "tool_calls" in message else "the answer") from None

    def count_turn_tokens(self, text: str) -> int:
        return len(self._turn_token_names.findall(text))

    def _completion(self, probe: _Probe, message: Message) -> str:
        calls = message.get("tool_calls", ())
        text = self._write(probe, message)
        names = Counter(str(call["function"]["name"]) for call in calls)
        has_calls = all(text.count(self._escaped(name)) >= count for name, count in names.items())
        if not (has_calls and all(_shows(text, part) for part in split_reasoning(message["content"]))):
            raise Unrenderable("the tool use" if calls else "the answer")
        end = self.end_of_call if calls else self.end_of_turn
        before_end, found, _ = text.rpartition(end)
        return (before_end if found else text) + end

    def _write(self, probe: _Probe, message: Message) -> str:
        """The message as it follows the probe's generation prompt, with whatever the template adds to it."""
        reasoning, answer = split_reasoning(message["content"])
        if reasoning:
            text = self._after_prompt(probe, message | {"content": answer, "reasoning_content": reasoning})
            if text.startswith(probe.generation_prompt) and _shows(text, reasoning):
                return text.removeprefix(probe.generation_prompt)
        if (
            reasoning and not probe.opens_reasoning
        ):  # the template has no form for it, so the tags are learned
            answer = message["content"]
        hidden = answer.replace(THINK_END, THINK_END[0] + _HIDE + THINK_END[1:])
        text = self._after_prompt(probe, message | {"content": hidden})
        # A generation prompt may hold more than a finished turn does, such as an empty reasoning block.
        text = text[_shared_start(text, probe.generation_prompt) :]
        if probe.opens_reasoning:
            text = self._escaped(reasoning) + ("" if THINK_END in text else REASONING_CLOSING) + text
        return text.replace(_HIDE, "")

    def _as_messages(self, conversation: Conversation) -> tuple[list[Message], list[dict[str, Any]] | None]:
        """The conversation with its reasoning and tools in the fields that this template reads."""
        messages, offered = tools.extract_tools(self._with_calls(conversation))
        if offered and not self._offers_tools:
            messages, offered = self._with_calls(conversation), None
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and THINK_END in message["content"] and self._takes_reasoning:
                reasoning, answer = split_reasoning(message["content"])
                messages[index] = message | {"content": answer, "reasoning_content": reasoning}
        return messages, offered

    def _with_calls(self, conversation: Conversation) -> list[Message]:
        messages = [_turn(turn["role"], turn["content"]) for turn in conversation]
        return (
            tools.extract_calls(messages)
            if tools.has_tool_calls(messages) and self._writes_calls
            else messages
        )

    @functools.cached_property
    def _takes_reasoning(self) -> bool:
        message = _turn("assistant", _ANSWER) | {"reasoning_content": _REASONING}
        return _REASONING in self._after_prompt(self._after_user, message)

    @functools.cached_property
    def _offers_tools(self) -> bool:
        try:
            return _TOOL["function"]["description"] in self._render(self._after_user.messages, [_TOOL])
        except RENDER_ERRORS:
            return False

    @functools.cached_property
    def _writes_calls(self) -> bool:
        from trl.chat_template_utils import supports_tool_calling  # half a second, so only for such data

        def render(messages: list[Message], **_: Any) -> str:
            return self._render(tools.with_call_ids(messages), [_TOOL], generation_prompt=False)

        # TRL's own probe has no call ids, without which Mistral's templates refuse it.
        with_ids = SimpleNamespace(chat_template=self._source_with_tools, apply_chat_template=render)
        return bool(self._after_result and supports_tool_calling(with_ids))

    def _render_with_tools(self, messages: list[Message], offered: list[dict[str, Any]] | None) -> str:
        """The tools' schemas are given as the record has them if the template can take them so."""
        if not offered:
            return self._render(messages)
        complete = list(map(tools.in_openai_form, offered))
        try:
            text = self._render(messages, offered)
            if all(_shows(text, tool["function"]["name"]) for tool in complete):
                return text
        except RENDER_ERRORS:
            pass
        return self._render(messages, complete)

    def _render(
        self, messages: list[Message], offered: list[Any] | None = None, *, generation_prompt: bool = True
    ) -> str:
        if self._quotes_arguments:
            messages = list(map(_with_quoted_arguments, messages))
        text = self._tokenizer.apply_chat_template(
            self._escaped(messages),
            tools=self._escaped(offered),
            chat_template=self._source_with_tools if offered else self._source,
            add_generation_prompt=generation_prompt,
            tokenize=False,
        )
        return str(text)

    def _escaped(self, value: Any) -> Any:
        return escape_names(value, self._turn_token_names, TOKEN_BREAK)

    def _probe(self, messages: list[Message], offered: list[dict[str, Any]] | None = None) -> _Probe:
        _, found, generation_prompt = self._render(messages, offered).partition(messages[-1]["content"])
        if not found:
            raise Unrenderable("the last message")
        return _Probe(messages, offered, generation_prompt)

    def _after_prompt(self, probe: _Probe, message: Message) -> str:
        text = self._render([*probe.messages, message], probe.tools, generation_prompt=False)
        return text.partition(probe.messages[-1]["content"])[2]

    def _probe_tool_result(self) -> _Probe | None:
        call = _turn("assistant", "") | {"tool_calls": [{"type": "function", "function": _CALL}]}
        messages = tools.with_call_ids([*self._after_user.messages, call, _turn("tool", _RESULT)])
        for quoted in (False, True):  # DeepSeek's templates take the arguments only as a string of JSON
            self._quotes_arguments = quoted
            try:
                if _ARGUMENT in self._render(messages, [_TOOL]):
                    return self._probe(messages, [_TOOL])
            except (*RENDER_ERRORS, Unrenderable):
                continue
        self._quotes_arguments = False
        return None

    def _find_end_of_turn(self) -> tuple[str, bool]:
        """The token that ends an answer, and whether it is the one that opens the next turn, as in GLM."""
        chat = [*self._after_user.messages, _turn("assistant", _ANSWER)]
        as_last = self._render(chat, generation_prompt=False).partition(_ANSWER)[2]
        as_earlier = self._render([*chat, _turn("user", _FOLLOW_UP)]).partition(_ANSWER)[2]
        ending, between = self._tokens_in(as_last), self._tokens_in(as_earlier.partition(_FOLLOW_UP)[0])
        if not ending and (as_last.strip() or not between):
            raise self._refusal("ends an answer with no special token, so the model could not learn to stop")
        if not ending:
            return between[0], True
        always_prompts = names_pattern(ending).sub("", as_last).strip()  # it opens another answer unasked
        # Some end a turn with several tokens, and some add one more after the last turn only.
        shared = ending[: shared_length(ending, between)]
        return shared[-1] if shared and not always_prompts else ending[0], False

    def _find_end_of_call(self) -> str:
        if not self._after_result:
            return self.end_of_turn
        *_, call, _ = self._after_result.messages
        alone = self._after_prompt(self._after_user, call).rpartition(_ARGUMENT)[2]
        if self._next_turn_ends_it:
            answered = self._render(self._after_result.messages, [_TOOL]).rpartition(_ARGUMENT)[2]
            return next(iter(self._tokens_in(answered.removeprefix(alone))), self.end_of_turn)
        tokens = [token for token in self._tokens_in(alone) if token not in TEXT_TAGS]
        return tokens[-1] if tokens and self.end_of_turn not in tokens else self.end_of_turn

    def _find_turn_tokens(self) -> set[str]:
        """The tokens that give a chat its structure. Any other added token is part of what is said."""
        answer = _turn("assistant", _ANSWER) | {"reasoning_content": _REASONING}
        chat = [_turn("system", _SYSTEM), _turn("user", _QUESTION), answer]
        texts = [
            self._render(chat, generation_prompt=False),
            self._render([*chat, _turn("user", _FOLLOW_UP)]),
            TURN_START + TURN_END,
            *self._tokenizer.special_tokens_map.values(),
        ]
        if self._after_result:
            after_call = self._render(self._after_result.messages, [_TOOL]).rpartition(_ARGUMENT)[2]
            texts.append(after_call.partition(self.end_of_call)[2])
        found = {token for text in texts if isinstance(text, str) for token in self._tokens_in(text)}
        return (found - set(TEXT_TAGS)) | {self.end_of_turn, self.end_of_call}

    def _find_answer_form(self) -> AnswerForm:
        def written(answer: str) -> str:
            return self._completion(self._after_user, _turn("assistant", answer))

        before_answer, _, after_answer = written(_ANSWER).partition(_ANSWER)
        before_reasoning, _, rest = written(with_reasoning(_REASONING, _ANSWER)).partition(_REASONING)
        after_reasoning = rest.partition(_ANSWER)[0]
        generation_prompt, padded = self._after_user.generation_prompt, written(f"\t{_ANSWER}\t")
        opening = generation_prompt[generation_prompt.rfind(THINK_START) :]
        inside = self._tokens_in(before_answer + before_reasoning + after_reasoning)
        return AnswerForm(
            before_answer,
            after_answer,
            before_reasoning,
            after_reasoning,
            opened_by_prompt=opening if self._after_user.opens_reasoning else "",
            markup_tokens=tuple(sorted(self.turn_tokens.intersection(inside))),
            trims_start=f"\t{_ANSWER}" not in padded,
            trims_end=f"{_ANSWER}\t" not in padded,
        )

    def _check(self) -> None:
        """Try on a longer chat what was learned from the short probe."""
        said = [_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP]
        chat = list(map(_turn, ("system", "user", "assistant", "user"), said, strict=True))
        if any(self._render(chat).count(text) != 1 for text in said):
            raise self._refusal("drops or repeats a turn of a chat")
        later, answer = self._probe(chat), _turn("assistant", _SECOND_ANSWER)
        written = self._completion(later, answer)
        if any(text in written for text in said):
            raise self._refusal("repeats the prompt after the answer")
        if written != self._completion(self._after_user, answer):
            raise self._refusal("writes an answer differently in each turn")

    def _tokens_in(self, text: str) -> list[str]:
        return [self._markup[token] for token in token_ids(self._tokenizer, text) if token in self._markup]

    def _refusal(self, fault: str) -> UserError:
        return UserError(
            f"The chat template of {self._tokenizer.name_or_path} {fault}. "
            "Correct the template in a copy of the model's folder, or use another model."
        )


def names_pattern(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((name for name in names if len(name) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def escape_names(value: Any, names: re.Pattern[str], mark: str) -> Any:
    """Text, or lists and dicts of it, with the mark put inside each of the names so that it stays text."""
    if isinstance(value, str):
        return names.sub(lambda match: match[0][0] + mark + match[0][1:], value)
    if isinstance(value, dict):
        return {
            escape_names(key, names, mark): escape_names(item, names, mark) for key, item in value.items()
        }
    return [escape_names(item, names, mark) for item in value] if isinstance(value, list) else value


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _with_quoted_arguments(message: Message) -> Message:
    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else tools.json_text(arguments)
        return call | {"function": call["function"] | {"arguments": text}}

    return (
        message | {"tool_calls": list(map(quoted, calls))}
        if (calls := message.get("tool_calls"))
        else message
    )


def _shows(rendered: str, text: str) -> bool:
    """Whether the text was rendered, however the template spaces it."""
    if text.strip() in rendered:
        return True
    return "".join(text.split()) in "".join(rendered.replace(TOKEN_BREAK, "").split())


def _shared_start(text: str, generation_prompt: str) -> int:
    """The length of their common start, in whole tags: `<think>` and `</think>` have nothing in common."""
    if text.startswith(generation_prompt):
        return len(generation_prompt)
    pieces = [_TAG_OR_CHARACTER.findall(side[: len(generation_prompt)]) for side in (text, generation_prompt)]
    return len("".join(pieces[0][: shared_length(*pieces)]))
