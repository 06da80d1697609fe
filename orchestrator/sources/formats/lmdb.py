"""LMDB databases. A shard is a run of keys.

Images are values of their own, with captions under a matching key (`image-01` and `label-01`, `a.jpg` and `a.txt`),
or share a MessagePack map or a JSON object with their caption. They may be in base64. Pickled values are never loaded.
"""

import hashlib
import itertools
import json
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgpack

from orchestrator.errors import JobError, Unusable, missing_extra
from orchestrator.job.data import PAIRED_FIELDS
from orchestrator.sources import base, pairs, videos
from orchestrator.sources.base import (
    MAX_IMAGE_BYTES,
    Contents,
    ImageRef,
    Keep,
    ListingWarnings,
    Record,
    Shard,
    Source,
    Version,
)
from orchestrator.sources.filtering.selection import Selection, no_columns, require_for_stages
from orchestrator.sources.formats import cells, choice, columns, lmdb_pairs, thumbnails, unread_videos, values
from orchestrator.sources.formats.columns import Captions
from orchestrator.sources.formats.matching import SKIPPED
from orchestrator.sources.images import decoding
from orchestrator.storage import Entry
from orchestrator.storage.copies import local_copy

if TYPE_CHECKING:
    import lmdb

_IMAGE_WORDS = ("image", "img", *(suffix[1:] for suffix in decoding.SUFFIXES))
_VIDEO_WORDS = ("video", "clip", *(suffix[1:] for suffix in videos.SUFFIXES))
_CAPTION_WORDS = ("caption", "text", "txt", "prompt", "label")
_FIRST_MAPS = 32
_BOOKKEEPING = {"numsamples", "length", "len", "keys", "size", "count", "meta", "metadata"}
_ROLE_LAST = re.compile(r"(?P<key>.+)[-_./:](?P<role>[^-_./:]+)", re.DOTALL)
_ROLE_FIRST = re.compile(r"(?P<role>[^-_./:]+)[-_./:](?P<key>.+)", re.DOTALL)

_open: dict[str, tuple[str, "lmdb.Environment"]] = {}  # a process may open a database only once
_open_lock = threading.Lock()


def _map_in(value: bytes) -> cells.Row | None:
    packed = (
        bool(value) and (0x81 <= value[0] <= 0x8F or value[0] == 0xDE) and not decoding.looks_like_image(value[:16])
    )
    if packed or value.startswith(b'{"'):
        with suppress(ValueError, TypeError, RecursionError, msgpack.UnpackException):
            raw = msgpack.unpackb(value, strict_map_key=False) if packed else json.loads(value)
            return {key.decode() if isinstance(key, bytes) else str(key): cell for key, cell in raw.items()}
    return None


def _name_of(path: str, key: str) -> str:
    return f"{path}/{key.encode('latin-1').decode(errors='backslashreplace')}"


class Lmdb(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        shards, captioned, selection = [], False, Selection(self)
        for entry in files:
            with self._database(entry.path, entry.version).begin() as transaction:
                keys = [key.decode("latin-1") for key in transaction.cursor().iternext(values=False)]
            samples = self._group(keys, warnings)
            if samples:
                first = self._get(entry.path, entry.version, samples[0][0], or_empty=True)
                if first[:1] == b"\x80" and first[1:2] in b"\x02\x03\x04\x05":
                    raise JobError(
                        f"{self.root / entry.path} holds pickled values, and loading a pickle can run any code. "
                        "Store each image's encoded bytes as a value, or MessagePack maps."
                    )
                if not self.options.reads_videos:
                    self._remark_on_videos(first, _name_of(entry.path, samples[0][0]), warnings)
                captioned |= (
                    any(others[0] for _, others in samples) or self._unpack(first, entry.path, "")[1] != Captions()
                )
                if selection:
                    selection.narrowed(_map_in(first) or {})
                    held = [name for name, cell in (_map_in(first) or {}).items() if cells.image_in(cell, {})]
                    require_for_stages(self, selection.names, self.root / entry.path, held)
            total, numbered = len(samples), self._numbered(entry, [key for key, _ in samples[:_FIRST_MAPS]])
            if selection.filter and samples:
                samples = list(
                    itertools.compress(samples, self._verdicts(entry, [key for key, _ in samples], selection))
                )
            for run in base.runs_of([key for key, _ in samples], usual=512):
                name, number = f"{entry.path}/{samples[run.start][0]}", run.stop - run.start
                spec = Shard.pack([entry, [[key, *others] for key, others in samples[run]], *numbered])
                shards.append(Shard(name, number, entry.size * number // total, spec))
        return Contents(shards, captioned, columns=selection.names, kept=selection.outcome())

    @staticmethod
    def _remark_on_videos(value: bytes, name: str, warnings: ListingWarnings) -> None:
        heads = [one[:16] for one in (_map_in(value) or {"": value}).values() if isinstance(one, bytes)]
        if any(map(videos.looks_like_video, heads)):
            has_still = any(map(decoding.looks_like_image, heads))
            warnings.add(unread_videos.PASSED_OVER if has_still else unread_videos.ONLY_VIDEOS, name)

    def _numbered(self, entry: Entry, keys: Sequence[str]) -> list[str]:
        """The keys of references in the first maps. They show that a map with only `source_1` lacks `source_0`."""
        maps = (_map_in(self._get(entry.path, entry.version, key, or_empty=True)) for key in keys)
        names = sorted({name for one in maps for name in one or ()}) if self.options.references else []
        return [name for field, name in columns.of_pairs(names, self.options).items() if "/" in field]

    def _verdicts(self, entry: Entry, keys: Sequence[str], selection: Selection) -> list[bool]:
        if not selection.names:
            raise no_columns(self.root / entry.path)
        maps = (_map_in(self._get(entry.path, entry.version, key, or_empty=True)) for key in keys)
        return selection.choose(
            [selection.narrowed(one or {}) for one in maps], lambda at: _name_of(entry.path, keys[at])
        )

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        (path, _, version), samples, *numbered = shard.spec
        for key, caption_key, *paired in samples:
            value, sample_id = self._get(path, version, key, or_empty=True), _name_of(path, key)
            keys = {"image": key} | base.by_name(paired)
            skipped, heading = keys.pop(SKIPPED, (None, None))
            parts = {name: f"image:{own}" for name, own in keys.items()}
            if caption_key:
                written = self._get(path, version, caption_key)
                captions = columns.captions_of(written, _name_of(path, caption_key), self.options.encoding)
            else:
                found, captions = self._unpack(value, path, sample_id, numbered)
                if found:
                    parts = {name: part for name, part in parts.items() if name not in ("image", *PAIRED_FIELDS)}
                    parts = {name: f"{lmdb_pairs.part_of(name, self.options)}:{key}" for name in found} | parts
            fields = {name: ImageRef(path, version, len(value), part=part) for name, part in parts.items()}
            taken = values.for_stages(_map_in(value) or {}, self.stage_columns, None) if self.stages else None
            yield captions.add_to(Record(sample_id, (), fields, skipped=skipped, heading=heading, columns=taken))

    def read(self, ref: ImageRef, length: int) -> bytes:
        name, _, key = ref.part.partition(":")
        value = self._get(ref.path, ref.version, key)
        try:
            found = cells.content(*self._unpack(value, ref.path, key)[0].get(name.partition("@")[0], (value, {})))
        except Unusable as error:
            raise Unusable(f"its value {error}") from None
        if not isinstance(found, bytes):
            raise Unusable("its value holds no image")
        return found[:length]

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec[0])

    def ids(self, shard: Shard) -> Iterator[str]:
        (path, *_), samples, *_ = shard.spec
        return (_name_of(path, key) for key, *_ in samples)

    def _group(self, keys: Sequence[str], warnings: ListingWarnings) -> list[tuple[str, list[Any]]]:
        """For each sample, the key of its image, and those of its caption and its paired images."""
        options = self.options
        roles = dict.fromkeys([options.image_column] if options.image_column else _IMAGE_WORDS, "image")
        roles |= dict.fromkeys(_VIDEO_WORDS if options.reads_videos and not options.image_column else (), "video")
        roles |= dict.fromkeys(_CAPTION_WORDS, "other")
        roles |= dict.fromkeys([options.caption_column] if options.caption_column else _CAPTION_WORDS, "caption")
        names, others = list(options.paired_images), lmdb_pairs.PairedKeys(keys, options)
        roles |= {options.paired[name]: name for name in names}
        images, clips, partners = [], dict[str, str](), dict[tuple[str, str], str]()
        for key in itertools.filterfalse(others.claimed.__contains__, keys):
            matches = [match for pattern in (_ROLE_LAST, _ROLE_FIRST) if (match := pattern.fullmatch(key))]
            match = next((match for match in matches if match["role"].lower() in roles), None)
            role, shared = (roles[match["role"].lower()], match["key"]) if match else ("image", key)
            if role == "other" or (not match and columns.plain(key) in _BOOKKEEPING):
                warnings.add("ignored keys", key)
            elif role in ("image", "video"):
                images.append((key, shared))
                clips |= {key: shared} if role == "video" else {}
            elif (role, shared) not in partners or (match and match["role"].lower() != "label"):
                partners[role, shared] = key  # beside a caption, a label is a class's number
        shown = set(clips.values())
        for key in (left_out := {key: None for key, shared in images if shared in shown and key not in clips}):
            warnings.add(thumbnails.LEFT_OUT, key, serious=True)
        images = [one for one in images if one[0] not in left_out]
        samples, further = [], others.of(dict(images), warnings)
        for key, shared in images:
            caption = partners.get(("caption", shared)) or partners.get(("caption", key))
            paired = base.by_position({name: partners.get((name, shared)) for name in names} | further.get(key, {}))
            samples.append((key, [caption, *paired]))
        return samples

    def _unpack(
        self, value: bytes, path: str, sample_id: str, numbered: Sequence[str] = ()
    ) -> tuple[dict[str, tuple[object, cells.Row]], Captions]:
        """The cells of images, each with its row, and the captions of a map. Any other value has none."""
        if (row := _map_in(value)) is None:
            return {}, Captions()
        row = lmdb_pairs.with_every_column(dict.fromkeys(numbered) | row, self.options)
        binary = [name for name, cell in row.items() if isinstance(cell, bytes)]
        try:
            chosen = choice.choose(self, path, list(row), lambda: [row], binary).for_row(row)
        except JobError:
            if value.startswith(b"{"):  # JSON without an image is a note about the database
                return {}, Captions()
            raise
        held = [name for name, cell in row.items() if name in binary or cells.is_inline(cell)]
        single = {name: column for name, column in chosen.images.items() if not pairs.is_reference(name)}
        found = {name: (row[column], row) for name, column in single.items() if column in held}
        captions = columns.captions_of(row.get(chosen.caption or ""), sample_id, self.options.encoding)
        try:
            found |= {name: (cell, row) for name, cell in lmdb_pairs.references_in(row, chosen).items() if found}
        except Unusable as error:
            captions = captions._replace(skipped=str(error))
        return found, captions

    def _get(self, path: str, version: str, key: str, or_empty: bool = False) -> bytes:
        """With `or_empty`, a value that is too large is left to be refused when it is read as an image."""
        with self._database(path, version).begin(buffers=True) as transaction:
            if (value := transaction.get(key.encode("latin-1"))) is None:
                raise Unusable("its key is gone from the database")
            if len(value) > MAX_IMAGE_BYTES and not or_empty:
                raise Unusable(f"its value is over the limit of {MAX_IMAGE_BYTES >> 30} GB")
            return bytes(value) if len(value) <= MAX_IMAGE_BYTES else b""

    def _database(self, path: str, version: str) -> "lmdb.Environment":
        try:
            import lmdb
        except ImportError:
            raise JobError(f"{missing_extra('LMDB data', 'lmdb')}.") from None
        location = self.root / path
        if location.is_local:
            self.check_unchanged(path, version)
        with _open_lock:
            opened = _open.get(location.uri)
            if opened is None or opened[0] != version:
                if opened:
                    _open.pop(location.uri)[1].close()
                file = Path(location.path)
                if not location.is_local:  # the library reads through a memory map, which needs a local file
                    self.check_unchanged(path, version)
                    file = local_copy(location, hashlib.sha256(f"{location}@{version}".encode()).hexdigest()[:32])
                try:
                    database = lmdb.open(str(file), subdir=False, readonly=True, lock=False, readahead=False)
                    if database.stat()["psize"] * (database.info()["last_pgno"] + 1) > file.stat().st_size:
                        database.close()
                        raise lmdb.Error("it is cut off")  # reading past a map's end would crash the process
                except lmdb.Error as error:
                    raise JobError(f"{location} is not a readable LMDB database ({error}). Copy it again.") from None
                opened = _open[location.uri] = (version, database)
            return opened[1]
