"""What the cluster has for a job now, and what its autoscaler can add."""

import os
import socket
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.errors import RunError
from orchestrator.lazy import ray
from orchestrator.ray_compat import core
from orchestrator.text import count

NODE_LABEL = "ray.io/node-id"
_PROBE_SECONDS = 3
_UNBOUNDED = 10**6
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Nodes(NamedTuple):
    number: int
    cpus: float
    gpus: float
    accelerator: str | None = None

    @staticmethod
    def of(number: int, resources: Mapping[str, float]) -> "Nodes":
        kinds = [name.partition(":")[2] for name in resources if name.startswith(core.ACCELERATOR_PREFIX)]
        return Nodes(number, resources.get("CPU", 0), resources.get("GPU", 0), kinds[0] if kinds else None)


class Bundle(NamedTuple):
    """What one of the job's processes has reserved, and on which node."""

    node: str
    cpus: float
    gpus: float = 0


def cpus_of(groups: Sequence[Nodes]) -> float:
    return sum(nodes.number * nodes.cpus for nodes in groups)


def gpus_of(groups: Sequence[Nodes]) -> float:
    return sum(nodes.number * nodes.gpus for nodes in groups)


def describe(groups: Sequence[Nodes]) -> str:
    kinds = sorted({nodes.accelerator for nodes in groups if nodes.accelerator and nodes.gpus})
    gpus = count(int(gpus_of(groups)), "GPU") + (f" ({', '.join(kinds)})" if kinds else "")
    return f"{gpus} and {count(int(cpus_of(groups)), 'CPU')}"


@dataclass(frozen=True)
class Capacity:
    present: Sequence[Nodes]
    """What is free, or the job's own."""
    possible: Sequence[Nodes]
    """All that there is, or that an autoscaler may add."""
    scales: bool = False
    """Whether an autoscaler can add anything."""

    def __str__(self) -> str:
        return f"the cluster can supply at most {describe(self.possible)}"


@dataclass(frozen=True)
class ClusterSnapshot:
    """The cluster at one moment."""

    totals: Mapping[str, Nodes]
    """Each live node, by id."""
    free: Mapping[str, Mapping[str, float]]
    leaving: Collection[str] = ()
    """The nodes under a preemption notice."""
    scaled: Sequence[Nodes] = ()
    """The autoscaler's groups, at their largest."""

    @staticmethod
    def take(scaled: Sequence[Nodes] = (), without: Collection[str] = ()) -> "ClusterSnapshot":
        totals = {node["NodeID"]: Nodes.of(1, node["Resources"]) for node in _live() if node["NodeID"] not in without}
        return ClusterSnapshot(totals, *core.free_and_draining(), scaled)

    @staticmethod
    def first() -> "ClusterSnapshot":
        """With the autoscaler's groups, which later snapshots are given."""
        return ClusterSnapshot.take(_autoscaler_groups())

    def keeps(self, node: str) -> bool:
        return node in self.totals and node not in self.leaving

    def usable(self, own: Iterable[Bundle] = (), taken: Iterable[Bundle] = ()) -> dict[str, Nodes]:
        """On each node that stays: what is free or the job's `own`, less what is about to be `taken`."""
        cpus = {node: self.free.get(node, {}).get("CPU", 0) for node in self.totals if self.keeps(node)}
        gpus = {node: self.free.get(node, {}).get("GPU", 0) for node in cpus}
        for sign, bundles in ((1, own), (-1, taken)):
            for bundle in filter(lambda bundle: bundle.node in cpus, bundles):
                cpus[bundle.node] += sign * bundle.cpus
                gpus[bundle.node] += sign * bundle.gpus
        return {
            node: total._replace(cpus=_within(cpus[node], total.cpus), gpus=_within(gpus[node], total.gpus))
            for node, total in self.totals.items()
            if node in cpus
        }

    def capacity(self, own: Iterable[Bundle] = ()) -> Capacity:
        usable = self.usable(own)
        present, staying = list(usable.values()), [self.totals[node] for node in usable]
        scales = cpus_of(self.scaled) > cpus_of(staying) or gpus_of(self.scaled) > gpus_of(staying)
        return Capacity(present, self.scaled if scales else list(self.totals.values()), scales)


def _within(amount: float, total: float) -> float:
    return max(0, min(total, round(amount, 2)))


def unreachable_nodes() -> set[str]:
    """Those that Ray still counts as alive, but that do not answer. Ray itself takes up to a minute to notice."""
    addresses = {node["NodeID"]: (node["NodeManagerAddress"], node["NodeManagerPort"]) for node in _live()}

    def answers(node: str) -> bool:
        with suppress(OSError), socket.create_connection(addresses[node], _PROBE_SECONDS):
            return True
        return False

    with ThreadPoolExecutor(64) as threads:
        return {node for node, there in zip(addresses, threads.map(answers, addresses), strict=True) if not there}


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def own_bundle() -> Bundle:
    """Of the actor that calls it."""
    reserved = ray.get_runtime_context().get_assigned_resources()
    return Bundle(this_node(), reserved.get("CPU", 0), reserved.get("GPU", 0))


def _live() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def _autoscaler_groups() -> list[Nodes]:
    """At their largest. Only managed platforms report them to Ray.

    Under `ray up` they are in the file that the head's monitor was started with, and under KubeRay in the RayCluster
    resource, which the head may read exactly when autoscaling is on.
    """
    if (reported := core.reported_node_groups()) is not None:
        return [Nodes.of(most if most >= 0 else _UNBOUNDED, resources) for most, resources in reported]
    context = ray.get_runtime_context()
    if any(node["NodeID"] == context.get_node_id() and core.HEAD_RESOURCE in node["Resources"] for node in ray.nodes()):
        return _read_on_head(context.get_session_name())
    task = ray.remote(num_cpus=0, resources={core.HEAD_RESOURCE: 0.001})(_read_on_head)
    return list(ray.get(task.remote(context.get_session_name())))


def groups_in(config: Mapping[str, Any]) -> list[Nodes]:
    """Of an autoscaling config, as cluster.yaml is one."""
    most, head = config.get("max_workers", _UNBOUNDED), config.get("head_node_type")
    return [
        Nodes.of((name == head) + min(most, group.get("max_workers", most)), group.get("resources", {}))
        for name, group in config.get("available_node_types", {}).items()
    ]


def _read_on_head(session: str) -> list[Nodes]:
    if (config := core.monitor_config(session)) is not None:
        return groups_in(config)
    name = os.environ.get("RAY_CLUSTER_NAME")
    if not (name and _POD_NAMESPACE.exists()):
        return []
    import requests

    try:
        return groups_in(core.kuberay_autoscaling_config(_POD_NAMESPACE.read_text().strip(), name))
    except requests.RequestException as error:
        if getattr(error.response, "status_code", None) in (401, 403, 404):
            return []
        raise RunError(
            f"Kubernetes did not report which nodes {name} can add ({error}). Run the command again."
        ) from None
