"""JPEG files to 512 px in one process, in images per CPU-second, against the usual loader."""

import io
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from benchmarks import usual
from benchmarks.harness import Figure
from orchestrator.sources.images import decoding
from testing import datasets_on_disk

SIDE, ROUNDS = 512, 7


def _entropy_only(file: Path) -> None:
    """At an eighth of the size, all that remains is the Huffman decoding, which no decoder on a CPU can skip."""
    with Image.open(file) as image:
        image.draft(None, (1, 1))
        image.load()


def _psnr(file: Path) -> float:
    whole, lossless = Image.open(file), io.BytesIO()
    ImageOps.exif_transpose(whole).convert("RGB").save(lossless, "TIFF", icc_profile=whole.info.get("icc_profile"))
    reduced, full = (decoding.render(data, (SIDE, SIDE)) for data in (file.read_bytes(), lossless.getvalue()))
    return 10 * math.log10(255**2 / np.square(reduced - full.astype(float)).mean())


def _figures(name: str, files: Sequence[Path]) -> Iterator[Figure]:
    ways: dict[str, Callable[[Path], object]] = {
        "ours": lambda file: decoding.render(file.read_bytes(), (SIDE, SIDE)),
        "bilinear": usual.Photos(files[0].parent, SIDE, None).pixels,
        "Lanczos": usual.Photos(files[0].parent, SIDE, None, Image.Resampling.LANCZOS).pixels,
        "floor": _entropy_only,
    }
    times: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(ROUNDS):
        for way, decode in ways.items():
            began = time.process_time()
            for file in files:
                decode(file)
            times[way].append(time.process_time() - began)
    rates = {way: len(files) / statistics.median(seconds) for way, seconds in times.items()}
    yield Figure(f"{name}, orchestrator", rates["ours"], "images/s")
    for way in ("bilinear", "Lanczos"):
        yield Figure(f"{name}, over the loader with {way} ({rates[way]:.0f}/s)", rates["ours"] / rates[way], "x", 4)
    yield Figure(f"{name}, Huffman decoding alone, over bilinear", rates["floor"] / rates["bilinear"], "x")
    yield Figure(f"{name}, lowest PSNR against a full decode", min(map(_psnr, files)), "dB", at_least=35)


def run(scratch: Path) -> Iterator[Figure]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a DataLoader's worker
    for name, count, size in (("3 megapixels", 16, (2000, 1500)), ("12 megapixels", 6, (4000, 3000))):
        folder = datasets_on_disk.folder(scratch / name, datasets_on_disk.photographs(count, [size]))
        yield from _figures(name, sorted(folder.glob("*.jpg")))
    if real := os.environ.get("ORCHESTRATOR_TEST_IMAGES"):
        found = [file for file in Path(real, "photos").rglob("*") if file.suffix.lower() in decoding.SUFFIXES]
        yield from _figures("Real photographs", sorted(found))
    torch.set_num_threads(threads)
