"""`trueup chat`: talk to a checkpoint in the terminal."""

import secrets
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, read_settings
from trueup.data.types import Conversation, with_answer
from trueup.pipeline.inference.score import named_scorer
from trueup.pipeline.run.models import find_policy, models_of, open_policy, request_for, run_of
from trueup.pipeline.run.run_folder import read_manifest
from trueup.stages.engine.runtime.console import printable, say
from trueup.stages.engine.scorers.base import Group, Scorer, open_scorer

if TYPE_CHECKING:
    from trueup.stages.engine.generation.sampler import Request, Sampler

HELP = "/reset forgets the conversation, /retry answers again, /stage NAME changes the model, /exit leaves."


@dataclass(frozen=True)
class Options:
    system: str | None = None
    temperature: float = 0.7
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    max_new_tokens: int = 256
    best_of: int = 1


@dataclass
class Session:
    sampler: Sampler
    options: Options
    picker: Scorer | None = None
    history: Conversation = field(default_factory=list)
    answers: int = 0

    def answer(self, message: str) -> None:
        """Print the answer. Ctrl-C ends it, and what has been said stays in the conversation."""
        network, options = self.sampler.network, self.options
        turns = [*self.history, {"role": "user", "content": message}]
        system = [{"role": "system", "content": options.system}] if options.system else []
        asked = system + turns if network.codec.is_chat else turns[-1:]
        seed = secrets.randbits(63) if options.seed is None else f"{options.seed} {self.answers}"
        request = request_for(network, asked, options.temperature, options.max_new_tokens, seed)
        request = replace(request, top_p=options.top_p, top_k=options.top_k)
        self.answers += 1
        pieces = []
        try:
            for piece in self._best(asked, request) if self.picker else stream_answer(self.sampler, request):
                pieces.append(piece)
                print(printable(piece), end="", flush=True)
        except KeyboardInterrupt:
            say(" (stopped)")
        print()
        self.history = with_answer(turns, "".join(pieces))

    def retry(self) -> None:
        if not self.history:
            raise UserError("There is nothing to answer again yet.")
        *self.history, asked, _ = self.history
        self.answer(asked["content"])

    def _best(self, turns: Conversation, request: Request) -> Iterator[str]:
        assert self.picker
        codec, count = self.sampler.network.codec, self.options.best_of
        replies = self.sampler.generate([replace(request, seed=f"{request.seed} {n}") for n in range(count)])
        # A scorer cannot tell that an answer was cut off.
        finished = [reply for reply in replies if reply.stopped and codec.is_chat]
        texts = [codec.decode(reply.tokens) for reply in finished or replies]
        (scores,) = self.picker([Group([with_answer(turns, text) for text in texts])])
        yield texts[scores.index(max(scores))]


def chat(name: str, prompt: str | None, options: Options, scorer: str | None) -> None:
    folder = find_policy(name)
    run = run_of(folder)
    picker = _picker(run, options, scorer)
    from trueup.stages.engine.generation.sampler import Sampler

    session = Session(Sampler(open_policy(folder)), options, picker)
    if prompt is not None:
        session.answer(prompt)
        return

    def introduce() -> None:
        if not session.sampler.network.codec.is_chat:
            say("This model continues each line as text: it was not taught to chat.")

    if run and (about := read_settings(run / SAVED_NAME).get("about")):
        say(str(about).strip())
    say(HELP)
    introduce()
    for line in _lines():
        try:
            match line.split():
                case ["/reset"]:
                    session.history = []
                case ["/retry"]:
                    session.retry()
                case ["/help"]:
                    say(HELP)
                case ["/stage", *named]:
                    models = models_of(run) if run else {}
                    if len(named) != 1 or named[0] not in models:
                        raise UserError(
                            f"Name one of: {', '.join(models)}." if run else "This model is in no run."
                        )
                    session.sampler = Sampler(open_policy(models[named[0]].folder))
                    say(f"Now {named[0]} answers. /retry puts the last message to it.")
                    introduce()
                case _:
                    session.answer(line)
        except UserError as error:
            say(str(error))


def stream_answer(sampler: Sampler, request: Request) -> Iterator[str]:
    from trueup.stages.engine.generation.detokenizer import IncrementalDetokenizer

    pieces = IncrementalDetokenizer(sampler.network.codec)
    for token in sampler.stream(request):
        yield pieces.add([token])
    yield pieces.finish()


def _picker(run: Path | None, options: Options, scorer: str | None) -> Scorer | None:
    if options.best_of == 1:
        if scorer:
            raise UserError("--scorer picks among several answers. Add --best-of N.")
        return None
    if not options.temperature:
        raise UserError("At temperature 0 all answers are the same. Raise it, or leave out --best-of.")
    if not scorer and not (run and read_manifest(run / "reward")):
        raise UserError("--best-of needs a scorer, and this model's run has no reward model. Give --scorer.")
    return open_scorer(named_scorer(scorer or str(run)))


def _lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession

    editor = PromptSession[str]("\n> ") if sys.stdin.isatty() and sys.stdout.isatty() else None
    while True:
        try:
            line = (editor.prompt() if editor else input()).strip()
        except EOFError:
            return
        except KeyboardInterrupt:  # in the editor it clears the line
            if editor:
                continue
            raise
        if line == "/exit":
            return
        if line:
            yield line
