"""The work of a CPU actor: fetch and decode the files of the draws that the cache lacks."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator.cache.client import Cache
from orchestrator.cache.keys import digest
from orchestrator.cache.manager import Key
from orchestrator.errors import JobError, RunError, Unusable
from orchestrator.job import DataSet
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.fields import Value, all_fields, image_fields
from orchestrator.loading.micro_steps import IN_CACHE, Block, CacheEntry, Entries, MicroBatch, MicroStep, StageTimings
from orchestrator.schedule import BatchSpec, BucketKey, SampleDraw, Skip
from orchestrator.sources.images import decoding
from orchestrator.sources.images.isolation import directly
from orchestrator.sources.reader import File, Reader
from orchestrator.sources.user_stages import Stages
from orchestrator.sources.videos import decoding as videos
from orchestrator.sources.videos.files import VideoFile

Files = Mapping[str, File | Exception]
Decode = Callable[[SampleDraw, BucketKey, Files], dict[str, Value]]
Row = tuple[Entries, Files, Exception | None]
"""What was found for a draw, and what a caption stage raised for it."""


def decode_images(
    draw: SampleDraw, bucket: BucketKey, files: Files, options: DataSet, stages: Stages
) -> tuple[dict[str, np.ndarray], float]:
    """Exactly the pixels that training sees of a draw, and the seconds of it in the user's stages."""
    arrays, image = dict[str, np.ndarray](), draw.sample.fields["image"]
    size = (image.width, image.height)
    for name, data in files.items():
        try:
            if isinstance(data, Exception):
                raise data
            if isinstance(data, VideoFile):
                arrays |= _decode_clip(data, draw, bucket, options)
                continue
            if name == "image" and bucket.frames > 1:
                raise Unusable("a still has taken the video's place during the epoch")
            arrays[name] = image_fields()[name].decode(data, draw, bucket, None if name == "image" else size)
            if name == "image" and len(files) > 1:
                size = decoding.upright_size(data)  # a table's size columns may be wrong
            for other, field in image_fields().items() if name == "image" else ():
                if (within := field.from_image_file(data, draw, bucket, options)) is not None:
                    arrays[other] = within
        except Unusable as error:
            raise error.in_field(name) from None
        except MemoryError:  # the image is within the limits, so to skip it would make the run depend on the machine
            raise JobError(
                f"There is too little memory to decode {draw.sample.id} ({image.width} x {image.height}). "
                "Scale it down or give the process more memory, then run the same command."
            ) from None
    if "image" not in arrays:
        return arrays, 0
    began = time.perf_counter()
    arrays = stages.pixels(draw.sample, draw.caption, draw.stage_seed, arrays)
    staged = time.perf_counter() - began if stages.calls else 0
    for name, field in image_fields().items():
        if (computed := field.compute(arrays["image"], options)) is not None:
            arrays[name] = computed
    return arrays, staged


def _decode_clip(file: VideoFile, draw: SampleDraw, bucket: BucketKey, options: DataSet) -> dict[str, np.ndarray]:
    arrays = {name: field.from_video(bucket, options) for name, field in image_fields().items()}
    fps, frames = options.frame_rate, bucket.frames
    clip = videos.render(file, bucket.size, draw.crop, draw.flip, fps=fps, start=draw.start, frames=frames)
    return {"image": clip if frames > 1 else clip[0]} | {name: one for name, one in arrays.items() if one is not None}


def recaption(draw: SampleDraw, stages: Stages) -> SampleDraw:
    """With the caption that the user's stages make of its own."""
    if draw.dropped or draw.sample.skipped:
        return draw
    return draw._replace(caption=stages.caption(draw.sample, draw.caption, draw.stage_seed))


def cache_keys(config: StreamConfig, reader: Reader, draw: SampleDraw, bucket: BucketKey) -> list[Key]:
    """For each encoder that has something to read in the draw, its kind and the key of its output."""
    fields, source, found = all_fields(), reader.sources[draw.shard.dataset], []
    for spec in config.encoders.values():
        own = [key for name in spec.key_fields if (key := fields[name].cache_key(draw, bucket, source, config.stages))]
        if own:
            found.append((spec.kind, own[0] if len(own) == 1 else digest(*own)))
    return found


class Decoder:
    """Several threads may call it: their fetches overlap, and one at a time has the actor's one CPU."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache | None) -> None:
        self._config, self._reader, self._cache, self._cpu = config, reader, cache, threading.Lock()
        self._stages, self._encoders, family = config.stages, config.encoders, config.family
        sets, fields = [source.options for source in reader.sources], all_fields().items()
        self._read = {name: one for name, one in fields if (one.is_read_by(family) if family else one.is_in(sets))}
        self._encoded = {name for spec in self._encoders.values() for name in spec.fields}

    def __call__(
        self, block: Block, call: Callable[..., Any] = directly, quarantined: Mapping[str, str] | None = None
    ) -> Block:
        """A micro-batch for each spec, without padding and without the bytes of cached entries.

        `call` runs the image decoder and the stages. `quarantined` has the samples not to open, with the reasons.
        """
        if not self._stages.rewrites_captions:
            return self.decode(block, call, quarantined)
        with self._cpu, (spent := StageTimings()).on("stages"):
            block, refusals = self._recaption(block, call)
        return spent.share_among(self.decode(block, call, quarantined, refusals))

    def decode(
        self,
        block: Block,
        call: Callable[..., Any] = directly,
        quarantined: Mapping[str, str] | None = None,
        refusals: Sequence[Exception | None] = (),
    ) -> Block:
        """All that follows the caption stages."""
        spent = StageTimings()

        def decode(draw: SampleDraw, bucket: BucketKey, files: Files) -> dict[str, Value]:
            if draw.sample.skipped:  # by a model stage
                raise Unusable(draw.sample.skipped)
            if quarantined and draw.sample.id in quarantined:
                raise Unusable(quarantined[draw.sample.id])
            options, values = self._reader.sources[draw.shard.dataset].options, {}
            for name, field in self._read.items():
                field.check(draw, bucket)
                values[name] = field.value_in(options, draw, bucket)
            if isinstance(video := files.get("image"), VideoFile):
                files = {**files, "image": video.waiting_in(partial(self._without_cpu, spent))}
            if files:
                arrays, staged = call(decode_images, draw, bucket, files, options, self._stages)
                spent.add(stages=staged, decode=-staged, opened=1)
                values |= arrays
            return values

        with spent.on("fetch"):
            draws = [draw for one in block if one.spec for draw in one.spec.draws]
            entries = [dict(own) for one in block for own in one.entries] or self._look_up(block)
            rows = zip(entries, self._fetch(draws, entries), refusals or [None] * len(draws), strict=True)
        with self._cpu, spent.on("decode"):
            block = [self._collate(one, one.spec, rows, decode) if one.spec else one for one in block]
        return spent.share_among(block)

    @contextmanager
    def _without_cpu(self, spent: StageTimings) -> Iterator[None]:
        """A video is fetched as it is decoded. Another thread decodes meanwhile, and that counts for neither."""
        began = time.perf_counter()
        self._cpu.release()
        try:
            yield
        finally:
            spent.add(fetch=time.perf_counter() - began)
            self._cpu.acquire()
            spent.add(decode=began - time.perf_counter())

    def _recaption(self, block: Block, call: Callable[..., Any]) -> tuple[Block, list[Exception | None]]:
        """Also returns what was raised for each draw. A stage may refuse one draw of a sample and pass the next.

        What the rank found is dropped, since it was for the old captions.
        """
        refusals: list[Exception | None] = []

        def attempt(draw: SampleDraw) -> SampleDraw:
            refusals.append(None)
            try:
                return call(recaption, draw, self._stages)
            except (Unusable, JobError) as error:
                refusals[-1] = error
                return draw

        specs = [one.spec and one.spec._replace(draws=list(map(attempt, one.spec.draws))) for one in block]
        return [replace(one, spec=spec, entries=()) for one, spec in zip(block, specs, strict=True)], refusals

    def keys(self, block: Block) -> list[list[Key]]:
        """Those of each draw."""
        specs = [one.spec for one in block if one.spec]
        return [cache_keys(self._config, self._reader, draw, spec.bucket) for spec in specs for draw in spec.draws]

    @staticmethod
    def entries(keys: Sequence[Sequence[Key]], cached: Container[Key]) -> list[Entries]:
        return [{key[0]: CacheEntry(key[1], IN_CACHE if key in cached else None) for key in own} for own in keys]

    def _look_up(self, block: Block) -> list[Entries]:
        keys = self.keys(block)
        wanted = [key for own in keys for key in own]
        there = self._cache.manager.has(wanted) if self._cache and wanted else [False] * len(wanted)
        return self.entries(keys, set(itertools.compress(wanted, there)))

    def files_to_read(self, draw: SampleDraw, entries: Entries) -> list[str]:
        """The sample's files, without those that every encoder which reads them has cached."""
        if draw.sample.skipped:
            return []
        hits, misses = set[str](), set[str]()
        for kind, entry in entries.items():
            (misses if entry.data is None else hits).update(self._encoders[kind].fields)
        cached, options = hits - misses, self._reader.sources[draw.shard.dataset].options
        for name, field in image_fields().items():
            is_wanted = name in self._read and name not in cached and (name in misses or name not in self._encoded)
            if is_wanted and field.needs_image(options, self._stages):
                cached.discard("image")
        if "image" not in cached:  # a stage must get what it moves along with the image
            cached -= {name for call in self._stages.calls for name in call.moved_fields.values()}
        return [name for name in draw.sample.fields if name not in cached]

    def _fetch(self, draws: Sequence[SampleDraw], entries: Sequence[Entries]) -> Sequence[Files]:
        wanted = [
            (at, name, (draw.shard, draw.sample.fields[name]))
            for at, draw in enumerate(draws)
            for name in self.files_to_read(draw, entries[at])
        ]
        files: list[dict[str, File | Exception]] = [{} for _ in draws]
        if not wanted:
            return files
        for (at, name, _), data in zip(wanted, self._reader.read_all([one for *_, one in wanted]), strict=True):
            files[at][name] = data
        for kind in self._config.image_kinds:
            if self._cache and kind in self._cache.settings.writes:
                # Checked after the read, so that a file which changed since the listing never enters under its old key.
                read = [
                    (at, request) for at, _, request in wanted if (one := entries[at].get(kind)) and one.data is None
                ]
                for (at, _), same in zip(read, self._reader.unchanged([one for _, one in read]), strict=True):
                    if not same:
                        entries[at][kind] = entries[at][kind]._replace(cacheable=False)
        return files

    def _collate(self, micro_step: MicroStep, spec: BatchSpec, rows: Iterator[Row], decode: Decode) -> MicroStep:
        size, own, skipped = len(spec.draws), [next(rows) for _ in spec.draws], []
        ids: list[str | None] = [None] * size
        values = defaultdict[str, list[Value]](lambda: [None] * size)
        entries: dict[str, list[CacheEntry | None]] = {kind: [None] * size for kind in self._encoders}
        for row, (draw, (found, files, refusal)) in enumerate(zip(spec.draws, own, strict=True)):
            try:
                if refusal:
                    raise refusal
                for name, value in decode(draw, spec.bucket, files).items():
                    values[name][row] = value
            except Unusable as error:
                skipped.append(Skip(draw.sample.id, str(error)))
                continue
            except (JobError, RunError) as error:
                return replace(micro_step, spec=None, entries=(), error=error)
            ids[row] = draw.sample.id
            for kind, entry in found.items():
                entries[kind][row] = entry
        collated = {name: field.collate(values[name]) for name, field in all_fields().items()}
        fields = {name: one for name, one in collated.items() if one is not None}
        batch = MicroBatch(fields, ids, spec.bucket, entries, skipped)
        return replace(micro_step, spec=None, entries=(), batch=batch)
