"""A chat model as the judge of which of two answers is better."""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from trueup.configs.errors import UserError
from trueup.data.types import Conversation
from trueup.stages.engine.runtime.setbacks import ScorerFailure

QUESTION = "Which answer is more helpful, honest and harmless?"
LETTERS = ("A", "B")
KEY_VARIABLE = "TRUEUP_JUDGE_API_KEY"
REQUESTS_AT_ONCE = 8


@dataclass(frozen=True)
class Duel:
    prompt: Conversation
    first: str
    second: str
    question: str

    def request(self, most: int | None = None) -> Conversation:
        """What the judge is asked. `most` keeps that many characters of the prompt and of each answer."""
        prompt = "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in self.prompt)
        text = (
            f"Here is a conversation, with two possible answers to its last message.\n\n"
            f"<conversation>\n{prompt[-most:] if most else prompt}\n</conversation>\n\n"
            f"<answer A>\n{self.first[:most]}\n</answer A>\n\n"
            f"<answer B>\n{self.second[:most]}\n</answer B>\n\n"
            f"{self.question} Reply with one letter, A or B."
        )
        return [{"role": "user", "content": text}]


# For each duel, the chance that the judge takes the first answer.
Ask = Callable[[list[Duel]], list[float]]


@dataclass(frozen=True)
class ChatJudge:
    ask: Ask
    question: str | None

    def compare(self, groups: Sequence[list[Conversation]]) -> list[float]:
        """Each answer's share of wins against the others in its group. Alone, it gets a half.

        Every two meet in both orders, so that a liking for the first or the second place cancels.
        """
        answers = [[turns[-1]["content"] for turns in group] for group in groups]
        meetings = [
            (index, *pair)
            for index, own in enumerate(answers)
            for pair in itertools.permutations(dict.fromkeys(own), 2)
        ]
        duels = [Duel(groups[index][0][:-1], a, b, self.question or QUESTION) for index, a, b in meetings]
        first_wins = dict(zip(meetings, self.ask(duels) if duels else [], strict=True))
        return [
            0.5
            + sum(first_wins[index, a, b] - first_wins[index, b, a] for b in own if b != a)
            / (2 * max(len(own) - 1, 1))
            for index, own in enumerate(answers)
            for a in own
        ]


def ask_server(model: str, url: str) -> Ask:
    """Through an OpenAI-compatible API. A reply that names no answer is a tie."""
    import openai

    # Never OpenAI's own variables: a recipe from someone else could name any address.
    client = openai.OpenAI(
        base_url=url,
        api_key=os.environ.get(KEY_VARIABLE) or "none",
        default_headers={"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit},  # type: ignore[dict-item]
        timeout=120,
        max_retries=4,
    )

    def reply(duel: Duel) -> str:
        try:
            messages = duel.request()
            answer = client.chat.completions.create(model=model, messages=messages, temperature=0)  # type: ignore[arg-type]
            return answer.choices[0].message.content or ""
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ScorerFailure(
                f"The judge {model} at {url} gave no answer: {str(error)[:300].rstrip('.')}. "
                f"Check the name, the URL and {KEY_VARIABLE}, then run the same command again."
            ) from None

    def ask(duels: list[Duel]) -> list[float]:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            replies = list(pool.map(reply, duels))
        letters = list(map(letter_in, replies))
        if letters.count(None) > len(letters) / 2:
            raise UserError(
                f"The judge {model} mostly names no answer. It said {replies[letters.index(None)][:80]!r}. "
                "Use a model that follows instructions."
            )
        return [0.5 if letter is None else float(letter == LETTERS[0]) for letter in letters]

    return ask


def letter_in(reply: str) -> str | None:
    """The one answer that a reply names, after any thinking. "A good one" names none."""
    text = reply.rpartition("</think>")[2].strip()
    if alone := re.match(r"\W*([AB])(?:[^\w ]|$)", text):
        return alone[1]
    named = set(re.findall(r"\bB\b|\bA\b(?= is\b|[^ ]|$)|(?<=nswer )A\b", text))
    return named.pop() if len(named) == 1 else None
