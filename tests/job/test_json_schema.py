import json
import re

import jsonschema
import pytest
import yaml

from orchestrator import Job, JobError
from orchestrator.job.json_schema import json_schema
from testing.helpers import ROOT, command_here, write

STORED = ROOT / "docs/job.schema.json"
JOBS = [file for file in sorted((ROOT / "jobs").glob("*.yaml")) if "\nmodel:" in file.read_text()]
LEAST = "model.path: a\ndata.path: b\n"


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(schema := json.loads(json_schema()))
    return jsonschema.validators.validator_for(schema)(schema)


def test_the_stored_copy_is_current():
    assert STORED.read_text() == json_schema(), "run make docs"


def test_the_ready_jobs_name_it_and_pass_also_with_every_key(validator):
    assert len(JOBS) > 10
    for file in JOBS:
        named = re.match(r"# yaml-language-server: \$schema=(.+)", file.read_text())[1]
        assert (file.parent / named).resolve() == STORED.resolve()
        validator.validate(yaml.safe_load(file.read_text()))
        validator.validate(Job.load(file).to_dict())


def test_a_runs_resolved_job_passes(validator, sd, photos, tmp_path):
    from orchestrator.driver.resolve import resolve
    from orchestrator.models.catalog import identify
    from orchestrator.runfolder import RunFolder
    from orchestrator.storage import Location

    job = Job(model={"path": sd}, data={"path": [photos]}, validation={"prompts": ["a", {"prompt": "b", "seed": 1}]})
    folder = RunFolder(Location.parse(tmp_path))
    folder.write_job(resolve(job, identify(job.model), folder, configs_only=True))
    validator.validate(yaml.safe_load((tmp_path / "job.yaml").read_text()))


@pytest.mark.parametrize(
    "more",
    [
        "train: {learning_rate: 1e-4, betas: [0.9, 99e-2], gradient_checkpointing: 0.5, steps: null}",
        "model: {merge: a.safetensors, lora: {targets: to_q}}\ntracking: {to: wandb}\ncache:",
        "resources: {workers: [1, 4], cpus_per_worker: [0.5, 8], encoders: {actors: [1, 2]}}",
        "data: {default_caption: 007, resolution: [512, 768], stages: [{filter: 'a.py:f', args: {b: [1]}}]}",
        "validation: {prompts: a fox, metrics: clip_text, data: {path: a}, size: [64, 32]}",
        "validation: {prompts: [a, {prompt: b, size: 64x32}]}\ntrain: {loss: 'a.py:f', callbacks: 'a.py:C'}",
        "train.steps: 5\nmodel.lora.rank: 4",
    ],
)
def test_short_forms_pass(validator, tmp_path, more):
    Job.load(write(tmp_path / "job.yaml", LEAST + more))
    validator.validate(yaml.safe_load(LEAST + more))


@pytest.mark.parametrize(
    "content",
    [
        "model: {path: a}",
        "model: {method: lora}\ndata.path: b",
        LEAST + "trian: {}",
        LEAST + "train: {learning_rte: 1}",
        LEAST + "train: {learning_rate: fast}",
        LEAST + "train: {optimizer: sgd}",
        LEAST + "train: {loss: l1}",
        LEAST + "train.steps: 0",
        LEAST + "resources: {workers: [1, 2, 3]}",
        LEAST + "validation: {prompts: [{prompt: a, sead: 1}]}",
        "model: {path: a}\ndata: {path: [b, {path: c, repeat: 2}]}",
    ],
)
def test_what_a_job_refuses_fails(validator, tmp_path, content):
    with pytest.raises(JobError):
        Job.load(write(tmp_path / "job.yaml", content))
    assert not validator.is_valid(yaml.safe_load(content))


def test_the_command_prints_it_and_replaces_only_a_schema(tmp_path, capsys):
    assert command_here("schema") == 0
    rank = json.loads(capsys.readouterr().out)["$defs"]["Lora"]["properties"]["rank"]
    assert (rank["description"], rank["default"]) == ("Rank of the adapter matrices.", 16)
    older, other = write(tmp_path / "a.json", json_schema()[:400]), write(tmp_path / "b.json", "{}")
    assert (command_here("schema", "--to", older), command_here("schema", "--to", other)) == (0, 2)
    assert (older.read_text(), other.read_text()) == (json_schema(), "{}")
