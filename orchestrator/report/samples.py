"""Which sample pictures a run has, and where each lies."""

import io
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from PIL import Image

from orchestrator import registry
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.runfolder import RunFolder, pictures
from orchestrator.runfolder.pictures import Picture
from orchestrator.seeding import seed_for
from orchestrator.storage import Location

_MOST_STEPS = 256
_GRID_GAP = 2
_READERS = 8


class Subject(NamedTuple):
    """What is drawn again at each step, and is equal between runs that draw the same."""

    settings: Picture | None
    """Without its file. None is a whole grid."""
    repeat: int = 0
    """Pictures with equal settings differ in what is not stored, such as a control image."""


class Source(NamedTuple):
    file: Location
    version: str | None
    """None if the file is missing."""
    box: tuple[int, int, int, int] | None = None
    """Its part of a grid."""
    video: "Clip | None" = None
    """That of which `file` is the poster."""


class Clip(NamedTuple):
    source: Source
    frames: int
    fps: float


def thinned(steps: Sequence[int], most: int, wanted: Collection[int] = ()) -> list[int]:
    """Every second, fourth and so on, so that the choice seldom changes as a run grows. The last and `wanted` stay."""
    always, stride = {*steps[-1:], *(step for step in wanted if step in steps)}, 1
    while len(chosen := always.union(steps[::stride])) > most and stride < len(steps):
        stride *= 2
    return sorted(chosen)


class Samples:
    def __init__(self, folder: RunFolder, job: Job, wanted: Collection[int] = ()) -> None:
        self._folder, self._job = folder, job
        self._versions = {(folder.samples / entry.path).path: entry.version for entry in folder.samples.walk()}
        self._single = set(pictures.steps(folder))
        first = min(self._single, default=float("inf"))
        self.steps = [*(step for step in folder.grid_steps() if step < first), *sorted(self._single)]
        steps = thinned(self.steps, _MOST_STEPS, wanted)
        with ThreadPoolExecutor(_READERS) as pool:
            found = dict(zip(steps, pool.map(self._read, steps), strict=True))
        self.damaged = [step for step, one in found.items() if one is None]
        """Steps whose index cannot be read."""
        self.by_step = {step: one for step, one in found.items() if one}

    def references(self, subject: Subject) -> list[Source]:
        names = subject.settings.references if subject.settings else ()
        return [self._source(pictures.reference(self._folder, name)) for name in names[: len(registry.REFERENCES)]]

    def _source(self, file: Location, box: tuple[int, int, int, int] | None = None) -> Source:
        """Only a file that was listed has a version, so an index cannot lead outside `samples/`."""
        return Source(file, self._versions.get(file.path), box)

    def _read(self, step: int) -> dict[Subject, Source] | None:
        if step not in self._single:
            return self._cut(self._folder.grid(step))
        try:
            listed = pictures.read(self._folder, step)
        except JobError:
            return None
        found, seen, place = {}, Counter[Picture](), pictures.location(self._folder, step)
        for picture in listed:
            settings = replace(picture, file="")
            source = self._source(place / picture.poster)
            if picture.frames and picture.fps:
                source = source._replace(video=Clip(self._source(place / picture.file), picture.frames, picture.fps))
            found[Subject(settings, seen[settings])] = source
            seen[settings] += 1
        return found

    def _cut(self, grid: Location) -> dict[Subject, Source]:
        """An earlier release kept only the grid. It is cut up if it is the one that the job would have drawn then."""
        job, settings = self._job, self._job.validation
        with suppress(Exception):  # Pillow raises whatever damaged bytes lead it to, and reading it whole reports that
            side, each, guidance = job.data.resolutions[0], int(settings.images), float(settings.guidance_scale)
            prompts = [one for one in settings.prompts or [""] if isinstance(one, str) for _ in range(each)]
            columns, pitch = min(len(prompts), each if settings.prompts and each != 1 else 8), side + _GRID_GAP
            size = (columns * pitch - _GRID_GAP, -(-len(prompts) // columns) * pitch - _GRID_GAP)
            if Image.open(io.BytesIO(grid.read(0, 1024))).size == size:
                found = {}
                for number, prompt in enumerate(prompts):
                    seed = seed_for(job.train.seed, "grid", number)
                    picture = Picture("", prompt, None, seed, side, side, 1.0, settings.inference_steps, guidance)
                    left, top = number % columns * pitch, number // columns * pitch
                    found[Subject(picture)] = self._source(grid, (left, top, left + side, top + side))
                return found
        return {Subject(None): self._source(grid)}
