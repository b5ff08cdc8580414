"""Test prompts that training sees after all, in ways that their hash cannot prevent."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from trueup.configs.schema import Recipe
from trueup.data.corpus.documents import read_documents
from trueup.data.corpus.ngrams import quoted
from trueup.data.formats.load import STAGE_KINDS, read_examples
from trueup.data.splits import split_of, unit_hash
from trueup.data.types import Example


def unseen_test_examples(
    recipe: Recipe,
    stage: str,
    examples: list[Example],
    counts: Counter[str],
    split_by_first_turn: Collection[str] = (),
) -> list[Example]:
    """The test split, less the questions that a trained chat asks in any turn or that the corpus quotes.

    `split_by_first_turn` are the stages whose results are from before few-shot turns were told apart.
    """
    held_out, corpus = recipe.held_out, recipe.data_of("pretrain")
    corpus += [source for source in recipe.mixed_text_of(stage) if source not in corpus]
    test = [replace(e, weight=1.0) for e in examples if split_of(e, held_out) == "test"]

    trained = _trained_questions(examples, held_out)
    if stage in split_by_first_turn:  # it goes on from a checkpoint
        trained |= _trained_questions(_by_first_turn(examples), held_out)
    for other in sorted({"sft", "label", "reward", *split_by_first_turn} | ({stage} & {"dpo"})):
        if other not in STAGE_KINDS or (other == "label" and not recipe.label.scorer):
            continue
        if sources := recipe.data_of(other) + recipe.feedback_of(other):
            theirs = read_examples(sources, STAGE_KINDS[other])[0]
            theirs += _by_first_turn(theirs) if other in split_by_first_turn else []
            trained |= _trained_questions(theirs, held_out)

    questions = [example.question for example in test]
    in_corpus = quoted(questions, (document for document, _ in read_documents(corpus)))
    seen = [found or unit_hash(text) in trained for text, found in zip(questions, in_corpus, strict=True)]
    counts["test records seen in training"] += sum(map(int, seen))
    return [example for example, found in zip(test, seen, strict=True) if not found]


def _trained_questions(examples: list[Example], held_out: float) -> set[float]:
    # A chat of one turn is left out: its question's own hash has put it in another split.
    return {
        unit_hash(turn["content"])
        for example in examples
        if len(example.prompt) > 1 and split_of(example, held_out) == "train"
        for turn in example.prompt
        if turn["role"] == "user"
    }


def _by_first_turn(examples: list[Example]) -> list[Example]:
    return [replace(example, few_shot_turns=0) for example in examples if example.few_shot_turns]
