"""Switching on the fast paths that depend on how the run goes: compiling, overlapping and the number of threads."""

from collections.abc import Collection

import torch

from orchestrator.logs import log
from orchestrator.schedule import BucketKey, Buckets, Step
from orchestrator.training.callbacks import Callback, TrainState
from orchestrator.training.callbacks.checkpoints import Checkpointer
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.loop import StepResult
from orchestrator.training.speedups import precompiling
from orchestrator.training.speedups.compile_costs import RISKED_SHARE, Record
from orchestrator.training.speedups.compile_trial import CompileTrial, EncoderSubject
from orchestrator.training.speedups.compiled_pass import StepSubject
from orchestrator.training.speedups.fast_paths import FastPaths, Outlook

_CHECKING_PASSES = 5  # for each bucket: two to compare the compiled blocks, and three for its graph


class Speedups(Callback):
    def __init__(self, state: TrainState, checkpointer: Checkpointer) -> None:
        super().__init__(state)
        train, family, data, world = state.config.train, state.config.family, self.job.data, self.world
        self._checkpointer, self._compiling = checkpointer, {"compute": set[BucketKey](), "encode": set[BucketKey]()}
        self._met = set[tuple[tuple[int, int], str, BucketKey]]()
        """Those of `_compiling` that each rank has had a pass of, with the micro-batches in it."""
        self._can_compile = not (train.shard or family.eager_reason)
        sets = [Buckets(side, family.multiple, float(data.max_aspect)) for side in data.resolutions]
        counts = {1, *data.frame_counts}
        self._every = {one._replace(frames=count) for buckets in sets for one in buckets.sizes for count in counts}
        self._trial = CompileTrial(self._record("compute"), world, quiet=world.rank > 0)
        self._child: precompiling.Precompiler | None = None
        self._awaited: tuple[Outlook, StepSubject, float] | None = None
        """While any rank's child compiles: the outlook, the example and the run's remaining share when they began."""
        self._owes_cost = train.compile is True and self._can_compile and world.rank == 0
        cuda, has_room = world.device.type == "cuda", state.train_step.has_room_to_overlap
        self.fast_paths = FastPaths(train, cuda, world.size, has_room, world.cores)
        state.train_step.reducer.overlaps = self.fast_paths.overlaps
        vae = state.inputs.encoder.compiled  # it outlives a group of ranks
        vae.trial = None
        vae.choose(None)
        if train.compile is True and self._can_compile:
            self._compiling = {"compute": self._every, "encode": self._every}
            state.train_step.compiled.compile_for(self._every)
            vae.want(self._every if self._keeps_encoding else ())
            self._tell("Compiling the model. The first time, that can take minutes.")

    def compiles_in(self, step: Step) -> bool:
        """Whether any rank may. Ask once, before the step."""
        met = {
            (step.passes[position] if step.passes else (position % self.world.size, 1), phase, bucket)
            for phase, buckets in self._compiling.items()
            for position, (bucket, _) in enumerate(step.buckets if buckets else ())
            if bucket.without_references in buckets
        }
        new = met - self._met
        self._met |= new
        return bool(new)

    def on_step_end(self, result: StepResult) -> None:
        state, blocks = self.state, self.state.train_step.compiled.blocks
        if self._owes_cost and blocks.verified:
            self._owes_cost = False
            log.info(f"Compiling the model took {blocks.seconds:.0f} s.")
        if result.final:
            return
        if self._awaited:
            self._await_children(*self._awaited, result.step)
        if (outlook := self.fast_paths.after(result.step)) and self._can_compile:
            # Code for a single bucket is quicker to compile, and to run.
            buckets = self._every | set(outlook.buckets) if len(outlook.buckets) > 1 else set(outlook.buckets)
            if not self._compiling["compute"]:
                self._consider_model(outlook, buckets, result.step)
            elif self._trial.seconds:
                self._consider_more_buckets(outlook, buckets)
            if not self._compiling["encode"] and self._keeps_encoding:
                self._consider_vae(outlook, buckets)
        state.train_step.reducer.overlaps = self.fast_paths.overlaps
        if (trial := self.fast_paths.thread_trial) and trial.threads != torch.get_num_threads():
            torch.set_num_threads(trial.threads)

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = self._awaited = None

    @property
    def _keeps_encoding(self) -> bool:
        """With a VAE that can be compiled, which a video model's cannot."""
        cache = self.state.inputs.encoder.cache
        return not (self.state.config.family.frame_multiple or (cache and "latents" in cache.settings.writes))

    def _record(self, phase: str) -> Record:
        job, device = self.job, self.world.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        sizes = (job.data.resolutions, job.train.micro, self.state.train_step.precision.name, *job.data.frame_counts)
        return Record(phase, name, torch.__version__, job.model.model_dump_json(), sizes)

    def _consider_model(self, outlook: Outlook, buckets: Collection[BucketKey], step: Step) -> None:
        if not self._trial.is_worth_running(outlook.seconds["compute"], _checking(outlook, "compute")):
            return
        subject, is_capped = StepSubject(self.state.train_step, buckets), self.job.resources.gpu_memory_gb != "auto"
        memory = 0 if is_capped else precompiling.spare_memory(self.world.device)
        if self._trial.has_compiled_before() or self.world.totals([not memory])[0]:
            self._run_trial(outlook, subject, outlook.seconds["compute"])
            return
        self._begin("compute", buckets)
        self._tell("Compiling the model in the background.")
        with self.state.timer.during("startup"):
            self._child = subject.precompile(memory)
        self._awaited = (outlook, subject, 1 - step.progress)

    def _await_children(self, outlook: Outlook, subject: StepSubject, rest_then: float, step: Step) -> None:
        if not self.world.totals([self._child is not None and self._child.status is None])[0]:
            self.close()
            left = outlook.seconds["compute"] * (1 - step.progress) / rest_then
            if self._trial.is_worth_running(left, _checking(outlook, "compute")):
                self._run_trial(outlook, subject, left)
            else:
                self._tell("The run ends too soon to use the compiled model, which is kept for the next.")

    def _run_trial(self, outlook: Outlook, subject: StepSubject, left: float) -> None:
        self._begin("compute", subject.buckets)
        self._tell("Pausing to compile the model's blocks, as far as the rest of the run repays it.")
        with self.state.timer.during("startup"):
            self._trial.run(subject, left, _checking(outlook, "compute"))

    def _tell(self, message: str) -> None:
        if self.world.rank == 0:
            log.info(message)

    def _consider_more_buckets(self, outlook: Outlook, buckets: Collection[BucketKey]) -> None:
        """Where the run began with only one."""
        plain = sum(times for one, times in outlook.buckets.items() if one not in self._compiling["compute"])
        left = outlook.seconds["compute"] * plain / outlook.buckets.total()
        compiled = self.state.train_step.compiled
        if RISKED_SHARE * left > self._trial.seconds and not self.world.totals([compiled.blocks.failed])[0]:
            self._begin("compute", buckets)
            compiled.compile_for(buckets)

    def _consider_vae(self, outlook: Outlook, buckets: Collection[BucketKey]) -> None:
        """Ranks encode when their cache misses, so each makes this trial by itself."""
        left, checking, record = outlook.seconds["encode"], _checking(outlook, "encode"), self._record("encode")
        if CompileTrial(record, self.world).is_worth_running(left, checking):
            self._begin("encode", buckets)
            vae = self.state.inputs.encoder.compiled
            trial = CompileTrial(record, DistributedContext(self.world.device), quiet=self.world.rank > 0)
            vae.trial = lambda *example: trial.run(EncoderSubject(vae, *example), left, checking)
            vae.want(buckets)

    def _begin(self, phase: str, buckets: Collection[BucketKey]) -> None:
        self._compiling[phase] = set(buckets)
        self._met = {one for one in self._met if one[1] != phase}
        self._checkpointer.save()  # so that a compiler which ends the process costs no step
        with self.state.timer.during("checkpoint"):
            self._checkpointer.wait()
            self.world.totals([0])  # the other ranks wait for it too


def _checking(outlook: Outlook, phase: str) -> float:
    return _CHECKING_PASSES * len(outlook.buckets) * outlook.seconds[phase] / max(1, outlook.passes)
