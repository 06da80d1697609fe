"""What every format turns its data into, and what it must implement to do so."""

import hashlib
import json
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.errors import DataChanged
from orchestrator.job import DataSet, Stage
from orchestrator.job.data import PAIRED_FIELDS
from orchestrator.storage import Entry, Location, is_uri

MAX_IMAGE_BYTES = 1 << 30
SKIPS_ALWAYS_ALLOWED = 10
"""Whatever data.max_skipped is."""
FILTERED = "a filter of data.stages left it out"
"""A reason to skip a sample that is no error, so such samples are only counted."""
REFUSED_BEFORE = "a model stage refused it before the run began"
"""The heading of such a sample."""
MADE = "made:"

Packed = bytes


class ImageRef(NamedTuple):
    """Where one encoded image or video lies."""

    path: str
    """The file, relative to the data set's root unless it is absolute or a URI."""
    version: str = ""
    """The file's version when it was listed. Empty for a file that only a table names."""
    size: int = 0
    """Bytes; 0 when unknown."""
    offset: int | None = None
    """Where the image starts, in a file that holds more."""
    part: str = ""
    """Its name in a sequential shard or a database."""
    width: int = 0
    """Upright, in pixels; 0 until it is indexed."""
    height: int = 0
    seconds: float = 0
    """The length of a video, once it is indexed. 0 for a still."""

    @property
    def is_video(self) -> bool:
        return self.seconds > 0

    def frames_at(self, fps: float) -> int:
        """How many it has when it is resampled, rounded as by ffmpeg's `fps` filter."""
        return max(1, int(self.seconds * fps + 0.5))

    @property
    def is_made(self) -> bool:
        """Whether a model stage made it, and keeps it in the cache."""
        return self.version.startswith(MADE)

    @property
    def is_embedded(self) -> bool:
        """Whether it lies inside a shard, and is no file of its own."""
        return bool(self.part) or self.offset is not None


class Record(NamedTuple):
    """A sample as its source gives it, before the job's options apply."""

    id: str
    captions: tuple[str, ...]
    fields: dict[str, ImageRef]
    """`image`, and the paired fields. `pairs` says how a format gives several references."""
    caption_file: Entry | None = None
    skipped: str | None = None
    recoded: str | None = None
    """The text file that the captions are from, if it is not UTF-8 and `data.encoding` is unset."""
    heading: str | None = None
    """`Unusable.heading` of `skipped`."""
    remarks: Sequence[Sequence[str]] = ()
    """What the user must know of its shard, and the listing could not see: each remark with an example."""
    columns: Mapping[str, object] | None = None
    """Its values in `Source.stage_columns`, as JSON has them."""


class Sample(NamedTuple):
    id: str
    captions: tuple[str, ...]
    weight: float
    fields: dict[str, ImageRef]
    skipped: str | None = None
    recoded: str | None = None
    heading: str | None = None
    remarks: Sequence[Sequence[str]] = ()
    lost: int = 0
    """Where it stands for a shard that cannot be read, or for the rest of one, the samples of that."""
    columns: Mapping[str, object] | None = None
    written: str | None = None
    """For model stages: its first caption before the data set's options, such as a prefix, were applied."""

    @property
    def is_rest(self) -> bool:
        return self.lost > 0

    @property
    def for_holdout(self) -> "Sample":
        """What the cache knows must not change which samples are held out, nor their places, which fix their noise."""
        return self._replace(skipped=None, heading=None) if self.heading == REFUSED_BEFORE else self

    @property
    def stands_for(self) -> int:
        return max(1, self.lost)


class Version(NamedTuple):
    """What a listing knows of a file, or of a sample's files."""

    content: object
    """It differs only where the content does: sizes, and captions that the listing holds."""
    times: object

    @staticmethod
    def of_file(path: str, size: int, version: str) -> dict[str, "Version"]:
        return {path: Version(size, version)}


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
    recoded: Mapping[str, str] = field(default_factory=dict, compare=False)
    """`Record.recoded` by id, for captions that the spec holds. Here it leaves the fingerprint alone."""

    @staticmethod
    def pack(spec: object) -> Packed:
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
    about_captions: set[str] = field(default_factory=set)
    """The remarks that may explain why captions are missing."""
    serious: set[str] = field(default_factory=set)
    """The remarks after which the run may not train on what its user believes. The summary repeats them."""

    def add(self, remark: str, example: str, about_captions: bool = False, serious: bool = False) -> None:
        self.counts[remark] += 1
        if self.counts[remark] <= 3:
            self.examples.setdefault(remark, []).append(example)
        if about_captions:
            self.about_captions.add(remark)
        if serious:
            self.serious.add(remark)

    def lines(self, only: Container[str] | None = None) -> list[str]:
        return [
            f"{remark}: {number:,} ({', '.join(self.examples[remark])}{', ...' if number > 3 else ''})"
            for remark, number in sorted(self.counts.items())
            if only is None or remark in only
        ]


class Kept(NamedTuple):
    """By `data.filter`."""

    kept: int
    rows: int
    is_whole: bool = True
    """Whether those are all the rows, and not only the first."""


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
    kept: Kept | None = None
    """A format that leaves it unset has not applied `data.filter`, so a job with one is refused."""


Keep = Callable[[str, bytes | Iterable[bytes]], None]
"""Takes an image out of a sequential shard, whole or in pieces, under the name that its `ImageRef.part` gives."""


@dataclass(eq=False, repr=False)
class Source(ABC):
    format: str
    """Its name in `registry.FORMATS`."""
    options: DataSet
    root: Location
    stages: Sequence[Stage] = ()
    """Those that take columns."""
    find_files: Callable[[], Sequence[Entry]] = tuple
    """Looks again for the files that `scan` was given."""

    @cached_property
    def stage_columns(self) -> list[str]:
        return sorted({name for stage in self.stages for name in stage.columns})

    @abstractmethod
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        """Cut the listed files into shards, reading as little as the format allows."""

    @abstractmethod
    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        """A shard's samples, in a fixed order. `Reader` adds sizes and caption files, and skips the unpaired."""

    def columns_of(self, record: Record) -> Mapping[str, object] | None:
        """A format whose shards' fingerprints do not cover the values gives them here, so that no index holds them."""
        return record.columns

    def versions(self, shard: Shard) -> Mapping[str, Version]:
        """By the names under which changes are reported. Like the next two, it reads nothing."""
        return {shard.name: Version(shard.bytes, shard.fingerprint)}

    def ids(self, shard: Shard) -> Iterable[str] | None:
        """Those of `records`. A format whose samples can move to a shard of another name must give them."""
        return None

    def has_same_ids(self, shard: Shard, other: Shard) -> bool:
        """For two listings' shards with one name and as many samples."""
        return list(self.ids(shard) or ()) == list(self.ids(other) or ())

    def locate(self, path: str) -> Location:
        if path.startswith("/") and self.root.is_web:
            return replace(self.root, path=self.root.path.partition("/")[0]) / path[1:]
        if is_uri(path) or path.startswith("/"):
            brief = self.options.skip_unreachable and path.lower().startswith("http")
            return Location.parse(path, min(self.root.retry_seconds, 1) if brief else self.root.retry_seconds)
        return self.root / path

    def read(self, ref: ImageRef, length: int) -> bytes:
        """The first `length` bytes of an image that is not in a sequential shard."""
        location = self.locate(ref.path)
        if ref.offset is None:
            return location.read(0, length)
        self.check_unchanged(ref.path, ref.version)
        return location.read(ref.offset, min(length, ref.size))

    def check_unchanged(self, path: str, version: str) -> None:
        entry = self.locate(path).stat()
        if entry is None or entry.version != version:
            remedy = "Run the same command, with data.relist=true if it is false, to carry on with it."
            raise DataChanged(f"{self.locate(path)} changed after it was listed.", remedy)


def by_position(paired: Mapping[str, object]) -> list[Any]:
    """Paired fields as specs store them. Unset ones at the end take no place, so a new field changes no fingerprint.

    References and the mask, if there are any, follow in one mapping.
    """
    values = [paired.get(name) for name in PAIRED_FIELDS]
    while len(values) > 1 and values[-1] is None:
        values.pop()
    named = {name: value for name, value in paired.items() if value and name not in PAIRED_FIELDS}
    return [*values, named] if named else values


def by_name(values: Sequence[Any]) -> dict[str, Any]:
    """Undoes `by_position`."""
    values, named = (values[:-1], values[-1]) if len(values) > 1 and isinstance(values[-1], dict) else (values, {})
    return {name: value for name, value in zip(PAIRED_FIELDS, values, strict=False) if value} | named


def runs_of(names: Sequence[str], usual: int = 128) -> Iterator[slice]:
    """Cut sorted names where a name's hash says, so that one more file changes one run and not all after it."""
    start = 0
    for end, name in enumerate(names, start=1):
        if zlib.crc32(name.encode(errors="replace")) % usual == 0 or end - start == 4 * usual or end == len(names):
            yield slice(start, end)
            start = end
