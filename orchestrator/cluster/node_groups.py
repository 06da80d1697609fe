"""The groups of nodes that the cluster's autoscaler may add.

Only managed platforms report them to Ray. Under `ray up` they are in the file that the head's monitor was started
with, and under KubeRay in the RayCluster resource, which the head may read exactly when autoscaling is on.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.errors import RunError
from orchestrator.lazy import ray
from orchestrator.ray_compat import core

NodeGroup = tuple[int, Mapping[str, float]]
"""The most nodes, and each one's resources."""
_UNBOUNDED = 10**6
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def groups() -> list[NodeGroup]:
    if (reported := core.reported_node_groups()) is not None:
        return [(most if most >= 0 else _UNBOUNDED, resources) for most, resources in reported]
    context = ray.get_runtime_context()
    if any(node["NodeID"] == context.get_node_id() and core.HEAD_RESOURCE in node["Resources"] for node in ray.nodes()):
        return _read_on_head(context.get_session_name())
    task = ray.remote(num_cpus=0, resources={core.HEAD_RESOURCE: 0.001})(_read_on_head)
    return list(ray.get(task.remote(context.get_session_name())))


def groups_in(config: Mapping[str, Any]) -> list[NodeGroup]:
    """Of an autoscaling config, as cluster.yaml is one."""
    most = config.get("max_workers", _UNBOUNDED)
    return [
        ((name == config.get("head_node_type")) + min(most, group.get("max_workers", most)), group.get("resources", {}))
        for name, group in config.get("available_node_types", {}).items()
    ]


def _read_on_head(session: str) -> list[NodeGroup]:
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
