"""`trueup chat`: talk to a model in the terminal."""

import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

lazy from prompt_toolkit import PromptSession

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, read_settings
from trueup.data.types import Conversation, with_answer
from trueup.pipeline.inference.score import scorer_terms
from trueup.pipeline.run.models import chat_turns, find_policy, models_of, open_policy, request_for, run_of
from trueup.pipeline.run.run_folder import read_manifest
from trueup.stages.engine.runtime.console import printable, say
from trueup.stages.engine.scorers.base import Group, Scorer
from trueup.stages.engine.scorers.loading import open_scorer
lazy from trueup.stages.engine.generation.detokenizer import IncrementalDetokenizer
lazy from trueup.stages.engine.generation.sampler import Request, Sampler

HELP = "/reset forgets the conversation, /retry answers again, /stage NAME changes the model, /exit leaves."


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    """The options of `trueup chat`. Their defaults and help are in `cli/use.py`."""

    system_prompt: str | None
    temperature: float
    top_p: float
    top_k: int
    seed: int | None
    max_new_tokens: int
    best_of: int
    scorer: str | None


class ChatSession:
    """A conversation in the terminal. The model can be changed midway for another of the same run."""

    def __init__(self, folder: Path, options: ChatOptions) -> None:
        self.run = run_of(folder)
        self._options = options
        self._best_of_scorer = _open_best_of_scorer(self.run, options)
        self._sampler = Sampler(open_policy(folder))
        self._history: Conversation = []
        self._answer_count = 0

    def answer(self, message: str) -> None:
        """Print the answer to a message. Ctrl-C ends it, and the text so far stays in the conversation."""
        turns = [*self._history, {"role": "user", "content": message}]
        prompt = chat_turns(self._sampler.network, turns, self._options.system_prompt)
        request = self._request(prompt)
        self._answer_count += 1
        text = ""
        try:
            for chunk in self._generate(prompt, request):
                text += chunk
                print(printable(chunk), end="", flush=True)
        except KeyboardInterrupt:
            say(" (stopped)")
        print()
        self._history = with_answer(turns, text)

    def reset(self) -> None:
        self._history = []

    def retry(self) -> None:
        """Forget the last answer, and answer the last message again."""
        if not self._history:
            raise UserError("There is nothing to answer again yet.")
        *self._history, last_message, _ = self._history
        self.answer(last_message["content"])

    def switch_model(self, name: str) -> None:
        if not self.run:
            raise UserError("This model is not in a run folder, so there is no other stage to change to.")
        models = models_of(self.run)
        if name not in models:
            raise UserError(f"Name one of: {', '.join(models)}.")
        self._sampler = Sampler(open_policy(models[name].folder))
        say(f"Now {name} answers. /retry puts the last message to it.")
        self.warn_if_base_model()

    def warn_if_base_model(self) -> None:
        if not self._sampler.network.codec.is_chat:
            say("This model continues each line as text: it was not taught to chat.")

    def _request(self, prompt: Conversation) -> Request:
        options = self._options
        seed = secrets.randbits(63) if options.seed is None else f"{options.seed} {self._answer_count}"
        request = request_for(
            self._sampler.network, prompt, options.temperature, options.max_new_tokens, seed
        )
        return replace(request, top_p=options.top_p, top_k=options.top_k)

    def _generate(self, prompt: Conversation, request: Request) -> Iterator[str]:
        if self._best_of_scorer:
            yield self._best_of_n(self._best_of_scorer, prompt, request)
        else:
            yield from stream_answer(self._sampler, request)

    def _best_of_n(self, scorer: Scorer, prompt: Conversation, request: Request) -> str:
        codec = self._sampler.network.codec
        requests = [replace(request, seed=f"{request.seed} {n}") for n in range(self._options.best_of)]
        completions = self._sampler.generate(requests)
        if codec.is_chat:
            # A scorer cannot tell that an answer was cut off, so finished answers are preferred.
            completions = [completion for completion in completions if completion.stopped] or completions
        texts = [codec.decode(completion.tokens) for completion in completions]
        (scores,) = scorer([Group([with_answer(prompt, text) for text in texts])])
        return texts[scores.index(max(scores))]


def run_chat(name: str, prompt: str | None, options: ChatOptions) -> None:
    """Answer `prompt` if there is one, and otherwise chat until the input ends."""
    session = ChatSession(find_policy(name), options)
    if prompt is not None:
        session.answer(prompt)
        return

    about = read_settings(session.run / SAVED_NAME).get("about") if session.run else None
    if about:
        say(str(about).strip())
    say(HELP)
    session.warn_if_base_model()
    for line in _read_lines():
        try:
            match line.split():
                case ["/reset"]:
                    session.reset()
                case ["/retry"]:
                    session.retry()
                case ["/help"]:
                    say(HELP)
                case ["/stage", *words]:
                    session.switch_model(" ".join(words))
                case _:
                    session.answer(line)
        except UserError as error:
            say(str(error))


def stream_answer(sampler: Sampler, request: Request) -> Iterator[str]:
    """Yield an answer's text as it is sampled, in chunks of whole characters."""
    detokenizer = IncrementalDetokenizer(sampler.network.codec)
    for token_id in sampler.stream(request):
        yield detokenizer.add([token_id])
    yield detokenizer.finish()


def _open_best_of_scorer(run: Path | None, options: ChatOptions) -> Scorer | None:
    if options.best_of == 1:
        if options.scorer:
            raise UserError("--scorer picks among several answers. Add --best-of N.")
        return None
    if not options.temperature:
        raise UserError("At temperature 0 all answers are the same. Raise it, or leave out --best-of.")
    has_reward_model = run and read_manifest(run / "reward")
    if not options.scorer and not has_reward_model:
        raise UserError("--best-of needs a scorer, and this model's run has no reward model. Give --scorer.")
    return open_scorer(scorer_terms(options.scorer or str(run)))


def _read_lines() -> Iterator[str]:
    """Yield the lines of input that are not empty, until /exit. A terminal gets line editing and history."""
    is_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    editor = PromptSession[str]("\n> ") if is_terminal else None
    while True:
        try:
            line = (editor.prompt() if editor else input()).strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if editor:
                continue  # In the editor, Ctrl-C only clears the line.
            raise
        if line == "/exit":
            return
        if line:
            yield line
