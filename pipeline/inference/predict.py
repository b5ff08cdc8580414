"""`trueup predict`: a label, a translation, a summary or an answer for each text."""

import json
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from trueup.configs.errors import UserError
from trueup.configs.recipe import sources_in
from trueup.configs.schema import STANDALONE
from trueup.data.formats.labelled import LabelledText, read_labelled_texts, split_hash_of_text
from trueup.data.io.records import ReadStats
from trueup.pipeline.run.models import find_policy, open_policy
from trueup.pipeline.run.run_folder import read_manifest
from trueup.stages.engine.runtime.console import printable

if TYPE_CHECKING:
    from trueup.data.formats.task_encoding import Task
    from trueup.stages.engine.modeling.network import Network

TASKS = ("labels", "translation", "summary", "answer")
SHOTS, LINES_AT_ONCE = 8, 2048


def predict(name: str, texts: list[str], task: str | None, examples: str | None, shots: int | None) -> None:
    folder, task = find_model(name, task)
    if task == "labels":
        refuse_examples(examples, shots)
        answer = partial(_labels, *open_classifier(folder))
    else:
        if len(texts) > 1:
            raise UserError(f"{task} takes one text, and these are {len(texts)}. Put it in quotes.")
        answer = partial(_written, open_writer(folder, task, examples, shots))
    for records in [[texts]] if texts else _typed_records():
        filled = [own for own in records if "".join(own).strip()]
        results = iter(answer(filled) if filled else ())
        for own in records:  # an empty line stays one, so that lines keep their numbers
            print(printable(next(results)) if "".join(own).strip() else "", flush=True)


def find_model(name: str, task: str | None) -> tuple[Path, str]:
    """The model that was trained for the task, or else one that writes text; and the task."""
    if task and task not in TASKS:
        raise UserError(f"--task {task} is not known. Choose from {', '.join(TASKS)}.")
    path = Path(name).expanduser()
    places = [path, *(path / stage for stage in STANDALONE if read_manifest(path / stage))]
    trained = {own: place for place in places if (own := _trained_for(place))}
    if task in trained or (not task and len(trained) == 1):
        task = task or next(iter(trained))
        return trained[task], task
    if not task:
        raise UserError(f"Say what {name} is to do, with --task {' or '.join(trained or TASKS[1:])}.")
    if task == "labels":
        raise UserError(f"{name} has no finished model that gives labels. Make one with 'trueup finetune'.")
    return find_policy(name), task


def open_classifier(folder: Path) -> tuple[Network, Task]:
    from transformers import AutoModelForSequenceClassification

    from trueup.data.formats.task_encoding import Task
    from trueup.stages.engine.modeling.inference_copy import inference_copy
    from trueup.stages.engine.modeling.loading import as_network, load_pretrained
    from trueup.stages.engine.runtime.device import pick_device

    network = as_network(
        *load_pretrained(AutoModelForSequenceClassification, folder), pick_device("auto"), "auto"
    )
    return inference_copy(network), Task(**network.model.config.labelling_task)


def open_writer(
    folder: Path, task: str, examples: str | None, shots: int | None, tested: Sequence[LabelledText] = ()
) -> Callable[[list[str]], list[str]]:
    """No example is taken that is among the `tested` cases."""
    if _trained_for(folder):
        refuse_examples(examples, shots)
        from transformers import AutoModelForSeq2SeqLM

        from trueup.stages.engine.generation.translation import translate
        from trueup.stages.engine.modeling.inference_copy import inference_copy
        from trueup.stages.engine.modeling.loading import as_translator, load_pretrained
        from trueup.stages.engine.runtime.device import pick_device

        model, tokenizer = load_pretrained(AutoModelForSeq2SeqLM, folder)
        return partial(
            translate, inference_copy(as_translator(model, tokenizer, pick_device("auto"), "auto"))
        )
    if not examples and (shots or task == "translation"):
        raise UserError(f"{folder.name} was not trained for this, and needs examples. Give --examples FILE.")
    cases = (
        read_labelled_texts(sources_in(examples, "translate"), ReadStats(), labelled=False)
        if examples
        else []
    )
    known = set(map(split_hash_of_text, tested))
    unseen = [case for case in cases if split_hash_of_text(case) not in known]
    if cases and not unseen:
        raise UserError("Every one of --examples is also in --data. Give examples from another file.")
    chosen = random.Random(0).sample(unseen, min(shots or SHOTS, len(unseen)))

    from trueup.pipeline.inference.few_shot import continue_pattern
    from trueup.stages.engine.generation.sampler import Sampler

    return partial(continue_pattern, Sampler(open_policy(folder)), task, chosen)


def refuse_examples(examples: str | None, shots: int | None) -> None:
    if examples or shots:
        raise UserError("--examples and --shots are for a model that is prompted for a task. Leave them out.")


def _written(write: Callable[[list[str]], list[str]], records: list[list[str]]) -> list[str]:
    return write([" ".join(own) for own in records])


def _labels(network: Network, task: Task, records: list[list[str]]) -> list[str]:
    from trueup.stages.engine.metrics.classification import answers

    texts = 1 if task.kind == "multiple-choice" else None
    cases = [
        LabelledText(tuple(own[:texts]), "", tuple(own[1:] if texts else ()), repr(own[0][:40]))
        for own in records
    ]
    task.check(cases)
    return [task.name(case, own) for case, own in zip(cases, answers(network, task, cases), strict=True)]


def _trained_for(folder: Path) -> str | None:
    """By the model's config, so that an exported folder is known too."""
    try:
        config = dict(json.loads((folder / "config.json").read_bytes()))
    except OSError, ValueError, TypeError:
        return None
    if config.get("model_type") == "marian" and (folder / "tokenizer.json").is_file():
        return "translation"
    return "labels" if "labelling_task" in config else None


def _typed_records() -> Iterator[list[list[str]]]:
    """Standard input's lines, divided at tabs. A person gets each answer at once."""
    while lines := list(islice(sys.stdin, 1 if sys.stdin.isatty() else LINES_AT_ONCE)):
        yield [[text.strip() for text in line.removeprefix("\ufeff").strip().split("\t")] for line in lines]
