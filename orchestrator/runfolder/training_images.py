"""The few training pictures that scores compare the samples with, as a ZIP file of PNGs."""

import io
import zipfile
from collections.abc import Sequence

from PIL import Image

from orchestrator.runfolder import stored
from orchestrator.runfolder.folder import RunFolder
from orchestrator.runfolder.stored import Damaged


def write(folder: RunFolder, images: Sequence[Image.Image]) -> None:
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for number, image in enumerate(images):
            with archive.open(f"{number:02d}.png", "w") as file:
                image.save(file, "PNG", compress_level=1)
    folder.training_images.write(content.getvalue())


def read(folder: RunFolder) -> list[Image.Image]:
    """Raises `Damaged`."""
    if (content := stored.read(folder.training_images)) is None:
        raise Damaged(f"{folder.training_images} is missing.")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return [Image.open(io.BytesIO(archive.read(name))).convert("RGB") for name in archive.namelist()]
    except Exception:  # zipfile and Pillow raise whatever the damaged bytes lead them to
        raise Damaged(f"{folder.training_images} is damaged.") from None
