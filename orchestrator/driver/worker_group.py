"""Starting and ending the processes of Ray Train workers, from the driver."""

import tempfile
import uuid
from collections.abc import Sequence

import psutil
import ray
import ray.train

from orchestrator.cluster.capacity import NODE_LABEL, Bundle
from orchestrator.cluster.event_queue import EventQueue
from orchestrator.driver.train_worker import Start, train_func
from orchestrator.events import WorkerEnded
from orchestrator.ray_compat import core
from orchestrator.ray_compat import train as ray_train


class WorkerProcess:
    """It starts in the background, once its node has the bundle free."""

    def __init__(self, bundle: Bundle) -> None:
        self._here = {NODE_LABEL: bundle.node}
        resources = {name: amount for name, amount in (("CPU", bundle.cpus), ("GPU", bundle.gpus)) if amount}
        # Ray takes no empty bundle.
        self._reservation = ray.util.placement_group([resources or {"memory": 1}], bundle_label_selector=[self._here])
        self.name, self.actor = ray_train.start_worker(self._reservation, bundle.cpus, bundle.gpus)
        self._asking: ray.ObjectRef | None = None

    @property
    def unplaced(self) -> bool:
        return bool(ray.util.placement_group_table(self._reservation)["state"] == "PENDING")

    def is_frozen(self, pid: int) -> bool:
        """Whether its node has found it stopped. The answer comes at a later call.

        Silence alone does not show it, since a library may hold the interpreter's lock while it writes a checkpoint.
        """
        if self._asking is None:
            ask = ray.remote(num_cpus=0, max_retries=0, label_selector=self._here)(_is_stopped)
            self._asking = ask.remote(pid)
        if not ray.wait([self._asking], timeout=0)[0]:
            return False
        answer, self._asking = self._asking, None
        try:
            return bool(ray.get(answer))
        except ray.exceptions.RayError:  # the process or its node is gone, which is reported anyway
            return False

    def end(self) -> None:
        ray.kill(self.actor)
        ray.util.remove_placement_group(self._reservation)


def _is_stopped(pid: int) -> bool:
    return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class WorkerGroup:
    """The workers that one Ray Train controller starts and watches. They need not train together."""

    def __init__(self, start: Start, bundles: Sequence[Bundle], queue: EventQueue) -> None:
        def report(worker: str, error: BaseException) -> None:
            queue.emit(WorkerEnded(worker, str(error).strip() or type(error).__name__, core.death_of(error)))

        self.processes, reference = [WorkerProcess(bundle) for bundle in bundles], ray.put(start)
        # The folder is for Ray Train's own notes; the run folder holds all that matters.
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        run = ray.train.RunConfig(f"orchestrator-{uuid.uuid4().hex[:8]}", self._scratch.name)
        actors = [process.actor for process in self.processes]
        self._trainer = ray_train.Trainer(lambda: train_func(reference, queue), actors, report, run_config=run)
        self._trainer.fit()

    @property
    def has_failed(self) -> bool:
        return bool(ray.wait([self._trainer.ended], timeout=0)[0])

    def end(self) -> None:
        """Once all of its processes have ended."""
        ray.kill(self._trainer.controller)
        self._scratch.cleanup()
