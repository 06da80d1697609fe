"""A full disk as one plain message, whichever library met it."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from orchestrator.errors import JobError, RunError
from orchestrator.text import size

# By their words, since safetensors, tokenizers and torch raise errors of their own, without a number.
_FULL = re.compile(r"No space left on device|[Qq]uota exceeded|File too large")
_TORCH = re.compile(r"PytorchStreamWriter failed writing|inline_container\.cc.* unexpected pos")
_RAY_BYTES = 16_000_000


class Unwritable(RunError, OSError):
    """Also an `OSError`, so that a write which the run can go without is passed over as for any other cause."""


def lack_of_room(error: BaseException | None) -> str | None:
    """The words for it, if a full disk caused the error."""
    while error is not None:
        if found := _FULL.search(str(error)):
            return found[0]
        if _TORCH.search(str(error)):
            return "the file was cut short, as on a full disk"
        error = error.__cause__ or error.__context__
    return None


def require_room_for_ray(folder: str) -> None:
    """Without room for its own files, Ray waits half a minute for them and then fails without naming the cause."""
    if (free := shutil.disk_usage(folder).free) < _RAY_BYTES:
        raise Unwritable(
            f"{folder} has only {size(free)} free, and Ray needs {size(_RAY_BYTES)} there to start. "
            "Make room or set RAY_TMPDIR to another folder, and run the same command again."
        )


@contextmanager
def explaining_full_disk(target: object = None) -> Iterator[None]:
    """`target` is what is written inside."""
    try:
        yield
    except (JobError, RunError):
        raise
    except Exception as error:
        if not (reason := lack_of_room(error)):
            raise
        target = target or getattr(error, "filename", None) or "to the output or to the temporary folder (TMPDIR)"
        explained = Unwritable(f"Cannot write {target}: {reason}. Make room, and run the same command again.")
        explained.strerror = reason  # for those who have a remedy of their own
        raise explained from None
