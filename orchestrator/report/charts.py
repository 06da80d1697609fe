"""The report's charts. They use matplotlib without pyplot, so they leave a notebook's own figures alone."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.metric_names import NOISE_BANDS

Lines = Sequence[JsonObject]
PARTS = {
    "compute": ("compute", "#2f9e6e"),
    "data_wait": ("waiting for data", "#d9480f"),
    "copy": ("copy", "#f59f00"),
    "encode": ("encoders", "#7048e8"),
    "launch": ("launch overhead", "#c2255c"),
    "exchange": ("gradient exchange", "#1c7ed6"),
    "slower_rank": ("waiting for a slower rank", "#74c0fc"),
    "checkpoint": ("checkpoints", "#8d6e63"),
    "validation": ("validation", "#e599f7"),
    "startup": ("start-up", "#868e96"),
    "other": ("other", "#ced4da"),
}
_POINTS = 600
_BLUE, _ORANGE, _VIOLET = "#1c7ed6", "#d9480f", "#7048e8"


def as_address(figure: Figure) -> Markup:
    """An SVG in a data address. As an image's source it can run no script and fetch nothing."""
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return Markup("data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode())


def _axes(x: str, y: str = "", size: tuple[float, float] = (5.2, 2.5)) -> Axes:
    axes = Figure(size, layout="constrained").subplots()
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    if x == "step":
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return axes


def _sum_steps(lines: Lines, *names: str, points: int = _POINTS) -> list[np.ndarray]:
    """In at most so many runs of steps: each one's size, its last step, and its sum of each name."""
    lines = [line for line in lines if all(line.get(name) is not None for name in names)]
    starts = np.arange(0, len(lines), max(1, -(-len(lines) // points)))
    if not lines:
        return [np.zeros(0)] * (2 + len(names))
    sizes = np.diff([*starts, len(lines)])
    steps = np.array([line["step"] for line in lines])[starts + sizes - 1]
    return [sizes, steps, *(np.add.reduceat([line[name] for line in lines], starts) for name in names)]


def _legend(axes: Axes, **options: object) -> None:
    lines = [line for line in axes.get_lines() if line.get_gid()]
    for text in axes.legend(lines, [line.get_gid() for line in lines], frameon=False, **options).get_texts():
        text.set_parse_math(False)  # a run's name may hold dollar signs


def loss(runs: Mapping[str, Lines]) -> Figure:
    axes, alone = _axes("step", "loss"), len(runs) == 1
    for number, (name, lines) in enumerate(runs.items()):
        colour = _BLUE if alone else f"C{number}"
        if alone:
            sizes, steps, sums = _sum_steps(lines, "loss")
            axes.plot(steps, sums / sizes, color=colour, alpha=0.25, linewidth=0.8)
        sizes, steps, sums = _sum_steps(lines, "loss", points=min(60, max(8, len(lines) // 5)))
        axes.plot(steps, sums / sizes, color=colour, gid="training" if alone else name)
        sizes, steps, sums = _sum_steps(lines, "validation_loss")
        if len(steps):
            axes.plot(
                steps, sums / sizes, "o--", ms=4, color=_ORANGE if alone else colour, gid="held out" if alone else ""
            )
    _legend(axes)
    return axes.figure


def noise_bands(lines: Lines) -> Figure:
    """The bands' losses may lie orders of magnitude apart, and the scale is then logarithmic."""
    axes = _axes("step", "held-out loss")
    for (name, title), colour in zip(NOISE_BANDS.items(), ("#2f9e6e", _BLUE, _VIOLET, _ORANGE), strict=True):
        sizes, steps, sums = _sum_steps(lines, name)
        if len(steps):
            axes.plot(steps, sums / sizes, "o-", ms=3, color=colour, gid=title)
    low, high = axes.dataLim.intervaly
    axes.set_yscale("log" if 0 < 10 * low < high else "linear")
    _legend(axes, loc="center left", bbox_to_anchor=(1, 0.5))
    return axes.figure


def series(lines: Lines, name: str) -> Figure:
    """A score, or what a callback logged. Its name is the user's, so the page shows that, as text."""
    axes = _axes("step")
    sizes, steps, sums = _sum_steps([line for line in lines if type(line.get(name)) in (int, float)], name)
    axes.plot(steps, sums / sizes, "o-" if len(steps) <= 60 else "-", ms=3, color=_BLUE)
    return axes.figure


def throughput(runs: Mapping[str, Lines]) -> Figure:
    axes = _axes("step", "images/s")
    for number, (name, lines) in enumerate(runs.items()):
        points = min(120, max(8, len(lines) // 5))
        _, steps, images, seconds, waited = _sum_steps(lines, "images", "seconds", "data_wait_seconds", points=points)
        axes.plot(steps, images / seconds, color=_BLUE if len(runs) == 1 else f"C{number}", gid=name)
        if len(runs) == 1 and waited.sum() > 0.02 * seconds.sum():
            fed = images / np.maximum(seconds - waited, 1e-6)
            axes.plot(steps, fed, ":", color=_ORANGE, gid="without waiting for data")
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])
    _legend(axes)
    return axes.figure


def sizes(lines: Lines) -> Figure:
    axes = _axes("step")
    pools = {"workers": ("workers", _BLUE), "actors": ("CPU actors", _ORANGE), "encoder_actors": ("encoders", _VIOLET)}
    for (name, (title, colour)), style in zip(pools.items(), ("-", "--", ":"), strict=True):
        own = [(line["step"], line[name]) for line in lines if line.get(name)]
        changes = [one for at, one in enumerate(own) if at in (0, len(own) - 1) or one[1] != own[at - 1][1]]
        if changes:
            axes.step(*zip(*changes, strict=True), style, where="post", color=colour, gid=title)
    axes.set_ylim(0, 1.4 * axes.get_ylim()[1])
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _legend(axes, ncols=3, loc="upper left")
    return axes.figure


def breakdown(ranks: Sequence[JsonObject]) -> Figure:
    axes = _axes("", size=(10.6, min(8, 0.95 + 0.28 * len(ranks))))
    totals = np.array([max(1e-9, sum(rank["seconds"].values())) for rank in ranks])
    left, names = np.zeros(len(ranks)), [f"rank {rank['rank']}" for rank in ranks]
    for part, (title, colour) in PARTS.items():
        shares = np.array([rank["seconds"].get(part, 0) for rank in ranks]) / totals
        if shares.max() >= 0.005:
            axes.barh(names, shares, left=left, color=colour, label=f"{title} {shares.mean():.0%}")
        left += shares
    axes.set_xlim(0, 1)
    axes.set_yticks(range(0, len(ranks), -(-len(ranks) // 24)))
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside lower center", ncols=6, frameon=False)
    return axes.figure


def buckets(counts: Mapping[str, int]) -> Figure:
    def aspect(name: str) -> tuple[float, int]:
        width, height = map(int, name.split("x"))
        return width / height, width

    axes, names = _axes("width x height", "samples"), sorted(counts, key=aspect)
    axes.bar(names, [counts[name] for name in names], 0.6, color=_BLUE)
    axes.set_xlim(min(-0.6, len(names) / 2 - 3), max(len(names) - 0.4, len(names) / 2 + 2))
    axes.tick_params("x", labelrotation=90 if len(names) > 5 else 0, labelsize=9 if len(names) < 24 else 5)
    return axes.figure
