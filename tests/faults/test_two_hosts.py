"""A submitted job on two hosts: network namespaces that this test makes, each with a disk that the other lacks."""

import shutil

import pytest
import yaml

from testing import clusters, network, s3
from testing.helpers import ROOT, column, write
from testing.network import HEAD, OTHER, inside


@pytest.fixture
def other_host():
    """The test runs on the head's network. This is the process that holds the other's."""
    if not network.possible():
        pytest.skip(network.NEEDS)
    with network.two_hosts() as link:
        yield link.other


def test_submit_stop_and_submit_again_with_data_and_output_on_s3(other_host, trial, ddpm, photos, tmp_path):
    with s3.server(HEAD) as store, clusters.cluster(HEAD, **trial.environment, **network.ENVIRONMENT) as cluster:
        cluster.head("--num-cpus=1", f"--node-ip-address={HEAD}", jobs=True)
        # The second host has a home and temporary folders of its own, at the same paths.
        own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs disk "$HOME" && exec "$@"', "sh"]
        with inside(other_host):
            cluster.add_host(1, OTHER, own_disk)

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
        assert [len(node.titled("RayTrainWorker")) for node in cluster.nodes.values()] == [1, 1]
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

    assert set(column(trial.check(tmp_path / "run", "finished", resumed_at=stopped), "workers")) == {2}
    assert (tmp_path / "run/model/model_index.json").exists()
