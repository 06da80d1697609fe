"""A user's own records in the stream: any sequence, or the files of a folder, with their own decode and collate."""

import itertools
import pickle
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from orchestrator.chance import seed_for
from orchestrator.cluster.sizing import Shape
from orchestrator.errors import JobError, RunError, Unusable
from orchestrator.job import code
from orchestrator.schedule import Cursor, Skip, Step
from orchestrator.sources.isolation import directly
from orchestrator.sources.own_code import blamed
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.stream.outlet import Helpers
from orchestrator.stream.turns import Batch, Pace, Spent, Turn, dealt, rounds
from orchestrator.stream.work import Decode, Rounds, reading_threads

MAX_RECORDS = 100_000_000
"""An epoch's order takes 16 bytes for each."""


class File(NamedTuple):
    """The record of a file."""

    name: str
    """Relative to the folder, or to the part of a pattern before its first wildcard."""
    data: bytes


class Order(NamedTuple):
    epoch: int
    visits: Sequence[int]


@dataclass(frozen=True)
class RecordSchedule:
    """Each epoch is cut into batches, whatever the workers. A step takes the next one for each worker."""

    count: int
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    epochs: int | None = None
    most_steps: int | None = None
    workers: int = 1
    holdout: Sequence[Any] = ()

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        orders = self._orders(cursor)
        groups = iter(lambda: list(itertools.islice(orders, self.workers)), [])
        left = None if self.most_steps is None else max(0, self.most_steps - cursor.step)
        for number, group in enumerate(itertools.islice(groups, left), start=cursor.step + 1):
            batches: Any = [order for order, _ in group]
            yield Step(number, batches[0].epoch + 1, 0, group[-1][1]._replace(step=number), False, batches)

    def _orders(self, cursor: Cursor) -> Iterator[tuple[Order, Cursor]]:
        size, batches = self.batch_size, -(-self.count // self.batch_size)
        for epoch in itertools.count(cursor.epoch) if self.epochs is None else range(cursor.epoch, self.epochs):
            order = np.arange(self.count)
            if self.shuffle:
                order = (
                    np.random.PCG64(seed_for(self.seed, "records", epoch)).random_raw(self.count).argsort(kind="stable")
                )
            for batch in range(cursor.batch if epoch == cursor.epoch else 0, batches):
                after = Cursor(0, epoch, 0, batch + 1) if batch + 1 < batches else Cursor(0, epoch + 1)
                yield Order(epoch, order[batch * size : (batch + 1) * size].tolist()), after


@dataclass(frozen=True)
class Records:
    schedule: RecordSchedule
    packed: bytes
    """The records, or the files' names, with the decode and collate functions."""
    root: Location | None = None
    """Of the files."""
    credentials: Credentials = field(default_factory=Credentials)

    def rounds(
        self, helpers: Helpers, shape: Shape, cursor: Cursor, pace: Callable[[], Pace], with_holdout: bool
    ) -> Rounds:
        return rounds(dealt(self.schedule, cursor, shape.workers, with_holdout=False), pace, lambda order, warm: 0)

    def decoder(self, helpers: Helpers, shape: Shape) -> Decode:
        self.credentials.adopt()
        return RecordDecoder(self, reading_threads(shape))


def _decoded(packed: bytes, index: int, file: File | None, seed: int, pickled: bool) -> Any:
    records, decode, _ = code.unpack(packed)
    with blamed("Decoding", file.name if file else f"record {index}", seed):
        record = records[index] if file is None else file
        sample = record if decode is None else decode(record)
    return cloudpickle.dumps(sample) if pickled else sample


class RecordDecoder:
    """Files are fetched side by side. The user's code runs in one thread at a time."""

    def __init__(self, records: Records, threads: int = 64) -> None:
        self._records, self._cpu, self._threads = records, threading.Lock(), ThreadPoolExecutor(threads, "read")

    def __call__(
        self, parcel: Sequence[Turn], call: Callable[..., Any] = directly, condemned: Mapping[str, str] | None = None
    ) -> list[Turn]:
        spent, orders = Spent(), list[Any](turn.order for turn in parcel if turn.order)
        try:
            with spent.on("fetch"):
                indices = [index for order in orders for index in order.visits] if self._records.root else []
                files = dict(zip(indices, self._threads.map(self._fetched, indices), strict=True))
        except (JobError, RunError) as fault:
            return [replace(turn, order=None, fault=fault) for turn in parcel]
        with self._cpu, spent.on("decode"):
            turns = [self._batch(turn, files, call, condemned or {}) if turn.order else turn for turn in parcel]
        return spent.shared_among(turns)

    def _fetched(self, index: int) -> File | Unusable:
        root, name = self._records.root, code.unpack(self._records.packed)[0][index]
        assert root is not None
        try:
            return File(name, (root / name).read())
        except OSError as error:
            if not root.is_web and next(root.walk(), None) is None:
                raise RunError(f"{root} is gone or empty on an actor's node. Keep it where all can read it.") from None
            return Unusable(f"the file cannot be read ({error.strerror or error})")

    def _batch(
        self, turn: Turn, files: Mapping[int, File | Unusable], call: Callable[..., Any], condemned: Mapping[str, str]
    ) -> Turn:
        order: Any = turn.order
        packed, seed, samples, ids, skipped = self._records.packed, self._records.schedule.seed, [], [], []
        try:
            records, _, collate = code.unpack(packed)
            for index in order.visits:
                name, file, apart = records[index] if files else str(index), files.get(index), call is not directly
                try:
                    if isinstance(file, Unusable) or name in condemned:
                        raise file if isinstance(file, Unusable) else Unusable(condemned[name])
                    sample = call(_decoded, packed, index, file, seed_for(seed, order.epoch, index), apart)
                except Unusable as error:
                    skipped.append(Skip(name, str(error)))
                else:
                    samples.append(pickle.loads(sample) if apart else sample)
                    ids.append(name)
            with blamed("Collating", f"the batch of {', '.join(ids[:4])}", seed_for(seed, order.epoch, *ids)):
                batch = cloudpickle.dumps(collate(samples)) if samples else b""
        except (JobError, Unusable) as fault:
            return replace(turn, order=None, fault=JobError(str(fault)))
        return replace(
            turn, order=None, batch=Batch({"packed": np.frombuffer(batch, np.uint8)}, ids, (), (0, 0), {}, skipped)
        )
