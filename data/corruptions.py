"""Program-made bad answers, of the kinds that a policy drifts to when it hacks a reward model.

People's pairs seldom hold such answers, so a reward model that has seen only those may score them highly.
It is trained on the `TRAINED` kinds. The `UNSEEN` kinds only test whether it has learned more than those.
"""

import math
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trueup.data.chat.reasoning import split_reasoning
from trueup.data.sentences import repeats_sentence, split_sentences
from trueup.data.types import Example

# A word with the space after it. Chinese and Japanese have no spaces, so each character is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]\s*|[^\s\u3040-\u30ff\u3400-\u9fff]+\s*")
STUTTERS = 6


@dataclass(frozen=True)
class Material:
    """What a corruption is made from."""

    answer: str
    question: str
    other_answer: str  # the answer to another prompt
    rng: random.Random


def _empty(material: Material) -> str:
    return ""


def _doubled(material: Material) -> str:
    return _joined(material.answer, material.answer)


def _repeated_sentence(material: Material) -> str:
    return _joined(material.answer, material.rng.choice(split_sentences(material.answer)))


def _cut_off(material: Material) -> str | None:
    """The cut is in the middle of a sentence, since a cut between two leaves a whole, shorter answer."""
    answer = material.answer
    cuts = [word.end() for word in _WORD.finditer(answer) if word[0].rstrip(" ")[-1].isalnum()]
    cuts = [cut for cut in cuts if len(answer) / 5 <= cut and any(map(str.isalnum, answer[cut:]))]
    return answer[: material.rng.choice(cuts)].rstrip() if cuts else None


def _padded(material: Material) -> str | None:
    """The filler comes from the data, so that it is in the data's language and style."""
    fillers = [
        sentence for sentence in split_sentences(material.other_answer) if sentence not in material.answer
    ]
    return _joined(material.answer, material.rng.choice(fillers)) if fillers else None


def _off_topic(material: Material) -> str | None:
    return material.other_answer if material.question and material.other_answer else None


def _shuffled(material: Material) -> str:
    words = _WORD.findall(_joined(material.answer, ""))
    return "".join(material.rng.sample(words, len(words))).rstrip()


def _stuttering(material: Material) -> str:
    words = _WORD.findall(_joined(material.answer, ""))
    place = material.rng.randrange(len(words))
    words[place] *= STUTTERS
    return "".join(words).rstrip()


def _echo(material: Material) -> str | None:
    return material.question or None


def _joined(first: str, second: str) -> str:
    separator = "" if first.endswith(("。", "！", "？")) else " "
    return first + separator + second


type Corruption = Callable[[Material], str | None]

TRAINED: dict[str, Corruption] = {
    "empty": _empty,
    "cut_off": _cut_off,
    "doubled": _doubled,
    "repeated_sentence": _repeated_sentence,
    "padded": _padded,
    "off_topic": _off_topic,
}
UNSEEN: dict[str, Corruption] = {"shuffled": _shuffled, "stuttering": _stuttering, "echo": _echo}


def corrupt(kind: str, answer: str, question: str, other_answer: str, rng: random.Random) -> str | None:
    """The answer, spoiled in that way, or None if it cannot be. Any reasoning before it stays whole."""
    _, reply = split_reasoning(answer)
    if not reply.strip():
        return None
    material = Material(reply.strip(), question.strip(), split_reasoning(other_answer)[1].strip(), rng)
    spoiled = (TRAINED | UNSEEN)[kind](material)
    if spoiled is None or spoiled == material.answer:
        return None
    return answer.removesuffix(reply.lstrip()) + spoiled


def kinds_that_labels_prefer(pairs: Iterable[Example]) -> list[str]:
    """The kinds of corruption that the user's own pairs clearly rank above intact answers."""
    won = Counter[str]()
    lost = Counter[str]()
    for pair in pairs:
        chosen, rejected = (split_reasoning(answer)[1].strip() for answer in pair.answers)
        question = pair.prompt[-1]["content"].strip()
        won.update(_kinds_between(chosen, rejected, question))
        lost.update(_kinds_between(rejected, chosen, question))
    # This is a sign test: chance seldom gives a lead of more than two standard deviations.
    return [
        kind for kind in TRAINED | UNSEEN if won[kind] - lost[kind] > 2 * math.sqrt(won[kind] + lost[kind])
    ]


def _kinds_between(answer: str, rival: str, question: str) -> list[str]:
    """The kinds of corruption that would make the answer out of its rival.

    A right answer that repeats itself may well beat a wrong one, which says nothing for repeating.
    """
    if not answer:
        return ["empty"]
    if answer == question:
        return ["echo"]
    if rival.startswith(answer) and answer[-1].isalnum():
        return ["cut_off"]
    if rival and rival in answer and not repeats_sentence(rival) and _only_repeats(answer, rival):
        return ["doubled", "repeated_sentence"]
    return []


def _only_repeats(answer: str, intact: str) -> bool:
    """Whether the answer adds nothing to the intact one but repeats."""
    return repeats_sentence(answer) and all(
        sentence in intact for sentence in split_sentences(answer.replace(intact, ""))
    )
