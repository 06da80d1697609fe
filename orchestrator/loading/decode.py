"""The work of a CPU actor: look a block's samples up in the cache, and fetch and cut the images that it lacks."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.cache import keys
from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, RunError, Unusable
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import CacheEntry, MicroBatch, MicroStep, StageTimings
from orchestrator.schedule import BatchSpec, BucketKey, SampleDraw, Skip
from orchestrator.sources.images import conditioning, decoding
from orchestrator.sources.images.isolation import directly
from orchestrator.sources.reader import Reader
from orchestrator.sources.user_stages import Stages

Files = dict[str, bytes | Exception]


def pixels_of(
    draw: SampleDraw, bucket: BucketKey, files: Mapping[str, bytes | Exception], computed: str | None, stages: Stages
) -> tuple[dict[str, np.ndarray], float]:
    """Exactly what training sees of a visit, and the seconds of it in the user's stages.

    Paired images get the same crop and flip. `computed` is a conditioning.
    """
    result, main = {}, draw.sample.fields["image"]
    shape = (main.width, main.height)
    for name, data in files.items():
        try:
            if isinstance(data, Exception):
                raise data
            result[name] = decoding.render(data, bucket, draw.crop, draw.flip, None if name == "image" else shape)
            if name == "image" and len(files) > 1:
                shape = decoding.upright_size(data)  # a table's size columns may be wrong
        except Unusable as error:
            raise Unusable(str(error) if name == "image" else f"{name} image: {error}") from None
    began = time.perf_counter()
    result = stages.pixels(draw.sample, draw.caption, draw.stage_seed, result) if "image" in result else result
    staged = time.perf_counter() - began if stages.calls else 0
    return result | ({"control": conditioning.computed(computed, result["image"])} if computed else {}), staged


def captioned(draw: SampleDraw, stages: Stages) -> SampleDraw:
    """With the caption that the user's stages make of its own."""
    return draw if draw.dropped else draw._replace(caption=stages.caption(draw.sample, draw.caption, draw.stage_seed))


def frame_of(draw: SampleDraw, bucket: BucketKey) -> tuple[int, int, int, int]:
    """The image's height and width, and the crop's top and left once it is scaled and flipped."""
    picture = draw.sample.fields["image"]
    size = (picture.width, picture.height)
    left, top = decoding.crop_corner(size, bucket, draw.crop)
    return picture.height, picture.width, top, decoding.crop_corner(size, bucket, 1)[0] - left if draw.flip else left


def keys_of(
    reader: Reader, stages: Stages, kinds: Sequence[str], draw: SampleDraw, bucket: BucketKey
) -> dict[str, bytes]:
    source = reader.sources[draw.shard.dataset]
    return {
        kind: keys.latent_key(source, draw, bucket, stages) if kind == "latents" else keys.text_key(draw.caption)
        for kind in kinds
    }


class Decoder:
    """Several threads may call it: their fetches overlap, and they take turns on the actor's one CPU."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache | None) -> None:
        self._reader, self._cache, self._kinds, self._stages = reader, cache, config.kinds, config.stages
        self._rows = config.settings.micro_batch_size
        self._cpu = threading.Lock()
        self._frames = bool(config.family and config.family.reads_frames)
        self._wants_control = bool(config.family and config.family.control)
        self._caches_control = bool(config.family and config.family.control == "latents")

    def __call__(
        self,
        block: Sequence[MicroStep],
        call: Callable[..., Any] = directly,
        quarantined: Mapping[str, str] | None = None,
    ) -> list[MicroStep]:
        """`call` runs the image decoder. `quarantined` has the samples that must not be opened, with the reasons."""
        spent = StageTimings()
        refused: dict[str, Exception] = {name: Unusable(reason) for name, reason in (quarantined or {}).items()}

        def pixels(draw: SampleDraw, bucket: BucketKey, files: Files) -> dict[str, np.ndarray]:
            if draw.sample.id in refused:
                raise refused[draw.sample.id]
            if not files:
                return {}
            arrays: dict[str, np.ndarray]
            arrays, staged = call(pixels_of, draw, bucket, files, self._conditioning(draw), self._stages)
            spent.add(stages=staged, decode=-staged, opened=1)
            return arrays

        if self._stages.rewrites_captions:
            with self._cpu, spent.on("stages"):
                block = [self._captioned(micro_step, refused) for micro_step in block]
        with spent.on("fetch"):
            draws = [
                (draw, micro_step.spec.bucket)
                for micro_step in block
                if micro_step.spec
                for draw in micro_step.spec.draws
            ]
            entries = self._looked_up(draws)
            rows = zip(entries, self._fetched([draw for draw, _ in draws], entries), strict=True)
        with self._cpu, spent.on("decode"):
            micro_steps = [
                self._decoded(micro_step, micro_step.spec, rows, pixels) if micro_step.spec else micro_step
                for micro_step in block
            ]
        return spent.shared_among(micro_steps)

    def _captioned(self, micro_step: MicroStep, refused: dict[str, Exception]) -> MicroStep:
        if micro_step.spec is None:
            return micro_step
        draws = list(micro_step.spec.draws)
        for row, draw in enumerate(draws):
            try:
                draws[row] = captioned(draw, self._stages)
            except (Unusable, JobError) as error:
                refused[draw.sample.id] = error
        return replace(micro_step, spec=micro_step.spec._replace(draws=draws))

    def _conditioning(self, draw: SampleDraw) -> str | None:
        return self._reader.sources[draw.shard.dataset].options.conditioning

    def _needs(self, draw: SampleDraw, name: str, entries: Mapping[str, CacheEntry]) -> bool:
        if "latents" not in entries or entries["latents"].data is None:
            return True
        whole = self._conditioning(draw) is not None or any("control" in call.takes for call in self._stages.calls)
        return not self._caches_control and (name != "image" or (whole and self._wants_control))

    def _looked_up(self, draws: Sequence[tuple[SampleDraw, BucketKey]]) -> list[dict[str, CacheEntry]]:
        wanted = [
            (kind, key, draw.shard.repeats > 1 or (kind == "text" and draw.common))
            for draw, bucket in draws
            for kind, key in keys_of(self._reader, self._stages, self._kinds, draw, bucket).items()
        ]
        found = self._cache.get(wanted) if self._cache else [None] * len(wanted)
        entries = (CacheEntry(key, data) for (_, key, _), data in zip(wanted, found, strict=True))
        return [{kind: next(entries) for kind in self._kinds} for _ in draws]

    def _fetched(self, draws: Sequence[SampleDraw], entries: Sequence[dict[str, CacheEntry]]) -> list[Files]:
        wanted = [
            (at, name, (draw.shard, picture))
            for at, draw in enumerate(draws)
            for name, picture in draw.sample.fields.items()
            if self._needs(draw, name, entries[at])
        ]
        files: list[Files] = [{} for _ in draws]
        for (at, name, _), data in zip(wanted, self._reader.read_all([one for *_, one in wanted]), strict=True):
            files[at][name] = data
        if self._cache and "latents" in self._cache.settings.writes:
            # Checked after the read, so that a file which changed since the listing never enters under its old key.
            read = [(at, request) for at, name, request in wanted if entries[at]["latents"].data is None]
            for (at, _), same in zip(read, self._reader.unchanged([one for _, one in read]), strict=True):
                if not same:
                    entries[at]["latents"] = entries[at]["latents"]._replace(cacheable=False)
        return files

    def _decoded(
        self,
        micro_step: MicroStep,
        spec: BatchSpec,
        rows: Iterator[tuple[dict[str, CacheEntry], Files]],
        pixels: Callable[[SampleDraw, BucketKey, Files], dict[str, np.ndarray]],
    ) -> MicroStep:
        own = [next(rows) for _ in spec.draws]
        shape = (self._rows, spec.bucket.height, spec.bucket.width, 3)
        weights, frames = np.zeros(self._rows, np.float32), np.zeros((self._rows, 4), np.int32)
        arrays: dict[str, np.ndarray] = {"weights": weights, **({"frames": frames} if self._frames else {})}
        ids: list[str | None] = [None] * self._rows
        entries: dict[str, list[CacheEntry | None]] = {kind: [None] * self._rows for kind in self._kinds}
        captions, skipped = [""] * self._rows, []
        for row, (draw, (found, files)) in enumerate(zip(spec.draws, own, strict=True)):
            try:
                for name, array in pixels(draw, spec.bucket, files).items():
                    if name not in arrays:
                        arrays[name] = np.zeros(shape, np.uint8)
                    arrays[name][row] = array
            except Unusable as error:
                skipped.append(Skip(draw.sample.id, str(error)))
                continue
            except (JobError, RunError) as error:
                return replace(micro_step, spec=None, error=error)
            ids[row], captions[row], weights[row] = draw.sample.id, draw.caption, draw.sample.weight
            frames[row] = frame_of(draw, spec.bucket)
            for kind, entry in found.items():
                entries[kind][row] = entry
        return replace(micro_step, spec=None, batch=MicroBatch(arrays, ids, captions, spec.bucket, entries, skipped))
