"""Ray Train: a trainer without the parts that a job does not use, and its controller."""

from collections.abc import Callable

import ray
from ray.actor import ActorHandle
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.callbacks.working_dir_setup import WorkingDirectorySetupCallback
from ray.train.v2._internal.execution.callback import ControllerCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer


class _AlreadyFitted(FixedScalingPolicy):
    """A group starts only once it fits, so it need not wait for Ray's actor that asks the autoscaler for nodes."""

    def _send_resource_request(self) -> None:
        pass

    _maybe_send_resource_request = _cancel_resource_request = _send_resource_request


class Trainer(DataParallelTrainer):
    def _initialize_and_run_controller(self, **parts: object) -> object:
        return super()._initialize_and_run_controller(**parts | {"scaling_policy": _AlreadyFitted(self.scaling_config)})

    def _create_default_callbacks(self) -> list[object]:
        # Without a dashboard, the placement group cleaner cannot work, and holds up the run's end for 20 seconds.
        useless = () if ray._private.worker.get_dashboard_url() else (PlacementGroupCleanerCallback,)
        # Workers stay in the job's uploaded folder, and open their own stream.
        unwanted = (*useless, WorkingDirectorySetupCallback, DatasetsCallback)
        return [callback for callback in super()._create_default_callbacks() if not isinstance(callback, unwanted)]


class OnControllerStart(ControllerCallback):
    """Calls `action` inside the controller, with its handle."""

    def __init__(self, action: Callable[[ActorHandle], None]) -> None:
        self._action = action

    def after_controller_start(self, train_run_context: object) -> None:
        self._action(ray.get_runtime_context().current_actor)


def abort(controller: ActorHandle, seconds: float) -> None:
    ray.wait([controller.abort.remote()], timeout=seconds)
