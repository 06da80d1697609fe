"""Runs side by side."""

import os

from orchestrator.api.run import Run
from orchestrator.errors import JobError
from orchestrator.job.files import flatten
from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.metric_names import BUILT_IN, latest
from orchestrator.text import printable


class Comparison:
    """In a notebook it shows as a table and charts. `pandas.DataFrame(comparison.rows)` works too."""

    def __init__(self, runs: list[Run]) -> None:
        names = [run.path.rpartition("/")[2] for run in runs]
        names = names if len(set(names)) == len(names) else [run.path for run in runs]
        self._metrics = {name: run.metrics for name, run in zip(names, runs, strict=True)}
        settings = [flatten(run.job.to_dict()) for run in runs]
        keys = [key for key in {key: None for one in settings for key in one} if key != "output"]
        differing = [key for key in keys if any(one.get(key) != settings[0].get(key) for one in settings)]
        added = list(dict.fromkeys(key for lines in self._metrics.values() for key in latest(lines)))
        added = [key for key in added if key not in BUILT_IN]
        self.rows: list[JsonObject] = [
            {"run": name, **{key: own.get(key) for key in differing}, **_outcome(run, self._metrics[name], added)}
            for name, run, own in zip(names, runs, settings, strict=True)
        ]
        """For each run, the settings in which the runs differ, and what came of them."""

    def __repr__(self) -> str:
        rows, warnings = self._shown()
        cells = [[printable(str(cell)) for cell in row] for row in (rows[0], *(one.values() for one in rows))]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*table, *map(printable, warnings)])

    def _shown(self) -> tuple[list[JsonObject], list[str]]:
        """The warnings are sentences, so they stand below the table."""
        rows = [{key: one for key, one in row.items() if key != "warnings"} for row in self.rows]
        return rows, [f"Warning in {row['run']}: {warning}" for row in self.rows for warning in row["warnings"]]

    def _repr_html_(self) -> str:
        from orchestrator.report import charts
        from orchestrator.report.templates import render

        metrics = {printable(name): lines for name, lines in self._metrics.items()}
        figures = {"Loss": charts.loss(metrics), "Throughput": charts.throughput(metrics)}
        addresses = {title: charts.as_address(figure) for title, figure in figures.items()}
        rows, warnings = self._shown()
        return render("comparison", rows=rows, warnings=warnings, charts=addresses)


def compare(*runs: "Run | str | os.PathLike[str]") -> Comparison:
    if not runs:
        raise JobError("There is nothing to compare. Give runs, or their folders.")
    return Comparison([run if isinstance(run, Run) else Run(run) for run in runs])


def _outcome(run: Run, lines: list[JsonObject], added: list[str]) -> JsonObject:
    """`added` has the names of all runs' scores and logged numbers."""
    summary, last = run.summary or run.live, latest(lines)
    steps = [line for line in lines if "seconds" in line and "data_wait_seconds" in line][3:]
    losses = [line["loss"] for line in lines if line.get("loss") is not None][-50:]
    held_out = [line["validation_loss"] for line in lines if line.get("validation_loss") is not None]
    seconds = sum(line["seconds"] for line in steps)
    return {
        "status": summary.get("status"),
        "steps": summary.get("steps"),
        "images/s": summary.get("samples_per_second"),
        "data wait": round(sum(line["data_wait_seconds"] for line in steps) / seconds, 3) if seconds else None,
        "bottleneck": summary.get("bottleneck"),
        "loss": float(f"{sum(losses) / len(losses):.4g}") if losses else None,
        "validation loss": float(f"{held_out[-1]:.4g}") if held_out else None,
        **{f"metrics.{name}": float(f"{last[name]:.4g}") if name in last else None for name in added},
        "warnings": summary.get("warnings", []),
    }
