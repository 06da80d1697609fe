"""The most that one stream can serve to 64 and 256 ranks, beside what so many H100s would ask of it.

The schedule, the coordinator, the cache manager and Ray Data are real, and blocks are cut as for the model's images and
entries. Ranks are threads, and nothing is decoded or read. A process's ceiling is the images served for each second of
its CPU time: what it could do with a core to itself.
"""

import itertools
import tempfile
import threading
import time
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import ray

from benchmarks.harness import Figure, apart
from orchestrator.cache import segments
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.driver import prepare
from orchestrator.loading.block_loader import BlockLoader
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import cache_keys
from orchestrator.loading.index import schedule_of
from orchestrator.loading.micro_steps import Block, MicroBatch
from orchestrator.schedule import Cursor
from orchestrator.sources.base import Shard
from orchestrator.sources.reader import Reader
from orchestrator.stream import graph
from orchestrator.stream.actors import StreamActors
from orchestrator.stream.iterator import StreamIterator
from orchestrator.stream.shard_servers import ClusterReader
from orchestrator.stream.source import ImageSource
from orchestrator.telemetry.log_capture import LogCapture
from testing import datasets_on_disk, families, models
from testing.helpers import job_for, open_here

SAMPLES, EACH_SHARD, NODES, PROCESSES, SECONDS = 32_768, 1024, 8, 2, 20
_CENTRAL = {
    "Scheduler": "the scheduler",
    "StreamCoordinator": "the coordinator",
    "CacheActor": "the cache manager",
    "ShardDirectory": "the shard directory",
    "Executor": "each executor",
}


class Model(NamedTuple):
    title: str
    build: Callable[[Path], Path]
    resolution: int
    micro: int
    text_values: int
    cold: float
    warm: float
    """Images a second on one H100."""


MODELS = {
    # Measured on an H200: 125 with cached inputs, and 257 through the compiled VAE.
    "sd": Model("SD 1.5", models.stable_diffusion, 512, 8, 77 * 768, 1 / (1 / 125 + 1 / 257), 125),
    # From arithmetic: about 0.2 PFLOP an image, at 400 TFLOP/s.
    "flux": Model("FLUX.1", partial(families.tiny, "flux"), 1024, 1, 512 * 4096, 2, 2),
}


class _Idle(ImageSource):
    """A rank looks its draws up and makes parts as if their shards lay on 8 nodes. It reads no entry."""

    def loader(self, actors: StreamActors, _: ScalingPlan) -> Any:
        reader = ClusterReader(self.config, actors)
        loader = BlockLoader(self.config, reader, actors.cache())

        def nodes_of(shards: Collection[Shard]) -> dict[Shard, str]:
            return {shard: str(zlib.crc32(shard.name.encode()) % NODES) for shard in reader.nodes_of(shards)}

        def begin_only(block: Block) -> Any:
            pending = loader.begin(block, nodes_of)
            return replace(pending, finish=lambda _: _as_if_decoded(block, bool(pending.parts)))

        return begin_only

    def decoder(self, *_: Any) -> Any:
        return lambda block, *_: _as_if_decoded(block, True)


def _as_if_decoded(block: Block, opened: bool) -> Block:
    for one in block:
        one.spent.add(opened=opened)
    return [
        replace(one, spec=None, batch=MicroBatch({}, [draw.sample.id for draw in one.spec.draws], one.spec.bucket, {}))
        if one.spec
        else one
        for one in block
    ]


class _Ranks:
    """They keep in step, as an exchange of gradients would make them."""

    def __init__(self, iterators: Sequence[StreamIterator]) -> None:
        self._readers, self.images, self.steps = [one.reader() for one in iterators], 0, 0
        threading.Thread(target=self._take, daemon=True).start()

    def _take(self) -> None:
        for micro_steps in zip(*self._readers, strict=True):
            self.images += sum(len(one.batch.ids) for one in micro_steps if one.batch)
            self.steps += 1

    def progress(self) -> tuple[int, int]:
        return self.images, self.steps


def _fill(config: StreamConfig) -> None:
    """With entries of one byte."""
    assert config.cache
    reader, keys = Reader(config.data, config.listing.datasets), {kind: set[bytes]() for kind in config.encoders}
    for step in schedule_of(config, reader).steps():
        for draw, bucket in ((draw, spec.bucket) for spec in step.micro_batches for draw in spec.draws):
            for kind, key in cache_keys(config, reader, draw, bucket):
                keys[kind].add(key)
        if step.after.epoch:
            break
    for kind, own in keys.items():
        segments.write(config.cache.folder, config.cache.namespaces[kind]["bf16"], dict.fromkeys(own, b"."))


def _cpu_seconds() -> Counter[str]:
    seconds = Counter[str]()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            title = " ".join(process.cmdline()).removeprefix("ray::").partition(".")[0].strip()
            if name := _CENTRAL.get(title):
                seconds[name] += sum(process.cpu_times()[:2])  # type: ignore[assignment]
    return seconds


def _measure(config: StreamConfig, ranks: int) -> tuple[float, dict[str, float]]:
    """The images a second with everything on this machine, and each central process's ceiling."""
    actors = min(4, ranks // 16)  # as many executions as this machine has room for
    plan = ScalingPlan(ranks, 0, actors, 0.25, prefetch=64 // actors)
    iterators = open_here(config, Cursor(), plan)
    groups = [ray.remote(num_cpus=0)(_Ranks).remote(iterators[at::PROCESSES]) for at in range(PROCESSES)]

    def progress() -> tuple[int, int]:
        images, steps = zip(*ray.get([group.progress.remote() for group in groups]), strict=True)
        return sum(images), min(steps)

    # Blocks take a while to reach their size, and the first epoch indexes the shards.
    began = time.monotonic()
    while progress()[1] < 40 or time.monotonic() - began < SECONDS:
        time.sleep(1)
    (before, _), used, began = progress(), _cpu_seconds(), time.monotonic()
    time.sleep(SECONDS)
    images, used, seconds = progress()[0] - before, _cpu_seconds() - used, time.monotonic() - began
    for group in groups:
        ray.kill(group)
    graph.close_stream(iterators[0].actors)
    used["each executor"] /= NODES  # type: ignore[assignment]  # each node has one, and they share the work
    return images / seconds, {name: images / own for name, own in used.items() if own}


def _figures(case: str, asked: float, rate: float, ceilings: dict[str, float], must_serve: bool) -> Iterator[Figure]:
    (first, lowest), *others = sorted(ceilings.items(), key=lambda one: one[1])
    rest = ", ".join(f"{name} {ceiling:,.0f}" for name, ceiling in others)
    yield Figure(f"{case}: all processes on this machine", rate, "images/s")
    yield Figure(f"{case}: {first} (then {rest})", lowest, "images/s", round(asked) if must_serve else None)
    yield Figure(f"{case}: that over the {asked:,.0f} which the GPUs ask for", lowest / asked, "x")


def _case(scratch: Path, name: str, warm: bool, ranks: int) -> tuple[float, dict[str, float]]:
    model, folder = MODELS[name], Path(tempfile.mkdtemp(dir=scratch))
    options = [f"data.resolution={model.resolution}", "train.precision=bf16", "train.steps=1000000000"]
    options += [f"train.micro_batch_size={model.micro}", f"train.batch_size={model.micro * ranks}"]
    options += [f"cache.path={folder / 'cache'}", "cache.write=always", "validation.holdout=0"]
    job = job_for(scratch / name, scratch / "data", folder / "run", *options)
    with LogCapture().capturing(), embedded(num_cpus=2, num_gpus=0), mock.patch.object(graph, "ImageSource", _Idle):
        config = prepare.with_encoding(prepare.prepare(job, prepare.output_of(job, False)), False).stream
        assert config.family and config.largest_sequential
        config.family.text_values = model.text_values
        if warm:
            _fill(config)
        return _measure(config, ranks)


def run(scratch: Path, *chosen: str) -> Iterator[Figure]:
    pictures = datasets_on_disk.photographs(64, [(32, 32)])
    items = [(pictures[at % 64][0], f"picture {at}") for at in range(SAMPLES)]
    datasets_on_disk.compressed_tars(scratch / "data", items, EACH_SHARD)  # which are sequential
    for name in chosen or MODELS:
        model = MODELS[name]
        apart(model.build, scratch / name)
        for state, ranks in itertools.product(("cold", "warm"), (64, 256)):
            rate, ceilings = apart(_case, scratch, name, state == "warm", ranks)
            case = f"{model.title}, {state}, {ranks} ranks"
            yield from _figures(case, ranks * getattr(model, state), rate, ceilings, must_serve=ranks == 64)
