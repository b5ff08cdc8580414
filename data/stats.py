"""What a data set holds, and what a model will see of it."""

import heapq
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trueup.configs.errors import UserError
from trueup.data.chat.codec import ChatCodec, Encoded
from trueup.data.chat.template import Unrenderable
from trueup.data.corpus.corpus import Corpus
from trueup.data.corpus.dedup import REASONS
from trueup.data.formats.detect import Kind
from trueup.data.io.records import ReadStats
from trueup.data.splits import prompt_key, split_hash
from trueup.data.types import Example

# Lengths are measured on a fair sample of this size.
SAMPLE_RECORDS = 1000
EXAMPLES_SHOWN = 3


@dataclass
class Report:
    """`facts` is what `data check --json` prints. The rest is the sample behind them."""

    facts: dict[str, Any]
    examples: list[Example] = field(default_factory=list)
    sample: list[list[Encoded]] = field(default_factory=list)  # for each record, its sequences
    tokenizer: Any = None  # of a translator, which no other stage has


def report_examples(
    examples: list[Example], kind: Kind, stats: ReadStats, codec: ChatCodec, max_length: int
) -> Report:
    """For prompts, `max_length` is the room that their answers leave."""
    # A template refuses an order of roles, so one chat of each order shows whether it will take them all.
    for example in {tuple(turn["role"] for turn in e.prompt): e for e in examples}.values():
        with suppress(Unrenderable):
            codec.encode_prompt(example.prompt)
    _refuse_templated_text(examples, codec)
    keys = Counter((prompt_key(e.prompt), () if kind == "prompts" else e.answers) for e in examples)
    facts = counted(kind, stats, len(examples)) | {"duplicates": len(examples) - len(keys)}
    if kind == "preference":
        facts["contradictions"] = sum((prompt, answers[::-1]) in keys for prompt, answers in keys) // 2
        facts["longer_wins"] = float(
            np.mean([np.sign(len(e.answers[0]) - len(e.answers[1])) + 1 for e in examples]) / 2
        )

    def encode(example: Example, length: int) -> list[Encoded]:
        if kind != "prompts":
            return codec.encode_chat(example, length) if kind == "sft" else codec.encode(example, length)
        turns = codec.fit_prompt(example.prompt, length)
        ids = codec.encode_prompt(turns)
        return [Encoded(ids, np.zeros(len(ids), bool), len(turns) < len(example.prompt), len(ids) > length)]

    drawn, whole, unrenderable = [], [], list[Unrenderable]()
    for example in heapq.nlargest(
        SAMPLE_RECORDS, examples, key=lambda example: split_hash(example) * 1e6 % 1
    ):
        try:
            whole.append(encode(example, 1 << 30))
            drawn.append(example)
        except Unrenderable as error:
            unrenderable.append(error)
    if not drawn:
        raise UserError(f"{unrenderable[0]} The same goes for the others. Use a model whose template can.")
    facts["unrenderable"] = len(unrenderable) / (len(drawn) + len(unrenderable))
    lengths = [max(len(chat.ids) for chat in chats) for chats in whole]
    sample = [
        chats if length <= max_length else encode(e, max_length)
        for e, chats, length in zip(drawn, whole, lengths, strict=True)
    ]
    fates = Counter(_fate(chats, kind) for chats in sample)
    facts |= measured(lengths, max_length) | {
        name: fates[name] / len(sample)
        for name in ("without_oldest_turns", "with_cut_answer", "too_long_to_use")
    }
    facts["examples"] = [[_pieces(chat, codec) for chat in chats] for chats in sample[:EXAMPLES_SHOWN]]
    return Report(facts, examples, sample)


def report_corpus(corpus: Corpus, tokenizer: Any, max_length: int) -> Report:
    documents = corpus.sample
    lengths = [
        len(ids) + 2
        for ids in tokenizer(documents, add_special_tokens=False, split_special_tokens=True, verbose=False)[
            "input_ids"
        ]
    ]
    dropped = corpus.stats.dropped
    facts = counted("text", corpus.stats, int(np.count_nonzero(corpus.survey["bytes"])))
    facts["duplicates"] = sum(dropped[reason] for reason in REASONS)
    facts |= {
        "bytes": corpus.size,
        "tokens": round(corpus.size * sum(lengths) / len("".join(documents).encode())),
    }
    facts |= {"held_out": corpus.held_out_bytes / corpus.size, "passes": corpus.passes}
    facts |= measured(lengths, max_length) | {
        "in_several_windows": float(np.mean(np.array(lengths) > max_length))
    }
    facts["examples"] = [[[[document[:400], True]]] for document in documents[:EXAMPLES_SHOWN]]
    return Report(facts)


def counted(kind: str, stats: ReadStats, usable: int) -> dict[str, Any]:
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


def measured(lengths: list[int], max_length: int) -> dict[str, Any]:
    points = np.percentile(lengths, [50, 90, 99, 100], method="inverted_cdf").astype(int).tolist()
    return {
        "sampled": len(lengths),
        "lengths": dict(zip(("50%", "90%", "99%", "longest"), points, strict=True)),
        "max_length": max_length,
    }


def _refuse_templated_text(examples: list[Example], codec: ChatCodec) -> None:
    """The reader takes well-known templates apart. This finds text that has this model's own."""
    for example in examples if codec.is_chat else ():
        for text in (turn["content"].lstrip() for turn in example.prompt if turn["role"] == "user"):
            if (
                text.startswith(tuple(codec.template.turn_tokens))
                and codec.template.count_turn_tokens(text) > 1
            ):
                raise UserError(
                    f"{example.file}: the prompt {text[:60]!r} already has a chat template, and would get a "
                    "second. Give the turns as messages, or as plain text without the template's tokens."
                )


def _fate(chats: list[Encoded], kind: Kind) -> str | None:
    if not any(chat.cut for chat in chats):
        return "without_oldest_turns" if chats[0].shortened else None
    teaches = (
        any(chat.answer_mask.any() for chat in chats)
        if kind != "preference"
        else not np.array_equal(chats[0].ids, chats[1].ids)
    )
    return "with_cut_answer" if teaches else "too_long_to_use"


def _pieces(chat: Encoded, codec: ChatCodec) -> list[list[Any]]:
    """The sequence as runs of text, each with whether it is the assistant's."""
    cuts = np.flatnonzero(np.diff(chat.answer_mask)) + 1
    decode = codec.tokenizer.backend_tokenizer.decode
    runs = zip(np.split(chat.ids, cuts), np.split(chat.answer_mask, cuts), strict=True)
    return [[decode(ids.tolist(), skip_special_tokens=False), bool(mask.any())] for ids, mask in runs]
