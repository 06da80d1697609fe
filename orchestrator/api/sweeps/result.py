"""A sweep as its user sees it."""

import os

from orchestrator.api.run import Run
from orchestrator.errors import JobError
from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.sweep import SweepFolder, Trial
from orchestrator.storage import Location
from orchestrator.text import printable


class Sweep:
    """A sweep's folder. `orchestrator.sweep` returns one, and `Sweep(path)` opens any other."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = SweepFolder(Location.parse(path).lasting)
        if not self._folder.is_sweep():
            raise JobError(f"{self._folder} is not a sweep's folder. Give the folder that has its sweep.json.")
        self.path = str(self._folder)

    @property
    def status(self) -> str:
        return self._folder.read().status

    @property
    def trials(self) -> list[Trial]:
        """Each has `overrides`, `run`, `status`, `step`, `validation_loss`, `metrics` and `error`."""
        trials = self._folder.read().trials
        return [one.model_copy(update={"run": self._folder.run_of(one).location.uri}) for one in trials]

    @property
    def warnings(self) -> list[str]:
        return self._folder.read().warnings

    @property
    def best(self) -> Run:
        """The finished trial with the best metric."""
        record = self._folder.read()
        if (trial := next((one for one in record.trials if one.run == record.best), None)) is None:
            raise JobError(
                f"No finished trial of {self.path} has a {record.metric}. Choose by eye with orchestrator.compare, or "
                "set validation.holdout in a new sweep."
            )
        return Run(self._folder.run_of(trial).location.uri)

    def to_dict(self) -> JsonObject:
        """sweep.json."""
        return self._folder.read().model_dump(mode="json")

    def _rows(self) -> list[JsonObject]:
        record = self._folder.read()
        return [
            {
                "trial": one.name,
                "overrides": " ".join(one.overrides),
                "status": one.status.replace("_", " "),
                "step": one.step,
                record.metric: "-" if (value := one.metrics.get(record.metric)) is None else f"{value:.5g}",
                "": "best" if one.run == record.best else "",
            }
            for one in record.trials
        ]

    def __repr__(self) -> str:
        rows = self._rows()
        cells = [[printable(str(cell)) for cell in row] for row in (*rows[:1], *(one.values() for one in rows))]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)

    def _repr_html_(self) -> str:
        from markupsafe import Markup

        return Markup("<pre>{}</pre>").format("\n".join([repr(self), *(f"Warning: {one}" for one in self.warnings)]))
