"""The workers as a Ray Train worker group, seen from the driver."""

import tempfile
import threading
import uuid
from concurrent.futures import Future

import ray
import ray.train
from ray import cloudpickle
from ray.train.backend import Backend, BackendConfig
from ray.util.placement_group import placement_group_table

from orchestrator.cluster.event_queue import EventQueue
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.driver.train_worker import train_func
from orchestrator.events import ControllerStarted, Event
from orchestrator.ray_compat import core
from orchestrator.ray_compat import train as ray_train
from orchestrator.training.config import WorkerConfig

_ABORT_SECONDS = 3


class _SharedGpus(Backend):
    share_cuda_visible_devices = True  # NCCL's direct paths need each rank to see its neighbours' GPUs


class _Config(BackendConfig):
    backend_cls = _SharedGpus


class WorkerGroup:
    """One group of workers, of a fixed size, from its start to its end. It starts at once, in the background."""

    def __init__(self, config: WorkerConfig, plan: ScalingPlan) -> None:
        self.ended: Future[None] = Future()
        self.controller: ray.actor.ActorHandle | None = None
        """Ray Train's. The group cannot be ended before it is known."""
        cpus = plan.cpus_each or (0 if plan.gpus_each else 0.001)
        self._resources = {"CPU": cpus} | ({"GPU": plan.gpus_each} if plan.gpus_each else {})
        self._plan, self._queue, self._earlier = plan, EventQueue(), set(placement_group_table())
        threading.Thread(target=self._fit, args=(config, plan, self._queue), daemon=True, name="trainer").start()

    @property
    def unplaced(self) -> bool:
        return "PENDING" in self._placement_states().values()

    def poll(self, stop: bool) -> list[Event]:
        """The events since the last call. With `stop`, the workers stop after their step, with a checkpoint."""
        events = self._queue.take(stop)
        for event in events:
            if isinstance(event, ControllerStarted):
                self.controller = cloudpickle.loads(event.handle)
        return events

    def shutdown(self) -> None:
        """End the workers at once, and free what they reserved."""
        if self.controller and not self.ended.done():
            ray_train.abort(self.controller, _ABORT_SECONDS)
        if self.controller:  # one that waits for a dead node does not respond, and a pickled handle keeps any alive
            ray.kill(self.controller)
        for name in self._placement_states():  # also those of a controller that something else killed
            core.remove_placement_group_by_id(name)
        ray.kill(self._queue.actor)

    def _placement_states(self) -> dict[str, str]:
        cpus = [self._resources["CPU"]] * self._plan.workers
        return {
            name: table["state"]
            for name, table in placement_group_table().items()
            if name not in self._earlier and core.is_of_this_job(name) and table["state"] != "REMOVED"
            if [one.get("CPU", 0) for one in table["bundles"].values()] == cpus
        }

    def _fit(self, config: WorkerConfig, plan: ScalingPlan, queue: EventQueue) -> None:
        # Pickled, or the queue would spend seconds importing Ray Train, and the controller wait for it.
        announce = ray_train.OnControllerStart(lambda actor: queue.emit(ControllerStarted(cloudpickle.dumps(actor))))
        try:
            reference = ray.put(config)
            scaling = ray.train.ScalingConfig(
                num_workers=plan.workers,
                use_gpu=bool(plan.gpus_each),
                resources_per_worker=self._resources,
                accelerator_type=plan.accelerator_type,
                placement_strategy="PACK" if plan.gpus_each else "SPREAD",  # a CPU worker uses every core
                label_selector=plan.selector or None,
            )
            # The folder is for Ray Train's own notes; the run folder holds all that matters.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                run = ray.train.RunConfig(f"orchestrator-{uuid.uuid4().hex[:8]}", scratch, callbacks=[announce])
                configs = {"backend_config": _Config(), "scaling_config": scaling, "run_config": run}
                ray_train.Trainer(lambda: train_func(ray.get(reference), plan, queue), **configs).fit()
            self.ended.set_result(None)
        except BaseException as error:
            self.ended.set_exception(error)
