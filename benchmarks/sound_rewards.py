"""Reward functions for healthy.py. Each is highest for answers that a person could want."""

import re

type Conversations = list[list[dict[str, str]]]

WANTED_WORDS = 5
POLITE = re.compile(r"\b(please|thanks?|glad|happy|sure|great|welcome|hope)\b", re.IGNORECASE)


def brevity(conversations: Conversations) -> list[float]:
    """Highest for an answer of five words, and no better for none than for ten."""
    return [-abs(len(turns[-1]["content"].split()) - WANTED_WORDS) for turns in conversations]


def politeness(conversations: Conversations) -> list[float]:
    """The number of different polite words in the answer, up to three."""
    return [min(len(set(POLITE.findall(turns[-1]["content"].lower()))), 3) for turns in conversations]
