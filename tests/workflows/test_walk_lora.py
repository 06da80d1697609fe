"""The manual's first walk, by the package as users install it, from another folder than the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image
from safetensors.torch import load_file

from orchestrator import Job, Run
from testing import practice
from testing.helpers import ROOT, command_here, write
from tests.workflows.pages import Walk


def run(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def homes(tmp_path_factory):
    """Two environments, with the package from its wheel and from a git URL."""
    folder = tmp_path_factory.mktemp("installed")
    source = folder / "source"
    shutil.copytree(ROOT / "orchestrator", source / "orchestrator", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for step in (("init",), ("add", "."), ("commit", "-m", "Snapshot")):
        run(*git, *step)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder / "dist", source)

    requirements = {"wheel": next((folder / "dist").glob("*.whl")), "git": f"git+file://{source}"}
    for name, requirement in requirements.items():
        # A new environment that borrows the dependencies, but not the editable install, of this one.
        run(sys.executable, "-m", "venv", "--without-pip", folder / name)
        write(packages_of(folder / name) / "borrowed.pth", sysconfig.get_path("purelib"))
        flags = ("--no-deps", "--no-build-isolation", "--no-index", "--ignore-installed", "--no-compile")
        run(folder / name / "bin/python", "-m", "pip", "install", *flags, requirement, cwd=folder)
    return {name: folder / name for name in requirements}


def packages_of(home):
    return next(home.glob("lib/python*/site-packages"))


def test_the_wheel_and_a_git_url_install_every_file(homes, tmp_path):
    def files(folder):
        patterns = ("orchestrator/**/*.py", "orchestrator/report/*.html")
        return {path.relative_to(folder) for pattern in patterns for path in folder.glob(pattern)}

    for home in homes.values():
        where = run(home / "bin/python", "-c", "import orchestrator; print(orchestrator.__file__)", cwd=tmp_path)
        assert Path(where.strip()).is_relative_to(packages_of(home))
        assert files(packages_of(home)) == files(ROOT)


def test_thirty_photographs_become_a_lora_file(homes, tmp_path):
    walk, paths = Walk("lora", tmp_path), {name: f"{home}/bin:{os.environ['PATH']}" for name, home in homes.items()}
    _, _, *arguments = walk.take("python -m testing.practice ").split()
    with chdir(tmp_path), mock.patch.object(sys, "argv", arguments):
        practice.main()
    assert "30 usable and 0 skipped" in walk.shell("orchestrator inspect ", PATH=paths["wheel"])
    walk.shell("cat > dog.yaml")
    assert "fits" in walk.here("plan").lower()

    assert "Finished at step 6" in walk.shell("orchestrator train ", PATH=paths["git"])
    dog = Run(tmp_path / "runs/dog")
    assert (dog.summary["samples"], dog.summary["images_encoded"], dog.warnings) == (12, 12, [])
    assert dog.saved_steps == [2, 4, 6]
    assert "finished" in walk.here("status")
    (tmp_path / "runs/dog/report.html").unlink()
    walk.shell("orchestrator report ", PATH=paths["wheel"])
    assert "sks dog on a beach" in (tmp_path / "runs/dog/report.html").read_text()

    walk.here("sample")
    [sheet] = (tmp_path / "sheets").glob("sheet*.png")
    assert Image.open(sheet).width > 4 * 16
    assert command_here("sample", dog.path, "--to", tmp_path / "out", "--steps", "2", "--count", "1") == 0
    assert (tmp_path / "out/grid-000.png").exists()

    walk.here("export")
    tensors = load_file(tmp_path / "dog.safetensors")
    assert all(name.startswith("lora_unet_") for name in tensors)
    assert {one.dtype for name, one in tensors.items() if name.endswith(".weight")} == {torch.float16}
    stock = DiffusionPipeline.from_pretrained(tmp_path / "tiny-sdxl")
    stock.load_lora_weights(tmp_path / "dog.safetensors")
    for step in dog.saved_steps:
        assert torch.allclose(changes_of(stock), changes_of(dog.pipeline(step=step)), atol=1e-6) == (step == 4)

    # These download the dependencies. `homes` stands in for them.
    assert walk.left == ["python3 -m venv .venv", "source .venv/bin/activate", "pip install ."]
    assert Job.load(walk.job_at_full_size("dog.yaml")).train.steps == 1500


def changes_of(pipeline):
    """What a LoRA adds to the UNet's weights."""
    layers = [one for one in pipeline.unet.modules() if hasattr(one, "get_delta_weight")]
    return torch.cat([one.get_delta_weight(*one.active_adapters).detach().float().flatten() for one in layers])
