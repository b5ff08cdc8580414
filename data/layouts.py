"""Records of any known layout to one shape: a prompt and its answers, best first."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trueup.configs.errors import UserError
from trueup.data.files import checked_text, read_records

Conversation = list[dict[str, str]]
Kind = Literal["sft", "preference", "prompts"]

_ROLES = ("system", "user", "assistant")
_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_EXPECTED = {
    "sft": "'messages', or 'prompt' and 'completion', or 'instruction' and 'output'",
    "preference": "a 'prompt', a 'chosen' and a 'rejected' answer",
    "prompts": "a 'prompt', an 'instruction' or 'messages'",
}


@dataclass(frozen=True)
class Example:
    """No answer for a bare prompt, one for a chat, two for a preference pair."""

    prompt: Conversation
    answers: tuple[str, ...] = ()


def with_answer(prompt: Conversation, answer: str) -> Conversation:
    return [*prompt, {"role": "assistant", "content": answer}]


def read_examples(path: Path, kind: Kind) -> tuple[list[Example], Counter[str]]:
    """A file's usable examples, and how many records were left out for each reason."""
    examples: list[Example] = []
    dropped: Counter[str] = Counter()
    for where, record in read_records(path):
        conversations = _conversations(_fields(record, where, kind), where, kind)
        example = _example(conversations, kind)
        if isinstance(example, str):
            dropped[example] += 1
        else:
            examples.append(example)
    if not examples:
        raise nothing_usable(path, dropped, f"Give each record {_EXPECTED[kind]}.")
    return examples, dropped


def read_conversations(path: Path) -> list[list[Conversation]]:
    """For each record, its chat or its chosen and rejected ones. None is left out, so positions hold."""
    records = []
    for where, record in read_records(path):
        fields = _fields(record, where, "sft")
        records.append(_conversations(fields, where, "preference" if "rejected" in fields else "sft"))
        if any(len(turns) < 2 or turns[-1]["role"] != "assistant" for turns in records[-1]):
            raise UserError(f"{where}: there is no answer to score. End the chat with the assistant's turn.")
    if not records:
        raise UserError(f"{path} has no records. Give each one {_EXPECTED['sft']}.")
    return records


def nothing_usable(path: Path, dropped: Counter[str], advice: str) -> UserError:
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.items() if count)
    return UserError(f"{path} has nothing to train on ({reasons or 'no records'}). {advice}")


def _fields(record: Any, where: str, kind: Kind) -> dict[str, Any]:
    if isinstance(record, str) and kind == "prompts":
        return {"prompt": record}
    if not isinstance(record, dict):
        raise UserError(f"{where}: the record is not a JSON object. Give each record {_EXPECTED[kind]}.")
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _conversations(fields: dict[str, Any], where: str, kind: Kind) -> list[Conversation]:
    """The record as whole conversations, the preferred one first."""

    def missing(name: str) -> UserError:
        found = ", ".join(fields) or "nothing"
        return UserError(f"{where}: no '{name}' field (found: {found}). Give each record {_EXPECTED[kind]}.")

    def turns(name: str, role: str) -> Conversation:
        return _turns(fields[name], role, where, name) if name in fields else []

    if "instruction" in fields:
        parts = [
            checked_text(fields.get(name, ""), where, name) for name in ("instruction", "input", "context")
        ]
        prompt = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
    else:
        prompt = turns("messages", "user") or turns("prompt", "user")
    if fields.get("system") and not (prompt and prompt[0]["role"] == "system"):
        prompt = turns("system", "system") + prompt

    names: list[str]
    if kind == "preference" or "chosen" in fields:
        names = ["chosen", "rejected"] if kind == "preference" else ["chosen"]
    else:
        names = ["completion"] if "completion" in fields else ["output"] if "output" in fields else []
    if not names and kind == "sft" and "messages" not in fields and prompt:
        raise missing("output" if "instruction" in fields else "completion")
    if not names and not prompt:
        raise missing("messages" if kind == "sft" else "prompt")
    for name in names:
        if name not in fields:
            raise missing(name)
    # An answer that opens with another role is a whole conversation, and repeats the prompt.
    answers = [turns(name, "assistant") for name in names]
    whole = [answer if answer[0]["role"] != "assistant" else prompt + answer for answer in answers]
    if any(all(turn["role"] != "user" for turn in conversation) for conversation in whole):
        raise missing("prompt")
    return whole or [prompt]


def _turns(value: Any, role: str, where: str, field: str) -> Conversation:
    """A field as turns. It is a list of messages, an HH transcript, or text spoken by `role`."""
    if isinstance(value, list) and value:
        return [_message(item, where, f"{field}[{index}]") for index, item in enumerate(value)]
    if field == "messages":
        raise UserError(f"{where}: 'messages' must be a list of objects with a 'role' and a 'content'.")
    text = checked_text(value, where, field)
    if not (text.lstrip().startswith("Human:") and "\n\nAssistant:" in text):
        return [{"role": role, "content": text}]
    pieces = _TRANSCRIPT_TURN.split(text)[1:]
    turns: Conversation = []
    for speaker, content in zip(pieces[::2], pieces[1::2], strict=True):
        speaker = "user" if speaker == "Human" else "assistant"
        if turns and turns[-1]["role"] == speaker:  # an answer that itself says "Assistant:"
            turns[-1]["content"] += "\n\n" + content.strip()
        else:
            turns.append({"role": speaker, "content": content.strip()})
    # A transcript used as a prompt ends with the cue for the answer.
    return turns[:-1] if role == "user" and not turns[-1]["content"] else turns


def _message(item: Any, where: str, field: str) -> dict[str, str]:
    fields = {key.lower(): value for key, value in item.items()} if isinstance(item, dict) else {}
    role = str(fields.get("role")).strip().lower()
    if role not in _ROLES:
        raise UserError(f"{where}: '{field}' needs a 'content' and a 'role' among {', '.join(_ROLES)}.")
    return {"role": role, "content": checked_text(fields.get("content"), where, f"{field}.content")}


def _example(conversations: list[Conversation], kind: Kind) -> Example | str:
    """The example, or the reason why the record teaches nothing."""
    prompts, answers = [], []
    for conversation in conversations:
        if kind == "sft":  # a last word from the user has no answer to learn
            while conversation and conversation[-1]["role"] != "assistant":
                conversation = conversation[:-1]
        if conversation and conversation[-1]["role"] == "assistant":
            answers.append(conversation[-1]["content"])
            conversation = conversation[:-1]
        elif kind != "prompts":
            return "without an answer"
        prompts.append(conversation)
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in prompts[0]):
        return "with an empty prompt"
    if kind == "sft" and not answers[0].strip():
        return "with an empty answer"
    if kind == "preference" and prompts[0] != prompts[1]:
        return "differing before the last answer"
    if kind == "preference" and answers[0] == answers[1]:
        return "with identical answers"
    return Example(prompts[0], tuple(answers))
