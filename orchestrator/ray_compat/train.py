"""Ray Train: workers that start together, and then live and end one by one.

Its own workers share a placement group, in which a dead one's GPU would stay reserved, and the first failure ends all.
Here each has a placement group of its own, and Ray Train's controller only reports a failure.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import ray
import ray.train
from ray.actor import ActorHandle
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.callbacks.working_dir_setup import WorkingDirectorySetupCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import RayTrainWorker, Worker, WorkerGroup
from ray.train.v2._internal.execution.worker_group.poll import WorkerGroupPollStatus, WorkerStatus
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

OnFailure = Callable[[str, BaseException], None]


def start_worker(reservation: PlacementGroup, cpus: float, gpus: float) -> tuple[str, ActorHandle]:
    """A process for a `Trainer`, with the id that `get_actor_id` gives inside it."""
    placed = PlacementGroupSchedulingStrategy(reservation, placement_group_bundle_index=0)
    options = {"num_cpus": cpus, "num_gpus": gpus, "runtime_env": {"env_vars": get_env_vars_to_propagate()}}
    actor = ray.remote(RayTrainWorker).options(scheduling_strategy=placed, **options).remote()
    return _id_of(actor), actor


def _id_of(actor: ActorHandle) -> str:
    return str(actor._actor_id.hex())


class _AlreadyFitted(FixedScalingPolicy):
    """A group starts only once it fits, so it need not wait for Ray's actor that asks the autoscaler for nodes."""

    def _send_resource_request(self) -> None:
        pass

    _maybe_send_resource_request = _cancel_resource_request = _send_resource_request


def _group_of(actors: Sequence[ActorHandle], on_failure: OnFailure) -> type[WorkerGroup]:
    reported: set[int] = set()

    class Group(WorkerGroup):
        def _create_placement_group(self, *_: object) -> object:
            return SimpleNamespace(placement_group=None, wait=lambda _: True, shutdown=lambda: None)

        def _create_workers(self, _: int, __: None, resources: dict[str, float], **___: object) -> list[Worker]:
            found = zip(actors, ray.get([actor.get_metadata.remote() for actor in actors]), strict=True)
            return list(self._assign_worker_ranks([Worker(actor, metadata, resources) for actor, metadata in found]))

        def poll_status(self, timeout: float | None = None) -> WorkerGroupPollStatus:
            for rank, error in super().poll_status(timeout).errors.items():
                if rank not in reported:
                    reported.add(rank)
                    on_failure(_id_of(self.get_workers()[rank].actor), error)
            return WorkerGroupPollStatus({rank: WorkerStatus(running=True) for rank in range(len(actors))})

    return Group


class _Controller(TrainController):
    def __init__(self, actors: Sequence[ActorHandle], on_failure: OnFailure, **parts: Any) -> None:
        self.worker_group_cls = _group_of(actors, on_failure)
        super().__init__(**parts)


class Trainer(DataParallelTrainer):
    """`fit` returns at once. `ended` is ready if the workers could not start, or `controller` has died.

    `on_failure` is called inside the controller, with a worker's id and its error.
    """

    def __init__(
        self, function: Callable[[], None], actors: Sequence[ActorHandle], on_failure: OnFailure, **configs: Any
    ) -> None:
        super().__init__(function, scaling_config=ray.train.ScalingConfig(num_workers=len(actors)), **configs)
        self._actors, self._on_failure = actors, on_failure

    def _initialize_and_run_controller(self, **parts: object) -> object:
        environment = get_env_vars_to_propagate() | {"RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0"}
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        remote = ray.remote(num_cpus=0, label_selector=here, runtime_env={"env_vars": environment})(_Controller)
        parts |= {"scaling_policy": _AlreadyFitted(self.scaling_config)}
        self.controller = remote.remote(self._actors, self._on_failure, **parts)
        self.ended = self.controller.run.remote()
        return SimpleNamespace(error=None)

    def _create_default_callbacks(self) -> list[object]:
        # The placement groups end with the driver. Workers stay in the job's uploaded folder, and have our stream.
        unwanted = (PlacementGroupCleanerCallback, WorkingDirectorySetupCallback, DatasetsCallback)
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unwanted)]
