"""Charts as SVG to put inside a page. Their text stays text, so the browser's fonts draw it."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b"]
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trueup",  # the same run gives the same file
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": "#94a3b8",
    "grid.color": "#e2e8f0",
    "xtick.color": "#475569",
    "ytick.color": "#475569",
}

Series = tuple[str, Sequence[float], Sequence[float]]  # a colour, and the points


def lines(series: Sequence[Series], x_title: str, *, dots: bool = False, diagonal: bool = False) -> str:
    def draw(axes: Any) -> None:
        if diagonal:
            axes.plot([0.5, 1], [0.5, 1], "--", color="#94a3b8", linewidth=1)
        for colour, xs, ys in series:
            marked = dots or len(xs) < 10
            axes.plot(
                xs, ys, "o" if dots else "-", color=colour, linewidth=1.5, marker="o" * marked, markersize=3
            )
        if x_title == "step":
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    ends = (f"from {ys[0]:.3g} to {ys[-1]:.3g}" for _, _, ys in series if len(ys))
    return _svg(draw, x_title, f"By {x_title}: {'; '.join(ends)}")


def histograms(groups: Sequence[Sequence[float]], x_title: str) -> str:
    span = (min(map(min, groups)), max(map(max, groups)))

    def draw(axes: Any) -> None:
        for colour, values in zip(COLOURS, groups, strict=False):
            axes.hist(values, 24, span, color=colour, alpha=0.55, histtype="stepfilled")

    return _svg(draw, x_title, f"Mean {x_title}: {'; '.join(f'{fmean(own):.3g}' for own in groups)}")


def _svg(draw: Callable[[Any], None], x_title: str, in_words: str) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure, text = Figure((4, 2.5)), io.StringIO()
        axes = figure.add_axes((0.13, 0.18, 0.84, 0.77), xlabel=x_title)
        axes.locator_params(nbins=5)
        draw(axes)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = text.getvalue().replace("<svg", f'<svg role="img" aria-label="{in_words}"', 1)
    # Its style sheet would apply to the whole page.
    return re.sub(r"<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.S)
