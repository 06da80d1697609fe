"""A family whose VAE reads every eighth pixel, so that on CPU, as on a GPU, the model leaves the cores to the input."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from orchestrator.models.families.stable_diffusion import StableDiffusion

STRIDE = 8


class Strided(StableDiffusion):
    pipelines = ("StridedPipeline",)

    def vae_shape(self, config):
        channels, reduction = super().vae_shape(config)
        return channels, reduction * STRIDE

    def encode_images(self, vae, pixels):
        return super().encode_images(vae, pixels[..., ::STRIDE, ::STRIDE])


@contextmanager
def installed(model: Path, scratch: Path) -> Iterator[Path]:
    """A copy of a Stable Diffusion as this family, which processes started inside find by its entry point."""
    index = shutil.copytree(model, scratch / "strided") / "model_index.json"
    index.write_text(index.read_text().replace("StableDiffusionPipeline", Strided.pipelines[0]))
    (package := scratch / "site/strided-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: strided\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[orchestrator.families]\nstrided = {__name__}:Strided\n")
    paths = [str(package.parent), str(Path(__file__).parents[1])]
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)), mock.patch("sys.path", paths + sys.path):
        yield index.parent
