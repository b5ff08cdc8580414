"""`trueup init`: a commented recipe for the user's own files."""

import json
import os
from contextlib import suppress
from pathlib import Path

from trueup.configs.errors import UserError
from trueup.configs.schema import describe_keys
from trueup.configs.sources import Source
from trueup.data.corpus.documents import holds_records, read_documents
from trueup.data.formats.load import STAGE_KINDS, read_examples
from trueup.data.formats.parse import read_entries
from trueup.data.io.records import ReadStats
from trueup.data.io.sources import files_of
from trueup.stages.engine.runtime.console import console, printable

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For each stage: what it does, an example of its data, and the keys that people change first.
SECTIONS: dict[str, tuple[str, str, dict[str, object]]] = {
    "pretrain": ("Learn a language from plain text", "text.txt", {"epochs": 1}),
    "sft": ("Learn to answer as in example chats", "chats.jsonl", {"epochs": 2, "max_length": 1024}),
    "reward": ("Learn which of two answers people prefer", "pairs.jsonl", {"max_length": 1024}),
    "ppo": (
        "Move the model towards that reward",
        "prompts.jsonl",
        {"episodes": 1024, "kl_target": 8, "reward": "rewards.py:my_function", "judge": "chat:MODEL@URL"},
    ),
}


def write_starter(files: list[Path], model: str | None, target: Path) -> None:
    if target.exists():
        raise UserError(f"{target} exists, and is left as it is. Name another file with --to.")
    stages = {file: stage_for(file) for file in files}
    model = model or (None if "pretrain" in stages.values() else DEFAULT_MODEL)

    def from_target(path: Path) -> str:
        return Path(os.path.relpath(path, target.parent)).as_posix()

    start = _quoted(from_target(Path(model)) if Path(model).is_dir() else model) if model else None
    lines = [
        "# A trueup recipe. A stage runs when it has its data. Paths are relative to this file.",
        "# 'trueup run --help' lists every key. After a semicolon below stands the default.",
        "",
        "# The model to start from. Without it, a new one is pretrained.",
        f"model: {start}" if start else f"# model: {DEFAULT_MODEL}",
    ]
    meanings = describe_keys()
    for stage, (purpose, example, keys) in SECTIONS.items():
        own = [from_target(file) for file, found in stages.items() if found == stage]
        lines += ["", f"# {purpose}.", f"{stage}:"]
        lines.append(f"  data: {_quoted(own if len(own) > 1 else own[0])}" if own else f"  # data: {example}")
        lines += [f"  # {key}: {value}  # {meanings[f'{stage}.{key}'][1]}" for key, value in keys.items()]
    try:
        target.write_text("\n".join(lines) + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {target} ({error.strerror}). Name another file with --to.") from None
    found = [f"  {stage}.data: {file}" for file, stage in stages.items()]
    told = "\n".join([f"Wrote {target}", *found, "Look it over, and give it to 'trueup run --dry-run'."])
    console().print(printable(told), soft_wrap=True)


def stage_for(file: Path) -> str:
    """The first that can use the file. Pairs also hold chats, and chats prompts, so the order matters."""
    source = Source(path=str(file.absolute()))
    if not any(holds_records(*own) for own in files_of([source])):
        return "pretrain"
    path, source = files_of([source])[0]
    for stage in ("reward", "sft", "ppo"):
        # By its first record, so that pairs with a bad one further down do not pass for chats.
        with suppress(UserError):
            if first := next(read_entries(path, source, STAGE_KINDS[stage], ReadStats()), None):
                if stage == "reward" and first.marks:  # rated answers are pairs only if a prompt has several
                    read_examples([source], "preference")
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
    return json.dumps(value, ensure_ascii=False)  # which YAML reads too
