"""A stage's sources as examples: what each record teaches, or why it teaches nothing."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from trueup.configs.errors import UserError
from trueup.configs.sources import Columns
from trueup.data.formats import ratings
from trueup.data.formats.detect import Kind
from trueup.data.formats.messages import NOTE, UNTAUGHT
from trueup.data.formats.parse import NO_PROMPT, Entry, read_entries
from trueup.data.formats.preferences import MAX_ANSWERS, from_scores
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import Sources, files_of, name_of
from trueup.data.splits import with_few_shot_turns
from trueup.data.types import SEPARATOR, Conversation, Example, Record, nothing_usable, question_of

STAGE_KINDS: dict[str, Kind] = {"sft": "sft", "reward": "preference", "dpo": "preference"}
STAGE_KINDS |= dict.fromkeys(("label", "ppo", "grpo"), "prompts")

LOW_SCORE = "with a low score"

_EXPECTED = {
    "sft": "'messages', or 'prompt' and 'completion', or 'instruction' and 'output'",
    "preference": "a 'prompt', a 'chosen' and a 'rejected' answer",
    "prompts": "a 'prompt', an 'instruction' or 'messages'",
}


def read_examples(
    sources: Sources, kind: Kind, stats: ReadStats | None = None
) -> tuple[list[Example], Counter[str]]:
    """The usable examples, and how many were left out for each reason."""
    stats = stats or ReadStats()
    examples: list[Example] = []
    for path, source in files_of(sources):
        entries = _with_ratings(list(read_entries(path, source, kind, stats)), source.columns, kind, stats)
        for entry in _grouped(entries, kind):
            stats.notes.update(_notes(entry, kind))
            for example in _examples(entry, kind):
                if isinstance(example, str):
                    stats.dropped[example] += 1
                else:
                    record = entry.record if kind == "prompts" else None
                    examples.append(replace(example, weight=source.weight, file=path.name, record=record))
    if not examples:
        raise nothing_usable(
            sources, stats.dropped, stats.first_malformed or f"Give each record {_EXPECTED[kind]}."
        )
    return with_few_shot_turns(examples), stats.dropped.copy()


def read_conversations(sources: Sources) -> list[tuple[list[Conversation], Record | None]]:
    """Each record, after its chat or its answers in order. None is left out, so positions hold."""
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
            records.append(([_plain(turns) for turns in entry.conversations], entry.record))
    if not records:
        raise UserError(f"{name_of(sources)} has no records. Give each one {_EXPECTED['sft']}.")
    return records


def _with_ratings(entries: list[Entry], columns: Columns | None, kind: Kind, stats: ReadStats) -> list[Entry]:
    """A file's entries under their ratings: SFT leaves the bad ones out, and preferences compare them."""
    places = [index for index, entry in enumerate(entries) if entry.marks and entry.conversations]
    records = [_rated(entries[index]) for index in places]
    if kind == "sft":
        rejections, fields = ratings.rejections_of(records, columns)
        for index in itertools.compress(places, rejections):
            entries[index] = replace(entries[index], left_out=LOW_SCORE)
    else:
        scores, fields = ratings.scores_of(records, columns)
        if records and not fields:
            raise UserError(
                f"{records[0].where}: no 'chosen' field, and '{next(iter(records[0].marks))}' is no rating. "
                "If a higher number in it means a better answer, name it in columns.rating."
            )
        for index, score in zip(places, scores, strict=True):
            entries[index] = replace(
                entries[index], score=score, left_out="unrated" if score is None else None
            )
    for name in fields:
        del stats.ignored[name.partition(".")[0]]
    return entries


def _rated(entry: Entry) -> ratings.Rated:
    *prompt, answer = entry.conversations[0]
    return ratings.Rated(entry.where, entry.marks, str(prompt), answer["content"], tuple(entry.record or ()))


def _notes(entry: Entry, kind: Kind) -> list[str]:
    """What to tell the user of how the entry's turns were read. Only SFT learns from earlier turns."""
    keys = (NOTE, UNTAUGHT) if kind == "sft" else (NOTE,)
    turns = {id(turn): turn for conversation in entry.conversations for turn in conversation}
    return [turn[key] for turn in turns.values() for key in keys if key in turn]


def _grouped(entries: list[Entry], kind: Kind) -> Iterator[Entry]:
    """The entries, with lone scored answers to one prompt joined into one."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.score is None:
            yield entry
        else:
            groups[str(_plain(entry.conversations[0][:-1]))].append(entry)
    lowest = min((entry.score or 0 for group in groups.values() for entry in group), default=0)
    varied = any(entry.score != lowest for group in groups.values() for entry in group)
    for group in groups.values():
        scores = [entry.score or 0 for entry in group]
        if kind == "sft":  # the file's lowest mark is bad even on a lone answer
            good = [
                score == max(scores) and (score > lowest or (not varied and score != 0)) for score in scores
            ]
            yield from (
                replace(entry, verdicts=None if own else []) for entry, own in zip(group, good, strict=True)
            )
        elif len(group) > MAX_ANSWERS:
            raise UserError(
                f"{group[0].where}: this prompt has over {MAX_ANSWERS} answers. Check the prompt column."
            )
        else:
            yield Entry(group[0].where, [entry.conversations[0] for entry in group], from_scores(scores))


def _examples(entry: Entry, kind: Kind) -> list[Example | str]:
    conversations, verdicts = entry.conversations, entry.verdicts
    if not conversations:
        return ["with a part that is not text"]
    if entry.left_out:
        return [entry.left_out]
    if verdicts is None:
        return [_example(conversations, kind)]
    if kind == "preference":
        pairs = [
            _example([conversations[i] for i in verdict], kind) if verdict else "tied" for verdict in verdicts
        ]
        return pairs or ["with no other answer to compare"]
    margins = Counter[int]()
    for better, worse in filter(None, verdicts):
        margins[better] += 1
        margins[worse] -= better != worse
    if kind == "sft" and not margins:
        return ["tied" if verdicts else LOW_SCORE]
    return [_example([conversations[margins.most_common(1)[0][0] if margins else 0]], kind)]


def _example(conversations: list[Conversation], kind: Kind) -> Example | str:
    """The example, or the reason why the conversations teach nothing."""
    prompts, answers = [], []
    for turns in conversations:
        end = len(turns)
        if kind == "sft":  # what follows the last answer to learn has no use
            while end and (turns[end - 1]["role"] != "assistant" or UNTAUGHT in turns[end - 1]):
                end -= 1
        if end and turns[end - 1]["role"] == "assistant":
            answers.append(turns[end - 1]["content"])
            end -= 1
        elif kind != "prompts":
            return "without an answer"
        prompts.append(turns[:end])
    prompt = prompts[0]
    if not question_of(prompt) and not (kind == "preference" and NO_PROMPT in prompt):
        return "with an empty prompt"
    if kind == "sft" and not answers[0].strip():
        return "with an empty answer"
    if kind == "preference" and _plain(prompt) != _plain(prompts[1]):
        return "differing before the last answer"
    if kind == "preference" and answers[0] == answers[1]:
        return "with identical answers"
    untaught = tuple(index - len(prompt) for index, turn in enumerate(prompt) if UNTAUGHT in turn)
    return Example(_plain(prompt), tuple(answers), untaught)


def _plain(turns: Conversation) -> Conversation:
    return [{key: turn[key] for key in ("role", "content", SEPARATOR) if key in turn} for turn in turns]
