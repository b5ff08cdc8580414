"""A stage's data as the stage will see it, found without loading any weights."""

import copy
import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueup.configs.schema import Recipe
from trueup.data.cases import Case
from trueup.data.chat import ChatCodec
from trueup.data.corpus import Corpus, open_corpus
from trueup.data.examples import Example, teaches_reasoning
from trueup.data.layouts import STAGE_KINDS
from trueup.data.prompts import answer_room
from trueup.data.records import Account
from trueup.data.report import Report, report_corpus, report_examples
from trueup.data.template_patches import think_by_default
from trueup.data.tokenizer import add_chat_template, has_chat_template, train_tokenizer
from trueup.pipeline.aside import preview_labels, preview_translations
from trueup.stages import pretrain
from trueup.stages.engine import tuning
from trueup.stages.engine.architectures import new_config
from trueup.stages.engine.models import load_outline
from trueup.stages.engine.network import DEFAULT_MAX_LENGTH, context_of

Contents = Corpus | tuple[list[Any], Account]  # examples, or cases


@dataclass(frozen=True)
class Outline:
    """The model that a chain starts from or will pretrain."""

    config: Any
    tokenizer: Any

    @classmethod
    def of(cls, recipe: Recipe, folder: Path | None) -> Outline:
        if folder:
            return cls(*load_outline(folder))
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

    def codec(self, *, chats: bool, thinks: bool = False) -> ChatCodec:
        tokenizer = copy.deepcopy(self.tokenizer)
        if chats and not has_chat_template(tokenizer):
            add_chat_template(tokenizer)
        if thinks and tokenizer.chat_template:
            think_by_default(tokenizer)
        return ChatCodec(tokenizer)


def _texts(record: Example | Case) -> tuple[str, ...]:
    if isinstance(record, Case):
        return (*record.texts, *record.choices)
    return (*(turn["content"] for turn in record.prompt), *record.answers)


def preview(
    recipe: Recipe, stage: str, contents: Contents, outline: Outline | None, *, chats: bool
) -> Report:
    """`chats` says whether the model will have been taught to chat by then. A translator needs no outline."""
    if stage == "translate" or not outline:
        assert not isinstance(contents, Corpus)
        return preview_translations(recipe, *contents)
    context = context_of(outline.config)
    if isinstance(contents, Corpus):
        length = pretrain.window_length(recipe, context, outline.config.hidden_size)
        return report_corpus(contents, outline.tokenizer, length)
    examples, account = contents
    if stage == "finetune":
        return preview_labels(recipe, examples, account, outline.tokenizer, context)
    codec = outline.codec(chats=chats, thinks=stage in ("sft", "dpo") and teaches_reasoning(examples))
    length = tuning.max_length(recipe, stage, context)
    if STAGE_KINDS[stage] == "prompts":
        length -= answer_room(examples, codec, length, recipe.keys_of(stage).max_new_tokens)
    return report_examples(examples, STAGE_KINDS[stage], account, codec, length)
