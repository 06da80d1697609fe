"""One worker of two fails at the first use of one fast path after another, and the run still ends as a plain one."""

import json
import os
import re

import pytest

from orchestrator import Run
from testing.helpers import column, command, job_for, write
from testing.in_process import train_here
from tests.gpu.conftest import CUDA, gpus


def test_a_crashed_compiler_a_spoilt_capture_and_a_failed_overlap_each_cost_one_restart(sd, photos, tmp_path, world):
    job = job_for(sd, photos, tmp_path / "run", "data.max_aspect=1", "train.batch_size=8", "train.precision=fp32")
    file = write(tmp_path / "job.yaml", job.model_dump_json())
    fast = ("train.compile=true", "train.overlap=true", "resources.workers=2", f"resources.gpus_per_worker={gpus(0.5)}")
    arguments = ("train", file, *fast, "resources.max_failures=0")
    broken = os.environ | {"BREAK_FAST_PATHS": "1"}

    first = command(*arguments, "train.steps=3", env=broken, timeout=1200)
    assert first.returncode == 0, first.stdout + first.stderr
    restarts = re.findall(r"Restarting without (.*), because a worker failed at the first use \((.*)\)\.", first.stdout)
    spoilt = ["CUDA error: device-side assert triggered"]
    if CUDA:
        spoilt.append("its process died")  # a destructor may abort
    assert [path for path, _ in restarts] == ["compiling", "CUDA graphs", "the overlapped exchange"]
    assert (restarts[0][1], restarts[2][1]) == ("its process died", "The hook failed") and restarts[1][1] in spoilt
    kept = json.loads((tmp_path / "run/fallbacks.json").read_text())
    assert list(kept) == ["train.compile", "train.cuda_graphs", "train.overlap"]
    assert Run(job.output).summary["restarts"] == 3

    second, run = command(*arguments, env=broken), Run(job.output)
    assert second.returncode == 0 and "Restarting" not in second.stdout, second.stdout + second.stderr
    assert "This run goes without CUDA graphs (train.cuda_graphs=false)" in second.stdout
    assert "Changed since" not in second.stdout and run.job.train.compile is True
    assert (run.summary["fallbacks"], run.summary["graphed_share"], run.summary["exchange"]) == (kept, 0, "plain")
    assert restarts[1][1] in run.summary["eager_reason"]

    plain = train_here(job.replace({"train.cuda_graphs": False, "output": str(tmp_path / "plain")}), world=world)
    assert column(run, "samples") == column(plain, "samples")
    assert column(run, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=0.01)
