import json
from typing import NamedTuple

import pytest

from orchestrator import Job
from orchestrator.job.files import flatten
from testing.helpers import command_here, write


class Result(NamedTuple):
    job: Job
    report: dict
    text: str

    def noted(self, section):
        """The keys that a section of the report names, in its order."""
        return [key for note in self.report[section] for key in note["settings"]]

    def has(self, expected):
        """Asserts the values of these dotted keys."""
        flat = flatten(self.job.to_dict())
        assert {key: flat[key] for key in expected} == expected


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """The configs lie in `tmp_path / "trainer"`, and the command is run here."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "trainer"


@pytest.fixture
def imported(elsewhere, tmp_path, capsys):
    """A function that writes a config and imports it with the command."""

    def run(name, content, *arguments):
        config = write(elsewhere / name, content if isinstance(content, str | bytes) else json.dumps(content))
        (to := tmp_path / "here/job.yaml").unlink(missing_ok=True)
        capsys.readouterr()
        status, printed = command_here("import", config, "--to", to, "--json", *arguments), capsys.readouterr()
        assert status == 0, printed.err
        return Result(Job.load(to), json.loads(printed.out), to.read_text())

    return run


@pytest.fixture
def refused(elsewhere, capsys):
    """A function from a config to the message that refuses it."""

    def run(name, content, *arguments):
        config = write(elsewhere / name, content if isinstance(content, str | bytes) else json.dumps(content))
        to = elsewhere / "refused.yaml"
        assert command_here("import", config, "--to", to, *arguments) == 2
        assert not to.exists()
        return capsys.readouterr().err

    return run
