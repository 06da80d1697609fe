"""A node is killed without notice under a tiny DDPM, on a cluster of three nodes on this machine."""

import json
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, apart
from orchestrator.runfolder.journal import read_lines
from orchestrator.storage import Location
from testing import clusters, datasets_on_disk, models


def _seconds_lost(scratch: Path, job: Path, workers: int, victim: str) -> float:
    """From the kill to the first step after the longest pause that follows it."""
    output = scratch / f"run-{workers}"
    with clusters.cluster() as cluster:
        cluster.head(), cluster.add(1), cluster.add(1)
        command = cluster.command("train", job, f"output={output}", f"resources.workers=[1,{workers}]")
        command.until(lambda: len(read_lines(Location.parse(output / "metrics.jsonl"))) > 120)
        hosting = cluster.hosting(victim)
        assert hosting is not None
        killed = time.monotonic()
        hosting[1].kill()
        # A restart cuts the file back to its checkpoint, so only growth shows a step.
        growths, size = [killed], (output / "metrics.jsonl").stat().st_size
        while len(growths) < 300:
            command.until(lambda size=size: (output / "metrics.jsonl").stat().st_size != size)
            before, size = size, (output / "metrics.jsonl").stat().st_size
            if size > before:
                growths.append(time.monotonic())
            pause, after = max((b - a, b) for a, b in zip(growths, [*growths[1:], growths[-1]], strict=True))
            if pause > 5 and growths[-1] - after > 5:
                return after - killed
    raise AssertionError("The kill did not interrupt the run.")


def run(scratch: Path) -> Iterator[Figure]:
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64, [(32, 32)]))
    settings = {
        "model": {"path": str(apart(models.ddpm, scratch / "model"))},
        "data": {"path": str(data)},
        "train": {"steps": 10**6, "micro_batch_size": 4, "checkpoint_every": 50},
    }
    (job := scratch / "job.yaml").write_text(json.dumps(settings))
    lost = _seconds_lost(scratch, job, 2, "ray::StreamCoordinator")
    yield Figure("Rank 0's node lost, to the next step", lost, "s", at_most=45)
    lost = _seconds_lost(scratch, job, 1, "MapBatches(Decode)")
    yield Figure("The only CPU node lost, to the first step after the stall", lost, "s", at_most=45)
