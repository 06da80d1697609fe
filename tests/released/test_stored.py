"""Runs, caches and streams that the release left behind carry on as they did under it."""

import json
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import orchestrator
from tests.released import cases, interface, internals
from tests.released.stored import ROOT, assert_matches, expected, stamps

RELEASED = expected("stored")


@pytest.fixture(scope="module")
def shared_ray():
    with internals.private_ray():
        yield


def assert_resumes(name, train):
    cache, checkpoints = ROOT / "caches" / name, ROOT / "runs" / name / "checkpoints"
    first, last = (checkpoints / f"step-{step:08d}" for step in (cases.STOPPED_AT, cases.STEPS))
    before, cached = orchestrator.Run(ROOT / "runs" / name).summary, stamps(cache)
    assert (before["status"], before["steps"]) == ("interrupted", cases.STOPPED_AT)

    run = train(cases.job(name))

    for count in ("images_encoded", "captions_encoded"):
        assert run.summary[count] == before[count], count
    assert stamps(cache) == cached, "an entry or an index was made again"
    assert_matches(cases.outcome(run), RELEASED["resumed"][name], name)
    for file in (ROOT / "expected/resumed" / name).iterdir():
        start, found, wanted = load_file(first / file.name), load_file(last / file.name), load_file(file)
        assert found.keys() == wanted.keys()
        assert distance(found, wanted) <= 1e-3 * distance(start, wanted), file.name

    # What is written now has the names that the release wrote.
    old, new = (json.loads((folder / "manifest.json").read_text()) for folder in (first, last))
    assert_matches(interface.keys_in(new), interface.keys_in(old), "manifest")
    assert load_file(last / "optimizer.safetensors").keys() == load_file(first / "optimizer.safetensors").keys()
    return run


def distance(one, other):
    return torch.cat([(one[name].double() - other[name].double()).flatten() for name in one]).norm()


def test_a_lora_run_resumes_on_ray_and_encodes_nothing(shared_ray, released):
    run = assert_resumes("lora", orchestrator.train)
    keys = expected("interface")["keys"]
    assert_matches(interface.keys_in(run.summary), keys["summary"], "summary")
    assert set(keys["metrics"]) <= set(run.metrics[-1])
    assert set(keys["skipped"]) <= set(run.skipped[0])
    assert set(keys["files"]) <= set(stamps(ROOT / "runs/lora"))


def test_a_stream_of_images_resumes(shared_ray, released):
    wanted = RELEASED["image_stream"]
    with cases.image_stream() as stream:
        stream.load_state_dict(wanted["state"])
        assert_matches(cases.image_batches(stream), wanted["batches"], abs=1)  # resizers differ by a level
        assert stream.state_dict()["cursor"] == wanted["last_cursor"]


def test_a_stream_of_records_resumes(shared_ray, released):
    wanted = RELEASED["record_stream"]
    with cases.record_stream() as stream:
        stream.load_state_dict(wanted["state"])
        assert stream.state_dict() == wanted["state"]
        assert list(stream) == wanted["batches"]


def test_a_controlnet_run_resumes_and_encodes_nothing(released):
    assert_resumes("controlnet-pixart", internals.train_here)


def test_a_full_run_resumes_and_draws_the_same_pictures(released, tmp_path):
    run = assert_resumes("full", internals.train_here)
    assert_matches(cases.pictures(run, tmp_path), RELEASED["pictures"], abs=1)


@pytest.mark.parametrize("name", cases.EXPORTS)
def test_a_stopped_run_exports_the_same(released, name):
    found, wanted = ROOT / "exported", ROOT / "expected/exports" / name
    cases.export(name, found)
    assert stamps(found).keys() == stamps(wanted).keys()
    for file in wanted.rglob("*.safetensors"):
        new = found / file.relative_to(wanted)
        torch.testing.assert_close(load_file(new), load_file(file))
        with safe_open(new, "pt") as now, safe_open(file, "pt") as before:
            assert_matches(now.metadata() or {}, before.metadata() or {}, file.name)
    for file in wanted.rglob("*config.json"):
        if not file.parent.name.startswith("tokenizer"):
            settings = {key: one for key, one in json.loads(file.read_text()).items() if not key.endswith("_version")}
            assert_matches(json.loads((found / file.relative_to(wanted)).read_text()), settings, file.name)


def test_a_filter_keeps_its_digest(released):
    """With another, its run could not resume."""
    assert orchestrator.Unusable.__module__ == "orchestrator.errors"
    if list(sys.version_info[:2]) == RELEASED["filter"]["python"]:  # each has its own bytecode
        assert cases.digest_of_a_filter() == RELEASED["filter"]["digest"]


def test_a_model_in_object_storage_keeps_its_identity():
    listed = internals.listed_file("vae/config.json", 2, "2-tag")
    assert ascii(listed) == "Entry(path='vae/config.json', size=2, version='2-tag')"
