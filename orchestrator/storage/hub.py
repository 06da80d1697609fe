"""Files in Hugging Face repositories (hf://), read-only, through the hub's fsspec file system."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from huggingface_hub import HfFileSystem, errors

from orchestrator.storage.backend import Backend, Entry, Transient


@contextmanager
def _classify() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The file system reports a repository that it could not reach as missing, with the reason as the cause.
        cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, errors.OfflineModeIsEnabled):
            raise PermissionError("HF_HUB_OFFLINE is set") from None
        if isinstance(cause, errors.GatedRepoError) or status == 403:
            raise PermissionError("the repository is gated or private; accept its terms and set HF_TOKEN") from None
        if isinstance(cause, FileNotFoundError | ValueError | NotImplementedError) or status in (401, 404):
            raise FileNotFoundError(str(error)) from None
        raise Transient(f"{type(cause).__name__}: {cause}") from None


class Hub(Backend):
    def __init__(self) -> None:
        self._files = HfFileSystem()

    def stat(self, path: str) -> Entry | None:
        with _classify():
            info = self._files.info(path)
        return _entry(path, info) if info["type"] == "file" else None

    def walk(self, path: str) -> Iterator[Entry]:
        with _classify():
            root = self._files.info(path)["name"].rstrip("/")
            infos = self._files.find(path, detail=True)
        assert isinstance(infos, dict)
        return (_entry(name[len(root) + 1 :], info) for name, info in infos.items())

    def read(self, path: str, offset: int, length: int | None) -> bytes:
        with _classify(), self._files.open(path, "rb", cache_type="none") as file:
            file.seek(offset)
            data: bytes = file.read(-1 if length is None else length)
        return data


def _entry(path: str, info: dict[str, Any]) -> Entry:
    return Entry(path, info["size"], f"{info['size']}-{info.get('blob_id')}")
