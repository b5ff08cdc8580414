"""Tool use as text in the tags of Hermes and Qwen, and back as the messages that chat templates take.

Conversations carry the text, so that scorers can read it and a template without tools loses nothing.
"""

import json
import re
from typing import Any

from trueup.data.io.fields import parse_json

Message = dict[str, Any]  # in the form of transformers' chat templates

TOOL_TAGS = ("<tools>", "</tools>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_OFFER = re.compile(r"(?:\A|\n\n)<tools>\n((?:\{.*\}\n)+)</tools>\Z")
_CALL = re.compile(r"<tool_call>\n(\{.*\})\n</tool_call>")
_RESULT = re.compile(r"<tool_response>\n(.*?)\n</tool_response>", re.DOTALL)


def offer_text(tools: list[dict[str, Any]]) -> str:
    """The text that lists the tools' schemas at the end of a system turn."""
    return _tagged("tools", "\n".join(map(json_text, tools)))


def call_text(call: Any) -> str:
    """The text of a tool call, which may be in OpenAI's, Anthropic's or Llama's form."""
    if isinstance(call, dict):
        call = call.get("function", call)
    if isinstance(call, dict):
        arguments: Any = next((call[key] for key in ("arguments", "parameters", "input") if key in call), {})
        call = {"name": call.get("name"), "arguments": parse_json(arguments)}
    return _tagged("tool_call", call if isinstance(call, str) else json_text(call))


def result_text(result: str) -> str:
    return _tagged("tool_response", result)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def has_tool_calls(messages: list[Message]) -> bool:
    return any(message["role"] == "assistant" and "<tool_call>" in message["content"] for message in messages)


def extract_tools(messages: list[Message]) -> tuple[list[Message], list[dict[str, Any]] | None]:
    """The messages without the offer of tools that ends their system turn, and those tools."""
    first = messages[0]
    offer = _OFFER.search(first["content"]) if first["role"] == "system" else None
    if not offer:
        return messages, None
    tools = [parse_json(line) for line in offer[1].split("\n")[:-1]]
    if not all(isinstance(tool, dict) for tool in tools):
        return messages, None
    system = first["content"][: offer.start()]
    if not system:
        return messages[1:], tools
    return [first | {"content": system}, *messages[1:]], tools


def in_openai_form(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's schema with every field that OpenAI's has, which some templates insist on."""
    function = tool.get("function", tool)
    defaults = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    return {"type": "function", "function": defaults | function} if isinstance(function, dict) else tool


def extract_calls(messages: list[Message]) -> list[Message]:
    """The messages with their calls as `tool_calls`, and each result as a message of the role `tool`."""
    extracted: list[Message] = []
    for message in messages:
        content = message["content"]
        follows_call = bool(extracted and extracted[-1].get("tool_calls"))
        if message["role"] == "assistant":
            extracted.append(_with_calls(message))
        elif follows_call and _has_only_results(content):
            extracted += [{"role": "tool", "content": result} for result in _RESULT.findall(content)]
        else:
            extracted.append(message)
    return with_call_ids(extracted)


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Each call with an id, and each result with the id and the name of the call that it answers."""
    numbered: list[Message] = []
    unanswered: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        calls = message.get("tool_calls")
        if calls:
            # Mistral's templates take only ids of nine letters and digits.
            unanswered = [
                call | {"id": f"call{count + index:05}"} for index, call in enumerate(calls, start=1)
            ]
            count += len(calls)
            message = message | {"tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            # Any surplus results belong to the last call.
            call = unanswered.pop(0) if len(unanswered) > 1 else unanswered[0]
            message = message | {"name": call["function"]["name"], "tool_call_id": call["id"]}
        numbered.append(message)
    return numbered


def _has_only_results(content: str) -> bool:
    return content.startswith("<tool_response>") and not _RESULT.sub("", content).strip()


def _with_calls(message: Message) -> Message:
    """The message with its calls as `tool_calls`, if they are well formed and no text follows them."""
    content = message["content"]
    start = _CALL.search(content)
    if not start or _CALL.sub("", content[start.start() :]).strip():
        return message
    calls = [parse_json(call) for call in _CALL.findall(content)]
    if not all(isinstance(call, dict) and call.keys() == {"name", "arguments"} for call in calls):
        return message
    return message | {
        "content": content[: start.start()].rstrip("\n"),
        "tool_calls": [{"type": "function", "function": call} for call in calls],
    }


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"
