"""Whether this release reads a stage's input differently from release 0.3 and earlier."""

import copy
from collections import Counter
from pathlib import Path
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.files import open_text
from trueup.configs.schema import Recipe
from trueup.configs.scorers import parse_scorer, terms_of
from trueup.configs.sources import Source
from trueup.configs.stage_specs import SPECS
from trueup.data.chat.reasoning import teaches_reasoning
from trueup.data.corpus.documents import read_documents
from trueup.data.formats.labelled import read_labelled_texts
from trueup.data.formats.load import LOW_SCORE, read_examples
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
# This many chats of each shape are rendered both as now and as earlier releases did.
_CHATS_PER_SHAPE = 50


def reading_change(
    recipe: Recipe, stage: str, manifest: Manifest, start: str | None, data: list[Source]
) -> str | None:
    """What is now read differently, or None if nothing is."""
    try:
        if change := _encoding_change(data):
            return change
        stats = ReadStats()
        kind = SPECS[stage].example_kind
        if not kind:
            _read_workbooks(stage, data, stats)
            return _record_change(stats, manifest)
        examples = read_examples(data, kind, stats)[0]
        change = _record_change(stats, manifest) or _selection_change(recipe, stage, manifest, examples)
        if not change and start:
            return _template_change(recipe, stage, model_folder(start), examples)
        return change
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
    """Count the changes in Excel files. In corpora and labelled texts, only those are read differently.

    The other files are left unread, because a corpus may take hours.
    """
    for path, source in files_of(data):
        if suffix(path) != ".xlsx":
            continue
        workbook = [source.model_copy(update={"path": str(path)})]
        if SPECS[stage].standalone:
            read_labelled_texts(workbook, stats, labelled=SPECS[stage].data_kind == "finetune")
        else:
            list(read_documents(workbook, stats))


def _record_change(stats: ReadStats, manifest: Manifest) -> str | None:
    for note, count in stats.notes.items():
        if count > 0 and note not in _UNCHANGED_NOTES:
            return f"its data is now read differently ({count:,} {note})"
    for reason in (LOW_SCORE, CONTRADICTED, "tied"):
        count = stats.dropped[reason] - manifest.get("data", {}).get(reason, 0)
        if count > 0:
            return f"its data is now read differently ({count:,} {reason} are left out)"
    return None


def _selection_change(recipe: Recipe, stage: str, manifest: Manifest, examples: list[Example]) -> str | None:
    """A finished stage keeps the split that it had. An unfinished one cannot go on with other records."""
    if "metrics" not in manifest:
        promptless = [example for example in examples if not question_of(example.prompt)]
        old_split = split_train_held_out(promptless, recipe.held_out)
        new_split = split_pairs(promptless, recipe.held_out, Counter())
        if old_split != new_split or any(example.few_shot_turns for example in examples):
            return "its data is now split differently"
    if SPECS[stage].data_kind != "prompts":
        return None
    records = {(prompt_key(example.prompt), repr(example.record)) for example in examples}
    if len(records) == len({prompt for prompt, _ in records}):
        return None
    scoring = recipe.label.scorer if stage == "label" else recipe.config_of(stage).reward
    functions = [term.path for term in terms_of(scoring) if parse_scorer(term.path).kind == "function"]
    if any(load_function(function).takes_record for function in functions):
        return "each record of a repeated prompt now reaches the scorer"
    return None


def _template_change(recipe: Recipe, stage: str, start: Path, examples: list[Example]) -> str | None:
    """Earlier releases trained on a whole chat as the template renders it, with special tokens as text."""
    _, tokenizer = load_config_and_tokenizer(start)
    ships_template = has_chat_template(tokenizer)
    thinks = SPECS[stage].learns_answers and teaches_reasoning(examples)
    codec = codec_for_training(tokenizer, chats=stage == "sft", thinks=thinks)
    stock = copy.deepcopy(tokenizer)
    if stage == "sft" and not ships_template:
        add_chat_template(stock)
    if name := _added_token_in(codec, examples):
        return f"the added token {name} is no longer spelled out"
    sample = _some_of_each_shape(examples)
    if codec.is_chat and not all(_renders_as_stock(codec, stock, stage, example) for example in sample):
        return "its chats are now rendered as at inference"
    if stage == "sft" and ships_template and recipe.sft.lora is not False:
        chats = [sequence.ids for example in sample for sequence in codec.encode_chat(example, 2048)]
        if chat_setup.preferred_stop_token(open_policy(start), chats) is not None:
            return "the model's untrained end-of-turn token is now trained"
    return None


def _added_token_in(codec: ChatCodec, examples: list[Example]) -> str | None:
    """A special token that the examples spell out and that is not one of the template's turn tokens."""
    added = codec.tokenizer.added_tokens_decoder
    markup = markup_tokens(codec.tokenizer)
    names = [
        name for token, name in markup.items() if added[token].special and token not in codec.turn_tokens
    ]
    texts = (text for example in examples for text in _texts_of(example))
    tagged = "\n".join(text for text in texts if "<" in text or "[" in text)
    return next((name for name in names if name in tagged), None)


def _texts_of(example: Example) -> list[str]:
    return [*(turn["content"] for turn in example.prompt), *example.answers]


def _some_of_each_shape(examples: list[Example]) -> list[Example]:
    """A template's output depends on the order of the roles, and on any reasoning or tools in the chat."""
    counts: Counter[object] = Counter()
    sample = []
    for example in examples:
        text = "".join(_texts_of(example))
        roles = tuple(turn["role"] for turn in example.prompt[:4])
        shape = (roles, "</think>" in text, "<tool" in text)
        counts[shape] += 1
        if counts[shape] <= _CHATS_PER_SHAPE:
            sample.append(example)
    return sample


def _renders_as_stock(codec: ChatCodec, stock: Any, stage: str, example: Example) -> bool:
    """Whether the codec's tokens spell what the stock tokenizer's `apply_chat_template` does."""

    def is_start_of(token_ids: Any, turns: Any, *, cue: bool) -> bool:
        try:
            text = stock.apply_chat_template(turns, tokenize=False, add_generation_prompt=cue)
        except RENDER_ERRORS:
            return False
        # Both sides go through the tokenizer, which may normalise the text. White space is ignored, because
        # it may be decoded differently between tokens.
        stock_ids = stock(text, add_special_tokens=False)["input_ids"]
        stock_text = "".join(stock.decode(stock_ids).split())
        return stock_text.startswith("".join(stock.decode(token_ids).split()))

    if SPECS[stage].data_kind == "prompts":
        return is_start_of(codec.encode_prompt(example.prompt), example.prompt, cue=True)
    encode = codec.encode_chat if stage == "sft" else codec.encode
    sequences = encode(example, 1 << 30)
    return len(sequences) == len(example.answers) and all(
        is_start_of(sequence.ids, with_answer(example.prompt, answer), cue=False)
        for sequence, answer in zip(sequences, example.answers, strict=True)
    )
