"""Joining the cluster that the user named, or starting a private one that leaves nothing behind."""

import os
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

from orchestrator.cluster.metrics_port import metrics_port
from orchestrator.cluster.processes import RayProcesses
from orchestrator.errors import JobError
from orchestrator.full_disk import require_room_for_ray
from orchestrator.lazy import ray
from orchestrator.ray_compat import core

_PRIVATE = core.PRIVATE_ENVIRONMENT | {
    "RAY_USAGE_STATS_ENABLED": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def is_connected() -> bool:
    return "ray" in sys.modules and ray.is_initialized()


def given_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else address


@contextmanager
def connected() -> Iterator[None]:
    """Inside, Ray is ready. A connection that the caller had already made is used, and left open."""
    address = given_address()
    connection = nullcontext() if is_connected() else joined(address) if address else embedded()
    with environment(core.TRAIN_ENVIRONMENT), connection:
        yield


@contextmanager
def joined(address: str) -> Iterator[None]:
    if address.startswith(("http://", "https://", "ray://")):
        raise JobError(
            f"RAY_ADDRESS is {address}, which is not a cluster's own address. Use 'ray job submit' with it, "
            "or on a node of the cluster set RAY_ADDRESS=auto."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would retry a dead address for many minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        core.use_token_if_present()
        ray.init(address=address, logging_level="warning")
    except OSError as error:
        raise JobError(f"No Ray cluster answers at RAY_ADDRESS={address} ({error}). Correct or unset it.") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def embedded(**options: object) -> Iterator[None]:
    """Ray on this machine alone: on loopback, with no usage statistics and no cloud metadata look-up."""
    with environment(_PRIVATE):
        # Ray's socket paths must stay under 108 bytes, which a long TMPDIR would exceed.
        base = os.environ.get("RAY_TMPDIR") or (tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp")
        require_room_for_ray(base)
        folder = tempfile.mkdtemp(prefix="ray-", dir=base)
        processes = RayProcesses()
        try:
            with core.private_instance(folder, "orchestrator.cluster.preloaded", metrics_port()) as private:
                marked = environment(processes.environment)
                with native_errors_to_sys_stderr(), processes.starting(), marked, _hangups_blocked():
                    ray.init("local", include_dashboard=False, logging_level="warning", **private | options)
                yield
        finally:
            processes.note_children()
            ray.shutdown()
            processes.end()
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _hangups_blocked() -> Iterator[None]:
    """Processes that start inside inherit this, so they outlive a closed terminal for long enough to checkpoint."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def native_errors_to_sys_stderr() -> Iterator[None]:
    """Ray's C++ side writes to the descriptor, past any redirection of `sys.stderr`."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as file:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            sys.stderr.write(file.read().decode(errors="replace"))


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(previous)
