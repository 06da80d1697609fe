"""The interface for gloo, on hosts that are network namespaces."""

import os
from types import SimpleNamespace

import pytest

from orchestrator.cluster import interface
from testing import network
from testing.network import HEAD, OTHER

TORCHRUN = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}


@pytest.fixture(scope="module")
def head():
    if not network.possible():
        pytest.skip(network.NEEDS)
    with network.hosts(1):
        yield


@pytest.mark.parametrize(
    ("environment", "on_ray", "chosen"),
    [
        ({}, True, "lan"),
        ({"GLOO_SOCKET_IFNAME": "ib0"}, True, "ib0"),
        ({"MASTER_ADDR": OTHER, **TORCHRUN}, False, "lan"),
        ({"MASTER_ADDR": "127.0.1.1", "RAY_ADDRESS": f"{OTHER}:6379", **TORCHRUN}, False, "lan"),
        ({"MASTER_ADDR": "127.0.1.1", "RAY_ADDRESS": "auto", **TORCHRUN}, False, "lan"),
        ({"MASTER_ADDR": "127.0.0.1", **TORCHRUN}, False, ""),
        ({"MASTER_ADDR": HEAD, **TORCHRUN, "LOCAL_WORLD_SIZE": "2"}, False, ""),
        ({}, False, ""),
    ],
)
def test_gloo_gets_the_interface_that_other_hosts_reach(head, monkeypatch, environment, on_ray, chosen):
    for name in ("MASTER_ADDR", "RAY_ADDRESS", *TORCHRUN):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"GLOO_SOCKET_IFNAME": "", **environment}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(interface, "is_connected", lambda: on_ray)
    monkeypatch.setattr(interface, "ray", SimpleNamespace(util=SimpleNamespace(get_node_ip_address=lambda: HEAD)))
    interface.choose_gloo_interface()
    assert os.environ["GLOO_SOCKET_IFNAME"] == chosen
