"""The actor through which events reach the driver, and its orders the workers."""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from orchestrator import events
from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import this_node
from orchestrator.events import Event, Order, Report
from orchestrator.lazy import ray
from orchestrator.periodic import every

# The driver waits for these, or the process may not live for another moment.
_URGENT = (
    events.FastPathUse,
    events.FastPathFailed,
    events.RegularCheckpoint,
    events.TrainingStarted,
    events.Ready,
    events.Survived,
)


class _Events:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._orders = defaultdict[str, list[Order]](list)

    def put(self, event: Event) -> None:
        self._events.append(event)

    def take(self) -> list[Event]:
        taken, self._events = self._events, []
        return taken

    def send(self, worker: str, order: Order) -> None:
        self._orders[worker].append(order)

    def report(self, report: Report) -> list[Order]:
        self.put(report)
        return self._orders.pop(report.worker, [])


class EventQueue:
    """Made in the driver. It can be sent to any process."""

    def __init__(self) -> None:
        self.actor = side_actor(_Events, this_node()).remote()

    def emit(self, event: Event) -> None:
        ray.get(self.actor.put.remote(event))

    def take(self) -> list[Event]:
        return list(ray.get(self.actor.take.remote()))

    def send(self, worker: str, order: Order) -> None:
        """The worker gets it with the answer to its next report."""
        self.actor.send.remote(worker, order)

    def report(self, report: Report) -> list[Order]:
        return list(ray.get(self.actor.report.remote(report)))

    def close(self) -> None:
        ray.kill(self.actor)

    def polling(self, handle: Callable[[list[Event]], None]) -> AbstractContextManager[None]:
        """Inside, a thread calls `handle` twice a second, with the new events if there are any."""
        shut_down = threading.Event()  # for good: a Ray that is started later does not know this actor

        def poll() -> None:
            if not ray.is_initialized():
                shut_down.set()
            if not shut_down.is_set():
                handle(self.take())

        return every(0.5, poll, "polling")


class EventSender:
    """A worker's `EventSink`. A thread sends events a few times a second, so the loop never waits for the network."""

    def __init__(self, driver: EventQueue, worker: str) -> None:
        self.stop_requested = False
        self.activity: Callable[[], str] | None = None
        self._driver, self._worker, self._events = driver, worker, deque[Event]()
        self._orders, self._aborted, self._is_cut_off = queue.SimpleQueue[Order](), False, False
        self._abort: Callable[[], None] | None = None
        self._requests = deque[events.Serve]()
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="events")
        self._thread.start()

    def emit(self, event: Event) -> None:
        self._events.append(event)
        if isinstance(event, _URGENT):
            self._send()

    def take_requests(self) -> list[events.Serve]:
        return [self._requests.popleft() for _ in range(len(self._requests))]

    def next_order(self) -> Order | None:
        """Wait for a `Join` or a `Leave`. None once the driver is gone."""
        while self._send():
            with suppress(queue.Empty):
                return self._orders.get(timeout=0.1)
        return None

    @contextmanager
    def aborting(self, abort: Callable[[], None]) -> Iterator[None]:
        """Inside, any thread may call `abort` once the driver has said that a peer is lost."""
        with self._sending:
            self._abort = abort
            if self._aborted:
                abort()
        try:
            yield
        finally:
            self._abort = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(0.25)
            closed |= not self._send()

    def _send(self) -> bool:
        """Returns whether the driver is still there. One failure is final, as events or orders were lost with it."""
        with self._sending:  # so that events and orders keep their order
            if self._is_cut_off:
                return False
            new = [self._events.popleft() for _ in range(len(self._events))]
            if activity := self.activity:
                new.append(events.Activity(activity()))
            try:
                orders = self._driver.report(Report(self._worker, new))
            except ray.exceptions.RayError:
                self.stop_requested = self._is_cut_off = True
                return False
            for order in orders:
                self._follow(order)
        return True

    def _follow(self, order: Order) -> None:
        match order:
            case events.Stop():
                self.stop_requested = True
            case events.Serve():
                self._requests.append(order)
            case events.Abort():
                self._aborted = True
                if abort := self._abort:
                    abort()
            case events.Join():  # what came before was for an earlier group
                self.stop_requested = self._aborted = False
                self._requests.clear()
                self._orders.put(order)
            case _:
                self._orders.put(order)
