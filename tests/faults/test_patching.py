"""A fault that can no longer be injected fails its test, which would otherwise pass undisturbed."""

import os
import subprocess
import sys

import pytest

from testing.helpers import ROOT, write

SITE = """
from testing.patching import before, on_import
on_import({{{name!r}: lambda module: before(module, "work", lambda: print("patched"))}})
"""


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("package.new", None),
        ("package.gone", "there is no such module"),
        ("package.gone.below", "there is no such module"),
        ("package.emptied", "there is no such module"),
        ("package.alias", "it has moved to package.new"),
        ("os", "it is imported already"),
    ],
)
def test_a_patch_is_applied_or_ends_the_process(tmp_path, name, error):
    write(tmp_path / "package/__init__.py", "")
    write(tmp_path / "package/new.py", "def work(): pass")
    write(tmp_path / "package/alias.py", "from package.new import work")
    (tmp_path / "package/emptied/__pycache__").mkdir(parents=True)
    write(tmp_path / "sitecustomize.py", SITE.format(name=name))
    result = subprocess.run(
        [sys.executable, "-c", "import package.alias; package.alias.work()"],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"},
        capture_output=True,
        text=True,
    )
    if error:
        assert result.returncode and f"cannot be patched: {error}" in result.stderr
    else:
        assert (result.returncode, result.stdout) == (0, "patched\n")
