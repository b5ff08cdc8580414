"""Joining a record's prompt, system message, history, tools, reasoning and answers into conversations."""

import re
from typing import Any

from trueup.data.formats.layouts import CHAT_FIELDS, ColumnMapping
from trueup.data.formats.messages import (
    FROM_TEMPLATE,
    NOTE,
    add_reasoning,
    read_tools,
    read_turns,
    with_tools,
)
from trueup.data.formats.transcripts import without_template_marks
from trueup.data.io.errors import Malformed
from trueup.data.io.fields import Fields, as_list, as_text, excerpt, fields_of, look_up, require
from trueup.data.prefixes import shared_length
from trueup.data.types import SEPARATOR, Conversation

MAX_CHAT_CHARACTERS = 1_000_000
MAX_CHAT_TURNS = 2_000
TOOL_FIELDS = ("tools", "functions")
# This turn stands for the prompt where a file has none by design. An empty prompt cell is a mistake instead.
NO_PROMPT = {"role": "user", "content": "", "absent": "yes"}

# Notes for `ReadStats`.
SHARED_PROMPT = "texts whose shared start is their prompt"
JOINED_PREFILL = "answers joined to the start that their prompt gives"

# An implicit prompt ends after a question or a line if it can, and otherwise after a sentence.
_QUESTION_OR_LINE_END = re.compile(r"[?？:](?=\s)|\S(?=[ \t]*\n)")
_SENTENCE_END = re.compile(r"[.!。](?=\s)")


class ConversationBuilder:
    """Reads one record's prompt and tools, and builds a whole conversation for each of its answers."""

    def __init__(self, fields: Fields, mapping: ColumnMapping, where: str) -> None:
        self.fields = fields
        self.mapping = mapping
        self.where = where
        self.prompt = self._with_system(self._with_history(self._read_prompt()))
        self._tools = self._read_tools()

    def with_answer(self, name: str, answer: Any) -> Conversation:
        """The conversation that ends with `answer`, which came from the field `name`."""
        return self.finish(self._join(name, answer))

    def finish(self, turns: Conversation) -> Conversation:
        """The turns with the record's tools on offer. Raises `Malformed` if they are too large."""
        turns = with_tools(turns, self._tools)
        characters = sum(len(turn["content"]) for turn in turns)
        if len(turns) > MAX_CHAT_TURNS or characters > MAX_CHAT_CHARACTERS:
            raise Malformed(
                self.where,
                f"the chat has more than {MAX_CHAT_CHARACTERS:,} characters or {MAX_CHAT_TURNS:,} turns",
            )
        return turns

    def _join(self, name: str, answer: Any) -> Conversation:
        prompt = self.prompt
        if name == self.mapping.get("prompt"):
            return prompt  # In ms-swift's pairs, the chosen answer is the chat's last turn.
        turns = read_turns(answer, "assistant", self.where, name)
        if turns[0]["role"] != "assistant":
            # The answer is a whole conversation that repeats the prompt, as in Anthropic HH.
            lacks_system = prompt[0]["role"] == "system" and turns[0]["role"] != "system"
            return prompt[:1] + turns if lacks_system else turns
        if "chosen" in self.mapping and self.mapping["chosen"] == self.mapping.get("prompt"):
            return prompt[:-1] + turns  # ms-swift's rejected answer replaces the chat's last turn.
        turns[-1] = add_reasoning(turns[-1], self._read_reasoning())
        return _continue_prompt(prompt, turns) if isinstance(answer, str) else prompt + turns

    def _read_prompt(self) -> Conversation:
        names = self.mapping.get("prompt")
        if not names:
            return [NO_PROMPT]
        if isinstance(names, list) or names == "instruction":
            return [{"role": "user", "content": self._read_instruction(as_list(names))}]
        value = require(self.fields, names, self.where)
        if names in CHAT_FIELDS and not isinstance(value, list):
            raise Malformed(self.where, f"'{names}' must be a list of objects with a 'role' and a 'content'")
        return read_turns(value, "user", self.where, names)

    def _read_instruction(self, names: list[str]) -> str:
        """Join fields such as Alpaca's instruction and input. Only the first one is required."""
        require(self.fields, names[0], self.where)
        return "\n\n".join(text for text in self._present_texts(names) if text.strip())

    def _read_reasoning(self) -> str:
        names = as_list(self.mapping.get("reasoning", []))
        return "\n\n".join(self._present_texts(list(dict.fromkeys(names))))

    def _present_texts(self, names: list[str]) -> list[str]:
        values = [(name, look_up(self.fields, name)) for name in names]
        return [as_text(value, self.where, name) for name, value in values if value is not None]

    def _with_history(self, prompt: Conversation) -> Conversation:
        history = self.fields.get("history")
        if not (isinstance(history, list) and history and len(prompt) == 1):
            return prompt
        # Alpaca files list earlier exchanges as [question, answer] pairs.
        if all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
            messages = []
            for question, answer in history:
                messages.append({"role": "user", "content": question})
                messages.append({"role": "assistant", "content": answer})
            history = messages
        return read_turns(history, "user", self.where, "history") + prompt

    def _with_system(self, prompt: Conversation) -> Conversation:
        if "system" not in self.mapping:
            return prompt
        system = look_up(self.fields, self.mapping["system"])
        if not system or prompt[0]["role"] == "system":
            return prompt
        return read_turns(system, "system", self.where, self.mapping["system"]) + prompt

    def _read_tools(self) -> list[dict[str, Any]] | None:
        mapped_field = self.mapping.get("tools")
        if mapped_field:
            value = look_up(self.fields, mapped_field)
            tools = read_tools(value)
            if tools is None:
                raise Malformed(
                    self.where, f"'{mapped_field}' must be a list of tools' schemas, not {excerpt(value)}"
                )
            return tools
        places = [self.fields]
        prompt_field = self.mapping.get("prompt")
        if isinstance(prompt_field, str):
            # OpenAI's preference pairs keep the tools beside the messages, inside the prompt's object.
            places.append(fields_of(look_up(self.fields, prompt_field)))
        for place in places:
            for name in TOOL_FIELDS:
                tools = read_tools(place.get(name))
                if tools:
                    return tools
        return None


def extract_implicit_prompt(conversations: list[Conversation]) -> list[Conversation]:
    """If the answers have no prompt but start with the same question or sentence, make that their prompt."""
    if len(conversations) < 2 or any(turns[-2:-1] != [NO_PROMPT] for turns in conversations):
        return conversations
    texts = [turns[-1]["content"] for turns in conversations]
    # What the alphabetically first and last texts share, all of them share.
    shared = texts[0][: shared_length(min(texts), max(texts))]
    endings = list(_QUESTION_OR_LINE_END.finditer(shared)) or list(_SENTENCE_END.finditer(shared))
    if not endings:
        return conversations
    prompt_end = endings[-1].end()
    answer_start = len(shared) - len(shared[prompt_end:].lstrip())
    prompt = {"role": "user", "content": shared[:prompt_end], SEPARATOR: shared[prompt_end:answer_start]}
    divided = []
    for *earlier, _, last in conversations:
        answer = last | {"content": last["content"][answer_start:], NOTE: SHARED_PROMPT}
        divided.append([*earlier, prompt, answer])
    return divided


def _continue_prompt(prompt: Conversation, answer: Conversation) -> Conversation:
    """Append an answer that was given as text. If the prompt ends with a prefill, the two become one turn."""
    if any(turn.get(NOTE) == FROM_TEMPLATE for turn in prompt):
        answer = [turn | {"content": without_template_marks(turn["content"])} for turn in answer]
    if prompt[-1]["role"] != "assistant":
        return prompt + answer
    joined = answer[0] | {"content": prompt[-1]["content"] + answer[0]["content"], NOTE: JOINED_PREFILL}
    return [*prompt[:-1], joined, *answer[1:]]
