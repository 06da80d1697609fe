"""Several runs on one page, or in a notebook's cell."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from orchestrator.report import charts
from orchestrator.report.compared import ADDED_CURVES, HELD_OUT, LOSS, THROUGHPUT, Compared
from orchestrator.report.gallery import gallery
from orchestrator.report.samples import Samples
from orchestrator.report.templates import render
from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.sweep import SweepRecord
from orchestrator.storage import Location
from orchestrator.text import printable

MARK = b": comparison of runs</title>"
_NOTEBOOK_BYTES = 1_500_000
_TITLES = {HELD_OUT: "Held-out loss", LOSS: "Training loss, smoothed", THROUGHPUT: "Images a second"}


def page(
    title: str,
    runs: Sequence[Compared],
    differing: Sequence[str],
    warnings: Sequence[str],
    sweep: SweepRecord | None,
    earlier: Location,
) -> str:
    ranked = _ranked(runs, sweep)
    colours, samples = _colours(runs, ranked), _samples(runs)
    runs, pictures = ranked if sweep else runs, gallery(samples, earlier)
    with_pictures = {number for number, one in samples.items() if one.by_step}
    added = [key for key in runs[0].row if key.startswith("metrics.")]
    columns = ["validation loss", *differing, *added, "loss", "status", "steps", "images/s", "data wait", "bottleneck"]
    return render(
        "compare",
        title=title,
        sweep=sweep,
        runs=runs,
        differing=differing,
        columns=[key for key in columns if any(run.row[key] is not None for run in runs)],
        warnings=warnings,
        colours=colours,
        has_held_out=any(HELD_OUT in run.curves for run in runs),
        charts=[(name, charts.as_element(figure)) for name, figure in _figures(ranked, colours, legend=False)],
        gallery=pictures,
        with_pictures=with_pictures,
        is_uneven=any(row.runs.keys() != with_pictures for row in pictures.rows),
    )


def cell(runs: Sequence[Compared], rows: list[JsonObject], warnings: list[str], sweep: SweepRecord | None) -> str:
    """With no script or style sheet, which a notebook may drop or let loose on its other cells."""
    ranked = _ranked(runs, sweep)
    figures = _figures(ranked, _colours(runs, ranked), legend=True)
    return render(
        "comparison",
        rows=rows,
        warnings=warnings,
        charts=[(name, charts.as_address(figure)) for name, figure in figures],
        runs=ranked if sweep else runs,
        gallery=gallery(_samples(runs), only_last=True, budget=_NOTEBOOK_BYTES),
    )


def _samples(runs: Sequence[Compared]) -> dict[int, Samples]:
    return {run.number: Samples(run.folder, run.job) for run in runs if run.job}


def _ranked(runs: Sequence[Compared], sweep: SweepRecord | None) -> list[Compared]:
    """Best first. A sweep's finished trials come before the others, whose values are of earlier steps."""
    metric, sign = (sweep.metric, 1 if sweep.mode == "min" else -1) if sweep else (HELD_OUT, 1)

    def rank(run: Compared) -> tuple[bool, bool, bool, float]:
        curve = run.curves.get(metric)
        value = run.added.get(metric, curve.values[-1] if curve else float("nan"))
        unfinished = run.trial is not None and run.trial.status != "finished"
        return not run.is_best, value != value, unfinished, sign * value if value == value else 0

    return sorted(runs, key=rank)


def _colours(runs: Sequence[Compared], ranked: Sequence[Compared]) -> dict[int, str]:
    """Where there are too few, the best runs have them."""
    coloured = zip(runs if len(runs) <= len(charts.COLOURS) else ranked, charts.COLOURS, strict=False)
    return {run.number: charts.GREY for run in runs} | {run.number: colour for run, colour in coloured}


def _figures(runs: Sequence[Compared], colours: dict[int, str], legend: bool) -> list[tuple[str, Figure]]:
    added = list(dict.fromkeys(name for run in runs for name in run.curves if name not in _TITLES))
    named = {run.number: printable(run.name)[-22:] for run in runs if legend and colours[run.number] != charts.GREY}
    figures = []
    for name in (HELD_OUT, LOSS, *added[:ADDED_CURVES], THROUGHPUT):
        having = {run.number: run for run in runs if name in run.curves}
        each = [charts.RunCurve(at, colours[at], run.curves[name], named.get(at)) for at, run in having.items()]
        if each:
            figure, leaving = charts.runs(each, is_loss=name in (HELD_OUT, LOSS))
            above = f" (above the chart: {', '.join(having[at].name for at in leaving)})" if leaving else ""
            figures.append((_TITLES.get(name, name) + above, figure))
    return figures
