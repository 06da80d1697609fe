"""The line between the workers and the command that launched them."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray

from orchestrator.cluster.capacity import SIDE_ACTOR, ClusterSnapshot, described

Event = tuple[str, Any]
Emit = Callable[[str, Any], None]
"""Sends an event, by its kind and content, from any process."""
_SECONDS_BETWEEN_REMARKS = 60
_URGENT = ("first_use", "fallback")  # the process may not live for another moment


class EventQueue:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._stop = False

    def post(self, events: Sequence[Event]) -> bool:
        self._events += events
        return self._stop

    def collect(self, stop: bool) -> list[Event]:
        self._stop |= stop
        events, self._events = self._events, []
        return events


def open_event_queue() -> Any:
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(**SIDE_ACTOR, label_selector=here)(EventQueue).remote()


def messenger(event_queue: Any) -> Emit:
    def post(kind: str, content: Any) -> None:
        ray.get(event_queue.post.remote([(kind, content)]))

    return post


@contextmanager
def relayed(event_queue: Any, say: Callable[[str], None]) -> Iterator[None]:
    """Inside, what messengers say is said, and so is a long wait for data."""
    ended = threading.Event()

    def relay() -> None:
        last, remarked = False, 0.0
        while not last:
            last = ended.wait(0.5)
            for kind, content in ray.get(event_queue.collect.remote(False)):
                if kind == "say":
                    say(content)
                elif kind == "hungry" and content > remarked + _SECONDS_BETWEEN_REMARKS:
                    remarked, free = content, described(ClusterSnapshot.take().capacity().present)
                    say(f"No data for {remarked:.0f} s: waiting for the actors. The cluster has {free} free.")
                elif kind == "hungry":
                    remarked = min(remarked, content)

    thread = threading.Thread(target=relay, daemon=True, name="relay")
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class EventSender:
    """A worker's end. A thread carries events a few times a second, so the loop never waits for the network."""

    def __init__(self, event_queue: Any) -> None:
        self.stop_requested = False
        self.activity: Callable[[], str] | None = None
        self._event_queue = event_queue
        self._events: list[Event] = []
        self._lock, self._posting, self._closed = threading.Lock(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True, name="postman")
        self._thread.start()

    def send(self, kind: str, content: Any) -> None:
        with self._lock:
            self._events.append((kind, content))
        if kind in _URGENT:
            self._post()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        closed = False
        while not closed:
            closed = self._closed.wait(0.25)
            closed |= not self._post()

    def _post(self) -> bool:
        """Returns whether the command is still there."""
        with self._posting:  # so that events keep their order
            with self._lock:
                events, self._events = self._events, []
            if self.activity:
                events.append(("activity", self.activity()))
            try:
                self.stop_requested = ray.get(self._event_queue.post.remote(events))
            except ray.exceptions.RayError:
                self.stop_requested = True
                return False
        return True
