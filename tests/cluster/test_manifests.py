"""cluster.yaml, the RayJob, the Dockerfile and the runtime environment, against their schemas."""

import copy
import re
import shlex
import tomllib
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
    prepared = prepare_config(copy.deepcopy(config))
    assert prepared["head_setup_commands"] == prepared["worker_setup_commands"] == []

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


class AuthOptions(Strict):
    mode: Literal["token"]


class RayClusterSpec(Strict):
    rayVersion: str
    authOptions: AuthOptions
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
    assert f"ray=={spec.rayClusterSpec.rayVersion}" in (ROOT / "constraints.txt").read_text().split()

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


def test_a_forgotten_placeholder_stops_the_head_and_names_nobody_elses_image():
    config, cluster = read("cluster.yaml"), read("jobs/kuberay-rayjob.yaml")["spec"]["rayClusterSpec"]
    (machine_image,) = {group["node_config"]["ImageId"] for group in config["available_node_types"].values()}
    assert machine_image.startswith("REPLACE")
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    images = {one["image"] for group in groups for one in group["template"]["spec"]["containers"]}
    (image,) = images | {config["docker"]["image"]}
    assert re.fullmatch("REPLACE[A-Z-]+", image)  # no repository may have capitals in its name


def instructions(name):
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [shlex.split(line)[1:] for line in lines if line.startswith(f"{name} ")]


def test_the_image_has_the_extras_of_the_ready_jobs():
    needed = set()
    for file in (ROOT / "jobs").glob("*.yaml"):
        if "model" in read(file):
            job = Job.load(file)
            uses = {
                "bitsandbytes": job.model.quantize != "none" or job.train.optimizer == "adamw8bit",
                "edges": any(one.conditioning == "canny" for one in job.data.sets),
                "prodigy": job.train.optimizer == "prodigy",
                "video": bool(job.data.frame_counts),
            }
            needed |= {extra for extra, used in uses.items() if used} | {"wandb", "mlflow"} & set(job.tracking.to)
    ((argument,),) = instructions("ARG")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(argument.removeprefix("EXTRAS=").split(",")) == needed <= set(extras)
    assert any({"/source[${EXTRAS}]", "boto3", "--constraint"} <= set(words) for words in instructions("RUN"))


def test_the_image_is_given_the_files_that_it_copies_and_no_others():
    ignored = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    given = {file for line in ignored if line.startswith("!") for file in ROOT.glob(line[1:])}
    copied = {source for *sources, _ in instructions("COPY") for source in sources}
    assert ignored[0] == "*" and copied == {file.relative_to(ROOT).parts[0] for file in given}
    assert ROOT / read("jobs/kuberay-rayjob.yaml")["spec"]["entrypoint"].split()[4] in given
