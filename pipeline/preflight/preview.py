"""A stage's data as the stage will see it, found without loading any weights."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup.configs.schema import Recipe
from trueup.configs.stage_specs import SPECS
from trueup.data.chat.codec import codec_for_training
from trueup.data.chat.reasoning import teaches_reasoning
from trueup.data.corpus.corpus import Corpus, open_corpus
from trueup.data.formats.labelled import LabelledText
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

# A stage's data once it is read: a corpus, or a list of `Example` or `LabelledText` with its statistics.
Contents = Corpus | tuple[list[Any], ReadStats]


@dataclass(frozen=True)
class Outline:
    """The config and tokenizer of the model that a run starts from or will pretrain."""

    config: Any
    tokenizer: Any

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None) -> Outline:
        if folder:
            return cls(*load_config_and_tokenizer(folder))
        return cls(*pretrain.new_outline(recipe, open_corpus(recipe)))

    @classmethod
    def made_for(cls, contents: Contents, max_length: int | None) -> Outline:
        """A stand-in for when there is no model, with a tokenizer trained on the records themselves."""
        assert not isinstance(contents, Corpus)
        records, _ = contents
        sample = records[:: len(records) // 5000 + 1]
        texts = (text for record in sample for text in _texts(record))
        role_names = ["system\nuser\nassistant\n"] * 100  # as a chat template would add them
        max_positions = max(max_length or 0, DEFAULT_MAX_LENGTH)
        tokenizer = train_tokenizer(itertools.chain(texts, role_names), 8192, max_positions)
        return cls(new_config(4, tokenizer), tokenizer)


def _texts(record: Example | LabelledText) -> tuple[str, ...]:
    if isinstance(record, LabelledText):
        return (*record.texts, *record.choices)
    return (*(turn["content"] for turn in record.prompt), *record.answers)


def preview(
    recipe: Recipe, stage: str, contents: Contents, outline: Outline | None, *, chats: bool
) -> Report:
    """Report on a stage's data. `chats` says whether the model will have been taught to chat by then."""
    if stage == "translate" or not outline:  # a translator makes its own tokenizer
        assert not isinstance(contents, Corpus)
        return preview_translations(recipe, *contents)
    max_positions = max_positions_of(outline.config)
    if isinstance(contents, Corpus):
        window = pretrain.window_length(recipe, max_positions, outline.config.hidden_size)
        return report_corpus(contents, outline.tokenizer, window)
    records, stats = contents
    spec = SPECS[stage]
    if not spec.example_kind:
        return preview_labels(recipe, records, stats, outline.tokenizer, max_positions)
    thinks = spec.learns_answers and teaches_reasoning(records)
    codec = codec_for_training(outline.tokenizer, chats=chats, thinks=thinks)
    max_length = supervised.max_length(recipe, stage, max_positions)
    if spec.example_kind == "prompts":
        max_length -= default_max_new_tokens(
            records, codec, max_length, recipe.config_of(stage).max_new_tokens
        )
    return report_examples(records, spec.example_kind, stats, codec, max_length)
