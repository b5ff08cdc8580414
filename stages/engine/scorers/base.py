"""The one scorer interface: a weighted sum of reward models, reward functions, checks and chat judges."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trueup.data.types import Conversation, Record
from trueup.stages.engine.scorers.checks import Check
from trueup.stages.engine.scorers.function import RewardFunction
from trueup.stages.engine.scorers.llm_judge import ChatJudge

# The callable stands for RewardModel and Classifier, which are not named so that torch is not imported.
type ScorerPart = ChatJudge | RewardFunction | Check | Callable[[list[Conversation]], list[float]]
# One answer's score by each part of a scorer. It is None where a function says that it does not apply.
type PartScores = tuple[float | None, ...]


@dataclass(frozen=True)
class Group:
    """The answers to one prompt, each as a whole conversation, and the record that the prompt came from."""

    conversations: list[Conversation]
    record: Record | None = None
    token_ids: list[list[int]] | None = None  # of each answer, if a stage has just sampled them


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
        """Whether all the parts are reward functions or checks, so that nothing in the scores was learned."""
        return all(isinstance(part, RewardFunction | Check) for _, part in self.parts)

    @property
    def takes_record(self) -> bool:
        """Whether an answer's score may depend on the other columns of its prompt's record."""
        return any(isinstance(part, RewardFunction | Check) and part.takes_record for _, part in self.parts)

    @property
    def checks_answers(self) -> bool:
        """Whether a part compares the answer with a column of the record, as far as its signature tells."""
        return any(isinstance(part, RewardFunction | Check) and part.checks_answers for _, part in self.parts)

    def __call__(self, groups: Sequence[Group]) -> list[list[float]]:
        """For each group, the score of each of its answers."""
        return [list(map(self.total, answers)) for answers in self.score_parts(groups)]

    def score_parts(self, groups: Sequence[Group]) -> list[list[PartScores]]:
        """For each group and each of its answers, the scores before they are weighted and summed."""
        if not any(group.conversations for group in groups):
            return [[] for _ in groups]
        by_answer = zip(*(_score_with(part, groups) for _, part in self.parts), strict=True)
        return [list(itertools.islice(by_answer, len(group.conversations))) for group in groups]

    def total(self, scores: PartScores) -> float:
        """The weighted sum of the parts that apply."""
        return sum(weight * (score or 0.0) for (weight, _), score in zip(self.parts, scores, strict=True))


def _score_with(part: ScorerPart, groups: Sequence[Group]) -> Sequence[float | None]:
    """One part's scores for the answers of all groups, as a flat list."""
    if isinstance(part, ChatJudge):
        return part.compare([group.conversations for group in groups])
    conversations = [conversation for group in groups for conversation in group.conversations]
    records = [group.record or {} for group in groups for _ in group.conversations]
    if isinstance(part, RewardFunction):
        token_ids = [ids for group in groups for ids in group.token_ids or ()]
        return part(conversations, records, token_ids or None)
    if isinstance(part, Check):
        return part(conversations, records)
    return part(conversations)
