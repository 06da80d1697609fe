"""The groups of nodes that the cluster's autoscaler may add.

Only managed platforms report them to Ray. Under `ray up` they are in the file that the head's monitor was started
with, and under KubeRay in the RayCluster resource, which the head may read exactly when autoscaling is on.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import yaml

from orchestrator.errors import RunError

NodeGroup = tuple[int, Mapping[str, float]]
"""The most nodes, and each one's resources."""
_UNBOUNDED = 10**6
_HEAD = "node:__internal_head__"
_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


def groups() -> list[NodeGroup]:
    import ray
    from ray._private.state import state

    if reported := state.get_cluster_config():
        found = reported.node_group_configs
        return [(one.max_count if one.max_count >= 0 else _UNBOUNDED, dict(one.resources)) for one in found]
    context = ray.get_runtime_context()
    if any(node["NodeID"] == context.get_node_id() and _HEAD in node["Resources"] for node in ray.nodes()):
        return _read_on_head(context.get_session_name())
    task = ray.remote(num_cpus=0, resources={_HEAD: 0.001})(_read_on_head)
    return list(ray.get(task.remote(context.get_session_name())))


def groups_in(config: Mapping[str, Any]) -> list[NodeGroup]:
    """Of an autoscaling config, as cluster.yaml is one."""
    most = config.get("max_workers", _UNBOUNDED)
    return [
        ((name == config.get("head_node_type")) + min(most, group.get("max_workers", most)), group.get("resources", {}))
        for name, group in config.get("available_node_types", {}).items()
    ]


def _read_on_head(session: str) -> list[NodeGroup]:
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any(word.endswith("/monitor.py") for word in words) and any(session in word for word in words):
            paths = [
                os.path.expanduser(one.partition("=")[2]) for one in words if one.startswith("--autoscaling-config=")
            ]
            return groups_in(yaml.safe_load(Path(process.cwd(), paths[0]).read_text())) if paths else []
    return _read_from_kubernetes()


def _read_from_kubernetes() -> list[NodeGroup]:
    name = os.environ.get("RAY_CLUSTER_NAME")
    if not (name and _POD_NAMESPACE.exists()):
        return []
    import requests
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    try:
        resource = node_provider.KubernetesHttpApiClient(_POD_NAMESPACE.read_text().strip()).get(f"rayclusters/{name}")
    except requests.RequestException as error:
        if getattr(error.response, "status_code", None) in (401, 403, 404):
            return []
        raise RunError(f"Kubernetes did not say which nodes {name} can add ({error}). Run the command again.") from None
    if not resource["spec"].get("enableInTreeAutoscaling"):
        return []
    return groups_in(autoscaling_config._derive_autoscaling_config_from_ray_cr(resource))
