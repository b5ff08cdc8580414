"""The one scorer interface: answers to a prompt in, a number for each out. Only a model needs torch."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from trueup.configs.schema import Precision
from trueup.configs.scorers import Term, split_chat, split_function
from trueup.data.types import Conversation, Record
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.scorers.function import Function, load_function
from trueup.stages.engine.scorers.llm_judge import ChatJudge, ask_server

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Group:
    """Conversations that differ in their last turn only, and the record that their prompt came from."""

    conversations: list[Conversation]
    record: Record | None = None


@dataclass(frozen=True)
class Scorer:
    """A weighted sum of models, functions and chat judges."""

    parts: list[tuple[float, ChatJudge | Callable[[list[Conversation]], list[float]]]]

    @property
    def compares(self) -> bool:
        """Whether an answer's score depends on the others in its group."""
        return any(isinstance(part, ChatJudge) for _, part in self.parts)

    @property
    def takes_record(self) -> bool:
        """Whether an answer's score depends on the other columns of its prompt's record."""
        return any(isinstance(part, Function) and part.takes_record for _, part in self.parts)

    def __call__(self, groups: Sequence[Group]) -> list[list[float]]:
        flat = [turns for group in groups for turns in group.conversations]
        totals = [0.0] * len(flat)
        for weight, part in self.parts if flat else ():
            if isinstance(part, ChatJudge):
                scores = part.compare([group.conversations for group in groups])
            elif isinstance(part, Function):
                scores = part(flat, [group.record or {} for group in groups for _ in group.conversations])
            else:
                scores = part(flat)
            totals = [total + weight * score for total, score in zip(totals, scores, strict=True)]
        remaining = iter(totals)
        return [list(itertools.islice(remaining, len(group.conversations))) for group in groups]


def open_scorer(
    terms: Sequence[Term], device: torch.device | None = None, precision: Precision = "auto"
) -> Scorer:
    """Without a device, a model goes on the best one."""

    def load(term: Term) -> Any:
        if split_function(term.path):
            return load_function(term.path)
        chat = split_chat(term.path)
        name, url = chat or (term.path, None)
        if url:
            return ChatJudge(ask_server(name, url), term.question)
        folder = model_folder(name, "scorer")
        from trueup.stages.engine.runtime.device import pick_device
        from trueup.stages.engine.scorers.models import ask_model, load_scorer

        place = device or pick_device("auto")
        if chat:
            return ChatJudge(ask_model(folder, place, precision), term.question)
        return load_scorer(folder, place, precision)

    return Scorer([(term.weight, load(term)) for term in terms])
