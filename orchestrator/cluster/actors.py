"""Starting and calling the small actors beside a job."""

from typing import Any

from orchestrator.cluster.capacity import NODE_LABEL
from orchestrator.errors import JobError, RunError
from orchestrator.lazy import ray


def side_actor(cls: type, node: str, restarts: bool = False) -> "ray.actor.ActorClass":
    """An actor class that reserves nothing, on that node. One that `restarts` serves many calls at once."""
    options = {"max_concurrency": 64, "max_restarts": -1, "max_task_retries": -1} if restarts else {}
    # These actors are called many times a second, and Ray would keep a record of every call.
    return ray.remote(num_cpus=0, enable_task_events=False, label_selector={NODE_LABEL: node}, **options)(cls)


def get_result(call: "ray.ObjectRef") -> Any:
    """As `ray.get`, but an error for the user is raised as itself."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, JobError | RunError):
            raise error.cause from None
        raise
