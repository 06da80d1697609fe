"""The coordinator's side of the model stages' graph: one execution after another, and the chunks that wait for it.

It is apart from the decoding pools, so that a change of those, or of the workers, loads no model again.
"""

import asyncio
import itertools
import pickle
import time
from collections import deque
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import ray
from ray.actor import ActorHandle

from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import Bundle
from orchestrator.cluster.stage_pools import StagePool
from orchestrator.errors import RunError
from orchestrator.events import Event, StageActorPlaced, StagePoolsChanged, StagesAwaited
from orchestrator.loading.model_stages.work import Attempts, Chunk
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.executor import silence
from orchestrator.stream.waiting import Changes

CHUNKS_PER_ACTOR = 2
_BREAKS_IN_A_ROW = 5  # more than it takes to find the sample that ends an actor
_IDLE_SECONDS = 60
_IDLE_BLOCKS = 32
_REMINDING_SECONDS = 5


@dataclass(frozen=True)
class StageExecution:
    number: int
    pools: tuple[StagePool, ...]
    actors: StreamActors
    source: ray.ObjectRef


class StageExecutor:
    def run(self, execution: StageExecution, quiet: bool) -> None:
        from orchestrator.stream.stage_graph import dataset_of

        if quiet:
            silence()
        deque(dataset_of(execution).iter_internal_ref_bundles(), maxlen=0)


class ClusterPools:
    """The scheduler's way to the pools."""

    def __init__(self, coordinator: ActorHandle) -> None:
        self._coordinator, self._threads = coordinator, ThreadPoolExecutor(1024, "chunks")
        self.room: int = ray.get(coordinator.stage_room.remote())

    def submit(self, chunk: Chunk) -> Future[Chunk]:
        number = time.time_ns()  # it rises for a scheduler that takes over too
        return self._threads.submit(self._result, self._coordinator.stage.remote(number, pickle.dumps((number, chunk))))

    def _result(self, call: ray.ObjectRef) -> Chunk:
        result, self.room = ray.get(call)
        if isinstance(result, RunError):
            raise result
        chunk: Chunk = pickle.loads(result)
        return chunk


@dataclass
class _Running:
    execution: StageExecution
    executor: ActorHandle
    taken: set[int] = field(default_factory=set)
    position: int = 0
    actors: set[str] = field(default_factory=set)
    is_ending: bool = False
    killed: bool = False


class StageExecutions:
    def __init__(self, actors: StreamActors, source: ray.ObjectRef, pools: tuple[StagePool, ...], quiet: bool) -> None:
        self._actors, self._source, self._pools, self._quiet = actors, source, pools, quiet
        self._chunks: dict[int, tuple[bytes, asyncio.Future[bytes | RunError]]] = {}
        self._attempts: dict[Hashable, tuple[int, float, float]] = {}
        self._running: _Running | None = None
        self._changes, self._events, self._may_start = Changes(), ThreadPoolExecutor(1, "events"), False
        self.busy_at, self._idle_blocks, self._idle_seconds = 0.0, 0, float(_IDLE_SECONDS)
        self._breaks = 0
        self._tasks = [asyncio.create_task(one()) for one in (self._run, self._remind) if pools]

    @property
    def room(self) -> int:
        return 1 + CHUNKS_PER_ACTOR * sum(pool.actors for pool in self._pools)

    def allow_start(self) -> None:
        """Once the workers have their resources."""
        if not self._may_start:
            self._may_start = True
            self._changes.notify()

    async def stage(self, number: int, pickled: bytes) -> bytes | RunError:
        result = asyncio.get_running_loop().create_future()
        self._chunks[number], self.busy_at, self._idle_blocks = (pickled, result), time.monotonic(), 0
        self._changes.notify()
        found: bytes | RunError = await result
        return found

    def resize(self, pools: tuple[StagePool, ...], at_once: bool) -> None:
        self._pools = pools
        if running := self._running:
            running.is_ending = True
            if at_once:
                self._kill(running)
            self._changes.notify()

    def note_block(self) -> None:
        """Rank 0 has asked for one. Time alone says nothing, since a validation may pause the stream."""
        self._idle_blocks += 1
        is_idle = self._idle_blocks > _IDLE_BLOCKS and time.monotonic() - self.busy_at > self._idle_seconds
        if is_idle and not self._chunks and self._running and not self._running.killed:
            self._idle_seconds *= 2  # the next miss would cost a wait for the models
            self._kill(self._running)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._running:
            self._kill(self._running)
        self._fail_all(RunError("The stream was closed."))

    # For the execution's task and actors.

    async def take(self, number: int, position: int) -> list[bytes]:
        """None at all ends the execution, once it has done those that it has."""
        while (running := self._running) and running.execution.number == number and not running.is_ending:
            if position != running.position:
                raise RuntimeError("The task that takes the chunks was started again.")
            if new := sorted(self._chunks.keys() - running.taken):
                running.taken.update(new)
                running.position += len(new)
                return [self._chunks[one][0] for one in new]
            await self._changes.next(None)
        return []

    def placed(self, number: int, pool: int, actor: str, bundle: Bundle) -> None:
        if (running := self._running) and running.execution.number == number:
            running.actors.add(actor)
            self._emit(StageActorPlaced(pool, actor, bundle))

    def staged(self, number: int, pickled: bytes) -> None:
        if waiting := self._chunks.pop(number, None):
            self.busy_at, self._breaks = time.monotonic(), 0
            waiting[1].set_result(pickled)
        if self._running:
            self._running.taken.discard(number)

    def begin_attempt(self, work: Hashable, seconds: float, age: float) -> Attempts:
        """`age` is the caller's. Any earlier attempt had ended when the caller started."""
        now = time.monotonic()
        number, began, allowed = self._attempts.get(work, (0, now, seconds))
        self._attempts[work] = number + 1, now, seconds
        return Attempts(number, timed_out=now - age - began >= allowed)

    def end_attempt(self, work: Hashable) -> None:
        self._attempts.pop(work, None)

    async def _run(self) -> None:
        for number in itertools.count():
            await self._changes.until(lambda: self._may_start and self._chunks)
            execution = StageExecution(number, self._pools, self._actors, self._source)
            running = self._running = _Running(execution, side_actor(StageExecutor, self._actors.node).remote())
            self._emit(StagePoolsChanged(execution.pools))
            try:
                await running.executor.run.remote(execution, self._quiet)
            except ray.exceptions.RayError as error:
                self._note_break(running, error)
            ray.kill(running.executor)
            self._running = None
            self._emit(StagePoolsChanged(()))
            self._changes.notify()

    def _note_break(self, running: _Running, error: Exception) -> None:
        if running.killed:  # no stage is to blame for what was under way
            self._attempts.clear()
            return
        print(f"Execution {running.execution.number} of the model stages ended with {error!r}")
        self._breaks += 1
        if self._breaks >= _BREAKS_IN_A_ROW:
            cause = f"The model stages' actors failed {self._breaks} times in a row ({str(error).splitlines()[-1]})"
            self._fail_all(RunError(f"{cause}. Mend that, and run the same command."))

    def _fail_all(self, error: RunError) -> None:
        while self._chunks:
            self._chunks.popitem()[1][1].set_result(error)

    def _kill(self, running: _Running) -> None:
        running.killed = running.is_ending = True
        ray.kill(running.executor)

    async def _remind(self) -> None:
        """A model may take longer than a stream is otherwise given, and its actor has a time limit of its own."""
        while True:
            await asyncio.sleep(_REMINDING_SECONDS)
            if self._chunks:
                self.busy_at, started = time.monotonic(), len(self._running.actors) if self._running else 0
                names, actors = (
                    [pool.name for pool in self._pools if pool.setting],
                    sum(one.actors for one in self._pools),
                )
                self._emit(StagesAwaited(f"{', '.join(names)}, with {started} of {actors} actors started"))

    def _emit(self, event: Event) -> None:
        self._events.submit(self._actors.emit, event)
