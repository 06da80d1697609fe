"""How the process that has a folder shows that it is alive, and takes requests from other processes and machines.

In `.control/`, it rewrites `process.json` every few seconds. A request is a file that names the process which it is
for, so no later one acts on it. Nothing here touches a lock, and across machines only a changing file proves life.
"""

import getpass
import json
import os
import queue
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal, Self

import psutil
import pydantic

from orchestrator.errors import JobError, RunError
from orchestrator.logs import log
from orchestrator.runfolder import stored
from orchestrator.runfolder.lease import machine_id
from orchestrator.runfolder.stored import Damaged, JsonObject
from orchestrator.storage import Location
from orchestrator.text import redact

Action = Literal["checkpoint", "validate", "stop"]
FOLDER, _PROCESS = ".control", "process.json"
# On a disk, and in object storage, where each request is paid for.
POLL_SECONDS, BEAT_SECONDS = (0.2, 2.0), (2.0, 4.0)
SILENT_SECONDS = 20.0
"""Without a beat for so long, a process on another machine counts as dead."""
_TRUSTED_SECONDS = 60.0  # after its last beat, a pid proves no more: a notebook's process outlives its run
_LEAST_BEATS = 2.5
_ENDINGS = 3  # attempts, since a record that stays shows a live run
_READS = 3  # an object that is replaced between the requests for its size and its content comes cut off
_STORAGE_ERRORS = (OSError, JobError, RunError)


class Request(pydantic.BaseModel, defer_build=True):
    id: str = pydantic.Field(pattern=r"^[0-9a-f]+$")
    process: str
    action: Action
    sender: str
    """As `user@host`."""
    wants_answer: bool


class ProcessRecord(pydantic.BaseModel, defer_build=True):
    id: str
    host: str
    machine: str
    pid: int = pydantic.Field(gt=0, lt=1 << 31)
    started: float
    """In seconds since the machine booted. With the pid, it names one process."""
    folder: str
    """Tells the folder from a copy of it."""
    beats: int
    time: float
    state: JsonObject
    refusals: dict[str, str]
    error: str | None = None
    """What the process ended with, where no other file says so."""
    ended: bool = False
    """As good as no record, for storage that does not let it be removed."""


def _files(folder: Location) -> Location:
    return folder / FOLDER


def _identity(folder: Location) -> str:
    if not folder.is_local:
        return str(folder)
    status = os.stat(folder.path)
    return f"{status.st_dev}:{status.st_ino}"


def _started(process: psutil.Process) -> float:
    return float(process.create_time() - psutil.boot_time())


class ControlServer:
    """Enter it once the folder is claimed, and leave it after the last write. In between, only its thread waits."""

    def __init__(self, folder: Location | Callable[[], Location], state: Callable[[], JsonObject] = dict) -> None:
        """A function as `folder` follows one that moves. The thread calls `state` for what `status` is to show."""
        self._folder, self._state = folder, state
        self.refusals: dict[str, str] = {}
        """The actions that are not taken, each with the reason."""
        self.stop: Request | None = None
        """The first request to stop. It needs no answer, since its sender waits for the end."""
        self.error: str | None = None
        """If it is set, it stays in the folder."""
        self._id, self._seen, self._beats, self._started = uuid.uuid4().hex, set[str](), 0, _started(psutil.Process())
        self._requests, self._answers = queue.SimpleQueue[Request](), deque[tuple[Request, JsonObject]]()
        self._closed, self._beat_at = threading.Event(), 0.0
        self._thread = threading.Thread(target=self._serve, daemon=True, name="control")

    def __enter__(self) -> Self:
        with suppress(*_STORAGE_ERRORS):  # the thread tries again
            for entry in list(_files(self._location).walk()):
                if entry.path != _PROCESS:
                    (_files(self._location) / entry.path).remove()
            self._beat()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        for _attempt in range(_ENDINGS):
            with suppress(*_STORAGE_ERRORS):
                self._write_answers()
            with suppress(*_STORAGE_ERRORS):
                self._end()
                return

    def _end(self) -> None:
        if (record := ControlClient(self._location).read()) and record.id != self._id:
            return  # another process has taken the folder over
        if self.error:
            self._beat()
            return
        files = _files(self._location)
        try:
            self._beat(ended=True)
        finally:  # a full disk still lets it be removed
            if any(entry.path.startswith("answer-") for entry in files.walk()):
                (files / _PROCESS).remove()
            else:
                files.remove()

    def take(self) -> list[Request]:
        """The requests since the last call, other than to stop. It never waits."""
        return [self._requests.get() for _ in range(self._requests.qsize())]

    def answer(self, request: Request, result: JsonObject) -> None:
        """With the key `refusal`, the sender raises that text."""
        if request.wants_answer:
            self._answers.append((request, result))

    def publish(self) -> None:
        """Show the state without waiting for the next beat."""
        self._beat_at = 0.0

    @property
    def _location(self) -> Location:
        return replace(self._folder() if callable(self._folder) else self._folder, retry_seconds=0)

    def _serve(self) -> None:
        is_remote = not self._location.is_local
        while not self._closed.wait(POLL_SECONDS[is_remote]):
            with suppress(*_STORAGE_ERRORS):
                self._poll()
            with suppress(*_STORAGE_ERRORS):
                if time.monotonic() >= self._beat_at or self._answers:  # so that no status is older than an answer
                    self._beat()
                self._write_answers()

    def _beat(self, ended: bool = False) -> None:
        folder, self._beats = self._location, self._beats + 1
        self._beat_at = time.monotonic() + BEAT_SECONDS[not folder.is_local]
        record = {"id": self._id, "host": socket.gethostname(), "machine": machine_id(), "pid": os.getpid()}
        record |= {"started": self._started, "folder": _identity(folder), "beats": self._beats, "time": time.time()}
        told = {"state": self._state(), "refusals": self.refusals, "error": self.error and redact(self.error)}
        (_files(folder) / _PROCESS).write(json.dumps(record | told | {"ended": ended}).encode())

    def _poll(self) -> None:
        files = _files(self._location)
        for name in sorted({entry.path for entry in files.walk() if entry.path.startswith("request-")} - self._seen):
            with suppress(JobError):  # it is damaged, or only its owner can read it
                if content := stored.read_json(files / name, Request):
                    self._receive(stored.shaped(content, Request))
            self._seen.add(name)
            (files / name).remove()

    def _receive(self, request: Request) -> None:
        if request.process != self._id:
            return
        if reason := self.refusals.get(request.action):
            self.answer(request, {"refusal": reason})
        elif request.action == "stop":
            self.stop = self.stop or request
        else:
            self._requests.put(request)

    def _write_answers(self) -> None:
        while self._answers:
            request, result = self._answers[0]
            (_files(self._location) / f"answer-{request.id}.json").write(json.dumps(result).encode())
            self._answers.popleft()


class ControlClient:
    """Only `send` and `wait` write."""

    def __init__(self, folder: Location) -> None:
        self._folder, self._files = folder, _files(folder)
        self._pause = POLL_SECONDS[not folder.is_local] / 2

    def read(self) -> ProcessRecord | None:
        """Of a process that may have died since. None also if it is damaged, until a live one's next beat."""
        if self._folder.is_local:  # NFS remembers that a file was missing, until its folder is opened
            for folder in (self._folder, self._files):
                with suppress(OSError):
                    os.listdir(folder.path)
        for _ in range(_READS):
            with suppress(Damaged):
                content = stored.read_json(self._files / _PROCESS, ProcessRecord)
                record = stored.shaped(content, ProcessRecord) if content else None
                return None if record is None or record.ended else record
        return None

    def live(self) -> ProcessRecord | None:
        """Of the process that has the folder now. For one on another machine, this waits for a beat."""
        if (record := self.read()) is None or record.error:
            return None
        if (lives := self._lives_here(record)) is not None:
            return record if lives else None
        # The clocks only shorten the wait. One that is wrong still leaves time for two beats.
        beat, age = BEAT_SECONDS[not self._folder.is_local], time.time() - record.time
        deadline = time.monotonic() + max(SILENT_SECONDS - max(0.0, age), _LEAST_BEATS * beat)
        if age > 2 * beat:
            log.info(f"Checking whether the process last seen on {record.host} still has {self._folder}.")
        while time.monotonic() < deadline:
            time.sleep(self._pause)
            if (now := self.read()) != record:
                return None if now is None or now.error else now
        return None

    def _lives_here(self, record: ProcessRecord) -> bool | None:
        """None if this machine cannot tell. A process that cannot say so itself is marked as suspended."""
        if (record.host, record.machine) != (socket.gethostname(), machine_id()):
            return None
        if not psutil.pid_exists(record.pid):
            return False
        with suppress(psutil.Error, OSError):  # other users' processes may be hidden
            process = psutil.Process(record.pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            if abs(_started(process) - record.started) < 2 and _identity(self._folder) == record.folder:
                if process.status() == psutil.STATUS_STOPPED:
                    record.state["activity"] = "suspended, as by Ctrl-Z"
                    return True
                if time.time() - record.time < _TRUSTED_SECONDS:
                    return True
        return None

    def send(self, process: ProcessRecord, action: Action, wants_answer: bool) -> Request:
        if reason := process.refusals.get(action):
            raise JobError(reason)
        try:
            user = getpass.getuser()
        except (KeyError, OSError):  # a container's user may have no name
            user = str(os.getuid())
        sender, name = f"{user}@{socket.gethostname()}", f"{time.time_ns():x}{uuid.uuid4().hex[:8]}"
        request = Request(id=name, process=process.id, action=action, sender=sender, wants_answer=wants_answer)
        try:
            (self._files / f"request-{name}.json").write(request.model_dump_json().encode())
        except OSError as error:
            remedy = "Ask as a user who may write there, or signal the training process"
            raise JobError(f"Cannot write to {self._files}: {error.strerror or error}. {remedy}.") from None
        return request

    def wait(self, request: Request, waiting: Callable[[ProcessRecord], None] = lambda _: None) -> JsonObject | None:
        """The answer, or None once the process has ended without one. `waiting` is called at each look."""
        file, beats, changed_at = self._files / f"answer-{request.id}.json", None, time.monotonic()
        while True:
            record, lives = self.read(), False  # first, since the last answers are written before the record goes
            if record and record.id == request.process and not record.error:
                here = self._lives_here(record)
                if record.beats != beats or here:  # one that was suspended gets the time for its next beat
                    beats, changed_at = record.beats, time.monotonic()
                waiting(record)
                lives = time.monotonic() - changed_at < 3 * SILENT_SECONDS if here is None else here
            if (answer := stored.read_json(file)) is not None or not lives:
                break
            time.sleep(self._pause)
        with suppress(OSError):
            file.remove()
            (self._files / f"request-{request.id}.json").remove()
        if answer and "refusal" in answer:
            raise JobError(answer["refusal"])
        return answer
