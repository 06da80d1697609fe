"""A Ray cluster of several nodes on this machine, each a program of its own that can be killed like a host."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

T = TypeVar("T")
RAY = str(Path(sys.executable).with_name("ray"))
WAIT_SECONDS = 360
"""Only a hang takes this long, even where other tests leave a cluster half a core to start on."""
_STORE_BYTES = 200 << 20
_START = [RAY, "start", "--block", "--num-gpus=0", f"--object-store-memory={_STORE_BYTES}"]
_START += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
# Above Ray's default worker ports, and below those that the kernel gives to whatever asks for any port.
_PORTS = iter(random.SystemRandom().sample(range(20_000, 32_768), 10_000))


def free_port() -> int:
    """A port that stays free while a node starts. Ray's processes take dozens, and a head ends if it lacks one."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port between 20000 and 32767 is free on 127.0.0.1.")


class Program:
    """A process and its descendants, with their output in a file."""

    def __init__(self, arguments: Sequence[object], log: Path, environment: Mapping[str, str], cwd: Path | None = None):
        self._log, self._orphans = log, list[psutil.Process]()
        with log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, arguments)), env=environment, cwd=cwd, stdout=file, stderr=file, stdin=subprocess.DEVNULL
            )

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    def until(self, condition: Callable[[], T], seconds: float = WAIT_SECONDS) -> T:
        """Wait for something that should happen while this runs."""
        deadline = time.monotonic() + seconds
        while True:
            ended = self.process.poll() is not None
            if result := condition():
                return result
            if ended or time.monotonic() > deadline:
                raise AssertionError(f"{'It ended' if ended else 'It took too long'}. Its output:\n{self.output}")
            time.sleep(0.2)

    def says(self, words: str, times: int = 1) -> None:
        self.until(lambda: self.output.count(words) >= times)

    def titled(self, title: str) -> list[psutil.Process]:
        """Ray names each actor's process after its class."""
        found = []
        for member in self._family():
            with suppress(psutil.Error):
                if title in " ".join(member.cmdline()):
                    found.append(member)
        return found

    def interrupt(self) -> None:
        """Ctrl-C. A later `kill` still finds the descendants that this leaves behind."""
        self._orphans = self._family()
        self.process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        for member in [*self._family(), *self._orphans]:
            with suppress(psutil.Error):
                member.kill()
        self.process.wait()

    def _family(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]


class Cluster:
    def __init__(self, folder: Path, environment: Mapping[str, str], host: str) -> None:
        self.folder, self.host, self.port, self.dashboard = folder, host, free_port(), free_port()
        self.address, self.programs = f"{host}:{self.port}", list[Program]()
        self.nodes: dict[str, Program] = {}
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # with this file, Ray does not ask which cloud it is on
        self.environment = {
            **os.environ,
            "HOME": str(folder),
            "PATH": f"{Path(RAY).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_AUTH_MODE": "token",  # or a node of Ray 2.60 would not send it
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}/",
            "RAY_TMPDIR": str(folder),
            "GLOO_SOCKET_IFNAME": "lo",
            **environment,
        }

    def start(self, arguments: Sequence[object], cwd: Path | None = None, **environment: str) -> Program:
        log = self.folder / f"program-{len(self.programs)}.log"
        self.programs.append(Program(arguments, log, self.environment | environment, cwd))
        return self.programs[-1]

    def head(self, *options: str, jobs: bool = False, **environment: str) -> Program:
        """It has no CPUs for the job, so every worker and actor is on a node that may be killed."""
        own = ["--head", f"--port={self.port}", f"--ray-client-server-port={free_port()}"]
        own += [f"--dashboard-port={self.dashboard}"] if jobs else ["--include-dashboard=false"]
        return self._node([*_START, *own, "--num-cpus=0", *options], environment)

    def add(self, cpus: int, **environment: str) -> Program:
        """A node on loopback, which `ray start` refuses to join to a cluster."""
        return self._node([sys.executable, "-P", __file__, self.address, str(cpus)], environment)

    def add_host(self, cpus: int, address: str, before: Sequence[str]) -> Program:
        options = [f"--address={self.address}", f"--num-cpus={cpus}", f"--node-ip-address={address}"]
        if not before:  # it shares the head's disk, and each monitor would send every node's logs again
            options.append("--include-log-monitor=false")
        return self._node([*before, *_START, *options], {})

    def command(self, *arguments: object, **environment: str) -> Program:
        """`orchestrator ...`, joining this cluster."""
        python = [sys.executable, "-m", "orchestrator", *arguments]
        return self.start(python, self.folder, RAY_ADDRESS=self.address, **environment)

    def hosting(self, title: str) -> tuple[str, Program] | None:
        """The id and the program of a node that runs an actor of this class."""
        return next(((name, node) for name, node in self.nodes.items() if node.titled(title)), None)

    def _node(self, arguments: Sequence[str], environment: Mapping[str, str]) -> Program:
        own = {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": os.urandom(28).hex(), **environment}
        node = self.start(arguments, None, **own)
        node.says("Ray runtime started")
        self.nodes[own["RAY_OVERRIDE_NODE_ID_FOR_TESTING"]] = node
        return node


@contextmanager
def cluster(host: str = "127.0.0.1", **environment: str) -> Iterator[Cluster]:
    """It has no node yet. Everything that it starts is killed at the end, by process id."""
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="c", ignore_cleanup_errors=True) as folder:  # a short path
        made = Cluster(Path(folder), environment, host)
        try:
            yield made
        finally:
            for node in made.nodes.values():
                if (node.process.poll() or 0) > 0:  # its log is about to be deleted
                    print(f"A node ended by itself. Its output:\n{node.output}", file=sys.stderr)
            for program in reversed(made.programs):
                program.kill()


def _serve(address: str, cpus: str) -> None:
    from ray._private import utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    utils.get_dashboard_dependency_error = ImportError  # the node's agent then loads none of the dashboard's modules
    ports = {"min_worker_port": 0, "max_worker_port": 0, "node_manager_port": 0, "dashboard_agent_listen_port": 0}
    resources = {"num_cpus": int(cpus), "num_gpus": 0, "object_store_memory": _STORE_BYTES}
    # Each node deletes an uploaded folder and unpacks it anew. In a shared place it would vanish under another's job.
    own = {"runtime_env_dir_name": f"node-{os.getpid()}/runtime_resources", "include_log_monitor": False}
    node = Node(RayParams(gcs_address=address, **own, **ports, **resources), head=False)
    print("Ray runtime started", flush=True)
    while node.remaining_processes_alive():
        time.sleep(1)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
