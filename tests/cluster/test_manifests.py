"""cluster.yaml, the RayJob and the runtime environment, against their schemas."""

import copy
import shlex
from typing import Any, Literal
from unittest import mock

import jsonschema
import kubernetes_validate
import pydantic
import pytest
import yaml
from ray.autoscaler._private.kuberay import node_provider
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.runtime_env import RuntimeEnv

from orchestrator import Job
from orchestrator.cluster import capacity
from orchestrator.cluster.capacity import ClusterSnapshot, Nodes
from orchestrator.cluster.sizing import fit, judge, shortfall
from testing.helpers import ROOT, write


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


def asked_of(config, job):
    """What a job asks the autoscaler for while only the head is up."""
    groups = config["available_node_types"]
    assert all(group.get("min_workers", 0) == 0 for name, group in groups.items() if name != config["head_node_type"])
    head = Nodes.of(1, groups[config["head_node_type"]]["resources"])
    scaled = capacity.groups_in(config)
    supply = ClusterSnapshot({"head": head}, {"head": {"CPU": head.cpus}}, (), scaled).capacity()
    request = judge(job.resources, job.train.micro_batches, supply)
    assert fit(request, supply) is None
    return shortfall(request, None, supply)


def test_the_cluster_file_is_valid_private_and_scales_from_zero():
    config = read("cluster.yaml")
    validate_config(prepare_config(copy.deepcopy(config)))
    with pytest.raises(jsonschema.ValidationError):
        validate_config(prepare_config(config | {"idle_timeout": 5}))
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert "security_group" not in config["provider"] and config.get("auth_mode", "token") == "token"
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    assert f"ray=={config['docker']['image'].split(':')[1].split('-')[0]}" in (ROOT / "constraints.txt").read_text()

    pool = "resources.encoders={actors: 2, accelerator_type: L4}"
    job = Job.load(ROOT / "jobs/sd15-lora.yaml", ["resources.workers=[1,2]", pool])
    assert [max(bundle) for bundle in asked_of(config, job)] == ["accelerator_type:L40S"] * 2 + [
        "accelerator_type:L4"
    ] * 2


class Strict(pydantic.BaseModel):
    """The fields of KubeRay's ray.io/v1 types that the RayJob may use. No package carries its CRD."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True)


class Group(Strict):
    rayStartParams: dict[str, str]
    template: dict[str, Any]


class HeadGroup(Group):
    serviceType: Literal["ClusterIP"]


class WorkerGroup(Group):
    groupName: str
    replicas: int
    minReplicas: int
    maxReplicas: int


class AutoscalerOptions(Strict):
    version: Literal["v1", "v2"]
    idleTimeoutSeconds: int


class RayClusterSpec(Strict):
    rayVersion: str
    enableInTreeAutoscaling: bool
    autoscalerOptions: AutoscalerOptions
    headGroupSpec: HeadGroup
    workerGroupSpecs: list[WorkerGroup]


class RayJobSpec(Strict):
    entrypoint: str
    runtimeEnvYAML: str
    backoffLimit: int
    shutdownAfterJobFinishes: bool
    ttlSecondsAfterFinished: int
    rayClusterSpec: RayClusterSpec


def test_the_rayjob_is_valid_and_its_command_asks_for_gpus():
    manifest = read("jobs/kuberay-rayjob.yaml")
    assert (manifest["apiVersion"], manifest["kind"]) == ("ray.io/v1", "RayJob")
    spec = RayJobSpec.model_validate(manifest["spec"])

    def check_pod(template):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": manifest["metadata"], **template}
        kubernetes_validate.validate(pod, "1.34", strict=True)

    for group in (spec.rayClusterSpec.headGroupSpec, *spec.rayClusterSpec.workerGroupSpecs):
        check_pod(group.template)
    with pytest.raises(kubernetes_validate.ValidationError):
        check_pod({"spec": group.template["spec"] | {"toleration": []}})

    config = _derive_autoscaling_config_from_ray_cr(manifest | {"spec": manifest["spec"]["rayClusterSpec"]})
    *_, verb, file = (words := shlex.split(spec.entrypoint))[:5]
    assert verb == "train" and asked_of(config, Job.load(ROOT / file, words[5:])) == [{"GPU": 1}] * 8
    assert (
        RuntimeEnv(**yaml.safe_load(spec.runtimeEnvYAML)).env_vars()
        == RuntimeEnv(**read("jobs/runtime-env.yaml")).env_vars()
    )


def test_under_kuberay_the_groups_come_from_the_raycluster(tmp_path, monkeypatch):
    manifest = read("jobs/kuberay-rayjob.yaml")
    resource = manifest | {"spec": manifest["spec"]["rayClusterSpec"]}
    client = mock.create_autospec(node_provider.KubernetesHttpApiClient)
    client.return_value.get.return_value = resource
    monkeypatch.setattr(node_provider, "KubernetesHttpApiClient", client)
    monkeypatch.setattr(capacity, "_POD_NAMESPACE", write(tmp_path / "namespace", "team\n"))
    monkeypatch.setenv("RAY_CLUSTER_NAME", "fox")
    groups = capacity._read_on_head("a session with no monitor")
    assert groups == [Nodes(1, 0, 0), Nodes(10, 8, 0), Nodes(8, 6, 1)]
    client.assert_called_once_with("team")
    client.return_value.get.assert_called_once_with("rayclusters/fox")
    resource["spec"]["enableInTreeAutoscaling"] = False
    assert capacity._read_on_head("a session with no monitor") == []
