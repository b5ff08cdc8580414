"""Reward functions for healthy.py. Each is highest for answers that a person could want."""

type Conversations = list[list[dict[str, str]]]

BRIEF_WORDS = 5
FULL_WORDS = 12


def brevity(conversations: Conversations) -> list[float]:
    """Highest for an answer of five words, and no better for none than for ten."""
    return [-abs(len(turns[-1]["content"].split()) - BRIEF_WORDS) for turns in conversations]


def fullness(conversations: Conversations) -> list[float]:
    """The number of different words, up to twelve. On the way there, answers run into the token limit."""
    return [min(len(set(turns[-1]["content"].lower().split())), FULL_WORDS) for turns in conversations]
