"""The files that keep model stages' outputs: a folder for each stage, a PNG for each picture, and JSON for the rest.

Whoever has outputs writes them at once, as a small file, so that a kill loses none. The scheduler joins those files.
"""

import gzip
import json
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from orchestrator.errors import Outage
from orchestrator.logs import log
from orchestrator.sources.base import MADE, ImageRef
from orchestrator.storage import Location

FORMAT_VERSION = 1
_VALUES, _PICTURE = ".json.gz", ".png"
_JOINED_FILES = 256

Outputs = dict[bytes, Any]
"""By key: a value as JSON has it, or the `ImageRef` of a picture."""


def write_values(folder: Location, values: Mapping[bytes, object]) -> str:
    """Returns the file's name."""
    name = f"{time.time_ns() // 10**6:013d}-{uuid.uuid4().hex[:8]}-{len(values)}{_VALUES}"
    content = {"format_version": FORMAT_VERSION, "outputs": {key.hex(): one for key, one in values.items()}}
    (folder / name).write(gzip.compress(json.dumps(content).encode(), 1))
    return name


def write_picture(folder: Location, key: bytes, png: bytes) -> ImageRef:
    (file := folder / f"{key.hex()}{_PICTURE}").write(png)
    entry = file.stat()
    return ImageRef(file.uri, MADE + (entry.version if entry else ""), len(png))


def identity_of(root: Location) -> bytes:
    """Nodes that read the same here see the same folder, and not each a disk of its own. Empty if there is none."""
    with suppress(OSError):
        return (root / "id").read() if root.is_local else b"shared"
    return b""


class OutputStore:
    """All outputs of the folders that were asked for, in memory. It reads all `roots`, and writes to the first."""

    def __init__(self, roots: Sequence[Location]) -> None:
        self.root, self._roots = roots[0], roots
        self._outputs: dict[str, Outputs] = {}
        self._small = defaultdict[str, dict[str, Collection[bytes]]](dict)
        self._joiner, self._has_warned = ThreadPoolExecutor(1, "join"), False

    def identity(self) -> bytes:
        if not identity_of(self.root):
            with suppress(OSError):  # the first output to be written meets it again
                (self.root / "id").write(uuid.uuid4().hex.encode())
        return identity_of(self.root)

    def __getitem__(self, folder: str) -> Outputs:
        if folder not in self._outputs:
            outputs: Outputs = {}
            for root in self._roots:
                self._read(root, folder, outputs)
            self._outputs[folder] = outputs
        return self._outputs[folder]

    def write(self, folder: str, values: Mapping[bytes, object]) -> None:
        """Values that cannot be written still serve this process."""
        self[folder].update(values)
        try:
            self.note_file(folder, write_values(self.root / folder, values), list(values))
        except (OSError, Outage) as error:
            if not self._has_warned:
                log.warning(f"The stages' outputs cannot be kept in {self.root} ({error}). A restart makes them again.")
            self._has_warned = True

    def note_file(self, folder: str, name: str, keys: Collection[bytes]) -> None:
        """One that has been written, and whose values are in memory."""
        small = self._small[folder]
        small[name] = keys
        if len(small) >= _JOINED_FILES:
            values = {key: self[folder][key] for own in small.values() for key in own}
            self._joiner.submit(self._join, self.root / folder, values, list(self._small.pop(folder)))

    def _join(self, folder: Location, values: Mapping[bytes, object], names: Sequence[str]) -> None:
        with suppress(OSError, Outage):  # the small files then stay
            write_values(folder, values)
            for name in names:
                (folder / name).remove()

    def _read(self, root: Location, folder: str, outputs: Outputs) -> None:
        """Where two runs both made an output, the older counts."""
        place, read, is_whole = root / folder, set[str](), False
        while not is_whole:  # another run may join files between the listing and their reading
            entries = sorted(entry for entry in place.walk() if entry.path not in read)
            for entry in entries:
                if entry.path.endswith(_PICTURE):
                    with suppress(ValueError):
                        ref = ImageRef((place / entry.path).uri, MADE + entry.version, entry.size)
                        outputs.setdefault(bytes.fromhex(entry.path.removesuffix(_PICTURE)), ref)
            names = [entry.path for entry in entries if entry.path.endswith(_VALUES)]
            read, is_whole = read | {entry.path for entry in entries}, True
            with ThreadPoolExecutor(32) as threads:
                for name, values in zip(names, threads.map(lambda name: _values_in(place / name), names), strict=True):
                    is_whole &= values is not None
                    for key, value in (values or {}).items():
                        outputs.setdefault(key, value)
                    if values and len(values) < _JOINED_FILES and root == self.root:
                        self._small[folder][name] = list(values)


def _values_in(file: Location) -> Outputs | None:
    """None if it is gone."""
    try:
        data = file.read()
    except FileNotFoundError:
        return None
    try:
        content = json.loads(gzip.decompress(data))
        if content["format_version"] != FORMAT_VERSION:
            return {}
        return {bytes.fromhex(key): value for key, value in content["outputs"].items()}
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
        log.info(f"{file} is damaged, so its stage runs again for those samples. It can be deleted.")
        return {}
