"""A run's metrics, its counts and its seconds.

Every rank keeps the counts, so all reach the same verdicts; only rank 0 writes.
"""

import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress

import numpy as np

from orchestrator.errors import RunError
from orchestrator.events import GpuMemory, GroupTimed, Measured, StepFinished, StepTimed
from orchestrator.first_use import GRAPHS
from orchestrator.logs import log
from orchestrator.models import experts
from orchestrator.runfolder.journal import Line, read_lines
from orchestrator.runfolder.metric_names import CONTINUED, latest, with_nan
from orchestrator.schedule import Step
from orchestrator.sources.captions import recoded_warning
from orchestrator.telemetry import timings
from orchestrator.telemetry.gpu import Gpu
from orchestrator.telemetry.progress import Progress
from orchestrator.telemetry.summary import BUCKET, RunStats
from orchestrator.telemetry.time_left import StepWork
from orchestrator.telemetry.timer import StepTimes
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.journals import Journals
from orchestrator.training.callbacks.samples import SampleLedger
from orchestrator.training.distributed.step_stats import StepStats
from orchestrator.training.loop import StepResult
from orchestrator.training.trackers import Trackers

VALIDATION_OWED = "validation_owed"
"""Among a checkpoint's counts, where a survivor could not tell that the step's validation was stored."""
_MAX_OVERFLOWS_IN_A_ROW = 30
_STEP_PHASES = {
    "data_wait": ("data_wait", "copy"),
    "encode": ("encode",),
    "compute": ("compute", "update"),
    "sync": ("sync",),
}
_WARMING_STEPS = 3
_TRACKERS_LAG_SECONDS = 5
_SECONDS_BETWEEN_REPORTS = 2


class MetricsLogger(Callback):
    def __init__(self, state: TrainState) -> None:
        super().__init__(state)
        checkpoint, folder, world = state.config.checkpoint, self.folder, self.world
        self._pending: StepResult | None = None
        self._uncounted: StepResult | None = None
        self._counted = state.cursor
        self._reported_at = -math.inf
        self.counts = Counter(checkpoint.counts if checkpoint else {})
        self.counts["restarts"] = state.config.restarts
        self.validation_owed = bool(self.counts.pop(VALIDATION_OWED, 0))
        self.gpu = Gpu(world.device)
        self.trackers: Trackers | None = None
        self._unsent_timings, self._own_timings = Counter[str](), Counter[str]()
        self._shared_timings = np.zeros((world.size, len(timings.COLUMNS)))
        self._shared, self._closed = timings.RankTimings(), False
        self._epoch = 0
        self.checkpoint_minutes: float | None = None
        self._timed_steps = self._steady_samples = self._overflows = 0
        self._steady_seconds = self._rate = 0.0
        self._latest: Line = {}
        self.line: Line = {}
        """The latest step's, once it has been opened."""
        self._is_open = False
        self.scored: set[str] = set()
        """The names that `validation.metrics` has given."""
        self._recoded = {line["file"] for line in read_lines(folder.not_utf8, world.rank > 0)} if checkpoint else set()
        self.journals = Journals(state.config, world.rank == 0, state.has_survivors)
        self.ledger = SampleLedger(state.config, self.counts, self.journals, quiet=world.rank > 0)
        if world.rank == 0:
            self.trackers = Trackers(self.job, folder, state.cursor.step)

    def on_step_end(self, result: StepResult) -> None:
        self._pending = self._uncounted = result
        if not self.world.queues:
            self.settle()
        if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self.report(RunStats(encoders_in_workers=self.state.inputs.encoder.has_encoded))

    def settle(self) -> None:
        """Count the latest step, once its exchange is known to have come through. If it did not, there is no step."""
        if result := self._uncounted:
            self._uncounted, pending, self._pending = None, self._pending, None
            reached, self.state.cursor = self.state.cursor, self._counted
            result.receipt.confirm()
            self.state.cursor = self._counted = reached
            self._pending = pending
            self.count(result.stats, result.step)

    def flush(self) -> None:
        """Write the latest step's line. This waits for the device to finish that step, so it is done a step late."""
        self.open_line()
        if self._is_open:
            self._is_open = False
            self._write(self.line)

    def open_line(self) -> None:
        """Make the latest step's `line`, which takes more values until the next `flush`."""
        if self._pending:
            self.line, self._is_open = self._take_line(), True

    def restore_line(self) -> None:
        """On all ranks: that of the step which they carry on from."""
        if step := self.state.cursor.step:

            def read() -> Line:
                return next((one for one in read_lines(self.folder.metrics, quiet=True) if one["step"] == step), {})

            self.line = with_nan(self.world.broadcast(read))

    def add(self, values: Mapping[str, float]) -> None:
        """To the latest step's metrics, also if its line is written."""
        step = self.state.cursor.step
        if values and not (step or self.line):
            self.line, self._is_open = {"step": 0, "epoch": 0, "workers": self.world.size}, True
        self.line = self.line | dict(values)
        if values and not self._is_open:
            self._write({"step": step, CONTINUED: True, **values})

    def _take_line(self) -> Line:
        self.settle()
        result, self._pending, encoder = self._pending, None, self.state.inputs.encoder
        assert result is not None
        try:
            return self._line_of(result)
        except RunError as error:  # all ranks found the step not finite, and an encoder on one may know why
            self.state.is_whole = False
            with suppress(RunError):
                encoder.flush()
            self.state.shared_error = next(filter(None, self.world.gather(encoder.error)), error)
            raise self.state.shared_error from None

    def report(self, stats: RunStats) -> None:
        state, step, self._reported_at = self.state, self.state.train_step, time.monotonic()
        if memory := self.gpu.memory():
            state.events.emit(GpuMemory(self.world.rank, memory))
        if self.world.rank == 0:
            stats.steps, stats.counts, stats.epoch = state.cursor.step, dict(self.counts), self._epoch
            # Over the steps after the first few, without validation, checkpoints and steps that capture or compile.
            seconds = self._steady_seconds
            stats.samples_per_second = self._steady_samples / seconds if seconds else self._rate
            fallback = state.config.fallbacks.get(GRAPHS)
            stats.eager_reason = step.graphs.eager_reason if step.graphs else fallback and fallback.reason
            stats.gradient_bytes, stats.compiled = step.reducer.bytes, step.compiled.shapes
            way = "sharded" if state.sharded else "overlapped" if step.reducer.overlaps else "plain"
            stats.exchange = way if self.world.size > 1 else None
            stats.checkpoint_minutes = self.checkpoint_minutes
            stats.precision, stats.attention_backend = step.precision.name, step.attention.chosen
            stats.gradient_checkpointing = step.placement.checkpointing
            stats.offloaded_blocks = step.placement.offload.count
            stats.encoders_offloaded = state.inputs.encoder.offloaded
            stats.peak_flops, stats.peak_source = state.flops.peak
            stats.learning_rate, stats.validation_loss = map(self._latest.get, ("learning_rate", "validation_loss"))
            state.events.emit(stats)

    def count(self, stats: StepStats, step: Step | None = None) -> None:
        """What is known as soon as a step is queued. Without a step, the stats are the holdout's."""
        self.counts.update(images_encoded=stats.images_encoded, captions_encoded=stats.captions_encoded)
        if step:
            self.counts.update(samples=stats.samples, micro_batches=stats.micro_batches, graphed=stats.graphed)
            self.counts.update(indexed=step.findings.indexed, unindexed=sum(skip.samples for skip in step.skipped))
            self.counts.update(step.findings.counted)
            self.counts.update(unreadable=stats.unreadable, empty_steps=not stats.samples)
            self._epoch = step.windows[-1][0] if step.windows else step.epoch - 1
            if stats.truncated and not self.counts["truncated"] and self.world.rank == 0:
                log.info("Some captions are too long for the model, and are cut. The summary counts them.")
            self.counts.update(truncated=stats.truncated, filtered=stats.filtered + step.findings.filtered)
            if self.state.config.stream.stages.refuses_late:
                self.counts.update(refused_rows=stats.filtered)
            for bucket, samples in step.buckets:
                self.counts[f"{BUCKET}{bucket}"] += samples
            if step.recoded:
                self._note_recoded(step.recoded, step.number)
        self.ledger.note(stats, step)

    def _note_recoded(self, files: Mapping[str, str], step: int) -> None:
        if not self._recoded and self.world.rank == 0:
            log.info(f"{recoded_warning(files)} {self.folder.not_utf8} lists them all.")
        for file in [file for file in files if file not in self._recoded]:
            self._recoded.add(file)
            self.journals.add("not_utf8", {"file": file, "caption": files[file]}, step)
        self.counts["not_utf8"] = len(self._recoded)

    def on_train_end(self, finished: bool) -> None:
        """The last check before the export."""
        if finished and (error := self.world.broadcast(self.ledger.verdict)):
            self.state.shared_error = error
            raise error

    def time(self, times: StepTimes) -> dict[str, float]:
        seconds = times.seconds()
        seconds["gpu_busy"] = self.gpu.utilisation * sum(seconds[name] for name in timings.ON_DUTY)
        self._unsent_timings.update(seconds)
        self._own_timings.update(seconds)
        return seconds

    def take_timings(self) -> list[float]:
        """This rank's, since it was last asked."""
        row, self._unsent_timings = timings.row_of(self._unsent_timings), Counter()
        return row

    def gather_timings(self, last: bool = False) -> None:
        self.emit_timings(self.world.table(self.take_timings()), last)

    def emit_timings(self, table: np.ndarray, last: bool = False) -> None:
        self._shared_timings += table
        if self.world.rank == 0 and table.any():
            self.state.events.emit(StepTimed(table, last))
            if self.world.size > 1:
                self._shared = timings.RankTimings.of_step(table)

    def emit_timings_alone(self) -> None:
        """The ranks never shared their last step's, so each is taken to have spent it as this one did."""
        unshared = timings.row_of(self._own_timings) - self._shared_timings[self.world.rank]
        self.state.events.emit(GroupTimed(self._shared_timings + unshared))

    def _line_of(self, result: StepResult) -> Line:
        seconds, step, samples = self.time(result.times), result.step, result.stats.samples
        scaled = self.state.train_step.scale.active
        loss, norm = result.result.tolist()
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
            remedy += f", or the loss {self.job.train.loss}" if ":" in self.job.train.loss else ""
            what = "gradient" if math.isfinite(loss) else "loss"
            raise RunError(
                f"The {what} is not finite at step {step.number}. Lower train.learning_rate, or {remedy}. If it stays "
                f"so, the newest checkpoint has diverged: move it out of {self.folder.location / 'checkpoints'}, and "
                "the same command goes back to the one before."
            )
        if self.world.rank == 0:
            waited = parts["data_wait"] if self.world.size == 1 else min(took, self._shared.cost("data_wait"))
            shown = loss if math.isfinite(loss) else None
            steps = self.job.train.steps
            at_peak = seconds["at_peak"] * samples / max(1, seconds["images"]) / self.world.size
            progress = Progress(step.number, steps, step.progress, shown, samples, took, waited, step.last, at_peak)
            self.state.events.emit(StepFinished(progress, self._work_of(result, seconds, took - waited)))
        line: Line = {"step": step.number, "epoch": step.epoch, "loss": loss, "grad_norm": norm}
        if expert := experts.of_step(self.state.config.family, self.job.train, step.number):
            line[f"{expert.name}_loss"] = loss
        line |= self.state.train_step.rates(result.rate) | {"workers": self.world.size}
        line |= {"actors": result.stats.pools[0], "encoder_actors": result.stats.pools[1]}
        line |= {"time": round(time.time(), 3), "images": samples, "seconds": round(took, 6)}
        line |= {f"{phase}_seconds": round(part, 6) for phase, part in parts.items()}
        if self.job.train.log_samples:
            line["samples"] = [one for _, ids in result.stats.ids for one in ids]
        return line

    def _work_of(self, result: StepResult, seconds: Mapping[str, float], busy: float) -> StepWork:
        """Among several ranks, another's misses show as this one's wait for it. Their timings come two steps late."""
        stats, shared = result.stats, self._shared
        encoding = seconds["encode"] if self.world.size == 1 else max(0.0, busy - shared.unloaded)
        is_typical = not (seconds["startup"] or seconds["resized"] or shared.total("startup"))
        return StepWork(
            result.step.epoch - 1,
            self.counts["samples"] - stats.samples,
            stats.images_encoded,
            stats.captions_encoded,
            encoding,
            seconds["validation"],
            seconds["checkpoint"],
            is_typical and (self.world.size == 1 or shared.steps > 0),
        )

    def _write(self, line: Line) -> None:
        self._latest |= line
        self.journals.add("metrics", line, line["step"])
        if self.trackers:
            self.trackers.log(line)
        if self.world.rank == 0 and (values := latest([line])):
            self.state.events.emit(Measured(line["step"], values))

    def save(self) -> None:
        self.journals.save()
        if self.trackers:
            self.trackers.save()

    def close(self) -> None:
        """It may be called again."""
        if not self._closed:
            self._closed = True
            self.gpu.close()
            trackers, self.trackers = self.trackers, None
            with closing(trackers) if trackers else nullcontext():
                self.journals.close()

    def catch_up(self, step: int) -> None:
        """With the lines that may have died with rank 0. The other trackers' servers got them as they came."""
        lines = [line for line in self.journals.recent("metrics") if line["step"] <= step]
        if lines and self.folder.location.is_local:  # it has all but the last, and replaying hides later sample grids
            since = lines[-2:][0].get("time", 0) - _TRACKERS_LAG_SECONDS
            lines = [line for line in lines if line.get("time", 0) >= since]
        if lines and self.world.rank > 0 and "tensorboard" in self.job.tracking.to:
            job = self.job.model_copy(update={"tracking": self.job.tracking.model_copy(update={"to": ["tensorboard"]})})
            time.sleep(1 - time.time() % 1)  # TensorBoard orders its files by the second in which each began
            with closing(Trackers(job, self.folder, max(0, lines[0]["step"] - 1))) as trackers:
                for line in lines:
                    trackers.log(line)
            time.sleep(1 - time.time() % 1)
