"""Chooses the report's figures: the training curves, and the reward model's scores and calibration."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from trueup.configs.stage_specs import ALIGNING
from trueup.pipeline.inspect.curves import Curve, curve, curve_names, is_on_policy_log
from trueup.pipeline.inspect.status import Entry
from trueup.pipeline.report import charts
from trueup.pipeline.report.run_view import RunView

MAX_POINTS = 150
METRIC_TITLES = {
    "loss": "Loss",
    "accuracy": "Training accuracy",
    "reward": "Reward",
    "kl": "KL, nats",
    "length": "Answer length, tokens",
}
REWARD_AGAINST_KL = "Reward against KL"


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str
    legend: list[tuple[str, str]]  # Each entry is a label and its colour.


def training_figures(runs: list[RunView]) -> list[Figure]:
    """Return a figure for each supervised stage's loss, and one for each metric of all on-policy stages."""
    methods = {entry.name for run in runs for entry in run.stages if entry.name in ALIGNING}
    # When runs that all use the same method are compared, the runs' names alone tell the curves apart.
    name_the_method = len(runs) == 1 or len(methods) > 1

    curves_by_title = defaultdict[str, list[tuple[str, Curve]]](list)
    for run in runs:
        for entry in run.stages:
            label_words = []
            if len(runs) > 1:
                label_words.append(run.name)
            if entry.name in methods and name_the_method:
                label_words.append(entry.name)
            if not entry.finished:
                label_words.append(f"({entry.status})")
            for title, points in _curves_of(entry).items():
                curves_by_title[title].append((" ".join(label_words), points))

    # A label has the same colour in every figure. Labels of the last figures get the first colours.
    labels = [label for curves in reversed(curves_by_title.values()) for label, _ in curves if label]
    colours = dict(zip(dict.fromkeys(labels), itertools.cycle(charts.COLOURS), strict=False))
    return [_curve_figure(title, curves, colours) for title, curves in curves_by_title.items()]


def reward_model_figures(metrics: dict[str, Any]) -> list[Figure]:
    if not metrics.get("scores"):
        return []
    chosen, rejected = zip(*metrics["scores"], strict=True)
    histograms = charts.histograms([chosen, rejected], "score")
    confidences = [bucket["confidence"] for bucket in metrics["calibration"]]
    accuracies = [bucket["accuracy"] for bucket in metrics["calibration"]]
    calibration = charts.line_chart(
        [(charts.COLOURS[0], confidences, accuracies)], "confidence", diagonal=True
    )
    legend = [("chosen", charts.COLOURS[0]), ("rejected", charts.COLOURS[1])]
    return [
        Figure("Scores of held-out answers", histograms, legend),
        Figure("Calibration: accuracy against confidence", calibration, []),
    ]


def _curves_of(entry: Entry) -> dict[str, Curve]:
    """Return a stage's curves by the title of the figure that each belongs in."""
    is_on_policy = is_on_policy_log(entry.log)
    curves = {}
    for name in curve_names(entry.log):
        title = METRIC_TITLES[name] if is_on_policy else f"{entry.name}: {METRIC_TITLES[name].lower()}"
        curves[title] = curve(entry.log, "step", name, MAX_POINTS)
    # An offline method such as DPO samples answers only at the guard's checks.
    sampled_lines = entry.log if is_on_policy else entry.manifest.get("metrics", {}).get("checks", [])
    kls, rewards = curve(sampled_lines, "kl", "reward", MAX_POINTS)
    if kls:
        curves[REWARD_AGAINST_KL] = (kls, rewards)
    return curves


def _curve_figure(title: str, curves: list[tuple[str, Curve]], colours: dict[str, str]) -> Figure:
    series = [(colours.get(label, charts.DARK_GREY), xs, ys) for label, (xs, ys) in curves]
    if title == REWARD_AGAINST_KL:
        svg = charts.line_chart(series, METRIC_TITLES["kl"], scatter=True)
    else:
        svg = charts.line_chart(series, "step")
    return Figure(title, svg, [(label, colours[label]) for label, _ in curves if label])
