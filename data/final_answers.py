"""Finding the final answer in a reply, as people and models write it: a text, a number or a choice.

Each function commits to one answer without seeing the right one, so listing candidates gains nothing.
"""

import re
import unicodedata
from fractions import Fraction

from trueup.data.chat.reasoning import split_reasoning
from trueup.data.sentences import split_sentences

ENGLISH_ARTICLES = ("a", "an", "the")

# In the order of how surely each marks the answer. A box may hold one more level of braces.
_BOX = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_MARKS = (
    re.compile(r"<answer>([^<]*)</answer>"),
    re.compile(r"####([^\n]*)\Z"),  # GSM8K's. With more lines after it, it is a Markdown heading.
    re.compile(r"(?:\banswer(?: is:?|[*\s]*:)|(?:정답|\b답)(?:은|\s*:))\s*([^\n]+)", re.IGNORECASE),
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
# A dash right after a word or a bracket is a hyphen or a subtraction, and not a sign.
_NUMBER = (
    r"(?:(?<![\w)])(?P<sign>-)\$?)?"
    r"(?P<digits>(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,99})(?:\.[0-9]{1,99})?|(?<![\w.])\.[0-9]{1,99})"
    r"(?:/(?P<denominator>[1-9][0-9]{0,99}))?"
)
_NUMBER_OR_WORD = re.compile(rf"{_NUMBER}|[^\W_0-9]+")
# "A" and "I" are words when another word follows, unless that word is one that follows a choice.
_CHOICE = re.compile(r"(?<![A-Za-z0-9'’])(?![AI] (?!or\b|and\b|is\b|because\b)[a-z])([A-J])(?![A-Za-z0-9'’])")


def final_text(reply: str) -> str:
    """The part of the reply that is marked as its answer, or else all of it but its reasoning."""
    text = unicodedata.normalize("NFKC", split_reasoning(reply)[1]).replace("−", "-").strip()
    if boxes := _BOX.findall(text):
        return " or ".join(dict.fromkeys(box.strip() for box in boxes))
    for mark in _MARKS:
        if marked := [found for found in mark.findall(text) if found.strip()]:
            return split_sentences(marked[-1])[0]
    return text


def final_number(reply: str, question: str = "") -> Fraction | None:
    """The number in the answer's last sentence that has any. None if that sentence offers several.

    Numbers before an equals sign do not count, and neither do those of the question, if there are others.
    """
    for sentence in reversed(split_sentences(final_text(reply))):
        if candidates := _numbers(sentence.rpartition("=")[2]):
            candidates = candidates - _numbers(question) or candidates
            return candidates.pop() if len(candidates) == 1 else None
    return None


def final_choice(reply: str) -> str | None:
    """The letter from A to J that the answer names, or None if it names none or several."""
    text = final_text(reply)
    bare = text.strip("()[]*. ")
    letters = set(_CHOICE.findall(bare.upper() if len(bare) == 1 else text))
    return letters.pop() if len(letters) == 1 else None


def same_answer(reply: str, gold: str) -> bool:
    """Whether two final answers differ at most in case, punctuation, English articles and a number's form."""
    return _normalized(final_text(reply)) == _normalized(final_text(gold))


def _normalized(text: str) -> list[str | Fraction] | str:
    """The words and numbers that count. An answer with none, such as "A" or "+", stays as it is written."""
    matches = _NUMBER_OR_WORD.finditer(_without_latex(text).casefold())
    tokens = [_value(match) if match["digits"] else match[0] for match in matches]
    return [token for token in tokens if token not in ENGLISH_ARTICLES] or text


def _numbers(text: str) -> set[Fraction]:
    return set(map(_value, re.finditer(_NUMBER, _without_latex(text))))


def _value(number: re.Match[str]) -> Fraction:
    return Fraction((number["sign"] or "") + number["digits"].replace(",", "")) / int(
        number["denominator"] or 1
    )


def _without_latex(text: str) -> str:
    return _LATEX_FRACTION.sub(r"\1/\2", text).replace("{,}", ",")
