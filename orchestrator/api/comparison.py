"""Runs side by side."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Protocol

from orchestrator.api import targets
from orchestrator.api.run import Run
from orchestrator.api.status import AT_ONCE, LIVE, status_of
from orchestrator.errors import JobError
from orchestrator.job.files import flatten
from orchestrator.report.compared import OUTCOME, Compared, rounded
from orchestrator.runfolder import JsonObject, RunFolder
from orchestrator.runfolder.control import ControlClient
from orchestrator.runfolder.folder import stored_settings
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord
from orchestrator.storage import Location
from orchestrator.text import printable

_FILE = "compare.html"


class HasPath(Protocol):
    @property
    def path(self) -> str: ...


class Comparison:
    """In a notebook it shows as a table, charts and pictures. `pandas.DataFrame(comparison.rows)` works too."""

    def __init__(self, runs: Sequence[Compared], sweeps: Sequence[tuple[SweepFolder, SweepRecord]] = ()) -> None:
        self._runs, self._sweeps = runs, sweeps
        self._sweep = sweeps[0] if len(sweeps) == 1 and all(run.trial for run in runs) else None
        names = [run.folder.location.name for run in runs]
        names = names if len(set(names)) == len(names) else _telling_apart([str(run.folder) for run in runs])
        settings, self._differing = _settings(runs)
        added = dict.fromkeys(name for run in runs for name in run.added)
        for number, (run, name, own) in enumerate(zip(runs, names, settings, strict=True)):
            run.number, run.name = number, name
            run.label = ", ".join(f"{key.rpartition('.')[2]}={own[key]}" for key in self._differing if key in own)
            run.row = {"run": name, **{key: own.get(key) for key in self._differing}}
            run.row |= dict.fromkeys(OUTCOME) | run.outcome | {"status": run.status}
            run.row |= {f"metrics.{name}": rounded(run.added.get(name)) for name in added}
            run.row |= {"best": run.is_best, "overrides": run.overrides} if sweeps else {}
            failure = [f"It failed: {run.trial.error}"] if run.trial and run.trial.error else []
            run.row["warnings"] = [*run.summary.get("warnings", ()), *failure]
        self.rows: list[JsonObject] = [run.row for run in runs]
        """For each run, the settings in which the runs differ, and what came of them."""

    @property
    def warnings(self) -> list[str]:
        """The sweeps' and the runs'. One that several runs share is given once."""
        having: dict[str, list[str]] = {}
        for row in self.rows:
            for warning in dict.fromkeys(row["warnings"]):
                having.setdefault(warning, []).append(row["run"])
        of_sweeps = [f"Warning in {at.location.name}: {one}" for at, record in self._sweeps for one in record.warnings]
        return of_sweeps + [f"Warning in {', '.join(names)}: {warning}" for warning, names in having.items()]

    def __repr__(self) -> str:
        rows = self._shown()
        cells = [list(rows[0]), *(["-" if cell is None else str(cell) for cell in row.values()] for row in rows)]
        cells = [list(map(printable, row)) for row in cells]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*table, *map(printable, self.warnings)])

    def _shown(self) -> list[JsonObject]:
        """The warnings are sentences, so they stand below the table. The overrides have their columns already."""
        return [
            {key: one for key, one in run.shown.items() if key not in ("warnings", "best", "overrides")}
            | ({"run": f"{run.name} (best)"} if run.is_best else {})
            for run in self._runs
        ]

    def _repr_html_(self) -> str:
        from orchestrator.report.compare import cell

        return cell(self._runs, self._shown(), self.warnings, self._sweep[1] if self._sweep else None)

    def report(self, to: str | os.PathLike[str] | None = None) -> str:
        """Write the page, and return its path. Only an earlier comparison is overwritten.

        Without `to` it is compare.html, in the sweep's folder or else in the current one.
        """
        from orchestrator.report.compare import MARK, page

        folder, record = self._sweep or (None, None)
        target = targets.parse(_FILE if to is None else to) if to is not None or not folder else folder.location / _FILE
        names = [run.name for run in self._runs]
        title = folder.location.name if folder else " and ".join(names) if len(names) < 3 else f"{len(names)} runs"
        try:
            if to is not None and (os.fspath(to).endswith("/") or (target.exists() and not target.stat())):
                target /= _FILE
            if target.exists() and MARK not in target.read(0, 4096):
                raise JobError(f"{target} exists, and is no comparison. Choose another file with --to.")
            target.write(page(title[:200], self._runs, self._differing, self.warnings, record, target).encode())
        except OSError as error:
            raise targets.unwritable(target, error, "another file with --to") from None
        return str(target)


def compare(*runs: "Run | HasPath | str | os.PathLike[str]") -> Comparison:
    """Of runs or their folders. A sweep, or its folder, stands for all its trials."""
    if not runs:
        raise JobError("There is nothing to compare. Give runs, or their folders.")
    compared, sweeps = [], []
    for given in runs:
        path = given if isinstance(given, str | os.PathLike) else getattr(given, "path", None)
        if not isinstance(path, str | os.PathLike):
            raise JobError(f"Cannot compare a {type(given).__name__}. Give each run or folder, as in compare(a, b).")
        if isinstance(found := _open(Location.parse(path)), RunFolder):
            compared.append(Compared(found))
            compared[-1].read()
            continue
        sweeps.append((found, record := found.read()))
        if not record.trials:
            raise JobError(f"The sweep in {found} has no trials yet. Try again when it has begun.")
        for trial in record.trials:
            compared.append(Compared(found.run_of(trial), trial, is_best=trial.run == record.best))
            if compared[-1].folder.is_run():
                with suppress(JobError):  # it failed before it wrote its settings, or has not written them yet
                    compared[-1].read()
    with ThreadPoolExecutor(AT_ONCE) as threads:  # so that the waits for other machines' processes overlap
        checked = threads.map(_checked, sweeps)
        list(threads.map(_find_status, compared))
        return Comparison(compared, list(checked))


def _find_status(run: Compared) -> None:
    """A process that is killed leaves files which say that it runs."""
    if run.status is None or run.status in LIVE:
        run.found_status = status_of(run.folder)["status"] if run.folder.is_run() else "pending"


def _checked(sweep: tuple[SweepFolder, SweepRecord]) -> tuple[SweepFolder, SweepRecord]:
    folder, record = sweep
    if record.status == "running" and not ControlClient(folder.location).live():
        status = folder.read().status  # it may have ended meanwhile
        record = record.model_copy(update={"status": "killed" if status == "running" else status})
    return folder, record


def _open(location: Location) -> RunFolder | SweepFolder:
    for place in (location, location.lasting):
        if (sweep := SweepFolder(place)).is_sweep():
            return sweep
        if (run := RunFolder(place)).is_run():
            return run
    raise JobError(f"{location} is not a run folder, nor a sweep's. Give the folder that a job's output names.")


def _telling_apart(paths: list[str]) -> list[str]:
    """Without the folders that all share."""
    parts = [path.split("/") for path in paths]
    while all(len(one) > 1 and one[0] == parts[0][0] for one in parts):
        parts = [one[1:] for one in parts]
    return ["/".join(one) for one in parts]


def _settings(runs: Sequence[Compared]) -> tuple[list[JsonObject], list[str]]:
    """Each run's, and the keys in which they differ. A trial that has not begun has only its overrides, as written."""
    stored = [flatten(stored_settings(run.job)) if run.job else {} for run in runs]
    given = [{key: value for key, _, value in (one.partition("=") for one in run.overrides)} for run in runs]
    begun, varied = [one for one in stored if one], dict.fromkeys(key for one in given for key in one)
    keys = dict.fromkeys(key for one in begun for key in one if key != "output")
    differing = [key for key in keys if any(one.get(key) != begun[0].get(key) for one in begun)]
    return [own | one for own, one in zip(given, stored, strict=True)], list(varied | dict.fromkeys(differing))
