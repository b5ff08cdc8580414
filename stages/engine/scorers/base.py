"""The one scorer interface: a weighted sum of reward models, reward functions and chat judges."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trueup.data.types import Conversation, Record
from trueup.stages.engine.scorers.function import RewardFunction
from trueup.stages.engine.scorers.llm_judge import ChatJudge

# The callable stands for RewardModel and Classifier, which are not named so that torch is not imported.
type ScorerPart = ChatJudge | RewardFunction | Callable[[list[Conversation]], list[float]]


@dataclass(frozen=True)
class Group:
    """The answers to one prompt, each as a whole conversation, and the record that the prompt came from."""

    conversations: list[Conversation]
    record: Record | None = None


@dataclass(frozen=True)
class Scorer:
    """A weighted sum of scorers. A single scorer is a sum with one part."""

    parts: list[tuple[float, ScorerPart]]  # Each part comes after its weight.

    @property
    def compares(self) -> bool:
        """Whether an answer's score depends on the other answers in its group, as a chat judge's does."""
        return any(isinstance(part, ChatJudge) for _, part in self.parts)

    @property
    def is_program(self) -> bool:
        """Whether all the parts are reward functions, so that nothing in the scores was learned."""
        return all(isinstance(part, RewardFunction) for _, part in self.parts)

    @property
    def takes_record(self) -> bool:
        """Whether an answer's score depends on the other columns of its prompt's record."""
        return any(isinstance(part, RewardFunction) and part.takes_record for _, part in self.parts)

    def __call__(self, groups: Sequence[Group]) -> list[list[float]]:
        """For each group, the score of each of its answers."""
        group_sizes = [len(group.conversations) for group in groups]
        if not any(group_sizes):
            return [[] for _ in groups]
        totals = [0.0] * sum(group_sizes)
        for weight, part in self.parts:
            scores = _score_with(part, groups)
            totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
        remaining = iter(totals)
        return [list(itertools.islice(remaining, size)) for size in group_sizes]


def _score_with(part: ScorerPart, groups: Sequence[Group]) -> list[float]:
    """One part's scores for the answers of all groups, as a flat list."""
    if isinstance(part, ChatJudge):
        return part.compare([group.conversations for group in groups])
    conversations = [conversation for group in groups for conversation in group.conversations]
    if isinstance(part, RewardFunction):
        records = [group.record or {} for group in groups for _ in group.conversations]
        return part(conversations, records)
    return part(conversations)
