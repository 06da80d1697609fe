"""Encoded bytes to the image that a viewer shows: upright, 8-bit sRGB, laid on white."""

import functools
import io
import math
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageCms, ImageFile, UnidentifiedImageError

from orchestrator.errors import Unusable, missing_extra
from orchestrator.sources.images import limits
from orchestrator.sources.images.resizing import resize

RENDERING = 2
"""Part of every cached latent's key. Raise it with any change to the pixels that `render` gives."""
BACKGROUND = (255, 255, 255)
NEEDS_HEIC = missing_extra("HEIC", "heic")
"""A reason to skip that stored indexes hold, and by which they know to try again."""
SUFFIXES = frozenset(
    f".{suffix}"
    for group in ("jpg jpeg jpe jfif mpo", "png apng webp gif bmp", "tif tiff avif heic heif", "jp2 ppm pgm pbm")
    for suffix in group.split()
)

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM", "HEIF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG\r\n", b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*")
_STRIP_PIXELS = 1 << 22
_ORIENTATION_TAG = 0x0112
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# For each orientation: whether the stored image's x and y axes run against the upright image's.
_REVERSED = {2: (1, 0), 3: (1, 1), 4: (0, 1), 6: (0, 1), 7: (1, 1), 8: (1, 0)}


class Damaged(Unusable):
    """An image that does not decode, perhaps because only its start was given."""


def looks_like_image(head: bytes) -> bool:
    return (
        head.startswith(_SIGNATURES)
        or (head[:4], head[8:12]) == (b"RIFF", b"WEBP")
        or (head[:2], head[6:10]) == (b"BM", bytes(4))
        or (head[4:8] == b"ftyp" and head[8:12] in (b"avif", b"avis", *_HEIC_BRANDS))
    )


def upright_size(data: bytes) -> tuple[int, int]:
    """(width, height) from the header. `data` may be just the start of the file."""
    with _open(data) as image:
        return image.size[::-1] if _orientation(image) >= 5 else image.size


def render(
    data: bytes,
    size: tuple[int, int],
    position: float = 0.5,
    flip: bool = False,
    like: tuple[int, int] | None = None,
    cut_for: tuple[int, int] | None = None,
    flatten: Callable[[Image.Image, bytes], Image.Image] | None = None,
) -> np.ndarray:
    """Scale the image to cover `size` (width, height) and cut that out, as (height, width, 3) uint8.

    `position` runs from 0, the left or top, to 1 along whichever side is too long. With `like`, the upright size
    of a paired image, the cut covers the same share of this image as it does of that one, when that is cut for the
    size `cut_for`. `flatten` gives the values to take in place of the colours that a viewer shows.
    """
    with _open(data) as image, limits.room_for(image, len(data)):
        orientation = _orientation(image)
        width, height = size[::-1] if orientation >= 5 else size
        scale = max(width / image.width, height / image.height)
        whole = image.size
        extent: tuple[float, float] = whole
        # A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size for a fraction of the work.
        if image.format in ("JPEG", "MPO"):
            reduced = image.draft(None, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
            extent = reduced[1][2:] if reduced else extent
        profile = None if flatten else image.info.get("icc_profile")
        result = flatten(image, data) if flatten else opaque(image, data, profile)
        frame = whole if like is None else like[::-1] if orientation >= 5 else like
        cut = cut_for or size
        shares = _cut(frame, cut[::-1] if orientation >= 5 else cut, position, _REVERSED.get(orientation, (0, 0)))
        left, top, right, bottom = (round(share * side, 6) for share, side in zip(shares, 2 * extent, strict=True))
        box = (left, top, min(right, result.width), min(bottom, result.height))
        result = resize(result, (width, height), box)
        # Turning and colour conversion come last, when the image is small.
        result = _in_srgb(result, None if image.has_transparency_data else profile)
        image.close()  # frees its pixels before another thread is given their room
    if orientation in _TRANSPOSES:
        result = result.transpose(_TRANSPOSES[orientation])
    return np.asarray(result.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else result)


def crop_corner(frame: tuple[int, int], size: tuple[int, int], position: float) -> tuple[int, int]:
    """Where the crop starts in the scaled frame. It is in whole pixels, so an image at scale 1 is not blurred."""
    scale = max(size[0] / frame[0], size[1] / frame[1])
    left, top = (int(max(0, frame[axis] * scale - size[axis]) * position + 1e-6) for axis in (0, 1))
    return left, top


def _cut(
    frame: tuple[int, int], size: tuple[int, int], position: float, reversed_axes: tuple[int, int]
) -> tuple[float, float, float, float]:
    """The crop's left, top, right and bottom, as shares of the frame's sides."""
    scale, corner = max(size[0] / frame[0], size[1] / frame[1]), crop_corner(frame, size, position)
    edges = []
    for side, wanted, before, backwards in zip(frame, size, corner, reversed_axes, strict=True):
        start = max(0, side * scale - wanted - before) if backwards else before
        edges.append((start / (side * scale), (start + wanted) / (side * scale)))
    (left, right), (top, bottom) = edges
    return left, top, right, bottom


@functools.cache
def _formats() -> tuple[str, ...]:
    # Pillow's own limit would refuse a 200-megapixel phone photo; `_open` applies ours.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or math.inf, limits.MAX_PIXELS)  # type: ignore[assignment]
    # glibc keeps freed blocks of up to 32 MB for their thread, so each thread would hold a whole image's memory.
    Image.core.set_block_size(64 << 20)
    warnings.filterwarnings("ignore", module=r"PIL\.")
    try:
        import pillow_heif

        pillow_heif.register_heif_opener()
    except ImportError:
        pass
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    if not data:
        raise Unusable("the file is empty")
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # other libraries switch this on, which pads cut-off files with grey
    try:
        limits.check_webp(data)
        with Image.open(io.BytesIO(data), formats=_formats()) as image:
            limits.check(image, len(data))
            yield image
    except Image.DecompressionBombError:
        raise Unusable(limits.TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
            raise Unusable(NEEDS_HEIC) from None
        raise Damaged("the image's header is damaged") if looks_like_image(data) else Unusable("not an image") from None
    except (Unusable, MemoryError):
        raise
    except Exception as error:  # decoders raise whatever the damaged bytes lead them to
        raise Damaged(f"the image is damaged or cut off ({error})") from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # The base method reads the header only; PNG's own decodes the whole file to look further.
        value = Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except (OSError, SyntaxError, ValueError, struct.error):
        return 1
    return value if isinstance(value, int) and value in _TRANSPOSES else 1


def opaque(image: Image.Image, data: bytes, profile: bytes | None) -> Image.Image:
    """The image in mode L, RGB or CMYK, with any transparency laid on the background."""
    if image.mode in ("L", "RGB", "CMYK") and not image.has_transparency_data:
        return image
    key = image.info.get("transparency")
    if image.format == "PNG" and key is not None and image.mode in ("L", "RGB") and data[24] != 8:
        # Pillow scales these pixels to 8 bits, but leaves their transparent colour at the file's depth.
        depth = data[24]
        scaled = [value >> 8 if depth == 16 else value * 255 // (2**depth - 1) for value in np.atleast_1d(key).tolist()]
        image.load()
        image.info["transparency"] = tuple(scaled) if image.mode == "RGB" else scaled[0]
    white = _white(image) if image.mode in ("I", "F") or image.mode.startswith("I;16") else None
    return by_strips(image, lambda strip: _flattened(_deep_grey(strip, white, key) if white else strip, profile))


def by_strips(image: Image.Image, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    flat = None
    for top, strip in _strips(image):
        strip = convert(strip)
        if strip.size == image.size:
            return strip
        flat = flat or Image.new(strip.mode, image.size)
        flat.paste(strip, (0, top))
    assert flat is not None
    return flat


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with its first row's number. Converting makes several copies, which of a whole image would be gigabytes."""
    rows = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, rows):
        yield top, image if rows >= image.height else image.crop((0, top, image.width, min(top + rows, image.height)))


def _flattened(image: Image.Image, profile: bytes | None) -> Image.Image:
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        flat = Image.new("RGB", image.size, BACKGROUND)
        flat.paste(_in_srgb(layer.convert("L" if image.mode[0] == "L" else "RGB"), profile), mask=layer)
        return flat
    if image.mode == "LAB":
        lab, srgb = ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB")
        return ImageCms.buildTransform(lab, srgb, "LAB", "RGB").apply(image)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert("L" if image.mode == "1" else "RGB")


def _white(image: Image.Image) -> float:
    """The value of white in an image of 16 or 32 bits."""
    most = np.nanmax([np.nanmax(np.asarray(strip)) for _, strip in _strips(image)])
    if image.mode == "F":
        return next((top for top in (1.0, 255.0) if most <= 1.5 * top), 65535.0)
    return 2.0**31 if most > 65535 else 65535.0


def _deep_grey(image: Image.Image, white: float, key: object) -> Image.Image:
    """Pillow's own conversion clips 16-bit and float values at 255, which turns most images white."""
    values = np.asarray(image)
    grey = np.nan_to_num(values.astype(np.float32) * np.float32(255 / white) + 0.5).clip(0, 255).astype(np.uint8)
    if isinstance(key, int):
        return Image.fromarray(np.dstack([grey, np.where(values == key, 0, 255).astype(np.uint8)]))
    return Image.fromarray(grey)


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    transform = _transform(profile, image.mode) if profile else None
    return transform.apply(image) if transform else image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if (source.profile.profile_description or "").startswith("sRGB IEC61966"):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):  # viewers ignore a damaged or unfitting profile too
        return None
