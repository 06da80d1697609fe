"""The books of a run: its metrics, its skipped samples, its counts and its seconds.

Every rank keeps the counts, so all reach the same verdicts; only rank 0 writes.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from orchestrator.errors import JobError, RunError
from orchestrator.job import Job
from orchestrator.runfolder import Checkpoint, Journal, RunFolder
from orchestrator.runfolder.journal import Line, read_lines
from orchestrator.schedule import Skip, Step
from orchestrator.sources.base import SKIPS_ALWAYS_ALLOWED
from orchestrator.telemetry import timings
from orchestrator.telemetry.gpu import Gpu
from orchestrator.telemetry.progress import Progress
from orchestrator.telemetry.summary import BUCKET
from orchestrator.telemetry.timer import StepTimes
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.distributed.step_stats import StepStats
from orchestrator.training.loop import StepResult
from orchestrator.training.trackers import Trackers

_SKIPS_SHOWN = 10
_MAX_OVERFLOWS_IN_A_ROW = 30
_STEP_PHASES = {
    "data_wait": ("data_wait", "copy"),
    "encode": ("encode",),
    "compute": ("compute", "update"),
    "sync": ("sync",),
}
_WARMING_STEPS = 3


class MetricsLogger:
    def __init__(
        self,
        job: Job,
        folder: RunFolder,
        checkpoint: Checkpoint | None,
        world: DistributedContext,
        send: Callable[[str, Any], None],
    ) -> None:
        self._job, self._folder, self._world, self._send = job, folder, world, send
        self.counts = Counter(checkpoint.counts if checkpoint else {})
        self.gpu = Gpu(world.device)
        self.trackers: Trackers | None = None
        self._unshared = Counter[str]()
        self._waited = 0.0
        self.skipped: dict[str, str] = {}
        self._timed_steps = self._steady_samples = self._overflows = 0
        self._steady_seconds = self._rate = 0.0
        self._journals: list[Journal] = []
        if world.rank == 0:
            if checkpoint:
                self.skipped = {line["id"]: line["reason"] for line in read_lines(folder.skipped)}
            last = checkpoint.cursor.step if checkpoint else -1
            self._journals = [
                Journal(folder.metrics, lambda line: line["step"] <= last),
                Journal(folder.skipped, lambda line: checkpoint is not None),
            ]
            self.trackers = Trackers(job, folder, max(0, last), lambda text: send("say", text))
        self._known_skips = len(self.skipped)

    @property
    def samples_per_second(self) -> float:
        """Over the steps after the first few, without validation, checkpoints and steps that capture or compile."""
        return self._steady_samples / self._steady_seconds if self._steady_seconds else self._rate

    def count(self, stats: StepStats, step: Step | None = None) -> None:
        """What is known as soon as a step is queued. Without a step, the share is the holdout's."""
        self.counts.update(images_encoded=stats.images_encoded, captions_encoded=stats.captions_encoded)
        if step:
            self.counts.update(samples=stats.samples, micro_batches=stats.micro_batches, graphed=stats.graphed)
            self.counts.update(unreadable=stats.unreadable, indexed=step.indexed, unindexed=len(step.skipped))
            if stats.truncated and not self.counts["truncated"] and self._journals:
                self._send("say", "Some captions are too long for the model, and are cut. The summary counts them.")
            self.counts.update(truncated=stats.truncated, filtered=stats.filtered + step.filtered)
            for (width, height), samples in step.buckets:
                self.counts[f"{BUCKET}{width}x{height}"] += samples
        self._skip([*(step.skipped if step else ()), *stats.skipped])

    def _skip(self, skips: Iterable[Skip]) -> None:
        for skip in skips if self._journals else ():
            if skip.id not in self.skipped:
                self.skipped[skip.id] = skip.reason
                self._journals[1].add(skip._asdict())
                if (new := len(self.skipped) - self._known_skips) <= _SKIPS_SHOWN:
                    self._send("say", f"Skipped {skip.id}: {skip.reason}")
                elif new == _SKIPS_SHOWN + 1:
                    self._send("say", f"More samples are skipped; {self._folder.skipped} names them all.")

    def too_many_skips(self) -> JobError | None:
        counts, limit = self.counts, self._job.data.max_skipped
        readable = counts["samples"] / max(1, counts["samples"] + counts["unreadable"]) if counts["unreadable"] else 1
        stats = 1 - (1 - counts["unindexed"] / max(1, counts["indexed"])) * readable
        if len(self.skipped) <= SKIPS_ALWAYS_ALLOWED or stats <= limit:
            return None
        sample, reason = next(reversed(self.skipped.items()))
        return JobError(
            f"{stats:.0%} of the samples so far could not be used ({sample}: {reason}), which is over data.max_skipped "
            f"({limit:g}). {self._folder.skipped} names them. Mend them or raise the limit, then run the same command."
        )

    def time(self, lap: StepTimes) -> dict[str, float]:
        seconds = lap.seconds()
        seconds["gpu_busy"] = self.gpu.utilisation * sum(seconds[name] for name in timings.ON_DUTY)
        self._unshared.update(seconds)
        return seconds

    def timings(self) -> list[float]:
        """This rank's, since it was last asked."""
        row, self._unshared = timings.row_of(self._unshared), Counter()
        return row

    def shared(self, table: np.ndarray, last: bool = False) -> None:
        """All ranks' timings."""
        if self._journals and table.any():
            self._send("usage", (table, last))
            self._waited = timings.RankTimings.of_step(table).cost("data_wait") if self._world.size > 1 else 0

    def settle(self, trained: StepResult, scaled: bool) -> Line:
        """A step's line. This waits for the device to finish that step, so it is called a step late."""
        seconds, step, samples = self.time(trained.lap), trained.step, trained.stats.samples
        loss, norm = trained.result.tolist()
        parts = {phase: sum(seconds[one] for one in joined) for phase, joined in _STEP_PHASES.items()}
        took = sum(parts.values()) + seconds["other"]
        self._rate = samples / max(took, 1e-9)
        self._timed_steps += 1
        if self._timed_steps > _WARMING_STEPS and not seconds["startup"]:
            self._steady_samples += samples
            self._steady_seconds += took

        self._overflows = 0 if math.isfinite(norm) or not samples else self._overflows + 1
        if self._overflows > (_MAX_OVERFLOWS_IN_A_ROW if scaled else 0):
            remedy = "set train.precision to bf16 or fp32" if scaled else "check the model's weights"
            raise RunError(
                f"The {'gradient' if math.isfinite(loss) else 'loss'} is not finite at step {step.number}. "
                f"Lower train.learning_rate, or {remedy}."
            )
        if self._journals:
            waited = parts["data_wait"] if self._world.size == 1 else min(took, self._waited)
            shown = loss if math.isfinite(loss) else None
            steps = self._job.train.steps
            progress = Progress(step.number, steps, step.progress, shown, samples, took, waited, step.last)
            self._send("step", progress)
        line: Line = {"step": step.number, "epoch": step.epoch, "loss": loss, "grad_norm": norm}
        line |= {
            "learning_rate": trained.rate,
            "workers": self._world.size,
            "actors": trained.stats.pools[0],
            "encoder_actors": trained.stats.pools[1],
            "time": round(time.time(), 3),
            "images": samples,
            "seconds": round(took, 6),
        }
        line |= {f"{phase}_seconds": round(part, 6) for phase, part in parts.items()}
        if self._job.train.log_samples:
            line["samples"] = [one for _, ids in trained.stats.ids for one in ids]
        return line

    def write(self, line: Line) -> None:
        if self.trackers:
            self._journals[0].add(line)
            self.trackers.log(line)

    def save(self) -> None:
        for journal in self._journals:
            journal.save()
        if self.trackers:
            self.trackers.save()

    def close(self) -> None:
        self.gpu.close()
        try:
            for journal in self._journals:
                journal.close()
        finally:
            if self.trackers:
                self.trackers.close()
