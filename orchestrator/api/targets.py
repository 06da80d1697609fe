"""Where `Run.export` and `Run.sample` write: a disk or object storage. What is there already is never overwritten."""

import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.full_disk import explaining_full_disk, lack_of_room
from orchestrator.runfolder.folder import follow_umask, make_folder
from orchestrator.storage import Location

_PROBE = ".write-check"
_UNFINISHED = ".export-unfinished"
"""A bucket cannot rename a folder. This names an upload's files until all have arrived, so another may replace them."""
_CHECK_SECONDS = 20  # of retrying, before any work is at stake


def parse(to: str | os.PathLike[str]) -> Location:
    if isinstance(to, os.PathLike) and os.fspath(to).startswith(("s3:/", "gs:/")):
        raise JobError(f"A Path drops a slash of the address, which leaves {to}. Give it as a string.")
    target = Location.parse(to).lasting
    if target.scheme not in ("", "s3", "gs"):
        raise JobError(f"Cannot write {target}: this storage is read-only. Give a path, s3:// or gs://.")
    if not target.path:
        raise JobError(f"{target} names no bucket. Give one, as in {target.scheme}://bucket/folder.")
    return target


def as_result(target: Location) -> Path | str:
    return Path(target.path) if target.is_local else str(target)


def unwritable(target: object, error: Exception, other: str) -> JobError:
    if reason := lack_of_room(error):
        return JobError(f"Cannot write {target}: {reason}. Make room, or choose {other}.")
    return JobError(f"Cannot write {target}: {getattr(error, 'strerror', None) or error}. Choose {other}.")


@contextmanager
def _explained(target: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, JobError) or not (isinstance(error, OSError) or lack_of_room(error)):
            raise
        if target.is_local or not isinstance(error, FileNotFoundError | PermissionError):
            raise unwritable(target, error, "another path") from None
        if isinstance(error, FileNotFoundError):
            raise JobError(f"Cannot write {target}: there is no such bucket. Make it, or choose another.") from None
        raise unwritable(target, error, "another path, or check the permissions and credentials") from None


def _try_writing(folder: Location) -> None:
    if folder.is_local:
        tempfile.TemporaryFile(dir=next(one for one in Path(folder.path, "x").parents if one.exists())).close()
        return
    (folder / _PROBE).write(b"")
    with suppress(PermissionError):  # credentials that may add files need not be able to delete them
        (folder / _PROBE).remove()


def check_export(target: Location, is_file: bool) -> None:
    """That it is free, and can be written."""
    hasty = replace(target, retry_seconds=_CHECK_SECONDS)
    with _explained(target):
        _leftovers(hasty, is_file)
        _try_writing(hasty.parent if is_file or target.is_local else hasty)


def _leftovers(target: Location, is_file: bool) -> set[str]:
    """The files of an upload that did not end. Anything else there is refused."""
    taken = JobError(f"{target} exists. Choose another path, since nothing is overwritten.")
    if not target.exists():
        return set()
    if is_file or target.stat() or (target.is_local and os.listdir(target.path)):
        raise taken
    names = {entry.path for entry in target.walk()} - {_PROBE}
    if names - {_UNFINISHED, *_note(target).get("files", ())}:
        raise taken
    return names - {_UNFINISHED}


def _note(target: Location) -> dict[str, list[str]]:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return dict(json.loads((target / _UNFINISHED).read()))
    return {}


@contextmanager
def new_export(target: Location, file: str | None) -> Iterator[Path]:
    """An empty local folder. When the context ends well, it becomes `target`, or its one `file` does."""
    with _explained(target):
        if target.is_local:
            Path(target.parent.path).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory("", ".export-", target.parent.path if target.is_local else None) as scratch:
            (new := Path(scratch, "new")).mkdir()
            try:
                yield new
            except Exception as error:
                if target.is_local or not (reason := lack_of_room(error)):
                    raise
                cause = f"Cannot write the export in {tempfile.gettempdir()}, from where it is uploaded: {reason}"
                raise JobError(f"{cause}. Make room, or set TMPDIR to another folder.") from None
            leftovers = _leftovers(target, file is not None)  # again, as making the export may have taken long
            if target.is_local:
                follow_umask(new)
                (new / (file or "")).replace(target.path)
            elif file:
                target.upload(new / file)
            else:
                _upload_folder(new, target, leftovers)


def _upload_folder(folder: Path, target: Location, leftovers: set[str]) -> None:
    for name in leftovers:
        (target / name).remove()
    # Programs open a model by its index or its config, so those go last.
    files = sorted(
        filter(Path.is_file, folder.rglob("*")), key=lambda one: (one.parent == folder, one.suffix == ".json")
    )
    names = [file.relative_to(folder).as_posix() for file in files]
    note = {"upload": [uuid.uuid4().hex], "files": names}
    (target / _UNFINISHED).write(json.dumps(note).encode())
    for name in names:
        (target / name).upload(folder / name)
        if _note(target) != note:
            with suppress(PermissionError):  # it may have replaced the other's, and a mixed model would still open
                (target / name).remove()
            cause = f"Another export began to write {target} meanwhile, so neither may be whole"
            raise JobError(f"{cause}. Make both again, each to a new path.")
    with suppress(PermissionError):
        (target / _UNFINISHED).write(b"{}")  # which protects the files even where it cannot be deleted
        (target / _UNFINISHED).remove()


def prepare_folder(folder: Location) -> None:
    """For `add_images`."""
    if folder.is_local:
        make_folder(Path(folder.path))
    hasty = replace(folder, retry_seconds=_CHECK_SECONDS)
    with _explained(folder):
        if hasty.exists() and hasty.stat():
            raise JobError(f"Cannot make the folder {folder}: File exists. Choose another.")
        _try_writing(hasty)


def add_images(folder: Location, stem: str, files: Iterable[bytes], kind: str = "png") -> list[Path | str]:
    """Under the first free names."""
    free = (one for number in itertools.count() if not (one := folder / f"{stem}-{number:03d}.{kind}").exists())
    written = []
    for content in files:
        with _explained(folder):
            file = next(free)
        with explaining_full_disk(file) if file.is_local else _explained(file):
            file.write(content)
        written.append(as_result(file))
    return written
