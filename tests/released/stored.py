"""The fixtures, and how to compare with them."""

import json
import shutil
import struct
import tarfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

HERE = Path(__file__).parent
ARCHIVE = HERE / "files.tar.xz"
# Listings and cache keys hold absolute paths and modification times, so the files work in this one place only.
ROOT = Path("/tmp/orchestrator-released")


@contextmanager
def empty_root():
    """Other processes, of any checkout, wait for their turn."""
    with FileLock(f"{ROOT}.lock", timeout=900, mode=0o666):
        shutil.rmtree(ROOT, ignore_errors=True)
        ROOT.mkdir(mode=0o700)
        try:
            yield
        finally:
            shutil.rmtree(ROOT)


@contextmanager
def unpacked():
    with empty_root():
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(ROOT, filter="data")
        yield


def expected(name):
    return json.loads((HERE / f"{name}.json").read_text())


def assert_matches(found, wanted, where="", rel=1e-3, abs=1e-5):
    """Mappings may have gained keys, and floats agree within rounding. All else is equal."""
    if isinstance(wanted, dict):
        assert isinstance(found, dict), where
        for key, one in wanted.items():
            assert key in found, f"{where}/{key} is gone"
            assert_matches(found[key], one, f"{where}/{key}", rel, abs)
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), f"{where}: {found} was {wanted}"
        for at, (new, old) in enumerate(zip(found, wanted, strict=True)):
            assert_matches(new, old, f"{where}/{at}", rel, abs)
    elif isinstance(wanted, float):
        assert found == pytest.approx(wanted, rel=rel, abs=abs), f"{where}: {found} was {wanted}"
    else:
        assert found == wanted, f"{where}: {found!r} was {wanted!r}"


def stamps(folder):
    """Each file's modification time."""
    return {str(file.relative_to(folder)): file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file()}


def cache_entries(folder):
    """For each namespace, each key's tensors: their names, types and shapes."""
    found = {}
    for file in folder.glob("*/*/*.segment"):
        content, offset = file.read_bytes(), 0
        mark, version, _ = struct.unpack("<8sII", content[-16:])
        assert (mark, version) == (b"ORCHSEG\0", 1)
        table = content[-16 - 24 * int(file.stem.rpartition("-")[2]) : -16]
        for key, length, _ in struct.iter_unpack("<16sII", table):
            (size,) = struct.unpack_from("<Q", content, offset)
            header = json.loads(content[offset + 8 : offset + 8 + size])
            tensors = ", ".join(f"{name} {one['dtype']} {one['shape']}" for name, one in sorted(header.items()))
            found.setdefault(str(file.parent.relative_to(folder)), {})[key.hex()] = tensors
            offset += length
    return {name: dict(sorted(entries.items())) for name, entries in sorted(found.items())}
