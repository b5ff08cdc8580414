"""A field's value as the turns of a conversation: messages, a transcript, or plain text.

Tool use becomes text in the tags of Hermes and Qwen, because most chat templates would silently drop it.
"""

import json
import re
from typing import Any

from trueup.data.fields import as_text, fields_of, plain_name
from trueup.data.malformed import Malformed

Conversation = list[dict[str, str]]

# A turn has this key if its record says not to learn from it. `layouts` takes it off again.
UNTAUGHT = "untaught"

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "tool_response"), "result"),
}
_TRANSCRIPT = re.compile(r"\s*(#{2,3} )?Human:")


class NotText(Exception):
    """A turn has a picture or a sound, without which the record would teach something else."""


def is_transcript(value: Any) -> bool:
    start = _TRANSCRIPT.match(value) if isinstance(value, str) else None
    return bool(start and (start[1] or "\n\n") + "Assistant:" in value)


def ends_with_answer(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and _role(messages[-1]) == "assistant"


def read_turns(value: Any, role: str, where: str, field: str) -> Conversation:
    """`role` is who speaks, if the value does not say."""
    if isinstance(value, dict):
        value = fields_of(value).get("messages", [value])
    if isinstance(value, list) and value:
        turns: Conversation = []
        for index, item in enumerate(value):
            turn = _message(item, where, f"{field}[{index}]")
            # Calls made together, and their results, are one turn each.
            if turns and turns[-1]["role"] == turn["role"] and turn["content"].startswith("<tool_"):
                turns[-1]["content"] += "\n" + turn["content"]
            else:
                turns.append(turn)
        return turns
    text = as_text(value, where, field)
    return _transcript(text, role) if is_transcript(text) else [{"role": role, "content": text}]


def with_tools(prompt: Conversation, tools: Any) -> Conversation:
    """The prompt with the tools on offer in its system turn."""
    tools = _unquoted(tools)
    if not tools or not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return prompt
    system = [prompt[0]["content"]] if prompt and prompt[0]["role"] == "system" else []
    offer = _tagged("tools", "\n".join(map(_json, tools)))
    return [{"role": "system", "content": "\n\n".join([*system, offer])}, *prompt[len(system) :]]


def _transcript(text: str, role: str) -> Conversation:
    mark = _TRANSCRIPT.match(text)[1]  # type: ignore[index]
    pieces = re.split(
        rf"{mark}(Human|Assistant):" if mark else r"(?:^|\n\n)(Human|Assistant):", text.lstrip()
    )
    turns: Conversation = []
    for speaker, content in zip(pieces[1::2], pieces[2::2], strict=True):
        speaker = "user" if speaker == "Human" else "assistant"
        if turns and turns[-1]["role"] == speaker:  # an answer that itself says "Assistant:"
            turns[-1]["content"] += "\n\n" + content.strip()
        else:
            turns.append({"role": speaker, "content": content.strip()})
    # A transcript used as a prompt ends with the cue for the answer.
    return turns[:-1] if role == "user" and not turns[-1]["content"] else turns


def _role(item: Any) -> str | None:
    fields = fields_of(item) if isinstance(item, dict) else {}
    return _ROLES.get(plain_name(str(fields.get("role", fields.get("from")))))


def _message(item: Any, where: str, field: str) -> dict[str, str]:
    fields = fields_of(item) if isinstance(item, dict) else {}
    role = _role(item)
    calls = _unquoted(fields.get("tool_calls") or fields.get("function_call") or [])
    content = fields.get("content", fields.get("value", "" if calls else None))
    if role is None or content is None:
        raise Malformed(
            where, f"'{field}' needs a 'content' and a 'role' among system, user, assistant, tool"
        )
    if role == "call":
        role, text, calls = "assistant", "", _unquoted(content)
    elif role == "result" and isinstance(content, dict):
        text = _json(content)
    else:
        parts = content if isinstance(content, list) else [content]
        text = "\n".join(_part(part, where, f"{field}.content") for part in parts)
    if role == "result":
        role, text = "user", _tagged("tool_response", text)
    if calls:
        text = "\n".join(filter(None, [text, *map(_call, calls if isinstance(calls, list) else [calls])]))
    untaught = role == "assistant" and fields.get("weight", fields.get("loss_weight")) in (0, "0")
    return {"role": role, "content": as_text(text, where, field)} | ({UNTAUGHT: "yes"} if untaught else {})


def _part(part: Any, where: str, field: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, where, field)
    fields = fields_of(part)
    kind, value = str(fields.get("type", "text")).lower(), fields.get("text", fields.get("value"))
    if kind == "tool_call":
        return _call(_unquoted(value))
    if not kind.endswith("text"):
        raise NotText
    return as_text(value, where, field)


def _call(call: Any) -> str:
    call = call.get("function", call) if isinstance(call, dict) else call
    if isinstance(call, dict):
        call = {"name": call.get("name"), "arguments": _unquoted(call.get("arguments", {}))}
    return _tagged("tool_call", call if isinstance(call, str) else _json(call))


def _unquoted(value: Any) -> Any:
    """JSON that a file keeps inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
