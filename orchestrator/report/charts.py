"""The pages' charts. They use matplotlib without pyplot, so they leave a notebook's own figures alone."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from orchestrator.report import curves
from orchestrator.report.curves import Curve, Lines
from orchestrator.runfolder.metric_names import NOISE_BANDS

INCHES = (4.2, 2.6)  # narrow enough for the text to be legible at a phone's width
_BLUE, _ORANGE, _VIOLET, _GREEN = "#1c7ed6", "#d9480f", "#7048e8", "#2f9e6e"
COLOURS = (_BLUE, _ORANGE, _GREEN, _VIOLET, "#f59f00", "#c2255c", "#15aabf", "#8d6e63")
"""As many as can be told apart."""
GREY = "#c1c7cd"
_OUTLIER = 4
_POINTS_OF_ALL_RUNS = 6000  # which keeps the page of a sweep of any size small


def _svg(figure: Figure) -> str:
    file = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return file.getvalue()


def as_address(figure: Figure) -> Markup:
    """An SVG in a data address. As an image's source it can run no script and fetch nothing."""
    return Markup("data:image/svg+xml;base64," + base64.b64encode(_svg(figure).encode()).decode())


def as_element(figure: Figure) -> Markup:
    """Of `runs` without a legend, which has no text of the user's. The page can then pick out one run's curve."""
    svg = _svg(figure)
    return Markup(svg[svg.index("<svg") :].replace('<g id="run-', '<g data-run="'))


def _axes(y: str = "") -> Axes:
    axes = Figure(INCHES, layout="constrained").subplots()
    axes.set(xlabel="step", ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.ticklabel_format(axis="y", useOffset=False)
    return axes


def _legend(axes: Axes, columns: int = 2) -> None:
    """Above the curves, so that it hides none."""
    if lines := [line for line in axes.get_lines() if not str(line.get_label()).startswith("_child")]:
        names = [str(line.get_label()) for line in lines]
        legend = axes.figure.legend(lines, names, frameon=False, loc="outside upper center", ncols=columns)
        for text in legend.get_texts():
            text.set_parse_math(False)  # a run's name may hold dollar signs


def _marker(curve: Curve) -> str:
    return "o" if len(curve.steps) <= 30 else ""


def _scale(axes: Axes, low: float, high: float) -> None:
    """Logarithmic where the values lie orders of magnitude apart."""
    if 0 < 10 * low < high:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def held_out(lines: Lines, best_step: int, best: float) -> Figure:
    axes, curve = _axes(), curves.mean(lines, "validation_loss")
    axes.plot(*curve, marker=_marker(curve), ms=4, color=_ORANGE)
    axes.plot(best_step, best, "*", ms=14, color=_GREEN, label=f"lowest, at step {best_step:,}")
    _scale(axes, *axes.dataLim.intervaly)
    _legend(axes)
    return axes.figure


def loss(lines: Lines) -> Figure:
    axes, smooth = _axes(), curves.smooth_loss(lines)
    axes.plot(*curves.mean(lines, "loss"), color=_BLUE, alpha=0.25, linewidth=0.8)
    axes.plot(*smooth, marker="o" if len(smooth.steps) == 1 else "", color=_BLUE, label="smoothed")
    _legend(axes)
    return axes.figure


def noise_bands(lines: Lines) -> Figure:
    axes = _axes()
    for (name, title), colour in zip(NOISE_BANDS.items(), (_GREEN, _BLUE, _VIOLET, _ORANGE), strict=True):
        if len((curve := curves.mean(lines, name)).steps):
            axes.plot(*curve, marker=_marker(curve), ms=3, color=colour, label=title)
    _scale(axes, *axes.dataLim.intervaly)
    _legend(axes)
    return axes.figure


def series(lines: Lines, name: str) -> Figure:
    """A score, or what a callback logged. Its name is the user's, so the page shows that, as text."""
    axes, curve = _axes(), curves.mean(lines, name)
    axes.plot(*curve, marker=_marker(curve), ms=3, color=_BLUE)
    return axes.figure


def throughput(lines: Lines) -> Figure:
    axes, (measured, fed) = _axes("images/s"), curves.throughput(lines)
    axes.plot(*measured, color=_BLUE, label="measured")
    if fed:
        axes.plot(*fed, ":", color=_ORANGE, label="without waiting for data")
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    _legend(axes)
    return axes.figure


def sizes(lines: Lines) -> Figure:
    axes = _axes()
    pools = {"workers": ("workers", _BLUE), "actors": ("CPU actors", _ORANGE), "encoder_actors": ("encoders", _VIOLET)}
    for (name, (title, colour)), style in zip(pools.items(), ("-", "--", ":"), strict=True):
        own = [(line["step"], line[name]) for line in lines if line.get(name)]
        changes = [one for at, one in enumerate(own) if at in (0, len(own) - 1) or one[1] != own[at - 1][1]]
        if changes:
            axes.step(*zip(*changes, strict=True), style, where="post", color=colour, label=title)
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(axes, 3)
    return axes.figure


class RunCurve(NamedTuple):
    number: int
    colour: str
    curve: Curve
    legend: str | None


def runs(each: Sequence[RunCurve], is_loss: bool) -> tuple[Figure, list[int]]:
    """Given best first. Also returns the numbers of those that leave the chart, lest they flatten the better half."""
    axes = _axes()
    for at, (number, colour, curve, legend) in enumerate(each):
        width, marker = 1 if colour == GREY else 1.6, _marker(curve) if len(each) <= 4 or len(curve.steps) == 1 else ""
        look = {"color": colour, "linewidth": width, "marker": marker, "ms": 3, "zorder": 2 - at / len(each) / 2}
        stride = -(-len(curve.steps) * len(each) // _POINTS_OF_ALL_RUNS)
        axes.plot(curve.steps[::-stride], curve.values[::-stride], gid=f"run-{number}", label=legend, **look)
    low, tops = axes.dataLim.y0, [one.curve.values.max() for one in each]
    better = max(tops[: max(2, (len(each) + 1) // 2)])
    high = max(top for top in tops if not is_loss or better == low or top - low <= _OUTLIER * (better - low))
    if is_loss:
        _scale(axes, low, high)
    if leaving := [one.number for one, top in zip(each, tops, strict=True) if top > high]:
        margin = (high - low) / 20
        axes.set_ylim((low / 1.2, high * 1.2) if axes.get_yscale() == "log" else (low - margin, high + margin))
    _legend(axes)
    return axes.figure, leaving
