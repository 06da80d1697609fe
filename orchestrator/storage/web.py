"""Files behind http:// and https:// addresses, read-only."""

import os
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO

import requests
from requests.adapters import HTTPAdapter

from orchestrator.errors import RunError
from orchestrator.storage.backend import Backend, Entry, Opened, Transient

TIMEOUT_SECONDS = 20
MAX_COPIED_BYTES = 1 << 30
"""Of a file that is read in ranges, from a server that knows none."""
_SLOWEST_BYTES_PER_SECOND = 10_000  # a server that drips bytes never trips the socket's time-out
_TOO_LARGE = f"its server knows no ranges, and it is over the limit of {MAX_COPIED_BYTES >> 30} GB for that"


class Web(Backend):
    def __init__(self) -> None:
        self._session = requests.Session()
        self._session.headers.update({"User-Agent": "orchestrator", "Accept-Encoding": "identity"})
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, HTTPAdapter(pool_connections=64, pool_maxsize=64))

    @contextmanager
    def _get(self, url: str, first: int, last: int | None) -> Iterator[requests.Response]:
        headers = {"Range": f"bytes={first}-{'' if last is None else last}"} if first or last is not None else {}
        try:
            with self._session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
                status = response.status_code
                if status in (408, 425, 429) or status >= 500:
                    raise Transient(f"HTTP {status}")
                if status in (401, 403):
                    raise PermissionError(f"HTTP {status}")
                if status >= 400 and status != 416:
                    raise FileNotFoundError(f"HTTP {status}")
                yield response
        except (requests.TooManyRedirects, ValueError) as error:  # requests' invalid-URL errors are ValueErrors
            raise FileNotFoundError(f"not a usable address ({type(error).__name__})") from None
        except requests.RequestException as error:
            raise Transient(type(error).__name__) from None

    def stat(self, path: str) -> Entry | None:
        return self._stat(path)[0]

    def open_ranges(self, path: str) -> Opened:
        entry, has_ranges = self._stat(path)
        if not has_ranges and entry.size > MAX_COPIED_BYTES:
            raise OSError(_TOO_LARGE)
        return Opened(entry, partial(self.read, path) if has_ranges else _Copy(self, path).read)

    def _stat(self, path: str) -> tuple[Entry, bool]:
        """Also whether the server knows ranges."""
        with self._get(path, 0, 0) as response:  # signed addresses refuse HEAD
            headers = response.headers
            total = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
            size = int(total) if total.isdigit() else sum(map(len, response.iter_content(1 << 20)))
            version = f"{size}-{headers.get('ETag') or headers.get('Last-Modified', '')}"
            return Entry(path, size, version), response.status_code == 206

    def walk(self, path: str) -> Iterator[Entry]:
        raise PermissionError("a web server cannot be listed; name the files, as in shard-{000..127}.tar")

    def read(self, path: str, offset: int, length: int | None) -> bytes:
        data, started, received = bytearray(), time.monotonic(), 0
        with self._get(path, offset, None if length is None else offset + length - 1) as response:
            if response.status_code == 416:
                return b""
            unwanted = 0 if response.status_code == 206 else offset  # a plain server ignores the range
            for chunk in response.iter_content(1 << 16):
                data += chunk[max(0, unwanted - received) :]
                received += len(chunk)
                if length is not None and len(data) >= length and response.status_code != 206:
                    break
                _check_pace(started, received)
        return bytes(data[:length])

    def pieces(self, path: str) -> Iterator[bytes]:
        """The whole file, from one request."""
        started, received = time.monotonic(), 0
        with self._get(path, 0, None) as response:
            for chunk in response.iter_content(1 << 16):
                _check_pace(started, received := received + len(chunk))
                if received > MAX_COPIED_BYTES:
                    raise OSError(_TOO_LARGE)
                yield chunk


class _Copy:
    """A server without ranges would send the file's start again for each, so the file goes to a temporary one."""

    def __init__(self, web: Web, path: str) -> None:
        self._web, self._path = web, path
        self._file: IO[bytes] | None = None

    def read(self, offset: int, length: int) -> bytes:
        if self._file is None and not offset:  # a header may be all that is wanted
            return self._web.read(self._path, 0, length)
        self._file = self._file or self._download()
        return os.pread(self._file.fileno(), length, offset)

    def _download(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        for piece in self._web.pieces(self._path):
            try:
                if file.write(piece) < len(piece):
                    raise OSError("the disk is full")
            except OSError as error:
                raise RunError(
                    f"Cannot store a file in {tempfile.gettempdir()} ({error}). "
                    "Point TMPDIR at a larger disk and run the same command."
                ) from None
        return file


def _check_pace(started: float, received: int) -> None:
    if time.monotonic() - started > TIMEOUT_SECONDS + received / _SLOWEST_BYTES_PER_SECOND:
        raise Transient("the server sends too slowly")
