"""`train.callbacks`. Every rank has a copy of each and tells it the same, so that a survivor holds their state.

An error or a stop takes effect at `agree`. Until then each callback is told of the step, so all states are of one step.
"""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from orchestrator.errors import JobError, RunError
from orchestrator.job.code import Code
from orchestrator.logs import log
from orchestrator.models.sampling import Drawn, Frames, poster
from orchestrator.models.types import Tensors
from orchestrator.runfolder import early_stop
from orchestrator.runfolder.checkpoints import CALLBACK_TENSORS, CALLBACKS
from orchestrator.runfolder.early_stop import EarlyStop
from orchestrator.runfolder.metric_names import OF_THIS_RANK
from orchestrator.seeding import seed_for
from orchestrator.storage import Location
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.loop import StepResult
from orchestrator.training.own_code import calls, plain_state
from orchestrator.training.own_code.hooks import CallbackContext


@dataclass
class _Own:
    code: Code
    instance: Any = None
    stored: dict[str, Any] | None = None
    """Its entry in the newest checkpoint, or in the next."""
    tensors: Tensors = field(default_factory=dict)

    @property
    def name(self) -> str:
        return calls.short_name(self.code)


class UserCallbacks(Callback):
    """Without any, it waits for neither the device nor the other ranks."""

    def __init__(self, state: TrainState, metrics: MetricsLogger) -> None:
        super().__init__(state)
        self._metrics, self._own = metrics, [_Own(one) for one in self.job.train.callbacks if isinstance(one, Code)]
        self._modules = list(state.train_step.model.modules()) if self._own else []
        cursor = self._before = state.cursor
        self._epoch = cursor.epoch + bool(cursor.window or cursor.batch)
        self._validated: int | None = None
        """The last step whose validation they were told of."""
        self._failure: str | None = None
        self._has_news = self._has_ended = False
        self.stop: EarlyStop | None = None
        self.running: str | None = None
        """The one that is being called."""

    def has(self, hook: str) -> bool:
        return any(hasattr(one.instance, hook) for one in self._own)

    def on_train_begin(self) -> None:
        if not self._own:
            return
        try:
            self.stop = self.world.broadcast(self._standing_stop)
            self._metrics.restore_line()
        except JobError as error:
            self.state.shared_error = error
            raise
        for own in self._own:
            self._call(own, "__init__", partial(self._make, own))
        if not self._failure:
            self._restore()
        if not self._failure:
            self._tell("on_train_begin")
            self.writers()  # a state that cannot be stored shows now, and not at the first checkpoint
        self.agree()
        self.raise_failure()

    def on_step_end(self, result: StepResult) -> None:
        before, self._before, self._epoch = self._before, result.step.after, result.step.epoch
        for hook in ("on_step_end", *(["on_epoch_end"] if result.step.after.epoch > before.epoch else [])):
            if self.has(hook):
                self._metrics.open_line()  # which waits for the device, and raises if the step is not whole
                self._tell(hook)

    def on_validation_end(self, drawn: Sequence[Drawn]) -> None:
        if self._validated != self.state.cursor.step:  # one that a survivor left owed is made again
            self._validated = self.state.cursor.step
            images = tuple(poster(one).copy() for one in drawn if self._own)
            self._tell("on_validation_end", images=images, videos=Frames(drawn))

    def pass_over_validation(self) -> None:
        """That of this step. One that counts validations would otherwise stop the run at another step."""
        self._validated = self.state.cursor.step

    def on_checkpoint(self) -> None:
        self._tell("on_checkpoint", checkpoint=_for_user(self.folder.checkpoints.location(self.state.cursor.step)))

    def on_train_end(self, finished: bool) -> None:
        self._has_ended = True
        if finished and self.has("on_train_end"):
            self.world.totals([0])  # rank 0 has exported the model
            self._tell("on_train_end")
            self.agree()
            self.raise_failure()

    def agree(self) -> bool:
        """On all ranks. Returns whether the run ends at this step."""
        if not self._own:
            return False
        if self.world.totals([self._has_news])[0]:
            stops, failures = zip(*self.world.gather((self.stop, self._failure)), strict=True)
            self.stop, self._failure = next(filter(None, stops), None), next(filter(None, failures), None)
            self._has_news = False
            if self.world.rank == 0:
                self.record_stop()
        return bool(self.stop or self._failure)

    def record_stop(self) -> None:
        if self.stop and self.stop.step:
            with suppress(OSError, RunError):  # the checkpoint that follows says what is wrong with the folder
                self.stop.write(self.folder)

    def raise_failure(self) -> None:
        """After `agree`, and after the checkpoint."""
        step = self.state.cursor.step
        if self._failure:
            way_on = f" to carry on from step {step}" if step else ""
            remedy = f"Mend it, or take it out of train.callbacks, and run the same command{way_on}."
            self.state.shared_error = JobError(f"{self._failure} {remedy}")
        elif self.stop and not step:
            self.state.shared_error = JobError(f"{self.stop}, so there is no model. Have it stop only after a step.")
        else:
            return
        raise self.state.shared_error

    def writers(self) -> dict[str, Callable[[Path], None]]:
        """For a checkpoint of the latest step. No callback can keep it from being written."""
        for number, own in enumerate(self._own):
            if hasattr(own.instance, "state_dict"):
                self._call(own, "state_dict", partial(self._store, own, number))
        if not self._own:
            return {}
        states = [own.stored for own in self._own if own.stored]
        content = json.dumps({"validated": self._validated, "states": states}).encode()
        tensors = {key: one for own in self._own for key, one in own.tensors.items()}

        def write(path: Path) -> None:
            path.write_bytes(content)

        return {CALLBACKS: write} | ({CALLBACK_TENSORS: partial(save_file, tensors)} if tensors else {})

    def _standing_stop(self) -> EarlyStop | None:
        if not (stop := early_stop.standing(self.folder, self.job, self.state.cursor.step)):
            with suppress(OSError):  # it is of a step that the run has gone back from
                self.folder.stopped.remove()
        return stop

    def _make(self, own: _Own) -> None:
        target, loss = self.state.train_step.copies.of(own.code), self.state.train_step.own_loss
        own.instance = loss if target is type(loss) else target() if isinstance(target, type) else target

    def _store(self, own: _Own, number: int) -> None:
        tensors: Tensors = {}
        state = plain_state.encode(own.instance.state_dict(), tensors, str(number))
        own.stored = {"name": own.name, "digest": own.code.digest, "step": self.state.cursor.step, "state": state}
        own.tensors = tensors

    def _restore(self) -> None:
        """A state goes to the callback of its name. Among several of one name, the code decides, and then the order."""
        saved, checkpoint = self.folder.checkpoints, self.state.config.checkpoint
        if not (checkpoint and CALLBACKS in checkpoint.files):
            return
        with saved.file(checkpoint, CALLBACKS) as path:
            content = json.loads(path.read_bytes())
        tensors, entries, self._validated = {}, content["states"], content["validated"]
        if CALLBACK_TENSORS in checkpoint.files:
            with saved.file(checkpoint, CALLBACK_TENSORS) as path:
                tensors = load_file(path)
        for exactly in (True, False):
            for own in (one for one in self._own if hasattr(one.instance, "load_state_dict") and not one.stored):
                fits = (one for one in entries if one["digest"] == own.code.digest or not exactly)
                if entry := next((one for one in fits if one["name"] == own.name), None):
                    own.stored = entries.pop(entries.index(entry))
                    state = plain_state.decode(entry["state"], tensors)
                    self._call(own, "load_state_dict", partial(own.instance.load_state_dict, state))
                    if entry["step"] != checkpoint.cursor.step and self.world.rank == 0:
                        cause = (
                            f"The state of the callback {own.code} could not be saved at step {checkpoint.cursor.step}"
                        )
                        log.warning(f"{cause}, so it carries on from that of step {entry['step']}.")

    def _tell(self, hook: str, **more: Any) -> None:
        for own in self._own:
            if hasattr(own.instance, hook):
                context = replace(self._context(own), **more)
                self._call(own, hook, partial(getattr(own.instance, hook), context))
                if not all(module.training for module in self._modules):  # or dropout would stay off
                    self.state.train_step.model.train()

    def _context(self, own: _Own) -> CallbackContext:
        step, train = self.state.cursor.step, self.job.train
        at_the_end = step >= train.steps if train.steps else self.state.cursor.epoch >= (train.epochs or 0)

        def stop(reason: str) -> None:
            if not (self.stop or at_the_end or self._has_ended):
                self.stop = EarlyStop(step, str(own.code), reason, own.code.digest, (train.steps, train.epochs))
                self._has_news = True

        def add(values: dict[str, float]) -> None:
            if taken := next((name for name in values if name in self._metrics.scored), None):
                raise JobError(f"the name {taken} is that of one of validation.metrics, so choose another")
            self._metrics.add(values)

        metrics = {name: one for name, one in self._metrics.line.items() if name not in OF_THIS_RANK}
        model, loss = self.state.train_step.model, self.state.train_step.own_loss
        folder, world = _for_user(self.folder.location), self.world
        return CallbackContext(step, self._epoch, metrics, model, loss, folder, world.rank, world.size, add, stop)

    def _call(self, own: _Own, method: str, call: Callable[[], object]) -> None:
        step, self.running, began = self.state.cursor.step, own.code, time.perf_counter()
        place = f"in {method} at step {step}" + (f" on rank {self.world.rank}" if self.world.rank else "")
        try:
            with calls.calling(
                f"The callback {own.code}", place, seed_for(self.job.train.seed, own.name, method, step)
            ):
                call()
        except calls.OwnCodeFailed as error:
            self._failure, self._has_news = self._failure or str(error), True
        finally:
            self.running = None
            if self.state.timer.phase == "other":  # and not a part of the start or of a checkpoint
                self.state.timer.note({"callbacks": time.perf_counter() - began})


def _for_user(location: Location) -> Path | str:
    return Path(location.path) if location.is_local else location.uri
