"""Antialiased bicubic resizing. Pillow's takes longer than decoding a JPEG, so a SIMD library does it where it can."""

from PIL import Image

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for Linux on ARM
    simd = None

_MOST_PIXELS = 32_000_000  # above this, Pillow's first, coarse reduction saves more, and needs no copy


def resize(image: Image.Image, size: tuple[int, int], box: tuple[float, float, float, float]) -> Image.Image:
    """The part of an image within `box`: its left, top, right and bottom."""
    if simd is None or image.mode != "RGB" or image.width * image.height > _MOST_PIXELS:
        return image.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=3)
    left, top, right, bottom = box
    crop = simd.CropBox(
        left, top, min(right - left, image.width - left - 1e-9), min(bottom - top, image.height - top - 1e-9)
    )
    options = simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.catmull_rom), False, crop)
    # Copies, since the library's way round them reads Pillow's private structures. Vectors want four bytes a pixel.
    source = simd.ImageData(*image.size, simd.PixelType.U8x4, image.tobytes("raw", "RGBX"))
    target = simd.ImageData(*size, simd.PixelType.U8x4)
    simd.Resizer().resize(source, target, options)
    return Image.frombytes("RGB", size, target.get_buffer(), "raw", "RGBX")
