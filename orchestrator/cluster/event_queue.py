"""The actor through which events reach the driver, and a stop request the workers."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import this_node
from orchestrator.events import Activity, Event, FastPathFailed, FastPathUse
from orchestrator.lazy import ray


class _Events:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._stop = False

    def put(self, events: Sequence[Event]) -> bool:
        self._events += events
        return self._stop

    def take(self, stop: bool) -> list[Event]:
        self._stop |= stop
        events, self._events = self._events, []
        return events


class EventQueue:
    """Made in the driver. It can be sent to any process."""

    def __init__(self) -> None:
        self.actor = side_actor(_Events, this_node()).remote()

    def emit(self, event: Event) -> None:
        ray.get(self.actor.put.remote([event]))

    def take(self, stop: bool = False) -> list[Event]:
        return list(ray.get(self.actor.take.remote(stop)))

    @contextmanager
    def polling(self, handle: Callable[[list[Event]], None]) -> Iterator[None]:
        """Inside, a thread calls `handle` twice a second, with the new events if there are any."""

        def poll() -> None:
            while not ended.wait(0.5) and ray.is_initialized():
                handle(self.take())

        ended, thread = threading.Event(), threading.Thread(target=poll, daemon=True, name="polling")
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


class EventSender:
    """A worker's `EventSink`. A thread sends events a few times a second, so the loop never waits for the network."""

    def __init__(self, queue: EventQueue) -> None:
        self.stop_requested = False
        self.activity: Callable[[], str] | None = None
        self._queue, self._events = queue, deque[Event]()
        self._sending, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="events")
        self._thread.start()

    def emit(self, event: Event) -> None:
        self._events.append(event)
        if isinstance(event, FastPathUse | FastPathFailed):  # the process may not live for another moment
            self._send()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(0.25)
            closed |= not self._send()

    def _send(self) -> bool:
        """Returns whether the driver is still there."""
        with self._sending:  # so that events keep their order
            events = [self._events.popleft() for _ in range(len(self._events))]
            if self.activity:
                events.append(Activity(self.activity()))
            try:
                self.stop_requested = ray.get(self._queue.actor.put.remote(events))
            except ray.exceptions.RayError:
                self.stop_requested = True
                return False
        return True
