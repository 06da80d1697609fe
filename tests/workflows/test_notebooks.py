"""Each notebook, from top to bottom in a real kernel, with a tiny model. A last cell checks what it did."""

import re
import shutil

import nbformat
import pytest
from nbclient import NotebookClient
from PIL import ImageOps

from orchestrator import Job, Run
from testing.helpers import ROOT
from testing.in_process import train_here
from testing.stage_models import tiny_blip

NOTHING_LEFT = """
import psutil
assert [one.cmdline() for one in psutil.process_iter() if one.pid != os.getpid() and in_folder(one)] == []
"""
IN_FOLDER = """
import os
def in_folder(process):
    try:
        return process.cwd() == os.getcwd() and process.status() != "zombie"
    except psutil.Error:
        return False
"""
# Around a notebook whose own Rays would show nothing that the others' do not.
ONE_RAY = ("from orchestrator.cluster.connection import embedded; (one_ray := embedded()).__enter__()",)
ONE_RAY += ("one_ray.__exit__(None, None, None)",)
CASES = {
    "sweep": (
        "MODEL = {ddpm!r}; STEPS = 3; MORE_STEPS = 87",
        """
slow, fast = (orchestrator.Run(one.run) for one in result.trials)
assert [one.status for one in result.trials] == ["finished"] * 2 and best.path == fast.path
assert slow.metrics[1]["loss"] == fast.metrics[1]["loss"] and slow.metrics[2]["loss"] != fast.metrics[2]["loss"]
assert [line["learning_rate"] for line in run.metrics[1:]] == [1e-4] * STEPS + [5e-5] * MORE_STEPS
assert running.status == "finished" and run.summary["restarts"] == 1 and not run.live
assert [line["step"] for line in run.metrics] == list(range(STEPS + MORE_STEPS + 1))
assert run.summary["stages"]["own_stages"]["seconds"] > 0 and before.tobytes() != after.tobytes()
faulty = orchestrator.start(job.replace({"data.path": "nowhere", "output": "runs/faulty"}))
try:
    faulty.watch()
except orchestrator.JobError as error:
    assert "does not exist" in str(error)
assert faulty.status == "failed" and faulty.stop() is None
open("endless.py", "w").write("import time; time.sleep(9999)")
stuck = orchestrator.start(job.replace({"data.stages": [{"image": "endless.py:f"}], "output": "runs/stuck"}))
stuck.watch(3)
assert stuck.stop() is None and stuck.status == "interrupted"
""",
    ),
    "cpu-gpu-ratio": (
        "SECONDS = 10; STAGE_SECONDS = 0.06; RATIOS = [1, 2]",  # costlier than the model, also on a slow machine
        """
assert runs[1].summary["diagnosis"]["cause"] == "cpus" and tuning.cpus_per_worker > 1
assert [run.summary["actors"] for run in runs.values()] == [1, 2] and tuning.largest_micro_batch > 8
assert tuning.to_dict()["ms_per_image"]["own stages"] >= 60 and not list(Path("runs").glob(".tune*"))
""",
    ),
    "caption-and-filter": (
        "MODEL = {sd!r}; CAPTIONER = {captioner!r}; RESOLUTION = 16; PICTURES = 48; EPOCHS = 2",
        """
trained = {name for line in run.metrics for name in line["samples"]}
assert trained == {f"{number:03d}.png" for number in range(PICTURES) if number % 4} and run.summary["filtered"] == 24
assert {file.stem for file in Path("runs/captions").iterdir()} == {name[:3] for name in trained}
assert len({file.read_text() for file in Path("runs/captions").iterdir()}) == run.summary["captions_encoded"] > 1
assert all(pool["seconds"] > 0 for pool in run.summary["stage_pools"]) and len(run.summary["stage_pools"]) == 2
""",
    ),
    "custom-loop": ("", "assert (len(first), len(rest)) == (20, 32) and rest[-1] < rest[0] < first[0] / 2"),
}


def test_every_notebook_is_run_here():
    assert {path.stem for path in (ROOT / "notebooks").glob("*.ipynb")} == set(CASES)


def test_the_third_walk_has_the_cells_of_its_notebook():
    page, cells = (ROOT / "docs/walks/sweep.md").read_text(), nbformat.read(ROOT / "notebooks/sweep.ipynb", 4).cells
    assert re.findall(r"(?ms)^```python\n(.*?)\n```", page) == [one.source for one in cells if one.cell_type == "code"]


@pytest.mark.parametrize("name", CASES)
def test_the_notebook_runs_quietly_and_leaves_no_process(name, ddpm, sd, tmp_path):
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")
    (tmp_path / "notebooks").mkdir()
    notebook, (parameters, check) = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4), CASES[name]
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = parameters.format(ddpm=str(ddpm), sd=str(sd), captioner=str(tiny_blip(tmp_path / "blip")))
    if name == "cpu-gpu-ratio":
        begin, end = map(nbformat.v4.new_code_cell, ONE_RAY)
        notebook.cells = [begin, *notebook.cells, end]
    notebook.cells.append(nbformat.v4.new_code_cell(check + IN_FOLDER + NOTHING_LEFT))
    try:
        NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path / "notebooks"}}).execute()
    finally:
        nbformat.write(notebook, tmp_path / "executed.ipynb")
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "pid=" not in printed and "Traceback" not in printed
    if name == "sweep":
        assert_the_notebooks_function_changed_the_pictures(tmp_path / "notebooks/runs", ddpm)


def assert_the_notebooks_function_changed_the_pictures(runs, ddpm):
    """By the same first step with such a function, and without."""
    settings = {"data": {"path": runs / "shapes", "flip": True}, "validation": {"holdout": 16}}
    plain = Job(model={"path": ddpm}, train={"steps": 1}, output=str(runs / "plain"), **settings)
    stages = [{"image": ImageOps.invert, "variants": 1}]
    inverted = plain.replace({"data.stages": stages, "output": str(runs / "inverted")})
    loss = pytest.approx(Run(runs / "longer").metrics[1]["loss"], rel=1e-5)
    assert train_here(inverted).metrics[1]["loss"] == loss != train_here(plain).metrics[1]["loss"]
