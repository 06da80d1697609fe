"""Names, parameters, flags and keys may be added. None may go, or change its meaning."""

import copy
import json
import runpy
import sys

import pytest

import orchestrator
from orchestrator.models.family import Family
from tests.released import interface, internals
from tests.released.stored import ROOT, assert_matches, expected

RELEASED = expected("interface")


def assert_takes(now, before, where):
    """Every call that fitted the parameters `before` means the same `now`."""
    assert isinstance(now, list), f"{where} is no longer a function"
    for parameter in before:
        assert parameter in now, f"{where} has lost or changed {parameter}"
    positional = [[one for one in own if one[1].startswith("POSITIONAL")] for own in (now, before)]
    assert positional[0][: len(positional[1])] == positional[1], where
    added = [one for one in now if one not in before and not one[1].startswith("VAR_")]
    assert all(default != "required" for _, _, default in added), f"{where} requires one of {added}"


def assert_has(cls, before):
    now = interface.members(cls)
    for name, member in before.items():
        assert name in now, f"{cls.__name__}.{name} is gone"
        if member == "attribute":
            assert now[name] == member, f"{cls.__name__}.{name} has become a method"
        else:
            assert_takes(now[name], member, f"{cls.__name__}.{name}")


def test_the_package_exports_its_names():
    assert set(RELEASED["exported"]) <= set(orchestrator.__all__) & set(dir(orchestrator))


@pytest.mark.parametrize("path", RELEASED["functions"])
def test_a_function_takes_its_parameters(path):
    assert_takes(interface.parameters(interface.resolve(path)), RELEASED["functions"][path], path)


@pytest.mark.parametrize("path", RELEASED["classes"])
def test_a_class_has_its_members(path):
    assert_has(interface.resolve(path), RELEASED["classes"][path])


def test_a_tuning_has_its_documented_members():
    assert_has(internals.tuning_class(), RELEASED["tuning"])


def test_the_errors_are_caught_apart():
    errors = (orchestrator.JobError, orchestrator.RunError, orchestrator.Unusable)
    assert all(issubclass(one, Exception) for one in errors)
    assert all(issubclass(one, other) == (one is other) for one in errors for other in errors)


def test_a_family_inherits_the_same_defaults_and_needs_no_further_hook():
    assert {name: repr(getattr(Family, name)) for name in RELEASED["family_defaults"]} == RELEASED["family_defaults"]
    assert Family.__abstractmethods__ <= {"predict"}


def test_families_are_looked_for_under_their_entry_point(tmp_path, monkeypatch):
    (package := tmp_path / "mine-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[orchestrator.families]\nmine = absent_package:MyFamily\n")
    (tmp_path / "model_index.json").write_text('{"_class_name": "MyPipeline"}')
    monkeypatch.syspath_prepend(tmp_path)
    job = orchestrator.Job(model={"path": tmp_path}, data={"path": tmp_path}, output=tmp_path / "run")
    with pytest.raises(orchestrator.JobError, match="absent_package:MyFamily"):
        orchestrator.train(job)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_module_that_cluster_yaml_starts_runs_and_wants_its_arguments(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["spot"])
    with pytest.raises((TypeError, SystemExit)) as ended:
        runpy.run_module("orchestrator.cluster.spot", run_name="__main__")
    assert getattr(ended.value, "code", 1)


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_takes_its_arguments_and_flags(name):
    assert_matches(interface.usage(name), RELEASED["commands"][name], name)


def test_a_job_has_its_keys_and_defaults():
    """`auto` has since become the default of checkpointing, which changes no result."""
    defaults = copy.deepcopy(RELEASED["defaults"])
    defaults["job"]["train"]["gradient_checkpointing"] = "auto"
    assert_matches(interface.job_defaults(), defaults, rel=0, abs=0)


def test_a_job_takes_each_choice():
    for key, choices in RELEASED["choices"].items():
        for choice in choices:
            orchestrator.Job.from_dict(interface.LEAST_JOB, [f"{key}={choice}"])


def test_inspect_and_compare_give_their_keys(released):
    row = json.loads(interface.command("inspect", ROOT / "data/squares", "--list").splitlines()[0])
    assert set(RELEASED["keys"]["inspect"]) <= set(row)
    assert set(RELEASED["keys"]["compare"]) <= set(orchestrator.compare(ROOT / "runs/lora").rows[0])
