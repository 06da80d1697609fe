"""The work of a CPU actor: look a parcel's samples up in the cache, and fetch and cut the images that it lacks."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from orchestrator.errors import JobError, RunError, Unusable
from orchestrator.schedule import Bucket, MicroBatch, Skip, Visit
from orchestrator.sources import conditioning, images
from orchestrator.sources.isolation import directly
from orchestrator.sources.own_code import Stages
from orchestrator.sources.reader import Reader
from orchestrator.stream.cache import keys
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Batch, Entry, Spent, Turn

Files = dict[str, bytes | Exception]


def pixels_of(
    visit: Visit, bucket: Bucket, files: Mapping[str, bytes | Exception], computed: str | None, stages: Stages
) -> tuple[dict[str, np.ndarray], float]:
    """Exactly what training sees of a visit, and the seconds of it in the user's stages.

    Paired images get the same crop and flip. `computed` is a conditioning.
    """
    result, main = {}, visit.sample.images["image"]
    shape = (main.width, main.height)
    for name, data in files.items():
        try:
            if isinstance(data, Exception):
                raise data
            result[name] = images.render(data, bucket, visit.crop, visit.flip, None if name == "image" else shape)
            if name == "image" and len(files) > 1:
                shape = images.upright_size(data)  # a table's size columns may be wrong
        except Unusable as error:
            raise Unusable(str(error) if name == "image" else f"{name} image: {error}") from None
    began = time.perf_counter()
    result = stages.pixels(visit.sample, visit.caption, visit.draw, result) if "image" in result else result
    staged = time.perf_counter() - began if stages.calls else 0
    return result | ({"control": conditioning.computed(computed, result["image"])} if computed else {}), staged


def captioned(visit: Visit, stages: Stages) -> Visit:
    """With the caption that the user's stages make of its own."""
    return visit if visit.dropped else visit._replace(caption=stages.caption(visit.sample, visit.caption, visit.draw))


def frame_of(visit: Visit, bucket: Bucket) -> tuple[int, int, int, int]:
    """The image's height and width, and the crop's top and left once it is scaled and flipped."""
    picture = visit.sample.images["image"]
    size = (picture.width, picture.height)
    left, top = images.crop_corner(size, bucket, visit.crop)
    return picture.height, picture.width, top, images.crop_corner(size, bucket, 1)[0] - left if visit.flip else left


def keys_of(reader: Reader, stages: Stages, kinds: Sequence[str], visit: Visit, bucket: Bucket) -> dict[str, bytes]:
    source = reader.sources[visit.shard.dataset]
    return {
        kind: keys.latent_key(source, visit, bucket, stages) if kind == "latents" else keys.text_key(visit.caption)
        for kind in kinds
    }


class Decoder:
    """Several threads may call it: their fetches overlap, and they take turns on the actor's one CPU."""

    def __init__(self, plan: Plan, reader: Reader, cache: Cache | None) -> None:
        self._reader, self._cache, self._kinds, self._stages = reader, cache, plan.kinds, plan.stages
        self._slots = plan.settings.micro_batch_size
        self._cpu = threading.Lock()
        self._frames = bool(plan.family and plan.family.reads_frames)
        self._wants_control = bool(plan.family and plan.family.control)
        self._caches_control = bool(plan.family and plan.family.control == "latents")

    def __call__(
        self, parcel: Sequence[Turn], call: Callable[..., Any] = directly, condemned: Mapping[str, str] | None = None
    ) -> list[Turn]:
        """`call` runs the image decoder. `condemned` has the samples that must not be opened, with the reasons."""
        spent = Spent()
        refused: dict[str, Exception] = {name: Unusable(reason) for name, reason in (condemned or {}).items()}

        def pixels(visit: Visit, bucket: Bucket, files: Files) -> dict[str, np.ndarray]:
            if visit.sample.id in refused:
                raise refused[visit.sample.id]
            if not files:
                return {}
            arrays: dict[str, np.ndarray]
            arrays, staged = call(pixels_of, visit, bucket, files, self._conditioning(visit), self._stages)
            spent.add(stages=staged, decode=-staged, opened=1)
            return arrays

        if self._stages.rewrites_captions:
            with self._cpu, spent.on("stages"):
                parcel = [self._captioned(turn, refused) for turn in parcel]
        with spent.on("fetch"):
            visits = [(visit, turn.order.bucket) for turn in parcel if turn.order for visit in turn.order.visits]
            entries = self._looked_up(visits)
            slots = zip(entries, self._fetched([visit for visit, _ in visits], entries), strict=True)
        with self._cpu, spent.on("decode"):
            turns = [self._decoded(turn, turn.order, slots, pixels) if turn.order else turn for turn in parcel]
        return spent.shared_among(turns)

    def _captioned(self, turn: Turn, refused: dict[str, Exception]) -> Turn:
        if turn.order is None:
            return turn
        visits = list(turn.order.visits)
        for slot, visit in enumerate(visits):
            try:
                visits[slot] = captioned(visit, self._stages)
            except (Unusable, JobError) as error:
                refused[visit.sample.id] = error
        return replace(turn, order=turn.order._replace(visits=visits))

    def _conditioning(self, visit: Visit) -> str | None:
        return self._reader.sources[visit.shard.dataset].options.conditioning

    def _needs(self, visit: Visit, name: str, entries: Mapping[str, Entry]) -> bool:
        if "latents" not in entries or entries["latents"].data is None:
            return True
        whole = self._conditioning(visit) is not None or any("control" in call.takes for call in self._stages.calls)
        return not self._caches_control and (name != "image" or (whole and self._wants_control))

    def _looked_up(self, visits: Sequence[tuple[Visit, Bucket]]) -> list[dict[str, Entry]]:
        wanted = [
            (kind, key, visit.shard.repeats > 1 or (kind == "text" and visit.common))
            for visit, bucket in visits
            for kind, key in keys_of(self._reader, self._stages, self._kinds, visit, bucket).items()
        ]
        found = self._cache.get(wanted) if self._cache else [None] * len(wanted)
        entries = (Entry(key, data) for (_, key, _), data in zip(wanted, found, strict=True))
        return [{kind: next(entries) for kind in self._kinds} for _ in visits]

    def _fetched(self, visits: Sequence[Visit], entries: Sequence[dict[str, Entry]]) -> list[Files]:
        wanted = [
            (at, name, (visit.shard, picture))
            for at, visit in enumerate(visits)
            for name, picture in visit.sample.images.items()
            if self._needs(visit, name, entries[at])
        ]
        files: list[Files] = [{} for _ in visits]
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
        turn: Turn,
        order: MicroBatch,
        slots: Iterator[tuple[dict[str, Entry], Files]],
        pixels: Callable[[Visit, Bucket, Files], dict[str, np.ndarray]],
    ) -> Turn:
        own = [next(slots) for _ in order.visits]
        shape = (self._slots, order.bucket.height, order.bucket.width, 3)
        weights, frames = np.zeros(self._slots, np.float32), np.zeros((self._slots, 4), np.int32)
        arrays: dict[str, np.ndarray] = {"weights": weights, **({"frames": frames} if self._frames else {})}
        ids: list[str | None] = [None] * self._slots
        entries: dict[str, list[Entry | None]] = {kind: [None] * self._slots for kind in self._kinds}
        captions, skipped = [""] * self._slots, []
        for slot, (visit, (found, files)) in enumerate(zip(order.visits, own, strict=True)):
            try:
                for name, array in pixels(visit, order.bucket, files).items():
                    if name not in arrays:
                        arrays[name] = np.zeros(shape, np.uint8)
                    arrays[name][slot] = array
            except Unusable as error:
                skipped.append(Skip(visit.sample.id, str(error)))
                continue
            except (JobError, RunError) as fault:
                return replace(turn, order=None, fault=fault)
            ids[slot], captions[slot], weights[slot] = visit.sample.id, visit.caption, visit.sample.weight
            frames[slot] = frame_of(visit, order.bucket)
            for kind, entry in found.items():
                entries[kind][slot] = entry
        return replace(turn, order=None, batch=Batch(arrays, ids, captions, order.bucket, entries, skipped))
