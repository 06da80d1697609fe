"""When the private Ray's block is left, every process of it has ended, and no other."""

import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest
import ray

from orchestrator.cluster.connection import embedded
from testing.helpers import wait_until

SLEEP = [sys.executable, "-c", "import time; time.sleep(300)"]


def working_in(folder):
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cwd() == str(folder) and process.status() != "zombie":
                found.add(process)
    return found - {psutil.Process()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for process in working_in(tmp_path):
        process.kill()


def test_late_and_slow_processes_have_ended_and_the_callers_own_has_not(folder, monkeypatch):
    """A worker may start while Ray shuts down. And on a full machine, one runs on for a while after it was killed."""
    shutdown, kill, late = ray.shutdown, psutil.Process.kill, []

    def shutdown_after_another_start():
        known = working_in(folder)
        for number in range(2):  # other variables need another process
            ray.remote(num_cpus=0, runtime_env={"env_vars": {"NUMBER": str(number)}})(lambda: None).remote()
        wait_until(lambda: late.extend(working_in(folder) - known) or late, own)
        shutdown()

    def kill_if_there(process):
        with suppress(psutil.Error):
            kill(process)

    @ray.remote
    def start_a_process():
        """A grandchild, since a worker may kill its own children as it exits."""
        arguments = ["sh", "-c", '"$@" & echo $!; wait', "sh", *SLEEP]
        shell = subprocess.Popen(arguments, env={}, stdout=subprocess.PIPE, start_new_session=True)
        return int(shell.stdout.readline())

    with monkeypatch.context() as patch, embedded(num_cpus=1, num_gpus=0):
        own = subprocess.Popen(SLEEP)
        assert psutil.Process(ray.get(start_a_process.remote())) in working_in(folder)
        patch.setattr(ray, "shutdown", shutdown_after_another_start)
        # Ray kills a raylet that has not ended its workers within a second.
        patch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)
        patch.setattr(psutil.Process, "kill", lambda process: threading.Timer(0.5, kill_if_there, [process]).start())
    assert late and working_in(folder) == {psutil.Process(own.pid)}
    own.kill()
    own.wait()
