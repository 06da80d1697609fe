"""A test for each use of Ray Core's internals, named after it."""

import inspect
import os
import subprocess
import sys
import uuid
from unittest import mock

import psutil
import pytest
import ray
import yaml

from orchestrator.cluster.capacity import NODE_LABEL, this_node
from orchestrator.ray_compat import core
from orchestrator.storage import uploads
from testing.helpers import ROOT, wait_until, write


def test_the_folder_of_an_uploaded_working_dir(tmp_path, monkeypatch):
    """`storage.uploads` knows it, since it lies below `ray_compat`."""
    from ray._private.ray_constants import DEFAULT_RUNTIME_ENV_DIR_NAME
    from ray._private.runtime_env.working_dir import WorkingDirPlugin, get_local_dir_from_uri

    plugin = WorkingDirPlugin(str(tmp_path / DEFAULT_RUNTIME_ENV_DIR_NAME), None)
    (folder := get_local_dir_from_uri("gcs://_ray_pkg_1.zip", plugin._resources_dir)).mkdir()
    monkeypatch.chdir(folder)
    assert uploads.portable(f"{folder}/job.yaml") == f"{uploads.HERE}/job.yaml"


def test_private_instance(cluster):
    from ray._private import node, services

    start = inspect.getsource(node.Node.start_head_processes)
    assert "self.start_api_server(" in start and "self.start_monitor(" in start
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    (own,) = ray.nodes()
    assert own["NodeManagerAddress"] == "127.0.0.1" and "/ray-" in own["RayletSocketName"]
    programs = [" ".join(one.cmdline()) for one in psutil.Process().children() if one.status() != "zombie"]
    assert not [one for one in programs if "/monitor.py" in one or "/dashboard.py" in one]
    assert ray._private.worker._global_node._config["enable_metrics_collection"] is False  # an unknown key is fatal
    in_worker = ray.remote(lambda: ("orchestrator.cluster.preloaded" in sys.modules, ray.__version__))
    assert ray.get(in_worker.remote()) == (True, ray.__version__)


def test_private_environment():
    from ray._private import ray_constants
    from ray.train.v2._internal import constants

    read = {ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR, constants.METRICS_ENABLED_ENV_VAR}
    assert core.PRIVATE_ENVIRONMENT.keys() == read


def test_train_environment():
    from ray.train.v2._internal import constants

    read = {constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR, constants.HEALTH_CHECK_INTERVAL_S_ENV_VAR}
    assert core.TRAIN_ENVIRONMENT.keys() == read <= constants.ENV_VARS_TO_PROPAGATE


def test_tune_environment():
    from ray.tune import constants

    assert core.TUNE_ENVIRONMENT.keys() <= constants.TUNE_ENV_VARS


def test_resource_of_this_node(cluster):
    assert ray.cluster_resources()[core.resource_of_this_node()] == 1


def test_head_resource(cluster):
    (head,) = ray.nodes()
    assert core.HEAD_RESOURCE in head["Resources"] and head["Labels"][NODE_LABEL] == this_node()


def test_accelerator_prefix():
    from ray._common.utils import resources_from_ray_options

    assert resources_from_ray_options({"accelerator_type": "L4"}) == {core.ACCELERATOR_PREFIX + "L4": 0.001}


def test_free_and_draining(cluster):
    free, draining = core.free_and_draining()
    assert free.keys() == {this_node()} and free[this_node()]["memory"] > 0 and draining == set()


def test_reported_node_groups(cluster):
    from ray._private.state import state
    from ray.core.generated import autoscaler_pb2

    assert core.reported_node_groups() is None
    group = autoscaler_pb2.NodeGroupConfig(max_count=-1, resources={"CPU": 4})
    config = autoscaler_pb2.ClusterConfig(node_group_configs=[group])
    assert inspect.signature(state.get_cluster_config).return_annotation is type(config)
    with mock.patch.object(state, "get_cluster_config", lambda: config):
        assert core.reported_node_groups() == [(-1, {"CPU": 4})]


def test_monitor_config(tmp_path):
    from ray._private import services

    session, config = f"session_{uuid.uuid4().hex}", write(tmp_path / "cluster.yaml", "max_workers: 3")
    with mock.patch.object(services, "start_ray_process") as start:
        services.start_monitor("127.0.0.1:1", str(tmp_path / session), autoscaling_config=str(config))
    assert core.monitor_config(session) is None
    # A process that only waits, with the arguments that Ray would give its monitor.
    arguments = [sys.executable, "-c", "input()", *start.call_args.args[0][1:]]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE) as process:
        wait_until(psutil.Process(process.pid).cmdline, process)
        assert core.monitor_config(session) == {"max_workers": 3}
        process.communicate(b"\n")


def test_kuberay_autoscaling_config():
    from ray.autoscaler._private.kuberay import node_provider

    manifest = yaml.safe_load((ROOT / "jobs/kuberay-rayjob.yaml").read_text())
    with mock.patch.object(node_provider, "KubernetesHttpApiClient", autospec=True) as client:
        client.return_value.get.return_value = manifest | {"spec": manifest["spec"]["rayClusterSpec"]}
        config = core.kuberay_autoscaling_config("team", "fox")
    assert {"max_workers", "resources"} <= config["available_node_types"][config["head_node_type"]].keys()


def test_system_memory():
    assert 1 << 28 < core.system_memory() <= psutil.virtual_memory().total


def test_in_worker(cluster):
    assert not core.in_worker() and ray.get(ray.remote(core.in_worker).remote())


@pytest.fixture(scope="module")
def second_driver(cluster):
    """It joins by host and port, and has the cluster's token, though nothing tells it to use one."""
    environment = os.environ | core.runtime_env_variable({"env_vars": {"FOX": "red"}})
    environment["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    environment.pop("RAY_AUTH_MODE", None)
    program = "import ray; from orchestrator.ray_compat import core; core.use_token_if_present(); ray.init(); "
    program += "print(ray.get_runtime_context().runtime_env['env_vars'], ray._raylet.get_authentication_mode())"
    return subprocess.run([sys.executable, "-c", program], env=environment, cwd=ROOT, capture_output=True, text=True)


def test_runtime_env_variable(second_driver):
    assert core.runtime_env_variable({}) == {}
    assert "'FOX': 'red'" in second_driver.stdout, second_driver.stderr


def test_use_token_if_present(second_driver):
    assert second_driver.stdout.endswith(f" {ray._raylet.AuthenticationMode.TOKEN}\n"), second_driver.stderr


def test_drain_command():
    from ray.scripts import scripts

    _, _, module, name, *arguments = core.drain_command("127.0.0.1:1", 120, "abc")
    assert module == scripts.__name__
    parsed = scripts.cli.commands[name].make_context(name, arguments).params  # it is not run
    assert (parsed["node_id"], parsed["deadline_remaining_seconds"]) == ("abc", 120)


def test_death_of(cluster):
    from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError

    @ray.remote(num_cpus=0)
    class Worker:
        def die(self):
            os.kill(os.getpid(), 9)

    with pytest.raises(ray.exceptions.RayActorError) as died:
        ray.get(Worker.remote().die.remote())
    description = core.death_of(WorkerHealthCheckFailedError("failed", died.value))
    assert "died" in description and "memory" not in description  # though Ray lists that as a common cause
    assert core.death_of(ValueError("a bug")) is None


def test_allow_blocking_in_threads(monkeypatch):
    assert "if not blocking_get_inside_async_warned:" in inspect.getsource(ray._private.worker.get)
    monkeypatch.setattr(ray._private.worker, "blocking_get_inside_async_warned", False)
    core.allow_blocking_in_threads()
    assert ray._private.worker.blocking_get_inside_async_warned
