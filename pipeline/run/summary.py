"""What each stage achieved, in words."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from rich.table import Table

from trueup.configs.schema import ALIGNING, STANDALONE
from trueup.pipeline.run.run_folder import REPORT, Manifest, finished_stages, is_report, last_policy
from trueup.stages.engine.runtime.console import console, printable

SAMPLES_SHOWN, FILES_SHOWN = 3, 6
PROBES = ("chosen", "empty", "repetitive", "cut_off", "off_topic")
NOT_MEASURED = "not measured: no data was held out"


def achievement(manifest: Manifest) -> str:
    metrics = manifest["metrics"]
    match manifest["stage"]:
        case "pretrain" if metrics["bits_per_byte"] is not None:
            return f"held-out bits per byte {_change(metrics, 'bits_per_byte')}"
        case "sft" if metrics["held_out_loss"] is not None:
            return f"held-out loss {_change(metrics, 'held_out_loss')}"
        case "label":
            return f"{metrics['pairs']:,} pairs from {metrics['prompts']:,} prompts"
        case "reward" if metrics["accuracy"] is not None:
            return "\n".join(_preferences(metrics) + _probes(metrics))
        case "finetune" if "mean_error" in metrics:
            return f"held-out Pearson {metrics['pearson'] or 0:.3f}, mean error {metrics['mean_error']:.2f}"
        case "finetune" if "accuracy" in metrics:
            return _labels(metrics)
        case "translate" if metrics["bleu"] is not None:
            return f"held-out BLEU {metrics['bleu']:.1f}, chrF {metrics['chrf']:.1f}"
        case stage if stage in ALIGNING:
            return "\n".join(_aligning(stage, metrics, manifest["data"]))
    return NOT_MEASURED


def verdict(metrics: dict[str, Any], name: str) -> str:
    """What the win rate of that name shows: "better", "worse" or "no gain shown"."""
    low, high = win_interval(metrics, name)
    return "better" if low > 0.5 else "worse" if high < 0.5 else "no gain shown"


def judges(stage: str, metrics: dict[str, Any]) -> list[str]:
    """The scorers that gave a verdict, the independent one first."""
    return [role for role in ("judge", "reward") if metrics["test_prompts"] and f"{stage}_{role}" in metrics]


def judge_title(stage: str, role: str) -> str:
    own = "the reward, not independent" if stage == "dpo" else "its own training reward"
    return "the judge" if role == "judge" else own


def win_interval(metrics: dict[str, Any], name: str) -> list[float]:
    if interval := metrics.get(f"{name}_win_interval"):
        return list(interval)
    # A manifest of release 0.1 has only the rate. This is Agresti and Coull's interval for it.
    count = metrics["test_prompts"] + 4
    rate = (metrics[f"{name}_win_rate"] * metrics["test_prompts"] + 2) / count
    half = 1.96 * (rate * (1 - rate) / count) ** 0.5
    return [max(rate - half, 0), min(rate + half, 1)]


def _change(metrics: dict[str, Any], name: str) -> str:
    before = metrics.get(f"{name}_before")
    return f"{metrics[name]:.3f}" if before is None else f"{before:.3f} -> {metrics[name]:.3f}"


def _accuracy(metrics: dict[str, Any]) -> str:
    margin = "" if metrics["accuracy_margin"] is None else f" ± {metrics['accuracy_margin']:.1%}"
    return f"{metrics['accuracy']:.1%}{margin}"


def _labels(metrics: dict[str, Any]) -> str:
    matthews = f", Matthews {metrics['matthews']:.3f}" if "matthews" in metrics else ""
    return (
        f"held-out accuracy {_accuracy(metrics)}{matthews}\n"
        f"the commonest answer alone gets {metrics['majority_accuracy']:.1%}"
    )


def _preferences(metrics: dict[str, Any]) -> list[str]:
    def accuracy(own: dict[str, Any]) -> str:
        return f"{_accuracy(own)} on {own['held_out_pairs']:,}"

    longer = metrics["longer_wins_accuracy"]
    lines = [
        f"accuracy {accuracy(metrics)} held-out pairs",
        f"the longer answer wins {longer:.1%}, the shorter {1 - longer:.1%}",
    ]
    files = metrics.get("by_file", {})
    for name, own in files.items() if 1 < len(files) <= FILES_SHOWN else ():
        by_length = max(own["longer_wins_accuracy"], 1 - own["longer_wins_accuracy"])
        lines.append(f"{name}: {accuracy(own)}; length alone {by_length:.1%}")
    if "prefers_longer" in metrics:
        lines.append(
            f"it prefers the longer in {metrics['prefers_longer']:.0%}; "
            f"calibration error {metrics['calibration_error']:.1%}"
        )
    return lines


def _probes(metrics: dict[str, Any]) -> list[str]:
    scores = {kind: metrics.get(f"{kind}_answer_score") for kind in PROBES}
    listed = (f"{kind.replace('_', '-')} {score:.2f}" for kind, score in scores.items() if score is not None)
    return [f"scores: {', '.join(listed)}"]


def _aligning(stage: str, metrics: dict[str, Any], counts: dict[str, int]) -> list[str]:
    all_seen = counts.get("test records seen in training")
    unmeasured = "not measured: training has seen every test prompt" if all_seen else NOT_MEASURED
    lines = _comparison(stage, metrics) if metrics["test_prompts"] else [unmeasured]
    if metrics.get("accuracy") is not None:
        lines.append(_preferences(metrics)[0])
    if "bits_per_byte" in metrics:
        lines.append(f"bits per byte of pretraining text {_change(metrics, 'bits_per_byte')}")
    return lines + guard_lines(metrics)


def guard_lines(metrics: dict[str, Any]) -> list[str]:
    lines = [f"stopped: {metrics['stopped']}"] if metrics["stopped"] else []
    if (kept := metrics.get("kept_step", metrics["steps"])) != metrics["steps"]:
        best = f"step {kept:,} of {metrics['steps']:,}" if kept else "the SFT model"
        lines.append(f"kept {best}, the best that the guard saw")
    return lines


def _comparison(stage: str, metrics: dict[str, Any]) -> list[str]:
    def wins(name: str) -> str:
        low, high = win_interval(metrics, name)
        return f"{metrics[f'{name}_win_rate']:.0%} ({low:.0%} to {high:.0%})"

    def change(name: str, form: str) -> str:
        return f"{metrics[f'sft_{name}']:{form}} -> {metrics[f'{stage}_{name}']:{form}}"

    lines = [
        f"SFT -> {stage.upper()} on {metrics['test_prompts']:,} held-out prompts, KL {metrics['kl']:.2f} nats"
    ]
    roles = judges(stage, metrics)
    for role in roles:
        lines.append(f"by {judge_title(stage, role)}: {verdict(metrics, role)}")
        lines.append(f"  wins {wins(role)}, score {change(role, '.2f')}")
        if f"{role}_equal_length_win_rate" in metrics:
            name = f"{role}_equal_length"
            lines.append(f"  at equal length {wins(name)}: {verdict(metrics, name)}")
        if role == roles[0]:
            baselines = {"greedy": "sft_greedy", f"best of {metrics.get('best_of')}": "best_of_n"}
            scores = {title: metrics.get(f"{model}_{role}") for title, model in baselines.items()}
            lines.append(
                "  SFT " + ", ".join(f"{t} {score:.2f}" for t, score in scores.items() if score is not None)
            )
    if "judge" not in roles:
        lines.append(f"no independent judge: set {stage}.judge")
    lines.append(f"length {change('length', '.0f')} tokens, finished {change('stop_rate', '.0%')}")
    if "sft_diversity" in metrics:
        lines.append(f"diversity {change('diversity', '.0%')}, repetition {change('repetition', '.0%')}")
    return lines


def duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 600
        else f"{seconds / 60:.0f} min"
        if seconds < 36000
        else f"{seconds / 3600:.0f} h"
    )


def stage_table(manifests: dict[str, Manifest]) -> Table:
    table = Table("stage", "time", "result", box=None, pad_edge=False)
    for stage, manifest in manifests.items():
        table.add_row(stage, duration(manifest["metrics"]["seconds"]), printable(achievement(manifest)))
    return table


def print_summary(run: Path) -> None:
    screen, manifests = console(), finished_stages(run)
    screen.print()
    screen.print(stage_table(manifests))
    policy = last_policy(run)
    stage = policy.name if policy else ""
    titles = {stage: {"prompt": "Prompt", "sft": "SFT", stage: stage.upper()}} if stage in ALIGNING else {}
    if "translate" in manifests:
        titles["translate"] = {key: key.title() for key in ("source", "reference", "translation")}
    for name, own in titles.items():
        for sample in manifests[name]["metrics"].get("samples", ())[:SAMPLES_SHOWN]:
            table = Table(box=None, pad_edge=False, show_header=False)
            for key, title in own.items():
                text = " ".join(sample[key].split())
                table.add_row(title, printable(text if len(text) <= 200 else text[:200] + "..."))
            screen.print()
            screen.print(table)
    screen.print()
    if is_report(run / REPORT):
        screen.print(printable(f"Report: {_short(run / REPORT)}"), soft_wrap=True)
    if policy:
        screen.print(printable(f"Chat with it: {_command('chat', run)}"), soft_wrap=True)
    for name in filter(manifests.__contains__, STANDALONE):
        screen.print(printable(f"Use it: {_command('predict', run / name)} TEXT"), soft_wrap=True)


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _command(name: str, folder: Path) -> str:
    # After `make run` the program is in a virtual environment that was never activated.
    program = "trueup" if shutil.which("trueup") else _short(Path(sysconfig.get_path("scripts")) / "trueup")
    words = [program, name, _short(folder)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
