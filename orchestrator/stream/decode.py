"""The work of a CPU actor: fetch a parcel's images, and cut each to its bucket."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from orchestrator.errors import JobError, RunError, Unusable
from orchestrator.schedule import Bucket, MicroBatch, Skip, Visit
from orchestrator.sources import images
from orchestrator.sources.reader import Reader
from orchestrator.stream.turns import Batch, Turn


def pixels_of(visit: Visit, bucket: Bucket, files: Mapping[str, bytes | Exception]) -> dict[str, np.ndarray]:
    """Exactly what training sees of a visit. Paired images get the same crop and flip."""
    result, shape = {}, None
    for name, data in files.items():
        try:
            if isinstance(data, Exception):
                raise data
            result[name] = images.render(data, bucket, visit.crop, visit.flip, shape)
            shape = shape or (images.upright_size(data) if len(files) > 1 else None)
        except Unusable as error:
            raise Unusable(str(error) if name == "image" else f"{name} image: {error}") from None
    return result


class Decoder:
    """Several threads may call it: their fetches overlap, and they take turns on the actor's one CPU."""

    def __init__(self, reader: Reader, slots: int) -> None:
        self._reader, self._slots = reader, slots
        self._cpu = threading.Lock()

    def __call__(self, parcel: Sequence[Turn]) -> list[Turn]:
        visits = [visit for turn in parcel if turn.order for visit in turn.order.visits]
        fetched = self._reader.read_all(
            [(visit.shard, one) for visit in visits for one in visit.sample.images.values()]
        )
        stream = iter(fetched)
        with self._cpu:
            return [self._decoded(turn, turn.order, stream) if turn.order else turn for turn in parcel]

    def _decoded(self, turn: Turn, order: MicroBatch, fetched: Iterator[bytes | Exception]) -> Turn:
        files = [{name: next(fetched) for name in visit.sample.images} for visit in order.visits]
        shape = (self._slots, order.bucket.height, order.bucket.width, 3)
        arrays = {name: np.zeros(shape, np.uint8) for name in {name for one in files for name in one}}
        weights = np.zeros(self._slots, np.float32)
        ids: list[str | None] = [None] * self._slots
        captions, skipped = [""] * self._slots, []
        for slot, (visit, own) in enumerate(zip(order.visits, files, strict=True)):
            try:
                for name, pixels in pixels_of(visit, order.bucket, own).items():
                    arrays[name][slot] = pixels
            except Unusable as error:
                skipped.append(Skip(visit.sample.id, str(error)))
            except (JobError, RunError) as fault:
                return replace(turn, order=None, fault=fault)
            else:
                ids[slot], captions[slot], weights[slot] = visit.sample.id, visit.caption, visit.sample.weight
        return replace(
            turn, order=None, batch=Batch(arrays | {"weights": weights}, ids, captions, order.bucket, skipped)
        )
