"""The schedule with the model stages applied. It reads ahead, and sends the pools the samples that lack an output.

One process does this for the whole stream, so no sample is sent twice, and ranks get specs that are complete.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

from orchestrator.errors import JobError, Outage, RunError, Unusable
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import StageTimings, Steps
from orchestrator.loading.model_stages import outputs, store
from orchestrator.loading.model_stages.duplicates import Duplicates
from orchestrator.loading.model_stages.keys import OutputKeys
from orchestrator.loading.model_stages.work import Chunk, Item, StageWorker
from orchestrator.logs import log
from orchestrator.schedule import BatchSpec, Cursor, SampleDraw, Step
from orchestrator.sources.base import FILTERED
from orchestrator.sources.reader import Reader
from orchestrator.sources.stage_calls import PICTURES

T = TypeVar("T")
_UNBATCHED_CHUNK = 8
_SPARSEST = 16  # draws that are read ahead for each one that the pools have room for


class Pools(Protocol):
    @property
    def room(self) -> int:
        """How many chunks keep them busy."""

    def submit(self, chunk: Chunk) -> Future[Chunk]: ...


class LocalPools:
    """All stages in this process, one chunk at a time."""

    room = 1

    def __init__(self, config: StreamConfig, reader: Reader, on_chunk: Callable[[Chunk], None] = lambda _: None):
        self._workers = [StageWorker(config, reader, pool) for pool in range(len(config.stages.pools))]
        self._on_chunk = on_chunk

    def submit(self, chunk: Chunk) -> Future[Chunk]:
        for worker in self._workers:
            chunk = worker(chunk)
        self._on_chunk(chunk)
        (done := Future[Chunk]()).set_result(chunk)
        return done


@dataclass
class Staged:
    """A draw, and what the stages have made of it so far."""

    draw: SampleDraw
    keys: Sequence[bytes]
    outputs: dict[int, Any] = field(default_factory=dict)
    refused_by: int | None = None
    original: str | None = None
    """The sample that it is a duplicate of."""
    failure: Exception | None = None
    is_done: bool = False


@dataclass
class _Phase:
    """Stages up to one that compares samples. Those after it wait for its verdict, which is given in order."""

    until: int
    size: int
    queue: deque[Staged] = field(default_factory=deque)
    unsent: deque[Item] = field(default_factory=deque)


class ModelStages:
    """It outlives a set of ranks, and with it the chunks that are under way. Without `pools` it runs no stage."""

    def __init__(self, config: StreamConfig, reader: Reader, pools: Pools | None) -> None:
        self._calls, self._keys, self._sources = (
            config.stages.models,
            OutputKeys(config.stages, config.data),
            reader.sources,
        )
        self._store, self._pools = store.OutputStore(config.outputs), pools
        comparing = [at for at, call in enumerate(self._calls) if call.stage.max_similarity is not None]
        self._duplicates = {at: Duplicates(config, self._store, at) for at in comparing}
        ends = sorted({*(at + 1 for at in comparing), len(self._calls)})
        step = config.settings.micro_batch_size * config.settings.micro_batches
        self._phases = [
            _Phase(
                end, max(call.stage.batch_size or 0 for call in self._calls[start:end]) or min(step, _UNBATCHED_CHUNK)
            )
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        self._sent: dict[Future[Chunk], list[list[bytes]]] = {}
        self._claimed, self._failures = set[bytes](), dict[bytes, Exception]()
        self._costs: dict[bytes, dict[str, float]] = {}
        self._spent, self._identity = StageTimings(), b""

    def take_timings(self) -> StageTimings:
        """Of the draws that were yielded since it was last called."""
        spent, self._spent = self._spent, StageTimings()
        return spent

    def run(self, groups: Iterator[tuple[T, Sequence[BatchSpec]]]) -> Iterator[tuple[T, list[Staged]]]:
        """Each group with its draws, once all are done. An error comes in its place in the order."""
        ahead, draws, is_over = deque[tuple[T, list[Staged]]](), 0, False
        error: JobError | RunError | None = None
        for phase in self._phases:
            phase.queue.clear()
        while ahead or not is_over:
            try:
                self._advance()
                is_ready = bool(ahead) and all(one.is_done for one in ahead[0][1][-1:])
                if not is_over and (not ahead or self._has_room(draws)):
                    try:
                        group, batches = next(groups)
                    except (StopIteration, JobError, RunError) as raised:
                        is_over, error = True, None if isinstance(raised, StopIteration) else raised
                        continue
                    ahead.append((group, [self._begin(draw) for one in batches for draw in one.draws]))
                    draws += len(ahead[-1][1])
                    continue
                if not is_ready:
                    self._wait()
                    continue
            except OSError as raised:
                cause = f"The stages' outputs in {self._store.root} cannot be used ({raised.strerror or raised})"
                raise RunError(f"{cause}. Mend that or move cache.path, and run the same command.") from None
            group, staged = ahead.popleft()
            draws -= len(staged)
            self._finish(staged)
            yield group, staged
        if error:
            raise error

    def applied(self, one: Staged) -> SampleDraw:
        """A draw that is refused keeps its place, and has the reason."""
        draw = outputs.applied(one.draw, self._calls, one.outputs, self._sources[one.draw.shard.dataset].options)
        if isinstance(one.failure, Unusable):
            return draw._replace(sample=draw.sample._replace(skipped=str(one.failure), heading=one.failure.heading))
        return draw if one.refused_by is None else draw._replace(sample=draw.sample._replace(skipped=FILTERED))

    def _has_room(self, draws: int) -> bool:
        room, size = self._pools.room if self._pools else 0, max(phase.size for phase in self._phases)
        chunks = len(self._sent) + sum(len(phase.unsent) // phase.size for phase in self._phases)
        return chunks < room and draws < _SPARSEST * room * size

    def _begin(self, draw: SampleDraw) -> Staged:
        one = Staged(draw, self._keys.of(self._sources[draw.shard.dataset], draw.sample, draw.stage_seed))
        self._enter(self._phases[0], one)
        return one

    def _enter(self, phase: _Phase, one: Staged) -> None:
        phase.queue.append(one)
        self._lacks(phase, one)

    def _lacks(self, phase: _Phase, one: Staged) -> bool:
        """Whether it must wait. What it lacks is asked for, unless another draw has done that."""
        if one.refused_by is not None or one.failure:
            return False
        missing = []
        for at, key in enumerate(one.keys[: phase.until]):
            one.failure = one.failure or self._failures.get(key)
            if (output := self._store[self._keys.folders[at]].get(key)) is None:
                missing.append(key)
            elif outputs.refuses(self._calls[at], one.outputs.setdefault(at, output)):
                one.refused_by = at
                return False
        if one.failure or not (missing and self._pools):
            return False
        if self._claimed.isdisjoint(missing):
            self._claimed.update(missing)
            phase.unsent.append(Item(one.draw, one.keys, dict(one.outputs)))
        return True

    def _advance(self) -> None:
        for future in [future for future in self._sent if future.done()]:
            self._receive(future.result(), self._sent.pop(future))
        for phase, following in zip(self._phases, [*self._phases[1:], None], strict=True):
            while phase.queue and not self._lacks(phase, phase.queue[0]):
                self._compare(one := phase.queue.popleft(), phase.until - 1)
                if following:
                    self._enter(following, one)
                one.is_done = following is None
        for phase in reversed(self._phases):
            while self._pools and len(phase.unsent) >= phase.size and len(self._sent) < self._pools.room:
                self._send(phase)

    def _compare(self, one: Staged, at: int) -> None:
        if at in self._duplicates and at in one.outputs and one.refused_by is None:
            one.original = None if one.failure else self._duplicates[at].original_of(one.keys[at], one.draw.sample.id)
            one.refused_by = None if one.original is None else at

    def _wait(self) -> None:
        """A chunk that is not full goes only when nothing else could fill it."""
        if not self._sent:
            self._send(next(phase for phase in self._phases if phase.unsent))
        wait(self._sent, return_when=FIRST_COMPLETED)

    def _send(self, phase: _Phase) -> None:
        assert self._pools is not None
        items = [phase.unsent.popleft() for _ in range(min(phase.size, len(phase.unsent)))]
        asked = [[key for at, key in enumerate(one.keys[: phase.until]) if at not in one.outputs] for one in items]
        self._identity = self._identity or self._store.identity()
        self._sent[self._pools.submit(Chunk(items, phase.until, self._identity))] = asked

    def _receive(self, chunk: Chunk, asked: Sequence[Sequence[bytes]]) -> None:
        written = {key for *_, keys in chunk.files for key in keys}
        for at, folder in enumerate(self._keys.folders[: chunk.until]):
            known = self._store[folder]
            new = {one.keys[at]: one.outputs[at] for one in chunk.items if at in one.outputs}
            new = {key: output for key, output in new.items() if key not in known}
            if self._calls[at].kind in PICTURES:
                known.update({key: self._stored(folder, key, picture) for key, picture in new.items()})
                continue
            known.update(new)
            if unwritten := {key: output for key, output in new.items() if key not in written}:
                self._store.write(folder, unwritten)
        for at, name, keys in chunk.files:
            self._store.note_file(self._keys.folders[at], name, keys)
        for item, own in zip(chunk.items, asked, strict=True):
            self._claimed.difference_update(own)
            self._costs[own[0]] = {pool: seconds / len(asked) for pool, seconds in chunk.spent.items()}
            if item.failure:
                lacking = [key for at, key in enumerate(item.keys[: chunk.until]) if at not in item.outputs]
                self._failures[(lacking or own)[0]] = item.failure

    def _stored(self, folder: str, key: bytes, picture: object) -> object:
        try:
            return (
                store.write_picture(self._store.root / folder, key, picture) if isinstance(picture, bytes) else picture
            )
        except Outage as error:
            raise OSError(error.reason) from None

    def _finish(self, staged: Sequence[Staged]) -> None:
        for duplicates in self._duplicates.values():
            duplicates.flush()
        for one in staged:
            if one.failure and not isinstance(one.failure, Unusable):
                raise one.failure
            for key in one.keys if self._costs else ():
                self._spent.add(**self._costs.pop(key, {}))


class StagedSchedule:
    """As the `Schedule` that it wraps."""

    def __init__(self, schedule: Steps, stages: ModelStages) -> None:
        self._schedule, self._stages = schedule, stages

    @property
    def holdout(self) -> list[BatchSpec]:
        batches = self._schedule.holdout
        ((_, staged),) = self._stages.run(iter([(None, batches)]))
        if refused := sum(one.refused_by is not None for one in staged):
            cause = f"The filters of data.stages refuse {refused:,} of the {len(staged):,} held-out samples"
            if refused == len(staged):
                raise JobError(f"{cause}. Hold out more or others in a new run, or loosen the filters.")
            log.info(f"{cause}. The held-out loss is that of the rest.")
        return self._batches(batches, staged)

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        for step, staged in self._stages.run((step, step.micro_batches) for step in self._schedule.steps(cursor)):
            yield replace(step, micro_batches=self._batches(step.micro_batches, staged))

    def _batches(self, batches: Sequence[BatchSpec], staged: Sequence[Staged]) -> list[BatchSpec]:
        draws = map(self._stages.applied, staged)
        return [batch._replace(draws=[next(draws) for _ in batch.draws]) for batch in batches]
