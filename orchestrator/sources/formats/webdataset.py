"""WebDataset tars, plain or compressed, img2dataset's included. A shard is a tar."""

import io
import json
import lzma
import posixpath
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from orchestrator import text
from orchestrator.sources.base import (
    MAX_CAPTION_CHARACTERS,
    MAX_IMAGE_BYTES,
    Contents,
    ImageRef,
    Keep,
    ListingWarnings,
    Record,
    Shard,
    Source,
)
from orchestrator.sources.files import is_junk
from orchestrator.sources.formats import columns
from orchestrator.sources.images import decoding
from orchestrator.storage import Entry

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_TEXT_SUFFIXES = ("caption.txt", "txt", "caption", "text", "prompt")
# Beside 01.jpg, a member such as 01.mask.png describes that image, and is no sample.
_COMPANIONS = {"mask", "depth", "seg", "segmentation", "normal", "edge", "edges", "canny", "pose", "control", "alpha"}
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
_PEEK_BYTES = 1 << 17
_MAX_SIDE_FILE_BYTES = 4 * MAX_CAPTION_CHARACTERS + 4

Captions = tuple[str, ...] | UnicodeError


class WebDataset(Source):
    format = "webdataset"

    def scan(self, files: Sequence[Entry], notes: ListingWarnings) -> Contents:
        # A tar does not say how many samples it has, so the start of the first one gives an estimate.
        head = (self.root / files[0].path).read(0, _PEEK_BYTES)
        members = _Members(self, files[0], lambda part, data: None, notes)
        with suppress(*_DAMAGE):
            members.read(io.BytesIO(head), sequential=True)
        sample_bytes = len(head) / len(members.pictures) if members.pictures else 2 * _PEEK_BYTES
        shards = [
            Shard(
                entry.path,
                max(1, round(entry.size / sample_bytes)),
                entry.size,
                Shard.pack(entry),
                sequential=sequential,
            )
            for entry in files
            for sequential in [not self.root.is_local or (self.root / entry.path).read(0, 6).startswith(_COMPRESSED)]
        ]
        captioned = [bool(record.captions) for record in members.records()]
        return Contents(shards, any(captioned) or None, counted=False)

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        entry = Entry(*shard.spec)
        self.check_unchanged(entry.path, entry.version)
        members, damage = _Members(self, entry, keep), None
        with (self.root / entry.path).open(entry.size) as file:
            try:
                members.read(file, shard.sequential)
            except _DAMAGE as error:
                damage = f"the tar is damaged or cut off after {text.count(len(members.pictures), 'image')} ({error})"
        yield from members.records()
        if damage:
            yield Record(entry.path, (), {}, skipped=damage)


class _Strict(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, which would lose samples in silence."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> "_Strict":
        after_end_mark, archive.at_end_mark = getattr(archive, "at_end_mark", False), False
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            archive.at_end_mark = "end of file" in str(error)  # another tar may follow it, as after `cat`
            if archive.at_end_mark or (after_end_mark and "empty" in str(error)):
                raise
            raise tarfile.ReadError(str(error)) from None


class _Members:
    """One tar's members, grouped by key once all are seen, since a tar need not be sorted."""

    def __init__(self, source: Source, entry: Entry, keep: Keep, notes: ListingWarnings | None = None) -> None:
        self._options, self._entry, self._keep, self._notes = source.options, entry, keep, notes or ListingWarnings()
        self.pictures: list[tuple[str, str, ImageRef]] = []
        self._controls: dict[str, list[ImageRef]] = defaultdict(list)
        self._texts: dict[tuple[str, str], list[Captions]] = defaultdict(list)  # by key and suffix
        chosen = source.options.caption_column
        self._suffixes = [*([chosen.lstrip(".")] if chosen else _TEXT_SUFFIXES), "json"]  # the best first

    def read(self, file: IO[bytes], sequential: bool) -> None:
        seen: dict[str, ImageRef | Captions] = {}
        links = []
        mode: Any = "r|*" if sequential else "r:"
        with tarfile.open(fileobj=file, mode=mode, tarinfo=_Strict, ignore_zeros=True, errors="replace") as tar:
            for member in tar:
                name = posixpath.normpath(member.name).lstrip("/")
                if is_junk(name) or member.isdir():
                    continue
                if member.islnk() or member.issym():
                    folder = posixpath.dirname(name) if member.issym() else ""
                    links.append((name, posixpath.normpath(posixpath.join(folder, member.linkname)).lstrip("/")))
                elif member.isreg() and (content := self._content_of(name, tar, member, sequential)) is not None:
                    seen[name] = content
                    self._add(name, content)
                else:
                    self._notes.add("ignored members at the start of the first tar", name)
        for name, target in links:
            if target in seen:
                self._add(name, seen[target])
            elif self._image_key(name) is not None:
                self._add(name, ImageRef(self._entry.path, self._entry.version))

    def records(self) -> Iterator[Record]:
        keys, total = {key for key, _, _ in self.pictures}, Counter(name for _, name, _ in self.pictures)
        times: Counter[str] = Counter()
        for key, name, picture in self.pictures:
            # WebDataset's own key ends at the first dot, as in 01.image.jpg beside 01.txt.
            folder, base = posixpath.split(key)
            short, field = posixpath.join(folder, base.partition(".")[0]), base.partition(".")[2]
            found = self._captions(key) or (self._captions(short) if short not in keys else [])
            if not found and short in keys and field.lower() in _COMPANIONS:
                self._notes.add("ignored members at the start of the first tar", name)
                continue
            # Where a name comes twice, the nth image takes the nth caption. A lone one takes the last, as a correction.
            nth, times[name] = times[name], times[name] + 1
            captions = () if nth >= len(found) else found[-1 if total[name] == 1 else nth]
            pictures, skipped = {"image": picture}, None
            if controls := self._controls.get(key):
                pictures["control"] = controls[min(nth, len(controls) - 1)]
            elif self._options.control:
                skipped = f"it has no member that ends in .{self._options.control.lstrip('.')}"
            if picture.offset is None and not picture.part:
                pictures, skipped = {}, "it is a link to a file outside the tar"
            if isinstance(captions, UnicodeError):
                captions, skipped = (), f"its caption is {captions}"
            sample_id = f"{self._entry.path}/{name}" + (f"#{nth + 1}" if nth else "")
            yield Record(sample_id, captions, pictures, skipped=skipped)

    def _captions(self, key: str) -> list[Captions]:
        return next((found for suffix in self._suffixes if any(found := self._texts.get((key, suffix), []))), [])

    def _image_key(self, name: str) -> str | None:
        if self._options.image_column:
            return _key(name, self._options.image_column)
        key, suffix = posixpath.splitext(name)
        return key if suffix.lower() in decoding.SUFFIXES or suffix in (".image", ".img") else None

    def _picture(self, tar: tarfile.TarFile, member: tarfile.TarInfo, sequential: bool) -> ImageRef:
        path, _, version = self._entry
        if not sequential:
            return ImageRef(path, version, member.size, offset=member.offset_data)
        if member.size <= MAX_IMAGE_BYTES:
            self._keep(str(member.offset_data), _content(tar, member, member.size))
        return ImageRef(path, version, member.size, part=str(member.offset_data))

    def _caption_key(self, name: str) -> tuple[str, str] | None:
        return next(((key, suffix) for suffix in self._suffixes if (key := _key(name, suffix)) is not None), None)

    def _content_of(
        self, name: str, tar: tarfile.TarFile, member: tarfile.TarInfo, sequential: bool
    ) -> ImageRef | Captions | None:
        if self._image_key(name) is not None or _key(name, self._options.control) is not None:
            return self._picture(tar, member, sequential)
        if (key := self._caption_key(name)) is None:
            return None
        try:
            written = text.decode(
                _content(tar, member, 1 << 20 if key[1] == "json" else _MAX_SIDE_FILE_BYTES), strict=True
            )
            if key[1] != "json":
                return columns.captions_of(written.split("\n") if self._options.caption_lines else written)
            fields = json.loads(written, parse_int=str, parse_float=str)
        except UnicodeError as error:
            return error
        except (ValueError, RecursionError):
            return None
        return _from_json(fields, self._options.caption_column) if isinstance(fields, dict) else None

    def _add(self, name: str, content: ImageRef | Captions) -> None:
        if not isinstance(content, ImageRef):
            if caption_key := self._caption_key(name):
                self._texts[caption_key].append(content)
        elif (key := _key(name, self._options.control)) is not None:
            self._controls[key].append(content)
        elif (key := self._image_key(name)) is not None:
            self.pictures.append((key, name, content))


def _from_json(fields: dict[str, object], chosen: str | None) -> tuple[str, ...]:
    for wanted in [chosen] if chosen else ("caption", "text", "prompt", "captions"):
        if captions := columns.captions_of(fields.get(columns.named(fields, wanted) or "")):
            return captions
    return ()


def _key(name: str, suffix: str | None) -> str | None:
    """The name without `suffix`, if it ends in it."""
    ending = f".{suffix.lstrip('.').lower()}" if suffix else None
    return name[: -len(ending)] if ending and name.lower().endswith(ending) else None


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo, limit: int) -> bytes:
    file = tar.extractfile(member)
    assert file is not None
    return file.read(min(limit, member.size))
