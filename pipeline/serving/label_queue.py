"""Chooses the next question for each person who labels, and saves their judgements.

A question is a prompt with freshly sampled answers. Now and then it is one that another person has already
judged, so that agreement between people can be measured.
"""

import asyncio
import itertools
import random
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.recipe import SAVED_NAME, build_recipe, read_settings
from trueup.configs.sources import Source
from trueup.configs.stage_specs import ALIGNING, DEFAULT_METHOD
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

SECOND_OPINION_INTERVAL = 5  # Every fifth question that a person gets has been judged by someone else.
MAX_CHAT_TOKENS = 384
MAX_CONTINUATION_TOKENS = 48  # A base model does not end its turn, so it always writes this many.
SPARE_ANSWERS = 2  # These make up for answers that are duplicates or are cut off.
MAX_PROMPTS_TRIED = 20


class LabelQueue:
    """The state that all labelling pages of a server share."""

    def __init__(self, run: Path, scheduler: Scheduler, prompt_sources: list[Source]) -> None:
        self._run = run
        self._scheduler = scheduler
        self._prompt_sources = prompt_sources
        judgements = feedback.active_judgements(feedback.read_log_lines(run))
        self._judgements = {judgement.id: judgement for judgement in judgements}
        # These count the pairs of answers that two people judged alike, and all that two people judged.
        self.agreed_pairs, self.shared_pairs = feedback.agreement(judgements)
        self._prompt_streams: dict[Purpose, Iterator[Conversation]] = {}
        self._prompt_lock = asyncio.Lock()
        self._items_sent_again: set[str] = set()
        self._questions_per_person = Counter[str]()

    def save(self, record: Judgement | Undo) -> None:
        """Append a judgement or an undo to the run's log, and update the agreement counts."""
        try:
            feedback.append(self._run, record)
        except OSError as error:
            raise UserError(
                f"That was not saved ({error.strerror}). Make room on the disk, and try again."
            ) from None
        # Only the item that the record is about can change the counts, so only it is counted again.
        item = self._judgements[record.undo].item if isinstance(record, Undo) else record.item
        agreed_before, shared_before = self._agreement_on(item)
        if isinstance(record, Undo):
            del self._judgements[record.undo]
        else:
            self._judgements[record.id] = record
        agreed, shared = self._agreement_on(item)
        self.agreed_pairs += agreed - agreed_before
        self.shared_pairs += shared - shared_before

    def judgements_by(self, person: str, purpose: Purpose) -> list[Judgement]:
        return [
            judgement
            for judgement in self._judgements.values()
            if judgement.person == person and judgement.purpose == purpose
        ]

    async def next_question(self, person: str, purpose: Purpose, answer_count: int) -> Question:
        self._questions_per_person[person] += 1
        if self._questions_per_person[person] % SECOND_OPINION_INTERVAL == 0:
            question = self._claim_second_opinion(person, purpose)
            if question:
                return question
        policies = list(models_of(self._run).values())
        prompts = await self._prompt_stream(purpose)
        if purpose == "verdict":
            return await self._test_question(policies, prompts)
        return await self._training_question(policies[-1], prompts, answer_count)

    def _agreement_on(self, item: str) -> tuple[int, int]:
        return feedback.agreement(
            [judgement for judgement in self._judgements.values() if judgement.item == item]
        )

    def _claim_second_opinion(self, person: str, purpose: Purpose) -> Question | None:
        """Take the newest item that exactly one other person has ranked. No item is handed out twice."""
        times_judged = Counter(judgement.item for judgement in self._judgements.values())
        for judgement in reversed(self._judgements.values()):
            if not judgement.ranks or judgement.purpose != purpose or judgement.person == person:
                continue
            if times_judged[judgement.item] == 1 and judgement.item not in self._items_sent_again:
                self._items_sent_again.add(judgement.item)
                return judgement
        return None

    async def _test_question(self, policies: list[Model], prompts: Iterator[Conversation]) -> Question:
        """Pair an answer of the SFT model with one of the newest aligned model, in that order."""
        aligned_model = policies[-1]
        if aligned_model.name not in ALIGNING:
            raise UserError(f"There is no aligned model to test yet. Run one of {', '.join(ALIGNING)} first.")
        *_, sft_model = (model for model in policies if model.name not in ALIGNING)
        prompt = next(prompts)
        sft_answers, aligned_answers = await asyncio.gather(
            self._sample(sft_model, prompt, 1, drop_truncated=False),
            self._sample(aligned_model, prompt, 1, drop_truncated=False),
        )
        return Question(purpose="verdict", prompt=prompt, answers=sft_answers + aligned_answers)

    async def _training_question(self, model: Model, prompts: Iterator[Conversation], count: int) -> Question:
        for prompt in itertools.islice(prompts, MAX_PROMPTS_TRIED):
            # Training would take a truncated answer for one that the model had ended.
            answers = await self._sample(model, prompt, count + SPARE_ANSWERS, drop_truncated=True)
            distinct = {" ".join(answer.text.split()): answer for answer in answers}
            if len(distinct) > 1:
                return Question(purpose="training", prompt=prompt, answers=list(distinct.values())[:count])
        raise UserError(
            f"{model.name} gave no two different, finished answers to any of {MAX_PROMPTS_TRIED} prompts."
        )

    async def _sample(
        self, model: Model, prompt: Conversation, count: int, *, drop_truncated: bool
    ) -> list[Candidate]:
        """Sample `count` answers. Those of a base model are never dropped, because all are truncated."""
        is_chat_model = False

        def make_requests(network: Network) -> list[Request]:
            nonlocal is_chat_model
            is_chat_model = network.codec.is_chat
            max_new_tokens = MAX_CHAT_TOKENS if is_chat_model else MAX_CONTINUATION_TOKENS
            request = request_for(network, prompt, 1.0, max_new_tokens, seed=0, quiet=True)
            return [replace(request, seed=secrets.randbits(63)) for _ in range(count)]

        async with self._scheduler.generating(model, count, make_requests) as generation:
            answers = await generation.collect()
        if drop_truncated and is_chat_model:
            answers = [answer for answer in answers if answer.finish_reason == "stop"]
        return [
            Candidate(text=answer.text, model=model.name, fingerprint=model.fingerprint) for answer in answers
        ]

    async def _prompt_stream(self, purpose: Purpose) -> Iterator[Conversation]:
        """Return an endless stream of prompts, the least judged first.

        Everyone draws from the same stream, so that people get different prompts.
        """
        async with self._prompt_lock:
            if purpose not in self._prompt_streams:
                prompts = await asyncio.to_thread(self._read_prompts, purpose)
                times_judged = Counter(
                    prompt_key(judgement.prompt) for judgement in self._judgements.values()
                )
                random.shuffle(prompts)
                prompts.sort(key=lambda prompt: times_judged[prompt_key(prompt)])
                self._prompt_streams[purpose] = itertools.cycle(prompts)
        return self._prompt_streams[purpose]

    def _read_prompts(self, purpose: Purpose) -> list[Conversation]:
        """Return the distinct prompts of the test split for a blind test, and all others for training."""
        recipe = build_recipe(read_settings(self._run / SAVED_NAME))
        sources = self._prompt_sources or recipe.data_of(DEFAULT_METHOD)
        if not sources:
            raise UserError("This run names no prompts. Start the server with --prompts FILE.")
        examples = read_examples(sources, "prompts")[0]
        if purpose == "verdict":
            # Naming "dpo" leaves out the most prompts: those in its pairs as well as in SFT and reward data.
            old_stages = stages_of_earlier_releases(self._run)
            examples = unseen_test_examples(recipe, "dpo", examples, Counter(), old_stages)
        else:
            examples = [example for example in examples if split_of(example, recipe.held_out) != "test"]
        if not examples:
            use = "held out" if purpose == "verdict" else "for training"
            raise UserError(f"None of the prompts is {use}. Add some.")
        return list({prompt_key(example.prompt): example.prompt for example in examples}.values())
