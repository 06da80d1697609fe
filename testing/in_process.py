"""The real launch, controller and worker, with a worker in this process in place of Ray Train's."""

import itertools
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

from orchestrator import JobError, Run, RunError
from orchestrator.driver import branching
from orchestrator.errors import DataChanged
from orchestrator.events import Failed, Join, Ready, Report, Serve, StepFinished
from orchestrator.logs import shown_by
from orchestrator.telemetry.progress import Console
from orchestrator.training.distributed.context import DistributedContext


class Listener:
    """The worker's `EventSink`. It asks for a stop once `stop_after` steps were reported.

    `requests` has the actions of `orchestrator control` that arrive during each step, of a run from step 0.
    """

    activity = None

    def __init__(self, stop_after=None, requests=None):
        self.events, self.stop_after = [], stop_after
        self._requests, self._steps = requests or {}, itertools.count()  # the held-out samples come first
        self.messages, self.shown = [], []
        """What the worker logged, and all that the user would see."""

    def emit(self, event):
        self.events.append(event)

    def take_requests(self):
        step = next(self._steps)
        return [Serve(f"{action}-{step}", action) for action in self._requests.get(step, ())]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def steps(self):
        return [event.progress.step for event in self.of(StepFinished)]

    @property
    def stop_requested(self):
        return self.stop_after is not None and any(step >= self.stop_after for step in self.steps)


READY = Ready(("", 0), 1)


class WithoutRay:
    """Stands in for Ray below the controller. `obey(worker, order)` plays the workers, which answer through `say`.

    A worker is ready as soon as it starts, unless `started` is replaced.
    """

    def __init__(self, obey, cluster):
        self.obey, self.cluster, self.emit = obey, cluster, None
        self.events, self.processes, self._names = [], {}, map(str, itertools.count())

    def started(self, worker, start):
        self.say(worker, READY)

    def say(self, worker, *events):
        self.events.append(Report(worker, events))

    def take(self):
        events, self.events = self.events, []
        return events

    def send(self, worker, order):
        self.obey(worker, order)

    def close(self):
        pass

    def _group(self, start, bundles, _):
        processes = [mock.Mock(unplaced=False, bundle=bundle) for bundle in bundles]
        for process in processes:
            process.name = next(self._names)
            self.processes[process.name] = process
            self.started(process.name, start)
        return mock.Mock(processes=processes, has_failed=False)

    @contextmanager
    def patched(self):
        from orchestrator.cluster.capacity import ClusterSnapshot
        from orchestrator.driver import scaler, workers

        stream = mock.Mock(return_value=[mock.Mock()])
        streams = {"open_stream": stream, "restart_stream": stream, "close_stream": mock.Mock()}
        shared = mock.Mock(put=lambda value: value)
        with (
            mock.patch.multiple(ClusterSnapshot, first=lambda: self.cluster, take=lambda *_: self.cluster),
            mock.patch.multiple(workers, EventQueue=lambda: self, WorkerGroup=self._group, ray=shared),
            mock.patch.multiple(scaler, this_node=str, unreachable_nodes=set, _SETTLING_SECONDS=0, **streams),
        ):
            yield self


def _work(config, listener, world, loaded=None):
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
            micro_steps = local.local_stream(stream, config.cursor, world.rank, world.size, cache)
            work(config, micro_steps, cache, world, listener, loaded)
        except (JobError, RunError) as error:
            listener.emit(Failed(error))


def _launch(job, output, listener, world, report, **options):
    from orchestrator.cluster.capacity import ClusterSnapshot, Nodes
    from orchestrator.driver import launch, prepare
    from orchestrator.training.worker import Loaded

    def obey(worker, order):
        """A group has ended once it is joined. An exception that the worker did not explain is not retried."""
        if isinstance(order, Join) and order.rank == 0:
            groups.append(config := order.shared[0])
            first, failures = len(listener.events), len(listener.of(Failed))
            _work(world.broadcast(lambda: config), listener, world, loaded)
            if any(isinstance(event.error, DataChanged) for event in listener.of(Failed)[failures:]):
                groups.pop()  # the controller answers that itself
            fake.say(worker, *listener.events[first:])
        fake.say(worker, READY)

    groups, console, loaded = [], Console(quiet=True), Loaded()
    console.log = listener.shown.append
    resources = {"CPU": 64, "GPU": world.size if world.device.type == "cuda" else 0}
    fake = WithoutRay(obey, ClusterSnapshot({"here": Nodes.of(1, resources)}, {"here": resources}))
    with ExitStack() as stack:
        stack.callback(lambda: groups or world.broadcast(lambda: None))  # the other ranks wait for a config
        stack.enter_context(fake.patched())
        stack.enter_context(mock.patch.object(launch, "connected", nullcontext))
        if not report:  # its charts take longer than a tiny run
            stack.enter_context(mock.patch.object(launch, "_write_report"))
            stack.enter_context(mock.patch.object(launch, "live_report", lambda *_: nullcontext()))
        folder = prepare.output_of(job.model_copy(update={"output": output}), fresh=False)
        launch.launch(job, folder, console, asked_to_stop=lambda: len(groups), **options)


def train_here(job, listener=None, world=None, report=False, origin=None, shared=None):
    """As `orchestrator.train`. With several ranks, each calls this in a process of its own, and rank 0 launches."""
    listener, world = listener or Listener(), world or DistributedContext()
    earlier = len(listener.of(Failed))
    output = str(branching.output_of(job, origin, fresh=False)) if origin else job.output
    if world.rank == 0:
        job = job.replace({"resources.workers": world.size}) if world.size > 1 else job
        _launch(job, output, listener, world, report, origin=origin, shared=shared)
    elif config := world.broadcast(lambda: None):
        _work(config, listener, world)
    for failed in listener.of(Failed)[earlier:]:
        if not isinstance(failed.error, DataChanged):
            raise failed.error
    world.gather("written")
    return Run(output)
