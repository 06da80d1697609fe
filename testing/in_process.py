"""The real launch, controller and worker, with a worker group in this process in place of Ray's."""

from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from unittest import mock

from orchestrator import JobError, Run, RunError
from orchestrator.errors import DataChanged
from orchestrator.events import Failed, StepFinished
from orchestrator.logs import shown_by
from orchestrator.telemetry.progress import Console
from orchestrator.training.distributed.context import DistributedContext


class Listener:
    """The worker's `EventSink`. It asks for a stop once `stop_after` steps were reported."""

    activity = None

    def __init__(self, stop_after=None):
        self.events, self.stop_after = [], stop_after
        self.messages, self.shown = [], []
        """What the worker logged, and all that the user would see."""

    def emit(self, event):
        self.events.append(event)

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def steps(self):
        return [event.progress.step for event in self.of(StepFinished)]

    @property
    def stop_requested(self):
        return self.stop_after is not None and any(step >= self.stop_after for step in self.steps)


def _work(config, listener, world):
    from orchestrator.cache.client import Cache
    from orchestrator.cache.manager import CacheManager
    from orchestrator.loading import local
    from orchestrator.models.catalog import quiet_libraries
    from orchestrator.training.worker import work

    quiet_libraries()
    stream = config.stream
    with shown_by(listener.messages.append, all_threads=True):
        cache = stream.cache and Cache(stream.cache, CacheManager(stream.cache))
        try:
            work(
                config, local.local_stream(stream, config.cursor, world.rank, world.size, cache), cache, world, listener
            )
        except (JobError, RunError) as error:
            listener.emit(Failed(error))


def _launch(job, listener, world, report):
    from orchestrator.cluster.capacity import ClusterSnapshot, Nodes
    from orchestrator.driver import controller, launch, monitor, prepare

    class WorkerGroup:
        """It has ended by the time that it is made. An exception that the worker did not explain is not retried."""

        def __init__(self, config, plan):
            groups.append(self)
            self.ended, self._first, failures = Future(), len(listener.events), len(listener.of(Failed))
            _work(world.broadcast(lambda: config), listener, world)
            if any(isinstance(event.error, DataChanged) for event in listener.of(Failed)[failures:]):
                groups.pop()  # the controller answers that itself
            self.ended.set_result(None)

        def poll(self, stop):
            return listener.events[self._first :]

        def shutdown(self):
            pass

    groups, console = [], Console(quiet=True)
    console.log = listener.shown.append
    resources = {"CPU": 64, "GPU": world.size if world.device.type == "cuda" else 0}
    cluster = ClusterSnapshot({"here": Nodes.of(1, resources)}, {"here": resources})
    with ExitStack() as stack:
        stack.callback(lambda: groups or world.broadcast(lambda: None))  # the other ranks wait for a config
        stack.enter_context(mock.patch.multiple(ClusterSnapshot, first=lambda: cluster, take=lambda *_: cluster))
        stack.enter_context(mock.patch.object(launch, "connected", nullcontext))
        stack.enter_context(mock.patch.object(controller.ray_data, "start_shared_actors"))
        stack.enter_context(mock.patch.object(monitor, "WorkerGroup", WorkerGroup))
        if not report:  # its charts take longer than a tiny run
            stack.enter_context(mock.patch.object(launch, "_write_report"))
        launch.launch(job, prepare.output_of(job, fresh=False), console, asked_to_stop=lambda: len(groups))


def train_here(job, listener=None, world=None, report=False):
    """As `orchestrator.train`. With several ranks, each calls this in a process of its own, and rank 0 launches."""
    listener, world = listener or Listener(), world or DistributedContext()
    earlier = len(listener.of(Failed))
    if world.rank == 0:
        _launch(job.replace({"resources.workers": world.size}) if world.size > 1 else job, listener, world, report)
    elif config := world.broadcast(lambda: None):
        _work(config, listener, world)
    for failed in listener.of(Failed)[earlier:]:
        if not isinstance(failed.error, DataChanged):
            raise failed.error
    world.gather("written")
    return Run(job.output)
