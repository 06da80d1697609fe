"""The command, with the Ray that it starts or joins."""

import ipaddress
import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import psutil
import pytest

from orchestrator import Run
from testing.clusters import free_port
from testing.helpers import ROOT, column, command_here, wait_until, write

# Loaded by every Python process of a run. It notes each address asked for, and lets only loopback through.
WATCHER = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        address = arguments[0] if event == "socket.getaddrinfo" else arguments[1]
        host = address[0] if isinstance(address, tuple) else address if event == "socket.getaddrinfo" else None
        if host and host not in ("127.0.0.1", "::1", "localhost", os.uname().nodename):
            with open(os.environ["WATCHER_LOG"], "a") as log:
                print("outside", host, sys.argv[0], file=log)
            raise OSError("only loopback")

sys.addaudithook(watch)
with open(os.environ["WATCHER_LOG"], "a") as log:
    print("watching", file=log)
"""


def marked(mark):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            # Ray's workers overwrite their environment with their title, so their folder tells too.
            if process.status() != "zombie" and mark in (process.environ().get("TEST_MARK"), process.cwd()):
                found.append(process)
    return found


@pytest.mark.on_ray
def test_embedded_ray_stays_on_loopback_stops_on_ctrl_c_and_leaves_nothing(job_file, tmp_path):
    write(tmp_path / "site/sitecustomize.py", WATCHER)
    mark = uuid.uuid4().hex
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    environment |= {"WATCHER_LOG": str(tmp_path / "log"), "TEST_MARK": mark}
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), str(ROOT)])}
    arguments = [sys.executable, "-m", "orchestrator", "train", "fox.yaml", "train.steps=100000", "resources.workers=2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(arguments, cwd=job_file.parent, env=environment, start_new_session=True, **pipes)
    try:
        metrics = job_file.parent / "runs/fox/metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 3, process)
        family, listening = psutil.Process(process.pid).children(recursive=True), []
        for member in [psutil.Process(process.pid), *family]:
            with suppress(psutil.Error):
                listening += [
                    (one.laddr.ip, member.name()) for one in member.net_connections() if one.status == "LISTEN"
                ]
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()

    assert (process.returncode, err) == (1, "")
    assert "Run the same command to carry on" in out
    run = Run(job_file.parent / "runs/fox")
    assert run.summary["status"] == "interrupted"
    assert column(run, "step") == list(range(1, run.summary["steps"] + 1))
    assert (job_file.parent / f"runs/fox/checkpoints/step-{run.summary['steps']:08d}/manifest.json").exists()

    def is_loopback(address):
        return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback

    assert len(listening) > 5 and [one for one in listening if not is_loopback(one[0])] == []
    log = (tmp_path / "log").read_text().splitlines()
    assert len(log) > 5 and set(log) == {"watching"}
    alive = [member for member in family if member.is_running() and member.status() != "zombie"]
    assert alive + marked(mark) == []


def test_a_dead_ray_address_is_a_plain_error(job_file, monkeypatch, capsys):
    monkeypatch.chdir(job_file.parent)
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    assert command_here("train", job_file) == 2 and "No Ray cluster answers" in capsys.readouterr().err


@pytest.mark.on_ray
def test_closing_the_terminal_stops_the_run_with_a_checkpoint(job_file):
    ours, theirs = os.openpty()
    # A session of its own, whose controlling terminal is the new one: the kernel then sends the hang-up itself.
    login = "import os, signal, sys; os.login_tty(0); signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # also under nohup
    login += "; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    arguments = [sys.executable, "-c", login, "-m", "orchestrator", "train", "fox.yaml", "train.steps=100000"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    process = subprocess.Popen(arguments, cwd=job_file.parent, env=environment, stdin=theirs)
    try:
        metrics = job_file.parent / "runs/fox/metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 3, process)
        for descriptor in (ours, theirs):
            os.close(descriptor)
        os.killpg(process.pid, signal.SIGHUP)  # as a shell passes it on to the whole job
        assert process.wait(120) == 1
    finally:
        process.kill()
    run = Run(job_file.parent / "runs/fox")
    assert (run.summary["status"], run.summary["restarts"]) == ("interrupted", 0)
    assert run.saved_steps[-1] == run.summary["steps"] == len(run.metrics) > 3
