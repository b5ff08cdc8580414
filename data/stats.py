"""The statistics that `data check` prints: what a data set holds, and what a model will see of it."""

import heapq
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trueup.configs.errors import UserError
from trueup.configs.stage_specs import ExampleKind
from trueup.data.chat.codec import ChatCodec, Encoded
from trueup.data.chat.renderer import Unrenderable
from trueup.data.corpus.corpus import Corpus
from trueup.data.corpus.dedup import REASONS
from trueup.data.io.records import ReadStats
from trueup.data.splits import prompt_key, split_hash
from trueup.data.types import Example

# Lengths are measured on a fair sample of this size.
SAMPLE_RECORDS = 1000
EXAMPLES_SHOWN = 3

_UNLIMITED_LENGTH = 1 << 30


@dataclass
class Report:
    """`facts` is what `data check --json` prints. The rest is the sample behind them."""

    facts: dict[str, Any]
    examples: list[Example] = field(default_factory=list)
    sample: list[list[Encoded]] = field(default_factory=list)  # for each record, its sequences
    tokenizer: Any = None  # set only for a translation model, which trains its own


def report_examples(
    examples: list[Example], kind: ExampleKind, stats: ReadStats, codec: ChatCodec, max_length: int
) -> Report:
    """Report on chats, pairs or prompts. For prompts, `max_length` excludes the room for the answer."""
    _check_role_orders(examples, codec)
    _refuse_templated_text(examples, codec)
    facts = reading_facts(kind, stats, len(examples)) | _repetition_facts(examples, kind)

    # The later digits of the split's hash give a stable sample that is independent of the split.
    candidates = heapq.nlargest(SAMPLE_RECORDS, examples, key=lambda example: split_hash(example) * 1e6 % 1)
    sample = []
    lengths = []
    errors = []
    for example in candidates:
        try:
            sequences = _encode(example, kind, codec, _UNLIMITED_LENGTH)
        except Unrenderable as error:
            errors.append(error)
            continue
        length = max(len(sequence.ids) for sequence in sequences)
        lengths.append(length)
        sample.append(sequences if length <= max_length else _encode(example, kind, codec, max_length))
    if not sample:
        raise UserError(f"{errors[0]} The same goes for the others. Use a model whose template can.")

    facts["unrenderable"] = len(errors) / len(candidates)
    facts |= length_facts(lengths, max_length)
    truncations = Counter(_truncation_of(sequences, kind) for sequences in sample)
    for name in ("without_oldest_turns", "with_cut_answer", "too_long_to_use"):
        facts[name] = truncations[name] / len(sample)
    facts["examples"] = [
        [_masked_spans(sequence, codec) for sequence in sequences] for sequences in sample[:EXAMPLES_SHOWN]
    ]
    return Report(facts, examples, sample)


def report_corpus(corpus: Corpus, tokenizer: Any, max_length: int) -> Report:
    """Report on a pretraining corpus. Its number of tokens is estimated from its sample."""
    documents = corpus.sample
    encoded = tokenizer(documents, add_special_tokens=False, split_special_tokens=True, verbose=False)
    lengths = [len(ids) + 2 for ids in encoded["input_ids"]]  # with a start and an end token
    sample_bytes = len("".join(documents).encode())
    kept_documents = int(np.count_nonzero(corpus.index["bytes"]))
    facts = {
        **reading_facts("text", corpus.stats, kept_documents),
        "duplicates": sum(corpus.stats.dropped[reason] for reason in REASONS),
        "bytes": corpus.size,
        "tokens": round(corpus.size * sum(lengths) / sample_bytes),
        "held_out": corpus.held_out_bytes / corpus.size,
        "passes": corpus.passes,
        **length_facts(lengths, max_length),
        "in_several_windows": float(np.mean(np.array(lengths) > max_length)),
        # Like a chat, each example is a list of sequences, and each sequence is a list of masked spans.
        "examples": [[[[document[:400], True]]] for document in documents[:EXAMPLES_SHOWN]],
    }
    return Report(facts)


def reading_facts(kind: str, stats: ReadStats, usable: int) -> dict[str, Any]:
    """The facts about reading that every kind of data has."""
    return {
        "kind": kind,
        "layouts": dict(stats.layouts.most_common()),
        "encodings": dict(stats.encodings),
        "ignored_fields": list(stats.ignored),
        "read": stats.read,
        "records": usable,
        "dropped": dict(+stats.dropped),
        "notes": dict(+stats.notes),
        "first_malformed": stats.first_malformed,
    }


def length_facts(lengths: list[int], max_length: int) -> dict[str, Any]:
    """The facts about a sample's lengths in tokens."""
    percentiles = np.percentile(lengths, [50, 90, 99, 100], method="inverted_cdf").astype(int).tolist()
    return {
        "sampled": len(lengths),
        "lengths": dict(zip(("50%", "90%", "99%", "longest"), percentiles, strict=True)),
        "max_length": max_length,
    }


def _repetition_facts(examples: list[Example], kind: ExampleKind) -> dict[str, Any]:
    """Count the duplicates. For pairs, also count contradictions and how often the longer answer wins."""
    distinct = set()
    for example in examples:
        answers = () if kind == "prompts" else example.answers
        distinct.add((prompt_key(example.prompt), answers))
    facts: dict[str, Any] = {"duplicates": len(examples) - len(distinct)}
    if kind == "preference":
        facts["contradictions"] = (
            sum((prompt, answers[::-1]) in distinct for prompt, answers in distinct) // 2
        )
        differences = np.array([len(pair.answers[0]) - len(pair.answers[1]) for pair in examples])
        facts["longer_wins"] = float(np.mean(np.sign(differences) + 1) / 2)  # A tie counts as half a win.
    return facts


def _encode(example: Example, kind: ExampleKind, codec: ChatCodec, max_length: int) -> list[Encoded]:
    if kind == "sft":
        return codec.encode_chat(example, max_length)
    if kind == "preference":
        return codec.encode(example, max_length)
    turns = codec.fit_prompt(example.prompt, max_length)
    ids = codec.encode_prompt(turns)
    shortened = len(turns) < len(example.prompt)
    return [Encoded(ids, np.zeros(len(ids), bool), shortened, cut=len(ids) > max_length)]


def _check_role_orders(examples: list[Example], codec: ChatCodec) -> None:
    """Raise `UserError` if the template refuses a chat.

    A template refuses an order of roles, so trying one chat of each order covers them all.
    """
    by_role_order = {tuple(turn["role"] for turn in example.prompt): example for example in examples}
    for example in by_role_order.values():
        with suppress(Unrenderable):
            codec.encode_prompt(example.prompt)


def _refuse_templated_text(examples: list[Example], codec: ChatCodec) -> None:
    """Raise `UserError` for text in this model's chat template. Reading takes only known ones apart."""
    if not codec.is_chat:
        return
    turn_tokens = tuple(codec.template.turn_tokens)
    for example in examples:
        user_texts = [turn["content"].lstrip() for turn in example.prompt if turn["role"] == "user"]
        for text in user_texts:
            if text.startswith(turn_tokens) and codec.template.count_turn_tokens(text) > 1:
                raise UserError(
                    f"{example.file}: the prompt {text[:60]!r} already has a chat template, and would get a "
                    "second. Give the turns as messages, or as plain text without the template's tokens."
                )


def _truncation_of(sequences: list[Encoded], kind: ExampleKind) -> str | None:
    """The name of the fact that counts what `max_length` did to a record, or None if the record fits."""
    if not any(sequence.cut for sequence in sequences):
        return "without_oldest_turns" if sequences[0].shortened else None
    if kind == "preference":
        still_usable = not np.array_equal(sequences[0].ids, sequences[1].ids)
    else:
        still_usable = any(sequence.answer_mask.any() for sequence in sequences)
    return "with_cut_answer" if still_usable else "too_long_to_use"


def _masked_spans(sequence: Encoded, codec: ChatCodec) -> list[list[Any]]:
    """The sequence as spans of text, each with whether the loss is computed on it."""
    boundaries = np.flatnonzero(np.diff(sequence.answer_mask)) + 1
    decode = codec.tokenizer.backend_tokenizer.decode
    spans = zip(np.split(sequence.ids, boundaries), np.split(sequence.answer_mask, boundaries), strict=True)
    return [[decode(ids.tolist(), skip_special_tokens=False), bool(mask.any())] for ids, mask in spans]
