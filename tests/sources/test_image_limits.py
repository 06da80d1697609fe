"""Images that would take too much memory."""

import struct
import threading
import zlib
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from orchestrator import JobError
from orchestrator.errors import Unusable
from orchestrator.sources.images import decoding, limits
from testing.helpers import encoded, inspected, picture, write


def png(mode, width, height):
    data = encoded(Image.new(mode, (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def jpeg(side, **options):
    data = encoded(picture(0, (48, 40)), "JPEG", **options)
    return data.replace(struct.pack(">HH", 40, 48), struct.pack(">HH", side, side))


def tiff(mode, side, **options):
    data = encoded(Image.new(mode, (77, 77)), "TIFF", compression="tiff_lzw", **options)
    return data.replace(struct.pack("<HII", 3, 1, 77), struct.pack("<HII", 3, 1, side))


def webp(side):
    data = encoded(picture(0), "WEBP")
    return data[:26] + struct.pack("<HH", side, side) + data[30:]


TOO_LARGE = {
    "RGBA": png("RGBA", 17_000, 17_000),
    "RGB": png("RGB", 17_000, 17_000),
    "grey and alpha": png("LA", 12_000, 12_000),
    "palette": png("P", 17_000, 17_000),
    "a line": png("L", 1, 200_000_000),
    "progressive": jpeg(17_000, progressive=True, subsampling=0),
    "one strip": tiff("RGB", 13_000),
    "floats": tiff("F", 15_000),
    "WebP": webp(16_000),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_an_image_that_would_take_too_much_is_refused_from_its_header(name):
    for attempt in (decoding.upright_size, lambda data: decoding.render(data, (8, 8))):
        with pytest.raises(Unusable, match="limit of 1 GB of memory"):
            attempt(TOO_LARGE[name])


def test_as_large_an_image_passes_where_it_takes_less():
    for data in (jpeg(17_000), jpeg(17_000, progressive=True), png("L", 17_000, 17_000), png("I;16", 17_000, 17_000)):
        assert decoding.upright_size(data) == (17_000, 17_000)
    assert decoding.upright_size(png("RGB", 16_320, 12_240)) == (16_320, 12_240)


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"exif": b"Exif\0\0II*\0"}])
def test_each_kind_of_webp_tells_its_size_before_it_is_opened(options, monkeypatch):
    monkeypatch.setattr(limits, "MAX_DECODING_BYTES", 1000)
    with pytest.raises(Unusable, match="300 x 70"):
        limits.check_webp(encoded(picture(0, (300, 70)), "WEBP", **options))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "1", "I;16", "F", "LAB"])
def test_converting_in_strips_changes_no_pixel(mode, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (30, 20, 4), np.uint8)
    if mode in ("I;16", "F"):  # only the last strip shows which value is white
        values = noise[..., 0].astype(np.uint16) if mode == "I;16" else noise[..., 0] / np.float32(255)
        values[-1] *= 200
        image = Image.fromarray(values)
    else:
        image = (
            Image.frombytes(mode, (20, 30), noise.tobytes()) if mode == "LAB" else Image.fromarray(noise).convert(mode)
        )
    data = encoded(image, "TIFF" if mode in ("F", "LAB") else "PNG")
    whole = decoding.render(data, (20, 30))
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 150)
    assert whole.std() > 1 and (decoding.render(data, (20, 30)) == whole).all()


def test_threads_take_turns_at_images_that_do_not_fit_together():
    image, order = Image.new("L", (1, 1)), []

    def second():
        with limits.room_for(image, limits.MAX_DECODING_BYTES // 2):
            order.append("second")

    with limits.room_for(image, limits.MAX_DECODING_BYTES // 2):
        (thread := threading.Thread(target=second)).start()
        thread.join(0.05)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]


def test_a_lack_of_memory_names_the_image_and_skips_nothing(tmp_path):
    write(tmp_path / "a.png", picture(0))
    with (
        mock.patch.object(decoding, "resize", side_effect=MemoryError),
        pytest.raises(JobError, match=r"decode a\.png"),
    ):
        inspected(tmp_path)
    assert inspected(tmp_path)["a.png"]["skipped"] is None
