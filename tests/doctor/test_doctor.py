"""`orchestrator doctor`. The checks run in this process where their own adds nothing."""

import json
import os
import resource
import shutil
import tempfile
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from orchestrator.doctor import checks, machine, nccl, runner, steps
from orchestrator.doctor.checks import Check
from orchestrator.first_use import FAST_PATHS
from orchestrator.models import compiling
from orchestrator.training.speedups import graphs
from orchestrator.training.transfer import Transfer, on_host
from testing.helpers import command, command_here, job_for, wait_until, write, write_folder
from testing.in_process import train_here
from testing.stand_in import StandIn, doubles, miscompiled, no_compiler, refuses

CHECKS = {check.name: check for check in checks.MACHINE + checks.JOB}


def outcome(name, job=None):
    return runner.run(CHECKS[name], job)[1:]


def assert_outcome(name, job, status, words):
    found = outcome(name, job)
    assert found[0] == status and words in found[1], found


def test_the_command_checks_a_job_and_leaves_nothing(job_file, tmp_path):
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp"), "CUDA_VISIBLE_DEVICES": ""}
    result = command("doctor", job_file, "--json", "--seconds", 280, cwd=job_file.parent, env=environment)
    found = json.loads(result.stdout)["checks"]
    assert [list(one) for one in found] == [["name", "status", "detail"]] * len(CHECKS) and result.stderr == ""
    statuses = {one["name"]: one["status"] for one in found}
    assert {statuses[name] for name in ("versions", "precision", "model", "data", "output")} == {"passed"}
    assert {statuses[name] for name in ("driver", "cuda_graphs", "compile", "pinned_copy", "nccl")} == {"skipped"}
    assert result.returncode == ("failed" in statuses.values())
    assert os.listdir(job_file.parent) == ["fox.yaml"] and not list(tmp_path.glob("tmp/doctor*"))


def test_a_crash_or_a_hang_hides_no_other_check_and_leaves_no_process(tmp_path, monkeypatch):
    write(
        tmp_path / "broken.py",
        f"""
import os, subprocess, sys

def crashes(job):
    print("last words", flush=True)
    os.abort()

def hangs(job):
    child = subprocess.Popen(["sleep", "600"])
    os.mkdir({str(tmp_path / "child-")!r} + str(child.pid))
    child.wait()

def raises(job):
    raise ValueError("no https://user:secret@host/\\nmore")
""",
    )
    monkeypatch.syspath_prepend(tmp_path)
    broken = [Check(name, f"broken:{name}", "Do this.") for name in ("crashes", "hangs", "raises")]
    slow = Check("slow", "broken:hangs", "", may_be_slow=True)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(runner, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    pending = runner.results([*broken, slow, CHECKS["disk"]._replace(function="builtins:str")], None, 200)
    results, running = [next(pending)], SimpleNamespace(poll=lambda: None)
    wait_until(lambda: len(list(tmp_path.glob("doctor-*/*/result"))) == 2 and list(tmp_path.glob("child-*")), running)
    clock.monotonic = lambda: 200  # only the hanging checks are left
    results += pending
    assert [one[1:] for one in results] == [
        ("failed", "Its process died (Aborted; last words). Do this."),
        ("failed", "It had not ended after 200 s. On a slow machine, raise --seconds. Otherwise it hangs. Do this."),
        ("failed", "ValueError: no https://***@host/. Do this."),
        ("skipped", "It had not ended after 200 s. On a slow machine, raise --seconds."),
        ("passed", "None"),
    ]
    child = int(next(tmp_path.glob("child-*")).name.removeprefix("child-"))
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: psutil.Process(child).status() == "zombie", running)


def test_a_job_that_cannot_be_read_still_gets_the_machine_checked(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(checks, "MACHINE", (CHECKS["versions"],))
    assert command_here("doctor", write(tmp_path / "job.yaml", "model: {pth: x}")) == 2
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines[:3]] == [["passed", "versions"], ["FAILED", "job"], ["skipped", "model"]]
    assert lines[-1] == "1 passed, 1 failed, 3 skipped."


def test_the_version_is_printed(capsys):
    assert command_here("--version") == 0
    assert capsys.readouterr().out == f"orchestrator {machine.installed('orchestrator')}\n"


def test_a_package_outside_its_range_is_named(monkeypatch):
    real = machine.installed
    monkeypatch.setattr(machine, "installed", lambda name: {"ray": "2.9.0", "peft": None}.get(name, real(name)))
    status, detail = outcome("versions")
    assert status == "failed" and "is needed, and 2.9.0 is installed" in detail and "and none is installed" in detail


@pytest.mark.parametrize(
    ("visible", "status", "words"), [("0", "failed", "Driver 470.1 has"), ("", "skipped", "hides")]
)
def test_a_gpu_that_torch_cannot_use(monkeypatch, visible, status, words):
    monkeypatch.setattr(machine, "driver_version", lambda: "470.1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert_outcome("driver", None, status, words)


def test_a_containers_small_limits_name_the_remedy(monkeypatch, ddpm, photos, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (256, 1024))
    assert_outcome("shared_memory", None, "failed", "--shm-size=")
    assert_outcome("disk", None, "failed", "67.1 MB free for Ray's files")
    assert_outcome("open_files", None, "failed", "--ulimit nofile")
    assert_outcome("output", job_for(ddpm, photos, tmp_path / "run"), "failed", "only 67.1 MB free")


@pytest.fixture
def anywhere(monkeypatch):
    """The GPU's checks run on the CPU."""
    monkeypatch.setattr(steps, "device_for", lambda job: torch.device("cpu"))
    monkeypatch.setattr(steps, "require", lambda *given, **named: None)


@pytest.mark.parametrize(
    ("recorder", "status", "words"),
    [
        (StandIn(), "passed", "Replayed as a graph, 3 steps match"),
        (
            StandIn(refuses),
            "failed",
            "(operation not permitted when stream is capturing). Set train.cuda_graphs=false.",
        ),
        (StandIn(doubles), "failed", "gradient differed"),
        (None, "failed", "No graph was replayed"),
    ],
)
def test_graphs_pass_only_if_they_ran_and_matched(anywhere, monkeypatch, recorder, status, words):
    monkeypatch.setattr(graphs, "recorder_for", lambda device: recorder)
    assert_outcome("cuda_graphs", None, status, words)


@pytest.mark.parametrize(
    ("compiler", "status", "words"),
    [
        (lambda forward: forward, "passed", "Compiled, 3 steps match"),
        (no_compiler, "failed", "find C compiler.). Set train.compile=false."),
        (miscompiled, "failed", "differed"),
    ],
)
def test_compiling_passes_only_if_it_matched(anywhere, monkeypatch, ddpm, photos, compiler, status, words):
    monkeypatch.setattr(compiling, "_compiled", compiler)
    assert_outcome("compile", job_for(ddpm, photos, "run", "train.compile=true"), status, words)


def test_a_copy_that_changes_the_batch_fails(anywhere, monkeypatch):
    assert_outcome("pinned_copy", None, "passed", "to 0.00%")

    def send(self, values):
        return {name: one * (2 if self._pins and name == "noise" else 1) for name, one in on_host(values).items()}, None

    monkeypatch.setattr(Transfer, "send", send)
    assert_outcome("pinned_copy", None, "failed", "Set train.pin_memory=false.")


def test_quantising_is_tried_in_both_widths():
    status, detail = outcome("quantize")
    assert status == "passed" and "In nf4" in detail and "In int8" in detail and "to 0.00%" not in detail, detail


def test_what_the_job_disables_is_skipped(ddpm, photos):
    off = [path.override for path in FAST_PATHS]
    for name in ("cuda_graphs", "compile", "pinned_copy", "quantize", "nccl"):
        assert_outcome(name, job_for(ddpm, photos, "run", *off), "skipped", "The job has ")


def test_the_exchange_is_checked_between_real_ranks():
    assert nccl.exchange_speed("gloo", 2) > 0


def test_a_models_missing_or_cut_off_weights_are_found(sd, photos, tmp_path):
    model = shutil.copytree(sd, tmp_path / "model")
    job = job_for(model, photos, tmp_path / "run")
    assert_outcome("model", job, "passed", "Stable Diffusion, for model.method=lora at 16 px. Its 3 weight files open.")
    (weights,) = model.glob("unet/*.safetensors")
    weights.write_bytes(weights.read_bytes()[:-100])
    assert_outcome("model", job, "failed", f"{weights} is damaged or cut off")
    next(model.glob("vae/*.safetensors")).unlink()
    assert_outcome("model", job, "failed", "vae has no weights")


def test_the_data_is_checked_also_without_a_model(sd, tmp_path):
    data = write_folder(tmp_path / "data", 12)
    write(data / "bad.png", "no")
    job = job_for(tmp_path / "nowhere", data, tmp_path / "run")
    assert_outcome("model", job, "failed", "model.path does not exist")
    assert_outcome("data", job, "passed", "Of the first 13, 12 can be used (bad.png: not an image)")
    for number in range(10):
        write(data / f"bad{number}.png", "no")
    assert_outcome("data", job, "failed", "11 of the first 23 samples cannot be used")
    for caption in data.glob("*.txt"):
        caption.unlink()
    assert_outcome("data", job.replace({"model.path": str(sd)}), "failed", "caption")


def test_the_output_is_one_that_train_would_take(ddpm, photos, tmp_path):
    job = job_for(ddpm, photos, tmp_path / "run", "train.steps=1")
    train_here(job)
    assert_outcome("output", job, "passed", "carries on from step 1")
    assert_outcome("output", job.replace({"train.seed": 1}), "failed", "train.seed was 0")
    assert_outcome("output", job.replace({"output": str(photos)}), "failed", "exists and is not a run")
    assert_outcome("output", job.replace({"cache.path": str(photos / "000.png/cache")}), "failed", "another cache.path")


def test_an_output_in_object_storage_is_written_to_and_left_empty(ddpm, photos, s3):
    assert_outcome("output", job_for(ddpm, photos, "s3://bucket/doctor/run"), "passed", "can be written.")
    assert not any(
        one["Size"] or ".doctor" in one["Key"] for one in s3.client.list_objects_v2(Bucket="bucket").get("Contents", [])
    )
    assert outcome("output", job_for(ddpm, photos, "s3://no-such-bucket/run"))[0] == "failed"
