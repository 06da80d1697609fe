"""A decoded frame to the picture that a player shows: upright, with square pixels, in 8-bit RGB, laid on white."""

import struct
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import Colorspace, ColorTrc, Interpolation, VideoReformatter

from orchestrator.errors import Unusable
from orchestrator.sources.images.decoding import BACKGROUND, crop_corner
from orchestrator.sources.videos import hdr, limits
from orchestrator.sources.videos.container import Video

# Without the last two, swscale rounds down and gives each two pixels one colour.
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_UNTAGGED = (2, 3)  # AVCOL_SPC_UNSPECIFIED and AVCOL_SPC_RESERVED
_CONSTANT_LUMINANCE = 10  # swscale refuses it, and players take it for the usual BT.2020
_UNCONVERTED = {8: "YCgCo", 11: "SMPTE 2085", 12: "chroma-derived", 13: "chroma-derived", 14: "ICtCp"}
_LARGEST_SD = (1279, 576)
_WIDEST_PIXEL = 8


class Turn(NamedTuple):
    """From the stored picture to the upright one, in this order."""

    transposed: bool = False
    mirrored: bool = False
    upside_down: bool = False

    @staticmethod
    def of(frame: av.VideoFrame) -> "Turn":
        """The nearest to its display matrix, which takes (x, y) to (ax + cy, bx + dy)."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return Turn()
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        return Turn(True, c < 0, b < 0) if abs(b) + abs(c) > abs(a) + abs(d) else Turn(False, a < 0, d < 0)

    def apply(self, plane: np.ndarray) -> np.ndarray:
        return (plane.T if self.transposed else plane)[:: -1 if self.upside_down else 1, :: -1 if self.mirrored else 1]


def upright_size(video: Video, frame: av.VideoFrame, turn: Turn) -> tuple[int, int]:
    """The stored height stays, and the width follows the pixels' shape."""
    limits.check_frame(frame.width, frame.height)
    aspect = video.stream.sample_aspect_ratio or video.decoder.sample_aspect_ratio or Fraction(1)
    if not 1 / _WIDEST_PIXEL <= aspect <= _WIDEST_PIXEL:  # no camera's, and players pass over it too
        aspect = Fraction(1)
    size = max(1, round(frame.width * aspect)), frame.height
    return size[::-1] if turn.transposed else size


class Painter:
    """For the frames of one clip. Each is scaled to cover `size`, so a change of shape distorts nothing."""

    def __init__(self, video: Video, size: tuple[int, int], position: float, flip: bool) -> None:
        self._video, self._size, self._position, self._flip = video, size, position, flip
        self._scaler = VideoReformatter()
        self._turn: Turn | None = None

    def paint(self, frame: av.VideoFrame, picture: np.ndarray) -> None:
        """Into (height, width, 3) uint8."""
        turn = self._turn = self._turn or Turn.of(frame)
        (width, height), shown = self._size, upright_size(self._video, frame, turn)
        scale = max(width / shown[0], height / shown[1])
        cover = max(width, round(shown[0] * scale)), max(height, round(shown[1] * scale))
        if cover[0] * cover[1] > max(limits.MAX_FRAME_PIXELS, 4 * width * height):
            raise Unusable("the video is too narrow for its bucket")
        is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
        planes = self._scaled(frame, cover[::-1] if turn.transposed else cover, is_hdr)
        left, top = crop_corner(shown, self._size, self._position)
        planes = [turn.apply(one)[top : top + height, left : left + width] for one in planes]
        planes = [one[:, ::-1] for one in planes] if self._flip else planes
        if is_hdr:
            planes = hdr.tone_mapped(planes, is_pq=frame.color_trc == ColorTrc.SMPTE2084)
        for channel, plane in enumerate(_on_background(planes) if len(planes) == 4 else planes):
            picture[..., channel] = plane

    def _scaled(self, frame: av.VideoFrame, size: tuple[int, int], is_hdr: bool) -> list[np.ndarray]:
        """Red, green, blue and any alpha. swscale makes planes in half the time that it takes to make pixels."""
        matrix, form = None, frame.format
        if frame.colorspace in _UNTAGGED and not form.is_rgb:
            is_hd = frame.width > _LARGEST_SD[0] or frame.height > _LARGEST_SD[1]
            matrix = Colorspace.BT2020 if is_hdr else Colorspace.ITU709 if is_hd else Colorspace.ITU601
        elif frame.colorspace == _CONSTANT_LUMINANCE:
            matrix = Colorspace.BT2020
        elif (name := _UNCONVERTED.get(frame.colorspace)) and not form.is_rgb:
            raise Unusable(f"the video's colour matrix, {name}, is not read. Convert it to BT.709")
        has_alpha = form.has_palette or any(one.is_alpha for one in form.components)
        target = "gbrp16le" if is_hdr else "gbrap" if has_alpha else "gbrp"
        if frame.interlaced_frame:
            frame = _top_field(frame)
        scaled = self._scaler.reformat(frame, *size, target, src_colorspace=matrix, interpolation=_SCALING, threads=1)
        planes: Sequence[Any] = scaled.planes
        kind = "<u2" if is_hdr else "u1"
        green, blue, red, *alpha = (np.frombuffer(one, kind).reshape(size[1], -1)[:, : size[0]] for one in planes)
        return [red, green, blue, *alpha]


def _top_field(frame: av.VideoFrame) -> av.VideoFrame:
    """The other is of another moment, and would show as a comb on whatever moves."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 25))
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.push(frame)
    field = graph.pull()
    assert isinstance(field, av.VideoFrame)
    field.colorspace, field.color_range = frame.colorspace, frame.color_range
    return field


def _on_background(planes: list[np.ndarray]) -> list[np.ndarray]:
    *colours, alpha = planes
    if alpha.min() == 255:
        return colours
    alpha = alpha.astype(np.uint16)
    return [(one * alpha + back * (255 - alpha) + 127) // 255 for one, back in zip(colours, BACKGROUND, strict=True)]
