"""A model card from a model's lineage. It names files but no folders, and quotes no data."""

import re
from pathlib import Path

import yaml

from trueup.configs.recipe import names_in
from trueup.configs.schema import STAGES
from trueup.configs.sources import hub_dataset
from trueup.pipeline.run.formatting import shown
from trueup.pipeline.run.human_feedback import people, people_lines
from trueup.pipeline.run.models import manifest_of, run_of
from trueup.pipeline.run.privacy import is_absolute, public_name, public_text
from trueup.pipeline.run.run_folder import Manifest, find_result, read_manifest
from trueup.pipeline.run.summary import achievement

# Of the stages whose models do not continue text.
PIPELINE_TAGS = {
    "reward": "text-classification",
    "finetune": "text-classification",
    "translate": "translation",
}
_SOURCES = ("data", "pretrain_data", "scorer", "reward", "judge")
_SETTINGS = ("steps", "batch_size", "learning_rate", "lora", "kl_target", "beta", "seed")


def model_card(folder: Path, title: str) -> str:
    run, lineage = run_of(folder), _lineage(folder)
    last = lineage[-1] if lineage else None
    base = next((own["config"]["model"] for own in lineage if "model" in own["inputs"]), None)
    datasets = {
        hub[0]
        for own in lineage
        for name in names_in(own["config"].get("data"))
        if (hub := hub_dataset(name))
    }
    header = {
        "library_name": "transformers",
        "pipeline_tag": PIPELINE_TAGS.get(last["stage"] if last else "", "text-generation"),
        "tags": ["trueup", *(own["stage"] for own in lineage)],
        "base_model": base if base and not is_absolute(base) else None,
        "datasets": sorted(datasets) or None,
    }
    lines = [
        "---",
        yaml.safe_dump({key: own for key, own in header.items() if own}).strip(),
        "---",
        "",
        f"# {_code(title)}",
        "",
    ]
    start = f"from {_code(public_name(base))}" if base else "from scratch"
    lines.append(
        f"Trained with trueup, {start}." if lineage else "Exported by trueup, which did not train it."
    )
    if base:
        lines.append("The licences of that model and of the data apply to it.")
    for own in lineage:
        config = own["config"]
        lines += ["", f"## {own['stage']}", ""]
        for key in _SOURCES:
            if names := names_in(config.get(key)):
                lines.append(f"- {key}: {', '.join(_code(public_name(name)) for name in names)}")
        if "feedback" in own["inputs"]:
            lines.append("- people's judgements, made on trueup's labelling page")
        lines.append(
            "- "
            + ", ".join(f"{key}={shown(config[key])}" for key in _SETTINGS if config.get(key) is not None)
        )
        result = achievement(own) if "metrics" in own else "a checkpoint of an unfinished stage, not measured"
        lines += ["", *(f"    {line}" for line in public_text(result).splitlines())]
    if run and last and (facts := people(run, {last["stage"]: last})).get("verdicts"):
        lines += ["", "## Tested by people", "", *(f"- {line}" for line in people_lines(facts))]
    if last:
        lines += ["", "Made with " + ", ".join(map(" ".join, last["libraries"].items())) + "."]
    return "\n".join(lines) + "\n"


def _lineage(folder: Path) -> list[Manifest]:
    run, found = run_of(folder), {}
    waiting = [manifest_of(folder)]
    while waiting:
        if own := waiting.pop():
            found[own["stage"]] = own
            places = (find_result(run, *parent) for parent in own["parents"].items() if run)
            waiting += [read_manifest(place) for place in places if place]
    return [found[stage] for stage in STAGES if stage in found]


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\s]", " ", text) + "`"
