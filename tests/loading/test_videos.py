"""Videos from storage to micro-batches: what is read, what is kept, and what a failure costs."""

import asyncio
import io
import os
import sys
import tarfile
import threading
import time
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.api.inspection import Inspection, config_for
from orchestrator.cache.keys import latent_key
from orchestrator.errors import DataChanged, Outage, Unusable
from orchestrator.loading.batch_sampler import sample_blocks
from orchestrator.loading.decode import Decoder
from orchestrator.loading.micro_steps import BlockSize
from orchestrator.schedule import Cursor
from orchestrator.sources.images import isolation
from orchestrator.sources.index_cache import IndexCache
from orchestrator.sources.reader import Reader
from orchestrator.sources.videos import decoding
from orchestrator.sources.videos.files import VideoFile
from orchestrator.storage import Location
from testing import helpers
from testing.helpers import counting, inspected, picture, write
from testing.videos import encoded, moving_square, remuxed
from tests.loading.faulty_decoders import crashing, hanging, slowly

SHORT = encoded(moving_square(12))
CLIPS = ("data.frames=[5, 9]", "data.default_caption=a")


@pytest.fixture(scope="module")
def long():
    """A minute of noise, in 6 MB."""
    second = encoded(np.random.default_rng(0).integers(0, 255, (16, 64, 64, 3), np.uint8), qp="0", preset="ultrafast")
    return remuxed(second, io.BytesIO(), 60).getvalue()


class Data:
    def __init__(self, path, *overrides):
        self.config = config_for(str(path), ["data.resolution=64", "data.outage_seconds=0.1", *overrides])
        self.reader, self.shard = Reader(self.config.data, self.config.listing.datasets), self.config.listing.shards[0]

    def refs(self):
        return {one.id: one.skipped or one.fields["image"] for one in self.reader.index(self.shard)}

    def file(self):
        (ref,) = self.refs().values()
        return self.reader.read_all([(self.shard, ref)])[0]

    def block(self):
        config = replace(self.config, settings=replace(self.config.settings, epochs=1))
        ((block,),) = sample_blocks(config, self.reader, None, Cursor(), 1, lambda: BlockSize(99))
        return block


def window(file, start=500):
    return decoding.render(file, (16, 16), fps=16, start=start, frames=9)


def tar_of(path, data):
    path.parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as tar:
        (member := tarfile.TarInfo("a.mp4")).size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return path


def test_content_tells_videos_from_stills_and_each_bad_file_has_its_reason(tmp_path):
    frames = [Image.fromarray(one) for one in moving_square(4)]
    for name, kind in (("moving.gif", "GIF"), ("moving.png", "PNG")):
        write(tmp_path / name, helpers.encoded(frames[0], kind, save_all=True, append_images=frames[1:], duration=100))
    files = {"misnamed.jpg": SHORT, "still.mp4": helpers.encoded(frames[0]), "one.gif": frames[0], "empty.mp4": b""}
    files |= {"cut.mp4": SHORT[:-300], "brief.mkv": encoded(moving_square(4), "mkv")}
    for name, content in files.items():
        write(tmp_path / name, content)
    data = Data(tmp_path, *CLIPS)
    samples = data.reader.samples(data.shard, data.reader.index(data.shard))
    found = {one.id: one.skipped or one.fields["image"].seconds for one in samples}
    assert "cut off" in found.pop("cut.mp4")
    assert found.pop("brief.mkv").endswith("data.frames: its 0.25 s are 4 of 5 frames at 16 a second")
    lengths = {"moving.gif": 0.4, "moving.png": 0.4, "misnamed.jpg": 0.75, "still.mp4": 0, "one.gif": 0}
    assert found == lengths | {"empty.mp4": "the file is empty"}


def test_stored_indexes_are_apart_and_spare_unchanged_videos_a_second_look(tmp_path):
    write(tmp_path / "data/a.gif", encoded(moving_square(12), "gif", fps=10))

    def seconds(*overrides):
        data = Data(tmp_path / "data", *overrides)
        stored = IndexCache(Location.parse(tmp_path / "index"), data.reader.sources)
        return stored.get(data.shard, data.reader.index)[0].fields["image"].seconds

    with counting(decoding, "probe") as probes:
        assert [seconds(), seconds(*CLIPS), seconds()] == [0, 1.2, 0]
        write(tmp_path / "data/a.txt", "a caption, which changes the shard")
        assert seconds(*CLIPS) == 1.2
    assert probes.call_count == 1


def test_without_pyav_stills_are_read_and_a_video_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    write(tmp_path / "a.gif", picture(0))
    assert Data(tmp_path, *CLIPS).refs()["a.gif"].width == 48
    write(tmp_path / "b.mp4", SHORT)
    with pytest.raises(JobError, match="'video' extra"):
        Data(tmp_path, *CLIPS).refs()


def test_a_window_on_s3_reads_little_and_an_outage_is_no_skip(long, s3, tmp_path):
    data = Data(s3.upload(write(tmp_path / "data/a.mp4", long).parent, "long"), *CLIPS)
    s3.control()
    file = data.file()
    assert np.array_equal(window(file), window(VideoFile.of(long)))
    counts = s3.control()
    assert counts["bytes"] < len(long) / 6
    assert counts["requests"] < 25
    for sound_reads in (1, 3):  # while FFmpeg opens it, and among its packets

        def read(offset, length, left=iter(range(sound_reads))):  # noqa: B008
            s3.control(status=503 if next(left, None) is None else None)
            return file.read(offset, length)

        with pytest.raises(Outage):
            window(replace(file, read=read))


def test_a_server_without_ranges_sends_a_video_once_and_a_stated_size_is_not_enough(long, web, tmp_path):
    write(web.folder / "a.mp4", long)
    data = Data(write(tmp_path / "t.csv", f"url,caption,width,height\n{web.url}/a.mp4,a,640,480\n"), *CLIPS)
    (ref,) = data.refs().values()
    assert (ref.width, ref.height, ref.seconds) == (64, 64, 60)
    web.seen.clear()
    assert np.array_equal(window(data.reader.read(data.shard, ref)), window(VideoFile.of(long)))
    assert len(web.seen) == 3  # its size, its first bytes, and all of it


def test_a_file_or_tar_that_changes_under_a_clip_gives_none(long, tmp_path):
    for path, error in (
        (write(tmp_path / "a/a.mp4", long), Unusable),
        (tar_of(tmp_path / "b/a.tar", long), DataChanged),
    ):
        file = Data(path.parent, *CLIPS).file()
        assert np.array_equal(window(file), window(VideoFile.of(long)))
        os.utime(path, (1, 1))
        with pytest.raises(error, match="changed"):
            window(file)


def test_a_shard_server_sends_only_the_ranges_of_a_clip(long, tmp_path):
    from orchestrator.stream import shard_servers

    write(tmp_path / "www/a.tar", tar_of(tmp_path / "a.tar", long).read_bytes())
    with helpers.web_server(tmp_path / "www") as web:
        server = Data(f"{web.url}/a.tar", *CLIPS)
        (ref,), sent = server.refs().values(), []

    def start(address, method, *arguments):
        (reply := Future()).set_result(getattr(server.reader, method)(*arguments))
        sent.append(len(reply.result()))
        if len(sent) == 3:
            (reply := Future()).set_exception(shard_servers._Lost())
        return reply

    reader = shard_servers.ClusterReader.__new__(shard_servers.ClusterReader)
    Reader.__init__(reader, server.config.data, server.config.listing.datasets)
    reader._servers = SimpleNamespace(locate=dict.fromkeys, start=start, finish=lambda _, reply: reply.result())
    (file,) = reader.read_all([(server.shard, ref)])
    assert np.array_equal(window(file), window(VideoFile.of(long)))
    assert 0 < sum(sent) < len(long) / 6


def test_the_cpu_is_free_while_a_clip_waits_for_the_network(web):
    write(web.folder / "a.mp4", SHORT)
    data = Data(write(web.folder / "t.csv", f"url,caption\n{web.url}/a.mp4,a\n"), *CLIPS)
    decoder, block, held = Decoder(data.config, data.reader, None), data.block(), []
    web.seen = SimpleNamespace(append=lambda _: held.append(decoder._cpu.locked()))

    def call(function, *arguments):
        held.clear()
        assert decoder._cpu.locked()
        return function(*arguments)

    (batch,) = (one.batch for one in decoder(block, call) if one.batch)
    assert batch.arrays["image"].shape == (1, 9, 64, 64, 3)
    assert held == [False]


def test_a_clips_key_has_its_start_its_frames_and_its_rate(tmp_path):
    write(tmp_path / "a.mp4", SHORT)
    data, faster = Data(tmp_path, *CLIPS), Data(tmp_path, *CLIPS, "data.fps=24")
    (spec,) = (one.spec for one in data.block() if one.spec)
    (draw,), bucket, (source,) = spec.draws, spec.bucket, data.reader.sources
    variants = [(source, draw, bucket), (source, draw._replace(start=draw.start + 1), bucket)]
    variants += [(source, draw, bucket._replace(frames=5)), (faster.reader.sources[0], draw, bucket)]
    assert len({latent_key(*one, data.config.stages) for one in variants}) == 4


def test_a_mask_beside_a_clip_is_a_still(tmp_path):
    for name, content in {"a.mp4": SHORT, "b.mp4": SHORT, "a.png": Image.new("L", (32, 32), 51)}.items():
        write(tmp_path / name, content)
    table = write(tmp_path / "t.csv", "path,caption,m\na.mp4,a,a.png\nb.mp4,b,a.mp4\n")
    rows = inspected(table, *CLIPS, "data.mask=m").values()
    assert [one.get("mask_mean") or one["skipped"] for one in rows] == [
        0.2,
        "mask image: it is a video, and not a still",
    ]
    assert all(
        "alpha channel is no mask" in one["skipped"] for one in inspected(table, *CLIPS, "data.mask=alpha").values()
    )
    rows = inspected(table, *CLIPS, "data.mask=alpha", "data.missing_masks=white").values()
    assert [one["mask_mean"] for one in rows] == [1, 1]


def test_without_frames_a_video_among_stills_is_skipped_with_the_remedy(tmp_path):
    write(tmp_path / "a.jpg", SHORT)
    write(tmp_path / "b.png", picture(0))
    assert Data(tmp_path).refs()["a.jpg"].endswith("set data.frames")


def test_an_isolated_decoder_tells_a_hang_and_a_crash_from_a_long_clip_and_slow_storage(tmp_path, monkeypatch):
    file, first = Data(write(tmp_path / "a.mp4", SHORT).parent, *CLIPS).file(), threading.Lock()

    def late(offset, length):
        time.sleep(1.1 * first.acquire(blocking=False))
        return file.read(offset, length)

    def away(offset, length):
        raise Outage("It is away.")

    with isolation.Isolated() as isolated:
        assert isolated(decoding.probe, file) == (32, 32, 0.75)
        monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 1)
        assert np.array_equal(isolated(slowly, replace(file, read=late)), window(file, 0))
        with pytest.raises(Unusable, match="hangs the video decoder"):
            isolated(hanging, file)
        monkeypatch.undo()
        with pytest.raises(Outage):
            isolated(decoding.probe, replace(file, read=away))


def test_inspect_and_a_shard_server_outlive_a_video_that_hangs_or_crashes_its_decoder(tmp_path, monkeypatch):
    from orchestrator.stream.shard_directory import ShardServer

    data = Data(tar_of(tmp_path / "a.tar.gz", SHORT), *CLIPS)
    monkeypatch.setattr("orchestrator.api.inspection.decode_images", crashing)
    reasons = [row["skipped"] for row in Inspection(data.config, isolates=True)]
    monkeypatch.setattr(decoding, "probe", hanging)
    monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 0.1)
    reasons += [row["skipped"] for row in Inspection(data.config, isolates=True)]
    reasons += [one.skipped for one in asyncio.run(ShardServer(data.config).index(data.shard, (), isolate=False))]
    assert reasons == ["it crashes the video decoder", *2 * ["it hangs the video decoder"]]
    assert isolation.REASONS.issuperset(reasons)
