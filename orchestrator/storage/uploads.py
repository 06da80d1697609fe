"""The folder that `ray job submit --working-dir` uploads.

Ray unpacks it on each node, under a name that changes with its content and with new modification times, and deletes
it later. So its files are addressed through each process's working folder and known by their content, and nothing is
written there.
"""

import functools
import hashlib
import os
import re

HERE = "/proc/self/cwd"
_UNPACKED = re.compile(r".*/runtime_resources/working_dir_files/[^/]+")


def _folder() -> str | None:
    try:
        folder = os.getcwd()
    except FileNotFoundError:
        return None
    return folder if _UNPACKED.fullmatch(folder) else None


def may_be_left_out(path: str) -> bool:
    """Whether a path is of a file that the uploaded folder lacks."""
    return portable(os.path.abspath(path)).startswith(f"{HERE}/") and not os.path.exists(path)


def portable(path: str) -> str:
    """An absolute path in the form that holds on every node and for every submission."""
    if (folder := _folder()) and f"{path}/".startswith(f"{folder}/") and os.path.isdir(HERE):
        return HERE + path[len(folder) :]
    return path


def lasting(path: str) -> str:
    """Where to write what was meant for an absolute path."""
    for folder in (HERE, _folder()) if _folder() else ():
        if f"{path}/".startswith(f"{folder}/"):
            return os.path.expanduser("~/orchestrator-outputs") + path[len(str(folder)) :]
    return path


@functools.lru_cache(1 << 16)
def content_version(path: str, size: int, modified: int) -> str:
    with open(path, "rb") as file:
        return f"{size}-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
