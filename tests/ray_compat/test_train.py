"""A test for each use of Ray Train's internals, named after it. tests/driver runs them together."""

import inspect
from functools import partial
from unittest import mock

import pytest
import ray
import ray.train
from ray.train.v2._internal.execution.controller.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestrator.ray_compat import train


@pytest.fixture
def trainer(tmp_path):
    return train.Trainer(lambda: None, run_config=ray.train.RunConfig(name="run", storage_path=str(tmp_path)))


def test_trainer_asks_the_autoscaler_for_nothing(trainer):
    fit = inspect.getsource(DataParallelTrainer.fit)
    assert "self._initialize_and_run_controller(" in fit and "scaling_policy=" in fit
    with mock.patch.object(DataParallelTrainer, "_initialize_and_run_controller") as run:
        trainer._initialize_and_run_controller(scaling_policy=None)
    policy = run.call_args.kwargs["scaling_policy"]
    methods = dict(inspect.getmembers(FixedScalingPolicy, inspect.isfunction))
    asking = {name for name, method in methods.items() if "self._coordinator_client." in inspect.getsource(method)}
    assert asking == {name for name in vars(type(policy)) if not name.startswith(("__", "_abc"))}
    assert policy.make_decision_for_non_running_worker_group().num_workers == 1


@pytest.mark.parametrize("dashboard", ["", "127.0.0.1:8265"])
def test_trainer_leaves_out_callbacks(trainer, dashboard):
    assert "self._create_default_callbacks()" in inspect.getsource(DataParallelTrainer.fit)
    with mock.patch.object(ray._private.worker, "get_dashboard_url", autospec=True, return_value=dashboard):
        own = {type(one).__name__ for one in trainer._create_default_callbacks()}
    rays = {type(one).__name__ for one in DataParallelTrainer._create_default_callbacks(trainer)}
    cleaner = set() if dashboard else {"PlacementGroupCleanerCallback"}
    assert rays - own == {"DatasetsCallback", "WorkingDirectorySetupCallback", *cleaner}


def test_on_controller_start():
    assert '"after_controller_start", self._train_run_context' in inspect.getsource(TrainController)
    with mock.patch.object(ray, "get_runtime_context") as context:
        train.OnControllerStart((handles := []).append).after_controller_start(None)
    assert handles == [context().current_actor]


def test_abort():
    controller = mock.Mock(spec=TrainController)
    signature = inspect.signature(TrainController.abort)  # Ray adds an optional parameter once it has made the actor
    controller.abort = mock.Mock(remote=partial(signature.bind, controller))
    with mock.patch.object(ray, "wait", autospec=True) as wait:
        train.abort(controller, 3)
    assert wait.call_args.kwargs == {"timeout": 3}
