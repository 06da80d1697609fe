"""Ray Core. Ray is imported late, because it reads some of its settings from the environment on import."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

HEAD_RESOURCE = "node:__internal_head__"


@contextmanager
def private_instance(folder: str, preload: str) -> Iterator[dict[str, object]]:
    """Inside, `ray.init` with the options that this yields stays on loopback, and starts only what a job needs."""
    from ray._private import node, ray_constants, utils

    # Only a dashboard reads metrics and task events.
    system = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
    with (
        # Ray reads its variable for this on import, which may have happened earlier.
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # Even without a dashboard, this server starts, and asks the metadata addresses which cloud it is on.
        mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        # The autoscaler's monitor and the modules of the dashboard's agent would only delay the start.
        mock.patch.object(node.Node, "start_monitor", lambda *args, **kwargs: None),
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield {"_temp_dir": folder, "_system_config": system | {"preload_python_modules": [preload]}}


def free_and_draining() -> tuple[Mapping[str, Mapping[str, float]], set[str]]:
    """Each node's free resources, and the nodes that are under a preemption notice."""
    from ray._private.state import state

    return state.available_resources_per_node(), set(state.get_draining_nodes())


def reported_node_groups() -> list[tuple[int, dict[str, float]]] | None:
    """The most nodes of each group, or -1 for no limit, and a node's resources. Only managed platforms report them."""
    from ray._private.state import state

    config = state.get_cluster_config()
    return [(one.max_count, dict(one.resources)) for one in config.node_group_configs] if config else None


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
    import ray

    return bool(ray.get_runtime_context().worker.mode == ray.WORKER_MODE)


def runtime_env_variable(runtime_env: Mapping[str, object]) -> dict[str, str]:
    """The environment in which a new driver gets this runtime environment, as under `ray job submit`."""
    return {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": dict(runtime_env), "metadata": {}})}


def worker_failures(error: BaseException) -> Mapping[int, BaseException]:
    """Of what Ray Train's `fit` raised, by rank. It is here so that reading an error imports no Ray."""
    return dict(getattr(error, "worker_failures", {}))


def death_of(failure: BaseException) -> str | None:
    """Ray's account of it, if the worker's process died, as opposed to raising."""
    return str(failure.health_check_failure) if hasattr(failure, "health_check_failure") else None
