"""Checking a job and decoding its samples must not wait seconds for the libraries that training needs."""

import subprocess
import sys

from testing.helpers import ROOT

SCRIPT = """
import sys
from orchestrator import Job, registry
from orchestrator.driver import prepare
from orchestrator.loading.local import local_stream
from orchestrator.schedule import Cursor

for name in (*registry.FAMILIES, *registry.METHODS.values()):
    registry.load(name)
model, data, output = sys.argv[1:]
for more in (["model.method=lora"], ["model.method=controlnet", "data.conditioning=gray"]):
    job = Job.from_dict({"model": {"path": model}, "data": {"path": data}, "output": output}, ["train.steps=1", *more])
    stream = prepare.with_encoding(prepare.prepare(job, prepare.output_of(job, False)), False).stream
    assert any(micro_step.has_samples for micro_step in local_stream(stream, Cursor()))
print([name for name in ("torch", "diffusers", "transformers") if name in sys.modules])
"""


def test_a_job_is_checked_and_decoded_without_torch_diffusers_or_transformers(least_sd, photos, tmp_path):
    arguments = [sys.executable, "-c", SCRIPT, least_sd, photos, tmp_path / "run"]
    assert subprocess.check_output(arguments, text=True, cwd=ROOT).strip() == "[]"
