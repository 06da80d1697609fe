"""Ray Core. Ray is imported late, because it reads some of its settings from the environment on import."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import psutil
import yaml

from orchestrator.lazy import ray

HEAD_RESOURCE = "node:__internal_head__"
ACCELERATOR_PREFIX = "accelerator_type:"
PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Ray on loopback on Linux too
    "RAY_TRAIN_METRICS_ENABLED": "0",  # there is no dashboard to show them
}
# The driver watches for preemption notices itself.
TRAIN_ENVIRONMENT = {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}
# The sweep has its own log and its own answer to Ctrl-C.
TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}


@contextmanager
def private_instance(folder: str, preload: str, metrics_port: int | None = None) -> Iterator[dict[str, object]]:
    """Inside, `ray.init` with the options that this yields stays on loopback, and starts only what a job needs."""
    from unittest import mock

    from ray._private import node, ray_constants, utils

    # Only a dashboard reads task events.
    system = {"enable_metrics_collection": bool(metrics_port), "task_events_report_interval_ms": 0}
    options = {"_temp_dir": folder, "_system_config": system | {"preload_python_modules": [preload]}}
    with (
        # Ray reads its variable for this on import, which may have happened earlier.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even without a dashboard, this server starts, and asks the metadata addresses which cloud it is on.
        mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        # The autoscaler's monitor would only delay the start, as would the agent's modules unless it serves metrics.
        mock.patch.object(node.Node, "start_monitor", lambda *args, **kwargs: None),
        nullcontext() if metrics_port else mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield options | {"_metrics_export_port": metrics_port}


def use_token_if_present() -> None:
    """Call before joining a cluster. Ray 2.60 sends the token that it finds only if the address is `auto`."""
    from ray._private.authentication import authentication_token_setup as setup

    if ray.__version__.startswith("2.60."):
        setup.maybe_enable_token_auth_if_token_available(warn_if_disabled=False)


def resource_of_this_node() -> str:
    """The resource that only this machine has. Tune's trials take no label selector."""
    return f"node:{ray.util.get_node_ip_address()}"


def free_and_draining() -> tuple[Mapping[str, Mapping[str, float]], set[str]]:
    """Each node's free resources, and the nodes that are under a preemption notice."""
    from ray._private.state import state

    return state.available_resources_per_node(), set(state.get_draining_nodes())


def reported_node_groups() -> list[tuple[int, dict[str, float]]] | None:
    """The most nodes of each group, or -1 for no limit, and a node's resources. Only managed platforms report them."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return [(one.max_count, dict(one.resources)) for one in config.node_group_configs] if config else None


def monitor_config(session: str) -> Mapping[str, Any] | None:
    """On the head, the autoscaling config that `ray up` started the monitor with. None if there is no monitor."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if any(word.endswith("/monitor.py") for word in words) and any(session in word for word in words):
            paths = [word.partition("=")[2] for word in words if word.startswith("--autoscaling-config=")]
            return yaml.safe_load(Path(process.cwd(), os.path.expanduser(paths[0])).read_text()) if paths else {}
    return None


def kuberay_autoscaling_config(namespace: str, cluster: str) -> Mapping[str, Any]:
    """As cluster.yaml is one. Empty where autoscaling is off."""
    from ray.autoscaler._private.kuberay import autoscaling_config, node_provider

    resource = node_provider.KubernetesHttpApiClient(namespace).get(f"rayclusters/{cluster}")
    scales = resource["spec"].get("enableInTreeAutoscaling")
    return dict(autoscaling_config._derive_autoscaling_config_from_ray_cr(resource)) if scales else {}


def system_memory() -> int:
    """In bytes, as Ray sizes its object store by. It knows a container's limit."""
    from ray._common.utils import get_system_memory

    return int(get_system_memory())


def in_worker() -> bool:
    """Whether this process is a task or an actor, and not a driver."""
    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def runtime_env_variable(runtime_env: Mapping[str, object]) -> dict[str, str]:
    """The environment in which a new driver gets this runtime environment, as under `ray job submit`."""
    job = json.dumps({"runtime_env": dict(runtime_env), "metadata": {}})
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": job} if runtime_env else {}


def drain_command(address: str, seconds: int, node: str | None) -> list[str]:
    """The command line that gives Ray a preemption notice for a node, by default this one."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "drain-node", f"--address={address}"]
    command += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot notice"]
    return [*command, f"--deadline-remaining-seconds={seconds}", *([f"--node-id={node}"] if node else [])]


def death_of(failure: BaseException) -> str | None:
    """Ray's description, without its list of common causes, if the worker's process died, as opposed to raising."""
    if not hasattr(failure, "health_check_failure"):
        return None
    return str(failure.health_check_failure).lower().partition("some common causes")[0]


def allow_blocking_in_threads() -> None:
    """Call in an async actor. Ray would warn that `ray.get` blocks its event loop, even from a thread of its own."""
    ray._private.worker.blocking_get_inside_async_warned = True
