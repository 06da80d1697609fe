"""How much more memory this process may take, on its machine and in its container or Slurm job."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FILES = {"": ("memory.max", ("anon", "shmem")), "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem"))}
"""By the controller's name, which cgroup v2 leaves out: the limit, and the uses that the kernel cannot take back."""


def free_bytes() -> int:
    return min([int(psutil.virtual_memory().available), *_left_in_groups()])


def _left_in_groups() -> Iterator[int]:
    """Any group above this process's may hold the limit."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        for group in (Path(path), *Path(path).parents) if controller in _FILES else ():
            folder, (limit, uses) = _GROUPS / controller / group.relative_to("/"), _FILES[controller]
            with suppress(OSError, ValueError):  # it is hidden from a container, or has no limit
                yield (most := int((folder / limit).read_text()))  # in case the uses cannot be read
                used = dict(one.split() for one in (folder / "memory.stat").read_text().splitlines())
                yield most - sum(int(used.get(name, 0)) for name in uses)
