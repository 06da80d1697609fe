"""Checkpoints and the export. Training pauses only for a copy to the host's memory, and a thread writes that."""

import time
from concurrent.futures import Future, ThreadPoolExecutor

from safetensors import SafetensorError

from orchestrator.errors import RunError
from orchestrator.runfolder import Checkpoint
from orchestrator.runfolder.folder import stored_settings
from orchestrator.training import state_dict
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.loop import StepResult


class Checkpointer(Callback):
    def __init__(self, state: TrainState, metrics: MetricsLogger) -> None:
        super().__init__(state)
        self.metrics, self._thread = metrics, ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self.saved_step, self._saved_at = state.cursor.step, time.monotonic()
        cache, keep = state.inputs.encoder.cache, self.job.train.keep_checkpoints
        if cache and self.world.rank == 0 and self.folder.location.is_local:
            # A checkpoint has the weights and two moments; one more is written before the oldest goes, then the export.
            cache.manager.leave_room(state.train_step.flat_grads.nbytes * (3 * (keep + 1) + 2))

    @property
    def timed_out(self) -> bool:
        return time.monotonic() - self._saved_at > 60 * self.job.train.checkpoint_minutes

    @property
    def _snapshot_due(self) -> bool:
        every = self.job.train.snapshot_every
        return every is not None and self.state.cursor.step % every == 0

    def on_step_end(self, result: StepResult) -> None:
        if result.final:  # the last checkpoint is no part of any step
            self.metrics.flush()
            self.metrics.gather_timings()
        due = result.step.number % self.job.train.checkpoint_every == 0 or self._snapshot_due
        if due or result.final or result.stats.checkpoint:
            self.save()

    def on_train_end(self, finished: bool) -> None:
        self.wait()  # its copy and the export's would be in the host's memory together

    def save(self) -> None:
        self.metrics.flush()
        state, counts = self.state, dict(self.metrics.counts)
        if (self.world.rank == 0 or state.sharded) and state.cursor.step > self.saved_step and counts.get("samples"):
            with state.timer.during("checkpoint"):
                self.wait()
                scale, snapshot = state.train_step.scale.state(), self._snapshot_due
                listing = state.config.stream.listing.fingerprint
                checkpoint = Checkpoint(state.cursor, stored_settings(self.job), listing, counts, scale)
                writers = state_dict.writers(state.train_step, keep=self.world.rank == 0)
                data = self.metrics.ledger.writers() if self.metrics.ledger else {}

                def write() -> None:
                    self.metrics.save()  # so that the lines which lead up to the checkpoint are durable
                    if snapshot:  # first, or a kill between the two would leave a gap among the snapshots
                        weights = {file: one for file, one in writers.items() if file != state_dict.OPTIMIZER}
                        self.folder.snapshots.write(checkpoint, weights, keep=None)
                    self.folder.checkpoints.write(checkpoint, writers | data, self.job.train.keep_checkpoints)

                if self.world.rank == 0:
                    self._writing = self._thread.submit(write)
        self.saved_step, self._saved_at = state.cursor.step, time.monotonic()

    def raise_if_failed(self) -> None:
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        try:
            if writing:
                writing.result()
        except (OSError, SafetensorError) as error:
            remedy = "Make room, and run the same command again to carry on from the one before"
            raise RunError(f"A checkpoint could not be written ({error}). {remedy}.") from None


class Exporter(Callback):
    def on_train_end(self, finished: bool) -> None:
        step, first = self.state.train_step, self.world.rank == 0
        if not (finished and (first or self.state.sharded)):
            return
        weights = state_dict.on_host(step, step.ema.weights if step.ema else step.parameters, first)
        if first:
            with self.folder.new_model() as folder:
                step.model.method.export(weights, "diffusers", self.job.data.resolutions[0], folder)
