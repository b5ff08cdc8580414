"""`trueup init`: a commented recipe for the user's own files."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trueup.configs.errors import UserError
from trueup.configs.schema import describe_keys
from trueup.configs.sources import Source
from trueup.configs.stage_specs import SPECS
from trueup.data.corpus.documents import holds_records, read_documents
from trueup.data.formats.load import read_examples
from trueup.data.formats.parse import read_entries
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import files_of
from trueup.stages.engine.runtime.console import console, printable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class StarterSection(NamedTuple):
    example_data: str
    suggestions: dict[str, object]  # the keys that people change first, each with an example value


SECTIONS = {
    "pretrain": StarterSection("text.txt", {"epochs": 1}),
    "sft": StarterSection("chats.jsonl", {"epochs": 2, "max_length": 1024}),
    "reward": StarterSection("pairs.jsonl", {"max_length": 1024}),
    "ppo": StarterSection(
        "prompts.jsonl",
        {"episodes": 1024, "kl_target": 8, "reward": "rewards.py:my_function", "judge": "chat:MODEL@URL"},
    ),
}


def write_starter(files: list[Path], model: str | None, target: Path) -> None:
    if target.exists():
        raise UserError(f"{target} exists, and is left as it is. Name another file with --to.")
    stages = {file: stage_for(file) for file in files}
    if not model and "pretrain" not in stages.values():
        model = DEFAULT_MODEL

    def relative_to_target(path: Path) -> str:
        return Path(os.path.relpath(path, target.parent)).as_posix()

    if model and Path(model).is_dir():
        model = relative_to_target(Path(model))
    lines = [
        "# A trueup recipe. A stage runs when it has its data. Paths are relative to this file.",
        "# 'trueup run --help' lists every key with its default.",
        "",
        "# The model to start from. Without it, a new one is pretrained.",
        f"model: {_quoted(model)}" if model else f"# model: {DEFAULT_MODEL}",
    ]
    for stage in SECTIONS:
        paths = [relative_to_target(file) for file in stages if stages[file] == stage]
        lines += _section_lines(stage, paths)
    try:
        target.write_text("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {target} ({error.strerror}). Name another file with --to.") from None

    message = [f"Wrote {target}"]
    message += [f"  {stage}.data: {file}" for file, stage in stages.items()]
    message.append("Look it over, and give it to 'trueup run --dry-run'.")
    console().print(printable("\n".join(message)), soft_wrap=True)


def _section_lines(stage: str, paths: list[str]) -> list[str]:
    section = SECTIONS[stage]
    lines = ["", f"# {SPECS[stage].help}", f"{stage}:"]
    if paths:
        data = paths if len(paths) > 1 else paths[0]
        lines.append(f"  data: {_quoted(data)}")
    else:
        lines.append(f"  # data: {section.example_data}")
    keys = describe_keys()
    for name, value in section.suggestions.items():
        lines.append(f"  # {name}: {value}  # {keys[f'{stage}.{name}'].meaning}")
    return lines


def stage_for(file: Path) -> str:
    """The first stage that can use the file. Pairs also hold chats, and chats prompts, so order matters."""
    files = files_of([Source(path=str(file.absolute()))])
    if not any(holds_records(path, source) for path, source in files):
        return "pretrain"
    path, source = files[0]
    for stage in ("reward", "sft", "ppo"):
        kind = SPECS[stage].example_kind
        assert kind
        # Only the first record decides, so that pairs with a bad one further down do not pass for chats.
        with suppress(UserError):
            first = next(read_entries(path, source, kind, ReadStats()), None)
            if not first:
                continue
            if kind == "preference" and first.marks:
                # Rated answers are pairs only if a prompt has several. Otherwise this raises.
                read_examples([source], kind)
            return stage
    try:
        next(read_documents([source]), None)
    except UserError:
        raise UserError(
            f"{file} is in no layout that trueup knows. Leave it out here; 'trueup data check' shows the "
            "columns mapping that it needs."
        ) from None
    return "pretrain"


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # JSON is valid YAML
