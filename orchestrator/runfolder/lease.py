"""One live run on an output in object storage, which has no locks.

A run rewrites a file of its own every few seconds. A newcomer writes its file first and then looks for others, so of
two that start together at least one sees the other. A file that stays the same is a dead run's. No clocks are compared.
"""

import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from orchestrator.errors import Outage
from orchestrator.logs import log
from orchestrator.runfolder.stored import JsonObject, parsed
from orchestrator.storage import Location

BEAT_SECONDS = 4.0
_MISSED_BEATS = 5


class Lease:
    def __init__(self, folder: Location) -> None:
        self._folder, self._name = folder, f"{uuid.uuid4().hex}.json"
        self._own = replace(folder / self._name, retry_seconds=0)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True, name="lease")
        self.lost = False
        """Another run took this one for dead, and has the output now."""

    def acquire(self) -> str | None:
        """Returns the host of the live run that has the output, if one has."""
        (self._folder / self._name).write(_record(0))
        self._thread.start()
        others = self._others()
        doubted = {name: record for name, record in others.items() if not _died_here(record)}
        if hosts := [record.get("host") for record in doubted.values()]:
            log.info(f"Checking whether the run last seen on {hosts[0]} is still alive.")
        deadline = time.monotonic() + _MISSED_BEATS * BEAT_SECONDS
        while doubted and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 4)
            now = self._others()
            doubted = {name: record for name, record in doubted.items() if name in now}
            if live := [record for name, record in doubted.items() if now[name] != record]:
                return str(live[0].get("host"))
        for name in others:
            (self._folder / name).remove()
        return None

    def release(self) -> None:
        self._released.set()
        if self._thread.is_alive():
            self._thread.join()
        with suppress(OSError, Outage):
            self._own.remove()

    def _others(self) -> dict[str, JsonObject]:
        found = {}
        for entry in self._folder.walk():
            if entry.path != self._name:
                with suppress(FileNotFoundError, ValueError):
                    found[entry.path] = parsed((self._folder / entry.path).read())
        return found

    def _beat(self) -> None:
        beats = 0
        while not self._released.wait(BEAT_SECONDS):
            with suppress(OSError, Outage):  # while storage is away, nobody else can take the output either
                if not self._own.exists():
                    self.lost = True
                    return
                self._own.write(_record(beats := beats + 1))


def machine_id() -> str:
    """The same for processes that can see each other's ids, which containers on one host cannot."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _record(beats: int) -> bytes:
    record = {"host": socket.gethostname(), "machine": machine_id(), "pid": os.getpid(), "beats": beats}
    return json.dumps(record).encode()


def _died_here(record: JsonObject) -> bool:
    same = (record.get("host"), record.get("machine")) == (socket.gethostname(), machine_id())
    return same and isinstance(pid := record.get("pid"), int) and not psutil.pid_exists(pid)
