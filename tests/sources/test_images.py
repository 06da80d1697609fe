"""Image files, however they were saved, become the image that a viewer shows."""

import io
import json
import math
import platform
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageFile, ImageOps

from orchestrator.errors import Unusable
from orchestrator.sources.images import decoding, resizing
from testing import datasets_on_disk
from testing.helpers import difference, encoded, inspected, picture, real_images, report, write

pillow_heif.register_heif_opener()
UPRIGHT = picture(1, (96, 48))
# What a camera stores so that each orientation shows the upright image.
STORED = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_rotated_photos_are_upright_before_they_are_cut(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = UPRIGHT.transpose(STORED[orientation]) if orientation > 1 else UPRIGHT
    data = encoded(stored, format, exif=exif.tobytes(), **{} if format == "TIFF" else {"quality": 95})
    assert decoding.upright_size(data) == (96, 48)
    assert difference(decoding.render(data, (48, 48), position=0), UPRIGHT.crop((0, 0, 48, 48))) < 4
    assert difference(decoding.render(data, (96, 24), 1, flip=True), ImageOps.mirror(UPRIGHT.crop((0, 24, 96, 48)))) < 4


def test_an_image_of_the_buckets_scale_is_cut_without_blur():
    noise = np.random.default_rng(0).integers(0, 256, (32, 45, 3), dtype=np.uint8)
    assert (decoding.render(encoded(Image.fromarray(noise)), (32, 32)) == noise[:, 6:38]).all()


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "WEBP")]
)
def test_transparency_is_laid_on_white_before_resizing(mode, format):
    # Every other column is transparent black, which would darken its neighbours if it were resized first.
    if mode == "P":
        image = Image.fromarray(np.tile(np.array([0, 1], np.uint8), (64, 32)))
        image.putpalette([0, 0, 0, 101, 101, 101])
        data = encoded(image, format, transparency=0)
    else:
        pixels = np.tile(np.array([[0, 0, 0, 0], [101, 101, 101, 255]], np.uint8), (64, 32, 1))
        data = encoded(Image.fromarray(pixels).convert(mode), format, lossless=True)
    assert difference(decoding.render(data, (16, 16))[:, 2:-2], (255 + 101) / 2) < 1


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_keeps_its_tones(format):
    ramp = np.tile(np.arange(0, 65536, 2048, dtype=np.uint16), (32, 1))
    assert difference(decoding.render(encoded(Image.fromarray(ramp), format), (32, 32))[..., 1], ramp / 257) < 1


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "TIFF", (0, 255, 255)),
        (Image.new("1", (8, 8), 1), "PNG", (255, 255, 255)),
        (Image.new("L", (8, 8), 90), "JPEG", (90, 90, 90)),
        (Image.new("F", (8, 8), 0.5), "TIFF", (128, 128, 128)),
        (Image.new("RGB", (8, 8), (1, 2, 3)), "BMP", (1, 2, 3)),
    ],
)
def test_other_modes(image, format, expected):
    assert difference(decoding.render(encoded(image, format), (8, 8)), expected) < 2


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_an_embedded_profile_is_converted_to_srgb(mode):
    # sRGB with its red and green primaries swapped: what the file calls red, a viewer shows as green.
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")
    red = Image.new(mode, (8, 8), "red")
    assert difference(decoding.render(encoded(red, icc_profile=swapped), (8, 8)), (0, 255, 0)) < 2
    assert difference(decoding.render(encoded(red, icc_profile=b"damaged"), (8, 8)), (255, 0, 0)) == 0


@pytest.mark.parametrize("format", ["GIF", "WEBP", "MPO", "TIFF", "AVIF", "PNG"])
def test_the_first_frame_is_used_whatever_the_file_is_called(tmp_path, format):
    first, second = Image.new("RGB", (32, 32), "red"), Image.new("RGB", (32, 32), "blue")
    data = encoded(first, format, save_all=True, append_images=[second])
    for name in ("a.jpg", "b.download", "c"):
        write(tmp_path / "data" / name, data)
    rows = inspected(tmp_path / "data", preview=tmp_path / "preview")
    assert [difference(Image.open(row["preview"]), first) < 3 for row in rows.values()] == [True] * 3


def test_heic_without_its_extra_names_the_extra(monkeypatch):
    data = encoded(UPRIGHT, "HEIF")
    monkeypatch.setattr(decoding, "_formats", lambda: ("JPEG", "PNG"))
    with pytest.raises(Unusable, match=r"'heic' extra: run pip install"):
        decoding.upright_size(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_cut_off_file_is_never_padded(format, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encoded(picture(0, (256, 256)), format)
    with pytest.raises(Unusable, match=r"damaged|cut off"):
        decoding.render(data[: len(data) * 2 // 3], (16, 16))


def test_a_huge_image_is_refused_from_its_header():
    data = encoded(Image.new("1", (1, 1)))
    for side in (18_000, 100_000):
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        with pytest.raises(Unusable, match="limit of 300 megapixels"):
            decoding.upright_size(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_a_200_megapixel_photo_trains():
    data = encoded(Image.new("L", (16320, 12240), 77), "JPEG")
    assert difference(decoding.render(data, (576, 448)), 77) < 1


def test_a_header_behind_large_metadata_is_found(tmp_path):
    write(tmp_path / "a.jpg", encoded(UPRIGHT, "JPEG", icc_profile=bytes(200_000)))
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (700, 800, 3), dtype=np.uint8))
    for format in ("WEBP", "TIFF", "AVIF", "HEIF"):
        write(
            tmp_path / f"b.{format}", encoded(noise, format, **{"compression": "tiff_lzw"} if format == "TIFF" else {})
        )
    assert [(row["width"], row["skipped"]) for row in inspected(tmp_path).values()] == [(96, None)] + [(800, None)] * 4


def test_tiny_images_and_panoramas_train_and_are_counted(tmp_path):
    write(tmp_path / "dot.png", Image.new("RGB", (1, 1), "red"))
    write(tmp_path / "strip.png", picture(0, (20_000, 2)))
    write(tmp_path / "usual.jpg", encoded(picture(0, (600, 600)), "JPEG"))
    text = report(tmp_path)
    assert "3 usable" in text and "Upscaled: 2 (dot.png, strip.png)" in text and "30%: 1 (strip.png)" in text


def psnr_of_reduced_decoding(data):
    whole = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    full = decoding.render(encoded(whole, "BMP"), (512, 512))
    return 10 * math.log10(255**2 / np.square(decoding.render(data, (512, 512)) - full.astype(float)).mean())


def test_reduced_size_decoding_is_used_and_stays_close():
    ((data, _),) = datasets_on_disk.photographs(1, [(2100, 1575)])
    assert 35 < psnr_of_reduced_decoding(data) < 60


@pytest.mark.skipif(resizing.simd is None, reason="this platform resizes with Pillow")
@pytest.mark.parametrize("seed", range(12))
def test_simd_resizing_gives_what_pillow_does(seed, monkeypatch):
    chance = np.random.default_rng(seed)
    width, height, *size = (int(side) for side in chance.integers(1, 400, 4))
    noise = chance.integers(64, 192, (height, width, 3), dtype=np.uint8)
    data, cut = encoded(Image.fromarray(noise)), (tuple(size), chance.choice([0, 0.3, 1]))
    fast, same = decoding.render(data, *cut), decoding.render(data, (width, height))
    monkeypatch.setattr(resizing, "simd", None)
    assert (same == noise).all() and difference(fast, decoding.render(data, *cut)) < 1


def test_real_photographs():
    files = [file for file in real_images("photos").rglob("*") if file.suffix.lower() in decoding.SUFFIXES]
    assert len(files) >= 12
    for file in files:
        if "icc_profile" not in Image.open(file).info:  # the BMP of the reference carries none
            assert psnr_of_reduced_decoding(file.read_bytes()) > 35, file.name


def test_real_rotated_photographs(tmp_path):
    rows = inspected(real_images("exif-orientation"), "data.resolution=256", preview=tmp_path)
    previews = [Image.open(row["preview"]) for row in rows.values()]
    assert len(rows) == 9 and {(row["width"], row["height"]) for row in rows.values()} == {(1800, 1200)}
    assert max(difference(one, previews[1]) for one in previews) < 10


def test_the_png_suite():
    folder, compared = real_images("pngsuite"), 0
    for reference in sorted((folder / "rgba8").glob("*.json")):
        data = (folder / "png" / reference.with_suffix(".png").name).read_bytes()
        width, height = decoding.upright_size(data)
        rgba = np.array(json.loads(reference.read_text()), float).reshape(height, width, 4)
        on_white = rgba[..., :3] * rgba[..., 3:] / 255 + 255 - rgba[..., 3:]
        assert np.abs(decoding.render(data, (width, height)) - on_white).max() <= 2, reference.name
        compared += 1
    assert compared > 50


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc's allocator")
def test_a_decoder_that_keeps_freed_memory_needs_no_new_pages(tmp_path):
    Image.effect_noise((2000, 1500), 40).convert("RGB").save(tmp_path / "a.jpg")
    script = """
import resource, sys
from orchestrator.loading import allocator
from orchestrator.sources.images import decoding
allocator.keep_freed_memory()
data = open(sys.argv[1], "rb").read()
for _ in range(4):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    decoding.render(data, (512, 512))
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.jpg"])) < 100
