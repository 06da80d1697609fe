"""What a run reads from the cache and adds to it, decided before it starts."""

import math
import statistics
from collections.abc import Sequence

from orchestrator.cache import keys, segments
from orchestrator.cache.manager import DISK_RESERVE, CacheSettings
from orchestrator.errors import Outage
from orchestrator.job import DataSet, Job
from orchestrator.logs import log
from orchestrator.models.encoders import specs_of
from orchestrator.models.family import Family
from orchestrator.schedule.held_out import held_out_of, training_of
from orchestrator.sources.listing import Listing
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location
from orchestrator.storage.location import free_bytes
from orchestrator.text import size


def precisions(job: Job, on_gpu: bool) -> tuple[str, ...]:
    """The encoder precisions that a run accepts. An encoder takes the first that its device has.

    fp16 is never chosen unasked, because VAEs overflow in it.
    """
    if job.model.encoder_precision != "auto":
        return (job.model.encoder_precision,)
    if job.train.precision == "auto" and on_gpu:
        return ("bf16", "fp32")
    return ("bf16",) if job.train.precision == "bf16" else ("fp32",)


def namespaces(
    family: Family, accepted: Sequence[str], folder: Location | None = None, writes: bool = False
) -> dict[str, dict[str, str]]:
    """`folder` is the cache's, and `writes` whether the caller will add to it."""
    found = {}
    for kind, spec in specs_of(family).items():
        mark = keys.digest(segments.FORMAT_VERSION, family.title, spec.identity()).hex()[:16]
        if folder and (content := spec.lone_files_content()):
            mark = _by_content(mark, content, folder, writes)
        found[kind] = {precision: f"{kind}/{precision}-{mark}" for precision in accepted}
    return found


def _by_content(mark: str, content: str, folder: Location, writes: bool) -> str:
    """A lone file's identity is its place, size and time, which an edit can keep.

    Existing caches are filed under that, so it stays the mark of the content that the cache first saw.
    """
    note, other = folder / f"encoders/{mark}", keys.digest(mark, content).hex()[:16]
    try:
        if not note.exists():
            if not writes:
                return mark
            note.write(content.encode())
        return mark if note.read() == content.encode() else other
    except (OSError, Outage):
        return other


def folder_of(job: Job) -> Location:
    assert job.cache.path is not None, "the job is not resolved"
    return Location.parse(job.cache.path, retry_seconds=min(5, job.data.outage_seconds))  # encoding again is quicker


def variants_of(job: Job, options: DataSet) -> int:
    """The latents that one sample of a data set can have. A listing does not know which videos give several clips."""
    crops = job.data.crop_variants if options.crop == "random" else 1
    staged = math.prod(stage.variants or 1 for stage in job.data.stages if stage.image)
    return len(options.sides) * crops * (2 if options.flip else 1) * staged


def _all_variants(job: Job, listing: Listing) -> int:
    sets = zip(job.data.sets, training_of(listing).datasets, strict=True)
    return sum(info.samples * variants_of(job, options) for options, info in sets)


def outlook(job: Job, family: Family, listing: Listing, precision: str) -> tuple[int, int]:
    """For a run on an empty cache, at most: the draws whose images are decoded, and the bytes that it caches."""
    draws, limit = count_draws(job, listing), int(job.cache.max_gb * 10**9)
    if not (job.cache.enabled and job.cache.write != "never" and family.encoders) or _uncached_stages(job):
        return draws, 0
    needs = forecast(job, family, listing, precision)
    first = min(draws, _all_variants(job, listing))
    unkept = max(0, 1 - limit / max(1, needs["latents"]))
    cached = sum(needs.values()) if sum(needs.values()) <= limit else min(limit, needs["latents"])
    return first + round(unkept * (draws - first)), cached


def forecast(job: Job, family: Family, listing: Listing, precision: str) -> dict[str, int]:
    """The bytes that the run's entries would take, at most, if each sample has one caption."""
    data, width = job.data, 4 if precision == "fp32" else 2
    samples = sum(info.samples for info in listing.datasets)
    draws = max(samples, count_draws(job, listing) + job.validation.holdout)
    rewritings = math.prod(stage.variants or 1 for stage in data.stages if stage.caption)
    is_written = any(call.kind == "caption" for call in Stages.of(data.stages).models)
    captions, forms = 1 + rewritings * len(data.sets), 1
    for options, info in zip(data.sets, training_of(listing).datasets, strict=True):
        if info.captioned is not False or is_written:
            captions += rewritings * options.caption_forms * (info.samples - info.uncaptioned * (not is_written))
        forms = max(forms, rewritings * options.caption_forms + bool(options.caption_dropout))
    images = 0 if _uncached_stages(job) else _all_variants(job, listing)
    needs, held_out = {"latents": 0, "text": 0}, held_out_of(listing)
    for kind, spec in specs_of(family).items():
        values = statistics.mean(map(spec.values, data.resolutions))
        distinct = images * (forms if spec.reads_captions else 1) if spec.reads_images else captions
        entries = min(draws, distinct) + (held_out.usable if held_out else 0)
        needs[kind] = int(entries * values * width)
    return needs


def choose(job: Job, family: Family, listing: Listing, accepted: Sequence[str]) -> CacheSettings | None:
    if not (job.cache.enabled and family.encoders):
        return None
    folder, limit = folder_of(job), int(job.cache.max_gb * 10**9)
    only_reads = job.cache.write == "never" or (job.cache.write == "auto" and _is_one_pass(job, listing))
    own = namespaces(family, accepted, folder, writes=not only_reads)
    if only_reads:
        why = "as cache.write is never" if job.cache.write == "never" else "as this run sees each sample once"
        keeps = job.cache.write == "auto" and Stages.of(job.data.stages).models
        what = "only the model stages' outputs" if keeps else "nothing"
        log.info(f"Cache: reading {folder}, and adding {what}, {why}")
        return CacheSettings(folder, own, frozenset(), limit)

    specs = specs_of(family)
    of_images = frozenset(kind for kind, spec in specs.items() if not spec.reads_captions)
    unstaged = {"references", *(kind for kind, spec in specs.items() if spec.reads_captions)}
    kinds = frozenset(own).intersection(unstaged) if _uncached_stages(job) else frozenset(own)
    for name in _uncached_stages(job):
        log.info(f"Cache: no latents, since the stage {name} draws anew each time. To cache them, give it variants.")
    try:
        stored, free = segments.listed(folder), free_bytes(folder)
    except (OSError, Outage):  # the cache manager meets the same error, and says so
        stored, free = [], limit + DISK_RESERVE
    mine = {namespace for by_precision in own.values() for namespace in by_precision.values()}
    reused = sum(segment.size for segment in stored if segment.namespace in mine)  # may well be this run's entries
    room = max(0, reused + min(limit - sum(segment.size for segment in stored), free - DISK_RESERVE))
    needs = forecast(job, family, listing, accepted[0])
    *first, last = (f"{size(amount)} of {kind}" for kind, amount in needs.items())
    expected = f"Cache: up to {', '.join(first)} and {last} in {folder}"
    expected += ", and more latents for videos that give several clips" if job.data.frame_counts else ""
    if sum(needs.values()) <= room:
        log.info(expected)
        return CacheSettings(folder, own, kinds, limit)
    extent = (
        "the latents alone"
        if sum(map(needs.__getitem__, of_images)) <= room
        else "the latents alone, as far as they fit"
    )
    remedy = "Raise cache.max_gb or move cache.path for more"
    log.info(f"{expected}. With room for {size(room)}, it caches {extent}. {remedy}.")
    return CacheSettings(folder, own, kinds & of_images, limit)


def _uncached_stages(job: Job) -> list[str]:
    return [stage.function for stage in job.data.stages if stage.image and not (stage.variants or stage.has_model)]


def count_draws(job: Job, listing: Listing) -> int:
    """An epoch leaves out the holdout, and draws as many regularisation images as others."""
    if job.train.steps:
        return job.train.steps * job.train.batch_size
    sets = job.data.sets
    own = [shard for shard in listing.shards if not sets[shard.dataset].regularization]
    listed, draws = sum(shard.samples for shard in own), sum(shard.samples * shard.repeats for shard in own)
    draws -= draws * min(listed, job.validation.holdout) // max(1, listed)
    return (job.train.epochs or 1) * draws * (2 if len(own) < len(listing.shards) else 1)


def _is_one_pass(job: Job, listing: Listing) -> bool:
    if any(shard.repeats > 1 for shard in listing.shards):
        return False
    sets = zip(job.data.sets, training_of(listing).datasets, strict=True)
    regular = sum(info.samples for options, info in sets if options.regularization)
    own = sum(one.samples for one in listing.datasets) - regular - job.validation.holdout
    return job.train.epochs == 1 or count_draws(job, listing) <= (2 * min(own, regular) if regular else own)
