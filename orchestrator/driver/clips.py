"""A job's video settings against its model."""

from collections.abc import Iterator

from orchestrator.job import Data, Job
from orchestrator.models.family import Family


def with_defaults(job: Job, family: Family) -> Job:
    """With a video model's frames and rate where a data set has none, and the micro-batch size for clips."""
    if not family.frame_multiple:
        return job
    usual = {"frames": list(family.frame_counts), "fps": family.fps}
    unset = [key for key in usual if any(getattr(one, key) is None for one in job.data.sets)]
    job = job.replace({f"data.{key}": usual[key] for key in unset})
    return job.replace({"train.micro_batch_size": job.micro})


def refusals(data: Data, family: Family) -> Iterator[str]:
    title, multiple = family.title, family.frame_multiple
    if data.has_clips and not multiple:
        yield (
            f"{title} is an image model, and cannot train on clips. Remove data.frames, set it to 1 to train on single "
            "frames of the videos, or choose a video model."
        )
    for count in data.frame_counts if multiple else ():
        if surplus := (count - 1) % multiple:
            near = f"{count - surplus} or {count - surplus + multiple}"
            yield f"data.frames has {count}, and {title} takes one more than a multiple of {multiple}. Try {near}."
