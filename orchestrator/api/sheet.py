"""One labelled image, with a row for each picture that was asked for and a column for each step.

Any references have the first column. With a video among the pictures the sheet is a video, in which all play together.
"""

import functools
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress

from PIL import Image, ImageDraw, ImageFont, ImageOps

from orchestrator.errors import JobError
from orchestrator.logs import log
from orchestrator.models import mp4
from orchestrator.models.mp4 import Video
from orchestrator.models.sampling import Drawn, SampleRequest, grid, poster

MAX_SIDE, MAX_PIXELS = 16_000, 64_000_000
"""Browsers show such an image, and Pillow opens it without a warning."""
MAX_VIDEO_SIDE, MAX_VIDEO_PIXELS = 4096, 4096 * 2304
"""Of a frame. That is H.264's level 5.1, beyond which few players go."""
_LARGEST, _SMALLEST = 512, 128  # a picture's longer side on the sheet
_GAP = 6
_FONTS = ["DejaVuSans.ttf", "Arial.ttf", "arial.ttf", "LiberationSans-Regular.ttf", "NotoSansCJK-Regular.ttc"]
_FONTS += ["wqy-zenhei.ttc", "Arial Unicode.ttf", "msyh.ttc"]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class Sheet:
    """It keeps the pictures only at the size at which it shows them."""

    def __init__(self, requests: Sequence[SampleRequest], columns: int) -> None:
        """Refuses one that would be too large, before anything is drawn."""
        self._requests, self._columns = requests, dict[str, list[Drawn]]()
        self.is_video = any(request.is_video for request in requests)
        most_side, most_pixels = (MAX_VIDEO_SIDE, MAX_VIDEO_PIXELS) if self.is_video else (MAX_SIDE, MAX_PIXELS)
        has_references = any(request.references for request in requests)
        columns += has_references
        longest = max(max(request.size) for request in requests)
        for side in range(min(_LARGEST, max(_SMALLEST, longest)), _SMALLEST - 1, -1):
            self._lay_out(side)
            width, height = self._size(columns)
            if max(width, height) <= most_side and width * height <= most_pixels:
                if has_references:
                    title = "first frame" if requests[0].frames else "references"
                    self._columns[title] = list(map(_references_of, requests, self._cells))
                return
        raise JobError(
            f"A sheet of {len(requests):,} rows and {columns:,} columns would be over the limit of {most_side:,} px a "
            f"side or {most_pixels:,} pixels. Lower --count, give fewer prompts, or choose steps as in --step 500,1000."
        )

    def _lay_out(self, side: int) -> None:
        self._letter = 12 + side // 48
        self._line, self._margin = self._letter * 4 // 3, self._letter * 18
        sizes = {request.size for request in self._requests}
        shown = {size: tuple(max(1, one * side // max(size)) for one in size) for size in sizes}
        self._cells = [(shown[one.size][0], shown[one.size][1]) for one in self._requests]
        self._cells = [mp4.even(*cell) for cell in self._cells] if self.is_video else self._cells
        self._width = max(8 * self._letter, *(width for width, _ in self._cells)) + _GAP
        self._heights = [max(height, 6 * self._line) + _GAP for _, height in self._cells]

    def _size(self, columns: int) -> tuple[int, int]:
        return self._margin + columns * self._width, 2 * self._line + sum(self._heights)

    def add(self, title: str, pictures: Sequence[Drawn]) -> None:
        self._columns[title] = [_resized(one, cell) for one, cell in zip(pictures, self._cells, strict=True)]

    def video(self) -> bytes:
        """As long as the longest. A shorter one stays at its last frame."""
        sheet = self.image()
        sheet = sheet.crop((0, 0, *mp4.even(*sheet.size)))  # at most a pixel of the gap
        videos = {place: one for place, one in self._placed() if isinstance(one, Video)}
        playing = {place: mp4.decoded(one.content) for place, one in videos.items()}
        longest = max(videos.values(), key=lambda one: one.frames)

        def frames() -> Iterator[Image.Image]:
            for _ in range(longest.frames):
                for place, own in playing.items():
                    if frame := next(own, None):
                        sheet.paste(frame, place)
                yield sheet

        return mp4.encoded(frames(), longest.frames, longest.fps)

    def _placed(self) -> Iterator[tuple[tuple[int, int], Drawn]]:
        """Each picture, after its left and top."""
        tops = list(itertools.accumulate(self._heights, initial=2 * self._line))
        for column, pictures in enumerate(self._columns.values()):
            for top, picture in zip(tops, pictures, strict=False):
                yield (self._margin + column * self._width, top), picture

    def image(self) -> Image.Image:
        sheet = Image.new("RGB", self._size(len(self._columns)), "white")
        draw, lefts = ImageDraw.Draw(sheet), range(self._margin, sheet.width, self._width)
        for left, title in zip(lefts, self._columns, strict=True):
            draw.text((left, self._line // 2), title, "black", _font_for(title, self._letter))
        top = 2 * self._line
        for request, height in zip(self._requests, self._heights, strict=True):
            for number, (text, font, colour) in enumerate(self._label(request, height // self._line)):
                draw.text((_GAP, top + number * self._line), text, colour, font)
            top += height
        for place, picture in self._placed():
            sheet.paste(poster(picture), place)
        if any(_missing(_font_for(text, self._letter), text) for text in {one.prompt for one in self._requests}):
            log.info("The sheet shows boxes for letters that no installed font has. For CJK, install Noto Sans CJK.")
        return sheet

    def _label(self, request: SampleRequest, lines: int) -> list[tuple[str, Font, str]]:
        strength = f", LoRA {request.lora_strength:g}" if request.lora_strength != 1 else ""
        notes = [f"not: {request.guidance.negative_prompt}"] if request.guidance.negative_prompt else []
        frames = f"x{request.frames}" if request.is_video else ""
        notes += [f"seed {request.seed}", f"{request.size[0]}x{request.size[1]}{frames}{strength}"]
        below = [line for note in notes for line in self._wrapped(note, 1 + (lines > 9), "#555")]
        return self._wrapped(request.prompt, lines - len(below), "black") + below

    def _wrapped(self, text: str, lines: int, colour: str) -> list[tuple[str, Font, str]]:
        """Letters differ in width, so each line takes as many as fit."""
        text, room, found = " ".join(text[:4000].split()), self._margin - 2 * _GAP, list[str]()
        font = _font_for(text, self._letter)
        while text and len(found) < lines:
            is_last = len(found) == lines - 1
            for length in range(min(len(text), 80), 0, -1):
                line = text[:length] if is_last else textwrap.wrap(text[: length + 1], length)[0]
                shown = f"{line}..." if is_last and line != text else line
                if font.getlength(shown) <= room:
                    break
            found.append(shown)
            text = text[len(line) :].lstrip()
        return [(line, font, colour) for line in found]


def _resized(drawn: Drawn, cell: tuple[int, int]) -> Drawn:
    still = poster(drawn)
    still = still.resize(cell, Image.Resampling.NEAREST if cell[0] > still.width else Image.Resampling.LANCZOS)
    if not isinstance(drawn, Video):
        return still
    content = mp4.encoded(mp4.decoded(drawn.content, cell), drawn.frames, drawn.fps)
    return drawn._replace(content=content, stills=(still,))


def _references_of(request: SampleRequest, cell: tuple[int, int]) -> Image.Image:
    """Row by row in their order, within the room of one picture."""
    if not (images := request.reference_images):
        return Image.new("RGB", cell, "white")
    return ImageOps.contain(grid(images, math.ceil(math.sqrt(len(images)))), cell)


@functools.cache
def _fonts(size: int) -> list[Font]:
    """Those that are installed, and then Pillow's own, which has only Latin letters."""
    found = list[Font]()
    for name in _FONTS:
        with suppress(OSError):
            found.append(ImageFont.truetype(name, size))
    return [*found, ImageFont.load_default(size)]


def _font_for(text: str, size: int) -> Font:
    return min(_fonts(size), key=lambda font: _missing(font, text))


def _missing(font: Font, text: str) -> int:
    """A font draws one and the same box for all letters that it lacks."""
    box = bytes(font.getmask("\uffff"))
    return sum(bytes(font.getmask(one)) == box for one in set(text) if not (one.isascii() or one.isspace()))
