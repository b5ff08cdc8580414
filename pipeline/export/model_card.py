"""Writes a model card from the manifests of a model's lineage. It names no folders and quotes no data."""

import re
from pathlib import Path

import yaml

from trueup.configs.recipe import names_in
from trueup.configs.sources import hub_dataset
from trueup.configs.stage_specs import STAGES
from trueup.pipeline.run.formatting import format_value
from trueup.pipeline.run.human_feedback import feedback_lines, summarise_feedback
from trueup.pipeline.run.models import manifest_of, run_of
from trueup.pipeline.run.privacy import is_absolute, public_name, public_text
from trueup.pipeline.run.run_folder import Manifest, find_result, read_manifest
from trueup.pipeline.run.summary import describe_result

# The hub's pipeline tag is "text-generation" for every other stage.
_PIPELINE_TAGS = {
    "reward": "text-classification",
    "finetune": "text-classification",
    "translate": "translation",
}
# The card lists whichever of these keys a stage's config has.
_SOURCE_KEYS = ("data", "pretrain_data", "scorer", "reward", "judge")
_HYPERPARAMETERS = ("steps", "batch_size", "learning_rate", "lora", "kl_target", "beta", "seed")


def model_card(folder: Path, title: str) -> str:
    """Return the README.md for the model in a folder."""
    lineage = _lineage(folder)
    base_model = next((stage["config"]["model"] for stage in lineage if "model" in stage["inputs"]), None)
    lines = ["---", _front_matter(lineage, base_model), "---", "", f"# {_inline_code(title)}", ""]
    if not lineage:
        lines.append("Exported by trueup, which did not train it.")
        return "\n".join(lines) + "\n"

    if base_model:
        lines.append(f"Trained with trueup, from {_inline_code(public_name(base_model))}.")
        lines.append("The licences of that model and of the data apply to it.")
    else:
        lines.append("Trained with trueup, from scratch.")
    for manifest in lineage:
        lines += _stage_section(manifest)
    lines += _human_evaluation_section(run_of(folder), lineage[-1])
    libraries = ", ".join(f"{library} {version}" for library, version in lineage[-1]["libraries"].items())
    lines += ["", f"Made with {libraries}."]
    return "\n".join(lines) + "\n"


def _lineage(folder: Path) -> list[Manifest]:
    """Return the manifests of a stage and of all its ancestors that the run still has, in training order."""
    run = run_of(folder)
    manifests = {}
    to_visit = [manifest_of(folder)]
    while to_visit:
        manifest = to_visit.pop()
        if not manifest:
            continue
        manifests[manifest["stage"]] = manifest
        for stage, fingerprint in manifest["parents"].items():
            if run and (parent := find_result(run, stage, fingerprint)):
                to_visit.append(read_manifest(parent))
    return [manifests[stage] for stage in STAGES if stage in manifests]


def _front_matter(lineage: list[Manifest], base_model: str | None) -> str:
    """Return the YAML metadata that the Hugging Face hub reads."""
    stages = [manifest["stage"] for manifest in lineage]
    last_stage = stages[-1] if stages else ""
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": _PIPELINE_TAGS.get(last_stage, "text-generation"),
        "tags": ["trueup", *stages],
    }
    if base_model and not is_absolute(base_model):
        metadata["base_model"] = base_model
    sources = [name for manifest in lineage for name in names_in(manifest["config"].get("data"))]
    if datasets := {dataset[0] for dataset in map(hub_dataset, sources) if dataset}:
        metadata["datasets"] = sorted(datasets)
    return yaml.safe_dump(metadata).strip()


def _stage_section(manifest: Manifest) -> list[str]:
    config = manifest["config"]
    lines = ["", f"## {manifest['stage']}", ""]
    for key in _SOURCE_KEYS:
        names = [_inline_code(public_name(name)) for name in names_in(config.get(key))]
        if names:
            lines.append(f"- {key}: {', '.join(names)}")
    if "feedback" in manifest["inputs"]:
        lines.append("- people's judgements, made on trueup's labelling page")
    settings = [
        f"{key}={format_value(config[key])}" for key in _HYPERPARAMETERS if config.get(key) is not None
    ]
    lines += [f"- {', '.join(settings)}", ""]

    result = (
        describe_result(manifest)
        if "metrics" in manifest
        else "a checkpoint of an unfinished stage, not measured"
    )
    return lines + [f"    {line}" for line in public_text(result).splitlines()]


def _human_evaluation_section(run: Path | None, manifest: Manifest) -> list[str]:
    feedback = summarise_feedback(run, {manifest["stage"]: manifest}) if run else {}
    if not feedback.get("verdicts"):
        return []
    return ["", "## Tested by people", "", *(f"- {line}" for line in feedback_lines(feedback))]


def _inline_code(text: str) -> str:
    """Quote a name as Markdown code. A backtick or a line break in it would end the quotation."""
    return "`" + re.sub(r"[`\s]", " ", text) + "`"
