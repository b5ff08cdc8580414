"""Describes each stage's result in words, and prints the summary at the end of a run."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

lazy from rich.table import Table

from trueup.configs.stage_specs import ALIGNING, SPECS, STANDALONE
from trueup.pipeline.run.formatting import duration
from trueup.pipeline.run.run_folder import REPORT, Manifest, finished_stages, is_report, last_policy
from trueup.pipeline.run.win_rates import (
    Metrics,
    format_win_rate,
    scorer_roles,
    scorer_title,
    verdict,
)
from trueup.stages.engine.runtime.console import console, printable

MAX_SAMPLES = 3
MAX_SAMPLE_CHARACTERS = 200
MAX_FILES_LISTED = 6
# The reward stage scores the chosen answers and spoiled versions of them, as a sanity check.
PROBE_KINDS = ("chosen", "empty", "repetitive", "cut_off", "off_topic")
NOT_MEASURED = "not measured: no data was held out"


def describe_result(manifest: Manifest) -> str:
    """Describe a finished stage's result in a few lines. The first line makes sense alone."""
    metrics = manifest["metrics"]
    match manifest["stage"]:
        case "pretrain" if metrics["bits_per_byte"] is not None:
            return f"held-out bits per byte {_before_and_after(metrics, 'bits_per_byte')}"
        case "sft" if metrics["held_out_loss"] is not None:
            return f"held-out loss {_before_and_after(metrics, 'held_out_loss')}"
        case "label":
            return f"{metrics['pairs']:,} pairs from {metrics['prompts']:,} prompts"
        case "reward" if metrics["accuracy"] is not None:
            return "\n".join(_reward_model_lines(metrics))
        case "finetune" if "mean_error" in metrics:
            return f"held-out Pearson {metrics['pearson'] or 0:.3f}, mean error {metrics['mean_error']:.2f}"
        case "finetune" if "accuracy" in metrics:
            return "\n".join(_classifier_lines(metrics))
        case "translate" if metrics["bleu"] is not None:
            return f"held-out BLEU {metrics['bleu']:.1f}, chrF {metrics['chrf']:.1f}"
        case _ if "test_prompts" in metrics:  # Every aligning method ends with the same final evaluation.
            return "\n".join(_alignment_lines(manifest))
    return NOT_MEASURED


def guard_lines(metrics: Metrics) -> list[str]:
    """Say why the guard stopped training, and which step it kept if that was not the last one."""
    lines = []
    if metrics["stopped"]:
        lines.append(f"stopped: {metrics['stopped']}")
    kept_step = metrics.get("kept_step", metrics["steps"])
    if kept_step != metrics["steps"]:
        kept_model = f"step {kept_step:,} of {metrics['steps']:,}" if kept_step else "the SFT model"
        lines.append(f"kept {kept_model}, the best that the guard saw")
    return lines


def _before_and_after(metrics: Metrics, name: str) -> str:
    before = metrics.get(f"{name}_before")
    return f"{metrics[name]:.3f}" if before is None else f"{before:.3f} -> {metrics[name]:.3f}"


def _accuracy(metrics: Metrics) -> str:
    margin = "" if metrics["accuracy_margin"] is None else f" ± {metrics['accuracy_margin']:.1%}"
    return f"{metrics['accuracy']:.1%}{margin}"


def _classifier_lines(metrics: Metrics) -> list[str]:
    matthews_correlation = f", Matthews {metrics['matthews']:.3f}" if "matthews" in metrics else ""
    return [
        f"held-out accuracy {_accuracy(metrics)}{matthews_correlation}",
        f"the commonest answer alone gets {metrics['majority_accuracy']:.1%}",
    ]


def _pair_accuracy(metrics: Metrics) -> str:
    return f"{_accuracy(metrics)} on {metrics['held_out_pairs']:,}"


def _pair_accuracy_line(metrics: Metrics) -> str:
    return f"accuracy {_pair_accuracy(metrics)} held-out pairs"


def _reward_model_lines(metrics: Metrics) -> list[str]:
    longer_wins = metrics["longer_wins_accuracy"]
    lines = [
        _pair_accuracy_line(metrics),
        f"the longer answer wins {longer_wins:.1%}, the shorter {1 - longer_wins:.1%}",
    ]
    by_file = metrics.get("by_file", {})
    if 1 < len(by_file) <= MAX_FILES_LISTED:
        for name, file_metrics in by_file.items():
            longer_wins = file_metrics["longer_wins_accuracy"]
            length_baseline = max(longer_wins, 1 - longer_wins)
            lines.append(f"{name}: {_pair_accuracy(file_metrics)}; length alone {length_baseline:.1%}")
    if "prefers_longer" in metrics:
        lines.append(
            f"it prefers the longer in {metrics['prefers_longer']:.0%}; "
            f"calibration error {metrics['calibration_error']:.1%}"
        )
    probe_scores = {kind.replace("_", "-"): metrics.get(f"{kind}_answer_score") for kind in PROBE_KINDS}
    lines.append(f"scores: {_list_scores(probe_scores)}")
    return lines


def _list_scores(scores: dict[str, float | None]) -> str:
    return ", ".join(f"{title} {score:.2f}" for title, score in scores.items() if score is not None)


def _alignment_lines(manifest: Manifest) -> list[str]:
    metrics = manifest["metrics"]
    if metrics["test_prompts"]:
        lines = _final_eval_lines(manifest)
    elif manifest["data"].get("test records seen in training"):
        lines = ["not measured: training has seen every test prompt"]
    else:
        lines = [NOT_MEASURED]
    if metrics.get("accuracy") is not None:
        lines.append(_pair_accuracy_line(metrics))
    if "bits_per_byte" in metrics:
        lines.append(f"bits per byte of pretraining text {_before_and_after(metrics, 'bits_per_byte')}")
    return lines + guard_lines(metrics)


def _final_eval_lines(manifest: Manifest) -> list[str]:
    """Compare the aligned model with the SFT model on the held-out prompts."""
    stage = manifest["stage"]
    metrics = manifest["metrics"]

    def change(name: str, format_spec: str) -> str:
        return f"{metrics[f'sft_{name}']:{format_spec}} -> {metrics[f'{stage}_{name}']:{format_spec}}"

    lines = [
        f"SFT -> {SPECS[stage].title} on {metrics['test_prompts']:,} held-out prompts, "
        f"KL {metrics['kl']:.2f} nats"
    ]
    roles = scorer_roles(manifest)
    for role in roles:
        lines.append(f"by {scorer_title(manifest, role)}: {verdict(metrics, role)}")
        lines.append(f"  wins {format_win_rate(metrics, role)}, score {change(role, '.2f')}")
        name = f"{role}_equal_length"
        if f"{name}_win_rate" in metrics:
            lines.append(f"  at equal length {format_win_rate(metrics, name)}: {verdict(metrics, name)}")
        if role == roles[0]:
            baselines = {
                "greedy": metrics.get(f"sft_greedy_{role}"),
                f"best of {metrics.get('best_of')}": metrics.get(f"best_of_n_{role}"),
            }
            lines.append(f"  SFT {_list_scores(baselines)}")
    if "judge" not in roles:
        lines.append(f"no independent judge: set {stage}.judge")
    lines.append(f"length {change('length', '.0f')} tokens, finished {change('stop_rate', '.0%')}")
    if "sft_diversity" in metrics:
        lines.append(f"diversity {change('diversity', '.0%')}, repetition {change('repetition', '.0%')}")
    return lines


def print_summary(run: Path) -> None:
    """Print each finished stage's result, a few sample outputs, and the commands to try next."""
    screen = console()
    manifests = finished_stages(run)
    policy = last_policy(run)

    tables = [_stage_table(manifests)]
    if policy and policy.name in ALIGNING:
        titles = {"prompt": "Prompt", "sft": "SFT", policy.name: SPECS[policy.name].title}
        tables += _sample_tables(manifests[policy.name], titles)
    if "translate" in manifests:
        titles = {"source": "Source", "reference": "Reference", "translation": "Translation"}
        tables += _sample_tables(manifests["translate"], titles)
    for table in tables:
        screen.print()
        screen.print(table)

    screen.print()
    if is_report(run / REPORT):
        screen.print(printable(f"Report: {_short_path(run / REPORT)}"), soft_wrap=True)
    if policy:
        screen.print(printable(f"Chat with it: {_command_line('chat', run)}"), soft_wrap=True)
    for stage in STANDALONE:
        if stage in manifests:
            screen.print(printable(f"Use it: {_command_line('predict', run / stage)} TEXT"), soft_wrap=True)


def _stage_table(manifests: dict[str, Manifest]) -> Table:
    table = Table("stage", "time", "result", box=None, pad_edge=False)
    for stage, manifest in manifests.items():
        table.add_row(stage, duration(manifest["metrics"]["seconds"]), printable(describe_result(manifest)))
    return table


def _sample_tables(manifest: Manifest, titles: dict[str, str]) -> list[Table]:
    """Make a table for each of a stage's first samples. `titles` maps a sample's fields to row titles."""
    tables = []
    for sample in manifest["metrics"].get("samples", ())[:MAX_SAMPLES]:
        table = Table(box=None, pad_edge=False, show_header=False)
        for field, title in titles.items():
            text = " ".join(sample[field].split())
            if len(text) > MAX_SAMPLE_CHARACTERS:
                text = text[:MAX_SAMPLE_CHARACTERS] + "..."
            table.add_row(title, printable(text))
        tables.append(table)
    return tables


def _short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _command_line(command: str, folder: Path) -> str:
    program = "trueup"
    if not shutil.which(program):
        # After `make run`, the program is in a virtual environment that was never activated.
        program = _short_path(Path(sysconfig.get_path("scripts")) / program)
    words = [program, command, _short_path(folder)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
