"""The runner of `make gpu-check` and `make gpu-bench`, and what their rehearsal cannot run."""

import os
import subprocess
import sys

from testing import gpu
from testing.helpers import ROOT, write

TESTS = """
import os, time, pytest

def test_passes(record_property):
    record_property("rate", 3)

def test_fails():
    assert False

def test_skips():
    pytest.skip("no weights")

def test_crashes():
    os.abort()
"""


def results(tasks, scratch, at_once, seconds, each=False):
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return {one["name"]: one for one, _ in gpu.results(tasks, scratch, environment, at_once, seconds, each)}


def test_a_failure_a_crash_or_a_skip_is_no_pass_and_hides_no_other(tmp_path, monkeypatch):
    file = write(tmp_path / "test_some.py", TESTS)
    names = ("fails", "crashes", "skips", "passes", "misspelt")
    monkeypatch.setattr(gpu, "CHECKS", {name: [f"{file}::test_{name}"] for name in names})
    found = results({name: gpu.check(name, tmp_path) for name in names}, tmp_path, 2, 200)
    assert [found[name]["status"] for name in names] == ["failed", "failed", "skipped", "passed", "failed"]
    assert (found["passes"]["figures"], found["fails"]["failed"]) == ({"rate": "3"}, ["test_fails"])
    assert found["skips"]["skipped"] == {"test_skips": "no weights"}


def test_parts_are_ended_at_their_limit_and_keep_their_figures(tmp_path):
    read, row = gpu.part("leads", tmp_path).read, "echo '| Rate | 2 x | ≥ 3 MISSED |'"
    scripts = {
        "hangs": f"{row}; exec sleep 600",
        "misses": f"{row}; exit 1",
        "raises": f"{row}; echo Traceback; exit 1",
    }
    tasks = {name: gpu.Task(["sh", "-c", script], read) for name, script in scripts.items()}
    found = results(tasks, tmp_path, 1, 2, each=True)
    assert [one["status"] for one in found.values()] == ["failed", "missed", "failed"]
    assert found["hangs"]["figures"] == {"Rate": "2 x ≥ 3 MISSED"} and "limit of 2 s" in found["hangs"]["error"]
    assert results(tasks, tmp_path, 1, 1)["raises"]["error"] == "No time was left to start it."


def test_every_gpu_test_is_in_a_check_and_every_part_is_a_case():
    files = {ROOT / arguments[0] for arguments in gpu.CHECKS.values()}
    assert set(ROOT.glob("tests/gpu/test_*.py")) <= files and all(file.exists() for file in files)
    # The command runs nothing if a case is unknown, and names the first such in alphabetical order.
    arguments = [sys.executable, "-m", "benchmarks", *gpu.PARTS.values(), "~last"]
    assert "no case is called ~last\n" in subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True).stderr
