"""`trueup data check`, and the same checks for every stage before a run trains the first."""

import itertools
import json
import os
from typing import Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe, parse_overrides
from trueup.configs.schema import Recipe
from trueup.configs.scorers import parse_scorer
from trueup.configs.stage_specs import SPECS
from trueup.data.formats.labelled import read_labelled_texts
from trueup.data.formats.load import read_examples
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import NAMES_SHOWN, files_of, name_of, skipped_files
from trueup.data.types import with_answer
from trueup.pipeline.preflight.check_text import print_check, summary_lines
from trueup.pipeline.run.fingerprints import Step
from trueup.pipeline.run.plan import learns_from_labels
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.scorers.checks import Check
from trueup.stages.engine.scorers.function import load_function

# These take seconds to import. A bad record is reported before they are needed.
lazy from trueup.data.corpus.corpus import Corpus, open_corpus
lazy from trueup.data.stats import Report
lazy from trueup.pipeline.preflight.preview import Contents, Outline, preview

LARGE_CORPUS_BYTES = 50_000_000


def read_steps(recipe: Recipe, due: list[Step]) -> dict[str, Contents]:
    """Read all the stages' data, so that a bad record is found before an earlier stage has taken hours."""
    for step in due:
        _check_scorers(recipe, step)
        if _has_pretrain_data(recipe, step.stage):
            Corpus.open(recipe.mixed_text_of(step.stage), recipe.held_out)
    contents = {}
    for step in reversed(due):  # the corpus takes longest, so it comes last
        if not learns_from_labels(recipe, step.stage):
            contents[step.stage] = _read(recipe, step.stage)
        _check_gold_answers(recipe, step)
    return contents


def check_steps(
    recipe: Recipe, contents: dict[str, Contents], start: str | None
) -> tuple[Outline | None, dict[str, Report]]:
    """Print what each stage will make of its data. `start` is the model that the first stage starts from."""
    folder = model_folder(start) if start else None
    outline = Outline.of(recipe, folder) if folder or recipe.pretrain.data else None
    reports: dict[str, Report] = {}
    for stage in SPECS:
        if stage not in contents:
            continue
        report = preview(recipe, stage, contents[stage], outline, chats=recipe.enables("sft"))
        if not reports:
            say("Data")
        reports[stage] = report
        label = stage
        for line in summary_lines(report.facts | _skipped_files(recipe, stage)):
            say(f"  {label:<8} {line}")
            label = ""
        if report.facts.get("too_long_to_use") == 1:
            raise UserError(
                f"{name_of(recipe.data_of(stage))} has nothing to train on: every prompt fills max_length. "
                f"Raise {stage}.max_length."
            )
    return outline, reports


def check_files(arguments: list[str], kind: str, options: dict[str, Any], as_json: bool) -> None:
    """`arguments` are sources and `key=value` settings, with or without their stage's name in front."""
    stage = _stage_for_kind(kind)
    recipe = _recipe_for_check(arguments, options, stage)
    folder = model_folder(recipe.model) if recipe.model else None
    contents = _read(recipe, stage)
    if folder or kind == "text":
        outline = Outline.of(recipe, folder)
    else:
        outline = Outline.made_for(contents, getattr(recipe, stage).max_length)
    facts = preview(recipe, stage, contents, outline, chats=True).facts | {"tokenizer": recipe.model}
    facts |= _skipped_files(recipe, stage)
    if as_json:
        print(json.dumps(facts, ensure_ascii=False))
    else:
        print_check(facts)


def _stage_for_kind(kind: str) -> str:
    """The stage whose keys apply to that kind of data: the first that reads it, or for prompts, PPO."""
    stages: dict[str, str] = {}
    for spec in SPECS.values():
        if spec.name != "label":
            stages.setdefault(spec.data_kind, spec.name)
    if kind not in stages:
        raise UserError(f"--kind {kind} is not known. Choose from {', '.join(stages)}.")
    return stages[kind]


def _recipe_for_check(arguments: list[str], options: dict[str, Any], stage: str) -> Recipe:
    assignments = [argument for argument in arguments if _is_assignment(argument)]
    assignments += [f"{key}={value}" for key, value in options.items() if value is not None]
    settings = parse_overrides([_with_section(assignment, stage) for assignment in assignments])
    for key in settings:
        section, _, name = key.partition(".")
        if section in SPECS and section != stage:
            raise UserError(
                f"{key} does not apply to --kind {SPECS[stage].data_kind}. Write {name}=... alone."
            )

    data_key = f"{stage}.data"
    sources = []
    for argument in arguments:
        if not _is_assignment(argument):
            data = parse_overrides([f"{data_key}={argument}"])[data_key]
            sources += data if isinstance(data, list) else [data]
    if all(_is_assignment(argument) for argument in arguments):
        raise UserError("Name a file, a folder, a glob or a hub dataset to check.")
    return build_recipe({"held_out": 0} | settings | {data_key: sources})


def _is_assignment(argument: str) -> bool:
    """Whether it is `key=value`, and not a file or a YAML list or mapping that has an equals sign in it."""
    return "=" in argument and argument[0] not in "[{" and not os.path.lexists(argument)


def _with_section(assignment: str, stage: str) -> str:
    key = assignment.partition("=")[0]
    is_complete = key.partition(".")[0] in Recipe.model_fields
    return assignment if is_complete else f"{stage}.{assignment}"


def _check_scorers(recipe: Recipe, step: Step) -> None:
    for term in (*step.scorer, *step.judge):
        if parse_scorer(term.path).kind == "function":
            load_function(term.path)
    stage = step.stage
    has_chat_judge = any(parse_scorer(term.path).kind == "chat_judge" for term in step.scorer)
    if has_chat_judge and SPECS[stage].on_policy and recipe.config_of(stage).samples_per_prompt == 1:
        raise UserError(
            f"A chat judge as {stage}.reward compares answers. Set {stage}.samples_per_prompt=2 or more."
        )


def _check_gold_answers(recipe: Recipe, step: Step) -> None:
    """Try each of the stage's checks on every prompt, so that a bad gold answer cannot stop it midway."""
    names = [parse_scorer(term.path) for term in (*step.scorer, *step.judge)]
    checks = [Check(name.source, name.column) for name in names if name.kind == "check"]
    if checks:
        examples, _ = read_examples(recipe.prompts_of(step.stage), "prompts")
        for check, example in itertools.product(checks, examples):
            check.score(with_answer(example.prompt, ""), example.record or {})


def _has_pretrain_data(recipe: Recipe, stage: str) -> bool:
    return SPECS[stage].aligning and bool(recipe.config_of(stage).pretrain_data)


def _skipped_files(recipe: Recipe, stage: str) -> dict[str, Any]:
    """The files that are skipped in the stage's folders.

    They are not counted in `ReadStats`, because a corpus caches that by the content of the files it reads.
    """
    sources = recipe.data_of(stage)
    if stage == "pretrain":
        sources += recipe.pretrain.excluded
    if _has_pretrain_data(recipe, stage):
        sources += recipe.mixed_text_of(stage)
    names = skipped_files(sources)
    return {"skipped_files": {"count": len(names), "names": names[:NAMES_SHOWN]}}


def _read(recipe: Recipe, stage: str) -> Contents:
    spec = SPECS[stage]
    sources = recipe.data_of(stage)
    if spec.data_kind == "text":
        if sum(path.stat().st_size for path, _ in files_of(sources)) > LARGE_CORPUS_BYTES:
            say("Reading the corpus. The first time, that takes some minutes for each gigabyte.")
        return open_corpus(recipe)
    stats = ReadStats()
    if not spec.example_kind:
        return read_labelled_texts(sources, stats, labelled=spec.data_kind == "finetune"), stats
    examples, _ = read_examples(sources + recipe.feedback_of(stage), spec.example_kind, stats)
    return examples, stats
