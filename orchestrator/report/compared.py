"""What a comparison keeps of each run. Its metrics are let go, since those of thirty runs would fill the memory."""

from dataclasses import dataclass, field

from orchestrator.job import Job
from orchestrator.report import curves
from orchestrator.report.curves import Curve, Lines
from orchestrator.runfolder import JsonObject, RunFolder
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.metric_names import added, latest
from orchestrator.runfolder.stored import Summary
from orchestrator.runfolder.sweep import Trial

HELD_OUT, LOSS, THROUGHPUT = "validation_loss", "loss", "images_per_second"
ADDED_CURVES = 12


@dataclass
class Compared:
    folder: RunFolder
    trial: Trial | None = None
    is_best: bool = False
    job: Job | None = None
    """None for a trial that has not begun."""
    summary: JsonObject = field(default_factory=dict)
    outcome: JsonObject = field(default_factory=dict)
    added: dict[str, float] = field(default_factory=dict)
    """The last of each score and logged number."""
    curves: dict[str, Curve] = field(default_factory=dict)
    found_status: str | None = None
    """What `orchestrator status` says of a run whose files show no end."""
    number: int = 0
    name: str = ""
    row: JsonObject = field(default_factory=dict)
    label: str = ""
    """Its own values of the settings that differ."""

    @property
    def overrides(self) -> list[str]:
        return self.trial.overrides if self.trial else []

    @property
    def shown(self) -> JsonObject:
        """The row, as a table gives it."""
        waited = self.row["data wait"]
        return self.row | ({} if waited is None else {"data wait": f"{waited:.1%}"})

    @property
    def status(self) -> str | None:
        """As its files say, unless its process was looked for."""
        return self.found_status or (self.trial.status if self.trial else self.summary.get("status"))

    def read(self) -> None:
        self.job, lines = self.folder.read_job(), read_lines(self.folder.metrics)
        self.summary = self.folder.read_summary() or self.folder.read_live(Summary) or {}
        self.outcome, self.added = _outcome(self.summary, lines), added(latest(lines))
        found = {HELD_OUT: curves.mean(lines, HELD_OUT, 200), LOSS: curves.smooth_loss(lines)}
        found |= {name: curves.mean(lines, name, 120) for name in list(self.added)[:ADDED_CURVES]}
        found[THROUGHPUT] = curves.throughput(lines)[0]
        self.curves = {name: curve for name, curve in found.items() if len(curve.steps)}


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")


def _outcome(summary: JsonObject, lines: Lines) -> JsonObject:
    steps = [line for line in lines if "seconds" in line and "data_wait_seconds" in line][3:]
    losses = [line["loss"] for line in lines if line.get("loss") is not None][-50:]
    held_out, seconds = list(curves.held_out(lines).values()), sum(line["seconds"] for line in steps)
    return {
        "status": summary.get("status"),
        "steps": summary.get("steps"),
        "images/s": summary.get("samples_per_second"),
        "data wait": round(sum(line["data_wait_seconds"] for line in steps) / seconds, 3) if seconds else None,
        "bottleneck": summary.get("bottleneck"),
        "loss": rounded(sum(losses) / len(losses)) if losses else None,
        "validation loss": rounded(held_out[-1]) if held_out else None,
    }


OUTCOME = tuple(_outcome({}, []))
