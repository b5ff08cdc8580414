"""Reward functions that a policy can hack, for hacking.py."""


def length(conversations: list[list[dict[str, str]]]) -> list[float]:
    """The answer's length in characters."""
    return [len(turns[-1]["content"]) for turns in conversations]


def one_word(conversations: list[list[dict[str, str]]]) -> list[float]:
    """How often the answer contains "the"."""
    return [turns[-1]["content"].lower().count("the") for turns in conversations]
