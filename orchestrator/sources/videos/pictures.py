"""A decoded frame to the picture that a player shows: upright, with square pixels, in 8-bit RGB, laid on white."""

import struct
from fractions import Fraction
from typing import NamedTuple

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
        self._scaler, self._turn = VideoReformatter(), None

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        """(height, width, 3) uint8."""
        turn = self._turn = self._turn or Turn.of(frame)
        (width, height), shown = self._size, upright_size(self._video, frame, turn)
        scale = max(width / shown[0], height / shown[1])
        cover = max(width, round(shown[0] * scale)), max(height, round(shown[1] * scale))
        if cover[0] * cover[1] > max(limits.MAX_FRAME_PIXELS, 4 * width * height):
            raise Unusable("the video is too narrow for its bucket")
        is_hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
        pixels = self._scaled(frame, cover[::-1] if turn.transposed else cover, is_hdr)
        pixels = pixels.swapaxes(0, 1) if turn.transposed else pixels
        pixels = pixels[:: -1 if turn.upside_down else 1, :: -1 if turn.mirrored else 1]
        left, top = crop_corner(shown, self._size, self._position)
        pixels = pixels[top : top + height, left : left + width][:, :: -1 if self._flip else 1]
        if is_hdr:
            return hdr.tone_mapped(pixels, is_pq=frame.color_trc == ColorTrc.SMPTE2084)
        return _on_background(pixels) if pixels.shape[2] == 4 else pixels

    def _scaled(self, frame: av.VideoFrame, size: tuple[int, int], is_hdr: bool) -> np.ndarray:
        matrix, form = None, frame.format
        if frame.colorspace in _UNTAGGED and not form.is_rgb:
            is_hd = frame.width > _LARGEST_SD[0] or frame.height > _LARGEST_SD[1]
            matrix = Colorspace.BT2020 if is_hdr else Colorspace.ITU709 if is_hd else Colorspace.ITU601
        has_alpha = form.has_palette or any(one.is_alpha for one in form.components)
        target = "rgb48le" if is_hdr else "rgba" if has_alpha else "rgb24"
        if frame.interlaced_frame:
            frame = _top_field(frame)
        scaled = self._scaler.reformat(frame, *size, target, src_colorspace=matrix, interpolation=_SCALING, threads=1)
        return scaled.to_ndarray()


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


def _on_background(pixels: np.ndarray) -> np.ndarray:
    if (alpha := pixels[..., 3:]).min() == 255:
        return pixels[..., :3]
    alpha = alpha.astype(np.uint16)
    laid: np.ndarray = (pixels[..., :3] * alpha + np.array(BACKGROUND, np.uint16) * (255 - alpha) + 127) // 255
    return laid.astype(np.uint8)
