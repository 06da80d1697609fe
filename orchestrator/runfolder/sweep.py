"""A sweep's folder: sweep.json, and a run folder for each trial."""

from typing import Literal

import pydantic

from orchestrator.errors import JobError
from orchestrator.runfolder import stored
from orchestrator.runfolder.folder import FORMAT_VERSION, RunFolder, write_json
from orchestrator.runfolder.stored import Damaged, JsonObject
from orchestrator.storage import Location

FILE = "sweep.json"


class Trial(pydantic.BaseModel, defer_build=True):
    name: str = pydantic.Field(pattern=r"^trial-[0-9]+$")
    """Of its folder within the sweep's."""
    overrides: list[str]
    """Each as `key=value`."""
    run: str
    """Where that folder was when the sweep last ran."""
    differences: JsonObject = pydantic.Field(default_factory=dict)
    """From the sweep's `settings`. By these a trial is known again, however its values were spelt."""
    status: Literal["pending", "running", "finished", "stopped_early", "interrupted", "failed"] = "pending"
    step: int = 0
    validation_loss: float | None = None
    metrics: dict[str, float | None] = pydantic.Field(default_factory=dict)
    """The latest of each, as in a run's summary."""
    error: str | None = None


class SweepRecord(pydantic.BaseModel, defer_build=True):
    format_version: int = FORMAT_VERSION
    status: Literal["running", "finished", "interrupted", "failed"] = "running"
    metric: str = "validation_loss"
    mode: Literal["min", "max"] = "min"
    best: str | None = None
    """The `run` of the finished trial with the best `metric`."""
    trials: list[Trial] = pydantic.Field(default_factory=list)
    warnings: list[str] = pydantic.Field(default_factory=list)
    settings: JsonObject = pydantic.Field(default_factory=dict)
    """The job that the trials vary."""
    origin: str | None = None
    """`RUN@STEP`, where the trials are branches."""
    listings: dict[str, str] = pydantic.Field(default_factory=dict)
    """The fingerprint of the data that the first trials had, by a digest of its settings."""


class SweepFolder:
    def __init__(self, location: Location) -> None:
        self.location, self.file = location, location / FILE
        self.origin = RunFolder(location / "origin")
        """Where the trials are branches, a copy of the step that they begin with."""

    def __str__(self) -> str:
        return str(self.location)

    def is_sweep(self) -> bool:
        return self.file.exists()

    def run_of(self, trial: Trial) -> RunFolder:
        """It is no run yet if the trial has not begun."""
        return RunFolder(self.location / trial.name)

    def read(self) -> SweepRecord:
        try:
            if (stored.read_json(self.file, stored.Versioned) or {}).get("format_version", 0) > FORMAT_VERSION:
                raise JobError(f"{self.file} was written by a newer orchestrator. Upgrade to open it.")
            return stored.shaped(stored.read_json(self.file, SweepRecord) or {}, SweepRecord)
        except Damaged as error:
            raise Damaged(f"{error} Restore it from a copy. Each trial's folder still opens as a run.") from None

    def write(self, record: SweepRecord) -> None:
        write_json(self.file, record.model_dump(mode="json"))
