"""What `doctor` runs on each node of a cluster."""

import hashlib
import ipaddress
import itertools
import os
import platform
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orchestrator
from orchestrator.cluster.interface import GLOO_VARIABLE, choose_gloo_interface, interface_with
from orchestrator.doctor import machine, runner
from orchestrator.doctor.checks import Check, Failed, Result
from orchestrator.job import Job
from orchestrator.lazy import ray
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.text import count

_COMPARED = ("ray", "torch", "diffusers", "transformers", "peft", "accelerate", "pyarrow", "pillow", "numpy")
_SAMPLES = 8
_TAIL_BYTES = 1 << 20


class Facts(NamedTuple):
    versions: dict[str, str]
    driver: str | None
    port: int
    """A free one, at which ranks can meet."""
    loopback: str | None = None
    """The interface that gloo is told to use, if other hosts cannot reach that."""


def facts() -> Facts:
    address, driver = ray.util.get_node_ip_address(), None
    with suppress(Failed):  # the driver's own check reports it
        driver = machine.driver_version()
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as server:
        port = server.getsockname()[1]
    chosen = os.environ.get(GLOO_VARIABLE)
    is_hidden = chosen == interface_with("127.0.0.1") and not ipaddress.ip_address(address).is_loopback
    return Facts(versions(), driver, port, chosen if is_hidden else None)


def versions() -> dict[str, str]:
    """This package goes by a digest of its code, since checkouts share a version number."""
    folder, code = Path(orchestrator.__file__).parent, hashlib.sha256()
    for file in sorted(folder.rglob("*.py")):
        code.update(file.read_bytes())
    # A CPU node may have torch's CPU build, which is marked after a plus.
    packages = {name: (machine.installed(name) or "none").partition("+")[0] for name in _COMPARED}
    return {"Python": platform.python_version(), "orchestrator": code.hexdigest()[:8], **packages}


def run_checks(wanted: Sequence[Check], job: Job | None, credentials: Credentials, seconds: float) -> list[Result]:
    credentials.adopt()
    choose_gloo_interface()
    return list(runner.results(wanted, job, seconds))


def model(job: Job) -> str:
    """It is the same text on nodes that have the same model. Identifying it also finds a missing extra."""
    from orchestrator.doctor.job import checked_model

    detail, files = checked_model(job)
    tails = hashlib.sha256()
    for file in files:
        tails.update(Location.parse(file).read(max(0, file.stat().st_size - _TAIL_BYTES)))
    return f"{detail} Their ends have the digest {tails.hexdigest()[:8]}." if files else detail


def data(job: Job) -> str:
    """It is the same text on nodes that have the same data."""
    from orchestrator.api.inspection import NO_MODEL, Inspection, config_of

    config = config_of(job.replace({"model.path": NO_MODEL}), keep_index=False)
    rows = list(itertools.islice(Inspection(config, in_full=True, in_threads=False), _SAMPLES))
    unusable = [row for row in rows if row["skipped"]]
    example = f" ({unusable[0]['id']}: {unusable[0]['skipped']})" if unusable else ""
    usable = f"{len(rows) - len(unusable)} of the first {count(len(rows), 'sample')} can be used{example}"
    return f"The listing has the digest {config.listing.key[:8]}, and {usable}."
