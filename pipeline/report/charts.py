"""Draws charts as inline SVG. Their text stays text, so that the browser's fonts draw it."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b"]
DARK_GREY = "#475569"
LIGHT_GREY = "#94a3b8"
HISTOGRAM_BINS = 24
MIN_POINTS_WITHOUT_MARKERS = 10
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "trueup",  # With a fixed salt, the same run always gives the same file.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.edgecolor": LIGHT_GREY,
    "grid.color": "#e2e8f0",
    "xtick.color": DARK_GREY,
    "ytick.color": DARK_GREY,
}

Series = tuple[str, Sequence[float], Sequence[float]]  # These are a colour, the x values and the y values.


def line_chart(
    series: Sequence[Series], x_label: str, *, scatter: bool = False, diagonal: bool = False
) -> str:
    """Draw curves. `scatter` leaves the points unjoined, and `diagonal` adds perfect calibration."""

    def draw(axes: Axes) -> None:
        if diagonal:
            axes.plot([0.5, 1], [0.5, 1], "--", color=LIGHT_GREY, linewidth=1)
        for colour, xs, ys in series:
            marker = "o" if scatter or len(xs) < MIN_POINTS_WITHOUT_MARKERS else ""
            line_style = "" if scatter else "-"
            axes.plot(xs, ys, color=colour, linestyle=line_style, linewidth=1.5, marker=marker, markersize=3)
        if x_label == "step":
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))

    ranges = "; ".join(f"from {ys[0]:.3g} to {ys[-1]:.3g}" for _, _, ys in series if len(ys))
    return _render_svg(draw, x_label, f"By {x_label}: {ranges}")


def histograms(groups: Sequence[Sequence[float]], x_label: str) -> str:
    """Draw a histogram of each group, overlaid and with the same bins."""
    value_range = (min(map(min, groups)), max(map(max, groups)))

    def draw(axes: Axes) -> None:
        for colour, values in zip(COLOURS, groups, strict=False):
            axes.hist(
                values, HISTOGRAM_BINS, range=value_range, color=colour, alpha=0.55, histtype="stepfilled"
            )

    means = "; ".join(f"{fmean(values):.3g}" for values in groups)
    return _render_svg(draw, x_label, f"Mean {x_label}: {means}")


def _render_svg(draw: Callable[[Axes], None], x_label: str, alt_text: str) -> str:
    buffer = io.StringIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        figure = Figure((4, 2.5))
        axes = figure.add_axes((0.13, 0.18, 0.84, 0.77), xlabel=x_label)
        axes.locator_params(nbins=5)
        draw(axes)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    _, _, after_tag_name = buffer.getvalue().partition("<svg")
    svg = f'<svg role="img" aria-label="{alt_text}"{after_tag_name}'
    # Matplotlib's style sheet is removed, because inline it would apply to the whole page.
    return re.sub(r"<style.*?</style>", "", svg, flags=re.S)
