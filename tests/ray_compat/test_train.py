"""A test for each use of Ray Train's internals, named after it. tests/driver runs them together."""

import inspect
from unittest import mock

import pytest
import ray
import ray.train
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.poll import WorkerGroupPollStatus, WorkerStatus
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from orchestrator.ray_compat import train


@pytest.fixture
def trainer(tmp_path):
    run = ray.train.RunConfig(name="run", storage_path=str(tmp_path))
    return train.Trainer(lambda: None, [mock.Mock()], print, run_config=run)


def test_start_worker():
    assert WorkerGroup._worker_cls is train.RayTrainWorker
    assert "self._ray_actor_id" in inspect.getsource(ray.actor.ActorHandle._actor_id.fget)
    with mock.patch.object(ray, "remote") as remote:
        name, actor = train.start_worker(train.PlacementGroup.empty(), 1, 0.5)
    assert name == str(actor._actor_id.hex()) and remote().options.call_args.kwargs["num_gpus"] == 0.5


def test_on_failure_is_called_once_and_the_controller_sees_no_error():
    assert "self.worker_group_cls.create(" in inspect.getsource(train.TrainController)
    actors, failures, error = [mock.Mock(), mock.Mock()], [], ValueError("a bug")
    kind = train._group_of(actors, lambda *failure: failures.append(failure))
    assert all(hasattr(WorkerGroup, name) for name in vars(kind) if not name.startswith(("__", "_abc")))
    polled = WorkerGroupPollStatus({0: WorkerStatus(running=True), 1: WorkerStatus(running=False, error=error)})
    workers = [mock.Mock(actor=actor) for actor in actors]
    with mock.patch.multiple(WorkerGroup, poll_status=lambda *_: polled, get_workers=lambda _: workers):
        group = object.__new__(kind)
        assert not any(status.errors or status.finished for status in (group.poll_status(), group.poll_status()))
    assert failures == [(str(actors[1]._actor_id.hex()), error)]


def test_trainer_asks_the_autoscaler_for_nothing(trainer):
    fit = inspect.getsource(DataParallelTrainer.fit)
    assert "self._initialize_and_run_controller(" in fit and "scaling_policy=" in fit
    with mock.patch.object(ray, "remote") as remote, mock.patch.object(ray, "get_runtime_context"):
        trainer._initialize_and_run_controller(scaling_policy=None)
    policy = remote()().remote.call_args.kwargs["scaling_policy"]
    methods = dict(inspect.getmembers(FixedScalingPolicy, inspect.isfunction))
    asking = {name for name, method in methods.items() if "self._coordinator_client." in inspect.getsource(method)}
    assert asking == {name for name in vars(type(policy)) if not name.startswith(("__", "_abc"))}
    assert policy.make_decision_for_non_running_worker_group().num_workers == 1


def test_trainer_leaves_out_callbacks(trainer):
    assert "self._create_default_callbacks()" in inspect.getsource(DataParallelTrainer.fit)
    own = {type(one).__name__ for one in trainer._create_default_callbacks()}
    rays = {type(one).__name__ for one in DataParallelTrainer._create_default_callbacks(trainer)}
    assert rays - own == {"DatasetsCallback", "WorkingDirectorySetupCallback", "PlacementGroupCleanerCallback"}
