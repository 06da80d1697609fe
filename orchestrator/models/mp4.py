"""Sample videos as MP4 files that browsers play: H.264 in yuv420p, tagged BT.709, with the index before the frames."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from importlib.util import find_spec
from typing import NamedTuple

from PIL import Image

STILLS = 5
_FINE, _DRAFT = {"crf": "17"}, {"crf": "22", "preset": "veryfast"}
_REPEATABLE = {"x264-params": "cpu-independent=1"}  # with AVX-512, equal frames would otherwise give different files
_BT709 = 1
_THREADS = 4  # x264's output depends on their number, so it does not follow the machine
_INDEX_BYTES, _INDEX_BYTES_A_FRAME = 1536, 32


class Video(NamedTuple):
    content: bytes
    """The file."""
    frames: int
    fps: float
    stills: tuple[Image.Image, ...]
    """Evenly spaced from the first frame to the last, as they were before encoding."""

    @classmethod
    def of(cls, frames: Sequence[Image.Image], fps: float, notes: Mapping[str, object]) -> "Video":
        places = dict.fromkeys(round(at * (len(frames) - 1) / (STILLS - 1)) for at in range(STILLS))
        return cls(encoded(frames, len(frames), fps, notes), len(frames), fps, tuple(frames[at] for at in places))

    @property
    def poster(self) -> Image.Image:
        """The middle frame, since the first may be given, and would then be the same at every step."""
        return self.stills[len(self.stills) // 2]


def is_available() -> bool:
    return find_spec("av") is not None


def encoded(
    frames: Iterable[Image.Image],
    count: int,
    fps: float,
    notes: Mapping[str, object] | None = None,
    draft: bool = False,
) -> bytes:
    """Of at most `count` frames with even sides, taken one at a time. The notes are its comment, as JSON.

    A `draft` is smaller, and made sooner.
    """
    import av

    comment = json.dumps({key: one for key, one in notes.items() if one is not None}) if notes else ""
    # `faststart` would reopen the file by its name. Room for the index has the same effect, and needs no disk.
    room = _INDEX_BYTES + _INDEX_BYTES_A_FRAME * count + len(comment)
    with av.open(file := io.BytesIO(), "w", format="mp4", options={"moov_size": str(room)}) as container:
        container.metadata.update({"comment": comment} if comment else {})
        stream = container.add_stream(
            "libx264", Fraction(fps).limit_denominator(1001), (_DRAFT if draft else _FINE) | _REPEATABLE
        )
        codec = stream.codec_context
        codec.pix_fmt, codec.thread_type, codec.thread_count = "yuv420p", "FRAME", _THREADS
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = av.video.reformatter.ColorRange.MPEG
        for image in frames:
            if not codec.is_open:
                codec.width, codec.height = image.size
            frame = av.VideoFrame.from_image(image)
            container.mux(
                stream.encode(frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"))
            )
        container.mux(stream.encode())
    return file.getvalue()


def decoded(content: bytes, size: tuple[int, int] | None = None) -> Iterator[Image.Image]:
    """The frames of a file that `encoded` made, one at a time, and at another width and height if one is given."""
    import av

    with av.open(io.BytesIO(content), "r", format="mp4") as container:
        container.streams.video[0].thread_count = 1  # a sheet reads all its cells at once
        for frame in container.decode(video=0):
            width, height = size or (frame.width, frame.height)
            if width > frame.width:
                yield frame.to_image().resize((width, height), Image.Resampling.NEAREST)
            else:
                yield frame.to_image(width=width, height=height, interpolation="BICUBIC")


def even(width: float, height: float) -> tuple[int, int]:
    """The nearest size below that yuv420p takes."""
    return max(2, int(width) // 2 * 2), max(2, int(height) // 2 * 2)
