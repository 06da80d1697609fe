"""What every format turns its data into, and what it must implement to do so."""

import hashlib
import json
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from orchestrator.job import DataSet
from orchestrator.storage import Entry, Location, is_uri

MAX_CAPTION_CHARACTERS = 65_536
MAX_IMAGE_BYTES = 1 << 30
SKIPS_ALWAYS_ALLOWED = 10
"""Whatever data.max_skipped is."""
FILTERED = "a filter of data.stages left it out"
"""A reason to skip a sample that is no fault, so such samples are only counted."""

Packed = bytes


class ImageRef(NamedTuple):
    """Where one encoded image lies."""

    path: str
    """The file, relative to the data set's root unless it is absolute or a URI."""
    version: str = ""
    """The file's version when it was listed. Empty for a file that only a table names."""
    size: int = 0
    """Bytes; 0 when unknown."""
    offset: int | None = None
    """Where the image starts, in a file that holds more."""
    part: str = ""
    """Its name in a held shard or a database."""
    width: int = 0
    """Upright, in pixels; 0 until it is indexed."""
    height: int = 0


class Record(NamedTuple):
    """A sample as its source gives it, before the job's options apply."""

    id: str
    captions: tuple[str, ...]
    fields: dict[str, ImageRef]
    """`image`, and `control` where there are pairs."""
    caption_file: Entry | None = None
    skipped: str | None = None


class Sample(NamedTuple):
    id: str
    captions: tuple[str, ...]
    weight: float
    fields: dict[str, ImageRef]
    skipped: str | None = None


@dataclass(frozen=True, slots=True)
class Shard:
    """A unit of indexing and shuffling: a run of files, a row group, a tar."""

    name: str
    samples: int
    """An estimate where the format does not tell."""
    bytes: int
    packed: Packed
    """What the source needs in order to read the shard, compressed so that listings stay small."""
    repeats: int = 1
    sequential: bool = False
    """It can only be read from end to end, so a shard server keeps it while its samples are drawn."""
    dataset: int = 0

    @staticmethod
    def pack(spec: Any) -> Packed:
        return zlib.compress(json.dumps(spec, separators=(",", ":")).encode(), 1)

    @property
    def spec(self) -> Any:
        return json.loads(zlib.decompress(self.packed))

    @property
    def fingerprint(self) -> str:
        return hashlib.blake2b(zlib.decompress(self.packed), digest_size=16).hexdigest()


@dataclass
class ListingWarnings:
    """What a listing passed over or found odd: a count and a few examples for each remark."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, remark: str, example: str) -> None:
        self.counts[remark] += 1
        if self.counts[remark] <= 3:
            self.examples.setdefault(remark, []).append(example)

    def lines(self) -> list[str]:
        return [
            f"{remark}: {number:,} ({', '.join(self.examples[remark])}{', ...' * (number > 3)})"
            for remark, number in sorted(self.counts.items())
        ]


@dataclass
class Contents:
    shards: list[Shard]
    captioned: bool | None
    """Whether any sample has a caption; None when only the index can tell."""
    counted: bool = True
    """Whether the shards' sample counts are exact."""
    columns: Sequence[str] = ()
    uncaptioned: int = 0
    remarks: Sequence[str] = ()
    """How the data was understood, where a user might expect otherwise."""


Keep = Callable[[str, bytes], None]
"""Takes an image out of a held shard, under the name that its `Picture.part` gives."""


class Source(ABC):
    format: ClassVar[str]

    def __init__(self, options: DataSet, root: Location) -> None:
        self.options, self.root = options, root

    @abstractmethod
    def scan(self, files: Sequence[Entry], notes: ListingWarnings) -> Contents:
        """Cut the listed files into shards, reading as little as the format allows."""

    @abstractmethod
    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        """A shard's samples, in a fixed order. The indexer reads the sizes and caption files that they lack."""

    def locate(self, path: str) -> Location:
        if path.startswith("/") and self.root.is_web:
            return replace(self.root, path=self.root.path.partition("/")[0]) / path[1:]
        if is_uri(path) or path.startswith("/"):
            brief = self.options.skip_unreachable and path.lower().startswith("http")
            return Location.parse(path, min(self.root.retry_seconds, 1) if brief else self.root.retry_seconds)
        return self.root / path

    def read(self, picture: ImageRef, length: int) -> bytes:
        """The first `length` bytes of an image that is not in a held shard."""
        location = self.locate(picture.path)
        if picture.offset is None:
            return location.read(0, length)
        self.check_unchanged(picture.path, picture.version)
        return location.read(picture.offset, min(length, picture.size))

    def check_unchanged(self, path: str, version: str) -> None:
        """Positions in a rewritten file would pair images with the wrong captions."""
        entry = self.locate(path).stat()
        if entry is None or entry.version != version:
            raise FileNotFoundError(f"{path} changed after it was listed")


def runs_of(names: Sequence[str], usual: int = 128) -> Iterator[slice]:
    """Cut sorted names where a name's hash says, so that one more file changes one run and not all after it."""
    start = 0
    for end, name in enumerate(names, start=1):
        if zlib.crc32(name.encode(errors="replace")) % usual == 0 or end - start == 4 * usual or end == len(names):
            yield slice(start, end)
            start = end
