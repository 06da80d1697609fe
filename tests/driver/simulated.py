"""The real controller, with workers that follow a script and a clock that only sleeping moves."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from orchestrator.cluster.capacity import ClusterSnapshot, Nodes
from orchestrator.driver import controller, monitor, prepare, rescue, scaler, workers
from orchestrator.events import Abort, Join, Leave, StepFinished, Stop, Survived, TrainingStarted, WorkerEnded
from orchestrator.runfolder.checkpoints import Checkpoints
from orchestrator.schedule import Cursor
from orchestrator.telemetry.progress import Console, Progress
from orchestrator.telemetry.summary import RunStats
from testing.in_process import READY, WithoutRay


class Simulated(WithoutRay):
    """Each group of ranks plays the next of `scenes`, which may be a generator that yields the seconds to wait.

    The group after the last scene finishes the run.
    """

    def __init__(self, scenes, **nodes):
        super().__init__(self._obey, None)
        self.nodes, self.leaving, self.unreachable, self.scenes = nodes, set(), set(), list(scenes)
        self.now, self.stop_level, self.load_seconds = 0.0, 0, 20
        self.stored, self.saved_by, self.groups, self.configs = [0], [], [], []
        self.steps, self.silent, self.deaf, self.joined_at = {}, set(), set(), []
        self._joining, self._later, self._survivors = [], [], set()

    def say(self, worker, *events):
        if any(isinstance(event, Survived) for event in events):  # it says so once in a group
            self._survivors.add(worker)
        super().say(worker, *events)

    def started(self, worker, start):
        self.play(self._load(worker, self.load_seconds * start.loads_first))

    def _load(self, worker, seconds):
        yield seconds
        self.say(worker, READY)

    def play(self, scene):
        if scene and (seconds := next(scene, None)) is not None:
            self._later.append((self.now + seconds, scene))

    def train(self, step, *ranks):
        """All reach this step, or only the `ranks`."""
        group = self.groups[-1]
        self.steps |= {group[rank]: step for rank in ranks or range(len(group))}
        self.say(group[0], TrainingStarted(), StepFinished(Progress(step, 10**6, step / 10**6, 1, 1, 1, 0, False)))

    def end(self, worker, error="The actor died.", death="the actor died."):
        self.deaf.add(worker)
        self.events.append(WorkerEnded(worker, error, death))

    def take(self):
        due, self._later = (
            [one for one in self._later if one[0] <= self.now],
            [one for one in self._later if one[0] > self.now],
        )
        for _, scene in due:
            self.play(scene)
        for worker in self.living.keys() - self.silent:
            self.say(worker)
        return super().take()

    @property
    def living(self):
        return {name: process for name, process in self.processes.items() if not process.end.called}

    @property
    def cluster(self):
        free = {name: {"CPU": node.cpus, "GPU": node.gpus} for name, node in self.nodes.items()}
        for node, cpus, gpus in (one.bundle for one in self.living.values() if one.bundle.node in free):
            free[node] = {"CPU": free[node]["CPU"] - cpus, "GPU": free[node]["GPU"] - gpus}
        return ClusterSnapshot(dict(self.nodes), free, self.leaving)

    @cluster.setter
    def cluster(self, _):
        pass

    def _obey(self, worker, order):
        if worker in self.deaf | self.silent:
            return
        match order:
            case Join(shared, rank, size):
                self._joining.append(worker)
                if rank == size - 1:
                    self._begin(shared[0])
            case Abort() if worker not in self._survivors:
                self.say(worker, Survived(self.steps[worker], "Another worker is lost."))
            case Stop() | Leave(saving=True):
                self.stored = sorted({*self.stored, self.steps.get(worker) or 0})
                self.saved_by += [worker] * isinstance(order, Leave)
                self.say(worker, READY)
            case Leave():
                self.say(worker, READY)

    def _begin(self, config):
        group, self._joining, self._survivors = self._joining, [], set()
        self.groups.append(group), self.configs.append(config), self.joined_at.append(self.now)
        self.steps |= dict.fromkeys(group, config.cursor.step)
        if self.scenes:
            self.play(self.scenes.pop(0)(self, *group))
        else:
            for worker in group:
                self.say(worker, RunStats(status="finished"), READY)

    def _restarted(self, config):
        checkpoint = SimpleNamespace(cursor=Cursor()._replace(step=self.stored[-1]), counts={})
        return replace(config, checkpoint=checkpoint, restarts=config.restarts + 1)

    def _sleep(self, seconds):
        self.now += seconds
        assert self.now < 2000, "the run hangs"

    def run(self, config, request):
        """Returns the run's status."""
        clock = SimpleNamespace(monotonic=lambda: self.now, sleep=self._sleep)

        def snapshot(_=(), without=()):
            cluster = self.cluster
            return replace(cluster, totals={name: one for name, one in cluster.totals.items() if name not in without})

        with self.patched(), ExitStack() as stack:
            for module in (monitor, rescue, scaler, workers):
                stack.enter_context(mock.patch.object(module, "time", clock))
            stack.enter_context(mock.patch.object(scaler, "unreachable_nodes", lambda: self.unreachable))
            stack.enter_context(mock.patch("orchestrator.driver.pools.time", clock))
            stack.enter_context(mock.patch.object(ClusterSnapshot, "take", snapshot))
            stack.enter_context(mock.patch.object(prepare, "restarted", self._restarted))
            stack.enter_context(mock.patch.object(Checkpoints, "steps", lambda _: self.stored))
            stack.enter_context(mock.patch.object(controller, "Live"))
            one = controller.Controller(config, request, (), Console(quiet=True), lambda: self.stop_level, 0)
            self.timings = one.timings
            one.run()
        return one.status


def node(cpus=4, gpus=1):
    return Nodes(1, cpus, gpus)
