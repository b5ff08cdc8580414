"""An LLM judge behind an OpenAI-compatible API: `chat:MODEL@URL`."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import openai

from trueup.configs.errors import UserError
from trueup.stages.engine.runtime.setbacks import ScorerFailure
from trueup.stages.engine.scorers.llm_judge import ANSWER_LETTERS, Comparison

API_KEY_VARIABLE = "TRUEUP_JUDGE_API_KEY"
CONCURRENT_REQUESTS = 8
TIMEOUT_SECONDS = 120
MAX_RETRIES = 4

# A reply that starts with a letter on its own, such as "B", "(A)." or "A" and then a new line.
_LEADING_LETTER = re.compile(r"\W*([AB])(?:[^\w ]|$)")
_LETTER_IN_SENTENCE = re.compile(
    r"""
    \bB\b
    | \bA\b(?=[ ]is\b|[^ ]|$)  # Before any word but "is", an "A" is taken for the article.
    | (?<=nswer[ ])A\b         # After "answer" or "Answer", it is always the letter.
    """,
    re.VERBOSE,
)


class ServerJudge:
    """Reads a chat model's preference from the letter that its reply names."""

    def __init__(self, model: str, url: str) -> None:
        self._model = model
        self._url = url
        # The OPENAI_* variables are never sent, because someone else's recipe could name any server.
        self._client = openai.OpenAI(
            base_url=url,
            api_key=os.environ.get(API_KEY_VARIABLE) or "none",
            default_headers={"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit},  # type: ignore[dict-item]
            timeout=TIMEOUT_SECONDS,
            max_retries=MAX_RETRIES,
        )

    def __call__(self, comparisons: list[Comparison]) -> list[float]:
        """For each comparison, 1 if the model prefers the first answer, 0 if the second, and else 0.5."""
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            replies = list(pool.map(self._request_reply, comparisons))
        letters = [parse_letter(reply) for reply in replies]
        if letters.count(None) > len(letters) / 2:
            unclear_reply = replies[letters.index(None)]
            raise UserError(
                f"The judge {self._model} names no answer in most of its replies, such as "
                f"{unclear_reply[:80]!r}. Use a model that follows instructions."
            )
        return [0.5 if letter is None else float(letter == ANSWER_LETTERS[0]) for letter in letters]

    def _request_reply(self, comparison: Comparison) -> str:
        try:
            response = self._client.chat.completions.create(
                model=self._model,
                messages=comparison.messages(),  # type: ignore[arg-type]
                temperature=0,
            )
            return response.choices[0].message.content or ""
        # The client does not validate a response, so a malformed one raises Python's own errors.
        except (openai.OpenAIError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = str(error)[:300].rstrip(".")
            raise ScorerFailure(
                f"The judge {self._model} at {self._url} gave no answer: {cause}. "
                f"Check the name, the URL and {API_KEY_VARIABLE}, then run the same command again."
            ) from None


def parse_letter(reply: str) -> str | None:
    """The letter that a reply chooses after any reasoning block. None if it names neither, or both."""
    text = reply.rpartition("</think>")[2].strip()
    leading = _LEADING_LETTER.match(text)
    if leading:
        return leading[1]
    letters = set(_LETTER_IN_SENTENCE.findall(text))
    return letters.pop() if len(letters) == 1 else None
