"""Files behind http:// and https:// addresses, read-only."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import requests
from requests.adapters import HTTPAdapter

from orchestrator.storage.backend import Backend, Entry, Transient

TIMEOUT_SECONDS = 20
_SLOWEST_BYTES_PER_SECOND = 10_000  # a server that drips bytes never trips the socket's time-out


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
        with self._get(path, 0, 0) as response:  # signed addresses refuse HEAD
            headers = response.headers
            total = headers.get("Content-Range", "").rpartition("/")[2] or headers.get("Content-Length", "")
            size = int(total) if total.isdigit() else sum(map(len, response.iter_content(1 << 20)))
            return Entry(path, size, f"{size}-{headers.get('ETag') or headers.get('Last-Modified', '')}")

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
                if time.monotonic() - started > TIMEOUT_SECONDS + received / _SLOWEST_BYTES_PER_SECOND:
                    raise Transient("the server sends too slowly")
        return bytes(data[:length])
