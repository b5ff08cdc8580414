"""Reading a conversation that a file holds as one text.

That is a `Human:` and `Assistant:` transcript, as in Anthropic HH (hh-rlhf) and Guanaco, or text to which a
well-known chat template was already applied.
"""

import re

type Turn = tuple[str, str]  # the speaker as the text names it, and the content

_TRANSCRIPT = re.compile(r"\s*(#{2,3} )?Human:")

# What opens a turn in ChatML, Llama 3, Gemma, Zephyr and Phi, DeepSeek, and Llama 2 and Mistral.
_TURN_OPENING = re.compile(
    r"<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\Z)"
    r"|<\|start_header_id\|>(\w+)<\|end_header_id\|>"
    r"|(?:<start_of_turn>|<\|turn>)(\w+)(?:\n|\Z)"
    r"|<\|(system|user|assistant)\|>"
    r"|<｜(User|Assistant)｜>"
    r"|\[(/?INST)\]"
)
_TEXT_START = r"<s>|<bos>|<\|begin_of_text\|>|<｜begin▁of▁sentence｜>"
_TURN_END = r"<\|im_end\|>|<\|eot_id\|>|<end_of_turn>|<turn\|>|<\|end\|>|<｜end▁of▁sentence｜>"
_TEMPLATED = re.compile(rf"\s*(?:{_TEXT_START})*\s*(?:{_TURN_OPENING.pattern})")
_ANSWER_END = re.compile(rf"(?:{_TURN_END})\s*\Z")
_BETWEEN_TURNS = re.compile(rf"(?:{_TURN_END}|{_TEXT_START}|</s>|<eos>|<\|endoftext\|>)\Z")
_LLAMA_SYSTEM = re.compile(r"<<SYS>>(.*?)<</SYS>>", re.DOTALL)
_MAX_TOKEN_CHARACTERS = 32
_SPEAKERS = {"INST": "user", "/INST": "assistant"}


def is_transcript(text: str) -> bool:
    start = _TRANSCRIPT.match(text)
    if not start:
        return False
    before_speaker = start[1] or "\n\n"
    return f"{before_speaker}Assistant:" in text


def is_templated(text: str) -> bool:
    """Whether the text starts with a turn of a well-known chat template, and goes on to another."""
    start = _TEMPLATED.match(text)
    return bool(start and _TURN_OPENING.search(text, start.end()))


def transcript_turns(text: str) -> list[Turn]:
    start = _TRANSCRIPT.match(text)
    before_speaker = re.escape(start[1]) if start and start[1] else r"(?:^|\n\n)"
    pieces = re.split(rf"{before_speaker}(Human|Assistant):", text.lstrip())
    turns: list[Turn] = []
    for speaker, content in zip(pieces[1::2], pieces[2::2], strict=True):
        if turns and turns[-1][0] == speaker:  # an answer that itself says "Assistant:"
            turns[-1] = (speaker, f"{turns[-1][1]}\n\n{content.strip()}")
        else:
            turns.append((speaker, content.strip()))
    return turns


def templated_turns(text: str) -> list[Turn]:
    openings = list(_TURN_OPENING.finditer(text))
    ends = [opening.start() for opening in openings[1:]] + [len(text)]
    turns: list[Turn] = []
    for opening, end in zip(openings, ends, strict=True):
        name = next(filter(None, opening.groups()))
        content = without_template_marks(text[opening.end() : end]).lstrip()
        system = _LLAMA_SYSTEM.match(content) if name == "INST" else None
        if system:
            turns.append(("system", system[1].strip()))
            content = content[system.end() :].lstrip()
        turns.append((_SPEAKERS.get(name, name), content))
    return turns


def without_template_marks(text: str) -> str:
    """A turn of templated text, without the whitespace and the special tokens at its end."""
    end = len(text.rstrip())
    while True:
        mark = _BETWEEN_TURNS.search(text, max(end - _MAX_TOKEN_CHARACTERS, 0), end)
        if not mark:
            return text[:end]
        end = mark.start()
        while end and text[end - 1].isspace():
            end -= 1


def without_end_of_turn(answer: str) -> str:
    """The answer without a well-known end-of-turn token at its end, since the chat template adds one."""
    mark = _ANSWER_END.search(answer) if ">" in answer else None
    return answer[: mark.start()] if mark else answer
