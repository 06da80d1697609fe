"""The network interface for gloo.

Left to itself, gloo listens on the address of the host's name. On Debian and Ubuntu that is often 127.0.1.1, which no
other host can reach.
"""

import ipaddress
import os
import socket

import psutil

from orchestrator.cluster.connection import given_address, is_connected
from orchestrator.lazy import ray

GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface() -> None:
    """Call before making a gloo group. The user's own choice stands."""
    if not os.environ.get(GLOO_VARIABLE) and (address := _own_address()) and (name := interface_with(address)):
        os.environ[GLOO_VARIABLE] = name


def interface_with(address: str) -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            return str(name)
    return None


def address_towards(host: str) -> str:
    """This machine's own, on its route to `host`. Nothing is sent."""
    family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _own_address() -> str | None:
    if is_connected():
        return str(ray.util.get_node_ip_address())
    # Under torchrun or srun the ranks meet before they join Ray.
    environment = os.environ
    if "MASTER_ADDR" not in environment or environment.get("LOCAL_WORLD_SIZE") == environment.get("WORLD_SIZE", ""):
        return None
    head = (given_address() or "").rpartition(":")[0].strip("[]")
    for host in filter(None, (head, environment["MASTER_ADDR"])):
        try:
            address = address_towards(host)
        except OSError:
            continue
        if not ipaddress.ip_address(address).is_loopback:
            return address
    # This is rank 0's host, which knows itself by loopback. Only with a cluster can there be other hosts.
    return str(ray.util.get_node_ip_address()) if given_address() else None
