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
from typing import IO

from orchestrator import text
from orchestrator.sources import columns, images
from orchestrator.sources.base import (
    MAX_CAPTION_CHARACTERS,
    MAX_IMAGE_BYTES,
    Contents,
    Keep,
    Notes,
    Picture,
    Record,
    Shard,
    Source,
)
from orchestrator.sources.files import is_junk
from orchestrator.storage import Entry

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_TEXT_SUFFIXES = ("txt", "caption", "text", "prompt")
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
_PEEK_BYTES = 1 << 17
_MAX_SIDE_FILE_BYTES = 4 * MAX_CAPTION_CHARACTERS + 4


class WebDataset(Source):
    format = "webdataset"

    def scan(self, files: Sequence[Entry], notes: Notes) -> Contents:
        # A tar does not say how many samples it has, so the start of the first one gives an estimate.
        head = (self.root / files[0].path).read(0, _PEEK_BYTES)
        members = _Members(self, files[0], lambda part, data: None)
        with suppress(*_DAMAGE):
            members.read(io.BytesIO(head), held=True)
        sample_bytes = len(head) / len(members.pictures) if members.pictures else 2 * _PEEK_BYTES
        shards = [
            Shard(entry.path, max(1, round(entry.size / sample_bytes)), entry.size, Shard.pack(entry), held=held)
            for entry in files
            for held in [not self.root.is_local or (self.root / entry.path).read(0, 6).startswith(_COMPRESSED)]
        ]
        return Contents(shards, any(record.captions for record in members.records()) or None, counted=False)

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        entry = Entry(*shard.spec)
        self.check_unchanged(entry.path, entry.version)
        members, damage = _Members(self, entry, keep), None
        with (self.root / entry.path).open(entry.size) as file:
            try:
                members.read(file, shard.held)
            except _DAMAGE as error:
                damage = f"the tar is damaged or cut off after {text.count(len(members.pictures), 'image')} ({error})"
        yield from members.records()
        if damage:
            yield Record(entry.path, (), {}, skipped=damage)


class _Strict(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, which would lose samples in silence."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> "_Strict":
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if "end of file" in str(error):
                raise
            raise tarfile.ReadError(str(error)) from None


class _Members:
    """One tar's members, grouped by key once all are seen, since a tar need not be sorted."""

    def __init__(self, source: Source, entry: Entry, keep: Keep) -> None:
        self._options, self._entry, self._keep = source.options, entry, keep
        self.pictures: list[tuple[str, str, Picture]] = []
        self._controls: dict[str, list[Picture]] = defaultdict(list)
        self._texts: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        self._json: dict[str, list[tuple[str, ...]]] = defaultdict(list)

    def read(self, file: IO[bytes], held: bool) -> None:
        with tarfile.open(fileobj=file, mode="r|*" if held else "r:", tarinfo=_Strict, errors="replace") as tar:
            seen: dict[str, Picture] = {}
            for member in tar:
                name = posixpath.normpath(member.name).lstrip("/")
                if is_junk(name):
                    continue
                if member.islnk() and (target := seen.get(posixpath.normpath(member.linkname).lstrip("/"))):
                    self._add_picture(name, target)  # tar stores a second link to one file as a reference
                elif not member.isreg():
                    continue
                elif self._image_key(name) is not None or _key(name, self._options.control) is not None:
                    seen[name] = self._picture(tar, member, held)
                    self._add_picture(name, seen[name])
                else:
                    self._add_caption(name, tar, member)

    def records(self) -> Iterator[Record]:
        keys = {key for key, _, _ in self.pictures}
        times: Counter[str] = Counter()
        for key, name, picture in self.pictures:
            nth = times[name]  # a name may come twice; the nth image then takes the nth caption
            times[name] += 1
            # WebDataset's own key ends at the first dot, as in 01.image.jpg beside 01.txt.
            folder, base = posixpath.split(key)
            short = posixpath.join(folder, base.partition(".")[0])
            found = self._captions(key) or (self._captions(short) if short not in keys else [])
            pictures, skipped = {"image": picture}, None
            if controls := self._controls.get(key):
                pictures["control"] = controls[min(nth, len(controls) - 1)]
            elif self._options.control:
                skipped = f"it has no member that ends in .{self._options.control.lstrip('.')}"
            sample_id = f"{self._entry.path}/{name}" + (f"#{nth + 1}" if nth else "")
            yield Record(sample_id, found[nth] if nth < len(found) else (), pictures, skipped=skipped)

    def _captions(self, key: str) -> list[tuple[str, ...]]:
        texts = self._texts.get(key, [])
        return texts if any(texts) else self._json.get(key, [])

    def _image_key(self, name: str) -> str | None:
        if self._options.image_column:
            return _key(name, self._options.image_column)
        key, suffix = posixpath.splitext(name)
        return key if suffix.lower() in images.SUFFIXES or suffix in (".image", ".img") else None

    def _picture(self, tar: tarfile.TarFile, member: tarfile.TarInfo, held: bool) -> Picture:
        path, _, version = self._entry
        if not held:
            return Picture(path, version, member.size, offset=member.offset_data)
        if member.size <= MAX_IMAGE_BYTES:
            self._keep(str(member.offset_data), _content(tar, member, member.size))
        return Picture(path, version, member.size, part=str(member.offset_data))

    def _add_picture(self, name: str, picture: Picture) -> None:
        if (key := _key(name, self._options.control)) is not None:
            self._controls[key].append(picture)
        elif (key := self._image_key(name)) is not None:
            self.pictures.append((key, name, picture))

    def _add_caption(self, name: str, tar: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        chosen = self._options.caption_column
        if (key := _key(name, "json")) is not None:
            with suppress(ValueError, RecursionError):
                fields = json.loads(text.decode(_content(tar, member, 1 << 20)), parse_int=str, parse_float=str)
                if isinstance(fields, dict) and not (self._texts.get(key) and any(self._texts[key])):
                    self._json[key].append(_from_json(fields, chosen))
            return
        for suffix in [chosen] if chosen else _TEXT_SUFFIXES:
            if (key := _key(name, suffix)) is not None:
                caption = text.decode(_content(tar, member, _MAX_SIDE_FILE_BYTES))
                self._texts[key].append(
                    columns.captions_of(caption.split("\n") if self._options.caption_lines else caption)
                )
                return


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
