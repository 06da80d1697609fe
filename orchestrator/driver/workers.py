"""A launch's workers, as the driver knows them. Each is in one group of ranks after another, until it is dismissed."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import ray

from orchestrator import events
from orchestrator.cluster.capacity import Bundle
from orchestrator.cluster.event_queue import EventQueue
from orchestrator.driver.train_worker import Start
from orchestrator.driver.worker_group import WorkerGroup, WorkerProcess
from orchestrator.stream.iterator import StreamIterator
from orchestrator.training.config import WorkerConfig


@dataclass(eq=False)
class Worker:
    process: WorkerProcess
    bundle: Bundle
    group: WorkerGroup
    replaces: bool
    """It takes the place of a worker that was lost."""
    began: float
    pid: int = 0
    ready: events.Ready | None = None
    survived: events.Survived | None = None
    ended: events.WorkerEnded | None = None
    silent_seconds: float = 0


class Workers:
    def __init__(self) -> None:
        self.queue = EventQueue()
        self.released: list[Bundle] = []
        """Of those that were dismissed. Ray takes a moment to free them."""
        self._living: dict[str, Worker] = {}
        self._polled_at = time.monotonic()

    def __iter__(self) -> Iterator[Worker]:
        """The oldest first."""
        return iter(list(self._living.values()))

    def __contains__(self, worker: Worker) -> bool:
        return worker.process.name in self._living

    @property
    def bundles(self) -> list[Bundle]:
        return [worker.bundle for worker in self]

    def start(self, start: Start, bundles: Sequence[Bundle], replaces: bool) -> None:
        if bundles:
            group = WorkerGroup(start, bundles, self.queue)
            for process, bundle in zip(group.processes, bundles, strict=True):
                self._living[process.name] = Worker(process, bundle, group, replaces, time.monotonic())

    def join(self, ranks: Sequence[Worker], config: WorkerConfig, iterators: Sequence[StreamIterator]) -> None:
        """All of them are ready."""
        assert ranks[0].ready is not None
        shared, address = ray.put((config, iterators)), ranks[0].ready.address
        on_node, before = Counter(worker.bundle.node for worker in ranks), Counter[str]()
        for rank, worker in enumerate(ranks):
            node, worker.ready = worker.bundle.node, None
            self.tell([worker], events.Join(shared, rank, len(ranks), before[node], on_node[node], address))
            before[node] += 1

    def tell(self, workers: Iterable[Worker], order: events.Order) -> None:
        for worker in filter(self.__contains__, workers):
            self.queue.send(worker.process.name, order)

    def dismiss(self, workers: Iterable[Worker]) -> None:
        """End them at once, and free what they reserved."""
        for worker in filter(self.__contains__, list(workers)):
            self._living.pop(worker.process.name).process.end()
            self.released.append(worker.bundle)
            if not any(other.group is worker.group for other in self):
                worker.group.end()

    def poll(self) -> Iterator[events.Event]:
        """The events since the last call, without those of dismissed workers, and those that `Worker` holds."""
        now, before = time.monotonic(), self._polled_at
        self._polled_at, failed = now, {group for group in {worker.group for worker in self} if group.has_failed}
        for worker in self:
            worker.silent_seconds += min(1, now - before)  # the whole machine may have been suspended
            if worker.group in failed:
                worker.ended = worker.ended or events.WorkerEnded(worker.process.name, "Ray Train gave it up.", "")
        for event in self.queue.take():
            if not isinstance(event, events.Report | events.WorkerEnded):
                yield event
            elif sender := self._living.get(event.worker):
                yield from self._note(sender, event)

    def _note(self, worker: Worker, news: events.Report | events.WorkerEnded) -> Iterator[events.Event]:
        if isinstance(news, events.WorkerEnded):
            worker.ended = news
            return
        worker.silent_seconds = 0
        for event in news.events:
            if isinstance(event, events.Ready):
                worker.ready, worker.survived, worker.pid = event, None, event.pid
            elif isinstance(event, events.Survived):
                worker.survived = event
            else:
                yield event
