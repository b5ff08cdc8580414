"""The Korean recipe's judge: how much of an answer is well-formed Korean. It knows nothing of meaning.

A run has its own copy, which you may change. Its labels are program-labelled.
"""

import re
import unicodedata

_SYLLABLES = [chr(code) for code in range(ord("가"), ord("힣") + 1)]


def _closed_by(*finals: int) -> str:
    """A class of syllables by their final consonant: 0 for none, 4 for ㄴ, 8 for ㄹ, 17 for ㅂ, 20 for ㅆ."""
    return "".join(own for number, own in enumerate(_SYLLABLES) if number % 28 in finals)


_OPEN, _CLOSED = _closed_by(0), _closed_by(*range(1, 28))
# Those outside KS X 1001, which everyday text keeps to but for some past tenses.
_RARE = "".join(own for own in _closed_by(*{*range(28)} - {20}) if len(own.encode("euc-kr")) > 2)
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
            r"\b(?P<word>[가-힣]+) (\S+ )?(?P=word)\b",
            r"(?P<syllable>[가-힣])(?P=syllable){2}",
        ]
    )
)
_ENDING = re.compile(r"([요다까죠네지어아야자라냐니해봐줘돼워래걸군오나데듯길고]\W*|:)$")


def well_formed(conversations: list[list[dict[str, str]]]) -> list[float]:
    """For each answer, the share of its sentences that are in Korean, finished, and break no rule above."""
    return [_share(unicodedata.normalize("NFC", turns[-1]["content"])) for turns in conversations]


def _share(answer: str) -> float:
    sentences = [own.strip() for own in re.split(r"(?<=[.!?])\s|\n", answer) if re.search(r"[^\W\d]", own)]
    right = {
        own for own in sentences if _ENDING.search(own) and not _FAULTS.search(own)
    }  # a repeat counts once
    return len(right) / max(len(sentences), 1)
