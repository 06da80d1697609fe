"""What a `Stream` is opened with: its config, and its request to the cluster."""

from dataclasses import replace

from orchestrator.api import inspection
from orchestrator.cluster.capacity import Capacity
from orchestrator.cluster.sizing import Request, judge, with_cpus
from orchestrator.driver import clips, prepare
from orchestrator.driver.resolve import with_resolutions
from orchestrator.errors import JobError
from orchestrator.job import Job, Resources
from orchestrator.loading.config import StreamConfig
from orchestrator.models.family import Family
from orchestrator.sources.user_stages import Stages
from orchestrator.storage.credentials import Credentials

_OF_ENCODERS = {"path", "config", "vae", "merge", "revision", "from_scratch", "encoder_precision"}
_OF_ENCODERS |= {"clip_skip", "caption_tokens"}
_OF_BUCKETS = {"resolution", "references", "reference_resolution", "frames", "fps"}


def config_of(job: Job) -> tuple[Job, StreamConfig]:
    """The resolved job too. Without a model, the stream gives pixels."""
    job, family = (job, None) if job.model.path == inspection.NO_MODEL else _identified(job)
    pixels = job.replace({"model.path": inspection.NO_MODEL})
    config = inspection.config_of(pixels, keep_index=job.cache.enabled and family is not None)
    config = replace(config, credentials=Credentials.of_this_process())
    if family:
        prepare.check_data(job, family, config.listing)
        needs_captions = family.captioned and not any(stage.caption for stage in job.data.stages)
        settings = replace(config.settings, multiple=family.multiple)
        config = replace(config, family=family, settings=settings, needs_captions=needs_captions)
    return job, config


def request_of(resources: Resources, stages: Stages, ranks: int, capacity: Capacity) -> Request:
    """Only the pools are judged, since the ranks have their places already."""
    pools = resources.model_copy(update={"workers": 1, "gpus_per_worker": 0, "accelerator_type": None})
    return with_cpus(replace(judge(pools, 1, capacity, stages), low=ranks, high=ranks), resources, capacity)


def _identified(job: Job) -> tuple[Job, Family]:
    """The loop is the user's, so the job is held only to what concerns the encoders."""
    data = job.data
    if job.model.lora.text_encoder:
        raise JobError("A stream runs frozen text encoders. Remove model.lora.text_encoder.")
    if any("control" in one.paired and one.conditioning for one in data.sets):
        raise JobError("Set data.control or data.conditioning, not both.")
    items = [data] if isinstance(data.path, str) else data.path
    sets = [{"path": "data", **one.model_dump(include=_OF_BUCKETS, exclude_unset=True)} for one in items]
    resolved, family = prepare.identify(
        Job(
            model=job.model.model_dump(include=_OF_ENCODERS),
            data={"path": sets, **data.model_dump(include={*_OF_BUCKETS, "max_aspect"})},
            train={"batch_size": job.micro, "micro_batch_size": job.micro},
            cache=job.cache,
            resources={"encoders": job.resources.encoders},
            output=job.output,
        )
    )
    if any("control" in one.paired or one.conditioning for one in data.sets) or any(one.control for one in data.stages):
        family.control = family.control_kind or "pixels"
    job = clips.with_defaults(job, family)
    family.adapt_to(job.data.sets)
    changes = {
        "data.max_aspect": resolved.data.max_aspect,
        "cache.path": resolved.cache.path,
        "output": resolved.output,
    }
    return with_resolutions(job, family.resolution).replace(changes), family
