"""The process of a `Running`. It reads its job, then requests to stop, and writes events as JSON lines."""

import json
import os
import pickle
import signal
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.api.run import Run
from orchestrator.driver.launch import launch
from orchestrator.errors import JobError, RunError
from orchestrator.telemetry.progress import Console, Progress
from orchestrator.text import printable


class _Relay(Console):
    def __init__(self) -> None:
        super().__init__(quiet=True)
        self._pipe = os.fdopen(os.dup(1), "wb", buffering=0)
        os.dup2(2, 1)  # whatever a library prints stays out of the events

    def log(self, message: str) -> None:
        self.send("message", printable(message))

    def step(self, progress: Progress) -> None:
        super().step(progress)
        self.send("step", (progress, self.describe()))

    def measured(self, step: int, values: Mapping[str, float]) -> None:
        self.send("measured", (step, values))

    def send(self, kind: str, content: object) -> None:
        with suppress(OSError):  # the notebook is gone
            self._pipe.write(json.dumps([kind, content]).encode() + b"\n")


def main() -> None:
    relay, requests, stops = _Relay(), os.fdopen(os.dup(0), "rb"), list[bytes]()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    (job, folder), options = pickle.load(requests), pickle.load(requests)

    prepared = threading.Event()

    def read_stops() -> None:
        while (stop := requests.read(1)) or not stops:  # the end of the notebook counts as one too
            stops.append(stop)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)

    def interrupt(*_: object) -> None:
        """Listing data and fetching a model can take long, and look at no requests."""
        if not prepared.is_set():
            prepared.set()
            raise KeyboardInterrupt

    signal.signal(signal.SIGUSR1, interrupt)
    try:
        threading.Thread(target=read_stops, daemon=True, name="stops").start()
        launch(job, folder, relay, lambda: len(stops), prepared.set, **options)
        relay.send("status", Run(folder.location.uri).summary["status"])
    except KeyboardInterrupt:
        relay.send("status", "interrupted")
    except (JobError, RunError) as error:
        prepared.set()
        relay.send("JobError" if isinstance(error, JobError) else "RunError", str(error))
    sys.stderr.flush()
    os._exit(0)  # the reading thread holds a lock that an orderly exit would wait for


if __name__ == "__main__":
    main()
