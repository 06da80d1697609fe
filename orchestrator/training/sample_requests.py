"""From prompts and their settings to what a pipeline is asked for, in validation and in `sample` alike.

A `picture` here is one item of `Validation.pictures`.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image

from orchestrator.errors import JobError, Unusable
from orchestrator.job import Job
from orchestrator.job.prompt import SEEDS
from orchestrator.models.family import Family, Guidance
from orchestrator.models.sampling import SampleRequest
from orchestrator.sources.base import MAX_IMAGE_BYTES
from orchestrator.sources.images import conditioning, decoding
from orchestrator.storage import Location
from orchestrator.training import sample_references

Settings = Mapping[str, Any]


class Ignored(NamedTuple):
    number: int
    """Of the prompt, from 0."""
    key: str
    reason: str


def refusals(job: Job, family: Family, pictures: Sequence[Settings]) -> Iterator[str]:
    yield from sample_references.refusals(family, pictures, bool(job.validation.prompts and job.validation.images))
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
    reader = sample_references.References(job, family)
    for number, (picture, path) in enumerate(itertools.zip_longest(pictures, controls)):
        size, is_sized = size_of(job, family, picture), "width" in picture or "height" in picture
        control = control_image(path, size if is_sized else (job.data.resolutions[0],) * 2, kind) if path else None
        paths = picture.get("references") if count else None
        size, references = reader.sized(paths, size if is_sized else None) if paths else (size, ())
        settings = (_guidance(family, picture), picture["inference_steps"], picture.get("lora_strength", 1.0))
        for within in range(count):
            seed = (picture["seed"] + within) % SEEDS if "seed" in picture else usual_seed(number, within)
            requests.append(SampleRequest(picture["prompt"], seed, size, *settings, control, references))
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
