"""S3, anything that speaks its protocol, and Google Cloud Storage, through pyarrow's file systems."""

import ctypes
import datetime
import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import BinaryIO

from pyarrow import NativeFile, fs

from orchestrator.errors import JobError
from orchestrator.storage.backend import Backend, Entry, Opened, Transient

TIMEOUT_SECONDS = 30
# `Location` retries whole operations, which for an upload in parts would send them all again. So pyarrow retries those.
_PART_BYTES = 8 << 20
_PART_ATTEMPTS = 6  # on S3, with growing pauses
_PART_SECONDS = 60  # on GCS, which counts a request's own time too
_KEPT_OPEN = 1 << 14  # opening a file is a request for its size, and an open one holds no connection
_OPTIONS = ("endpoint_override", "region", "scheme", "anonymous")
_DENIED = ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "status 403", "PERMISSION_DENIED")
_ABSENT = ("NO_SUCH_BUCKET", "NO_SUCH_KEY", "RESOURCE_NOT_FOUND", "NOT_FOUND")


@contextmanager
def _classify() -> Iterator[None]:
    """pyarrow reports nearly everything as a bare OSError, so the kind of failure is read from its text."""
    try:
        yield
    except FileNotFoundError:
        raise
    except OSError as error:
        if any(word in str(error) for word in _DENIED):
            raise PermissionError(str(error)) from None
        if any(word in str(error) for word in _ABSENT):
            raise FileNotFoundError(str(error)) from None
        raise Transient(str(error)) from None


class ObjectStore(Backend):
    def __init__(self, scheme: str, bucket: str, options: Mapping[str, str]) -> None:
        if unknown := sorted(set(options) - set(_OPTIONS)):
            raise JobError(
                f"'{unknown[0]}' is not an option of {scheme}:// paths, which take {', '.join(_OPTIONS)}. "
                "Give credentials through the environment."
            )
        anonymous = options.get("anonymous", "").lower() in ("1", "true")
        settings: dict[str, str | bool] = {**options, "anonymous": anonymous}
        self._connect = (
            functools.partial(_s3, bucket, settings) if scheme == "s3" else functools.partial(_gcs, settings)
        )
        self._files = self._connect(retries=False)
        self._kept_open = functools.lru_cache(_KEPT_OPEN)(self._files.open_input_file)

    @functools.cached_property
    def _retrying_files(self) -> fs.FileSystem:
        return self._connect(retries=True)

    def stat(self, path: str) -> Entry | None:
        with _classify():
            info = self._files.get_file_info(path)
        if info.type == fs.FileType.NotFound:
            raise FileNotFoundError(path)
        return _entry(path, info) if info.is_file else None

    def walk(self, path: str) -> Iterator[Entry]:
        with _classify():
            infos = self._files.get_file_info(fs.FileSelector(path, recursive=True))
        return (_entry(info.path[len(path) + 1 :], info) for info in infos if info.is_file)

    def read(self, path: str, offset: int, length: int | None) -> bytes:
        with _classify(), self._files.open_input_file(path) as file:
            return _read(file, offset, length)

    def read_immutable(self, path: str, offset: int, length: int) -> bytes:
        with suppress(Transient), _classify():
            return _read(self._kept_open(path), offset, length)
        return self.read(path, offset, length)  # only opening it tells a removed file from a failed request

    def open_ranges(self, path: str) -> Opened:
        entry = super().open_ranges(path).entry
        with _classify():
            file = self._files.open_input_file(path)

        def read(offset: int, length: int) -> bytes:
            with suppress(Transient), _classify():
                return _read(file, offset, length)
            return self.read(path, offset, length)

        return Opened(entry, read)

    @contextmanager
    def create(self, path: str, size: int = 0) -> Iterator[BinaryIO]:
        files = self._retrying_files if size > _PART_BYTES else self._files
        with _classify():
            file = files.open_output_stream(path, compression=None)
            try:
                yield file
            except BaseException:
                # pyarrow cannot abort an upload. Closing the stream commits what it has, and so does freeing it, even
                # at exit. So it is never freed, which costs the memory of at most one part.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(file))
                raise
            file.close()

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            is_file = self.stat(path) is not None
            with _classify():
                (self._files.delete_file if is_file else self._files.delete_dir)(path)


def _read(file: NativeFile, offset: int, length: int | None) -> bytes:
    left = file.size() - offset
    wanted = left if length is None else min(length, left)
    data: bytes = file.read_at(wanted, offset) if wanted > 0 else b""
    if len(data) < wanted:
        raise Transient(f"the reply ended after {len(data)} of {wanted} bytes")
    return data


def _s3(bucket: str, settings: dict[str, str | bool], retries: bool) -> fs.FileSystem:
    environment = os.environ
    if endpoint := environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL"):
        settings.setdefault("endpoint_override", endpoint)
    if "region" not in settings:
        if "endpoint_override" in settings:
            settings["region"] = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or "us-east-1"
        else:
            with _classify():
                settings["region"] = fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(
        **settings,
        connect_timeout=10,
        request_timeout=TIMEOUT_SECONDS,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=_PART_ATTEMPTS if retries else 1),
        allow_delayed_open=True,  # a small object is one request, not a three-part upload
    )


def _gcs(settings: dict[str, str | bool], retries: bool) -> fs.FileSystem:
    settings.pop("region", None)
    return fs.GcsFileSystem(**settings, retry_time_limit=datetime.timedelta(seconds=_PART_SECONDS if retries else 5))


def _entry(path: str, info: fs.FileInfo) -> Entry:
    # A listing may give milliseconds where a request for one object gives seconds.
    return Entry(path, info.size, f"{info.size}-{(info.mtime_ns or 0) // 10**9}")
