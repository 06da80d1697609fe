"""The package as users install and submit it."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from testing.clusters import free_port
from testing.helpers import ROOT, command, wait_until, write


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

    assert len(list(packages.glob("orchestrator/report/*.html"))) == len(list(ROOT.glob("orchestrator/report/*.html")))
    assert "Finished at step 3" in run(tmp_path / "git/bin/orchestrator", "train", "fox.yaml", cwd=job_file.parent)
    run(tmp_path / "wheel/bin/orchestrator", "sample", "runs/fox", "--to", "out", "--steps", "2", cwd=job_file.parent)
    assert (job_file.parent / "out/grid-000.png").exists()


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
