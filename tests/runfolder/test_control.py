"""The files through which a process shows that it is alive, and takes requests."""

import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest

from orchestrator import JobError
from orchestrator.runfolder import control
from orchestrator.runfolder.control import ControlClient, ControlServer
from orchestrator.storage import Location
from testing.helpers import write


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(control, "POLL_SECONDS", (0.01, 0.05))
    monkeypatch.setattr(control, "BEAT_SECONDS", (0.02, 0.05))


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("s3")
    return Location.parse(tmp_path if request.param == "disk" else f"s3://bucket/{tmp_path.name}")


def eventually(function):
    deadline = time.monotonic() + 60
    while not (result := function()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def left_by(folder, **changes):
    """The record of a process that was killed."""
    with ControlServer(folder):
        record = ControlClient(folder).read()
    (folder / ".control/process.json").write(record.model_copy(update=changes).model_dump_json().encode())
    return ControlClient(folder).read()


def test_several_requests_at_once_each_get_their_answer_and_nothing_is_left(folder):
    client, taken = ControlClient(folder), []
    with ControlServer(folder, lambda: {"step": 3}) as server, ThreadPoolExecutor() as threads:
        process = client.live()
        assert process.state == {"step": 3}
        requests = [client.send(process, action, True) for action in ("checkpoint", "validate", "checkpoint")]
        client.send(process, "validate", False)
        answers = threads.map(client.wait, requests)
        eventually(lambda: taken.extend(server.take()) or len(taken) == 4)
        for request in taken:
            server.answer(request, {"id": request.id})
        assert [answer["id"] for answer in answers] == [request.id for request in requests]
        assert server.stop is None
        stop = client.send(process, "stop", True)
        assert eventually(lambda: server.stop) == stop and not server.take()
    assert client.wait(stop) is None and client.live() is None and not list(folder.walk())


def test_an_answer_outlives_its_process(folder):
    client = ControlClient(folder)
    with ControlServer(folder) as server:
        request = client.send(client.live(), "checkpoint", True)
        server.answer(eventually(server.take)[0], {"step": 7})
    assert client.wait(request) == {"step": 7} and not list(folder.walk())


def test_a_later_process_acts_on_no_request_to_an_earlier_one_and_on_no_damaged_one(tmp_path):
    client = ControlClient(folder := Location.parse(tmp_path))
    client.send(earlier := left_by(folder), "stop", False)
    with ControlServer(folder) as server:
        client.send(earlier, "stop", False)
        write(tmp_path / ".control/request-0.json", '{"action": "stop"')
        sent = client.send(client.live(), "checkpoint", False)
        assert eventually(server.take) == [sent] and server.stop is None


def test_a_refusal_reaches_the_sender_also_if_it_was_not_shown_yet(tmp_path):
    client = ControlClient(folder := Location.parse(tmp_path))
    with ControlServer(folder) as server:
        before, server.refusals = client.live(), {"validate": "No."}
        with pytest.raises(JobError, match=r"^No\.$"):
            client.wait(client.send(before, "validate", True))
        with pytest.raises(JobError, match=r"^No\.$"):
            client.send(client.live(), "validate", False)


@pytest.mark.parametrize("skew", [0, -(10**7), 10**7])
def test_another_machines_process_lives_while_its_file_changes_whatever_its_clock(tmp_path, monkeypatch, skew):
    client, real = ControlClient(folder := Location.parse(tmp_path)), time.time
    monkeypatch.setattr(ControlClient, "_lives_here", lambda *_: None)
    monkeypatch.setattr(control, "_LEAST_BEATS", 3000)
    with ControlServer(folder), monkeypatch.context() as patch:
        patch.setattr(ControlClient, "read", lambda self, read=ControlClient.read: skewed(read(self), skew))
        assert client.live()
    monkeypatch.setattr(control, "_LEAST_BEATS", 2)
    monkeypatch.setattr(control, "SILENT_SECONDS", 0.05)
    record = left_by(folder, time=real() + skew)
    assert client.live() is None and client.wait(client.send(record, "checkpoint", True)) is None


def skewed(record, skew):
    return record.model_copy(update={"time": record.time + skew})


def test_on_this_machine_the_process_decides_though_it_cannot_write(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "SILENT_SECONDS", 0.05)
    (tmp_path / "run").mkdir()
    client = ControlClient(folder := Location.parse(tmp_path / "run"))
    record = left_by(folder, time=time.time() - 5)
    assert client.live() == record
    assert ControlClient(Location.parse(shutil.copytree(folder.path, tmp_path / "copy"))).live() is None
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    for changes in ({"pid": ended.pid}, {"started": record.started - 100}):
        left_by(folder, **changes)
        assert client.live() is None
    write(tmp_path / "run/.control/process.json", json.dumps({"pid": "x"}))
    assert client.live() is None


@pytest.mark.parametrize(("failing", "times"), [("remove", 100), ("write", 100), ("read", 1)])
def test_a_process_that_lives_on_has_ended_though_storage_fails_as_it_leaves(tmp_path, monkeypatch, failing, times):
    monkeypatch.setattr(control, "POLL_SECONDS", (1000, 1000))
    client, real, left = ControlClient(folder := Location.parse(tmp_path)), getattr(Location, failing), [times]

    def fail(*given):
        left[0] -= 1
        if left[0] >= 0:
            raise PermissionError
        return real(*given)

    with monkeypatch.context() as patch, ControlServer(folder):
        request = client.send(client.live(), "stop", True)
        patch.setattr(Location, failing, fail)
    assert left[0] < times and client.live() is None and client.wait(request) is None


def test_a_process_that_has_long_been_silent_lives_only_if_it_is_suspended(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "SILENT_SECONDS", 0.02)
    client = ControlClient(folder := Location.parse(tmp_path))
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        record = left_by(folder, time=0, pid=child.pid, started=control._started(process))
        assert client.live() is None and client.wait(client.send(record, "stop", True)) is None
        try:
            child.send_signal(signal.SIGSTOP)
            eventually(lambda: process.status() == psutil.STATUS_STOPPED)
            assert "suspended" in client.live().state["activity"]
        finally:
            child.kill()


def test_a_file_that_was_replaced_while_it_was_read_is_read_again(tmp_path, monkeypatch):
    record = left_by(folder := Location.parse(tmp_path))
    whole = record.model_dump_json().encode()
    monkeypatch.setattr(Location, "read", mock.Mock(side_effect=[whole[:-1], whole]))
    assert ControlClient(folder).read() == record


def test_a_process_that_was_taken_for_dead_leaves_its_successors_file(tmp_path, monkeypatch):
    monkeypatch.setattr(control, "BEAT_SECONDS", (1000, 1000))
    client = ControlClient(folder := Location.parse(tmp_path))
    first = ControlServer(folder).__enter__()
    with ControlServer(folder, lambda: {"step": 2}):
        first.__exit__()
        assert client.live().state == {"step": 2}


def test_an_idle_poll_is_one_request_and_an_outage_passes(s3, monkeypatch):
    monkeypatch.setattr(control, "POLL_SECONDS", (1000, 1000))
    client = ControlClient(folder := Location.parse("s3://bucket/idle"))
    with ControlServer(folder) as server:
        s3.control()
        server._poll(), server._beat()
        assert s3.control()["requests"] == 2
    monkeypatch.setattr(control, "POLL_SECONDS", (0.01, 0.01))
    with ControlServer(folder) as server:
        s3.control(status=503)
        beats = server._beats
        eventually(lambda: server._beats > beats + 1)
        s3.control()
        assert [client.send(client.live(), "validate", False)] == eventually(server.take)
