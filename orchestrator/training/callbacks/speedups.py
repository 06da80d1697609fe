"""Switching on what `FastPaths` decides: compiling, the overlapped exchange and the number of threads."""

from collections.abc import Collection, Mapping

import torch

from orchestrator.logs import log
from orchestrator.schedule import BucketKey, Buckets, Step
from orchestrator.text import count
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.checkpoints import Checkpointer
from orchestrator.training.loop import StepResult
from orchestrator.training.speedups.fast_paths import FastPaths


class Speedups(Callback):
    def __init__(self, state: TrainState, checkpointer: Checkpointer) -> None:
        super().__init__(state)
        train, family, data, world = state.config.train, state.config.family, self.job.data, self.world
        self._checkpointer, self._compiling = checkpointer, set[tuple[str, BucketKey]]()
        self._met = set[tuple[int, str, BucketKey]]()
        """Those of `_compiling` that each rank has had a micro-batch of."""
        self._can_compile = not (train.shard or self.job.model.quantize != "none" or family.eager_reason)
        cuda, has_room = world.device.type == "cuda", state.train_step.has_room_to_overlap
        self.fast_paths = FastPaths(train, cuda, world.size, has_room, world.cores)
        state.train_step.reducer.overlaps = self.fast_paths.overlaps
        if train.compile is True and self._can_compile:
            sets = [Buckets(side, family.multiple, float(data.max_aspect)) for side in data.resolutions]
            every = {one for buckets in sets for one in buckets.sizes}
            self._compiling = {(phase, one) for phase in ("compute", "encode") for one in every}
            self._compile({"compute": every, "encode": every})

    def compiles_in(self, step: Step) -> bool:
        """Whether any rank does. Ask once, before the step."""
        met = {
            (position % self.world.size, phase, bucket)
            for position, (bucket, _) in enumerate(step.buckets if self._compiling else ())
            for phase in ("compute", "encode")
            if (phase, bucket) in self._compiling
        }
        new = met - self._met
        self._met |= new
        return bool(new)

    def on_step_end(self, result: StepResult) -> None:
        if result.final:
            return
        state, buckets = self.state, self.fast_paths.after(result.step)
        if buckets and self._can_compile:
            if new := {(phase, one) for phase, own in buckets.items() for one in own} - self._compiling:
                self._compiling |= new
                self._checkpointer.save()  # so that a compiler which ends the process costs no step
                with state.timer.during("checkpoint"):
                    self._checkpointer.wait()
                    self.world.totals([0])  # the other ranks wait for it too
            self._compile(buckets)
        state.train_step.reducer.overlaps = self.fast_paths.overlaps
        if (trial := self.fast_paths.thread_trial) and trial.threads != torch.get_num_threads():
            torch.set_num_threads(trial.threads)

    def _compile(self, buckets: Mapping[str, Collection[BucketKey]]) -> None:
        encoder = self.state.inputs.encoder
        if (new := self.state.train_step.compiled.compile_for(buckets["compute"])) and self.world.rank == 0:
            log.info(f"Compiling the model for up to {count(new, 'bucket')}. Each can take minutes.")
        if not (encoder.cache and "latents" in encoder.cache.settings.writes):  # or the VAE soon has nothing to do
            encoder.compiled.wanted.update(buckets["encode"])
