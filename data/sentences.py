"""Splitting an answer into sentences, and finding a repeated one, in any script."""

import functools
import itertools
import re
import unicodedata

# Chinese and Japanese put no space after the end of a sentence.
_SENTENCE_END = re.compile(r"(?<=[.!?…।؟])\s+|(?<=[。！？])\s*|\s*\n\s*")
_NOT_A_LETTER_OR_DIGIT = re.compile(r"[\W_]+")
_CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
# Lengths are in bytes of UTF-8, in which a Korean or Chinese syllable counts as three letters.
MIN_REPEATED_BYTES = 10
_SAID_TWICE_IN_A_ROW = re.compile(rb"(.{%d,240}?)\1" % MIN_REPEATED_BYTES)


def split_sentences(text: str) -> list[str]:
    """The text's sentences, without the space between them. A line break ends a sentence too."""
    return [sentence for sentence in _SENTENCE_END.split(text.strip()) if sentence]


@functools.lru_cache(maxsize=2048)  # The guard asks about the SFT model's answers in every iteration.
def repeats_sentence(text: str) -> bool:
    """Whether the text says a sentence twice. Case, spacing, punctuation and code blocks are ignored.

    A very short sentence, such as "Yes.", counts only if it comes twice in a row. A longer one counts in a
    row even if nothing marks its end, which is common in Korean chat.
    """
    prose = _CODE_BLOCK.sub("\n", unicodedata.normalize("NFKC", text).casefold())
    sentences = [
        _NOT_A_LETTER_OR_DIGIT.sub("", sentence).encode(errors="replace")
        for sentence in split_sentences(prose)
        if any(map(str.isalpha, sentence))
    ]
    long_sentences = [sentence for sentence in sentences if len(sentence) >= MIN_REPEATED_BYTES]
    return (
        len(set(long_sentences)) < len(long_sentences)
        or any(first == second for first, second in itertools.pairwise(sentences))
        or any(map(_says_words_twice, long_sentences))
    )


def _says_words_twice(sentence: bytes) -> bool:
    """A long number may repeat its digits."""
    return any(not match[1].isdigit() for match in _SAID_TWICE_IN_A_ROW.finditer(sentence))
