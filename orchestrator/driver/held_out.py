"""`validation.data`: its options, its listing and index, and what is refused of it before a run starts."""

import math
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from orchestrator.driver import clips
from orchestrator.errors import JobError
from orchestrator.job import DataSet, Job
from orchestrator.job.data import PAIRED_FIELDS, DataOptions
from orchestrator.logs import log
from orchestrator.models.encoders import specs_of
from orchestrator.models.family import Family
from orchestrator.schedule.held_out import HeldOut
from orchestrator.schedule.settings import Clips
from orchestrator.sources import hub, pairs
from orchestrator.sources.base import FILTERED, Record, Sample, Shard, Source
from orchestrator.sources.formats import folder_pairs
from orchestrator.sources.images.isolation import IsolatedPool
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.listing import DatasetInfo, Listing, list_data, open_sources, uncaptioned
from orchestrator.sources.reader import Reader
from orchestrator.storage import Location, is_uri
from orchestrator.text import count, size

MAX_SAMPLES = 16_384
MAX_BYTES = 16 * 10**9
"""Of the denoiser's inputs, which the workers keep in the host's memory."""
_OF_TRAINING = ("repeats", "weight", "regularization")
_OF_EACH_USE = ("crop", "flip", "caption_dropout", "tag_dropout", "clip_variants")
_OF_ONE_PLACE = ("format", "split", "subset", "filter")
_OF_CONTROL = {"control", "conditioning"}
_NAMED = 10
_KEYS = re.compile(rf"(?<![\w./])data\.(path|{'|'.join(DataOptions.model_fields)})\b")


def resolved(job: Job, family: Family) -> Job:
    """With `validation.data` as a mapping of every option, and an absolute path."""
    if (given := job.validation.data) is None:
        _check_holdout(job, family)
        return job
    if job.validation.holdout:
        raise JobError("Set validation.holdout or validation.data, not both.")
    own: dict[str, Any] = {"path": given} if isinstance(given, str) else given.model_dump(exclude_unset=True)
    own["path"] = own["path"] if hub.is_name(own["path"]) else Location.parse(own["path"]).uri
    options = _with_clips(job, family, DataSet(**_inherited(job, own) | own), own)
    for name in _OF_TRAINING:
        if getattr(options, name) != DataOptions.model_fields[name].default:
            raise JobError(f"validation.data.{name} has no effect: each held-out sample counts once. Remove it.")
    for name in _OF_EACH_USE:
        if getattr(options, name) != DataOptions.model_fields[name].default:
            raise JobError(f"validation.data.{name} has no effect: held-out samples are not varied. Remove it.")
    _check_resolution(options, family)
    _check_pairs(job, options, family)
    sources = ("control" in options.paired) + bool(options.conditioning)
    if sources > 1:
        raise JobError("Set validation.data.control or validation.data.conditioning, not both.")
    if family.control and not sources and not any(stage.control for stage in job.data.stages):
        raise JobError("A ControlNet needs control images. Set validation.data.control or its conditioning.")
    if sources and not family.control and _OF_CONTROL & own.keys():
        raise JobError("Only a ControlNet reads control images. Remove validation.data's control or conditioning.")
    return job.replace({"validation.data": options.model_dump()})


def _with_clips(job: Job, family: Family, options: DataSet, own: Mapping[str, object]) -> DataSet:
    """Where the training sets each have their own frames, it has all of those."""
    if job.data.frame_counts and family.frame_multiple:
        usual = {"frames": options.frames or list(job.data.frame_counts), "fps": options.fps or family.fps}
        options = options.model_copy(update=usual)
    data = job.data.model_copy(update={"path": [options], "frames": None})
    if options.reads_videos and (refusal := next(clips.refusals(data, family), None)):
        raise JobError(_renamed(refusal))
    if own.get("fps") and not options.reads_videos:
        raise JobError("validation.data.fps has no effect: no videos are read. Set validation.data.frames.")
    return options if options.reads_videos else options.model_copy(update={"fps": None})


def _check_holdout(job: Job, family: Family) -> None:
    """Which samples it has is not known yet, so each counts as the longest clip."""
    if job.validation.holdout and job.data.has_clips and family.frame_multiple:
        each = _bytes_of(family, job.data.resolutions[0], max(job.data.frame_counts))
        if job.validation.holdout > (most := max(1, MAX_BYTES // each)):
            raise JobError(
                f"validation.holdout is {job.validation.holdout:,}. The workers keep those clips in memory, at up to "
                f"{size(each)} each, so the limit is {most:,}. Lower it: a few dozen are enough."
            )


def _check_resolution(options: DataSet, family: Family) -> None:
    if options.resolution != "auto" and ((side := options.sides[0]) % family.multiple or side > family.max_side):
        most = f", of at most {family.max_side:g}," if side > family.max_side else ""
        raise JobError(f"validation.data.resolution must be a multiple of {family.multiple}{most} for this model.")


def _check_pairs(job: Job, options: DataSet, family: Family) -> None:
    if family.needs_references and not options.references:
        raise JobError(f"{family.title} edits pictures, so each sample needs one. Set validation.data.references.")
    if len(options.references) > family.max_references:
        takes = f"at most {count(family.max_references, 'reference')}" if family.max_references else "no references"
        remedy = "Give no more in" if family.max_references else "Remove"
        raise JobError(f"{family.title} takes {takes}. {remedy} validation.data.references.")
    if conflict := job.data.mask_conflict(options):
        raise JobError(f"{_renamed(conflict)}.")


def _inherited(job: Job, own: dict[str, object]) -> dict[str, object]:
    """How samples are read and captioned: what the training sets agree on, and otherwise the section's value."""
    sets = [one for one in job.data.sets if not one.regularization] or job.data.sets
    apart = {*_OF_TRAINING, *_OF_EACH_USE, *_OF_ONE_PLACE, "resolution"}
    apart |= _OF_CONTROL if any(map(own.get, _OF_CONTROL)) else set()
    options = {}
    for name in DataOptions.model_fields.keys() - apart:
        first, *others = (getattr(one, name) for one in sets)
        options[name] = first if all(one == first for one in others) else getattr(job.data, name)
    return options | next(({"subset": one.subset} for one in sets if one.path == own["path"]), {})


def listed(job: Job, family: Family, training: Listing, index_folder: Location | None) -> HeldOut | None:
    """For a resolved job. Every header is read here, so that a set which cannot be used costs no start."""
    if not isinstance(options := job.validation.data, DataSet):
        return None
    side = job.data.resolutions[0] if options.resolution == "auto" else options.sides[0]
    # An option that is unset would take the section's value.
    options = options.model_copy(update=dict(options) | {"resolution": side})
    data = job.data.model_copy(update={"path": [options]})
    with _in_its_own_keys():
        listing = list_data(data)
    (info,), reader = listing.datasets, Reader(data, listing.datasets, video_call=(pool := IsolatedPool()))
    if info.counted or info.samples > 2 * MAX_SAMPLES:
        _check_size(family, side, info, {1: info.samples})
    stored = index_folder and IndexCache(index_folder, reader.sources)

    def index(shard: Shard) -> list[Record]:
        records = stored.get(shard, reader.index) if stored else reader.index(shard)
        reader.shard_cache.discard(reader.shard_cache.keys())
        return _without_short(records, reader.samples(shard, records)) if options.reads_videos else records

    with _in_its_own_keys(), pool, ThreadPoolExecutor(4, "index") as threads:
        records = list(threads.map(index, listing.shards))
    shards = [replace(shard, dataset=len(training.datasets), repeats=1) for shard in listing.shards]
    held_out = HeldOut(options, info, shards, records)
    if not held_out.usable:
        why = "; ".join(_unusable(held_out)[:3]) or "none is left"
        raise JobError(f"No sample in validation.data can be used ({why}). Mend them, or give another set.")
    cut, usable = Clips.of(options), (one for own in records for one in own if not one.skipped)
    _check_size(family, side, info, Counter(cut.length_for(one.fields["image"]) if cut else 1 for one in usable))
    _check_captions(job, family, held_out)
    for source, shards_of_it in _by_source(job, training):
        _check_apart(source, shards_of_it, reader.sources[0], held_out)
    return held_out


def _without_short(records: Sequence[Record], samples: Sequence[Sample]) -> list[Record]:
    """An index serves any `frames`, so only the samples show which videos are too short."""
    both = zip(records, samples, strict=True)
    return [one._replace(skipped=sample.skipped, heading=sample.heading) for one, sample in both]


def describe(held_out: HeldOut) -> None:
    info = held_out.info
    log.info(f"Held out: {count(held_out.usable, 'sample')} in {info.root} ({info.format})")
    for note in info.notes:
        if note in info.serious:
            log.warning(f"In {info.root}, {_renamed(note)}.")
        else:
            log.info(f"  {_renamed(note)}")
    if unusable := _unusable(held_out):
        more = f". 'orchestrator inspect {info.root} --list' names them all" if len(unusable) > _NAMED else ""
        named = "; ".join(unusable[:_NAMED])
        log.warning(f"Skipped {count(len(unusable), 'sample')} of validation.data: {named}{more}.")


def _renamed(message: str) -> str:
    """The sources' messages name the keys of `data`."""
    return _KEYS.sub(lambda key: "validation.data" + ("" if key[1] == "path" else f".{key[1]}"), message)


@contextmanager
def _in_its_own_keys() -> Iterator[None]:
    try:
        yield
    except JobError as error:
        text = _renamed(str(error))
        raise JobError(text if "validation.data" in text else f"In validation.data: {text}") from None


def _unusable(held_out: HeldOut) -> list[str]:
    records = (one for records in held_out.records for one in records)
    return [f"{one.id}: {one.skipped}" for one in records if one.skipped and one.skipped != FILTERED]


def _bytes_of(family: Family, side: int, frames: int) -> int:
    values = 2 * math.prod(family.clip_shape(side, side, frames))  # the latents and their noise
    values += 3 * side**2 * (family.control == "pixels") + sum(
        map(math.prod, family.conditions(side, side, frames).values())
    )
    others = (spec for kind, spec in specs_of(family).items() if spec.reads_captions or kind == "references")
    return 4 * (values + sum(spec.values(side) for spec in others))


def _check_size(family: Family, side: int, info: DatasetInfo, lengths: Mapping[int, int]) -> None:
    """`lengths` has the number of samples with each number of frames."""
    samples = sum(lengths.values())
    each = sum(many * _bytes_of(family, side, frames) for frames, many in lengths.items()) // max(1, samples)
    if samples > (most := max(1, min(MAX_SAMPLES, MAX_BYTES // max(1, each)))):
        raise JobError(
            f"validation.data has {'' if info.counted else 'about '}{samples:,} samples. The workers keep them in "
            f"memory, at up to {size(each)} each, so the limit is {most:,}. Give fewer: a few hundred are enough."
        )


def _check_captions(job: Job, family: Family, held_out: HeldOut) -> None:
    if not family.captioned or job.data.provides_captions(held_out.options):
        return
    bare = sum(not (one.skipped or any(one.captions)) for records in held_out.records for one in records)
    if bare == held_out.usable:
        with _in_its_own_keys():
            raise uncaptioned(held_out.info)
    if bare:
        log.warning(f"In validation.data, {count(bare, 'sample')} without a caption get an empty one.")


def _by_source(job: Job, listing: Listing) -> list[tuple[Source, list[Shard]]]:
    found = [(source, list[Shard]()) for source in open_sources(job.data, listing.datasets)]
    for shard in listing.shards:
        found[shard.dataset][1].append(shard)
    return found


def _check_apart(trained: Source, shards: Sequence[Shard], source: Source, held_out: HeldOut) -> None:
    """By the listings alone. `loading/overlap.py` finds copies, and what only the training data's index shows."""
    for name, where in source.options.paired.items():
        same = trained.format == source.format == "folder" and where in trained.options.paired.values()
        if same and (folder := _paired_folder(source, name, where)) and folder == _paired_folder(trained, name, where):
            _check_own_pairs(trained, shards, held_out, name, folder)
    if trained.options.filter not in (None, source.options.filter):  # they may choose different rows of one file
        return
    names = {name for shard in held_out.shards for name in source.versions(shard)}
    images = (one.fields["image"] for records in held_out.records for one in records if not one.skipped)
    names |= {image.path for image in images if not image.is_embedded}
    root = f"{_real(trained.root)}/"
    places = {_real(source.locate(name)) for name in names}
    places |= {posixpath.normpath(f"{_real(source.root)}/{name}") for name in names if source.root.is_local}
    if not (inside := {place.removeprefix(root) for place in places if place.startswith(root)}):
        return
    if shared := sorted({name for shard in shards for name in trained.versions(shard) if name in inside}):
        examples = ", ".join(shared[:3]) + ", ..." * (len(shared) > 3)
        raise JobError(
            f"validation.data would be trained on: {trained.root} has {count(len(shared), 'file')} of it ({examples}). "
            "Move the held-out set out of the training data, or keep them apart with a pattern, split or filter."
        )


def _check_own_pairs(trained: Source, shards: Sequence[Shard], held_out: HeldOut, name: str, folder: str) -> None:
    """Paired files are found by name, so two sets that count from 1 would get the same ones from a shared folder."""
    setting = pairs.setting_of(name)

    def files(record: Record) -> list[str]:
        return [ref.path for field, ref in record.fields.items() if pairs.setting_of(field) == setting]

    own = {path: one.id for records in held_out.records for one in records for path in files(one)}
    for record in (one for shard in shards for one in trained.records(shard, lambda *_: None)):
        if other := next(filter(None, map(own.get, files(record))), None):
            what = f"{name} image" if name in PAIRED_FIELDS else pairs.noun_of(name)
            raise JobError(
                f"{other} of validation.data and the training sample {record.id} have the same {what}, in "
                f"{folder}. Set validation.{setting} to the held-out set's own folder."
            )


def _paired_folder(source: Source, name: str, where: str) -> str | None:
    is_relative = not (is_uri(where) or where.startswith("/"))
    if name not in PAIRED_FIELDS and is_relative and (folder := folder_pairs.near(source.root, where)):
        return _real(folder)
    return next((_real(one) for one in (source.locate(where), Location.parse(where)) if one.exists()), None)


def _real(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else str(replace(location, query=""))
