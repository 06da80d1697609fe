"""A warm cache of FLUX.1-sized entries on S3, read by ranks on hosts with links of 100 Mbit/s."""

import os
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import ray

from benchmarks.harness import Figure, apart, not_run
from orchestrator.cache import segments
from orchestrator.cache.manager import CacheManager, CacheSettings
from orchestrator.cluster.capacity import NODE_LABEL
from orchestrator.cluster.connection import connected
from orchestrator.cluster.event_queue import EventQueue
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.driver import prepare
from orchestrator.events import ActorPlaced, ExecutionOpened
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import cache_keys
from orchestrator.loading.index import schedule_of
from orchestrator.schedule import Cursor
from orchestrator.sources.reader import Reader
from orchestrator.storage import Location
from orchestrator.stream.graph import close_stream
from orchestrator.stream.iterator import StreamIterator
from orchestrator.telemetry.log_capture import LogCapture
from testing import datasets_on_disk, network, s3
from testing.helpers import job_for, open_here

RANKS, MEGABITS, SAMPLES, WARMING, SECONDS = 4, 100, 48, 8, 30
TEXT_VALUES = 512 * 4096
ENTRY_BYTES = {"latents": 2 * 2 * 16 * 128 * 128, "text": 2 * TEXT_VALUES}  # at 1024 px, in bf16
DRAWS_A_SECOND, BLOCK_DRAWS = 32_000, 64


def _model(folder: Path) -> Path:
    from testing import families  # here, or every rank would import torch with this file

    return families.tiny("flux", folder)


def _config(scratch: Path, server: s3.Server) -> StreamConfig:
    """A tiny FLUX.1's, on tars with a caption for each sample, so that no entry is kept in memory."""
    items = [
        (image, f"picture {at}") for at, (image, _) in enumerate(datasets_on_disk.photographs(SAMPLES, [(64, 64)]))
    ]
    data = server.upload(datasets_on_disk.tars(scratch / "data", items, 12), "data")
    options = ("data.resolution=1024", "train.precision=bf16", "train.steps=1000000", "cache.path=s3://bucket/cache")
    sizes = (f"train.batch_size={RANKS}", "train.micro_batch_size=1")
    job = job_for(apart(_model, scratch / "model"), data, scratch / "run", *options, *sizes)
    config = prepare.with_encoding(prepare.prepare(job, prepare.output_of(job, False)), False).stream
    assert config.family
    config.family.text_values = TEXT_VALUES
    return config


def _fill(config: StreamConfig) -> None:
    """With random bytes, since no rank here unpacks them."""
    assert config.cache
    reader = Reader(config.data, config.listing.datasets)
    for step in schedule_of(config, reader).steps():
        draws = [(draw, spec.bucket) for spec in step.micro_batches for draw in spec.draws]
        keys = [dict(cache_keys(config, reader, *one)) for one in draws]
        for kind, size in ENTRY_BYTES.items():
            namespace = config.cache.namespaces[kind]["bf16"]
            segments.write(config.cache.folder, namespace, {own[kind]: os.urandom(size) for own in keys})
        if step.after.epoch:
            return


def _take(iterator: StreamIterator) -> list[tuple[float, int]]:
    """The time of day at which each micro-batch came, and the bytes of its entries."""
    taken, reader = list[tuple[float, int]](), iterator.reader()
    for micro_step in reader:
        assert not micro_step.error, micro_step.error
        if batch := micro_step.batch:
            taken.append((time.time(), sum(len(entry.data) for own in batch.entries.values() for entry in own)))
        if taken and taken[-1][0] > taken[0][0] + WARMING + SECONDS:
            break
    reader.close()
    return taken


def _read(config: StreamConfig, hosts: Sequence[network.Host], events: EventQueue) -> tuple[float, int]:
    """The bytes a second while all ranks read, and all bytes that they took."""
    iterators = open_here(config, Cursor(), ScalingPlan(len(hosts), 0, 1, 1), events.emit)
    tasks = [ray.remote(num_cpus=0, label_selector={NODE_LABEL: host.node})(_take) for host in hosts]
    ranks = ray.get([task.remote(iterator) for task, iterator in zip(tasks, iterators, strict=True)])
    close_stream(iterators[0].actors)
    began, ended, rate = max(own[0][0] for own in ranks) + WARMING / 2, min(own[-1][0] for own in ranks), 0.0
    for own in ranks:
        (first, _), *rest = (one for one in own if began <= one[0] <= ended)
        rate += sum(size for _, size in rest) / (rest[-1][0] - first)
    return rate, sum(size for own in ranks for _, size in own)


def _look_ups(folder: Path) -> float:
    """The CPU seconds that the cache manager takes for a draw, with the pickling, among a million entries."""
    settings = CacheSettings(
        Location.parse(folder), {kind: {"bf16": f"{kind}/0"} for kind in ENTRY_BYTES}, frozenset(), 0
    )
    keys = [os.urandom(16) for _ in range(500_000)]
    for kind in ENTRY_BYTES:
        for first in range(0, len(keys), 500):
            segments.write(settings.folder, f"{kind}/0", dict.fromkeys(keys[first : first + 500], b"."))
    keys.sort()  # as shuffled
    blocks = [keys[first : first + BLOCK_DRAWS] for first in range(0, DRAWS_A_SECOND, BLOCK_DRAWS)]
    calls = [pickle.dumps([(kind, key) for key in block for kind in ENTRY_BYTES]) for block in blocks]
    manager, began = CacheManager(settings), time.process_time()
    for call in calls:
        pickle.dumps(found := manager.find(pickle.loads(call)))
    assert all(found)
    return (time.process_time() - began) / DRAWS_A_SECOND


def run(scratch: Path) -> Iterator[Figure]:
    share = 100 * DRAWS_A_SECOND * apart(_look_ups, scratch / "index")
    yield Figure(
        f"The cache manager's look-ups for {DRAWS_A_SECOND:,} draws a second", share, "% of a core", at_most=50
    )
    if not network.possible():
        not_run(network.NEEDS)
        return
    with network.hosts(RANKS + 2) as (head, *workers, storage), ExitStack() as stack:
        with network.inside(storage.process):
            server = stack.enter_context(s3.server(storage.address))
        _fill(config := _config(scratch, server))
        for host in (head, *workers):
            host.limit(MEGABITS)
        stack.enter_context(network.nodes([head, *workers], [1] + [0] * RANKS))
        stack.enter_context(LogCapture().capturing())
        stack.enter_context(connected())
        events = EventQueue()
        alone, _ = _read(config, workers[:1], events)
        of_head, of_first = -sum(head.traffic()), -workers[0].traffic()[0]
        together, taken = _read(config, workers, events)
        of_head, of_first = of_head + sum(head.traffic()), of_first + workers[0].traffic()[0]
        started = sum(isinstance(event, ExecutionOpened | ActorPlaced) for event in events.take())
    sample = sum(ENTRY_BYTES.values())
    yield Figure(f"One rank, with {sample / 1e6:.1f} MB a sample", alone / sample, "samples/s")
    yield Figure("That over its link's speed", 8 * alone / MEGABITS / 1e6, "x", at_least=0.85)
    yield Figure(f"{RANKS} ranks over one", together / alone, "x", at_least=3.4)
    yield Figure("Pools and actors that started", started, "", at_most=0)
    yield Figure("The supervisor's host's traffic over the ranks' entries", 100 * of_head / taken, "%", at_most=2)
    yield Figure("What rank 0's host receives over its own entries", of_first * RANKS / taken, "x", at_most=1.2)
