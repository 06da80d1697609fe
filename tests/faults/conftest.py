import itertools
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from orchestrator import Run
from testing import clusters
from testing.helpers import assert_within_rounding, job_for, write
from testing.in_process import train_here

ENDLESS = ("train.steps=1000000", "train.batch_size=6", "train.learning_rate=1e-4", "train.checkpoint_every=20")
VARIED = ("data.crop=random", "data.flip=true", "train.warmup_steps=5")
LEAD = 40  # more steps than the stream has ready
_START = r"Starting .*?(?:from step (\d+))?\. Output"


def sabotaged(folder):
    """The environment of processes whose faults are switched on by files in `folder`."""
    site = Path(__file__).with_name("site")
    return {"SABOTAGE": str(folder), "PYTHONPATH": f"{site}{os.pathsep}{site.parents[2]}"}


class Trial:
    """A run that goes on until it is stopped, and the undisturbed one that it must equal."""

    def __init__(self, folder, model, data):
        self.folder, self.job = folder, job_for(model, data, folder / "reference", *ENDLESS, *VARIED)
        self.file = write(folder / "job.yaml", self.job.model_dump_json())
        self.environment = sabotaged(folder)
        write(folder / "steps", "")
        self.set_pace(0.2)

    def set_pace(self, seconds):
        """How long each optimiser update sleeps. Call it before a run starts."""
        self.pace = seconds
        write(self.folder / "pace", str(seconds))

    @property
    def steps(self):
        """The number of workers of each step that was computed, those that a kill then undid included."""
        return [int(line) for line in (self.folder / "steps").read_text().split()]

    def goes_on(self, command, steps=10, workers=None):
        done = len(self.steps)
        command.until(lambda: len([one for one in self.steps[done:] if workers in (None, one)]) >= steps)

    def worker(self, rank):
        return psutil.Process(int((self.folder / f"rank-{rank}").read_text()))

    def loses_no_step(self, command, disturb):
        """Of two workers, or at most the step under way. Returns the step from which the survivor trains alone."""
        earlier, workers = command.output.count("Starting"), {self.worker(0), self.worker(1)}
        disturb()
        command.says("Starting", earlier + 1)
        *_, before, after = [int(step or 0) for step in re.findall(_START, command.output)[: earlier + 1]]
        self.goes_on(command, 3, workers=1)
        together = [len(list(steps)) for size, steps in itertools.groupby(self.steps) if size == 2]
        assert together[-1] - (after - before) <= 1 and self.worker(0) in workers
        return after

    def stop(self, command):
        command.process.send_signal(signal.SIGTERM)
        assert command.process.wait(120) == 1, command.output
        assert "Run the same command to carry on" in command.output and "Traceback" not in command.output

    def check(self, output, status="interrupted", resumed_at=0):
        """`resumed_at` is the step that the last command began at. The summary's seconds are that command's."""
        run = Run(output)
        summary = run.summary
        assert summary["status"] == status
        # Seconds that no phase measured count as `startup`, so the sum can only show those that were counted twice.
        assert sum(summary["seconds"].values()) == pytest.approx(summary["wall_seconds"], rel=0.01)
        assert summary["seconds"]["compute"] >= self.pace * (summary["steps"] - resumed_at) > 0, summary["seconds"]
        reference = train_here(self.job.replace({"train.steps": summary["steps"]}))
        assert_within_rounding(run, reference)
        assert summary["samples"] == reference.summary["samples"]
        return run


@pytest.fixture(scope="session")
def ddpm(tmp_path_factory):
    """A single level, since each of hundreds of steps is computed twice. Its dropout shows a seed that went astray."""
    from testing import models

    level = {"block_out_channels": (8,), "down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return models.ddpm(tmp_path_factory.mktemp("ddpm"), dropout=0.1, mid_block_type=None, **level)


@pytest.fixture
def trial(tmp_path, ddpm, photos):
    return Trial(tmp_path, ddpm, photos)


@pytest.fixture
def cluster(tmp_path):
    """For a trial in `tmp_path`. Its nodes have no credentials: those reach them from the command."""
    # Every process would keep reporting these, for a dashboard that is not there.
    unreported = {"RAY_enable_metrics_collection": "false", "RAY_task_events_report_interval_ms": "0"}
    with clusters.cluster(**sabotaged(tmp_path), **unreported) as made:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
            made.environment.pop(name, None)
        made.environment["AWS_EC2_METADATA_DISABLED"] = "true"
        yield made


@pytest.fixture
def keys(s3):
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
