"""Files in Hugging Face repositories (hf://), read-only.

The hub limits API calls, such as listing a folder, and downloads. So a read is one download, and images are kept.
"""

import posixpath
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from huggingface_hub import HfApi, HfFileSystem, constants, errors, get_session, hf_hub_url, parse_hf_uri
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, parse_ratelimit_headers

from orchestrator.logs import log
from orchestrator.storage import copies
from orchestrator.storage.backend import Backend, Entry, Transient

T = TypeVar("T")
_IMAGE = re.compile(r"\.(jpe?g|jfif|png|webp|avif|hei[cf]|gif|bmp|tiff?)$", re.IGNORECASE)
_COMMIT = re.compile("[0-9a-f]{40}")
_LARGEST_KEPT = 32 << 20
_FOLDERS_LISTED_APART = 3
_WINDOW_SECONDS, _WINDOWS_WAITED = 300, 3  # of the rate limits
_ANONYMOUS_DOWNLOADS = 3000  # in a window


class Hub(Backend):
    def __init__(self) -> None:
        self._files = HfFileSystem()
        self._commits: dict[tuple[str, str, str], str] = {}
        self._folders = defaultdict[str, set[str]](set)
        self._asking = threading.Lock()  # or each of a reader's threads would make the same call
        self._limited = False

    def stat(self, path: str) -> Entry | None:
        with self._asking:
            info = self._request(lambda: self._info(path))
        return _entry(path, info) if info["type"] == "file" else None

    def _info(self, path: str) -> dict[str, Any]:
        """The file system lists each file's folder. For files in many folders, one recursive listing is cheaper."""
        if _IMAGE.search(path):
            folders, own = self._folders[self._files.resolve_path(path).root], posixpath.dirname(path)
            if own not in self._files.dircache:
                folders.add(own)
                if len(folders) > _FOLDERS_LISTED_APART:
                    self._files.find(posixpath.commonpath(folders))
        return self._files.info(path)

    def walk(self, path: str) -> Iterator[Entry]:
        with self._asking:
            if moves := not re.search(f"@{_COMMIT.pattern}", path):  # a branch may have moved on
                self._commits.clear()
            root = self._request(lambda: self._files.info(path))["name"].rstrip("/")
            infos = self._request(lambda: self._files.find(path, detail=True, refresh=moves))
        assert isinstance(infos, dict)
        if (images := sum(1 for name in infos if _IMAGE.search(name))) > _ANONYMOUS_DOWNLOADS:
            log.info(
                f"hf://{path} has {images:,} loose images. Each is one download, and the hub allows a few thousand in "
                "five minutes. Parquet files or tars are read much faster."
            )
        return (_entry(name[len(root) + 1 :], info) for name, info in infos.items())

    def read(self, path: str, offset: int, length: int | None) -> bytes:
        return self._request(lambda: self._read(path, offset, length))

    def _read(self, path: str, offset: int, length: int | None) -> bytes:
        uri, end = parse_hf_uri(f"hf://{path}"), None if length is None else offset + length
        if uri.is_bucket:
            return bytes(self._files.cat_file(path, offset, end))
        revision = uri.revision or constants.DEFAULT_REVISION
        if not _IMAGE.search(path):
            return _get(hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=revision), offset, end)
        commit = self._commit(uri.type, uri.id, revision)
        url = hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=commit)
        # The whole of it, even for its header: a second request would count as much as the first.
        if (data := copies.kept(url)) is None:
            if len(data := _get(url, 0, _LARGEST_KEPT + 1)) <= _LARGEST_KEPT:
                copies.keep(url, data)
            elif end is None or end > len(data):
                data += _get(url, len(data), end)
        return data[offset:end]

    def _commit(self, kind: str, repository: str, revision: str) -> str:
        """A file at a commit never changes, so a copy of it stays right."""
        if _COMMIT.fullmatch(revision):
            return revision
        with self._asking:
            if (key := (kind, repository, revision)) not in self._commits:
                info = HfApi().repo_info(repository, revision=revision, repo_type=kind, timeout=15)
                self._commits[key] = str(info.sha)
            return self._commits[key]

    def _request(self, action: Callable[[], T], waits: int = _WINDOWS_WAITED) -> T:
        """With a backend's errors. A rate limit is waited out here, since it can last longer than an outage may."""
        try:
            return action()
        except Exception as error:
            # The file system reports a repository that it could not reach as missing, with the reason as the cause.
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            if not waits or (seconds := _asked_to_wait(cause)) is None:
                raise _classified(cause) from None
        if not self._limited:
            self._limited = True
            log.warning(
                f"The Hugging Face Hub's rate limit was reached, so reading waits for it ({seconds} s at first). "
                "HF_TOKEN raises the limit, and Parquet files or tars take far fewer requests than loose images."
            )
        time.sleep(seconds)
        return self._request(action, waits - 1)


def _get(url: str, start: int, end: int | None) -> bytes:
    headers = {"Range": f"bytes={start}-{'' if end is None else end - 1}", "Accept-Encoding": "identity"}
    response = get_session().get(url, headers=build_hf_headers() | headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
    if response.status_code == 416:  # the file ends before the range
        return b""
    try:
        hf_raise_for_status(response)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
        # It was there for the listing, so no sample may be skipped as missing.
        raise PermissionError("the repository is gone or private; check HF_TOKEN") from None
    return response.content if response.status_code == 206 else response.content[start:end]


def _asked_to_wait(error: BaseException) -> int | None:
    if not isinstance(error, errors.HfHubHTTPError) or error.response.status_code != 429:
        return None
    limit, after = parse_ratelimit_headers(error.response.headers), error.response.headers.get("Retry-After", "")
    seconds = limit.reset_in_seconds if limit else int(after) if after.isdigit() else None
    return None if seconds is None else min(seconds, _WINDOW_SECONDS) + 1


def _classified(error: BaseException) -> Exception:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, PermissionError):
        return error
    if isinstance(error, errors.OfflineModeIsEnabled):
        return PermissionError("HF_HUB_OFFLINE is set")
    if isinstance(error, errors.GatedRepoError) or status == 403:
        return PermissionError("the repository is gated or private; accept its terms and set HF_TOKEN")
    if isinstance(error, FileNotFoundError | ValueError | NotImplementedError | errors.RepositoryNotFoundError):
        return FileNotFoundError(str(error))
    if status == 401:
        return PermissionError("the hub does not accept HF_TOKEN")
    return FileNotFoundError(str(error)) if status == 404 else Transient(f"{type(error).__name__}: {error}")


def _entry(path: str, info: dict[str, Any]) -> Entry:
    return Entry(path, info["size"], f"{info['size']}-{info.get('blob_id')}")
