"""The script that a text is written in. It stands in for the language, which it gives away in Korean."""

import unicodedata
from collections import Counter

MAX_CHARACTERS_READ = 1000
_TITLES = {"HANGUL": "Korean", "CJK": "Chinese", "HIRAGANA": "Japanese", "KATAKANA": "Japanese"}


def script_of(text: str) -> str | None:
    """The script of most of the text, such as "Korean" or "Latin-script". None if it has no letters."""
    sizes = Counter[str]()
    for letter in filter(str.isalpha, unicodedata.normalize("NFKC", text[:MAX_CHARACTERS_READ])):
        # Unicode's name of a letter starts with its script.
        script = unicodedata.name(letter, "UNKNOWN").replace("-", " ").split()[0]
        # Counting bytes lets a syllable outweigh a letter.
        sizes[_TITLES.get(script, f"{script.title()}-script")] += len(letter.encode())
    if sizes["Japanese"]:  # Japanese is written partly in Chinese characters.
        sizes["Japanese"] += sizes.pop("Chinese", 0)
    return max(sizes, key=sizes.__getitem__, default=None)
