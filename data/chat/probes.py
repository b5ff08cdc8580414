"""Finding out how a chat template works, by rendering short made-up chats and looking for their texts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

# Importing this takes half a second, and only data with tool calls needs it.
lazy from trl.chat_template_utils import supports_tool_calling

from trueup.data.chat import tools
from trueup.data.chat.answer_form import AnswerForm
from trueup.data.chat.reasoning import THINK_END, THINK_START, with_reasoning
from trueup.data.chat.renderer import Renderer, Unrenderable, names_pattern
from trueup.data.chat.template_patches import PROBE_QUESTION, PROBE_SYSTEM, RENDER_ERRORS
from trueup.data.chat.tools import Message
from trueup.data.prefixes import shared_length
from trueup.data.tokenizer import TURN_END, TURN_START

# These tags are part of a turn's text, even for a model that has a token for each of them.
_TEXT_TAGS = (THINK_START, THINK_END, *tools.TOOL_TAGS)

# No template has these texts by itself, so each can be found in what it renders.
_ANSWER = {"role": "assistant", "content": "A lime."}
_FOLLOW_UP = {"role": "user", "content": "And which is yellow?"}
_SECOND_ANSWER = {"role": "assistant", "content": "A lemon."}
_REASONING = "Limes are green."
_REASONED_ANSWER = _ANSWER | {"reasoning_content": _REASONING}

_TOOL_DESCRIPTION = "Looks a fruit up by its colour."
_TOOL = tools.in_openai_form({"name": "find_fruit", "description": _TOOL_DESCRIPTION})
_ARGUMENT = "greenish"
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"type": "function", "function": {"name": "find_fruit", "arguments": {"colour": _ARGUMENT}}}
    ],
}
_RESULT = {"role": "tool", "content": "Three limes are left."}


class UnsupportedTemplate(Exception):
    """Training on the template would go wrong. The message completes the sentence "The chat template ..."."""


@dataclass(frozen=True)
class Probe:
    """A short prompt, and the text that the template puts after the content of its last message."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    generation_prompt: str

    @property
    def opens_reasoning(self) -> bool:
        return self.generation_prompt.rstrip().endswith(THINK_START)


@dataclass(frozen=True)
class TurnEnd:
    token: str
    opens_next_turn: bool  # as in GLM, which has no token of its own for the end of a turn


# Returns the text that the model writes after a probe's prompt, for an assistant's message.
type Completer = Callable[[Probe, Message], str]


def probe_user_turn(renderer: Renderer) -> Probe:
    return _probe(renderer, [PROBE_QUESTION])


def probe_tool_result(renderer: Renderer) -> Probe | None:
    """A probe that ends with a tool's result, or None if the template cannot show tool use.

    This also sets `renderer.arguments_as_json`, because DeepSeek's templates take no other form.
    """
    messages = tools.with_call_ids([PROBE_QUESTION, _CALL, _RESULT])
    for as_json in (False, True):
        renderer.arguments_as_json = as_json
        try:
            if _ARGUMENT in renderer.render(messages, [_TOOL]):
                return _probe(renderer, messages, [_TOOL])
        except (*RENDER_ERRORS, Unrenderable):
            continue
    renderer.arguments_as_json = False
    return None


def render_reply(renderer: Renderer, probe: Probe, reply: Message) -> str:
    """Render a finished chat of the probe and the reply, and return what follows the probe's last content."""
    text = renderer.render([*probe.messages, reply], probe.tools, generation_prompt=False)
    return _after(text, probe.messages[-1])


def find_end_of_turn(renderer: Renderer) -> TurnEnd:
    """Find the token that ends an answer, by comparing how the last answer and an earlier one end."""
    after_last = _after(renderer.render([PROBE_QUESTION, _ANSWER], generation_prompt=False), _ANSWER)
    after_earlier = _after(renderer.render([PROBE_QUESTION, _ANSWER, _FOLLOW_UP]), _ANSWER)
    final_tokens = renderer.markup_in(after_last)
    tokens_between_turns = renderer.markup_in(after_earlier.partition(_FOLLOW_UP["content"])[0])
    if not final_tokens:
        if after_last.strip() or not tokens_between_turns:
            raise UnsupportedTemplate(
                "ends an answer with no special token, so the model could not learn to stop"
            )
        return TurnEnd(tokens_between_turns[0], opens_next_turn=True)
    # Text among the final tokens means that the template adds a generation prompt without being asked.
    always_prompts = names_pattern(final_tokens).sub("", after_last).strip()
    # Some templates end a turn with several tokens, and some add one more after the last turn only.
    shared_tokens = final_tokens[: shared_length(final_tokens, tokens_between_turns)]
    token = shared_tokens[-1] if shared_tokens and not always_prompts else final_tokens[0]
    return TurnEnd(token, opens_next_turn=False)


def find_end_of_call(
    renderer: Renderer, after_user: Probe, after_result: Probe | None, turn_end: TurnEnd
) -> str:
    """Find the token that ends a turn with a tool call."""
    if not after_result:
        return turn_end.token
    call = after_result.messages[-2]
    after_call = render_reply(renderer, after_user, call).rpartition(_ARGUMENT)[2]
    if turn_end.opens_next_turn:
        result_turn = _after_answered_call(renderer, after_result).removeprefix(after_call)
        tokens = renderer.markup_in(result_turn)
        return tokens[0] if tokens else turn_end.token
    tokens = [token for token in renderer.markup_in(after_call) if token not in _TEXT_TAGS]
    return tokens[-1] if tokens and turn_end.token not in tokens else turn_end.token


def find_turn_tokens(
    renderer: Renderer, special_tokens: Iterable[Any], after_result: Probe | None, end_of_call: str
) -> set[str]:
    """Find the tokens that give a chat its structure. Any other added token is part of a turn's content."""
    chat = [PROBE_SYSTEM, PROBE_QUESTION, _REASONED_ANSWER]
    texts = [
        renderer.render(chat, generation_prompt=False),
        renderer.render([*chat, _FOLLOW_UP]),
        TURN_START + TURN_END,
        *(token for token in special_tokens if isinstance(token, str)),
    ]
    if after_result:
        texts.append(_after_answered_call(renderer, after_result).partition(end_of_call)[2])
    return {token for text in texts for token in renderer.markup_in(text) if token not in _TEXT_TAGS}


def find_answer_form(
    renderer: Renderer, after_user: Probe, turn_tokens: set[str], complete: Completer
) -> AnswerForm:
    """Find what the model writes around its reasoning and its answer."""

    def completion_of(content: str) -> str:
        return complete(after_user, {"role": "assistant", "content": content})

    answer = _ANSWER["content"]
    before_answer, _, after_answer = completion_of(answer).partition(answer)
    before_reasoning, _, rest = completion_of(with_reasoning(_REASONING, answer)).partition(_REASONING)
    after_reasoning = rest.partition(answer)[0]
    padded = completion_of(f"\t{answer}\t")
    opened_by_prompt = ""
    if after_user.opens_reasoning:
        opened_by_prompt = THINK_START + after_user.generation_prompt.rpartition(THINK_START)[2]
    tokens_inside_turn = renderer.markup_in(before_answer + before_reasoning + after_reasoning)
    return AnswerForm(
        before_answer,
        after_answer,
        before_reasoning,
        after_reasoning,
        opened_by_prompt=opened_by_prompt,
        markup_tokens=tuple(sorted(turn_tokens.intersection(tokens_inside_turn))),
        trims_start=f"\t{answer}" not in padded,
        trims_end=f"{answer}\t" not in padded,
    )


def check_longer_chat(renderer: Renderer, after_user: Probe, complete: Completer) -> None:
    """Raise `UnsupportedTemplate` unless what the short probe showed also holds later in a chat."""
    chat = [PROBE_SYSTEM, PROBE_QUESTION, _ANSWER, _FOLLOW_UP]
    contents = [message["content"] for message in chat]
    prompt = renderer.render(chat)
    if any(prompt.count(content) != 1 for content in contents):
        raise UnsupportedTemplate("drops or repeats a turn of a chat")
    completion = complete(_probe(renderer, chat), _SECOND_ANSWER)
    if any(content in completion for content in contents):
        raise UnsupportedTemplate("repeats the prompt after the answer")
    if completion != complete(after_user, _SECOND_ANSWER):
        raise UnsupportedTemplate("writes an answer differently in each turn")


def shows_reasoning_field(renderer: Renderer, after_user: Probe) -> bool:
    return _REASONING in render_reply(renderer, after_user, _REASONED_ANSWER)


def shows_tool_schemas(renderer: Renderer) -> bool:
    try:
        return _TOOL_DESCRIPTION in renderer.render([PROBE_QUESTION], [_TOOL])
    except RENDER_ERRORS:
        return False


def shows_tool_calls(renderer: Renderer) -> bool:
    def render(messages: list[Message], **_: Any) -> str:
        return renderer.render(tools.with_call_ids(messages), [_TOOL], generation_prompt=False)

    # TRL's probe has no call ids, without which Mistral's templates refuse it.
    tokenizer_with_ids = SimpleNamespace(chat_template=renderer.source_with_tools, apply_chat_template=render)
    return bool(supports_tool_calling(tokenizer_with_ids))


def _probe(renderer: Renderer, messages: list[Message], schemas: list[dict[str, Any]] | None = None) -> Probe:
    prompt = renderer.render(messages, schemas)
    if messages[-1]["content"] not in prompt:
        raise Unrenderable("the last message")
    return Probe(messages, schemas, generation_prompt=_after(prompt, messages[-1]))


def _after(text: str, message: Message) -> str:
    """The part of a rendered chat that follows the message's content."""
    return text.partition(message["content"])[2]


def _after_answered_call(renderer: Renderer, after_result: Probe) -> str:
    """The part of the probe's prompt that follows the arguments of its tool call."""
    return renderer.render(after_result.messages, [_TOOL]).rpartition(_ARGUMENT)[2]
