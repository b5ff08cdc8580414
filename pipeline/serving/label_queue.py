"""What to put before each person next: fresh answers of the newest model, or what another has judged."""

import asyncio
import itertools
import random
import secrets
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, build_recipe, read_settings
from trueup.configs.schema import ALIGNING
from trueup.configs.sources import Source
from trueup.data import feedback
from trueup.data.decontaminate import unseen_test_examples
from trueup.data.feedback import Candidate, Judgement, Purpose, Question, Undo
from trueup.data.formats.load import read_examples
from trueup.data.splits import prompt_key, split_of
from trueup.data.types import Conversation
from trueup.pipeline.run.models import Model, models_of, request_for
from trueup.pipeline.run.upgrade import stages_of_earlier_releases
from trueup.pipeline.serving.scheduler import Scheduler
from trueup.stages.engine.generation.sampler import Request
from trueup.stages.engine.modeling.network import Network

OVERLAP_EVERY = 5  # of a person's items, one in so many is someone else's, to measure agreement
ANSWER_TOKENS, CONTINUATION_TOKENS, SPARE_ANSWERS, PROMPTS_TRIED = 384, 48, 2, 20


class LabelQueue:
    def __init__(self, run: Path, engine: Scheduler, prompts: list[Source]) -> None:
        self.run, self._engine, self._sources = run, engine, prompts
        self.judgements = {own.id: own for own in feedback.standing(feedback.read_lines(run))}
        self._streams: dict[Purpose, Iterator[Conversation]] = {}
        self._reading, self._lent, self._given = asyncio.Lock(), set[str](), Counter[str]()

    def record(self, record: Judgement | Undo) -> None:
        try:
            feedback.append(self.run, record)
        except OSError as error:
            raise UserError(
                f"That was not saved ({error.strerror}). Make room on the disk, and try again."
            ) from None
        if isinstance(record, Undo):
            del self.judgements[record.undo]
        else:
            self.judgements[record.id] = record

    def made_by(self, person: str, purpose: Purpose) -> list[Judgement]:
        return [own for own in self.judgements.values() if (own.person, own.purpose) == (person, purpose)]

    async def next_for(self, person: str, purpose: Purpose, count: int) -> Question:
        self._given[person] += 1
        if self._given[person] % OVERLAP_EVERY == 0 and (again := self._second_opinion(person, purpose)):
            return again
        *earlier, newest = models_of(self.run).values()
        prompts = await self._prompts(purpose)
        if purpose == "verdict":
            if newest.name not in ALIGNING:
                raise UserError("There is no aligned model to test yet. Run PPO, DPO or GRPO first.")
            sft, prompt = [model for model in earlier if model.name not in ALIGNING][-1], next(prompts)
            sides = await asyncio.gather(
                *(self._sample(model, prompt, 1, whole=False) for model in (sft, newest))
            )
            return Question(purpose=purpose, prompt=prompt, answers=[own for (own,) in sides])
        for prompt in itertools.islice(prompts, PROMPTS_TRIED):
            answers = {
                " ".join(own.text.split()): own
                for own in await self._sample(newest, prompt, count + SPARE_ANSWERS, whole=True)
            }
            if len(answers) > 1:
                return Question(purpose=purpose, prompt=prompt, answers=list(answers.values())[:count])
        raise UserError(
            f"{newest.name} gave no two different, finished answers to any of {PROMPTS_TRIED} prompts."
        )

    def _second_opinion(self, person: str, purpose: Purpose) -> Question | None:
        seen = Counter(own.item for own in self.judgements.values())
        for own in reversed(self.judgements.values()):
            open_to = own.ranks and own.purpose == purpose and own.person != person
            if open_to and seen[own.item] == 1 and own.item not in self._lent:
                self._lent.add(own.item)
                return own
        return None

    async def _sample(
        self, model: Model, prompt: Conversation, count: int, *, whole: bool
    ) -> list[Candidate]:
        """With `whole`, none that was cut off, which training would take for one that had ended."""
        continues = False

        def requests(network: Network) -> list[Request]:
            nonlocal continues
            continues = not network.codec.is_chat
            tokens = CONTINUATION_TOKENS if continues else ANSWER_TOKENS
            return [
                request_for(network, prompt, 1.0, tokens, secrets.randbits(63), quiet=True)
                for _ in range(count)
            ]

        async with self._engine.generating(model, count, requests) as generation:
            answers = await generation.whole()
        return [
            Candidate(text=own.text, model=model.name, fingerprint=model.fingerprint)
            for own in answers
            if own.ending == "stop" or continues or not whole
        ]

    async def _prompts(self, purpose: Purpose) -> Iterator[Conversation]:
        """One stream for everyone, so that people get different prompts. Those judged least come first."""
        async with self._reading:
            if purpose not in self._streams:
                prompts = await asyncio.to_thread(self._read_prompts, purpose)
                judged = Counter(prompt_key(own.prompt) for own in self.judgements.values())
                random.shuffle(prompts)
                self._streams[purpose] = itertools.cycle(
                    sorted(prompts, key=lambda own: judged[prompt_key(own)])
                )
        return self._streams[purpose]

    def _read_prompts(self, purpose: Purpose) -> list[Conversation]:
        recipe = build_recipe(read_settings(self.run / SAVED_NAME))
        if not (sources := self._sources or recipe.data_of("ppo")):
            raise UserError("This run names no prompts. Start the server with --prompts FILE.")
        examples = read_examples(sources, "prompts")[0]
        if purpose == "verdict":
            earlier = stages_of_earlier_releases(self.run)
            examples = unseen_test_examples(recipe, "dpo", examples, Counter(), earlier)
        else:
            examples = [example for example in examples if split_of(example, recipe.held_out) != "test"]
        if not examples:
            raise UserError(
                f"None of the prompts is {'held out' if purpose == 'verdict' else 'for training'}. Add some."
            )
        return list({prompt_key(example.prompt): example.prompt for example in examples}.values())
