"""Removing test prompts that training sees in spite of the split: as a later turn, or in the corpus."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from trueup.configs.schema import Recipe
from trueup.configs.stage_specs import SPECS
from trueup.data.corpus.documents import read_documents
from trueup.data.corpus.ngrams import quoted
from trueup.data.formats.load import read_examples
from trueup.data.splits import split_of, unit_hash
from trueup.data.types import Example


def unseen_test_examples(
    recipe: Recipe,
    stage: str,
    examples: list[Example],
    counts: Counter[str],
    split_by_first_turn: Collection[str] = (),
) -> list[Example]:
    """The test split, without the questions that a training chat asks in any turn or that the corpus quotes.

    `split_by_first_turn` names the stages that were trained by a release that split by a prompt's first
    turn even if that was a few-shot example. Their training data may hold other prompts than it would now.
    """
    test = [
        replace(example, weight=1.0) for example in examples if split_of(example, recipe.held_out) == "test"
    ]

    trained_questions = _trained_questions(examples, recipe.held_out, stage in split_by_first_turn)
    for other in _other_trained_stages(recipe, stage, split_by_first_turn):
        sources = recipe.data_of(other) + recipe.feedback_of(other)
        kind = SPECS[other].example_kind
        if sources and kind:
            other_examples, _ = read_examples(sources, kind)
            trained_questions |= _trained_questions(
                other_examples, recipe.held_out, other in split_by_first_turn
            )

    corpus = recipe.data_of("pretrain")
    corpus += [source for source in recipe.mixed_text_of(stage) if source not in corpus]
    documents = (document for document, _ in read_documents(corpus))
    in_corpus = quoted([example.question for example in test], documents)

    unseen = [
        example
        for example, is_quoted in zip(test, in_corpus, strict=True)
        if not is_quoted and unit_hash(example.question) not in trained_questions
    ]
    counts["test records seen in training"] += len(test) - len(unseen)
    return unseen


def _other_trained_stages(recipe: Recipe, stage: str, split_by_first_turn: Collection[str]) -> list[str]:
    """The stages whose prompts the stage's model or its reward model may have been trained on."""
    stages = {"sft", "label", "reward", *split_by_first_turn}
    if SPECS[stage].learns_answers:
        stages.add(stage)
    if not recipe.label.scorer:
        stages.remove("label")
    return sorted(stages)


def _trained_questions(examples: list[Example], held_out: float, also_by_first_turn: bool) -> set[float]:
    """The hashes of all the user turns in the training split."""
    if also_by_first_turn:
        as_split_earlier = [
            replace(example, few_shot_turns=0) for example in examples if example.few_shot_turns
        ]
        examples = examples + as_split_earlier
    # A prompt of one turn is skipped, because the hash of that very question has kept it out of the test set.
    return {
        unit_hash(turn["content"])
        for example in examples
        if len(example.prompt) > 1 and split_of(example, held_out) == "train"
        for turn in example.prompt
        if turn["role"] == "user"
    }
