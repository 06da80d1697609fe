"""From prompts and their settings to what a pipeline is asked for, in validation and in `sample` alike.

A `picture` here is one item of `Validation.pictures`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image

from orchestrator.errors import JobError, Unusable
from orchestrator.job import Job
from orchestrator.job.data import MAX_FRAMES
from orchestrator.job.prompt import SEEDS
from orchestrator.models import mp4
from orchestrator.models.family import Family, Guidance
from orchestrator.models.sampling import SampleRequest, longest_clip
from orchestrator.sources.base import MAX_IMAGE_BYTES
from orchestrator.sources.images import conditioning, decoding
from orchestrator.storage import Location
from orchestrator.training import sample_references

Settings = Mapping[str, Any]
MAX_VIDEO_PIXELS = 500_000_000
"""In all frames of one. A pipeline holds them in fp32."""
MAX_PIXELS_OF_VIDEOS, MAX_PIXELS_OF_STILLS = 10_000_000_000, 2_000_000_000
"""Of all that are drawn together, whose files and stills are kept until the last is drawn."""


class Ignored(NamedTuple):
    number: int
    """Of the prompt, from 0."""
    key: str
    reason: str


def refusals(job: Job, family: Family, pictures: Sequence[Settings], count: int | None = None) -> Iterator[str]:
    """For `count` of each picture, by default as many as a validation draws."""
    if count is None:
        count = int(job.validation.images) if job.validation.prompts else 0
    yield from sample_references.refusals(family, pictures, bool(count))
    multiple = family.sample_multiple
    for picture in pictures:
        if "lora_strength" in picture and job.model.method != "lora":
            yield f"lora_strength is for a LoRA, and model.method is {job.model.method}. Leave it out."
        size = size_of(job, family, picture)
        largest = int(min(family.max_side, 1 << 20)) // multiple * multiple
        near = tuple(min(largest, max(1, (side + multiple // 2) // multiple) * multiple) for side in size)
        if near != size and ("width" in picture or "height" in picture):
            rule = f"multiples of {multiple}" + (f", and at most {largest}" if max(size) > largest else "")
            cause = f"This {family.title} cannot draw {size[0]}x{size[1]}: the sides must be {rule}"
            yield f"{cause}. Try {near[0]}x{near[1]}."
        yield from _undrawable_frames(family, picture.get("frames", 1))
    yield from _oversized_videos(job, family, pictures, count)


def _undrawable_frames(family: Family, frames: int) -> Iterator[str]:
    if not (multiple := family.frame_multiple):
        if frames > 1:
            yield f"{family.title} draws no videos, so it cannot draw {frames} frames. Leave frames out."
    elif surplus := (frames - 1) % multiple:
        near = [one for one in (frames - surplus, frames - surplus + multiple) if one <= MAX_FRAMES]
        cause = f"This {family.title} cannot draw {frames} frames: there must be one more than a multiple of {multiple}"
        yield f"{cause}. Try {' or '.join(map(str, near))}."


def _oversized_videos(job: Job, family: Family, pictures: Sequence[Settings], count: int) -> Iterator[str]:
    """One that follows its first frame's shape has at most the pixels of the usual size."""
    usual, _ = longest_clip(job)
    shapes = [(one.get("frames", usual), *size_of(job, family, one)) for one in pictures]
    if not (videos := [one for one in shapes if one[0] > 1 and count]):
        return
    frames, width, height = largest = max(videos, key=math.prod)
    if math.prod(largest) > MAX_VIDEO_PIXELS:
        cause = f"A video of {frames} frames at {width}x{height} is over the limit of {MAX_VIDEO_PIXELS:,} pixels"
        yield f"{cause}. Ask for fewer frames, or a smaller size."
    for most, limit, where in (MAX_FRAMES, MAX_PIXELS_OF_VIDEOS, "frames"), (mp4.STILLS, MAX_PIXELS_OF_STILLS, "grid"):
        if count * sum(min(one[0], most) * one[1] * one[2] for one in videos) > limit:
            cause = f"{count * len(videos):,} videos are over the limit of {limit:,} pixels in their {where}"
            yield f"{cause}. Ask for fewer videos for each prompt, fewer prompts, or smaller videos."


def ignored(family: Family, pictures: Sequence[Settings]) -> Iterator[Ignored]:
    """The settings that the pipeline would pass over in silence."""
    effective = [_guidance(family, picture) for picture in pictures]
    scales = {one.true_cfg_scale for one in effective}  # prompts may share one that only some of them need
    for number, (picture, guidance) in enumerate(zip(pictures, effective, strict=True)):
        if picture.get("negative_prompt") and not guidance.negative_prompt:
            needs = family.negative_prompt_needs
            reason = f"needs {needs} for it" if needs else "draws without guidance"
            if not needs and family.denoiser_config.get("guidance_embeds"):
                reason = "is told its guidance, and takes no negative prompt"
            yield Ignored(number, "negative_prompt", f"this {family.title} {reason}")
        elif "true_cfg_scale" in picture and picture["true_cfg_scale"] not in scales:
            yield Ignored(number, "true_cfg_scale", "it is for FLUX.1 and Qwen-Image, with a negative prompt")


def size_of(job: Job, family: Family, picture: Settings) -> tuple[int, int]:
    """The width and the height, unless they follow from a reference."""
    side = family.sample_side(job.data.resolutions[0])
    return picture.get("width", side), picture.get("height", side)


def build(
    job: Job,
    family: Family,
    pictures: Sequence[Settings],
    controls: Sequence[str],
    count: int,
    usual_seed: Callable[[int, int], int],
) -> list[SampleRequest]:
    """`count` of each picture. `usual_seed` takes the prompt's number and the number within that prompt."""
    requests, kind = [], job.data.sets[0].conditioning
    reader, (frames, fps) = sample_references.References(job, family), longest_clip(job)
    for number, (picture, path) in enumerate(itertools.zip_longest(pictures, controls)):
        size, is_sized = size_of(job, family, picture), "width" in picture or "height" in picture
        control = control_image(path, size if is_sized else (job.data.resolutions[0],) * 2, kind) if path else None
        paths = picture.get("references") if count else None
        size, references = reader.sized(paths, size if is_sized else None) if paths else (size, ())
        settings = (_guidance(family, picture), picture["inference_steps"], picture.get("lora_strength", 1.0))
        clip = (picture.get("frames", frames), fps) if family.frame_multiple else (None, 0)
        for within in range(count):
            seed = (picture["seed"] + within) % SEEDS if "seed" in picture else usual_seed(number, within)
            requests.append(SampleRequest(picture["prompt"], seed, size, *settings, control, references, *clip))
    return requests


def control_image(path: str, size: tuple[int, int], kind: str | None) -> Image.Image:
    """Scaled to cover the size, and cut at its centre. With `kind`, the file is an ordinary image."""
    location = Location.parse(path)
    try:
        pixels = decoding.render(location.read(0, MAX_IMAGE_BYTES), size)
    except (OSError, Unusable) as error:
        reason = getattr(error, "strerror", None) or error
        raise JobError(f"The control image {location} cannot be used ({reason}). Correct the path.") from None
    return Image.fromarray(conditioning.computed(kind, pixels) if kind else pixels)


def _guidance(family: Family, picture: Settings) -> Guidance:
    negative = picture.get("negative_prompt") or None  # so an empty one takes the section's away
    return family.effective(Guidance(float(picture["guidance_scale"]), negative, picture.get("true_cfg_scale")))
