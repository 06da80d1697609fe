"""A submitted job on two hosts: network namespaces that this test makes, each with a disk that the other lacks.

Each knows its own name as a loopback address, as Ubuntu's hosts do, and nothing tells gloo which interface to use.
"""

import json
import shutil
import signal
import sys

import pytest
import yaml

from testing import clusters, network, s3
from testing.helpers import ROOT, column, write
from testing.network import HEAD, OTHER, inside

# The second host has a home and temporary folders of its own, at the same paths.
OWN_DISK = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs disk "$HOME" && exec "$@"', "sh"]
OWN_NAME = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
# As a run does, it still needs the cluster after it is told to stop.
COMMAND = """
import os, signal, socket, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("The command runs.", flush=True)
signal.sigwait([signal.SIGTERM])
time.sleep(1)
socket.create_connection(os.environ["RAY_ADDRESS"].split(":"))
raise SystemExit(7)
"""


def start(cluster, *options, before=()):
    script = [sys.executable, ROOT / "jobs/start_cluster.py", f"--head={HEAD}", f"--port={cluster.port}", "--nodes=2"]
    resources = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={200 << 20}"]
    return cluster.start([*OWN_NAME, *before, *script, *resources, *options])


@pytest.fixture
def other_host():
    """The test runs on the head's network. This is the process that holds the other's."""
    if not network.possible():
        pytest.skip(network.NEEDS)
    with network.two_hosts() as link:
        yield link.other


def check_doctor(cluster, trial, data):
    """While a run holds every CPU. The cache is on the head's own disk."""
    places = (data, "output=s3://bucket/runs/other", f"cache.path={cluster.folder / 'cache'}")
    doctor = cluster.command("doctor", trial.file, *places, "--json", "--seconds=300")
    assert doctor.process.wait(clusters.WAIT_SECONDS) == 0, doctor.output
    found = {one["name"]: (one["status"], one["detail"]) for one in json.loads(doctor.output)["checks"]}
    for name in ("same_versions", "node_model", "node_data", "shared_output"):
        assert found[name][0] == "passed" and found[name][1].startswith("On 2 nodes: "), found
    assert found["shared_cache"][0] == "passed", found
    assert f"Not on localhost ({OTHER}): A run works, but" in found["shared_cache"][1]
    assert HEAD not in found["shared_cache"][1] and not list(cluster.folder.glob(".doctor*"))
    assert found["precision"] == ("skipped", "It is in use, and the check would disturb that.")
    assert found["collective"][0] == "passed" and "2 ranks on 2 nodes" in found["collective"][1], found


def test_submit_stop_and_submit_again_with_data_and_output_on_s3(other_host, trial, ddpm, photos, tmp_path):
    with s3.server(HEAD) as store, clusters.cluster(HEAD, **trial.environment, **network.ENVIRONMENT) as cluster:
        assert not cluster.environment.get("GLOO_SOCKET_IFNAME")
        with inside(other_host):
            other = start(cluster, before=OWN_DISK)
        head = start(cluster, f"--dashboard-port={cluster.dashboard}", "--", sys.executable, "-c", COMMAND)
        head.says("The command runs.")

        project = tmp_path / "project"
        shutil.copytree(ddpm, project / "model")
        write(project / "job.yaml", trial.job.replace({"model.path": "./model"}).model_dump_json())
        environment = yaml.safe_load((ROOT / "jobs/runtime-env.yaml").read_text())
        write(project / "runtime-env.yaml", yaml.safe_dump(environment))

        def job(verb, *arguments):
            address = f"--address=http://127.0.0.1:{cluster.dashboard}"
            return cluster.start([clusters.RAY, "job", verb, address, *arguments], project)

        def submit(name, *overrides):
            options = (f"--submission-id={name}", "--working-dir=.", "--runtime-env=runtime-env.yaml")
            train = ("python", "-m", "orchestrator", "train", "job.yaml", "resources.workers=2", data)
            return job("submit", *options, "--", *train, *overrides)

        data = f"data.path={store.upload(photos, 'photos')}"
        local = submit("local", "output=runs/fox")
        assert local.process.wait(clusters.WAIT_SECONDS) != 0 and "exit code 2" in local.output, local.output
        assert "cannot see the output" in local.output and "Restart" not in local.output
        assert (cluster.folder / "orchestrator-outputs/runs/fox/job.yaml").exists()

        first = submit("first", "output=s3://bucket/runs/fox", "train.checkpoint_every=100000")
        trial.goes_on(first, 15, workers=2)
        assert [len(node.titled("RayTrainWorker")) for node in (head, other)] == [1, 1]
        check_doctor(cluster, trial, data)
        assert job("stop", "first").process.wait(120) == 0
        first.process.wait(60)
        stopped = len(trial.steps)

        write(project / "notes.txt", "another upload, which Ray unpacks under another name")
        second = submit("second", "output=s3://bucket/runs/fox", f"train.steps={stopped + 10}")
        assert second.process.wait(clusters.WAIT_SECONDS) == 0, second.output
        assert (
            f"carrying on from step {stopped}." in second.output and f"Finished at step {stopped + 10}" in second.output
        )
        assert "pid=" not in second.output and s3.SECRET not in second.output
        store.download("runs/fox", tmp_path / "run")

        processes = head.titled("") + other.titled("")
        head.process.send_signal(signal.SIGUSR1)
        assert (head.process.wait(60), other.process.wait(60)) == (7, 0), head.output + other.output
        assert not [one for one in processes if one.is_running() and one.status() != "zombie"]

    assert set(column(trial.check(tmp_path / "run", "finished", resumed_at=stopped), "workers")) == {2}
    assert (tmp_path / "run/model/model_index.json").exists()
