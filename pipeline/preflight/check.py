"""`trueup data check`, and the same checks for every stage before a run trains the first."""

import json
import os
from typing import TYPE_CHECKING, Any

from trueup.configs.errors import UserError
from trueup.configs.recipe import build_recipe, parse_overrides
from trueup.configs.schema import ALIGNING, STAGES, STANDALONE, Recipe
from trueup.configs.scorers import split_chat, split_function
from trueup.data.formats.labelled import read_labelled_texts
from trueup.data.formats.load import STAGE_KINDS, read_examples
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import NAMES_SHOWN, files_of, name_of, skipped_files
from trueup.pipeline.preflight.check_text import print_check, summary_lines
from trueup.pipeline.run.plan import Step, has_input
from trueup.stages.engine.runtime.console import say
from trueup.stages.engine.runtime.hub import model_folder
from trueup.stages.engine.scorers.function import load_function

if TYPE_CHECKING:
    from trueup.data.stats import Report
    from trueup.pipeline.preflight.preview import Contents, Outline

KIND_STAGES = {"text": "pretrain", "sft": "sft", "preference": "reward", "prompts": "ppo"}
KIND_STAGES |= {stage: stage for stage in STANDALONE}


def read_steps(recipe: Recipe, due: list[Step]) -> dict[str, Contents]:
    """Read all that the stages will, so that a bad record is found before an earlier stage takes hours."""
    for step in due:
        for term in (*step.scorer, *step.judge):
            if split_function(term.path):
                load_function(term.path)
        if (
            step.stage == "ppo"
            and recipe.ppo.samples_per_prompt == 1
            and any(split_chat(t.path) for t in step.scorer)
        ):
            raise UserError(
                "A chat judge as ppo.reward compares answers. Set ppo.samples_per_prompt=2 or more."
            )
        if step.stage in ALIGNING and recipe.keys_of(step.stage).pretrain_data:
            from trueup.data.corpus.corpus import Corpus

            Corpus.open(recipe.mixed_text_of(step.stage), recipe.held_out)
    # Last first, because a corpus takes longest.
    ready = [step for step in due[::-1] if step.stage not in ("reward", "dpo") or "label" not in step.parents]
    return {step.stage: _read(recipe, step.stage) for step in ready}


def check_steps(
    recipe: Recipe, contents: dict[str, Contents], start: str | None
) -> tuple[Outline | None, dict[str, Report]]:
    """Say what each stage will make of its data. This needs a tokenizer, whose import takes seconds."""
    from trueup.pipeline.preflight.preview import Outline, preview

    folder = model_folder(start) if start else None
    outline = Outline.of(recipe, folder) if folder or recipe.pretrain.data else None
    reports = {}
    for stage in reversed(contents):
        reports[stage] = preview(recipe, stage, contents[stage], outline, chats=has_input(recipe, "sft"))
        facts = reports[stage].facts | _skipped(recipe, stage)
        say(
            ("" if len(reports) > 1 else "Data\n")
            + f"  {stage:<8} "
            + f"\n{'':11}".join(summary_lines(facts))
        )
        if facts.get("too_long_to_use") == 1:
            raise UserError(
                f"{name_of(recipe.data_of(stage))} has nothing to train on: every prompt fills max_length. "
                f"Raise {stage}.max_length."
            )
    return outline, reports


def check_files(arguments: list[str], kind: str, options: dict[str, Any], as_json: bool) -> None:
    """`arguments` are sources and `key=value` settings, with or without their stage's name in front."""
    if kind not in KIND_STAGES:
        raise UserError(f"--kind {kind} is not known. Choose from {', '.join(KIND_STAGES)}.")
    stage = KIND_STAGES[kind]
    keyed = [text for text in arguments if "=" in text and text[0] not in "[{" and not os.path.lexists(text)]
    keyed += [f"{key}={value}" for key, value in options.items() if value is not None]
    shared = (*STAGES, *Recipe.model_fields)
    settings = parse_overrides(
        [text if text.partition("=")[0].partition(".")[0] in shared else f"{stage}.{text}" for text in keyed]
    )
    if foreign := [key for key in settings if key.partition(".")[0] in set(STAGES) - {stage}]:
        raise UserError(
            f"{foreign[0]} does not apply to --kind {kind}. Write {foreign[0].partition('.')[2]}=... alone."
        )
    named = [
        parse_overrides([f"{stage}.data={text}"])[f"{stage}.data"] for text in arguments if text not in keyed
    ]
    if not named:
        raise UserError("Name a file, a folder, a glob or a hub dataset to check.")
    sources = [source for entry in named for source in (entry if isinstance(entry, list) else [entry])]
    recipe = build_recipe({"held_out": 0} | settings | {f"{stage}.data": sources})
    folder = model_folder(recipe.model) if recipe.model else None
    contents = _read(recipe, stage)

    from trueup.pipeline.preflight.preview import Outline, preview

    outline = (
        Outline.of(recipe, folder)
        if folder or kind == "text"
        else Outline.made_for(contents, getattr(recipe, stage).max_length)
    )
    facts = preview(recipe, stage, contents, outline, chats=True).facts | {"tokenizer": recipe.model}
    facts |= _skipped(recipe, stage)
    if as_json:
        print(json.dumps(facts, ensure_ascii=False))
    else:
        print_check(facts)


def _skipped(recipe: Recipe, stage: str) -> dict[str, Any]:
    """The files that the stage's folders skip. Not in the `ReadStats`, which a corpus caches by content."""
    sources = list(recipe.data_of(stage))
    if stage == "pretrain":
        sources += recipe.pretrain.excluded
    if stage in ALIGNING and recipe.keys_of(stage).pretrain_data:
        sources += recipe.mixed_text_of(stage)
    names = skipped_files(sources)
    return {"skipped_files": {"count": len(names), "names": names[:NAMES_SHOWN]}}


def _read(recipe: Recipe, stage: str) -> Contents:
    if stage == "pretrain":
        from trueup.data.corpus.corpus import open_corpus

        if sum(path.stat().st_size for path, _ in files_of(recipe.data_of(stage))) > 50_000_000:
            say("Reading the corpus. The first time, that takes some minutes for each gigabyte.")
        return open_corpus(recipe)
    stats = ReadStats()
    if stage in STANDALONE:
        return read_labelled_texts(recipe.data_of(stage), stats, labelled=stage == "finetune"), stats
    return read_examples(recipe.data_of(stage) + recipe.feedback_of(stage), STAGE_KINDS[stage], stats)[
        0
    ], stats
