"""The books of a run: its metrics, its skipped samples, its counts and its seconds.

Every rank keeps the counts, so all reach the same verdicts; only rank 0 writes.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from orchestrator.errors import JobError, RunError
from orchestrator.job import Job
from orchestrator.runfolder import Checkpoint, Journal, RunFolder
from orchestrator.runfolder.journal import Line, read_lines
from orchestrator.schedule import Skip, Step
from orchestrator.telemetry.clock import PHASES, Lap
from orchestrator.telemetry.progress import Progress
from orchestrator.training.agreement import Share
from orchestrator.training.loop import Trained
from orchestrator.training.team import Team

_SKIPS_ALWAYS_ALLOWED = 10
_SKIPS_SHOWN = 10
_MAX_OVERFLOWS_IN_A_ROW = 30
_STEP_PHASES = ("data_wait", "encode", "compute", "sync")
_WARMING_STEPS = 3


class Ledger:
    def __init__(
        self, job: Job, folder: RunFolder, checkpoint: Checkpoint | None, team: Team, send: Callable[[str, Any], None]
    ) -> None:
        self._job, self._folder, self._team, self._send = job, folder, team, send
        self.counts = Counter(checkpoint.counts if checkpoint else {})
        self.seconds = dict.fromkeys((*PHASES, "launch"), 0.0)
        self.waited = 0.0
        self.skipped: dict[str, str] = {}
        self._timed_steps = self._steady_samples = self._overflows = 0
        self._steady_seconds = self._rate = 0.0
        self._journals: list[Journal] = []
        if team.rank == 0:
            if checkpoint:
                self.skipped = {line["id"]: line["reason"] for line in read_lines(folder.skipped)}
            last = checkpoint.cursor.step if checkpoint else -1
            self._journals = [
                Journal(folder.metrics, lambda line: line["step"] <= last),
                Journal(folder.skipped, lambda line: checkpoint is not None),
            ]
        self._known_skips = len(self.skipped)

    @property
    def samples_per_second(self) -> float:
        """Over the steps after the first few, without validation and checkpoints."""
        return self._steady_samples / self._steady_seconds if self._steady_seconds else self._rate

    def count(self, share: Share, step: Step | None = None) -> None:
        """What is known as soon as a step is queued. Without a step, the share is the holdout's."""
        self.counts.update(images_encoded=share.images_encoded, captions_encoded=share.captions_encoded)
        if step:
            self.counts.update(samples=share.samples, micro_batches=share.micro_batches, graphed=share.graphed)
            self.counts.update(unreadable=share.unreadable, indexed=step.indexed, unindexed=len(step.skipped))
            if share.truncated and not self.counts["truncated"] and self._journals:
                self._send("say", "Some captions are too long for the model, and are cut. The summary counts them.")
            self.counts.update(truncated=share.truncated)
        self._skip([*(step.skipped if step else ()), *share.skipped])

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
        share = 1 - (1 - counts["unindexed"] / max(1, counts["indexed"])) * readable
        if len(self.skipped) <= _SKIPS_ALWAYS_ALLOWED or share <= limit:
            return None
        sample, reason = next(reversed(self.skipped.items()))
        return JobError(
            f"{share:.0%} of the samples so far could not be used ({sample}: {reason}), which is over data.max_skipped "
            f"({limit:g}). {self._folder.skipped} names them. Mend them or raise the limit, then run the same command."
        )

    def time(self, lap: Lap) -> Mapping[str, float]:
        seconds = lap.seconds()
        for phase, value in seconds.items():
            self.seconds[phase] += value
        return seconds

    def settle(self, trained: Trained, scaled: bool) -> Line:
        """A step's line. This waits for the device to finish that step, so it is called a step late."""
        seconds, step, samples = self.time(trained.lap), trained.step, trained.share.samples
        loss, norm = trained.result.tolist()
        took = sum(seconds[phase] for phase in (*_STEP_PHASES, "other"))
        self.waited, self._rate = seconds["data_wait"], samples / max(took, 1e-9)
        self._timed_steps += 1
        if self._timed_steps > _WARMING_STEPS:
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
            waited = self.waited if self._team.size == 1 else min(took, trained.share.waited)
            shown = loss if math.isfinite(loss) else None
            steps = self._job.train.steps
            progress = Progress(step.number, steps, step.progress, shown, samples, took, waited, step.last, seconds)
            self._send("step", progress)
        line: Line = {"step": step.number, "epoch": step.epoch, "loss": loss, "grad_norm": norm}
        line |= {
            "learning_rate": trained.rate,
            "workers": self._team.size,
            "images": samples,
            "seconds": round(took, 6),
        }
        line |= {f"{phase}_seconds": round(seconds[phase], 6) for phase in _STEP_PHASES}
        if self._job.train.log_samples:
            line["samples"] = [one for _, ids in trained.share.ids for one in ids]
        return line

    def write(self, line: Line) -> None:
        if self._journals:
            self._journals[0].add(line)

    def save(self) -> None:
        for journal in self._journals:
            journal.save()

    def close(self) -> None:
        for journal in self._journals:
            journal.close()
