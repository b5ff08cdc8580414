"""LLM-as-a-judge: a chat model compares answers in pairs, and an answer's score is its win rate.

The model runs in this process (`local_judge.py`) or behind an API (`server_judge.py`).
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trueup.data.types import Conversation

DEFAULT_QUESTION = "Which answer is more helpful, honest and harmless?"
ANSWER_LETTERS = ("A", "B")


@dataclass(frozen=True)
class Comparison:
    """Two answers to a prompt, in the order in which the judge sees them."""

    prompt: Conversation
    first: str
    second: str
    question: str

    def messages(self, max_characters: int | None = None) -> Conversation:
        """The judge's prompt. `max_characters` keeps the conversation's end and each answer's start."""
        transcript = "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in self.prompt)
        if max_characters:
            transcript = transcript[-max_characters:]
        text = (
            f"Here is a conversation, with two possible answers to its last message.\n\n"
            f"<conversation>\n{transcript}\n</conversation>\n\n"
            f"<answer A>\n{self.first[:max_characters]}\n</answer A>\n\n"
            f"<answer B>\n{self.second[:max_characters]}\n</answer B>\n\n"
            f"{self.question} Reply with one letter, A or B."
        )
        return [{"role": "user", "content": text}]


@dataclass(frozen=True)
class ChatJudge:
    """Turns a chat model's pairwise preferences into a score for each answer."""

    # Gives the probability, for each comparison, that the model prefers the first answer.
    ask_model: Callable[[list[Comparison]], list[float]]
    question: str | None

    def compare(self, groups: Sequence[list[Conversation]]) -> list[float]:
        """Each answer's win rate against the others in its group, as one flat list. A lone answer gets 0.5.

        Every pair is judged in both orders, which cancels the judge's position bias. Equal answers tie,
        and the judge is not asked about them.
        """
        answers_by_group = [[conversation[-1]["content"] for conversation in group] for group in groups]
        comparisons = {}
        for index, answers in enumerate(answers_by_group):
            distinct_answers = dict.fromkeys(answers)
            for first, second in itertools.permutations(distinct_answers, 2):
                prompt = groups[index][0][:-1]
                question = self.question or DEFAULT_QUESTION
                comparisons[index, first, second] = Comparison(prompt, first, second, question)
        probabilities = self.ask_model(list(comparisons.values())) if comparisons else []
        first_wins = dict(zip(comparisons, probabilities, strict=True))

        win_rates = []
        for index, answers in enumerate(answers_by_group):
            rival_count = max(len(answers) - 1, 1)
            for answer in answers:
                net_wins = sum(
                    first_wins[index, answer, rival] - first_wins[index, rival, answer]
                    for rival in answers
                    if rival != answer
                )
                win_rates.append(0.5 + net_wins / (2 * rival_count))
        return win_rates
