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
from trueup.pipeline.run.guard_text import guard_lines
from trueup.pipeline.run.headline import Headline, headline, loss_upturn, outcome, problems
from trueup.pipeline.run.reward_findings import CORRUPTION_TITLES
from trueup.pipeline.run.run_folder import REPORT, Manifest, finished_stages, is_report, last_policy
from trueup.pipeline.run.win_rates import (
    Metrics,
    format_win_rate,
    scorer_roles,
    scorer_title,
)
from trueup.stages.engine.runtime.console import console, printable

MAX_SAMPLES = 3
MAX_SAMPLE_CHARACTERS = 200
MAX_FILES_LISTED = 6
NOT_MEASURED = "not measured: no data was held out"


def describe_result(manifest: Manifest) -> str:
    """Describe a finished stage's result in a few lines. The first line makes sense alone."""
    metrics = manifest["metrics"]
    match manifest["stage"]:
        case "pretrain" if metrics["bits_per_byte"] is not None:
            return f"held-out bits per byte {_before_and_after(metrics, 'bits_per_byte')}"
        case "sft" if metrics["held_out_loss"] is not None:
            lines = [f"held-out loss {_before_and_after(metrics, 'held_out_loss')}", loss_upturn(metrics)]
            return "; ".join(filter(None, lines))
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
    for trained, title in (
        (True, "an answer beats its corrupted forms"),
        (False, "an answer beats forms not trained on"),
    ):
        probes = [
            f"{CORRUPTION_TITLES[kind]} {probe['accuracy']:.0%}"
            for kind, probe in metrics.get("corruptions", {}).items()
            if probe["trained"] == trained
        ]
        if probes:
            lines.append(f"{title}: {', '.join(probes)}")
    if preferred := metrics.get("corruptions_preferred"):
        kinds = " and ".join(CORRUPTION_TITLES[kind] for kind in preferred)
        lines.append(f"your pairs prefer {kinds} answers, so it was not taught to avoid them")
    return lines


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
    for role in roles[:1]:
        lines.append(f"by {scorer_title(manifest, role)}: {outcome(manifest)}")
        lines.append(f"  sampled: wins {format_win_rate(metrics, role)}, score {change(role, '.2f')}")
        if f"{role}_greedy_win_rate" in metrics:
            rate = format_win_rate(metrics, f"{role}_greedy")
            lines.append(f"  greedy: wins {rate}, score {change(f'greedy_{role}', '.2f')}")
        if f"{role}_equal_length_win_rate" in metrics:
            lines.append(f"  at equal length: wins {format_win_rate(metrics, f'{role}_equal_length')}")
        if f"best_of_n_{role}" in metrics:
            score = metrics[f"best_of_n_{role}"]
            lines.append(f"  best of {metrics['best_of']} SFT answers: score {score:.2f}")
    for role in roles[1:]:
        title = scorer_title(manifest, role)
        lines.append(f"by {title}: wins {format_win_rate(metrics, role)}, score {change(role, '.2f')}")
    if "second_opinion_win_rate" in metrics:
        lines.append(f"by the second opinion: wins {format_win_rate(metrics, 'second_opinion')}")
    if "judge" not in roles:
        lines.append(f"no independent judge: set {stage}.judge")
    lines.append(f"length {change('length', '.0f')} tokens, finished {change('stop_rate', '.0%')}")
    if "sft_diversity" in metrics:
        lines.append(f"diversity {change('diversity', '.0%')}, repetition {change('repetition', '.0%')}")
    if "sft_repeated_sentence" in metrics:
        lines.append(f"answers that repeat a sentence {change('repeated_sentence', '.0%')}")
    return lines + problems(manifest)


def headlines(manifests: dict[str, Manifest]) -> list[Headline]:
    """One for each aligning stage, or else one for the last stage that has any."""
    found = {stage: sentences for stage, manifest in manifests.items() if (sentences := headline(manifest))}
    return [found[stage] for stage in found if stage in ALIGNING] or list(found.values())[-1:]


def print_summary(run: Path) -> None:
    """Print the headline, each finished stage's result, a few samples, and the commands to try next."""
    screen = console()
    manifests = finished_stages(run)
    policy = last_policy(run)

    for sentences in headlines(manifests):
        screen.print()
        screen.print(printable("\n".join(sentences)))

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
