"""Workers and nodes come, and are killed without notice, under a tiny DDPM on a cluster on this machine."""

import itertools
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.harness import Figure, apart
from orchestrator.runfolder.journal import Line, read_lines
from orchestrator.storage import Location
from testing import clusters, datasets_on_disk, models

_STEPS = 30


class _Run:
    """It has no checkpoint but those that the disturbances bring about."""

    def __init__(self, cluster: clusters.Cluster, job: Path, name: str, workers: str) -> None:
        self.cluster, self.output = cluster, job.with_name(name)
        self.command = cluster.command("train", job, f"output={self.output}", f"resources.workers={workers}")

    @property
    def lines(self) -> list[Line]:
        return read_lines(Location.parse(self.output / "metrics.jsonl"))

    def goes_on(self, workers: int, after: int = 0) -> int:
        """Returns the step that it has reached."""

        def reached() -> int:
            time.sleep(0.5)  # reading takes the workers' cores
            steps = [line["step"] for line in self.lines[after:] if line["workers"] == workers]
            return steps[-1] if len(steps) >= _STEPS else 0

        return self.command.until(reached)

    def pause(self, first: int, last: int) -> float:
        """The longest time between two of these steps."""
        return float(max(b["time"] - a["time"] for a, b in itertools.pairwise(self.lines[first - 1 : last])))

    def worker(self, rank: int) -> tuple[clusters.Program, psutil.Process]:
        """Of two, with its node."""
        found = [(node, one) for node in self.cluster.nodes.values() for one in node.titled("RayTrainWorker")]
        metrics = str((self.output / "metrics.jsonl").resolve())
        return sorted(found, key=lambda pair: metrics not in {file.path for file in pair[1].open_files()})[rank]

    def stop(self) -> None:
        self.command.process.terminate()
        assert self.command.process.wait(clusters.WAIT_SECONDS) == 1, self.command.output


def _distance(job: Path, output: Path) -> float:
    """From an undisturbed run's weights, as a share of the distance that those were trained."""
    from orchestrator import Job, Run
    from testing.helpers import starting_weights, weights_of
    from testing.in_process import train_here

    run = Run(output)
    reference = train_here(Job.load(job, [f"output={output}-undisturbed", f"train.steps={run.summary['steps']}"]))
    travelled = (weights_of(reference) - starting_weights(reference)).norm()
    return float((weights_of(run) - weights_of(reference)).norm() / travelled)


def _killed(cluster: clusters.Cluster, job: Path, rank: int) -> Iterator[Figure]:
    run = _Run(cluster, job, f"rank-{rank}", "2")
    before = run.goes_on(workers=2)
    assert not list(run.output.glob("checkpoints/*"))
    run.worker(rank)[1].kill()
    trained = run.lines[-1]["step"] + 1  # a step's line is written after the next
    run.command.says("carrying on from step")
    resumed = int(re.findall(r"carrying on from step (\d+)", run.command.output)[0])
    whole = run.goes_on(workers=2, after=resumed)
    run.stop()
    alone, name = resumed + 2, f"Rank {rank} of 2 killed before any checkpoint"
    yield Figure(f"{name}: the pause", run.pause(before, alone), "s", at_most=12)
    yield Figure(f"{name}: the pause to take in its replacement", run.pause(alone, whole), "s", at_most=5)
    yield Figure(f"{name}: trained again", max(0, trained - resumed), "steps", at_most=1)
    distance = 100 * apart(_distance, job, run.output)
    yield Figure(f"{name}: from an undisturbed run's weights", distance, "% of the way trained", at_most=0.1)


def run(scratch: Path) -> Iterator[Figure]:
    data = datasets_on_disk.folder(scratch / "data", datasets_on_disk.photographs(64, [(32, 32)]))
    train = {"steps": 10**6, "batch_size": 4, "micro_batch_size": 2, "learning_rate": 1e-4, "checkpoint_every": 10**6}
    settings = {"model": {"path": str(apart(models.ddpm, scratch / "model"))}, "data": {"path": str(data)}}
    (job := scratch / "job.yaml").write_text(json.dumps(settings | {"train": train}))
    with clusters.cluster() as cluster:
        cluster.head(), cluster.add(1)
        growing = _Run(cluster, job, "growing", "[1,2]")
        alone = growing.goes_on(workers=1)
        cluster.add(1)
        grown = growing.goes_on(workers=2)
        yield Figure("Growing from one worker to two: the pause", growing.pause(alone, grown), "s", at_most=5)
        growing.worker(0)[0].kill()
        after = growing.goes_on(workers=1, after=grown)
        growing.stop()
        yield Figure("Rank 0's node lost: the pause", growing.pause(grown, after), "s", at_most=12)

        cluster.add(1)
        yield from _killed(cluster, job, 0)
        yield from _killed(cluster, job, 1)

        fed = _Run(cluster, job, "fed", "1")
        before, hosting = fed.goes_on(workers=1), cluster.hosting("MapBatches(Decode)")
        assert hosting is not None and not hosting[1].titled("RayTrainWorker")
        hosting[1].kill()
        fed.command.says("An actor's node is gone")
        after = fed.goes_on(workers=1, after=len(fed.lines) + 2 * _STEPS)  # more than the stream had ready
        yield Figure("The only CPU node lost: the pause", fed.pause(before, after), "s", at_most=45)
