"""A stage's data as the stage will see it, found without loading any weights."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup.configs.schema import Recipe
from trueup.data.chat.codec import codec_for_training
from trueup.data.chat.reasoning import teaches_reasoning
from trueup.data.corpus.corpus import Corpus, open_corpus
from trueup.data.formats.labelled import LabelledText
from trueup.data.formats.load import STAGE_KINDS
from trueup.data.io.records import ReadStats
from trueup.data.prompts import default_max_new_tokens
from trueup.data.stats import Report, report_corpus, report_examples
from trueup.data.tokenizer import train_tokenizer
from trueup.data.types import Example
from trueup.pipeline.preflight.standalone_preview import preview_labels, preview_translations
from trueup.stages import pretrain
from trueup.stages.engine.modeling.architectures import new_config
from trueup.stages.engine.modeling.loading import load_config_and_tokenizer
from trueup.stages.engine.modeling.network import DEFAULT_MAX_LENGTH, max_positions_of
from trueup.stages.engine.training import supervised

Contents = Corpus | tuple[list[Any], ReadStats]  # examples, or cases


@dataclass(frozen=True)
class Outline:
    """The model that a chain starts from or will pretrain."""

    config: Any
    tokenizer: Any

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None) -> Outline:
        if folder:
            return cls(*load_config_and_tokenizer(folder))
        return cls(*pretrain.new_outline(recipe, open_corpus(recipe)))

    @classmethod
    def made_for(cls, contents: Contents, context: int | None) -> Outline:
        """A stand-in with a tokenizer trained on the examples themselves, for want of a model."""
        assert not isinstance(contents, Corpus)
        examples = contents[0][:: len(contents[0]) // 5000 + 1]
        texts = (text for own in examples for text in _texts(own))
        tokenizer = train_tokenizer(
            itertools.chain(texts, ["system\nuser\nassistant\n"] * 100),
            8192,
            max(context or 0, DEFAULT_MAX_LENGTH),
        )
        return cls(new_config(4, tokenizer), tokenizer)


def _texts(record: Example | LabelledText) -> tuple[str, ...]:
    if isinstance(record, LabelledText):
        return (*record.texts, *record.choices)
    return (*(turn["content"] for turn in record.prompt), *record.answers)


def preview(
    recipe: Recipe, stage: str, contents: Contents, outline: Outline | None, *, chats: bool
) -> Report:
    """`chats` says whether the model will have been taught to chat by then. A translator needs no outline."""
    if stage == "translate" or not outline:
        assert not isinstance(contents, Corpus)
        return preview_translations(recipe, *contents)
    context = max_positions_of(outline.config)
    if isinstance(contents, Corpus):
        length = pretrain.window_length(recipe, context, outline.config.hidden_size)
        return report_corpus(contents, outline.tokenizer, length)
    examples, stats = contents
    if stage == "finetune":
        return preview_labels(recipe, examples, stats, outline.tokenizer, context)
    codec = codec_for_training(
        outline.tokenizer, chats=chats, thinks=stage in ("sft", "dpo") and teaches_reasoning(examples)
    )
    length = supervised.max_length(recipe, stage, context)
    if STAGE_KINDS[stage] == "prompts":
        length -= default_max_new_tokens(examples, codec, length, recipe.keys_of(stage).max_new_tokens)
    return report_examples(examples, STAGE_KINDS[stage], stats, codec, length)
