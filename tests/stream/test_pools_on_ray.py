"""Shard servers, index tasks, the cache manager and the encoder pool, on one shared Ray with an S3 server."""

import itertools
import os
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import ray

import orchestrator
from orchestrator.api.inspection import config_for
from orchestrator.cache import segments
from orchestrator.cache.manager import CacheSettings
from orchestrator.cluster.actors import side_actor
from orchestrator.cluster.capacity import this_node
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.event_queue import EventQueue
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.driver import train_worker
from orchestrator.errors import Stopped
from orchestrator.events import ExecutionOpened
from orchestrator.loading.dealing import Dealer
from orchestrator.loading.local import local_stream
from orchestrator.loading.micro_steps import BlockSize
from orchestrator.schedule import Cursor
from orchestrator.storage import Location
from orchestrator.storage.credentials import Credentials
from orchestrator.stream import graph
from orchestrator.stream.actors import CacheActor, StreamActors
from testing import datasets_on_disk
from testing.helpers import assert_within_rounding, command_here, job_for, open_here, picture, write, write_folder
from testing.in_process import train_here
from testing.videos import encoded, moving_square

pytestmark = pytest.mark.on_ray
VARIED = ("data.flip=true", "data.caption_dropout=0.2", "validation.holdout=2", "train.epochs=3")
VARIED += ("train.warmup_steps=3", "train.lr_schedule=cosine")


@pytest.fixture(scope="module", autouse=True)
def cluster(s3_server):
    with mock.patch.dict(os.environ):
        os.environ.pop("OMP_NUM_THREADS", None)  # so that the workers choose their threads
        with embedded(num_cpus=2, num_gpus=0):
            yield


def test_an_encoder_pool_feeds_two_workers_with_everything_on_s3(s3, sd, photos, tmp_path):
    reference = train_here(job_for(sd, photos, tmp_path / "off", *VARIED, "cache.enabled=false"))
    pool = ("resources.encoders={actors: 1, gpus: 0}", "resources.workers=2")
    job = job_for(sd, s3.upload(photos, "photos"), "s3://bucket/runs/pool", *VARIED, *pool)
    run = orchestrator.train(job, quiet=True)
    assert_within_rounding(run, reference)
    assert run.summary["encoders_in_workers"] is False and reference.summary["encoders_in_workers"] is True
    stored = segments.listed(Location.parse("s3://bucket/runs/.orchestrator-cache"))
    assert (
        run.summary["images_encoded"] == sum(one.entries for one in stored if one.namespace.startswith("latents")) <= 46
    )

    warm = train_here(job.replace({"output": "s3://bucket/runs/warm", "resources.workers": 1}))
    assert_within_rounding(warm, reference)
    assert (warm.summary["images_encoded"], warm.summary["encoders_in_workers"]) == (0, False)


def test_a_users_number_of_threads_is_told_from_the_one_that_ray_sets():
    asked = ray.remote(num_cpus=0)(train_worker._threads_are_chosen)
    assert not ray.get(asked.remote())
    assert ray.get(asked.options(runtime_env={"env_vars": {"OMP_NUM_THREADS": "1"}}).remote())


def test_the_cache_command_leaves_nothing_for_training_to_encode(sd, tmp_path, capsys):
    items = [*datasets_on_disk.photographs(10, [(48, 32)]), (b"broken", "")]
    data = datasets_on_disk.parquet(tmp_path / "data", items, 3)
    job = job_for(sd, data, tmp_path / "runs/a", *VARIED)
    assert command_here("cache", write(tmp_path / "job.yaml", job.model_dump_json())) == 0
    out = capsys.readouterr().out
    assert "Skipped 000006.parquet:4: not an image" in out and "The cache is ready" in out
    assert not (tmp_path / "runs/a").exists()
    summary = train_here(job).summary
    assert (summary["images_encoded"], summary["captions_encoded"]) == (0, 0)


def test_mixed_formats_stream_alike_through_tasks_and_a_shard_server_that_is_killed(s3, tmp_path):
    items = datasets_on_disk.photographs(50, [(48, 32), (32, 32)])
    tars = s3.upload(datasets_on_disk.tars(tmp_path / "tars", items * 20, 100), "tars")
    loose = datasets_on_disk.folder(tmp_path / "loose", items * 84)  # enough to be indexed by tasks
    options = [f"data.path=[{tars}, {loose}]", "data.resolution=16", "data.window_samples=1000", "train.steps=300"]
    config = config_for("unused", options)
    (iterator,) = open_here(config, Cursor(), ScalingPlan(1, 0, 1, 1))
    seen = set()
    for number, (got, expected) in enumerate(zip(iter(iterator.reader()), local_stream(config, Cursor()), strict=True)):
        if number == 20:
            (address,) = ray.get(iterator.actors.servers.living.remote())
            ray.kill(ray.get(iterator.actors.servers.handle.remote(address)))
        if expected.batch:
            assert (got.batch.ids, got.batch.captions) == (expected.batch.ids, expected.batch.captions)
            assert (got.batch.arrays["image"] == expected.batch.arrays["image"]).all()
            seen.update(name.partition("/")[0] for name in got.batch.ids if name)
    iterator.close()
    assert seen == {"tars", "loose"}


def test_the_coordinator_keeps_no_copy_of_the_tables_that_it_handed_on(tmp_path, monkeypatch):
    class Counting(graph.StreamCoordinator):
        def _block_size(self):
            return BlockSize(1)

        async def objects(self):
            return ray._private.worker.global_worker.core_worker.get_memory_store_size()

    monkeypatch.setattr(graph, "StreamCoordinator", Counting)
    data = datasets_on_disk.folder(tmp_path / "data", datasets_on_disk.photographs(8, [(16, 16)]))
    config = config_for(str(data), ["data.resolution=8", "train.batch_size=1", "train.steps=200"])
    (iterator,) = open_here(config, Cursor(), ScalingPlan(1, 0, 1, 1))
    batches = sum(1 for one in iterator.reader() if one.batch)
    time.sleep(1)
    objects = ray.get(iterator.actors.coordinator.objects.remote())
    graph.close_stream(iterator.actors)
    assert batches == 200 and objects < 20


def test_an_unwritten_entry_reaches_other_processes_without_passing_the_cache_manager(tmp_path):
    settings = CacheSettings(Location.parse(tmp_path), {"text": {"fp32": "text/0"}}, frozenset(["text"]), 10**9)
    manager = side_actor(CacheActor, this_node(), restarts=True).remote(settings, Credentials(), print)
    actors, key = StreamActors(this_node(), print, None, None, manager, settings), ("text", b"k" * 16)
    actors.cache().writer.put("text", "fp32", {b"j" * 16: b"one", key[1]: b"two"})
    found = actors.cache().locate([key])
    assert isinstance(found[key][0][0], ray.ObjectRef) and actors.cache().read([key], found) == [b"two"]
    actors.cache().manager.commit()
    assert [segment.entries for segment in segments.listed(settings.folder)] == [2]
    ray.kill(manager)


def kill_the(title):
    own = {one.pid for one in psutil.Process().children(recursive=True)}
    titles = {one: " ".join(one.info["cmdline"] or ()) for one in psutil.process_iter(["cmdline"]) if one.pid in own}
    (process,) = [one for one in titles if title in titles[one]]
    process.kill()


def test_two_ranks_get_each_micro_step_once_through_rollovers_a_resize_a_rebuild_and_dead_processes(
    photos, monkeypatch
):
    class Even(graph.StreamCoordinator):
        """With blocks of two micro-steps at any speed, so that the last execution surely rolls over."""

        def _block_size(self):
            return BlockSize(2)

    monkeypatch.setattr(graph, "StreamCoordinator", Even)
    monkeypatch.setattr(graph, "PARTS_PER_EXECUTION", 50)
    options = ["data.resolution=16", "validation.holdout=3", "train.batch_size=6", "train.micro_batch_size=2"]
    config, cursor = config_for(str(photos), [*options, "train.steps=130"]), Cursor(2, 0, 0, 6)
    queue = EventQueue()
    earlier = open_here(config, Cursor(), ScalingPlan(3, 0, 1, 0.5), queue.emit)
    streams = [*(iter(one.reader()) for one in earlier), *(local_stream(config, Cursor(), n, 3) for n in range(3))]
    for _, *micro_steps in zip(range(3), *streams, strict=False):
        contents = [(one.place, one.closes, one.batch and one.batch.ids) for one in micro_steps]
        assert contents[:3] == contents[3:]

    # Two other ranks go on from another step with the same pools, and the first three get no more.
    iterators = graph.restart_stream(earlier[0].actors, config, cursor, ScalingPlan(2, 0, 1, 0.5))
    assert isinstance(next(iter(earlier[0].reader())).error, Stopped)
    coordinator = iterators[0].actors.coordinator
    streams = [
        *(iter(one.reader()) for one in iterators),
        *(local_stream(config, cursor, rank, 2) for rank in (0, 1)),
    ]
    sizes = []
    for number, micro_steps in enumerate(zip(*streams, strict=True)):
        sizes.append((micro_steps[0].pools[0], "resized" in micro_steps[0].spent))
        if number == 9:
            coordinator.reopen.remote(ScalingPlan(2, 0, 2, 0.5), False)
        elif number == 41:
            coordinator.reopen.remote(ScalingPlan(2, 0, 1, 0.5), True)
        elif number == 81:
            kill_the("ray::Executor.run")
            kill_the("ray::Scheduler")
        contents = [(one.place, one.closes, one.batch and one.batch.ids) for one in micro_steps]
        assert contents[:2] == contents[2:]
    opened = [event.plan.actors for event in queue.take() if isinstance(event, ExecutionOpened)]
    assert opened[:4] == [1, 2, 1, 1]
    assert all(resized == (size != before) for (before, _), (size, resized) in itertools.pairwise(sizes))
    assert any(resized for _, resized in sizes)

    graph.close_stream(iterators[0].actors)


def test_dealt_clips_reach_their_ranks_once_also_after_the_scheduler_dies(tmp_path):
    for number, frames in enumerate([40, 5, 6, 7, 14]):
        write(tmp_path / f"clip-{number}.mp4", encoded(moving_square(frames)))
    options = ["data.resolution=16", "data.frames=[5,13]", "train.batch_size=5", "train.micro_batch_size=1"]
    family = SimpleNamespace(denoiser_config={}, denoiser_tokens=lambda height, width, frames: frames)
    config = config_for(str(write_folder(tmp_path, 6)), [*options, "train.steps=10"])
    config = replace(config, dealer=Dealer(family, 13, 8))

    def step_of(stream):
        found = [next(stream)]
        while not found[-1].closes:
            found.append(next(stream))
        return [(one.place, one.joins_next, one.batch and one.batch.arrays["image"].tobytes()) for one in found]

    iterators = open_here(config, Cursor(), ScalingPlan(2, 0, 1, 0.5))
    streams = [(iter(one.reader()), local_stream(config, Cursor(), one.rank, 2)) for one in iterators]
    for step in range(11):  # the holdout comes first
        if step == 2:
            kill_the("ray::Scheduler")
        for through_ray, local in streams:
            assert step_of(through_ray) == step_of(local)
    assert [next(through_ray, None) for through_ray, _ in streams] == [None, None]
    iterators[0].close()


def test_a_picture_mended_before_the_scheduler_dies_displaces_none(tmp_path):
    data = write_folder(tmp_path, 60)
    write(data / "004.png", "no")
    config = config_for(str(data), ["data.resolution=16", "train.batch_size=1", "train.epochs=1"])
    (iterator,) = open_here(config, Cursor(), ScalingPlan(1, 0, 1, 1))
    drawn = []
    for number, micro_step in enumerate(iterator.reader()):
        drawn += micro_step.batch.ids if micro_step.batch else []
        if number == 5:
            write(data / "004.png", picture(4))
            kill_the("ray::Scheduler")
    iterator.close()
    assert sorted(drawn) == [f"{number:03d}.png" for number in range(60) if number != 4]
