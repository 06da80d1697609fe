"""The references of sample pictures and the first frames of videos, at the sizes that training would give them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from PIL import Image

from orchestrator import text
from orchestrator.errors import JobError, Unusable
from orchestrator.job import Job
from orchestrator.job.schema import Validation
from orchestrator.models.family import Family
from orchestrator.models.sampling import Reference
from orchestrator.schedule.buckets import Size, buckets_of, is_aligned, reference_size
from orchestrator.sources.base import MAX_IMAGE_BYTES
from orchestrator.sources.formats.paths import is_video
from orchestrator.sources.images import decoding
from orchestrator.storage import Location

Settings = Mapping[str, Any]


def refusals(family: Family, pictures: Sequence[Settings], are_drawn: bool) -> Iterator[str]:
    title, most = family.title, family.max_references
    for number, picture in enumerate(pictures, start=1):
        given, which = len(picture.get("references", ())), f"prompt {number}" if pictures[1:] else "the prompt"
        remedy = "Give it the key references, or all prompts validation.references or, in sample, --reference"
        if family.frame_multiple:
            if given and family.first_frame == "no":
                yield f"This {title} draws videos from text alone, and takes no first frame. Leave the references out."
            elif given > 1:
                yield f"This {title} takes one reference, a video's first frame, and {which} has {given}. Give one."
            elif are_drawn and family.first_frame == "required" and not given:
                yield f"This {title} draws a video from its first frame, and {which} has none. {remedy}."
        elif given and not most:
            yield f"{title} takes no references. Leave them out."
        elif given > most:
            yield f"{title} takes {text.count(most, 'reference')} for a picture, and {which} has {given}. Give fewer."
        elif are_drawn and family.needs_references and not given:
            yield f"{title} edits pictures, and {which} has no reference. {remedy}."


def absolute(validation: Validation) -> dict[str, object]:
    """The changes to a job after which its references are found from any folder."""

    def uris(paths: Sequence[str]) -> list[str]:
        return [Location.parse(path).uri for path in paths]

    changes: dict[str, object] = {"validation.references": uris(validation.references)} if validation.references else {}
    if any(not isinstance(one, str) and one.references for one in validation.prompts):
        changes["validation.prompts"] = [
            one
            if isinstance(one, str) or not one.references
            else one.model_dump() | {"references": uris(one.references)}
            for one in validation.prompts
        ]
    return changes


def check_files(pictures: Sequence[Settings]) -> None:
    for path in dict.fromkeys(path for picture in pictures for path in picture.get("references", ())):
        with _explained(location := Location.parse(path)):
            decoding.render(location.read(0, MAX_IMAGE_BYTES), (8, 8))


class References:
    """Prompts that share a file, at one size, share its pixels."""

    def __init__(self, job: Job, family: Family) -> None:
        self._resolution, self._own_resolution = job.data.resolutions[0], job.data.sets[0].reference_resolution
        self._rules = family.multiple, float(job.data.max_aspect)
        self._is_first_frame = bool(family.frame_multiple)
        self._files: dict[str, tuple[bytes, Size]] = {}
        self._made: dict[tuple[str, Size], Reference] = {}

    def sized(self, paths: Sequence[str], size: Size | None) -> tuple[Size, tuple[Reference, ...]]:
        """A picture's size, which unless it is given is the first reference's bucket, and its references."""
        shapes, multiple = [self._file(path)[1] for path in paths], self._rules[0]
        resolution = max(1, round(math.sqrt(math.prod(size)) / multiple)) * multiple if size else self._resolution
        size = size or buckets_of(resolution, *self._rules).nearest(*shapes[0]).size
        sizes = [
            size
            # A given size need not be a bucket's.
            if self._is_first_frame or (is_aligned(shape, size) and not self._own_resolution)
            else reference_size(shape, size, self._own_resolution or resolution, *self._rules)
            for shape in shapes
        ]
        return size, tuple(map(self._at, paths, sizes))

    def _file(self, path: str) -> tuple[bytes, Size]:
        if path not in self._files:
            with _explained(location := Location.parse(path)):
                self._files[path] = (data := location.read(0, MAX_IMAGE_BYTES)), decoding.upright_size(data)
        return self._files[path]

    def _at(self, path: str, size: Size) -> Reference:
        if (path, size) not in self._made:
            with _explained(location := Location.parse(path)):
                pixels = decoding.render(self._file(path)[0], size)
            self._made[path, size] = Reference(text.redact(location.uri), Image.fromarray(pixels))
        return self._made[path, size]


@contextmanager
def _explained(location: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, Unusable) as error:
        reason = getattr(error, "strerror", None) or error
        remedy = "Give one of its frames as a picture" if is_video(location.name) else "Correct the path"
        raise JobError(f"The reference {location} cannot be used ({reason}). {remedy}.") from None
