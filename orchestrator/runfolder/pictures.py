"""A validation's sample pictures, one file each, in `samples/step-N/` with the settings that drew them.

A video has an MP4, and a PNG of its middle frame. Their references, as the pipeline got them, are kept once for
all steps in `samples/references/`.
"""

import hashlib
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from PIL.Image import Image

from orchestrator.runfolder import stored
from orchestrator.runfolder.folder import RunFolder
from orchestrator.storage import Location

INDEX = "pictures.json"
_WHERE_SET = ("references", "frames", "fps")
_THREADS = 16  # most of a small file's time is the wait for the disk or the bucket


@dataclass(frozen=True)
class Picture:
    file: str
    """Its name in the step's folder."""
    prompt: str
    negative_prompt: str | None
    seed: int
    width: int
    height: int
    lora_strength: float
    inference_steps: int
    guidance_scale: float
    true_cfg_scale: float | None = None
    """For FLUX.1 and Qwen-Image."""
    references: tuple[str, ...] = ()
    """Their names in `samples/references/`, which are equal where the pixels are."""
    frames: int | None = None
    """None for an image model's."""
    fps: float | None = None
    """None unless it is a video."""

    @property
    def poster(self) -> str:
        """The file of a video's middle frame, or a picture's own."""
        return self.file.removesuffix(".mp4") + ".png" if self.fps else self.file


@dataclass(frozen=True)
class _Index:
    pictures: list[Picture]


def location(folder: RunFolder, step: int) -> Location:
    return folder.samples / f"step-{step:08d}"


def references(folder: RunFolder) -> Location:
    return folder.samples / "references"


def reference(folder: RunFolder, name: str) -> Location:
    return references(folder) / name


def steps(folder: RunFolder) -> list[int]:
    """Those whose index, which is written last, exists. An earlier release kept only `folder.grid_steps()`."""
    found = (re.fullmatch(rf"step-(\d{{8,}})/{re.escape(INDEX)}", entry.path) for entry in folder.samples.walk())
    return sorted(int(match[1]) for match in found if match)


def read(folder: RunFolder, step: int) -> list[Picture]:
    """In the grid's order. Raises `Damaged`."""
    index = stored.read_json(location(folder, step) / INDEX, _Index)
    return stored.shaped(index, _Index).pictures if index else []


def write(
    folder: RunFolder,
    step: int,
    settings: Sequence[Mapping[str, Any]],
    png: Callable[[int], bytes],
    references: Sequence[Sequence[Image]] = (),
    videos: Mapping[int, bytes] = {},
) -> None:
    """In place of any that the step has. `png` makes a picture's file from its number, in several threads.

    `references` has those of each picture, and `videos` the MP4 of each number that is a video.
    """
    place = location(folder, step)
    images = {id(one): one for own in references for one in own}
    names = {key: _keep_reference(folder, one) for key, one in images.items()}
    files = [tuple(names[id(one)] for one in own) for own in references] or [()] * len(settings)
    pictures = [
        Picture(f"{at:03d}.{'mp4' if at in videos else 'png'}", **{**own, "references": files[at]})
        for at, own in enumerate(settings)
    ]
    written = {name for one in pictures for name in (one.file, one.poster)}
    earlier = {entry.path for entry in place.walk()}
    with suppress(PermissionError):  # credentials that may write files need not be able to delete them
        for name in sorted(earlier - written, key=lambda name: name != INDEX):
            (place / name).remove()  # the index first, so that it never describes another validation's files
    with ThreadPoolExecutor(_THREADS) as pool:  # the first failure cancels those that have not begun
        list(pool.map(lambda number: (place / pictures[number].poster).write(png(number)), range(len(pictures))))
        list(pool.map(lambda number: (place / pictures[number].file).write(videos[number]), videos))
    listed = [{key: own for key, own in asdict(one).items() if own or key not in _WHERE_SET} for one in pictures]
    (place / INDEX).write(json.dumps({"pictures": listed}, indent=1).encode())


def _keep_reference(folder: RunFolder, image: Image) -> str:
    name = hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()[:16] + ".png"
    if not (file := reference(folder, name)).exists():
        image.save(content := io.BytesIO(), "PNG")
        file.write(content.getvalue())
    return name
