"""Whether this release reads a stage's input otherwise than release 0.3 and earlier did."""

import copy
from collections import Counter
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.schema import STANDALONE, Recipe
from trueup.configs.scorers import split_function, terms_of
from trueup.configs.sources import Source
from trueup.data.chat.reasoning import teaches_reasoning
from trueup.data.corpus.documents import read_documents
from trueup.data.formats.labelled import read_labelled_texts
from trueup.data.formats.load import LOW_SCORE, STAGE_KINDS, read_examples
from trueup.data.formats.messages import WEIGHT_ZERO
from trueup.data.formats.parse import CONTRADICTED, PREFILL_LEFT_OUT
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import files_of, suffix
from trueup.data.splits import prompt_key, split_pairs, split_train_held_out
from trueup.data.types import Example, question_of, with_answer
from trueup.pipeline.run.run_folder import Manifest
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.scorers.function import load_function
lazy from trueup.data.chat.codec import ChatCodec, codec_for_training
lazy from trueup.data.chat.template_patches import RENDER_ERRORS
lazy from trueup.data.tokenizer import add_chat_template, has_chat_template, markup_tokens
lazy from trueup.pipeline.run.models import open_policy
lazy from trueup.stages.engine.modeling.loading import load_config_and_tokenizer
lazy from trueup.stages.engine.training import chat_setup

# Earlier releases detected only these, and took any other encoding for one of them.
_EARLIER_ENCODINGS = ("utf-8", "utf-16", "cp949", "cp1252")
# These notes are new, but the text that they are about is read as it was.
_UNCHANGED_NOTES = (WEIGHT_ZERO, PREFILL_LEFT_OUT)
_CHATS_OF_A_KIND = 50  # that are rendered both ways


def reading_change(
    recipe: Recipe, stage: str, manifest: Manifest, start: str | None, data: list[Source]
) -> str | None:
    """What is now read differently, or None if nothing is."""
    try:
        if change := _encoding_change(data):
            return change
        stats = ReadStats()
        if stage not in STAGE_KINDS:
            _read_workbooks(stage, data, stats)
            return _record_change(stats, manifest)
        examples = read_examples(data, STAGE_KINDS[stage], stats)[0]
        return (
            _record_change(stats, manifest)
            or _drawing_change(recipe, stage, manifest, examples)
            or (_template_change(recipe, stage, model_folder(start), examples) if start else None)
        )
    except UserError:  # the stage reads it again, and then gives the cause
        return "its input is no longer accepted as it is"


def _encoding_change(data: list[Source]) -> str | None:
    for path, source in files_of(data):
        if source.encoding or suffix(path) in (".parquet", ".xlsx"):
            continue
        with open_text(path) as file:
            encoding = file.encoding  # type: ignore[attr-defined]
        if not encoding.startswith(_EARLIER_ENCODINGS):
            return f"{path.name} is now read as {encoding}"
    return None


def _read_workbooks(stage: str, data: list[Source], stats: ReadStats) -> None:
    """Of corpora and labelled texts, nothing else has changed, and a corpus may take hours to read."""
    for path, source in files_of(data):
        workbook = [source.model_copy(update={"path": str(path)})] if suffix(path) == ".xlsx" else []
        if workbook and stage in STANDALONE:
            read_labelled_texts(workbook, stats, labelled=stage == "finetune")
        elif workbook:
            list(read_documents(workbook, stats))


def _record_change(stats: ReadStats, manifest: Manifest) -> str | None:
    for note, count in (+stats.notes).items():
        if note not in _UNCHANGED_NOTES:
            return f"its data is now read differently ({count:,} {note})"
    for reason in (LOW_SCORE, CONTRADICTED, "tied"):
        if (count := stats.dropped[reason] - manifest.get("data", {}).get(reason, 0)) > 0:
            return f"its data is now read differently ({count:,} {reason} are left out)"
    return None


def _drawing_change(recipe: Recipe, stage: str, manifest: Manifest, examples: list[Example]) -> str | None:
    """A finished stage keeps the split that it had. An unfinished one cannot go on with other records."""
    if "metrics" not in manifest:
        promptless = [example for example in examples if not question_of(example.prompt)]
        redivided = split_train_held_out(promptless, recipe.held_out) != split_pairs(
            promptless, recipe.held_out, Counter()
        )
        if redivided or any(example.few_shot_turns for example in examples):
            return "its data is now split differently"
    if STAGE_KINDS[stage] != "prompts":
        return None
    records = {(prompt_key(example.prompt), repr(example.record)) for example in examples}
    if len(records) == len({prompt for prompt, _ in records}):
        return None
    scoring = recipe.label.scorer if stage == "label" else recipe.keys_of(stage).reward
    if any(split_function(t.path) and load_function(t.path).takes_record for t in terms_of(scoring)):
        return "each record of a repeated prompt now reaches the scorer"
    return None


def _template_change(recipe: Recipe, stage: str, start: Path, examples: list[Example]) -> str | None:
    """Earlier releases trained on a whole chat as the template renders it, with special tokens as text."""
    _, tokenizer = load_config_and_tokenizer(start)
    ships_template = has_chat_template(tokenizer)
    codec = codec_for_training(
        tokenizer, chats=stage == "sft", thinks=stage in ("sft", "dpo") and teaches_reasoning(examples)
    )
    stock = copy.deepcopy(tokenizer)
    if stage == "sft" and not ships_template:
        add_chat_template(stock)
    if name := _users_token(codec, examples):
        return f"the added token {name} is no longer spelled out"
    sample = _some_of_each_kind(examples)
    if codec.is_chat and not all(_renders_as_stock(codec, stock, stage, example) for example in sample):
        return "its chats are now rendered as at inference"
    if stage == "sft" and ships_template and recipe.sft.lora is not False:
        chats = [own.ids for example in sample for own in codec.encode_chat(example, 2048)]
        if chat_setup.preferred_stop_token(open_policy(start), chats) is not None:
            return "the model's untrained end-of-turn token is now trained"
    return None


def _users_token(codec: ChatCodec, examples: list[Example]) -> str | None:
    """A special token in the examples' texts that is no turn token."""
    added = codec.tokenizer.added_tokens_decoder
    markup = markup_tokens(codec.tokenizer)
    names = [
        name for token, name in markup.items() if added[token].special and token not in codec.turn_tokens
    ]
    texts = (text for e in examples for text in (*(turn["content"] for turn in e.prompt), *e.answers))
    tagged = "\n".join(text for text in texts if "<" in text or "[" in text)
    return next((name for name in names if name in tagged), None)


def _some_of_each_kind(examples: list[Example]) -> list[Example]:
    """Templates go by the order of the roles, and by whether a chat has reasoning or tools."""
    seen, sample = Counter[Any](), []
    for example in examples:
        text = "".join([*(turn["content"] for turn in example.prompt), *example.answers])
        kind = (tuple(turn["role"] for turn in example.prompt[:4]), "</think>" in text, "<tool" in text)
        seen[kind] += 1
        if seen[kind] <= _CHATS_OF_A_KIND:
            sample.append(example)
    return sample


def _renders_as_stock(codec: ChatCodec, stock: Any, stage: str, example: Example) -> bool:
    def is_start_of(ids: Any, turns: Any, *, cue: bool) -> bool:
        try:
            text = stock.apply_chat_template(turns, tokenize=False, add_generation_prompt=cue)
        except RENDER_ERRORS:
            return False
        # Both through the tokenizer, which may normalise the text. Tokens may differ in the space between.
        theirs = "".join(stock.decode(stock(text, add_special_tokens=False)["input_ids"]).split())
        return theirs.startswith("".join(stock.decode(ids).split()))

    if STAGE_KINDS[stage] == "prompts":
        return is_start_of(codec.encode_prompt(example.prompt), example.prompt, cue=True)
    sequences = (codec.encode_chat if stage == "sft" else codec.encode)(example, 1 << 30)
    return len(sequences) == len(example.answers) and all(
        is_start_of(sequence.ids, with_answer(example.prompt, answer), cue=False)
        for sequence, answer in zip(sequences, example.answers, strict=True)
    )
