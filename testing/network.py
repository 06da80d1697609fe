"""Hosts on this machine: network namespaces that are made here, joined by links whose speed can be set."""

import ctypes
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest import mock

from testing import clusters

HEAD, OTHER = "10.213.0.1", "10.213.0.2"
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "GLOO_SOCKET_IFNAME": ""}  # as if unset
NEEDS = "making network namespaces needs root and iproute2"
_CLONE_NEWNET = 0x40000000


def possible() -> bool:
    return bool(shutil.which("ip")) and not subprocess.run(["unshare", "--net", "--mount", "true"]).returncode


@contextmanager
def inside(host: subprocess.Popen) -> Iterator[None]:
    """This thread, and what it starts, uses the network of the process `host`."""

    def enter(namespace) -> None:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0

    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{host.pid}/ns/net") as other:
        enter(other)
        try:
            yield
        finally:
            enter(own)


class Host:
    """One of several, joined to a switch by a link of its own."""

    node: str
    """The id of its Ray node, if `nodes` started one."""
    program: clusters.Program

    def __init__(self, process: subprocess.Popen, switch: subprocess.Popen, number: int) -> None:
        self.process, self.address = process, f"10.213.0.{number}"
        self._ends = (process, "lan"), (switch, f"port{number}")
        _ip(switch, f"link add port{number} type veth peer name lan netns {process.pid}")
        _ip(switch, f"link set port{number} master switch up")
        _ip(process, f"address add {self.address}/24 dev lan", "link set lan up", "link set lo up")

    def limit(self, megabits: float) -> None:
        """A second, in each direction."""
        burst = max(80_000, round(megabits * 250))  # bytes: two milliseconds' worth, and over one offloaded packet
        self._queue(f"rate {round(megabits * 1000)}kbit burst {burst} latency 400ms")

    def limit_with_short_queue(self, megabits: float) -> None:
        """As `limit`, for a slow link that is full in both directions. Its peers need `send_small_packets`.

        In a long queue every call and acknowledgement would wait for tenths of a second, as in no data centre.
        """
        self._queue(f"rate {round(megabits * 1000)}kbit burst 16000 latency 60ms")

    def send_small_packets(self) -> None:
        """An offloaded packet has up to 64 kB, which is most of a short queue."""
        _ip(self.process, "link set lan gso_max_size 6000")

    def _queue(self, settings: str) -> None:
        for namespace, device in self._ends:
            with inside(namespace):
                subprocess.run(f"tc qdisc replace dev {device} root tbf {settings}".split(), check=True)

    def cut(self) -> None:
        """As when its power fails: no peer is told."""
        switch, port = self._ends[1]
        _ip(switch, f"link set {port} nomaster")

    def traffic(self) -> tuple[int, int]:
        """The bytes that it has received and sent so far."""
        with inside(self.process):
            (device,) = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", "dev", "lan"]))
        return device["stats64"]["rx"]["bytes"], device["stats64"]["tx"]["bytes"]


class Link:
    def __init__(self, head: Host, other: Host) -> None:
        self._head, self.head, self.other, self.limit = head, head.process, other.process, head.limit

    def sent(self) -> int:
        """The head's bytes so far."""
        return self._head.traffic()[1]


def _ip(namespace: subprocess.Popen, *changes: str) -> None:
    with inside(namespace):
        for change in changes:
            subprocess.run(["ip", *change.split()], check=True)


@contextmanager
def hosts(number: int) -> Iterator[list[Host]]:
    """Inside, this thread is on the first one's network, at `HEAD`."""
    with ExitStack() as stack:
        processes = []
        for _ in range(number + 1):
            process = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            processes.append(stack.enter_context(process))
            os.write(process.stdin.fileno(), b".")
            process.stdout.read(1)  # it has its namespace by now
        switch = processes.pop()
        _ip(switch, "link add switch type bridge", "link set switch up")
        made = [Host(process, switch, at) for at, process in enumerate(processes, start=1)]
        with inside(processes[0]):
            yield made


@contextmanager
def two_hosts() -> Iterator[Link]:
    """Inside, this thread is on the head's network."""
    with hosts(2) as both:
        yield Link(*both)


@contextmanager
def nodes(members: Sequence[Host], cpus: Sequence[int]) -> Iterator[clusters.Cluster]:
    """A Ray node on each host, the first of `hosts` as the head. A process that is started inside joins them."""
    with clusters.cluster(HEAD, **ENVIRONMENT) as cluster:
        for host, own in zip(members, cpus, strict=True):
            with inside(host.process):
                if cluster.nodes:
                    host.program = cluster.add_host(own, host.address, ())
                else:
                    host.program = cluster.head(f"--num-cpus={own}", f"--node-ip-address={HEAD}")
            host.node = list(cluster.nodes)[-1]
        with mock.patch.dict(os.environ, cluster.environment | {"RAY_ADDRESS": cluster.address}):
            yield cluster


@contextmanager
def two_nodes() -> Iterator[Link]:
    """Inside, `orchestrator.start` joins a cluster that has one CPU on each host."""
    with hosts(2) as both, nodes(both, [1, 1]):
        yield Link(*both)
