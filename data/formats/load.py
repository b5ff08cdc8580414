"""Loading a stage's sources as examples. Each record gives examples, or a reason why it is dropped."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from trueup.configs.errors import UserError
from trueup.configs.sources import Columns
from trueup.configs.stage_specs import ExampleKind
from trueup.data.formats import ratings
from trueup.data.formats.conversations import NO_PROMPT
from trueup.data.formats.messages import NOTE, UNTRAINED
from trueup.data.formats.parse import Entry, read_entries
from trueup.data.formats.preferences import MAX_ANSWERS, Comparison, from_scores
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import Sources, files_of, name_of
from trueup.data.splits import with_few_shot_turns
from trueup.data.types import SEPARATOR, Conversation, Example, Record, nothing_usable, question_of

LOW_SCORE = "with a low score"

type DropReason = str

_EXPECTED_FIELDS = {
    "sft": "'messages', or 'prompt' and 'completion', or 'instruction' and 'output'",
    "preference": "a 'prompt', a 'chosen' and a 'rejected' answer",
    "prompts": "a 'prompt', an 'instruction' or 'messages'",
}


def read_examples(
    sources: Sources, kind: ExampleKind, stats: ReadStats | None = None
) -> tuple[list[Example], Counter[str]]:
    """The usable examples, and how many were dropped for each reason."""
    stats = stats or ReadStats()
    examples: list[Example] = []
    for path, source in files_of(sources):
        entries = list(read_entries(path, source, kind, stats))
        _apply_ratings(entries, source.columns, kind, stats)
        for entry in _compare_scored_answers(entries, kind):
            stats.notes.update(_notes(entry, kind))
            record = entry.record if kind == "prompts" else None
            for outcome in _examples_of(entry, kind):
                if isinstance(outcome, Example):
                    examples.append(replace(outcome, weight=source.weight, file=path.name, record=record))
                else:
                    stats.dropped[outcome] += 1
    if not examples:
        advice = stats.first_malformed or f"Give each record {_EXPECTED_FIELDS[kind]}."
        raise nothing_usable(sources, stats.dropped, advice)
    return with_few_shot_turns(examples), stats.dropped.copy()


def read_conversations(sources: Sources) -> list[tuple[list[Conversation], Record | None]]:
    """Each record's conversations, one per answer, and the record. None is dropped, so positions hold."""
    records = []
    for path, source in files_of(sources):
        for entry in read_entries(path, source, "sft", ReadStats()):
            answered = all(
                len(turns) > 1 and turns[-1]["role"] == "assistant" for turns in entry.conversations
            )
            if not (entry.conversations and answered):
                raise UserError(
                    f"{entry.where}: there is no answer to score. End the chat with the assistant's text."
                )
            records.append(([_without_notes(turns) for turns in entry.conversations], entry.record))
    if not records:
        raise UserError(f"{name_of(sources)} has no records. Give each one {_EXPECTED_FIELDS['sft']}.")
    return records


def _apply_ratings(
    entries: list[Entry], columns: Columns | None, kind: ExampleKind, stats: ReadStats
) -> None:
    """Update a file's rated entries in place. SFT drops the badly rated ones, and preferences get scores."""
    indices = [index for index, entry in enumerate(entries) if entry.marks and entry.conversations]
    records = [_rated_record(entries[index]) for index in indices]
    if kind == "sft":
        too_low, rating_fields = ratings.rejections_of(records, columns)
        for index in itertools.compress(indices, too_low):
            entries[index] = replace(entries[index], drop_reason=LOW_SCORE)
    else:
        scores, rating_fields = ratings.scores_of(records, columns)
        if records and not rating_fields:
            candidate = next(iter(records[0].candidates))
            raise UserError(
                f"{records[0].where}: no 'chosen' field, and '{candidate}' is no rating. "
                "If a higher number in it means a better answer, name it in columns.rating."
            )
        for index, score in zip(indices, scores, strict=True):
            drop_reason = "unrated" if score is None else None
            entries[index] = replace(entries[index], score=score, drop_reason=drop_reason)
    for name in rating_fields:
        del stats.ignored[name.partition(".")[0]]


def _rated_record(entry: Entry) -> ratings.RatedRecord:
    *prompt, answer = entry.conversations[0]
    field_names = tuple(entry.record or ())
    return ratings.RatedRecord(entry.where, entry.marks, str(prompt), answer["content"], field_names)


def _notes(entry: Entry, kind: ExampleKind) -> list[str]:
    """What to tell the user about how the entry's turns were read. Only SFT trains on earlier turns."""
    keys = (NOTE, UNTRAINED) if kind == "sft" else (NOTE,)
    # The conversations share their prompt's turns, which must count once.
    turns = {id(turn): turn for conversation in entry.conversations for turn in conversation}
    return [turn[key] for turn in turns.values() for key in keys if key in turn]


def _compare_scored_answers(entries: list[Entry], kind: ExampleKind) -> Iterator[Entry]:
    """The entries, with single scored answers compared to the other answers to the same prompt."""
    by_prompt: dict[str, list[Entry]] = defaultdict(list)
    file_scores = set()
    for entry in entries:
        if entry.score is None:
            yield entry
        else:
            prompt = _without_notes(entry.conversations[0][:-1])
            by_prompt[str(prompt)].append(entry)
            file_scores.add(entry.score)
    # The file's lowest score is bad even on a prompt's only answer. If all are equal, only zero is bad.
    bad_score = min(file_scores) if len(file_scores) > 1 else 0
    for group in by_prompt.values():
        scores = [entry.score or 0 for entry in group]
        if kind == "sft":
            best_score = max(scores)
            for entry, score in zip(group, scores, strict=True):
                is_good = score == best_score and score != bad_score
                yield entry if is_good else replace(entry, drop_reason=LOW_SCORE)
        elif len(group) > MAX_ANSWERS:
            raise UserError(
                f"{group[0].where}: this prompt has over {MAX_ANSWERS} answers. Check the prompt column."
            )
        else:
            yield Entry(group[0].where, [entry.conversations[0] for entry in group], from_scores(scores))


def _examples_of(entry: Entry, kind: ExampleKind) -> list[Example | DropReason]:
    if not entry.conversations:
        return ["with a part that is not text"]
    if entry.drop_reason:
        return [entry.drop_reason]
    if entry.comparisons is None:
        return [_example(entry.conversations, kind)]
    if kind == "preference":
        outcomes: list[Example | DropReason] = []
        for comparison in entry.comparisons:
            if comparison is None:
                outcomes.append("tied")
            else:
                outcomes.append(_example([entry.conversations[index] for index in comparison], kind))
        return outcomes or ["with no other answer to compare"]
    best = _best_answer(entry.comparisons)
    if kind == "sft" and best is None:
        return ["tied" if entry.comparisons else LOW_SCORE]
    return [_example([entry.conversations[best or 0]], kind)]


def _best_answer(comparisons: list[Comparison]) -> int | None:
    """The index of the answer with the most wins minus losses, or None if every comparison is a tie."""
    margins = Counter[int]()
    for better, worse in filter(None, comparisons):
        margins[better] += 1
        if worse != better:  # A chosen answer without a rejected one is compared with itself.
            margins[worse] -= 1
    return margins.most_common(1)[0][0] if margins else None


def _example(conversations: list[Conversation], kind: ExampleKind) -> Example | DropReason:
    prompts = []
    answers = []
    for turns in conversations:
        if kind == "sft":
            turns = _up_to_last_trained_answer(turns)
        if turns and turns[-1]["role"] == "assistant":
            prompts.append(turns[:-1])
            answers.append(turns[-1]["content"])
        elif kind == "prompts":
            prompts.append(turns)
        else:
            return "without an answer"
    prompt = prompts[0]
    if not question_of(prompt) and not (kind == "preference" and NO_PROMPT in prompt):
        return "with an empty prompt"
    if kind == "sft" and not answers[0].strip():
        return "with an empty answer"
    if kind == "preference" and _without_notes(prompt) != _without_notes(prompts[1]):
        return "differing before the last answer"
    if kind == "preference" and answers[0] == answers[1]:
        return "with identical answers"
    untrained = tuple(index - len(prompt) for index, turn in enumerate(prompt) if UNTRAINED in turn)
    return Example(_without_notes(prompt), tuple(answers), untrained)


def _up_to_last_trained_answer(turns: Conversation) -> Conversation:
    for index in reversed(range(len(turns))):
        if turns[index]["role"] == "assistant" and UNTRAINED not in turns[index]:
            return turns[: index + 1]
    return []


def _without_notes(turns: Conversation) -> Conversation:
    return [{key: turn[key] for key in ("role", "content", SEPARATOR) if key in turn} for turn in turns]
