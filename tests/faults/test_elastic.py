"""A run grows and shrinks with its cluster."""

import itertools
import sys

import pytest
import yaml
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

from testing import clusters, datasets_on_disk, models
from testing.helpers import SHAPES, column, write
from tests.faults import servers
from tests.faults.conftest import LEAD, Trial

SHARD_SERVER = "ray::ShardServer"


@pytest.fixture
def trial_on_shards(tmp_path, ddpm):
    """Compressed tars have no random access, so a shard server reads them."""
    shards = datasets_on_disk.compressed_tars(tmp_path / "shards", datasets_on_disk.photographs(23, SHAPES), 8)
    return Trial(tmp_path, ddpm, shards)


def test_a_shard_server_dies_then_three_workers_then_two_on_a_spot_notice_with_a_private_model(
    trial_on_shards, cluster, ddpm, tmp_path
):
    trial, pinned, later = trial_on_shards, "a" * 40, "b" * 40
    commits = {pinned: ddpm}
    with servers.hub(commits) as hub, servers.metadata() as metadata:
        cluster.environment |= {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "hf")}
        cluster.head(), cluster.add(1, HF_HOME=str(tmp_path / "hf-1"))
        places = ("model.path=owner/private", f"output={tmp_path / 'run'}", "train.checkpoint_every=100000")
        size = ("resources.workers=[1,8]", "resources.max_failures=0")
        command = cluster.command("train", trial.file, *places, *size, HF_TOKEN=servers.TOKEN)
        trial.goes_on(command, workers=1)
        assert "at most that many of 8 workers" in command.output

        _, node = cluster.hosting(SHARD_SERVER)
        (server,) = node.titled(SHARD_SERVER)
        server.kill()
        trial.goes_on(command, LEAD, workers=1)
        assert len(node.titled(SHARD_SERVER)) == 1 and command.output.count("Starting") == 1

        commits[later] = models.ddpm(tmp_path / "later", layers_per_block=2)
        first = trial.worker(0)
        cluster.add(2, HF_HOME=str(tmp_path / "hf-2"))
        command.says("There is room for 3 workers. Loading the model on 2 more")
        trial.goes_on(command, 5, workers=1)
        trial.goes_on(command, workers=3)
        assert trial.worker(0) == first
        staying = [trial.worker(1), trial.worker(2)]

        doomed = list(cluster.nodes)[1]
        watcher = [sys.executable, "-m", "orchestrator.cluster.spot", cluster.address, metadata.url, doomed]
        cluster.start(watcher).until(lambda: metadata.asked > 1)
        assert "taken away" not in command.output
        metadata.notice = True
        command.says("A worker's node is being taken away. Taking a checkpoint.")
        trial.goes_on(command, workers=2)
        assert [trial.worker(0), trial.worker(1)] == staying
        trial.stop(command)

    run = trial.check(tmp_path / "run")
    assert [workers for workers, _ in itertools.groupby(column(run, "workers"))] == [1, 3, 2]
    assert len(trial.steps) == run.summary["steps"]  # no step was lost and computed again
    assert [commit for commit, name in hub.downloads if name.endswith(".safetensors")] == [pinned] * 2  # once a node
    written = [path for folder in (cluster.folder, tmp_path / "run") for path in folder.rglob("*") if path.is_file()]
    assert any(path.name.startswith("worker-") for path in written)
    assert [path for path in written if servers.TOKEN.encode() in path.read_bytes()] == []


def autoscaled(cluster):
    def group(resources, most):
        resources = resources | {"object_store_memory": 200 << 20}
        return {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}

    switches = ("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check", "launch_multiple")
    provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    config = {
        "cluster_name": "local",
        "max_workers": 4,
        "idle_timeout_minutes": 0.2,
        "upscaling_speed": 10,
        "provider": {"type": "external", "module": provider, "head_node_id": FAKE_HEAD_NODE_ID}
        | {"gcs_address": cluster.address}
        | dict.fromkeys(switches, True),
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": group({"CPU": 0}, 0),
            "cpu": group({"CPU": 2}, 2),
            "gpu": group({"CPU": 2, "GPU": 1}, 1),
        },
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
    }
    for commands in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
        config[f"{commands}_commands"] = []
    write(cluster.folder / "scaling.yaml", yaml.safe_dump(config))
    return cluster.head(
        "--autoscaling-config=~/scaling.yaml",  # as cluster.yaml gives it
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
        CUDA_VISIBLE_DEVICES="999",  # the GPU nodes have none that torch can use, on any machine
    )


def test_the_autoscaler_adds_cpu_nodes_for_a_starved_job_and_gpu_nodes_only_for_a_gpu_job(trial, cluster, tmp_path):
    head = autoscaled(cluster)

    def nodes():
        """Whether each, the head aside, has a GPU."""
        raylets = [" ".join(process.cmdline()) for process in head.titled("/raylet/raylet ")]
        return [",GPU,1" in line for line in raylets if f"--node_id={FAKE_HEAD_NODE_ID}" not in line]

    write(tmp_path / "slow-decoder", "")
    trial.set_pace(0.02)
    command = cluster.command("train", trial.file, f"output={tmp_path / 'run'}", "resources.gpus_per_worker=0")
    command.says("Waiting for room for 1 CPU worker. 0 GPUs and 0 CPUs are free; the autoscaler was asked for more.")
    trial.goes_on(command)
    assert nodes() == [False]
    command.says("There is room for more actors")  # two or three, by how fast this machine computes a step
    command.until(lambda: len(head.titled("MapBatches(Decode)")) > 1)
    trial.goes_on(command, 40)
    assert nodes() == [False, False]
    trial.stop(command)
    summary = trial.check(tmp_path / "run").summary
    assert summary["restarts"] == 0 and summary["actors"] > 1
    head.until(lambda: nodes() == [], seconds=90)

    command = cluster.command("train", trial.file, f"output={tmp_path / 'gpu'}")
    assert command.process.wait(clusters.WAIT_SECONDS) == 2 and nodes() == [True]
    assert "Waiting for room for 1 GPU worker" in command.output and "This node has a GPU, but torch" in command.output
    assert command.output.count("Starting") == 1 and "CPU worker" not in command.output
