"""The installed command, with the Ray that it starts or joins."""

import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from orchestrator import Run
from tests.helpers import ROOT, column, command, write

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


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def job_file(ddpm, photos, tmp_path):
    content = f"model: {{path: {ddpm}}}\ndata: {{path: {photos}}}\ntrain: {{steps: 3, micro_batch_size: 4}}\n"
    return write(tmp_path / "elsewhere/fox.yaml", content)


def test_embedded_ray_stays_on_loopback_stops_on_ctrl_c_and_leaves_nothing(job_file, tmp_path):
    write(tmp_path / "site/sitecustomize.py", WATCHER)
    mark = uuid.uuid4().hex
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    environment |= {"PYTHONPATH": str(tmp_path / "site"), "WATCHER_LOG": str(tmp_path / "log"), "TEST_MARK": mark}
    environment["HOME"] = str(tmp_path)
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


def test_the_wheel_and_a_git_url_install_and_train_from_another_folder(job_file, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "orchestrator", source / "orchestrator", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)

    def run(*arguments, **options):
        result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run(*git, *step)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path / "dist", source)

    installed = {}
    for name, requirement in {"wheel": next((tmp_path / "dist").glob("*.whl")), "git": f"git+file://{source}"}.items():
        # A new environment that borrows the dependencies, but not the editable install, of this one.
        home = tmp_path / name
        run(sys.executable, "-m", "venv", "--without-pip", home)
        packages = next(home.glob("lib/python*/site-packages"))
        write(packages / "borrowed.pth", sysconfig.get_path("purelib"))
        flags = ("--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", "--no-compile")
        run(home / "bin/python", "-m", "pip", "install", *flags, requirement, cwd=tmp_path)
        where = run(home / "bin/python", "-c", "import orchestrator; print(orchestrator.__file__)", cwd=job_file.parent)
        assert Path(where.strip()).is_relative_to(packages)
        installed[name] = {path.relative_to(packages) for path in packages.glob("orchestrator/**/*.py")}
    assert (
        installed["wheel"] == installed["git"] == {path.relative_to(ROOT) for path in ROOT.glob("orchestrator/**/*.py")}
    )

    assert "Finished at step 3" in run(tmp_path / "git/bin/orchestrator", "train", "fox.yaml", cwd=job_file.parent)
    run(tmp_path / "wheel/bin/orchestrator", "sample", "runs/fox", "--to", "out", "--steps", "2", cwd=job_file.parent)
    assert (job_file.parent / "out/grid-000.png").exists()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_dead_ray_address_is_a_plain_fault(job_file):
    result = command(
        "train", job_file, env=os.environ | {"RAY_ADDRESS": f"127.0.0.1:{free_port()}"}, cwd=job_file.parent
    )
    assert result.returncode == 2 and "No Ray cluster answers" in result.stderr


def test_ray_job_submit_and_ray_address_join_the_cluster(job_file, tmp_path):
    ray, port, dashboard = Path(sys.executable).with_name("ray"), free_port(), free_port()
    write(tmp_path / "ray_bootstrap_config.yaml", "{}")  # with this file, Ray does not ask which cloud it is on
    environment = os.environ | {
        "HOME": str(tmp_path),
        "PATH": f"{ray.parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_TOKEN": uuid.uuid4().hex,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{free_port()}/",
    }
    arguments = [ray, "start", "--head", "--block", f"--port={port}", f"--dashboard-port={dashboard}", "--num-cpus=7"]
    arguments += ["--num-gpus=0", f"--ray-client-server-port={free_port()}", "--dashboard-agent-listen-port=0"]
    log = tmp_path / "head.log"
    with log.open("w") as file:
        head = subprocess.Popen(arguments, env=environment | {"PYTHONUNBUFFERED": "1"}, stdout=file, stderr=file)
    try:
        wait_until(lambda: "Ray runtime started" in log.read_text(), head)
        joined = environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        refused = command("train", job_file, "resources.cpus_per_worker=8", env=joined, cwd=tmp_path)
        assert (refused.returncode, refused.stderr.count("\n")) == (2, 1) and "7 CPUs" in refused.stderr

        submit = [ray, "job", "submit", f"--address=http://127.0.0.1:{dashboard}", "--working-dir=.", "--"]
        submit += ["python", "-m", "orchestrator", "train", "fox.yaml", f"output={tmp_path / 'run'}"]
        result = subprocess.run(
            submit, env=environment, cwd=job_file.parent, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "step 3/3" in result.stdout
        assert json.loads((tmp_path / "run/summary.json").read_text())["status"] == "finished"
    finally:
        for process in [*psutil.Process(head.pid).children(recursive=True), psutil.Process(head.pid)]:
            with suppress(psutil.Error):
                process.kill()
        head.wait()
