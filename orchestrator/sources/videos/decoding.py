"""A video's size and length, and its clips as pixels."""

import io
import threading
from typing import NamedTuple

import numpy as np
from PIL import Image

from orchestrator.errors import JobError, missing_extra
from orchestrator.sources.videos import animation_demuxer, limits, looks_like_video
from orchestrator.sources.videos.files import Buffered, VideoFile

RENDERING = 1
"""Part of every cached clip's key. Raise it with any change to the pixels that `render` gives."""
PROBING = 1
"""Part of the name of every stored index with videos. Raise it with any change to what `probe` gives."""
_probing = threading.Semaphore(4)  # an index has 64 threads, and a decoder of 4K takes 50 MB


class Header(NamedTuple):
    width: int
    """Upright, as a player shows it."""
    height: int
    seconds: float


def may_be_video(head: bytes) -> bool:
    """By a file's first bytes. A PNG says before its pixels whether it is animated, and a GIF does not."""
    kind = animation_demuxer(head)
    return looks_like_video(head) or kind == "gif" or (kind == "apng" and b"acTL" in head.partition(b"IDAT")[0])


def probe(file: VideoFile, head: bytes = b"") -> Header | None:
    """None for a GIF or PNG of one frame. `head` is as much of its start as has been read."""
    head = head or file.read(0, 256)
    if animation_demuxer(head) and not _is_animated(Buffered(file, head)):
        return None
    _need_pyav()
    from orchestrator.sources.videos import container, pictures, resampling

    with container.opened(file, head) as video:
        end = video.stated_end()
        limits.check_length(seconds := video.seconds(video.found_end() if end is None or end <= video.origin else end))
        with _probing:  # only a frame has the rotation, and it shows that the codec works
            frame = resampling.first_frame(video)
        return Header(*pictures.upright_size(video, frame, pictures.Turn.of(frame)), seconds)


def render(
    file: VideoFile,
    size: tuple[int, int],
    position: float = 0.5,
    flip: bool = False,
    *,
    fps: float,
    start: int = 0,
    frames: int = 1,
) -> np.ndarray:
    """(frames, height, width, 3) uint8, from the frame `start` of the video as resampled to `fps`.

    Each is scaled to cover `size` and cut at `position`, as a still is.
    """
    limits.check_clip(size, frames)
    _need_pyav()
    from orchestrator.sources.videos import container, pictures, resampling

    clip, filled = np.empty((frames, size[1], size[0], 3), np.uint8), 0
    with container.opened(file) as video:
        painter = pictures.Painter(video, size, position, flip)
        for frame, places in resampling.frames_of(video, start, frames, fps):
            painter.paint(frame, clip[filled])
            clip[filled + 1 : filled + places] = clip[filled]
            filled += places
    file.check_unchanged()
    return clip


def _is_animated(file: Buffered) -> bool:
    """Pillow tells without decoding. What it cannot open is left to the reading of stills, which has the reasons."""
    try:
        with Image.open(io.BufferedReader(file), formats=["GIF", "PNG"]) as image:
            return bool(getattr(image, "is_animated", False))
    except Exception:
        return False
    finally:
        file.check()


def _need_pyav() -> None:
    try:
        import av  # noqa: F401
    except ImportError:
        raise JobError(f"{missing_extra('Reading videos', 'video')}, on every node.") from None
