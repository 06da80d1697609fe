"""The feed from S3 to 4 ranks, on 1 and on 4 CPU hosts. Each is a network namespace with a link of 12 Mbit/s."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import ray

from benchmarks.harness import Figure, apart, not_run
from orchestrator.api.inspection import config_for
from orchestrator.cluster.capacity import NODE_LABEL
from orchestrator.cluster.connection import connected
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.schedule import Cursor
from orchestrator.stream.graph import close_stream
from orchestrator.stream.iterator import StreamIterator
from orchestrator.text import count
from testing import datasets_on_disk, network, s3
from testing.helpers import open_here

RANKS, CPU_HOSTS, MEGABITS = 4, 4, 12
PHOTOGRAPH, RESOLUTION, MICRO_BATCH = (1600, 1200), 352, 4
EACH_SHARD, SHARDS_EACH_WINDOW = 4, 6  # which do not divide evenly among the hosts
WINDOWS = {1: (7, 12, 3), CPU_HOSTS: (16, 48, 5)}
"""By hosts: those before the timed ones, the timed, and those after. The first are downloaded while the actors start,
and the last beside the timed ones, so both come faster than any link could sustain."""


def _take(iterator: StreamIterator) -> list[tuple[float, int, int, int]]:
    """For each micro-batch: the time of day at which it came, its window, its images and their bytes."""
    return [
        (time.time(), one.step.windows[one.position][1], sum(map(bool, batch.ids)), batch.arrays["image"].nbytes)
        for one in iterator.reader()
        if (batch := one.batch) and one.step
    ]


def _received() -> int:
    return int(psutil.net_io_counters(pernic=True)["lan"].bytes_recv)


def _epoch(path: str, window_bytes: int, rank_nodes: list[str], hosts: int) -> tuple[float, float]:
    """Images a second, and the bytes that came to this host, which has the supervisor too, over rank 0's batches."""
    sizes = [f"train.micro_batch_size={MICRO_BATCH}", f"train.batch_size={MICRO_BATCH * RANKS}"]
    config = config_for(path, [*sizes, f"data.resolution={RESOLUTION}", f"data.window_mb={window_bytes / 2**20}"])
    config = replace(config, settings=replace(config.settings, epochs=1), index_folder=None)
    with connected():
        before, iterators = _received(), open_here(config, Cursor(), ScalingPlan(RANKS, 0, hosts, 1))
        tasks = [ray.remote(num_cpus=0, label_selector={NODE_LABEL: node})(_take) for node in rank_nodes]
        ranks = ray.get([task.remote(iterator) for task, iterator in zip(tasks, iterators, strict=True)])
        received = _received() - before
        close_stream(iterators[0].actors)
    arrivals = sorted(one for rank in ranks for one in rank)
    timed = range(WINDOWS[hosts][0], sum(WINDOWS[hosts][:2]))
    began, ended = (max(at for at, window, *_ in arrivals if window < end) for end in (timed.start, timed.stop))
    images = sum(images for _, window, images, _ in arrivals if window in timed)
    return images / (ended - began), received / sum(size for *_, size in ranks[0])


def run(scratch: Path, *names: str) -> Iterator[Figure]:
    if not network.possible():
        return not_run(network.NEEDS)
    items = datasets_on_disk.photographs(EACH_SHARD * SHARDS_EACH_WINDOW, [PHOTOGRAPH])
    file_bytes = sum(len(image) for image, _ in items) / len(items)
    yield Figure("A file over its pixels", file_bytes / (3 * RESOLUTION**2), "x", at_least=1)
    with network.hosts(RANKS + CPU_HOSTS + 1) as (*members, storage), ExitStack() as stack:
        with network.inside(storage.process):
            server = stack.enter_context(s3.server(storage.address))
        stored = {}
        for name in names or ("tars", "parquet"):
            folder = datasets_on_disk.WRITERS[name](scratch / name, items, EACH_SHARD)
            window_bytes = sum(file.stat().st_size for file in folder.iterdir())
            for hosts in WINDOWS:
                windows = sum(WINDOWS[hosts])
                for copy in range(windows):
                    server.upload(folder, f"{name}-{hosts}/{copy}")
                stored[name, hosts] = window_bytes, windows
        stack.enter_context(network.nodes(members, [0] * RANKS + [1] * CPU_HOSTS))
        for host in (*members, storage):
            host.send_small_packets()
        for host in members:
            host.limit_with_short_queue(MEGABITS)
        rank_nodes, rates = [host.node for host in members[:RANKS]], {}
        for (name, hosts), (window_bytes, windows) in stored.items():
            server.control()
            rates[hosts], received = apart(_epoch, f"s3://bucket/{name}-{hosts}", window_bytes, rank_nodes, hosts)
            downloaded = server.control()["bytes"] / (window_bytes * windows)
            title = f"{name}, {count(hosts, 'CPU host')}"
            yield Figure(title, rates[hosts], "images/s")
            links = rates[hosts] * file_bytes * 8e-6 / MEGABITS  # a slow single host cannot flatter this
            yield Figure(f"{title}: files' bytes over one link's speed", links, "x", at_least=0.85 * hosts)
            yield Figure(f"{title}: bytes downloaded over bytes stored", downloaded, "x", at_most=1.1)
            if hosts > 1:
                yield Figure(f"{title} over 1", rates[hosts] / rates[1], "x", at_least=3.4)
                yield Figure(f"{title}: received by rank 0's host over its batches", received, "x", at_most=1.2)
