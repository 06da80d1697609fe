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

from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.errors import JobError, RunError, Unusable
from orchestrator.job import code
from orchestrator.loading.micro_steps import Block, MicroBatch, MicroStep, StageTimings, group_blocks, split_steps
from orchestrator.schedule import BatchSpec, BucketKey, Cursor, Skip, Step
from orchestrator.seeding import seed_for
from orchestrator.sources.images.isolation import directly
from orchestrator.sources.stage_calls import blamed
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.source import Call, DecodeBlock, NextSize, Pending, Position

MAX_RECORDS = 100_000_000
"""An epoch's order takes 16 bytes for each."""


class File(NamedTuple):
    """The record of a file."""

    name: str
    """Relative to the folder, or to the part of a pattern before its first wildcard."""
    data: bytes


class RecordBatchSpec(NamedTuple):
    epoch: int
    draws: Sequence[int]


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
    holdout: Sequence[BatchSpec] = ()

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        specs = self._specs(cursor)
        groups = iter(lambda: list(itertools.islice(specs, self.workers)), [])
        left = None if self.most_steps is None else max(0, self.most_steps - cursor.step)
        for number, group in enumerate(itertools.islice(groups, left), start=cursor.step + 1):
            batches: Any = [spec for spec, _ in group]
            yield Step(number, batches[0].epoch + 1, 0, group[-1][1]._replace(step=number), False, batches)

    def _specs(self, cursor: Cursor) -> Iterator[tuple[RecordBatchSpec, Cursor]]:
        size, batches = self.batch_size, -(-self.count // self.batch_size)
        for epoch in itertools.count(cursor.epoch) if self.epochs is None else range(cursor.epoch, self.epochs):
            order = np.arange(self.count)
            if self.shuffle:
                generator = np.random.PCG64(seed_for(self.seed, "records", epoch))
                order = generator.random_raw(self.count).argsort(kind="stable")
            for batch in range(cursor.batch if epoch == cursor.epoch else 0, batches):
                after = Cursor(0, epoch, 0, batch + 1) if batch + 1 < batches else Cursor(0, epoch + 1)
                yield RecordBatchSpec(epoch, order[batch * size : (batch + 1) * size].tolist()), after


@dataclass(frozen=True)
class RecordSource:
    schedule: RecordSchedule
    packed: bytes
    """The records, or the files' names, with the decode and collate functions."""
    root: Location | None = None
    """Of the files."""
    credentials: Credentials = field(default_factory=Credentials)

    def indexes(self, actors: StreamActors, plan: ScalingPlan) -> None:
        return None

    def block_groups(self, indexes: None, position: Position, size: NextSize) -> Iterator[list[Block]]:
        schedule = replace(self.schedule, workers=position.plan.workers)
        return group_blocks(split_steps(schedule, position.cursor, schedule.workers, False), size, lambda *_: 0)

    def loader(self, actors: StreamActors, plan: ScalingPlan) -> Callable[[Block], Pending]:
        return WholeBlock

    def decoder(self, actors: StreamActors, threads: int) -> DecodeBlock:
        self.credentials.adopt()
        return RecordDecoder(self, threads)


class WholeBlock:
    """Records are not cached, so the actors get all of it."""

    size = 0

    def __init__(self, block: Block) -> None:
        self.parts: Mapping[str | None, Block] = {None: block}

    def finish(self, decoded: Mapping[str | None, Block]) -> Block:
        return decoded[None]


def _decode_record(packed: bytes, index: int, file: File | None, seed: int, pickled: bool) -> object:
    records, decode, _ = code.unpack(packed)
    with blamed("Decoding", file.name if file else f"record {index}", seed):
        record = records[index] if file is None else file
        sample = record if decode is None else decode(record)
    return cloudpickle.dumps(sample) if pickled else sample


class RecordDecoder:
    """Files are fetched side by side. The user's code runs in one thread at a time."""

    def __init__(self, records: RecordSource, threads: int = 64) -> None:
        self._records, self._cpu, self._threads = records, threading.Lock(), ThreadPoolExecutor(threads, "read")

    def __call__(self, block: Block, call: Call = directly, quarantined: Mapping[str, str] | None = None) -> Block:
        spent, specs = StageTimings(), list[Any](micro_step.spec for micro_step in block if micro_step.spec)
        try:
            with spent.on("fetch"):
                indices = [index for spec in specs for index in spec.draws] if self._records.root else []
                files = dict(zip(indices, self._threads.map(self._fetch, indices), strict=True))
        except (JobError, RunError) as error:
            return [replace(micro_step, spec=None, error=error) for micro_step in block]
        with self._cpu, spent.on("decode"):
            block = [self._batch(one, files, call, quarantined or {}) if one.spec else one for one in block]
        return spent.share_among(block)

    def _fetch(self, index: int) -> File | Unusable:
        root, name = self._records.root, code.unpack(self._records.packed)[0][index]
        assert root is not None
        try:
            return File(name, (root / name).read())
        except OSError as error:
            if not root.is_web and next(root.walk(), None) is None:
                raise RunError(f"{root} is gone or empty on an actor's node. Keep it where all can read it.") from None
            return Unusable(f"the file cannot be read ({error.strerror or error})")

    def _batch(
        self, micro_step: MicroStep, files: Mapping[int, File | Unusable], call: Call, quarantined: Mapping[str, str]
    ) -> MicroStep:
        spec: Any = micro_step.spec
        packed, seed, samples, ids, skipped = self._records.packed, self._records.schedule.seed, [], [], []
        try:
            records, _, collate = code.unpack(packed)
            for index in spec.draws:
                name, file, apart = records[index] if files else str(index), files.get(index), call is not directly
                try:
                    if isinstance(file, Unusable) or name in quarantined:
                        raise file if isinstance(file, Unusable) else Unusable(quarantined[name])
                    sample = call(_decode_record, packed, index, file, seed_for(seed, spec.epoch, index), apart)
                except Unusable as error:
                    skipped.append(Skip(name, str(error)))
                else:
                    samples.append(pickle.loads(sample) if apart else sample)
                    ids.append(name)
            with blamed("Collating", f"the batch of {', '.join(ids[:4])}", seed_for(seed, spec.epoch, *ids)):
                pickled = cloudpickle.dumps(collate(samples)) if samples else b""
        except (JobError, Unusable) as error:
            return replace(micro_step, spec=None, error=JobError(str(error)))
        batch = MicroBatch({"packed": np.frombuffer(pickled, np.uint8)}, ids, BucketKey(0, 0), {}, skipped)
        return replace(micro_step, spec=None, batch=batch)
