"""The Korean recipe's judge: how much of an answer is well-formed Korean. It knows nothing of meaning.

A run has its own copy, which you may change. Its labels are program-labelled.
"""

import re
import unicodedata

_SYLLABLES = [chr(code) for code in range(ord("가"), ord("힣") + 1)]


def _closed_by(*finals: int) -> str:
    """A class of syllables by their final consonant: 0 for none, 4 for ㄴ, 8 for ㄹ, 17 for ㅂ, 20 for ㅆ."""
    return "".join(syllable for index, syllable in enumerate(_SYLLABLES) if index % 28 in finals)


_OPEN = _closed_by(0)
_CLOSED = _closed_by(*range(1, 28))
# Everyday text keeps to the syllables of KS X 1001, except for some past tenses, which end in ㅆ.
_NOT_PAST_TENSE = _closed_by(*range(20), *range(21, 28))
_RARE = "".join(syllable for syllable in _NOT_PAST_TENSE if len(syllable.encode("euc-kr")) > 2)
_FAULTS = re.compile(
    "|".join(
        [
            f"[\ufffd{_RARE}]",
            # Endings and particles that must agree with the syllable before them.
            f"(?<![{_closed_by(17)}아다지])니다",
            f"(?<![{_closed_by(8)}러])게요",
            f"(?<![{_closed_by(4, 8)}] )\\b거예요",
            f"[{_OPEN}](습니|으[세면니로])(?<!모으[세면니])",
            f"[{_CLOSED}](를|예요)\\b",
            # The same, with nothing before them.
            r"(?<!\S)(요|죠|을|를|는|세요|네요|어요|예요|습니다|적으로)\b",
            r"(?<!\S)[셨었았겠]",
            # A word or a syllable that is repeated.
            r"\b(?P<word>[가-힣]+) (\S+ )?(?P=word)\b",
            r"(?P<syllable>[가-힣])(?P=syllable){2}",
        ]
    )
)
_ENDING = re.compile(r"([요다까죠네지어아야자라냐니해봐줘돼워래걸군오나데듯길고]\W*|:)$")


def well_formed(conversations: list[list[dict[str, str]]]) -> list[float]:
    """For each answer, the share of its sentences that are in Korean, finished, and break no rule above."""
    return [_well_formed_share(unicodedata.normalize("NFC", turns[-1]["content"])) for turns in conversations]


def _well_formed_share(answer: str) -> float:
    pieces = re.split(r"(?<=[.!?])\s|\n", answer)
    sentences = [piece.strip() for piece in pieces if re.search(r"[^\W\d]", piece)]
    # This is a set, so that a repeated sentence counts once.
    correct = {
        sentence for sentence in sentences if _ENDING.search(sentence) and not _FAULTS.search(sentence)
    }
    return len(correct) / max(len(sentences), 1)
