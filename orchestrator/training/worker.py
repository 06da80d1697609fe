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

from orchestrator.chance import seed_for
from orchestrator.errors import JobError, Outage, RunError
from orchestrator.first_use import COMPILE, GRAPHS, OVERLAP, FirstUse
from orchestrator.models import export, memory, pictures, trainee
from orchestrator.runfolder import Checkpoint
from orchestrator.runfolder.folder import stored_settings
from orchestrator.schedule import Bucket, Buckets, Step
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.encode import Encoder
from orchestrator.stream.turns import Turn
from orchestrator.telemetry.clock import Clock
from orchestrator.telemetry.summary import Tally
from orchestrator.text import count
from orchestrator.training import agreement, state
from orchestrator.training.agreement import Share
from orchestrator.training.assignment import Assignment, Line
from orchestrator.training.encoders import Encoders
from orchestrator.training.fast_paths import FastPaths
from orchestrator.training.feed import Feed
from orchestrator.training.ledger import Ledger
from orchestrator.training.loop import Trained, train_steps
from orchestrator.training.precision import Precision
from orchestrator.training.stepper import Stepper
from orchestrator.training.team import Team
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


def work(assignment: Assignment, turns: Iterable[Turn], cache: Cache | None, team: Team, line: Line) -> None:
    """Train to the end, or until asked to stop. Rank 0 sends a `tally` now and then, and however it ends.

    A fault that all ranks know of is sent as a `fault`. One that only this rank knows of is raised.
    """
    train, first_use = assignment.train, FirstUse(line.send, team.rank, team.synchronize)
    try:
        transfer = Transfer(team.device, train.pin_memory, first_use, partial(line.send, "say"))
        with closing(Feed(turns, assignment.family, train.seed, team.device, train.noise_offset, transfer)) as feed:
            worker = _Worker(assignment, cache, team, line, first_use)
            try:
                worker.run(feed)
            except (JobError, RunError) as fault:
                if fault is not worker.shared_fault:
                    raise
                # If any rank raised, Ray Train would kill rank 0 in the middle of its checkpoint.
                line.send("fault", fault)
    except RuntimeError as error:
        if not memory.ran_out(error) or first_use.open & {COMPILE, OVERLAP}:  # the run may fit without these
            raise
        model = assignment.job.model
        remedies = ["set train.gradient_checkpointing=true"] * (not train.gradient_checkpointing)
        remedies += [f"lower train.micro_batch_size from {train.micro}"] * (train.micro > 1)
        remedies += ["set train.overlap=false"] * (train.overlap is True)
        remedies += ["set model.quantize=nf4"] * (
            model.method == "lora" and model.quantize != "nf4" and not train.shard
        )
        remedies += ["set train.shard=true"] * (model.method == "full" and team.size > 1 and not train.shard)
        raise JobError(
            f"The GPU ran out of memory. To fit, {', or '.join([*remedies, 'lower data.resolution'])}."
        ) from None


class _Worker:
    def __init__(
        self, assignment: Assignment, cache: Cache | None, team: Team, line: Line, first_use: FirstUse
    ) -> None:
        self.assignment, self.team, self.line = assignment, team, line
        self.job, self.family, self.folder = job, family, folder = assignment.job, assignment.family, assignment.folder
        precision = Precision.choose(job.train.precision, team.device, family.survives_fp16)
        model = trainee.load(family, job.model, precision.dtype, seed_for(job.train.seed, "weights"))
        self.sharded, kind = job.train.shard and team.size > 1, Stepper
        if self.sharded:
            from orchestrator.training.sharding import ShardedStepper as kind
        self.stepper = kind(model, assignment.train, precision, team, lambda text: line.send("say", text))
        if assignment.checkpoint:
            state.restore(self.stepper, folder.checkpoints, assignment.checkpoint)
        self.encoder = Encoder(family, assignment.plan.precisions, team.device, cache, partial(line.send, "say"))
        self.stepper.first_use = self.encoder.first_use = first_use
        cuda = team.device.type == "cuda"
        self.fast = FastPaths(assignment.train, cuda, team.size, self.stepper.has_room_to_overlap, team.cores)
        self.stepper.exchanger.overlaps = self.fast.overlaps
        if assignment.train.compile is True:
            ladders = [Buckets(side, family.multiple, float(job.data.max_aspect)) for side in job.data.resolutions]
            buckets = {one for ladder in ladders for one in ladder.sizes}
            self._compile({"compute": buckets, "encode": buckets})
        self.encoders = Encoders(self.encoder, precision.dtype)
        if cache and team.rank == 0 and folder.location.is_local:
            # A checkpoint has the weights and two moments; one more is written before the oldest goes, then the export.
            cache.keeper.leave_room(self.stepper.sums.nbytes * (3 * (job.train.keep_checkpoints + 1) + 2))
        self.saver = state.Saver(self.stepper, folder, job.train.keep_checkpoints, writes=team.rank == 0)
        self.ledger = Ledger(job, folder, assignment.checkpoint, team, line.send)
        self.ledger.counts["restarts"] = assignment.restarts
        self.cursor = assignment.cursor
        self.saved_step, self.saved_at = self.cursor.step, time.monotonic()
        self.reported_at = -math.inf
        self.repaying: set[tuple[str, Bucket]] = set()
        self.unsettled: Trained | None = None
        self.shared_fault: JobError | RunError | None = None
        self.clock = Clock(cuda, "startup")
        if team.rank == 0:
            line.activity = lambda: _ACTIVITIES.get(self.clock.phase, "computing a step")
            line.send("started", time.time())

    def run(self, feed: Iterator[Turn]) -> None:
        tally = Tally()
        try:
            finished = self._train(feed)
            with self.clock.during("checkpoint"):
                if finished and (self.team.rank == 0 or self.sharded):
                    self.saver.wait()  # its copy and the export's would be in the host's memory together
                    self._export()
                self.saver.wait()
                self.encoder.flush()
            self.ledger.time(self.clock.lap())
            self.ledger.shared(self.team.table(self.ledger.timings()), last=True)
            tally.encoders_in_workers = self.team.totals([self.encoder.has_encoded])[0] > 0
            tally.status = "finished" if finished else "interrupted"
        finally:
            self._report(tally)
            try:
                if self.encoder.cache and self.team.rank == 0:
                    self.encoder.cache.keeper.close()
                self.saver.wait()
            finally:
                self.ledger.close()

    def _report(self, tally: Tally) -> None:
        stepper, ledger, self.reported_at = self.stepper, self.ledger, time.monotonic()
        if held := ledger.gpu.memory():
            self.line.send("memory", (self.team.rank, held))
        if self.team.rank == 0:
            tally.steps, tally.counts, tally.skipped = self.cursor.step, dict(ledger.counts), len(ledger.skipped)
            tally.samples_per_second, tally.precision = ledger.samples_per_second, stepper.precision.name
            fallback = self.assignment.fallbacks.get(GRAPHS)
            tally.eager_reason = stepper.graphs.eager_reason if stepper.graphs else fallback and fallback.reason
            tally.gradient_bytes, tally.compiled = stepper.exchanger.bytes, len(stepper.compiled.proven)
            way = "sharded" if self.sharded else "overlapped" if stepper.exchanger.overlaps else "plain"
            tally.exchange = way if self.team.size > 1 else None
            self.line.send("tally", tally)

    def _train(self, feed: Iterator[Turn]) -> bool:
        """Returns whether the schedule was trained to its end."""
        train, every = self.job.train, self.job.validation.every
        self.validator = Validator(self.job, self.family, self._held_out(feed), self.encoders, self.stepper, self.team)
        if self.cursor.step == 0 and (loss := self._validate()) is not None:
            self.ledger.write({"step": 0, "epoch": 0, "workers": self.team.size, "validation_loss": loss})

        steps = train_steps(feed, self._encode, self.stepper, self._agree, train, self.clock)
        while True:
            try:
                trained = next(steps, None)
            except (JobError, RunError) as fault:
                if fault is self.shared_fault or self.team.size == 1:  # all ranks are here, between two steps
                    self._settle()
                    self._checkpoint()
                raise
            if trained is None:
                return True
            self._settle()
            step, share = trained.step, trained.share
            self.unsettled, self.cursor = trained, step.after
            self.ledger.count(share, step)
            if time.monotonic() - self.reported_at > _SECONDS_BETWEEN_TALLIES:
                self._report(Tally(encoders_in_workers=self.encoder.has_encoded))
            if step.last or (every and step.number % every == 0):
                self._settle(validate=True)
            due = share.checkpoint or step.number % train.checkpoint_every == 0 or self._snapshot_due
            if step.last or share.stop:  # the last checkpoint is no part of any step
                self._settle()
                self.ledger.shared(self.team.table(self.ledger.timings()))
            if step.last or share.stop or due:
                self._settle()
                self._checkpoint()
            if step.last or share.stop:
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
            with self.clock.during("checkpoint"):
                self.saver.wait()
                self.team.totals([0])  # the other ranks wait for it too
        self._compile(buckets)
        self.stepper.exchanger.overlaps = self.fast.overlaps
        if (trial := self.fast.thread_trial) and trial.threads != torch.get_num_threads():
            torch.set_num_threads(trial.threads)

    def _compile(self, buckets: Mapping[str, Collection[Bucket]]) -> None:
        stepper, cache = self.stepper, self.encoder.cache
        if not buckets or not self._can_compile:
            return
        sizes = {self.family.latent_shape(height, width)[1:] for width, height in buckets["compute"]}
        if self.team.rank == 0 and not stepper.compiled.failed and (new := sizes - stepper.compiled.wanted):
            self.line.send("say", f"Compiling the model for up to {count(len(new), 'bucket')}. Each can take minutes.")
        stepper.compile_for(sizes)
        if not (cache and "latents" in cache.settings.writes):  # or the VAE soon has nothing left to do
            self.encoder.compiled.wanted.update((height, width) for width, height in buckets["encode"])

    @property
    def _can_compile(self) -> bool:
        return not (self.job.train.shard or self.job.model.quantize != "none" or self.family.eager_reason)

    @property
    def _snapshot_due(self) -> bool:
        every = self.job.train.snapshot_every
        return every is not None and self.cursor.step % every == 0

    def _encode(self, turn: Turn) -> dict[str, torch.Tensor]:
        return self.stepper.with_room(lambda: self.encoders(turn), recurring=True)

    def _held_out(self, feed: Iterator[Turn]) -> HeldOut:
        """Encoded once, and kept on the host."""
        batches, own = [], Share()
        for turn in feed:
            own.note(turn)
            if turn.batch and any(turn.batch.ids):
                on_device = replace(turn, inputs={name: one.to(self.team.device) for name, one in turn.inputs.items()})
                batches.append((turn.position, {name: one.cpu() for name, one in self.encoders(on_device).items()}))
            if turn.closes:
                break
        everyone = self._agree(own)
        if everyone.fault:
            raise everyone.fault
        self.ledger.count(everyone)
        return batches

    def _agree(self, own: Share) -> Share:
        own.stop = self.line.stop_requested
        own.note_encoded(self.encoder.encoded)
        self.encoder.encoded.clear()
        own.fault = own.fault or self.encoder.fault  # under fp16 it would pass for an overflow, step after step
        if self.team.rank == 0:
            own.checkpoint = time.monotonic() - self.saved_at > 60 * self.job.train.checkpoint_minutes
            own.fault = own.fault or self.ledger.too_many_skips()
            if self.saver.failed:
                self.saver.wait()
        everyone, timings = agreement.combined(self.team, own, self.ledger.timings(), self.job.train.log_samples)
        self.ledger.shared(timings)
        self.fast.note(timings)
        self.shared_fault = everyone.fault
        return everyone

    def _settle(self, validate: bool = False) -> None:
        trained, self.unsettled = self.unsettled, None
        if trained:
            try:
                line = self.ledger.settle(trained, self.stepper.scale.active)
            except RunError as fault:  # all ranks found the step not finite, and an encoder on one may know why
                with suppress(RunError):
                    self.encoder.flush()
                self.shared_fault = next(filter(None, self.team.gather(self.encoder.fault)), fault)
                raise self.shared_fault from None
            if validate and (loss := self._validate()) is not None:
                line["validation_loss"] = loss
            self.ledger.write(line)

    def _validate(self) -> float | None:
        with self.clock.during("validation"):
            loss, grid = self.validator.loss(), self.validator.grid(partial(self.line.send, "say"))
            if self.team.rank == 0:
                if loss is not None:
                    self.line.send("say", f"step {self.cursor.step}  validation loss {loss:.5f}")
                try:
                    if grid is not None:
                        self._save_grid(grid)
                except (OSError, Outage) as error:  # no picture is worth the steps since the last checkpoint
                    self.line.send("say", f"The sample grid could not be saved ({error}).")
        return loss

    def _save_grid(self, grid: Image.Image) -> None:
        if self.ledger.trackers:
            self.ledger.trackers.show(grid, self.cursor.step)
        self.folder.grid(self.cursor.step).write(pictures.png(grid))
        if self.cursor.step and (first := self.folder.grid(0)).exists():
            both = pictures.grid([Image.open(io.BytesIO(first.read())), grid], columns=1)
            zoom = max(1, 128 // self.job.data.resolutions[0])
            both = both.resize((both.width * zoom, both.height * zoom), Image.Resampling.NEAREST)
            (self.folder.samples / "before-after.png").write(pictures.png(both))

    def _checkpoint(self) -> None:
        if (
            (self.team.rank == 0 or self.sharded)
            and self.cursor.step > self.saved_step
            and self.ledger.counts["samples"]
        ):
            with self.clock.during("checkpoint"):
                checkpoint = Checkpoint(
                    self.cursor,
                    stored_settings(self.job),
                    self.assignment.listing,
                    dict(self.ledger.counts),
                    self.stepper.scale.state(),
                )
                self.saver.save(checkpoint, self.ledger.save, self._snapshot_due)
        self.saved_step, self.saved_at = self.cursor.step, time.monotonic()

    def _export(self) -> None:
        stepper, first = self.stepper, self.team.rank == 0
        weights = state.on_host(stepper, stepper.average.weights if stepper.average else stepper.parameters, first)
        if not first:
            return
        if not self.ledger.counts["samples"]:
            sample, reason = next(iter(self.ledger.skipped.items()))
            raise JobError(f"No sample could be used ({sample}: {reason}). {self.folder.skipped} lists every reason.")
        with self.folder.new_model() as folder:
            export.write(self.family, self.job.model, weights, "diffusers", self.job.data.resolutions[0], folder)
