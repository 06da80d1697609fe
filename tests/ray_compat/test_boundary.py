"""Ray's internals stay in `ray_compat`, and each use of them has its test."""

import ast
import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from testing.helpers import ROOT

PACKAGE = ROOT / "orchestrator"
PRIVATE = re.compile(r"ray(\.\w+)*\.(_(?!_version__)|v2\b|core\.generated|scripts\b)")


def ray_names(tree):
    """The dotted names that it imports or reads, and its strings, which may name a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def private_names(source):
    return list(filter(PRIVATE.match, ray_names(ast.parse(source))))


def test_only_ray_compat_names_a_private_module_of_ray():
    found = {file: private_names(file.read_text()) for file in PACKAGE.rglob("*.py")}
    assert {file.parent.name for file, names in found.items() if names} == {"ray_compat"}


@pytest.mark.parametrize(
    "source", ["import ray._private", "from ray import _raylet", "from ray.data._internal import a", "ray._private.b()"]
)
def test_a_private_module_is_found_however_it_is_reached(source):
    assert private_names(source)


@pytest.mark.parametrize("file", sorted(PACKAGE.glob("ray_compat/[!_]*.py")), ids=lambda file: file.stem)
def test_each_use_has_a_test_named_after_it(file):
    uses = []
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            uses.append(node.name)
        elif isinstance(node, ast.Assign):
            uses.append(node.targets[0].id)
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])", "_", use).lower() for use in uses if not use.startswith("_")]
    tests = (ROOT / f"tests/ray_compat/test_{file.name}").read_text()
    assert names and [name for name in names if not re.search(rf"^def test_{name}[_(]", tests, re.MULTILINE)] == []


def test_the_two_minor_versions_that_are_allowed_are_the_two_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (allowed,) = [one.specifier for one in map(Requirement, project["dependencies"]) if one.name == "ray"]
    older = re.search(r"^OTHER_RAY \?= (.+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    newer = re.search(r"^ray==(.+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[1]
    assert [minor for minor in range(200) if f"2.{minor}.1" in allowed] == [Version(older).minor, Version(newer).minor]
