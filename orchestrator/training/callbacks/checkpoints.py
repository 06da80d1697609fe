"""Checkpoints and the export. Training pauses only for a copy to the host's memory, and a thread writes that."""

import itertools
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace

from safetensors import SafetensorError

from orchestrator.errors import RunError
from orchestrator.events import RegularCheckpoint
from orchestrator.job.loss import digest_of
from orchestrator.logs import log
from orchestrator.models.types import Inputs
from orchestrator.runfolder import Checkpoint, Checkpoints, RunFolder, stored
from orchestrator.runfolder.card import write_card
from orchestrator.runfolder.checkpoints import OPTIMIZER, Writers
from orchestrator.runfolder.folder import stored_settings
from orchestrator.runfolder.listings import Listings
from orchestrator.runfolder.model import new_model
from orchestrator.runfolder.moves import FolderMoved
from orchestrator.runfolder.stored import Damaged
from orchestrator.seeding import seed_for
from orchestrator.training import state_dict
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.metrics import VALIDATION_OWED, MetricsLogger
from orchestrator.training.callbacks.users import UserCallbacks
from orchestrator.training.loop import StepResult

# For `train.checkpoint_minutes: auto`: the share of the time that checkpoints may cost, and the bounds in minutes.
_ALONE, _WITH_SURVIVORS = (0.02, 1, 15), (0.01, 5, 30)


def auto_minutes(cost_seconds: float, has_survivors: bool) -> float:
    share, shortest, longest = _WITH_SURVIVORS if has_survivors else _ALONE
    return min(max(cost_seconds / share / 60, shortest), longest)


class Checkpointer(Callback):
    def __init__(self, state: TrainState, metrics: MetricsLogger, users: UserCallbacks) -> None:
        super().__init__(state)
        self._users = users
        self.metrics, self._thread = metrics, ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self.saved_step, self._saved_at = state.cursor.step, time.monotonic()
        self._substitute: RunFolder | None = None
        self.durable_step = -1
        """Of the latest checkpoint that this rank wrote together with its lines."""
        self._costs, self._snapshot_written = deque[float](maxlen=3), threading.Event()
        self.folder.hold()
        # A substitute needs these, and by then they are gone.
        self._base = self._epoch_listing = self._refused = None
        if self.world.rank == 0 and self.folder.location.is_local:
            stream, self._base = state.config.stream, stored.read(self.folder.base)
            self._refused = stored.read(self.folder.refused)
            if stream.earlier:
                self._epoch_listing = Listings(self.folder.listing).read(stream.state.epoch_listing)
        cache, keep = state.inputs.encoder.cache, self.job.train.keep_checkpoints
        if cache and self.world.rank == 0 and self.folder.location.is_local:
            # A checkpoint has the weights and two moments; one more is written before the oldest goes, then the export.
            cache.manager.leave_room(state.train_step.flat_grads.nbytes * (3 * (keep + 1) + 2))

    @property
    def minutes(self) -> float:
        """Between two checkpoints. Until one has been measured, `auto` is its shortest."""
        if (minutes := self.job.train.checkpoint_minutes) != "auto":
            return minutes
        survives_a_node = self.state.has_survivors and self.world.spans_nodes
        return auto_minutes(statistics.median(self._costs.copy() or [0]), survives_a_node)

    @property
    def timed_out(self) -> bool:
        if self.job.train.checkpoint_minutes == "auto" and self._writing and not self._writing.done():
            return False
        return time.monotonic() - self._saved_at > 60 * self.minutes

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
            self.save(is_regular=due or bool(result.stats.checkpoint))
        if self._snapshot_due and self.state.has_survivors:  # one that had trained on could not make up for it
            with self.state.timer.during("checkpoint"):
                if self._writing:
                    self._snapshot_written.wait()
                self.world.totals([0])

    def on_train_end(self, finished: bool) -> None:
        self.wait()  # its copy and the export's would be in the host's memory together
        if moved := self.world.broadcast(self._moved):
            self.state.shared_error = moved
            self.save()
            raise moved

    def save(self, is_regular: bool = False) -> None:
        self.metrics.flush()
        state = self.state
        # The last one may have been deleted with the folder.
        unsaved = state.cursor.step > self.saved_step or isinstance(state.shared_error, FolderMoved)
        if (self.world.rank == 0 or state.sharded) and unsaved and self.metrics.counts["samples"]:
            with state.timer.during("checkpoint"):
                self.wait()
                began, checkpoint, snapshot = time.monotonic(), self._manifest(), self._snapshot_due
                writers = state_dict.writers(state.train_step)
                writers |= self.metrics.ledger.writers() | self._users.writers()
                if state.sharded:
                    self.world.receipt().confirm()

                def write() -> None:
                    try:
                        self._write(checkpoint, writers, snapshot)
                    except (OSError, SafetensorError):
                        if not self.folder.has_moved:
                            raise
                        self._write(checkpoint, writers, snapshot)  # it moved during the first attempt
                    finally:
                        self._snapshot_written.set()
                    self._costs.append(time.monotonic() - began)
                    if is_regular and self.world.rank == 0:
                        state.events.emit(RegularCheckpoint(checkpoint.cursor.step))

                self._snapshot_written.clear()
                self._writing = state_dict.submit(state.train_step, self._thread, write)
        self.saved_step, self._saved_at = state.cursor.step, time.monotonic()

    def save_alone(self, validation_owed: bool) -> bool:
        """Once no other rank writes. Returns whether this step, or a later one, has a whole checkpoint now."""
        folder, step = self.folder, self.state.cursor.step
        if folder.is_deleted or not self.metrics.counts["samples"]:
            return False
        self._users.record_stop()
        if step == self.state.config.cursor.step:
            return True
        # Rank 0 may have written this step's, or been a step ahead.
        if any(_whole(folder.checkpoints, one) for one in folder.checkpoints.steps() if one >= step):
            return True
        with suppress(OSError):  # the steps matter more than their lines
            self.metrics.journals.complete(folder, step)
        checkpoint = self._manifest()
        checkpoint.counts.update({VALIDATION_OWED: 1} if validation_owed else {})
        writers = state_dict.writers(self.state.train_step) | self.metrics.ledger.writers() | self._users.writers()
        with self._explaining():
            self._write(checkpoint, writers, self._snapshot_due)
        self.metrics.catch_up(step)
        return True

    def is_written(self) -> bool:
        """On all ranks: wait for the latest checkpoint. A failure is left for `reason_to_stop` to tell of."""
        with self.state.timer.during("checkpoint"):
            if self._writing and self.state.sharded:
                self.world.watch.wait_for_thread(self._writing)
            failed = bool(self._writing and self._writing.exception()) or self.folder.has_moved
            return not self.world.totals([failed])[0] and bool(self.metrics.counts["samples"])

    def _manifest(self) -> Checkpoint:
        state, settings = self.state, stored_settings(self.job)
        listing, scale = state.config.stream.listing.fingerprint, state.train_step.scale.state()
        digests = digest_of(self.job.train.loss) | (
            held_out.digest if (held_out := state.config.stream.held_out) else {}
        )
        return Checkpoint(state.cursor, settings, listing, {**self.metrics.counts, **digests}, scale)

    def _write(self, checkpoint: Checkpoint, writers: Writers, snapshot: bool) -> None:
        folder = self._destination()
        with suppress(OSError):  # the steps matter more than their lines, which wait for another attempt
            self.metrics.save()  # so that the lines which lead up to the checkpoint are durable
            self.durable_step = checkpoint.cursor.step
        if snapshot:  # first, or a kill between the two would leave a gap among the snapshots
            _add_snapshot(folder, checkpoint, {file: one for file, one in writers.items() if file != OPTIMIZER})
            self._snapshot_written.set()
        if not (folder.has_moved and _whole(folder.checkpoints, checkpoint.cursor.step)):
            folder.checkpoints.write(checkpoint, writers, self.job.train.keep_checkpoints)

    def _destination(self) -> RunFolder:
        """The run's folder, or once that is deleted, a new run beside it. Nothing is made anew at the old path."""
        if self.folder.is_deleted and self._substitute is None:
            given = self.folder.given
            substitute = RunFolder(replace(given, path=f"{given.path}-rescued")).free_sibling()
            with substitute.claimed():
                substitute.write_job(self.job)
                substitute.listing.write(self.state.config.stream.listing.to_bytes())
                if self._epoch_listing:
                    Listings(substitute.listing).add(self._epoch_listing, is_first=False)
                if self._refused:
                    substitute.refused.write(self._refused)
                if self._base:
                    substitute.base.write(self._base)
            self._substitute = substitute
        return self._substitute or self.folder

    def _moved(self) -> FolderMoved | None:
        if not self.folder.has_moved:
            return None
        place, step = self._destination(), self.state.cursor.step
        what = "deleted, or moved to another disk," if self._substitute else "moved"
        return FolderMoved(
            f"{self.folder.given} was {what} while the run trained, so it stopped. Step {step} is saved in "
            f"{place}. To carry on, run the same command with output={place}"
        )

    def reason_to_stop(self) -> RunError | None:
        """On rank 0. All ranks then stop together, with one more attempt at a checkpoint."""
        try:
            if self.folder.has_moved:
                with suppress(RunError):  # the attempt that follows tells whether the cause has passed
                    self.wait()
            elif self._writing and self._writing.done():
                self.wait()
            return self._moved()
        except RunError as error:
            return error

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            if self.state.sharded:
                self.world.watch.wait_for_thread(writing)
            with self._explaining():
                writing.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:  # a sharded worker that has lost a peer is ended, with its thread
            self._thread.shutdown(wait=not (self.state.sharded and self.world.watch.reason))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            raise
        except (OSError, SafetensorError) as error:
            remedy = "Make room or mend the cause, and run the same command again to carry on from the one before"
            raise RunError(f"A checkpoint could not be written in {self.folder} ({error}). {remedy}.") from None


def _whole(saved: Checkpoints, step: int) -> Checkpoint | None:
    try:
        return saved.verify(step)
    except Damaged:
        return None


def _add_snapshot(folder: RunFolder, checkpoint: Checkpoint, writers: Writers) -> None:
    """A whole one is never replaced, though a run that went back to an earlier checkpoint passes its step again."""
    step = checkpoint.cursor.step
    others = (Checkpoints(folder.location / f"snapshots-{number}") for number in itertools.count(2))
    for number, saved in enumerate(itertools.chain([folder.snapshots], others)):
        if not (earlier := _whole(saved, step)):
            saved.write(checkpoint, writers, keep=None)
            if number:
                log.warning(
                    f"{folder.snapshots.location(step)} was trained with other settings, before the run went back, and "
                    f"is kept. The new one is {saved.location(step)}. To use it with --step, swap the two folders."
                )
            return
        if _history(earlier) == _history(checkpoint):
            return  # the same steps again


def _history(checkpoint: Checkpoint) -> object:
    """No setting in minutes shapes the weights."""
    train = checkpoint.settings["train"]
    return {key: one for key, one in train.items() if not key.endswith("_minutes")}, checkpoint.cursor


class Exporter(Callback):
    def on_train_end(self, finished: bool) -> None:
        step, first = self.state.train_step, self.world.rank == 0
        if not (finished and (first or self.state.sharded)):
            return
        if self.state.sharded:
            self.world.receipt().confirm()
        step.model.method.seed = seed_for(self.job.train.seed, "weights")

        def write(weights: Inputs) -> None:
            with new_model(self.folder) as folder:
                step.model.method.export(weights, "diffusers", self.job.data.resolutions[0], folder)
                write_card(self.job, step.model.method, self.state.cursor.step, folder)

        state_dict.export(step, write)
