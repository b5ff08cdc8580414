"""`trueup predict`: print a label, a translation, a summary or an answer for each text."""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

lazy from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from trueup.configs.errors import UserError
from trueup.configs.recipe import sources_in
from trueup.data.formats.labelled import LabelledText, labelled_split_hash, read_labelled_texts
from trueup.data.io.records import ReadStats
from trueup.pipeline.inference.few_shot import SHOTS, complete_prompts, few_shot_template
from trueup.pipeline.run.models import find_policy, find_task_models, open_policy, trained_task
from trueup.stages.engine.runtime.console import printable
lazy from trueup.data.formats.task_encoding import Task
lazy from trueup.stages.engine.generation.sampler import Sampler
lazy from trueup.stages.engine.generation.translation import translator
lazy from trueup.stages.engine.metrics.classification import answers
lazy from trueup.stages.engine.modeling.inference_copy import inference_copy
lazy from trueup.stages.engine.modeling.loading import as_network, as_translator, load_pretrained
lazy from trueup.stages.engine.modeling.network import Network
lazy from trueup.stages.engine.runtime.device import pick_device

GENERATION_TASKS = ("translation", "summary", "answer")
TASKS = ("labels", *GENERATION_TASKS)
LINES_PER_BATCH = 2048

Fields = list[str]  # One input is a text, a pair of texts, or a question followed by its choices.
TextGenerator = Callable[[list[str]], list[str]]


def print_predictions(
    name: str, texts: Fields, task: str | None, examples: str | None, shots: int | None
) -> None:
    """Print the prediction for `texts` or, if there are none, for each line of standard input."""
    folder, task = find_model(name, task)
    if task == "labels":
        refuse_examples(examples, shots)
        predict = partial(_classify, *open_classifier(folder))
    else:
        if len(texts) > 1:
            raise UserError(f"The {task} task takes one text, but {len(texts)} were given. Put it in quotes.")
        predict = partial(_generate, open_generator(folder, task, examples, shots))

    for batch in [[texts]] if texts else _read_stdin_batches():
        inputs = [fields for fields in batch if not _is_blank(fields)]
        predictions = iter(predict(inputs) if inputs else ())
        for fields in batch:
            # A blank line gives a blank line, so that the output lines up with the input.
            print("" if _is_blank(fields) else printable(next(predictions)), flush=True)


def find_model(name: str, task: str | None) -> tuple[Path, str]:
    """Return the model to use and its task.

    A model that was trained for the task is preferred to a policy that has to be prompted. The task may be
    left out if the name stands for exactly one task model.
    """
    if task and task not in TASKS:
        raise UserError(f"--task {task} is not known. Choose from {', '.join(TASKS)}.")
    task_models = find_task_models(name)
    if not task:
        if len(task_models) != 1:
            choices = " or ".join(task_models or GENERATION_TASKS)
            raise UserError(f"Say what {name} is to do, with --task {choices}.")
        (task,) = task_models
    if task in task_models:
        return task_models[task], task
    if task == "labels":
        raise UserError(f"{name} has no finished model that gives labels. Make one with 'trueup finetune'.")
    return find_policy(name), task


def open_classifier(folder: Path) -> tuple[Network, Task]:
    model, tokenizer = load_pretrained(AutoModelForSequenceClassification, folder)
    network = as_network(model, tokenizer, pick_device("auto"), "auto")
    return inference_copy(network), Task(**network.model.config.labelling_task)


def open_generator(
    folder: Path, task: str, examples: str | None, shots: int | None, test_set: Sequence[LabelledText] = ()
) -> TextGenerator:
    """Load a translator, or a policy with its few-shot prompt. No example is drawn from `test_set`."""
    if trained_task(folder):
        refuse_examples(examples, shots)
        model, tokenizer = load_pretrained(AutoModelForSeq2SeqLM, folder)
        return translator(as_translator(model, tokenizer, pick_device("auto"), "auto"))
    if not examples and (shots or task == "translation"):
        raise UserError(f"{folder.name} was not trained for this, and needs examples. Give --examples FILE.")
    candidates = _read_examples(examples, test_set) if examples else []
    template = few_shot_template(task, candidates, shots or SHOTS)
    return partial(complete_prompts, Sampler(open_policy(folder)), template)


def refuse_examples(examples: str | None, shots: int | None) -> None:
    if examples or shots:
        raise UserError("--examples and --shots are for a model that is prompted for a task. Leave them out.")


def _read_examples(data: str, test_set: Sequence[LabelledText]) -> list[LabelledText]:
    examples = read_labelled_texts(sources_in(data, "translate"), ReadStats(), labelled=False)
    test_hashes = set(map(labelled_split_hash, test_set))
    unseen = [example for example in examples if labelled_split_hash(example) not in test_hashes]
    if examples and not unseen:
        raise UserError("Every one of --examples is also in --data. Give examples from another file.")
    return unseen


def _generate(generator: TextGenerator, inputs: list[Fields]) -> list[str]:
    return generator([" ".join(fields) for fields in inputs])


def _classify(network: Network, task: Task, inputs: list[Fields]) -> list[str]:
    records = []
    for fields in inputs:
        location = repr(fields[0][:40])  # An error message quotes this, since there is no file to name.
        if task.kind == "multiple-choice":
            question, *choices = fields
            records.append(LabelledText((question,), "", tuple(choices), location))
        else:
            records.append(LabelledText(tuple(fields), "", (), location))
    task.check(records)
    predictions = answers(network, task, records)
    return [task.name(record, prediction) for record, prediction in zip(records, predictions, strict=True)]


def _is_blank(fields: Fields) -> bool:
    return not "".join(fields).strip()


def _read_stdin_batches() -> Iterator[list[Fields]]:
    """Yield batches of lines, split at tabs. At a terminal, each line is answered at once."""
    batch_size = 1 if sys.stdin.isatty() else LINES_PER_BATCH
    while lines := list(islice(sys.stdin, batch_size)):
        yield [_split_fields(line) for line in lines]


def _split_fields(line: str) -> Fields:
    return [field.strip() for field in line.removeprefix("\ufeff").strip().split("\t")]
