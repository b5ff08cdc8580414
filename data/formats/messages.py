"""Reading a field's value as the turns of a conversation.

This is the reader for OpenAI messages (`role` and `content`) and for ShareGPT (`from` and `value`). It also
takes plain text, and whole chats in one text, such as Anthropic HH transcripts. Every turn ends up as a role
and one text, with any reasoning and tool use between tags in that text.
"""

import re
from typing import Any

from trueup.data.chat.reasoning import with_reasoning
from trueup.data.chat.tools import call_text, json_text, offer_text, result_text
from trueup.data.formats import transcripts
from trueup.data.formats.ratings import is_rated_bad
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import Fields, as_list, as_text, fields_of, normalize_name, parse_json
from trueup.data.types import Conversation

# While a file is read, a turn may also have these keys. Each value is a note, which `load.py` counts.
UNTRAINED = "untrained"  # the record says to compute no loss on this turn
NOTE = "note"  # the turn was read in a way that the user should know of

WEIGHT_ZERO = "turns with weight 0"
NOT_TRAINED = "turns marked not to be trained"
WITH_REASONING = "answers with a field of reasoning"
FROM_TEMPLATE = "turns read from templated text"
WITHOUT_END_TOKEN = "answers without the end-of-turn token written after them"

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response", "ipython"), "result"),
}
# The names under which ms-swift, Axolotl, torchtune and others switch a turn's loss on, or off.
_LOSS_ON_FIELDS = (
    "loss",
    "train",
    "training",
    "trainable",
    "train_on_turn",
    "loss_mask",
    "step_loss_mask",
    "loss_scale",
    "weight",
    "loss_weight",
)
_LOSS_OFF_FIELDS = ("mask", "masked")
_FALSE = re.compile(r"false|no|0(\.0*)?")
_TRUE = re.compile(r"true|yes|1(\.0*)?")


class NotText(Exception):
    """A turn has an image or a sound, without which the record would teach something else."""


def holds_turns(value: Any) -> bool:
    """Whether the value is a text that has a whole conversation in it."""
    return isinstance(value, str) and (transcripts.is_transcript(value) or transcripts.is_templated(value))


def ends_with_answer(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and _role(messages[-1]) == "assistant"


def is_chat(value: Any) -> bool:
    """Whether the value is a list of messages that starts with a prompt, rather than a list of answers."""
    if not (isinstance(value, list) and value):
        return False
    has_role = bool(fields_of(value[0]).keys() & {"role", "from"})
    return has_role and _role(value[0]) != "assistant"


def read_turns(value: Any, default_role: str, where: str, field: str) -> Conversation:
    """The value's turns. Plain text becomes one turn of `default_role`."""
    if isinstance(value, dict):
        value = fields_of(value).get("messages", [value])
    if isinstance(value, list) and value:
        return _read_messages(value, where, field)
    text = as_text(value, where, field)
    if transcripts.is_transcript(text):
        turns = [
            _turn(_ROLES[speaker.lower()], content) for speaker, content in transcripts.transcript_turns(text)
        ]
    elif transcripts.is_templated(text):
        messages = [
            {"role": speaker, "content": content} for speaker, content in transcripts.templated_turns(text)
        ]
        turns = [turn | {NOTE: FROM_TEMPLATE} for turn in _read_messages(messages, where, field)]
    else:
        return [_turn(default_role, text)]
    # Used as a prompt, such a text ends with the generation prompt, which reads as an empty turn.
    if default_role == "user" and len(turns) > 1 and not turns[-1]["content"]:
        return turns[:-1]
    return turns


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """The schemas in a field of tools, or None if it holds something else."""
    tools = parse_json(value) or []
    tools = [parse_json(tool) for tool in tools] if isinstance(tools, list) else [tools]
    return tools if all(isinstance(tool, dict) for tool in tools) else None


def with_tools(turns: Conversation, tools: list[dict[str, Any]] | None) -> Conversation:
    """The conversation with the tools' schemas at the end of its system turn."""
    if not tools:
        return turns
    content = offer_text(tools)
    if turns[0]["role"] == "system":
        content = f"{turns[0]['content']}\n\n{content}"
        turns = turns[1:]
    return [{"role": "system", "content": content}, *turns]


def add_reasoning(turn: dict[str, str], reasoning: str) -> dict[str, str]:
    """A copy of the turn with the reasoning before its answer, unless it already has some."""
    content = with_reasoning(reasoning, turn["content"])
    if content == turn["content"]:
        return turn
    return turn | {"content": content, NOTE: WITH_REASONING}


def _turn(role: str, text: str) -> dict[str, str]:
    content = transcripts.without_end_of_turn(text) if role == "assistant" else text
    turn = {"role": role, "content": content}
    if content != text:
        turn[NOTE] = WITHOUT_END_TOKEN
    return turn


def _role(message: Any) -> str | None:
    fields = fields_of(message)
    speaker = fields.get("role", fields.get("from"))
    return _ROLES.get(normalize_name(str(speaker)))


def _read_messages(messages: list[Any], where: str, field: str) -> Conversation:
    turns: Conversation = []
    for index, message in enumerate(messages):
        turn = _read_message(message, where, f"{field}[{index}]")
        # Parallel tool calls become one turn, and so do their results.
        if turns and turns[-1]["role"] == turn["role"] and turn["content"].startswith("<tool_"):
            content = f"{turns[-1]['content']}\n{turn['content']}"
            turns[-1] = turn | turns[-1] | {"content": content}
        else:
            turns.append(turn)
    return turns


def _read_message(message: Any, where: str, field: str) -> dict[str, str]:
    fields = fields_of(message)
    role = _role(message)
    calls = parse_json(fields.get("tool_calls") or fields.get("function_call") or [])
    reasoning = next((fields[name] for name in REASONING_FIELDS if isinstance(fields.get(name), str)), "")
    content = fields.get("content", fields.get("value"))
    if content is None and (calls or reasoning):
        content = ""
    if role is None or content is None:
        raise Malformed(
            where, f"'{field}' needs a 'content' and a 'role' among system, user, assistant, tool"
        )

    if role == "call":  # ShareGPT gives a tool call a message of its own.
        role = "assistant"
        text = ""
        calls = parse_json(content)
    elif role == "result" and isinstance(content, dict):
        text = json_text(content)
    else:
        text, reasoning_in_parts = _read_content(content, where, f"{field}.content")
        reasoning = reasoning or reasoning_in_parts
    if role == "result":
        role = "user"
        text = result_text(text)
    if calls:
        call_texts = [call_text(call) for call in as_list(calls)]
        text = "\n".join([text, *call_texts] if text else call_texts)

    turn = _turn(role, as_text(text, where, field))
    if role != "assistant":
        return turn
    turn = add_reasoning(turn, as_text(reasoning, where, field))
    untrained_note = _untrained_note(fields)
    return turn | {UNTRAINED: untrained_note} if untrained_note else turn


def _untrained_note(fields: Fields) -> str | None:
    """The note for a message that says to compute no loss on it, or None for any other message."""
    if fields.get("weight", fields.get("loss_weight")) in (0, "0"):
        return WEIGHT_ZERO

    def any_matches(names: tuple[str, ...], pattern: re.Pattern[str]) -> bool:
        return any(pattern.fullmatch(str(fields[name]).strip().lower()) for name in names if name in fields)

    switched_off = any_matches(_LOSS_ON_FIELDS, _FALSE) or any_matches(_LOSS_OFF_FIELDS, _TRUE)
    return NOT_TRAINED if switched_off or is_rated_bad(fields) else None


def _read_content(content: Any, where: str, field: str) -> tuple[str, str]:
    """The text and the reasoning in a message's content, which is a string or a list of typed parts."""
    texts = []
    reasonings = []
    for part in as_list(content):
        fields = fields_of(part) if isinstance(part, dict) else {"text": part}
        part_type = str(fields.get("type", "text")).lower()
        value = fields.get("text", fields.get("value"))
        if part_type in (*REASONING_FIELDS, "reasoning_text"):
            reasoning, _ = _read_content(fields.get(part_type, value or ""), where, field)
            reasonings.append(reasoning)
        elif part_type in ("tool_call", "tool_use"):
            texts.append(call_text(fields if value is None else parse_json(value)))
        elif part_type == "tool_result":
            result, _ = _read_content(fields.get("content", value), where, field)
            texts.append(result_text(result))
        elif part_type.endswith("text"):
            texts.append(as_text(value, where, field))
        else:
            raise NotText
    return "\n".join(texts), "\n".join(reasonings)
