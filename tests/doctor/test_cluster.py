"""`doctor`'s judgement of a cluster. tests/faults/test_two_hosts.py runs it on a real one."""

import json
import shutil
import socket
import sys
from unittest import mock

import pytest

from orchestrator.cluster.capacity import Nodes
from orchestrator.doctor import checks, cluster, findings, node, runner, sharing
from orchestrator.doctor.checks import Failed, Result, Skipped
from orchestrator.doctor.cluster import Examination, Node
from orchestrator.doctor.node import Facts
from orchestrator.runfolder import RunFolder
from orchestrator.storage import Location
from testing.helpers import command_here, job_for, write_folder

VERSIONS = {"torch": "2.13.0"}


def host(name, cpus=8, gpus=0, is_idle=True):
    return Node(name, name, f"address of {name}", Nodes(1, cpus, gpus), is_idle)


@pytest.fixture
def examine(monkeypatch):
    """Returns the results by name, and for each later round the nodes' checks and the nodes whose GPUs were held."""

    def run(nodes, facts=(), dead=()):
        rounds = []

        def ask(self, calls, function, seconds, holding=()):
            if function is node.facts:
                return {one: dict(facts).get(one.name, Facts(VERSIONS, "580", 1)) for one in calls}
            rounds.append(({one.name: call[0] for one, call in calls.items()}, [one.name for one in holding]))
            return {one: [Result(check.name, "passed", "x") for check in call[0]] for one, call in calls.items()}

        monkeypatch.setattr(Examination, "_ask", ask)
        monkeypatch.setattr(cluster, "live_nodes", lambda: nodes)
        monkeypatch.setattr(cluster, "unreachable_nodes", lambda: set(dead))
        monkeypatch.setattr(cluster, "this_node", lambda: nodes[0].id)
        monkeypatch.setattr(cluster, "versions", lambda: VERSIONS)
        return {one.name: one[1:] for one in Examination(None, 10).results()}, rounds

    return run


def test_free_gpus_are_held_and_each_is_a_rank(examine):
    found, (first, second) = examine([host("head", 0), host("cpus"), host("a", gpus=2), host("b", gpus=1)])
    assert first[1] == second[1] == ["a", "b"]
    assert [check.name for check in first[0]["cpus"]] == list(checks.ON_EVERY_NODE)
    assert [one.arguments[2:5] for own in second[0].values() for one in own] == [(0, 3, 0), (1, 3, 1), (2, 3, 0)]
    assert found["collective"] == ("passed", "3 ranks on 2 nodes sum their gradients with nccl, at x.")


@pytest.mark.parametrize(
    ("setting", "places"),
    [("gpus_per_worker=auto", 1), ("gpus_per_worker=0", 1), ("gpus_per_worker=1", 0), ("accelerator_type=H100", 0)],
)
def test_a_job_that_needs_a_gpu_is_not_tried_on_a_cpu_node(tmp_path, setting, places):
    job = job_for(tmp_path / "model", tmp_path / "data", tmp_path / "run", f"resources.{setting}")
    assert cluster.trains_on([host("cpus")], job) == ([host("cpus")] * places, False)


def test_a_gpu_in_use_is_left_alone(examine):
    found, (first, second) = examine([host("a", gpus=2), host("b", gpus=2, is_idle=False)])
    assert (first[1], second[1]) == (["a"], [])
    assert [check.name for check in first[0]["b"]] == list(checks.ON_EVERY_NODE)
    assert found["driver"][1].startswith("On 1 node: x Not on b: It is in use")
    assert "with gloo" in found["collective"][1] and "NCCL was not tried" in found["collective"][1]


@pytest.mark.skipif(sys.platform != "linux", reason="Ray uses /dev/shm only on Linux")
def test_shared_memory_that_the_nodes_own_object_store_has_filled_is_no_fault(examine):
    _, ((asked, _),) = examine([host("a")])
    (check,) = (one for one in asked["a"] if one.name == "shared_memory")
    for total, status in ((10**10, "passed"), (1 << 20, "failed")):
        with mock.patch("shutil.disk_usage", return_value=mock.Mock(total=total, free=0)):
            assert runner.run(check, None).status == status


def test_each_fault_names_its_node_and_the_others_are_still_checked(examine):
    facts = {"old": Facts({"torch": "2.11.0"}, None, 1), "hidden": Facts(VERSIONS, None, 1, "lo"), "mute": "No answer."}
    found, ((asked, _),) = examine([host(name) for name in ("good", "dead", *facts)], facts, dead=["dead"])
    assert list(asked) == ["good", "old", "hidden"]
    assert {name for name, (status, _) in found.items() if status == "failed"} == {
        "nodes",
        "same_versions",
        "collective",
    }
    assert found["nodes"][1].startswith("On dead: Ray counts it") and found["nodes"][1].endswith("On mute: No answer.")
    assert found["same_versions"][1].startswith("On old: torch is 2.11.0, not 2.13.0")
    assert found["collective"][1].startswith("On hidden: GLOO_SOCKET_IFNAME is lo")


def test_a_node_with_other_data_or_weights_at_the_same_path_fails(ddpm, tmp_path):
    model, data = shutil.copytree(ddpm, tmp_path / "model"), write_folder(tmp_path / "data", 3)
    job = job_for(model, data, tmp_path / "run")
    before = [runner.run(check, job) for check in checks.JOB_ON_NODES]
    weights = next(model.rglob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"else")
    next(data.glob("*.png")).unlink()
    for check, first in zip(checks.JOB_ON_NODES, before, strict=True):
        by_node = findings.like("a", {"a": first, "b": first, "c": runner.run(check, job)}, "Share it.")
        assert [one.status for one in by_node.values()] == ["passed", "passed", "failed"]
        assert findings.merged(check.name, by_node).detail.startswith("On c: ")


def test_a_mark_makes_no_folder_and_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "_SIGHT_SECONDS", 0)
    place = Location.parse(tmp_path / "runs/fox")
    with sharing.marked(place) as mark:
        assert "can be written" in sharing.shared(None, "output", place, mark)
    assert not list(tmp_path.iterdir())
    with pytest.raises(Failed, match="Set output to object storage"):
        sharing.shared(None, "output", place, mark)
    with pytest.raises(Skipped, match=r"A run works, but .* Set cache.path to object storage"):
        sharing.shared(None, "cache.path", place, mark)


def test_a_run_may_begin_in_an_output_that_has_a_mark(tmp_path):
    with sharing.marked(place := Location.parse(tmp_path)):
        assert list(tmp_path.iterdir()) and RunFolder(place).is_free()


def test_a_cluster_that_is_not_there_is_one_failed_check(monkeypatch, capsys):
    monkeypatch.setattr(runner, "results", lambda wanted, job, _: [runner.run(check, job) for check in wanted])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{deaf.getsockname()[1]}")
        assert command_here("doctor", "--json") == 1
    (found,) = json.loads(capsys.readouterr().out)["checks"]
    assert (found["name"], found["status"]) == ("cluster", "failed") and "No Ray cluster answers" in found["detail"]
