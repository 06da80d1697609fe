"""1080p H.264 to clips of 81 frames at 832 x 480: clips per CPU-second, the bytes read from S3, and peak memory."""

import io
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
from PIL import Image

from benchmarks.harness import Figure, apart
from orchestrator.api.inspection import config_for
from orchestrator.loading import allocator
from orchestrator.sources.images.decoding import crop_corner
from orchestrator.sources.images.resizing import resize
from orchestrator.sources.reader import Reader
from orchestrator.sources.videos import decoding
from testing import datasets_on_disk, s3, videos

SOURCE, RATE, SOURCE_FRAMES = (1920, 1080), 30, 153
SIZE, FPS, FRAMES = (832, 480), 16, 81
COVER = (853, 480)
TEN_MINUTES = 118  # repeats
ROUNDS = 5

Scale = Callable[[Image.Image], Image.Image]


def _footage() -> bytes:
    """5.1 s of a pan over a picture while a part of it moves otherwise, with grain and sound, at 6 Mbit/s.

    It has one keyframe, three B-frames in a row at the most, and CABAC, as x264's defaults give.
    """
    ((photograph, _),) = datasets_on_disk.photographs(1, [(2600, 1400)])
    picture, file = np.asarray(Image.open(io.BytesIO(photograph))), io.BytesIO()
    grain = np.random.default_rng(0).integers(0, 5, (2 * SOURCE[1], SOURCE[0], 1), np.uint8)
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "veryfast", "b": "6M"})
        stream.width, stream.height = SOURCE
        stream.codec_context.colorspace = 1  # BT.709
        sound = container.add_stream("aac", 48_000, layout="mono")
        for at in range(SOURCE_FRAMES):
            frame = picture[at : at + SOURCE[1], 3 * at : 3 * at + SOURCE[0]] + grain[7 * at :][: SOURCE[1]]
            frame[300:800, 1300 - 7 * at : 1900 - 7 * at] = picture[:500, :600]
            container.mux(
                stream.encode(
                    av.VideoFrame.from_ndarray(frame, "rgb24").reformat(format="yuv420p", dst_colorspace="itu709")
                )
            )
            noise = av.AudioFrame.from_ndarray(grain[at, :1600].T.astype(np.float32) / 9, "fltp", "mono")
            noise.rate, noise.pts = 48_000, 1600 * at
            container.mux(sound.encode(noise))
        container.mux([*stream.encode(), *sound.encode()])
    return file.getvalue()


def _repeated(footage: bytes, folder: Path, times: int, kind: str = "mp4", **options: str) -> Path:
    folder.mkdir()
    return Path(videos.remuxed(footage, str(folder / f"video.{kind}"), times, kind, **options))


def _indexed(path: str | Path) -> Callable[[int], np.ndarray]:
    """Gives the clip at a start, through the reader that a run has."""
    config = config_for(str(path), [f"data.frames={FRAMES}", "data.default_caption=a"])
    reader, (shard,) = Reader(config.data, config.listing.datasets), config.listing.shards
    ref = reader.index(shard)[0].fields["image"]
    return lambda start: decoding.render(reader.read(shard, ref), SIZE, fps=FPS, start=start, frames=FRAMES)


def _shown_at(start: int) -> list[int]:
    return [math.ceil((place + 0.5) * RATE / FPS) - 1 for place in range(start, start + FRAMES)]


def _usual(file: Path, start: int, scale: Scale | None, whole: bool = True) -> np.ndarray:
    """Each frame up to the clip's end is read as RGB, or without `whole` only the clip's. Those are resized.

    Without `scale`, swscale does both at once, with its defaults.
    """
    places, scaler = {at: place for place, at in enumerate(_shown_at(start))}, av.video.reformatter.VideoReformatter()
    clip, (left, _) = np.empty((FRAMES, SIZE[1], SIZE[0], 3), np.uint8), crop_corner(SOURCE, SIZE, 0.5)
    with av.open(str(file)) as container:
        container.streams.video[0].thread_count = 1
        for at, frame in zip(range(max(places) + 1), container.decode(video=0), strict=False):
            if whole or at in places:
                pixels = scaler.reformat(frame, *(SOURCE if scale else COVER), "rgb24", threads=1).to_ndarray()
            if at in places:
                pixels = np.asarray(scale(Image.fromarray(pixels))) if scale else pixels
                clip[places[at]] = pixels[:, left : left + SIZE[0]]
    return clip


def _speed(footage: bytes, scratch: Path) -> Iterator[Figure]:
    allocator.keep_freed_memory()  # as an actor does. Page faults would otherwise be up to a third of a baseline's time
    for name, times, start in (("A whole file of 5 s", 1, 0), ("The middle 5 s of 20 s", 4, 123)):
        file = _repeated(footage, scratch / f"speed-{times}", times)
        ways: dict[str, Callable[[int], np.ndarray]] = {
            "ours": _indexed(file.parent),
            "Pillow": partial(_usual, file, scale=lambda one: one.resize(COVER, Image.Resampling.BILINEAR)),
            "SIMD": (simd := partial(_usual, file, scale=lambda one: resize(one, COVER, (0, 0, *SOURCE)))),
            "chosen": partial(simd, whole=False),
            "swscale": partial(_usual, file, scale=None, whole=False),
        }
        seconds, clips = {way: list[float]() for way in ways}, {}
        for _ in range(ROUNDS):
            for way, decode in ways.items():
                began = time.process_time()
                clips[way] = decode(start)
                seconds[way].append(time.process_time() - began)
        rates = {way: 1 / statistics.median(own) for way, own in seconds.items()}
        yield Figure(f"{name}, orchestrator", rates["ours"], "clips/s")
        for way, what, target in (
            ("Pillow", "reading it as RGB and resizing with Pillow's bilinear", 1.5),
            ("SIMD", "reading it as RGB and resizing with SIMD", 1.5),
            ("chosen", "reading only the clip's frames as RGB and resizing with SIMD", None),
            ("swscale", "scaling only the clip's frames in FFmpeg, without seeking", None),
        ):
            yield Figure(f"{name}, over {what} ({rates[way]:.2f}/s)", rates["ours"] / rates[way], "x", target)
        errors = [
            np.square(one - other.astype(float)).mean() for one, other in zip(clips["ours"], clips["SIMD"], strict=True)
        ]
        yield Figure(f"{name}, lowest PSNR against the SIMD resize", 10 * math.log10(255**2 / max(errors)), "dB", 35)


def _bytes(footage: bytes, scratch: Path) -> Iterator[Figure]:
    kinds = {
        "MP4": ("mp4", {}),
        "Matroska": ("mkv", {}),
        "Fragmented MP4": ("mp4", {"movflags": "frag_keyframe+empty_moov"}),
    }
    start = round(60 * SOURCE_FRAMES / RATE * FPS) - 2  # just before a keyframe, which is the dearest
    with s3.server() as server:
        for name, (kind, options) in kinds.items():
            file = _repeated(footage, scratch / name, TEN_MINUTES, kind, **options)
            size, path = file.stat().st_size, server.upload(file.parent, "long")
            server.control()
            clip = _indexed(path)
            indexing = server.control()
            pixels = clip(start)
            window = server.control()
            assert np.array_equal(pixels, _indexed(file.parent)(start))
            server.client.delete_object(Bucket="bucket", Key=f"long/{file.name}")
            file.unlink()
            requests = f"{indexing['requests']} and {window['requests']} requests"
            share = 100 * (indexing["bytes"] + window["bytes"]) / size
            yield Figure(
                f"{name} of ten minutes ({size >> 20} MB), read for its index and a clip ({requests})",
                share,
                "%",
                at_most=5,
            )


def _peak_megabytes(folder: Path, start: int) -> float:
    _indexed(folder)(start)
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _memory(footage: bytes, scratch: Path) -> Iterator[Figure]:
    peaks = []
    for times in (12, 120):
        file = _repeated(footage, scratch / f"memory-{times}", times)
        peaks.append(apart(_peak_megabytes, file.parent, (times - 2) * FRAMES))
        file.unlink()
    yield Figure("Peak memory of a process that indexes a file of one minute and decodes a clip", peaks[0], "MB")
    yield Figure(f"With ten minutes ({peaks[1]:.0f} MB), over that", peaks[1] / peaks[0], "x", at_most=1.05)


def run(scratch: Path, part: str | None = None) -> Iterator[Figure]:
    footage = _footage()
    for name, figures in {"speed": _speed, "bytes": _bytes, "memory": _memory}.items():
        if part in (None, name):
            yield from figures(footage, scratch)
