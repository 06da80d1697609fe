"""The work of an actor in a stage's pool: read a chunk's images, call the stages, and keep what they return."""

import itertools
import os
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from orchestrator.cluster.stage_pools import STAGE_POOLS
from orchestrator.errors import JobError, Outage, RunError, Unusable
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.micro_steps import StageTimings
from orchestrator.loading.model_stages import outputs, store
from orchestrator.loading.model_stages.keys import OutputKeys, variant_of
from orchestrator.schedule import SampleDraw
from orchestrator.seeding import seed_for
from orchestrator.sources.base import ImageRef
from orchestrator.sources.images import decoding, isolation
from orchestrator.sources.reader import File, Reader
from orchestrator.sources.stage_calls import PICTURES, Call
from orchestrator.sources.videos import decoding as videos

_MAKING_FACTOR = 10  # of a stage's timeout, since its model may have to be downloaded
_LEAST_BATCH_SECONDS = 30
_NAMED_SAMPLES = 8
_MIDDLE_FRAME_FPS = 60  # not data.fps, so that the outputs serve any
_WRITING_SHARE = 0.05  # of the time, at most, where a chunk takes many calls


@dataclass
class Item:
    """A sample on its way through the stages. Stages go by their position among the model stages."""

    draw: SampleDraw
    keys: Sequence[bytes]
    outputs: dict[int, Any] = field(default_factory=dict)
    """As `store.Outputs` has them. A picture that is not written yet is a PNG's bytes."""
    images: dict[int, np.ndarray] = field(default_factory=dict)
    """By the `image` stage that made it, or -1 for the sample's own."""
    failure: Unusable | JobError | RunError | None = None


@dataclass
class Chunk:
    """The samples that go through the pools together."""

    items: list[Item]
    until: int
    """They need the stages before this position."""
    store_identity: bytes
    files: list[tuple[int, str, list[bytes]]] = field(default_factory=list)
    """Those that were written for it: each one's stage, name and keys."""
    spent: StageTimings = field(default_factory=StageTimings)


class Attempts(NamedTuple):
    """The earlier ones at some work, which ended with their process."""

    number: int = 0
    timed_out: bool = False


class Watchdog:
    """This one does nothing. An actor's ends the process once the time is up, and remembers the attempt."""

    @contextmanager
    def attempt(self, work: Hashable, seconds: float) -> Iterator[Attempts]:
        yield Attempts()

    def pause(self) -> None:
        """The attempt under way has no more time limit."""


class StageWorker:
    """Runs one of `Stages.pools`. The first also reads the images."""

    def __init__(self, config: StreamConfig, reader: Reader, pool: int, watchdog: Watchdog | None = None) -> None:
        self._reader, self._pool, self._watchdog = reader, pool, watchdog or Watchdog()
        self._keys, self._root = OutputKeys(config.stages, config.data), config.outputs[0]
        self._calls, self._own = config.stages.models, config.stages.pools[pool].stages
        self._made, self._slowest = set[int](), dict[int, float]()
        self._write_at = 0.0

    def __call__(self, chunk: Chunk) -> Chunk:
        began, making, made = time.perf_counter(), 0.0, len(self._made)
        if self._pool == 0:
            self._load(chunk)
        for at in self._own:
            if items := [item for item in chunk.items if self._needs(item, at, chunk)]:
                making += self._run(at, items, chunk)
        later = range(max(self._own, default=-1) + 1, chunk.until)
        for item in chunk.items:  # so that no image travels further than it must
            wanted = {self._image_for(at) for at in later if self._calls[at].on_pixels and self._needs(item, at, chunk)}
            item.images = {maker: image for maker, image in item.images.items() if maker in wanted}
        chunk.spent.add(**{STAGE_POOLS[self._pool]: time.perf_counter() - began - making})
        chunk.spent.add(resized=len(self._made) > made)  # the wait for a model says nothing of the pool's size
        return chunk

    def _needs(self, item: Item, at: int, chunk: Chunk) -> bool:
        is_out = item.failure or any(outputs.refuses(self._calls[one], output) for one, output in item.outputs.items())
        return at < chunk.until and at not in item.outputs and not is_out

    def _image_for(self, at: int) -> int:
        return max((one for one in range(at) if self._calls[one].kind == "image"), default=-1)

    def _load(self, chunk: Chunk) -> None:
        wanted = []
        for item in chunk.items:
            if item.draw.sample.fields["image"].is_video:
                item.failure = item.failure or _not_for_videos(self._calls)
            readers = [at for at, call in enumerate(self._calls) if call.on_pixels and self._needs(item, at, chunk)]
            known = {-1: item.draw.sample.fields["image"], **item.outputs}
            wanted += [(item, maker, known[maker]) for maker in set(map(self._image_for, readers)) if maker in known]
        if not wanted:
            return
        files = self._reader.read_all([(item.draw.shard, ref) for item, _, ref in wanted])
        work = ("decode", chunk.until, *chunk.items[0].keys)
        with self._watchdog.attempt(work, isolation.TIMEOUT_SECONDS) as earlier, isolation.Isolated() as isolated:
            if earlier.number:
                self._watchdog.pause()
            for (item, maker, ref), data in zip(wanted, files, strict=True):
                try:
                    if isinstance(data, Exception):
                        raise data
                    call = isolated if earlier.number else isolation.directly
                    item.images[maker] = call(_picture, data, ref, max(self._keys.max_sides))
                except (Unusable, JobError, RunError) as error:
                    item.failure = _plain(error)
                except MemoryError:
                    item.failure = JobError(f"There is too little memory to decode {item.draw.sample.id}. Shrink it.")

    def _run(self, at: int, items: Sequence[Item], chunk: Chunk) -> float:
        """Returns the seconds that it took to make the stage."""
        began, making, size, unwritten = time.perf_counter(), 0.0, self._calls[at].stage.batch_size or 1, list[Item]()
        try:
            self._make(at, items[0])
            making = time.perf_counter() - began
            for start in range(0, len(items), size):
                unwritten += (batch := items[start : start + size])
                self._run_batch(at, batch)
                if time.monotonic() > self._write_at:
                    self._write(at, unwritten, chunk)
                    unwritten = []
        except (JobError, RunError) as error:
            for item in items:
                item.failure = item.failure or (None if at in item.outputs else error)
        self._write(at, unwritten, chunk)
        return making

    def _make(self, at: int, first: Item) -> None:
        if at in self._made:
            return
        seconds = _MAKING_FACTOR * _timeout(call := self._calls[at])
        with self._watchdog.attempt(("make", first.keys[at]), seconds) as earlier:
            if earlier.timed_out or earlier.number > 1:
                raise _ended(call, "being made", earlier, seconds)
            try:
                call.function()
            except Unusable as error:
                raise JobError(f"{call.title} raised Unusable ({error}) on being made. Mend it.") from None
        self._made.add(at)

    def _run_batch(self, at: int, batch: Sequence[Item]) -> None:
        """One that fails is run again a sample at a time, to find the one to name."""
        call, began = self._calls[at], time.monotonic()
        if len(batch) == 1:
            return self._run_alone(at, batch[0], deaths=2)
        slowest = self._slowest.get(at)
        seconds = _timeout(call) if slowest is None else max(min(_LEAST_BATCH_SECONDS, _timeout(call)), 10 * slowest)
        with self._watchdog.attempt(("batch", batch[0].keys[at]), seconds) as earlier:
            error = _ended(call, _names(batch), earlier, seconds) if earlier.number > 1 else None
            try:
                if not (error or earlier.timed_out):
                    self._call(at, batch)
                    self._slowest[at] = max(slowest or 0, time.monotonic() - began)
                    return None
            except Unusable:
                pass
            except JobError as raised:
                error = JobError(str(raised))  # without its traceback, which may hold a GPU's memory
            self._watchdog.pause()
            for item in [item for item in batch if at not in item.outputs]:
                self._run_alone(at, item, deaths=1 if earlier.number else 2)
            if earlier.timed_out:  # it is only slow
                self._slowest[at] = max(slowest or 0, time.monotonic() - began)
            elif error:  # it is the batch as a whole that fails
                batch[0].failure = error
                raise error
        return None

    def _run_alone(self, at: int, item: Item, deaths: int) -> None:
        seconds = _timeout(call := self._calls[at])
        with self._watchdog.attempt(("sample", item.keys[at]), seconds) as earlier:
            if earlier.timed_out or earlier.number >= deaths:
                raise _ended(call, item.draw.sample.id, earlier, seconds)
            try:
                self._call(at, [item])
            except Unusable as error:
                item.failure = _plain(error)

    def _call(self, at: int, batch: Sequence[Item]) -> None:
        call, rows, sizes = self._calls[at], [], []
        seeds = [seed_for(one.draw.sample.id, call.place, variant_of(call, one.draw.stage_seed)) for one in batch]
        for item, seed in zip(batch, seeds, strict=True):
            written = [item.outputs[one] for one in range(at) if self._calls[one].kind == "caption"]
            more: dict[str, object] = {"caption": written[-1] if written else item.draw.sample.written or ""}
            own = item.draw.sample.fields["image"]
            size = _within((own.width, own.height), self._keys.max_sides[at])
            if call.on_pixels:
                image = Image.fromarray(item.images[self._image_for(at)])
                more["image"] = image.resize(size := _within(image.size, self._keys.max_sides[at]))
            rows.append(call.values(item.draw.sample, seed, more))
            sizes.append(size)
        if call.stage.batch_size:
            lists = {name: [row[name] for row in rows] for name in rows[0]}
            results = _listed(call, call.apply(lists, _names(batch), seeds[0]), batch)
        else:
            results = [call.apply(rows[0], batch[0].draw.sample.id, seeds[0])]
        for item, result, size in zip(batch, results, sizes, strict=True):
            output = outputs.checked(call, result, item.draw.sample, size)
            item.outputs[at] = outputs.png(output) if call.kind in PICTURES else output
            if call.kind == "image":
                item.images[at] = _decoded(item.outputs[at], max(self._keys.max_sides))

    def _write(self, at: int, items: Sequence[Item], chunk: Chunk) -> None:
        """What cannot be written from this node is left to the scheduler."""
        began, folder = time.monotonic(), self._root / self._keys.folders[at]
        items = [item for item in items if at in item.outputs]
        if not (items and chunk.store_identity) or store.identity_of(self._root) != chunk.store_identity:
            return
        with suppress(OSError, Outage):
            if self._calls[at].kind in PICTURES:
                for item in items:
                    item.outputs[at] = store.write_picture(folder, item.keys[at], item.outputs[at])
            else:
                values = {item.keys[at]: item.outputs[at] for item in items}
                chunk.files.append((at, store.write_values(folder, values), list(values)))
        self._write_at = began + (time.monotonic() - began) / _WRITING_SHARE


def _not_for_videos(calls: Sequence[Call]) -> Unusable | None:
    """A mask holds for every frame, but an image or a control image would be of one that the clip may not have."""
    for call in calls:
        if call.kind in ("image", "control"):
            remedy = "Run it without batch_size, gpus or actors" if call.kind == "image" else "Use data.conditioning"
            cause = f"the model stage {os.path.basename(call.name)} makes one picture, and not one for each frame"
            return Unusable(f"it is a video, and {cause}. {remedy}, or leave the videos out")
    return None


def _picture(file: File, ref: ImageRef, max_side: int) -> np.ndarray:
    """Of a video, its middle frame."""
    if isinstance(file, bytes):
        return _decoded(file, max_side)
    size, middle = _within((ref.width, ref.height), max_side), ref.frames_at(_MIDDLE_FRAME_FPS) // 2
    frame: np.ndarray = videos.render(file, size, fps=_MIDDLE_FRAME_FPS, start=middle)[0]
    return frame


def _decoded(data: bytes, max_side: int) -> np.ndarray:
    return decoding.render(data, _within(decoding.upright_size(data), max_side))


def _within(size: tuple[int, int], max_side: int) -> tuple[int, int]:
    scale = min(1, max_side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _timeout(call: Call) -> float:
    return call.stage.timeout_seconds or isolation.TIMEOUT_SECONDS


def _names(batch: Sequence[Item]) -> str:
    names = [item.draw.sample.id for item in itertools.islice(batch, _NAMED_SAMPLES)]
    more = f" and {len(batch) - len(names)} more" if len(batch) > len(names) else ""
    return names[0] if len(batch) == 1 else f"the batch of {', '.join(names)}{more}"


def _listed(call: Call, result: Any, batch: Sequence[Item]) -> list[object]:
    is_list = isinstance(result, list | tuple) or bool(getattr(result, "shape", ()))
    if not is_list or len(result) != len(batch):
        found = f"{len(result)} results" if is_list else type(result).__name__
        raise JobError(
            f"{call.title} returned {found} for {_names(batch)}. It has a batch_size, so have it return a list with "
            f"one result for each sample, here {len(batch)}."
        )
    return list(result)


def _ended(call: Call, samples: str, earlier: Attempts, seconds: float) -> JobError:
    if earlier.timed_out:
        remedy = "Mend it, or raise its timeout_seconds, and run the same command"
        return JobError(f"{call.title} did not return within {seconds:g} s on {samples}. {remedy}.")
    return JobError(
        f"{call.title} crashed its process again and again on {samples}, perhaps as it ran out of memory. "
        "Mend it, or lower its batch_size or max_side, and run the same command."
    )


def _plain(error: Unusable | JobError | RunError) -> Unusable | JobError | RunError:
    """A user's own subclass may not pickle."""
    return Unusable(str(error), heading=error.heading) if isinstance(error, Unusable) else error
