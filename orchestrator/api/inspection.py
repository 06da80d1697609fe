"""What is in a data set, found through the sources, the schedule and the decoder that training uses."""

import math
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from orchestrator import registry
from orchestrator.api import clip_inspection
from orchestrator.api.stage_inspection import CaptionFiles, StageInspection
from orchestrator.driver import limits, prepare, stage_outputs, unused
from orchestrator.driver.resolve import as_new_or_begun, with_resolutions
from orchestrator.errors import JobError, Unusable
from orchestrator.job import DataSet, Job
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import decode_images, recaption
from orchestrator.loading.index import Indexes
from orchestrator.runfolder import JsonObject
from orchestrator.runfolder.folder import make_folder
from orchestrator.schedule import BatchSpec, BucketKey, SampleDraw, Schedule, Settings, windows
from orchestrator.schedule.buckets import MERGE_KEEPS
from orchestrator.schedule.shapes import references_of
from orchestrator.sources.base import ImageRef, ListingWarnings, Sample, Shard
from orchestrator.sources.captions import recoded_files, recoded_warning
from orchestrator.sources.formats.unread_videos import ONLY_VIDEOS
from orchestrator.sources.images.isolation import IsolatedPool, directly
from orchestrator.sources.listing import list_data
from orchestrator.sources.pairs import OF_EACH
from orchestrator.sources.reader import Call, Reader
from orchestrator.sources.stage_calls import load_stage
from orchestrator.sources.user_stages import Stages
from orchestrator.storage import Location
from orchestrator.text import count, printable, redact

NO_MODEL = "(none)"
_SMALL_SAMPLES, _SMALL_SIZE = 5000, 1 << 30  # up to here, reading every image takes only seconds
_BAR = 40
_OVERRIDE = re.compile(rf"({'|'.join(Job.model_fields)})\.[a-z_.]+=")
_NEARLY_BLACK = 0.005  # a mask of zeros and ones, as segmentation models write it, is below this


def config_for(data: str, overrides: Sequence[str]) -> StreamConfig:
    """`data` is a value for `data.path`, or a job file. Without a model, the buckets are Stable Diffusion's.

    Data that has only videos is then cut to Wan's frames.
    """
    if _OVERRIDE.match(data):
        data, overrides = "", [data, *overrides]
        if not any(one.startswith("data.path=") for one in overrides):
            raise JobError("Give the data or a job file first, and settings after it: inspect ~/photos KEY=VALUE.")
    is_job = data.lower().endswith((".yaml", ".yml"))
    settings = {"model": {"path": NO_MODEL}, "data": {"path": data}}
    job = Job.load(data, overrides) if is_job else Job.from_dict(settings, overrides)
    keep_index = job.cache.enabled and bool(is_job or job.cache.path)
    if job.model.path != NO_MODEL:
        return config_of(job, keep_index)
    if not job.data.frame_counts:
        if config := _of_stills(job, keep_index):
            return config
        job = job.replace({"data.frames": list(clip_inspection.USUAL_FRAMES)})
    return config_of(job.replace({"train.micro_batch_size": job.micro}), keep_index)


def _of_stills(job: Job, keep_index: bool) -> StreamConfig | None:
    """None where the data or a frame rate shows that videos are meant."""
    if any(one.fps for one in job.data.sets):
        return None
    try:
        config = config_of(job, keep_index)
    except JobError as error:
        if ONLY_VIDEOS not in str(error):
            raise
        return None
    return None if any(ONLY_VIDEOS in note for info in config.listing.datasets for note in info.notes) else config


def config_of(job: Job, keep_index: bool) -> StreamConfig:
    """For the job's pixels and captions alone, with no encoder."""
    if job.model.path == NO_MODEL:
        job, multiple, most = with_resolutions(job, 512), 8, len(registry.REFERENCES)
        job = job.replace({"data.max_aspect": 4}) if job.data.max_aspect == "auto" else job
        job = job.replace({"data.stages": [load_stage(stage) for stage in job.data.stages]})
        unused.check_data(job.data)
    else:
        job, family = prepare.identify(job)
        multiple, most = family.multiple, family.max_references
    index_folder = Location.parse(job.cache.path, retry_seconds=5) / "index" if keep_index and job.cache.path else None
    stages = Stages.of(job.data.stages)
    listing = list_data(job.data)
    limits.check_repeats(job.data, listing)
    as_new_or_begun(job, lambda begun: unused.check_formats(job, listing, resumed=bool(begun)))
    outputs = stage_outputs.folders_of(job if keep_index else None) if stages.models else ()
    settings = Settings.of(job, multiple)
    return StreamConfig(job.data, listing, settings, index_folder, max_references=most, stages=stages, outputs=outputs)


def inspect(
    job: Job, *, preview: str | os.PathLike[str] | None = None, captions_to: str | os.PathLike[str] | None = None
) -> str:
    """What the command prints of the job's data, for a job whose stages were given from Python too."""
    pictures, captions = (None if one is None else Path(one) for one in (preview, captions_to))
    inspection = Inspection(config_of(job, job.cache.enabled), preview=pictures, captions_to=captions, isolates=True)
    deque(inspection, maxlen=0)
    return "\n".join(map(printable, inspection.report()))


@dataclass
class Totals:
    usable: int = 0
    captioned: int = 0
    draws: Counter[int] = field(default_factory=Counter)
    """By data set."""
    unusable_draws: Counter[int] = field(default_factory=Counter)
    rows: int = 0
    lost: int = 0
    """Samples of damaged shards, beyond the one row of each."""
    buckets: Counter[BucketKey] = field(default_factory=Counter)
    clips: clip_inspection.ClipTotals = field(default_factory=clip_inspection.ClipTotals)
    masked: int = 0
    references: Counter[int] = field(default_factory=Counter)
    """The samples that have each number of them."""
    combinations: set[tuple[object, ...]] = field(default_factory=set)
    """Of a bucket and its references' sizes."""
    recoded: dict[str, str] = field(default_factory=dict)
    remarks: ListingWarnings = field(default_factory=ListingWarnings)
    skipped: ListingWarnings = field(default_factory=ListingWarnings)

    @property
    def all_skipped(self) -> int:
        return self.skipped.counts.total() + self.lost

    @property
    def padding(self) -> float:
        return 1 - self.draws.total() / self.rows if self.rows else 0

    @property
    def sorted_buckets(self) -> list[tuple[BucketKey, int]]:
        return sorted(self.buckets.items(), key=lambda one: (one[0].frames, one[0].slant, one[0]))


def _partners(sample: Sample, options: DataSet, bucket: BucketKey | None) -> JsonObject:
    """The ids of its references and its mask."""

    def name(ref: ImageRef) -> str:
        return redact(ref.part or ref.path) + ("" if ref.part or ref.offset is None else f"@{ref.offset}")

    mask = "alpha" if options.masks_by_alpha else (own := sample.fields.get("loss_mask")) and name(own)
    sizes = {"reference_buckets": list(map(list, bucket.references))} if bucket and bucket.references else {}
    return {"references": list(map(name, references_of(sample))), "mask": mask} | sizes


class Inspection:
    """Iterate it for a row a sample, in the first epoch's windows. Afterwards `report` sums them up."""

    def __init__(
        self,
        config: StreamConfig,
        in_full: bool = False,
        preview: Path | None = None,
        in_threads: bool = True,
        captions_to: Path | None = None,
        isolates: bool = False,
    ) -> None:
        """`in_threads` reads a whole shard ahead, which a caller that wants only a few rows would wait for.

        Without it, no model stage runs either. With `isolates`, a video that crashes or hangs its decoder is skipped.
        """
        self._in_threads = in_threads and not config.data.stages
        self._config, self.totals = config, Totals()
        self._pool = IsolatedPool()
        self._video_call: Call = self._pool if isolates else directly
        self._reader = Reader(
            config.data, config.listing.datasets, config.largest_sequential, video_call=self._video_call
        )
        shards = config.listing.shards
        frames = max(config.data.frame_counts, default=1) * sum(one.samples for one in shards)
        small = frames <= _SMALL_SAMPLES and sum(one.bytes for one in shards) <= _SMALL_SIZE
        nearby = all(source.root.is_local and source.format != "table" for source in self._reader.sources)
        self._in_full = in_full or preview is not None or (small and nearby)
        self._preview = self._preview_folder(preview) if preview else None
        self._captions = CaptionFiles(captions_to, config) if captions_to else None
        runs = in_threads and (self._in_full or captions_to is not None)
        self._models = StageInspection(config, self._reader, runs) if config.stages.models else None

    def __iter__(self) -> Iterator[JsonObject]:
        config, totals = self._config, self.totals
        indexes = Indexes(config, self._reader, cache=None)
        shards, settings = config.listing.shards, config.settings
        epochs = Schedule(settings, shards, indexes.get).epochs
        held_out, seen, number = self._first_draws(epochs.holdout), set(), 0
        with self._pool, ThreadPoolExecutor(min(16, 2 * (os.cpu_count() or 1))) as threads:
            each = threads.map if self._in_full and self._in_threads else map
            # An epoch may draw only some of the regularisation images, and each is to have its row.
            for place, visits in enumerate(windows.of_epoch(shards, replace(settings, regularization=()), 0)):
                batches, shards = epochs.open(0, place, visits).batches, epochs.shards_of(0, visits)
                totals.rows += len(batches) * config.settings.micro_batch_size
                totals.draws.update(draw.shard.dataset for batch in batches for draw in batch.draws)
                drawn = self._first_draws(batches) | held_out
                for shard, samples in zip(shards, indexes.get(shards), strict=True):
                    if (shard.dataset, shard.name) in seen:  # a repeat
                        continue
                    seen.add((shard.dataset, shard.name))
                    work = [(number + at, shard, one, drawn.get(one.id)) for at, one in enumerate(samples)]
                    number += len(samples)
                    totals.lost += sum(one.stands_for - 1 for one in samples)
                    for remark, example in (pair for one in samples for pair in one.remarks):
                        title = remark if remark in OF_EACH else f"tars with {remark}"
                        totals.remarks.add(title, f"{example} in {shard.name}")
                    totals.recoded |= recoded_files(samples)
                    for row in each(lambda one: self._row(*one), work):
                        self._count(row, row.pop("heading"))
                        if row["skipped"] and row["bucket"] and row["id"] not in held_out:  # its pixels showed it
                            totals.unusable_draws[shard.dataset] += shard.repeats
                        yield row | {"held_out": row["id"] in held_out}
        if self._captions:
            self._captions.write()

    def _first_draws(self, batches: Sequence[BatchSpec]) -> dict[str, tuple[BucketKey, SampleDraw]]:
        """Each sample's first draw."""
        batches = self._models.applied(batches) if self._models else batches
        return {draw.sample.id: (batch.bucket, draw) for batch in reversed(batches) for draw in reversed(batch.draws)}

    def _row(self, number: int, shard: Shard, sample: Sample, drawn: tuple[BucketKey, SampleDraw] | None) -> JsonObject:
        sample = drawn[1].sample if drawn else sample  # as the model stages left it
        image = sample.fields.get("image")
        row: JsonObject = {"id": sample.id, "caption": sample.captions[0] if sample.captions else None}
        row |= {"width": (image.width or None) if image else None, "height": (image.height or None) if image else None}
        row |= {"repeats": shard.repeats, "skipped": sample.skipped, "captions": list(sample.captions)}
        row |= {"bucket": list(drawn[0].size) if drawn else None} | ({"preview": None} if self._preview else {})
        row["heading"], options = sample.heading, self._reader.sources[shard.dataset].options
        row |= _partners(sample, options, drawn[0] if drawn else None)
        if image and image.is_video:
            row |= clip_inspection.row_of(image, options, drawn)
        if self._models:
            row |= {"stages": self._models.row(sample.id), "weight": sample.weight}
        is_generated = any(one["kind"] == "caption" for one in row.get("stages", ()))
        if self._captions and is_generated:  # without the data set's options, which apply to the file again
            self._captions.add(sample.id, sample.written or "")
        if not drawn or sample.skipped:
            return row
        try:
            if self._config.stages.rewrites_captions:
                row["caption"] = self._config.stages.caption(sample, row["caption"] or "", drawn[1].stage_seed)
                drawn = drawn[0], recaption(drawn[1], self._config.stages)
                if self._captions and not is_generated:
                    self._captions.add(sample.id, row["caption"])
            if not self._in_full:
                return row
            files = {name: self._reader.read(shard, ref) for name, ref in sample.fields.items()}
            (bucket, draw), call = drawn, self._video_call if image and image.is_video else directly
            pixels, _ = call(decode_images, draw, bucket, files, options, self._config.stages)
        except Unusable as error:
            return row | {"skipped": str(error), "heading": error.heading}
        if "loss_mask" in pixels:
            row["mask_mean"] = round(float(pixels["loss_mask"].mean()) / 255, 4)
        for name, array in pixels.items() if self._preview else ():
            stem = f"{number:06d}-{re.sub(r'[^A-Za-z0-9]+', '_', sample.id)[-60:]}"
            path = Path(self._preview or "", f"{stem}.png" if name == "image" else f"{stem}.{name}.png")
            if array.ndim == 4:
                array, row["preview_frames"] = clip_inspection.strip(array)
            Image.fromarray(array).save(path, compress_level=1)
            row["preview" if name == "image" else f"{name}_preview"] = str(path)
        return row

    def _count(self, row: JsonObject, heading: str | None) -> None:
        totals = self.totals
        totals.clips.add(row)
        if row["skipped"]:
            totals.skipped.add(heading or row["skipped"], row["id"])
            return
        bucket = BucketKey(*row["bucket"])._replace(frames=row.get("frames", 1))
        totals.usable += 1
        totals.captioned += bool(row["caption"])
        totals.buckets[bucket] += 1
        if not row["caption"]:
            totals.remarks.add("without a caption", row["id"])
        if row.get("mask_mean", 1) < _NEARLY_BLACK:
            totals.remarks.add("with a mask that is black, or nearly (white trains)", row["id"])
        totals.masked += bool(row["mask"])
        if row["references"]:
            totals.references[len(row["references"])] += 1
            totals.combinations.add((bucket, *map(tuple, row["reference_buckets"])))
        if row["width"] < bucket.width or row["height"] < bucket.height:
            totals.remarks.add("upscaled", row["id"])
        if math.exp(-abs(BucketKey(row["width"], row["height"]).slant - bucket.slant)) < MERGE_KEEPS:
            totals.remarks.add(f"heavily cropped, by over {1 - MERGE_KEEPS:.0%}", row["id"])

    def report(self) -> list[str]:
        totals, lines = self.totals, []
        for info in self._config.listing.datasets:
            lines += [f"{info.root} ({info.format})", *(f"  {note}" for note in info.notes)]
        usable, reads_videos = totals.draws - totals.unusable_draws, bool(self._config.data.frame_counts)
        skipped, draws = totals.all_skipped, count(usable.total(), "draw")
        if regularization := self._config.settings.regularization:
            own = sum(number for dataset, number in usable.items() if dataset not in regularization)
            draws = f"{count(own, 'draw')}, and as many of regularisation images"
        lines += [
            f"Samples: {totals.usable:,} usable and {skipped:,} skipped; an epoch has {draws}",
            f"Captions: {totals.captioned:,} of {totals.usable:,} ({totals.captioned / max(1, totals.usable):.1%})",
            *(totals.clips.report(self._config.data.sets) if reads_videos else ()),
            *self._partners_report(),
            f"Padding: {totals.padding:.1%} of the rows, in micro-batches of {self._config.settings.micro_batch_size}",
            *(line[0].upper() + line[1:] for line in totals.remarks.lines()),
            *([recoded_warning(totals.recoded)] if totals.recoded else []),
            f"Buckets (width x height{' x frames' * reads_videos}):",
        ]
        most = max(totals.buckets.values(), default=1)
        for bucket, samples in totals.sorted_buckets:
            bar, frames = "#" * math.ceil(_BAR * samples / most), f" x {bucket.frames:<4}" * reads_videos
            lines.append(f"  {bucket.width:>5} x {bucket.height:<5}{frames} {samples:>9,} {bar}")
        lines += self._models.report() if self._models else ()
        lines += self.captions_report()
        if skipped:
            lines += ["Skipped:", *(f"  {line}" for line in totals.skipped.lines())]
        if not self._in_full:
            lines.append("Only headers were read. --list reads every image in full, and also finds cut-off files.")
        return lines

    def to_dict(self) -> JsonObject:
        """The counts of `report`."""
        totals, datasets = self.totals, self._config.listing.datasets

        def listed(found: ListingWarnings) -> list[JsonObject]:
            return [{"what": one, "count": many, "examples": found.examples[one]} for one, many in found.counts.items()]

        return {
            "datasets": [{"root": one.root, "format": one.format, "notes": list(one.notes)} for one in datasets],
            "usable": totals.usable,
            "skipped": totals.all_skipped,
            "captioned": totals.captioned,
            "masked": totals.masked,
            **totals.clips.to_dict(),
            "padding": round(totals.padding, 4),
            "buckets": [
                {"width": one.width, "height": one.height, "frames": one.frames, "samples": samples}
                for one, samples in totals.sorted_buckets
            ],
            "remarks": listed(totals.remarks),
            "reasons": listed(totals.skipped),
            "read_in_full": self._in_full,
        }

    def _partners_report(self) -> Iterator[str]:
        totals = self.totals
        if totals.references:
            having = ", ".join(f"{count(many, 'sample')} with {own}" for own, many in sorted(totals.references.items()))
            yield f"References: {having}, in {count(len(totals.combinations), 'combination')} of sizes"
        if any(source.options.mask for source in self._reader.sources):
            yield f"Masks: {totals.masked:,} of {totals.usable:,}"

    def captions_report(self) -> list[str]:
        return list(self._captions.report()) if self._captions else []

    def _preview_folder(self, wanted: Path) -> Path:
        folder = Path(os.path.abspath(wanted.expanduser()))
        for source in self._reader.sources:
            inside = source.format == "folder" and source.root.is_local and folder.is_relative_to(source.root.path)
            if inside and Location.parse(source.options.path) == source.root:
                raise JobError(f"{folder} is inside the data, so previews would become samples. Choose another folder.")
        return make_folder(folder)
