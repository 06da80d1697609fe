"""A path or URI, with retried operations on it."""

import errno
import functools
import io
import os
import random
import re
import resource
import shutil
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import parse_qsl, quote

import tenacity

from orchestrator.errors import ExplainedError, JobError, Outage
from orchestrator.storage import uploads
from orchestrator.storage.backend import Backend, Disk, Entry, Opened, Transient
from orchestrator.storage.seekable import Seekable
from orchestrator.text import redact

T = TypeVar("T")
_URI = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://(.*)", re.DOTALL)
_SCHEMES = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hf": "hf", "http": "http", "https": "https"}
_BLOCK_BYTES = 8 << 20
_BACK_OFF = tenacity.wait_exponential(multiplier=0.1, max=5)
_JITTER = random.SystemRandom()  # a user's stage in another thread may be drawing from the global generator
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)  # network mounts fail like this
_NO_HANDLES = (errno.EMFILE, errno.ENFILE)
_SECONDS_WITHOUT_HANDLES = 3  # other threads close theirs within moments, or never

_connecting = threading.Lock()


def is_uri(text: str) -> bool:
    return _URI.match(text) is not None


@dataclass(frozen=True)
class Location:
    """A file or folder. `location / name` takes the name as it is, with any `%`, `#` or `?` in it."""

    scheme: str
    path: str = field(repr=False)
    query: str = field(default="", repr=False)
    retry_seconds: float = field(default=120, compare=False)
    """Seconds for which a failing request is retried, from its first failure, before it counts as an `Outage`."""

    @staticmethod
    def parse(written: str | os.PathLike[str], retry_seconds: float = 120) -> "Location":
        written = os.fspath(written)
        match = _URI.match(written)
        if not match or match[1].lower() == "file":
            absolute = os.path.abspath(os.path.expanduser(match[2] if match else written))
            return Location("", uploads.portable(absolute), "", retry_seconds)
        if (scheme := _SCHEMES.get(match[1].lower())) is None:
            raise JobError(
                f"{match[1]}:// is not a known kind of storage. Use a path, s3://, gs://, hf:// or https://."
            )
        path, _, query = match[2].partition("?")
        if scheme.startswith("http"):
            return Location(scheme, path, query, retry_seconds)
        if "=" not in query:  # a wildcard or part of a name, not options
            path, query = match[2], ""
        if scheme != "hf" and re.match(r"[^/]*[:@]", path):
            raise JobError(
                f"An {scheme}:// path must start with the bucket. Give credentials through the environment, "
                "and a server of your own through AWS_ENDPOINT_URL."
            )
        return Location(scheme, path.rstrip("/"), query, retry_seconds)

    def __truediv__(self, name: str) -> "Location":
        if not name:
            return self
        return replace(self, path=f"{self.path.rstrip('/')}/{quote(name) if self.is_web else name}")

    def __str__(self) -> str:
        """For people and for stored files: never with a credential."""
        return redact(self.uri)

    @property
    def uri(self) -> str:
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{self.path}{query}" if self.scheme else self.path

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def is_web(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        """The folder above; a bucket or the root is its own."""
        return replace(self, path=self.path.rpartition("/")[0] or ("/" if self.is_local else self.path))

    @property
    def lasting(self) -> "Location":
        """Where to write: here, unless Ray deletes this place when the job's uploaded folder expires."""
        return replace(self, path=uploads.lasting(self.path)) if self.is_local else self

    def stat(self) -> Entry | None:
        """The file here, or None for a folder. Raises `FileNotFoundError` for neither."""
        return self._retry(lambda backend, path: backend.stat(path))

    def exists(self) -> bool:
        try:
            self.stat()
        except FileNotFoundError:
            return False
        return True

    def walk(self) -> Iterator[Entry]:
        """Every file below this folder, in no order. A missing folder has none."""
        try:
            yield from self._retry(lambda backend, path: backend.walk(path))
        except FileNotFoundError:
            return

    def read(self, offset: int = 0, length: int | None = None) -> bytes:
        if length == 0:
            return b""
        return self._retry(lambda backend, path: backend.read(path, offset, length))

    def read_immutable(self, offset: int, length: int) -> bytes:
        """For a file that may be removed but never changes. After the first, it is one request where `read` is two."""
        return self._retry(lambda backend, path: backend.read_immutable(path, offset, length))

    def open_ranges(self) -> Opened:
        """Each range is one request, retried alone. A web server that knows no ranges sends the file once."""
        entry, read = self._retry(lambda backend, path: backend.open_ranges(path))
        return Opened(entry, lambda offset, length: self._retry(lambda *_: read(offset, length)))

    def open(self, size: int | None = None, block_bytes: int = _BLOCK_BYTES) -> BinaryIO:
        """A seekable file. A remote one is read in blocks, each retried alone; 0 reads only what is asked for."""
        if self.is_local:
            return self._retry(lambda _, path: open(path, "rb"))
        if size is None:
            entry = self.stat()
            size = entry.size if entry else 0
        ranges: Any = _Ranges(self, size)
        return io.BufferedReader(ranges, block_bytes) if block_bytes else ranges

    def write(self, data: bytes | memoryview) -> None:
        """Replace the file in one step: readers see the old content or the new."""
        self.write_pieces(lambda: [memoryview(data)], memoryview(data).nbytes)

    def upload(self, local: Path) -> None:
        def blocks() -> Iterator[memoryview]:
            with local.open("rb") as source:
                while block := source.read(_BLOCK_BYTES):
                    yield memoryview(block)

        self.write_pieces(blocks, local.stat().st_size)

    def write_pieces(self, pieces: Callable[[], Iterable[memoryview]], size: int = sys.maxsize) -> None:
        """For a file that may be too large to hold. Each attempt asks for its pieces anew."""

        def put(backend: Backend, path: str) -> None:
            with backend.create(path, size) as file:
                unsent = 0
                for piece in pieces():
                    file.write(piece)
                    if (unsent := unsent + piece.nbytes) >= 16 * _BLOCK_BYTES:
                        file.flush()  # pyarrow would hold whatever the network has not taken yet
                        unsent = 0

        self._retry(put)

    def download(self, local: Path) -> None:
        with self.open() as source, Disk().create(str(local)) as file:
            shutil.copyfileobj(source, file, _BLOCK_BYTES)

    def remove(self) -> None:
        self._retry(lambda backend, path: backend.remove(path))

    def _retry(self, action: Callable[[Backend, str], T]) -> T:
        if self.is_local:  # setting tenacity up takes longer than reading a small file
            try:
                return action(Disk(), self.path)
            except OSError as error:
                if not _may_pass(error):
                    raise
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_may_pass),
            after=_count_from_first_failure,
            stop=self._gives_up,
            wait=self._pause,
        )
        try:
            return retrying(lambda: action(self._backend(), self.uri if self.is_web else self.path))
        except tenacity.RetryError as error:
            raise out_of_resources(error.last_attempt.exception()) or Outage(
                f"{self} was unreachable for {self.retry_seconds:g} s ({redact(str(error.last_attempt.exception()))}).",
                "Run the same command again when it is back.",
            ) from None

    def _gives_up(self, state: tenacity.RetryCallState) -> bool:
        exhausted = state.outcome and out_of_resources(state.outcome.exception())
        patience = min(self.retry_seconds, _SECONDS_WITHOUT_HANDLES) if exhausted else self.retry_seconds
        return (state.seconds_since_start or 0) >= patience

    def _pause(self, state: tenacity.RetryCallState) -> float:
        left = max(0.0, self.retry_seconds - (state.seconds_since_start or 0))
        return min(_BACK_OFF(state) * _JITTER.uniform(0.5, 1.5), left)

    def _backend(self) -> Backend:
        if self.is_local:
            return Disk()
        with _connecting:
            if self.scheme not in ("s3", "gs"):
                return _connect(self.scheme)
            return _connect(self.scheme, self.path.partition("/")[0], self.query, os.environ.get("AWS_ENDPOINT_URL"))


def free_bytes(folder: Location) -> int:
    if not folder.is_local:
        return 1 << 62
    return shutil.disk_usage(next(path for path in Path(folder.path, "x").parents if path.exists())).free


def _count_from_first_failure(state: tenacity.RetryCallState) -> None:
    """Otherwise an upload that takes longer than the patience would get no retry."""
    if state.attempt_number == 1 and state.outcome_timestamp:
        state.start_time = state.outcome_timestamp


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Transient) or (isinstance(error, OSError) and error.errno in _PASSING + _NO_HANDLES)


def out_of_resources(error: BaseException | None) -> ExplainedError | None:
    """For an error that is this process's, and says nothing of the file."""
    if not isinstance(error, OSError) or error.errno not in _NO_HANDLES:
        return None
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return ExplainedError(
        f"Too many files are open: this process may have {limit:,} ({error.strerror}).",
        "Raise the limit on open files with 'ulimit -n', then run the same command.",
    )


@functools.cache
def _connect(scheme: str, bucket: str = "", query: str = "", endpoint: str | None = None) -> Backend:
    """`endpoint` only tells connections apart."""
    if scheme == "hf":
        from orchestrator.storage.hub import Hub

        return Hub()
    if scheme in ("s3", "gs"):
        from orchestrator.storage.object_store import ObjectStore

        return ObjectStore(scheme, bucket, dict(parse_qsl(query)))
    from orchestrator.storage.web import Web

    return Web()


class _Ranges(Seekable):
    """A remote file whose every read is one ranged request."""

    def __init__(self, location: Location, size: int) -> None:
        super().__init__(size)
        self._location = location

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self._position)
        data = self._location.read(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data

    readall = read
