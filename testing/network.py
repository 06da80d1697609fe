"""Two hosts on this machine: network namespaces that are made here, joined by a link whose speed can be set."""

import ctypes
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

from testing import clusters

HEAD, OTHER = "10.213.0.1", "10.213.0.2"
ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "GLOO_SOCKET_IFNAME": "lan"}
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


class Link:
    def __init__(self, head: subprocess.Popen, other: subprocess.Popen) -> None:
        self.head, self.other = head, other

    def limit(self, megabits: float) -> None:
        """A second, in each direction."""
        burst = max(80_000, round(megabits * 250))  # bytes: two milliseconds' worth, and over one offloaded packet
        for host in (self.head, self.other):
            with inside(host):
                queue = f"tbf rate {round(megabits * 1000)}kbit burst {burst} latency 400ms"
                subprocess.run(f"tc qdisc replace dev lan root {queue}".split(), check=True)

    def sent(self) -> int:
        """The head's bytes so far."""
        (device,) = json.loads(subprocess.check_output(["ip", "-json", "-stats", "link", "show", "dev", "lan"]))
        return device["stats64"]["tx"]["bytes"]


@contextmanager
def two_hosts() -> Iterator[Link]:
    """Inside, this thread is on the head's network."""
    with ExitStack() as stack:
        hosts = []
        for _ in range(2):
            host = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            hosts.append(stack.enter_context(host))
            os.write(host.stdin.fileno(), b".")
            host.stdout.read(1)  # it has its namespace by now
        stack.enter_context(inside(hosts[0]))
        subprocess.run(f"ip link add lan type veth peer name lan netns {hosts[1].pid}".split(), check=True)
        for host, address in zip(hosts, (HEAD, OTHER), strict=True):
            with inside(host):
                for change in (f"address add {address}/24 dev lan", "link set lan up", "link set lo up"):
                    subprocess.run(["ip", *change.split()], check=True)
        yield Link(*hosts)


@contextmanager
def two_nodes() -> Iterator[Link]:
    """Inside, `orchestrator.start` joins a cluster that has one CPU on each host."""
    with two_hosts() as link, clusters.cluster(HEAD, **ENVIRONMENT) as cluster:
        cluster.head("--num-cpus=1", f"--node-ip-address={HEAD}")
        with inside(link.other):
            cluster.add_host(1, OTHER, ())
        with mock.patch.dict(os.environ, cluster.environment | {"RAY_ADDRESS": cluster.address}):
            yield link
