"""The installed packages, the driver, and the limits that Ray runs into."""

import os
import platform
import resource
import shutil
import sys
from importlib import metadata

import psutil
from packaging.requirements import Requirement

from orchestrator.doctor.checks import Failed, Skipped
from orchestrator.job import Job
from orchestrator.lazy import torch
from orchestrator.ray_compat import core
from orchestrator.storage import Location
from orchestrator.storage.location import free_bytes
from orchestrator.text import size

_SHOWN = ("orchestrator", "torch", "ray", "diffusers", "transformers", "peft", "accelerate")
_OBJECT_STORE_SHARE = 0.3  # of the free memory, as Ray sizes it
_ENOUGH_SHARED_BYTES = 10**10  # from here on, Ray fits its object store to /dev/shm
_LEAST_FREE_BYTES = 2 * 10**9
_LEAST_OPEN_FILES = 4096  # Ray warns below this


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def versions(job: Job | None) -> str:
    found = [f"Python {platform.python_version()}", *(f"{one} {installed(one)}" for one in _SHOWN if installed(one))]
    if not installed("orchestrator"):
        raise Skipped(f"The package runs from its folder, so its requirements are unknown. {', '.join(found)}.")
    problems = []
    for wanted in map(Requirement, metadata.requires("orchestrator") or ()):
        if wanted.marker is None or wanted.marker.evaluate({"extra": ""}):
            version = installed(wanted.name)
            if version is None or not wanted.specifier.contains(version, prereleases=True):
                problems.append(f"{wanted.name}{wanted.specifier} is needed, and {version or 'none'} is installed")
    if problems:
        raise Failed(f"{'; '.join(problems)}. Run 'pip install .' in the project's folder.")
    return f"{', '.join(found)}."


def driver_version() -> str | None:
    """Of NVIDIA's driver, if it has a GPU, whether or not torch can use that."""
    import pynvml

    try:
        pynvml.nvmlInit()
        return str(pynvml.nvmlSystemGetDriverVersion()) if pynvml.nvmlDeviceGetCount() else None
    except pynvml.NVMLError_LibRmVersionMismatch:
        raise Failed("NVIDIA's driver was upgraded while the old one is still loaded. Restart the machine.") from None
    except pynvml.NVMLError:
        return None


def driver(job: Job | None) -> str:
    if job and job.resources.gpus_per_worker == 0:
        raise Skipped("The job has resources.gpus_per_worker=0.")
    version = driver_version()
    if not torch.cuda.is_available():
        if version is None:
            raise Skipped("There is no NVIDIA GPU or driver, so training runs on CPU.")
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) in ("", "-1"):
            raise Skipped(f"CUDA_VISIBLE_DEVICES='{visible}' hides the GPUs, so training runs on CPU.")
        build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
        raise Failed(
            f"Driver {version} has a GPU, but torch {torch.__version__}, {build}, cannot use it. Install a CUDA build "
            "of torch that fits the driver, upgrade the driver, or set resources.gpus_per_worker=0."
        )
    gpus = []
    for index in range(torch.cuda.device_count()):
        torch.ones(8, device=f"cuda:{index}").sum().item()  # raises if this build has no kernels for the card
        free, total = torch.cuda.mem_get_info(index)
        gpus.append(f"{torch.cuda.get_device_name(index)} ({size(free)} of {size(total)} free)")
    return f"Driver {version or 'of unknown version'}, CUDA {torch.version.cuda}: {', '.join(gpus)}."


def shared_memory(job: Job | None, is_node: bool = False) -> str:
    """On a cluster's node the object store is there already, and keeps every page that it has used."""
    if sys.platform != "linux":
        raise Skipped("Ray uses /dev/shm only on Linux.")
    memory = min(core.system_memory(), psutil.virtual_memory().available)
    usage, wanted = shutil.disk_usage("/dev/shm"), min(_OBJECT_STORE_SHARE * memory, _ENOUGH_SHARED_BYTES)
    room = usage.total if is_node else usage.free
    has = f"/dev/shm has {size(room)} {'in all' if is_node else 'free'}"
    if room < wanted:
        raise Failed(
            f"{has} and Ray's object store wants {size(wanted)}, so batches would go through "
            f"the disk. In Docker, pass --shm-size={int(wanted / 2**30) + 1}g. In Kubernetes, mount an emptyDir "
            "with medium Memory there."
        )
    return f"{has}."


def disk(job: Job | None) -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    places = {
        "Ray's files": (os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp", "RAY_TMPDIR"),
        "downloaded models": (HF_HUB_CACHE, "HF_HOME"),
    }
    free = {purpose: free_bytes(Location.parse(os.path.abspath(path))) for purpose, (path, _) in places.items()}
    for purpose, (path, variable) in places.items():
        if (room := free[purpose]) < _LEAST_FREE_BYTES:
            raise Failed(f"{path} has {size(room)} free for {purpose}. Make room, or set {variable} elsewhere.")
    return ", and ".join(f"{size(amount)} free for {purpose}" for purpose, amount in free.items()) + "."


def open_files(job: Job | None) -> str:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Ray raises the soft limit to the hard one
    if limit == resource.RLIM_INFINITY:
        return "There is no limit."
    if limit < _LEAST_OPEN_FILES:
        raise Failed(
            f"A process may open {limit:,} files, and Ray needs {_LEAST_OPEN_FILES:,}. Raise nofile in "
            "/etc/security/limits.conf, or in Docker pass --ulimit nofile=65536."
        )
    return f"A process may open {limit:,} files."
