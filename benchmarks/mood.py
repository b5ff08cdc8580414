"""The reward function of the `critic` job. Any word of a long story can change its score."""

import re

CHEERFUL = re.compile(r"\b(happy|smiled|laughed|fun|loved|friends|hugged|excited)\b")
GLOOMY = re.compile(r"\b(sad|scared|angry|cried|hurt|bad|sorry)\b")


def cheer(conversations: list[list[dict[str, str]]]) -> list[float]:
    """The number of cheerful words in each answer, minus the number of gloomy ones."""
    stories = (turns[-1]["content"].lower() for turns in conversations)
    return [float(len(CHEERFUL.findall(story)) - len(GLOOMY.findall(story))) for story in stories]
