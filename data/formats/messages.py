"""A field's value as the turns of a conversation: messages, a transcript, or plain text.

Every turn ends up as a role and one text, with any reasoning and tool use between tags in that text.
"""

import re
from typing import Any

from trueup.data.chat.reasoning import with_reasoning
from trueup.data.chat.tools import call_text, json_text, offer_text, parse_json, result_text
from trueup.data.formats import transcripts
from trueup.data.formats.ratings import is_rated_bad
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import as_text, fields_of, plain_name
from trueup.data.types import Conversation

# While a file is read, a turn may have these keys too. `layouts` counts them and takes them off again.
UNTAUGHT = "untaught"  # its record says not to learn from it; the value is the note to count
NOTE = "note"  # it was read in a way that the user should be told of

WEIGHT_ZERO, NOT_TRAINED = "turns with weight 0", "turns marked not to be trained"
WITH_REASONING, FROM_TEMPLATE = "answers with a field of reasoning", "turns read from templated text"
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
_TRAINS = (
    "loss",
    "train",
    "training",
    "trainable",
    "train_on_turn",
    "loss_mask",
    "step_loss_mask",
    "loss_scale",
)
_MASKS = ("mask", "masked")
_FALSE, _TRUE = re.compile(r"false|no|0(\.0*)?"), re.compile(r"true|yes|1(\.0*)?")


class NotText(Exception):
    """A turn has a picture or a sound, without which the record would teach something else."""


def holds_turns(value: Any) -> bool:
    """Whether the value is a text that has a whole conversation in it."""
    return isinstance(value, str) and (transcripts.is_transcript(value) or transcripts.is_templated(value))


def ends_with_answer(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and _role(messages[-1]) == "assistant"


def read_turns(value: Any, role: str, where: str, field: str) -> Conversation:
    """`role` is who speaks, if the value does not say."""
    if isinstance(value, dict):
        value = fields_of(value).get("messages", [value])
    if isinstance(value, list) and value:
        return _messages(value, where, field)
    text = as_text(value, where, field)
    if not holds_turns(text):
        return [_turn(role, text)]
    if transcripts.is_transcript(text):
        turns = [_turn(_ROLES[name.lower()], said) for name, said in transcripts.transcript_turns(text)]
    else:
        messages = [{"role": name, "content": said} for name, said in transcripts.templated_turns(text)]
        turns = [turn | {NOTE: FROM_TEMPLATE} for turn in _messages(messages, where, field)]
    # Such a text used as a prompt ends with the cue for the answer.
    return turns[:-1] if role == "user" and not turns[-1]["content"] and len(turns) > 1 else turns


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """The schemas in a field of tools, or None if it holds something else."""
    tools = parse_json(value) or []
    tools = [parse_json(tool) for tool in tools] if isinstance(tools, list) else [tools]
    return tools if all(isinstance(tool, dict) for tool in tools) else None


def with_tools(turns: Conversation, tools: list[dict[str, Any]] | None) -> Conversation:
    """The conversation with the tools on offer in its system turn."""
    if not tools:
        return turns
    system = [turns[0]["content"]] if turns[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*system, offer_text(tools)])}, *turns[len(system) :]]


def add_reasoning(turn: dict[str, str], reasoning: str) -> dict[str, str]:
    content = with_reasoning(reasoning, turn["content"])
    return turn if content == turn["content"] else turn | {"content": content, NOTE: WITH_REASONING}


def _turn(role: str, text: str) -> dict[str, str]:
    content = transcripts.without_end_of_turn(text) if role == "assistant" else text
    return {"role": role, "content": content} | ({NOTE: WITHOUT_END_TOKEN} if content != text else {})


def _messages(items: list[Any], where: str, field: str) -> Conversation:
    turns: Conversation = []
    for index, item in enumerate(items):
        turn = _message(item, where, f"{field}[{index}]")
        # Calls made together, and their results, are one turn each.
        if turns and turns[-1]["role"] == turn["role"] and turn["content"].startswith("<tool_"):
            turns[-1] = turn | turns[-1] | {"content": f"{turns[-1]['content']}\n{turn['content']}"}
        else:
            turns.append(turn)
    return turns


def _role(item: Any) -> str | None:
    fields = fields_of(item) if isinstance(item, dict) else {}
    return _ROLES.get(plain_name(str(fields.get("role", fields.get("from")))))


def _message(item: Any, where: str, field: str) -> dict[str, str]:
    fields = fields_of(item) if isinstance(item, dict) else {}
    role = _role(item)
    calls = parse_json(fields.get("tool_calls") or fields.get("function_call") or [])
    reasoning = next((fields[name] for name in REASONING_FIELDS if isinstance(fields.get(name), str)), "")
    content = fields.get("content", fields.get("value", "" if calls or reasoning else None))
    if role is None or content is None:
        raise Malformed(
            where, f"'{field}' needs a 'content' and a 'role' among system, user, assistant, tool"
        )
    if role == "call":
        role, text, calls = "assistant", "", parse_json(content)
    elif role == "result" and isinstance(content, dict):
        text = json_text(content)
    else:
        text, in_parts = _content(content, where, f"{field}.content")
        reasoning = reasoning or in_parts
    if role == "result":
        role, text = "user", result_text(text)
    if calls:
        text = "\n".join(filter(None, [text, *map(call_text, calls if isinstance(calls, list) else [calls])]))
    turn = _turn(role, as_text(text, where, field))
    if role != "assistant":
        return turn
    turn = add_reasoning(turn, as_text(reasoning, where, field))
    return turn | {UNTAUGHT: mark} if (mark := _untaught(fields)) else turn


def _untaught(fields: dict[str, Any]) -> str | None:
    """The note for a message that says not to learn from it."""
    if fields.get("weight", fields.get("loss_weight")) in (0, "0"):
        return WEIGHT_ZERO

    def says(pattern: re.Pattern[str], names: tuple[str, ...]) -> bool:
        return any(pattern.fullmatch(str(fields[name]).strip().lower()) for name in names if name in fields)

    switched_off = says(_FALSE, (*_TRAINS, "weight", "loss_weight")) or says(_TRUE, _MASKS)
    return NOT_TRAINED if switched_off or is_rated_bad(fields) else None


def _content(content: Any, where: str, field: str) -> tuple[str, str]:
    """The text of a message's content, which may be a list of parts, and the reasoning among those."""
    texts, thoughts = [], []
    for part in content if isinstance(content, list) else [content]:
        fields = fields_of(part) if isinstance(part, dict) else {"text": part}
        kind, value = str(fields.get("type", "text")).lower(), fields.get("text", fields.get("value"))
        if kind in (*REASONING_FIELDS, "reasoning_text"):
            thoughts.append(_content(fields.get(kind, value or ""), where, field)[0])
        elif kind in ("tool_call", "tool_use"):
            texts.append(call_text(fields if value is None else parse_json(value)))
        elif kind == "tool_result":
            texts.append(result_text(_content(fields.get("content", value), where, field)[0]))
        elif kind.endswith("text"):
            texts.append(as_text(value, where, field))
        else:
            raise NotText
    return "\n".join(texts), "\n".join(thoughts)
