"""One rank's run, from loading the model to the export: the loop, and what happens between its steps."""

import io
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

import torch
from PIL import Image

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, Outage, RunError
from orchestrator.first_use import COMPILE, GRAPHS, OVERLAP, FirstUse
from orchestrator.loading.encode import Encoder
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models import export, memory, sampling, trainable
from orchestrator.runfolder import Checkpoint
from orchestrator.runfolder.folder import stored_settings
from orchestrator.schedule import BucketKey, Buckets, Step
from orchestrator.seeding import seed_for
from orchestrator.telemetry.summary import RunStats
from orchestrator.telemetry.timer import StepTimer
from orchestrator.text import count
from orchestrator.training import state
from orchestrator.training.config import EventSink, WorkerConfig
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.distributed import step_stats
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.distributed.step_stats import StepStats
from orchestrator.training.encoders import Encoders
from orchestrator.training.loop import StepResult, train_steps
from orchestrator.training.metrics import MetricsLogger
from orchestrator.training.precision import Precision
from orchestrator.training.speedups.fast_paths import FastPaths
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer
from orchestrator.training.validation import HeldOut, Validator

_SECONDS_BETWEEN_TALLIES = 2
_ACTIVITIES = {
    "startup": "waiting for the first window's index and images, or preparing a new bucket's step",
    "data_wait": "waiting for data from the CPU actors",
    "sync": "waiting for the other workers",
    "checkpoint": "writing a checkpoint or the model",
    "validation": "validating",
}


def work(
    config: WorkerConfig,
    micro_steps: Iterable[MicroStep],
    cache: Cache | None,
    world: DistributedContext,
    line: EventSink,
) -> None:
    """Train to the end, or until asked to stop. Rank 0 sends a `run_stats` now and then, and however it ends.

    A fault that all ranks know of is sent as a `error`. One that only this rank knows of is raised.
    """
    train, first_use = config.train, FirstUse(line.send, world.rank, world.synchronize)
    try:
        transfer = Transfer(world.device, train.pin_memory, first_use, partial(line.send, "say"))
        with closing(
            DevicePrefetcher(micro_steps, config.family, train.seed, world.device, train.noise_offset, transfer)
        ) as prefetcher:
            worker = _Worker(config, cache, world, line, first_use)
            try:
                worker.run(prefetcher)
            except (JobError, RunError) as error:
                if error is not worker.shared_error:
                    raise
                # If any rank raised, Ray Train would kill rank 0 in the middle of its checkpoint.
                line.send("fault", error)
    except RuntimeError as error:
        if not memory.ran_out(error) or first_use.open & {COMPILE, OVERLAP}:  # the run may fit without these
            raise
        model = config.job.model
        remedies = ["set train.gradient_checkpointing=true"] * (not train.gradient_checkpointing)
        remedies += [f"lower train.micro_batch_size from {train.micro}"] * (train.micro > 1)
        remedies += ["set train.overlap=false"] * (train.overlap is True)
        remedies += ["set model.quantize=nf4"] * (
            model.method == "lora" and model.quantize != "nf4" and not train.shard
        )
        remedies += ["set train.shard=true"] * (model.method == "full" and world.size > 1 and not train.shard)
        raise JobError(
            f"The GPU ran out of memory. To fit, {', or '.join([*remedies, 'lower data.resolution'])}."
        ) from None


class _Worker:
    def __init__(
        self, config: WorkerConfig, cache: Cache | None, world: DistributedContext, line: EventSink, first_use: FirstUse
    ) -> None:
        self.config, self.world, self.line = config, world, line
        self.job, self.family, self.folder = job, family, folder = config.job, config.family, config.folder
        precision = Precision.choose(job.train.precision, world.device, family.survives_fp16)
        model = trainable.load(family, job.model, precision.dtype, seed_for(job.train.seed, "weights"))
        self.sharded, kind = job.train.shard and world.size > 1, TrainStep
        if self.sharded:
            from orchestrator.training.distributed.sharding import ShardedTrainStep as kind
        self.train_step = kind(model, config.train, precision, world, lambda text: line.send("say", text))
        if config.checkpoint:
            state.restore(self.train_step, folder.checkpoints, config.checkpoint)
        self.encoder = Encoder(family, config.stream_config.precisions, world.device, cache, partial(line.send, "say"))
        self.train_step.first_use = self.encoder.first_use = first_use
        cuda = world.device.type == "cuda"
        self.fast = FastPaths(config.train, cuda, world.size, self.train_step.has_room_to_overlap, world.cores)
        self.train_step.reducer.overlaps = self.fast.overlaps
        if config.train.compile is True:
            ladders = [Buckets(side, family.multiple, float(job.data.max_aspect)) for side in job.data.resolutions]
            buckets = {one for ladder in ladders for one in ladder.sizes}
            self._compile({"compute": buckets, "encode": buckets})
        self.encoders = Encoders(self.encoder, precision.dtype)
        if cache and world.rank == 0 and folder.location.is_local:
            # A checkpoint has the weights and two moments; one more is written before the oldest goes, then the export.
            cache.manager.leave_room(self.train_step.flat_grads.nbytes * (3 * (job.train.keep_checkpoints + 1) + 2))
        self.saver = state.Checkpointer(self.train_step, folder, job.train.keep_checkpoints, writes=world.rank == 0)
        self.metrics = MetricsLogger(job, folder, config.checkpoint, world, line.send)
        self.metrics.counts["restarts"] = config.restarts
        self.cursor = config.cursor
        self.saved_step, self.saved_at = self.cursor.step, time.monotonic()
        self.reported_at = -math.inf
        self.repaying: set[tuple[str, BucketKey]] = set()
        self.unsettled: StepResult | None = None
        self.shared_error: JobError | RunError | None = None
        self.timer = StepTimer(cuda, "startup")
        if world.rank == 0:
            line.activity = lambda: _ACTIVITIES.get(self.timer.phase, "computing a step")
            line.send("started", time.time())

    def run(self, prefetcher: Iterator[MicroStep]) -> None:
        run_stats = RunStats()
        try:
            finished = self._train(prefetcher)
            with self.timer.during("checkpoint"):
                if finished and (self.world.rank == 0 or self.sharded):
                    self.saver.wait()  # its copy and the export's would be in the host's memory together
                    self._export()
                self.saver.wait()
                self.encoder.flush()
            self.metrics.time(self.timer.lap())
            self.metrics.shared(self.world.table(self.metrics.timings()), last=True)
            run_stats.encoders_in_workers = self.world.totals([self.encoder.has_encoded])[0] > 0
            run_stats.status = "finished" if finished else "interrupted"
        finally:
            self._report(run_stats)
            try:
                if self.encoder.cache and self.world.rank == 0:
                    self.encoder.cache.manager.close()
                self.saver.wait()
            finally:
                self.metrics.close()

    def _report(self, run_stats: RunStats) -> None:
        train_step, metrics, self.reported_at = self.train_step, self.metrics, time.monotonic()
        if held := metrics.gpu.memory():
            self.line.send("memory", (self.world.rank, held))
        if self.world.rank == 0:
            run_stats.steps, run_stats.counts, run_stats.skipped = (
                self.cursor.step,
                dict(metrics.counts),
                len(metrics.skipped),
            )
            run_stats.samples_per_second, run_stats.precision = metrics.samples_per_second, train_step.precision.name
            fallback = self.config.fallbacks.get(GRAPHS)
            run_stats.eager_reason = (
                train_step.graphs.eager_reason if train_step.graphs else fallback and fallback.reason
            )
            run_stats.gradient_bytes, run_stats.compiled = train_step.reducer.bytes, len(train_step.compiled.verified)
            way = "sharded" if self.sharded else "overlapped" if train_step.reducer.overlaps else "plain"
            run_stats.exchange = way if self.world.size > 1 else None
            self.line.send("tally", run_stats)

    def _train(self, prefetcher: Iterator[MicroStep]) -> bool:
        """Returns whether the schedule was trained to its end."""
        train, every = self.job.train, self.job.validation.every
        self.validator = Validator(
            self.job, self.family, self._held_out(prefetcher), self.encoders, self.train_step, self.world
        )
        if self.cursor.step == 0 and (loss := self._validate()) is not None:
            self.metrics.write({"step": 0, "epoch": 0, "workers": self.world.size, "validation_loss": loss})

        steps = train_steps(prefetcher, self._encode, self.train_step, self._agree, train, self.timer)
        while True:
            try:
                trained = next(steps, None)
            except (JobError, RunError) as error:
                if error is self.shared_error or self.world.size == 1:  # all ranks are here, between two steps
                    self._settle()
                    self._checkpoint()
                raise
            if trained is None:
                return True
            self._settle()
            step, stats = trained.step, trained.stats
            self.unsettled, self.cursor = trained, step.after
            self.metrics.count(stats, step)
            if time.monotonic() - self.reported_at > _SECONDS_BETWEEN_TALLIES:
                self._report(RunStats(encoders_in_workers=self.encoder.has_encoded))
            if step.last or (every and step.number % every == 0):
                self._settle(validate=True)
            due = stats.checkpoint or step.number % train.checkpoint_every == 0 or self._snapshot_due
            if step.last or stats.stop:  # the last checkpoint is no part of any step
                self._settle()
                self.metrics.shared(self.world.table(self.metrics.timings()))
            if step.last or stats.stop or due:
                self._settle()
                self._checkpoint()
            if step.last or stats.stop:
                return step.last
            self._take_fast_paths(step)

    def _take_fast_paths(self, step: Step) -> None:
        buckets = self.fast.after(step)
        buckets = buckets if self._can_compile else {}
        if new := {(phase, one) for phase, own in buckets.items() for one in own} - self.repaying:
            self.repaying |= new
            self._settle()
            self.line.send("compiling", (self.cursor.step, self.saved_step))
            self._checkpoint()  # so that a compiler which ends the process costs no step
            with self.timer.during("checkpoint"):
                self.saver.wait()
                self.world.totals([0])  # the other ranks wait for it too
        self._compile(buckets)
        self.train_step.reducer.overlaps = self.fast.overlaps
        if (trial := self.fast.thread_trial) and trial.threads != torch.get_num_threads():
            torch.set_num_threads(trial.threads)

    def _compile(self, buckets: Mapping[str, Collection[BucketKey]]) -> None:
        train_step, cache = self.train_step, self.encoder.cache
        if not buckets or not self._can_compile:
            return
        sizes = {self.family.latent_shape(height, width)[1:] for width, height in buckets["compute"]}
        if self.world.rank == 0 and not train_step.compiled.failed and (new := sizes - train_step.compiled.wanted):
            self.line.send("say", f"Compiling the model for up to {count(len(new), 'bucket')}. Each can take minutes.")
        train_step.compile_for(sizes)
        if not (cache and "latents" in cache.settings.writes):  # or the VAE soon has nothing left to do
            self.encoder.compiled.wanted.update((height, width) for width, height in buckets["encode"])

    @property
    def _can_compile(self) -> bool:
        return not (self.job.train.shard or self.job.model.quantize != "none" or self.family.eager_reason)

    @property
    def _snapshot_due(self) -> bool:
        every = self.job.train.snapshot_every
        return every is not None and self.cursor.step % every == 0

    def _encode(self, micro_step: MicroStep) -> dict[str, torch.Tensor]:
        return self.train_step.with_room(lambda: self.encoders(micro_step), recurring=True)

    def _held_out(self, prefetcher: Iterator[MicroStep]) -> HeldOut:
        """Encoded once, and kept on the host."""
        batches, own = [], StepStats()
        for micro_step in prefetcher:
            own.note(micro_step)
            if micro_step.batch and any(micro_step.batch.ids):
                on_device = replace(
                    micro_step, inputs={name: one.to(self.world.device) for name, one in micro_step.inputs.items()}
                )
                batches.append(
                    (micro_step.position, {name: one.cpu() for name, one in self.encoders(on_device).items()})
                )
            if micro_step.closes:
                break
        everyone = self._agree(own)
        if everyone.error:
            raise everyone.error
        self.metrics.count(everyone)
        return batches

    def _agree(self, own: StepStats) -> StepStats:
        own.stop = self.line.stop_requested
        own.note_encoded(self.encoder.encoded)
        self.encoder.encoded.clear()
        own.error = own.error or self.encoder.error  # under fp16 it would pass for an overflow, step after step
        if self.world.rank == 0:
            own.checkpoint = time.monotonic() - self.saved_at > 60 * self.job.train.checkpoint_minutes
            own.error = own.error or self.metrics.too_many_skips()
            if self.saver.failed:
                self.saver.wait()
        everyone, timings = step_stats.combined(self.world, own, self.metrics.timings(), self.job.train.log_samples)
        self.metrics.shared(timings)
        self.fast.note(timings)
        self.shared_error = everyone.error
        return everyone

    def _settle(self, validate: bool = False) -> None:
        trained, self.unsettled = self.unsettled, None
        if trained:
            try:
                line = self.metrics.settle(trained, self.train_step.scale.active)
            except RunError as error:  # all ranks found the step not finite, and an encoder on one may know why
                with suppress(RunError):
                    self.encoder.flush()
                self.shared_error = next(filter(None, self.world.gather(self.encoder.error)), error)
                raise self.shared_error from None
            if validate and (loss := self._validate()) is not None:
                line["validation_loss"] = loss
            self.metrics.write(line)

    def _validate(self) -> float | None:
        with self.timer.during("validation"):
            loss, grid = self.validator.loss(), self.validator.grid(partial(self.line.send, "say"))
            if self.world.rank == 0:
                if loss is not None:
                    self.line.send("say", f"step {self.cursor.step}  validation loss {loss:.5f}")
                try:
                    if grid is not None:
                        self._save_grid(grid)
                except (OSError, Outage) as error:  # no picture is worth the steps since the last checkpoint
                    self.line.send("say", f"The sample grid could not be saved ({error}).")
        return loss

    def _save_grid(self, grid: Image.Image) -> None:
        if self.metrics.trackers:
            self.metrics.trackers.show(grid, self.cursor.step)
        self.folder.grid(self.cursor.step).write(sampling.png(grid))
        if self.cursor.step and (first := self.folder.grid(0)).exists():
            both = sampling.grid([Image.open(io.BytesIO(first.read())), grid], columns=1)
            zoom = max(1, 128 // self.job.data.resolutions[0])
            both = both.resize((both.width * zoom, both.height * zoom), Image.Resampling.NEAREST)
            (self.folder.samples / "before-after.png").write(sampling.png(both))

    def _checkpoint(self) -> None:
        if (
            (self.world.rank == 0 or self.sharded)
            and self.cursor.step > self.saved_step
            and self.metrics.counts["samples"]
        ):
            with self.timer.during("checkpoint"):
                checkpoint = Checkpoint(
                    self.cursor,
                    stored_settings(self.job),
                    self.config.listing,
                    dict(self.metrics.counts),
                    self.train_step.scale.state(),
                )
                self.saver.save(checkpoint, self.metrics.save, self._snapshot_due)
        self.saved_step, self.saved_at = self.cursor.step, time.monotonic()

    def _export(self) -> None:
        train_step, first = self.train_step, self.world.rank == 0
        weights = state.on_host(train_step, train_step.ema.weights if train_step.ema else train_step.parameters, first)
        if not first:
            return
        if not self.metrics.counts["samples"]:
            sample, reason = next(iter(self.metrics.skipped.items()))
            raise JobError(f"No sample could be used ({sample}: {reason}). {self.folder.skipped} lists every reason.")
        with self.folder.new_model() as folder:
            export.write(self.family, self.job.model, weights, "diffusers", self.job.data.resolutions[0], folder)
