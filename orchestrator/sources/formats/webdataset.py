"""WebDataset tars, plain or compressed, img2dataset's included. A shard is a tar."""

import io
import itertools
import lzma
import posixpath
import tarfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any, Literal

from orchestrator import text
from orchestrator.errors import JobError, Unusable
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
from orchestrator.sources.captions import MAX_CAPTION_BYTES
from orchestrator.sources.files import is_junk
from orchestrator.sources.filtering.selection import Cells, Probe, Selection, probed
from orchestrator.sources.formats import (
    caption_files,
    columns,
    companions,
    compressed,
    documents,
    metadata,
    thumbnails,
    unread_videos,
    values,
)
from orchestrator.sources.formats.columns import Captions
from orchestrator.sources.formats.paths import is_video, sample_test, suffix_of
from orchestrator.sources.formats.tar_pairs import TarPairs
from orchestrator.storage import Entry

_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_TEXT_SUFFIXES = ("caption.txt", "txt", "caption", "text", "prompt")
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
_PEEK_BYTES = 1 << 17
_PEEKED_CLIPS, _CLIPS_PEEK_BYTES = 16, 32 << 20
_JSON_BYTES = 1 << 20
_ONLY_PAIRS = "its tar has only references or masks, which must lie in the tar of their samples"
_IGNORED = "ignored members at the start of the first tar"


class WebDataset(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        # A tar does not say how many samples it has, so the start of the first one gives an estimate.
        members = _Members(self, files[0], lambda part, data: None, warnings, Selection(self))
        peeked = self._peek(files[0], members)
        records = members.records(is_whole=peeked == files[0].size)
        names = [*members.unread_videos, *(name for _, name, _ in members.images)]
        has_stills = set(itertools.filterfalse(is_video, names)) - thumbnails.named_after_videos(names)
        for name in members.unread_videos:
            warnings.add(unread_videos.PASSED_OVER if has_stills else unread_videos.ONLY_VIDEOS, name)
        if members.error and self.options.default_caption is None:
            raise members.error
        if records and not any(record.captions for record in records):
            warnings.serious |= {metadata.BESIDE_TARS} & warnings.counts.keys()
        sample_bytes = peeked / len(records) if records else 2 * _PEEK_BYTES
        shards = []
        for entry in files:
            sequential = not self.root.is_local or (self.root / entry.path).read(0, 6).startswith(_COMPRESSED)
            samples = max(1, round(entry.size / sample_bytes))
            shards.append(Shard(entry.path, samples, entry.size, Shard.pack(entry), sequential=sequential))
        contents = Contents(shards, any(record.captions for record in records) or None, counted=False)
        if (selection := Selection(self)).filter:
            contents.shards, contents.kept = probed(shards, partial(self._probe, selection))
            selection.outcome()
        elif selection:
            self._probe(selection, shards[0], _PEEK_BYTES)
        return replace(contents, columns=selection.names)

    def _peek(self, entry: Entry, members: "_Members") -> int:
        """Returns the bytes that it has looked at. One video may fill the usual start, so it seeks past them."""
        location = self.root / entry.path
        head = location.read(0, _PEEK_BYTES)
        if not self.options.reads_videos or len(head) == entry.size:
            with suppress(*_DAMAGE):
                members.read(io.BytesIO(head), sequential=True)
            return len(head)
        is_packed, is_whole = head.startswith(_COMPRESSED), False
        with location.open(entry.size, _PEEK_BYTES if is_packed else 1 << 14) as file:

            def is_enough() -> bool:
                return len(members.images) >= _PEEKED_CLIPS or (is_packed and file.tell() > _CLIPS_PEEK_BYTES)

            with suppress(*_DAMAGE):
                is_whole = members.read(file, is_packed, is_enough)
            return entry.size if is_whole else min(file.tell(), entry.size - 1)

    def _probe(self, selection: Selection, shard: Shard, most: int) -> Probe:
        """It reads on while a column has not appeared, since a tar may have its JSON or its metadata at the end."""
        entry, is_whole = Entry(*shard.spec), False
        members = _Members(self, entry, lambda part, data: None, ListingWarnings(), selection)
        with (self.root / entry.path).open(entry.size, min(most, 8 << 20)) as file:
            with suppress(*_DAMAGE):
                is_whole = members.read(file, shard.sequential, lambda: file.tell() > most and selection.has_seen_all)
            size = entry.size if is_whole else min(file.tell(), entry.size - 1)
        # Where it broke off, an image's JSON may be still to come.
        records = [one for one in members.records(is_whole) if is_whole or members.cells.get(one.id)]
        rows = [members.cells[one.id] or {} for one in records]
        return Probe(sum(selection.choose(rows, lambda at: records[at].id)), len(rows), size)

    def _selected(self, records: Sequence[Record], members: "_Members", selection: Selection) -> Iterator[Record]:
        """A fault that is met in the middle of a run only skips its sample."""
        verdicts, faults = selection.judge([members.cells[one.id] or {} for one in records])
        for at, record in enumerate(records):
            if (cells := members.cells[record.id]) is None:
                yield record._replace(skipped=record.skipped or values.NO_OBJECT)
            elif at in faults:
                yield record._replace(
                    skipped=faults[at][0], heading="a value is not of the type that data.filter takes"
                )
            elif verdicts[at] and self.stages:
                yield record._replace(
                    columns=values.for_stages(cells, self.stage_columns, members.texts.get(record.id))
                )
            elif verdicts[at]:
                yield record

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        entry = Entry(*shard.spec)
        self.check_unchanged(entry.path, entry.version)
        selection, warnings = Selection(self), ListingWarnings()
        members, damage = _Members(self, entry, keep, warnings, selection), None
        with (self.root / entry.path).open(entry.size) as file:
            try:
                members.read(file, shard.sequential)
            except _DAMAGE as error:
                damage = f"the tar is damaged or cut off after {text.count(len(members.images), 'image')} ({error})"
        records = members.records(is_whole=not damage)
        if selection:
            records = list(self._selected(records, members, selection))
        if members.pairs.remarks and not members.pairs.has_samples:
            records = [Record(f"{entry.path}/{members.pairs.remarks[0][1]}", (), {}, skipped=_ONLY_PAIRS)]
        if records and (warnings.serious or members.pairs.remarks):  # the listing saw only the start of one tar
            remarks = [(remark, warnings.examples[remark][0]) for remark in sorted(warnings.serious)]
            records[0] = records[0]._replace(remarks=(*remarks, *members.pairs.remarks))
        yield from records
        if damage:
            yield Record(entry.path, (), {}, skipped=damage)

    def versions(self, shard: Shard) -> dict[str, Version]:
        return Version.of_file(*shard.spec)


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

    def __init__(
        self, source: Source, entry: Entry, keep: Keep, warnings: ListingWarnings, selection: Selection
    ) -> None:
        self._options, self._entry, self._keep, self._warnings = source.options, entry, keep, warnings
        self.images: list[tuple[str, str, ImageRef]] = []
        self.unread_videos: list[str] = []
        self._is_sample = sample_test(source.options)
        self._partners: dict[tuple[str, str], list[ImageRef]] = defaultdict(list)  # by key and suffix
        self._texts: dict[tuple[str, str], list[Captions]] = defaultdict(list)
        self.error: JobError | None = None
        self._selection, self._objects = selection, defaultdict[str, list[Cells | None]](list)
        self.cells: dict[str, Cells | None] = {}
        """For each of `records`, those that the job uses, or None where its JSON is broken."""
        self.texts: dict[str, Collection[str] | None] = {}
        """For those with a row of a table, its `text_columns`."""
        self._address = str(source.root / entry.path)
        self._tables: dict[str, bytes] = {}
        self._room = documents.MAX_BYTES  # for tables that are not known to be metadata
        chosen = source.options.caption_column
        self._suffixes = [*([chosen.lstrip(".")] if chosen else _TEXT_SUFFIXES), "json"]  # the best first
        self._paired = source.options.paired_images
        self.pairs = TarPairs(source.options)
        self._paired_suffixes = sorted(self._paired.values(), key=len, reverse=True)  # mask.png also ends in png

    def read(self, file: IO[bytes], sequential: bool, is_enough: Callable[[], bool] = bool) -> bool:
        """Returns whether it has come to the end."""
        seen: dict[str, ImageRef | Captions] = {}
        links = []
        mode: Literal["r|*", "r:"] = "r|*" if sequential else "r:"
        with tarfile.open(fileobj=file, mode=mode, tarinfo=_Strict, ignore_zeros=True, errors="replace") as tar:
            for member in tar:
                if is_enough():
                    return False
                name = posixpath.normpath(member.name).lstrip("/")
                if is_junk(name) or member.isdir():
                    continue
                if is_video(name) and not self._options.reads_videos:
                    self.unread_videos.append(name)
                if member.islnk() or member.issym():
                    folder = posixpath.dirname(name) if member.issym() else ""
                    links.append((name, posixpath.normpath(posixpath.join(folder, member.linkname)).lstrip("/")))
                elif member.isreg() and (content := self._content_of(name, tar, member, sequential)) is not None:
                    seen[name] = content
                    self._add(name, content)
                elif suffix_of(name) in unread_videos.OTHER_SUFFIXES and self._options.reads_videos:
                    self._warnings.add(unread_videos.OTHER_CONTAINERS, name, serious=True)
                elif name not in self.unread_videos[-1:]:
                    self._warnings.add(_IGNORED, name)
        for name, target in links:
            if target in seen:
                self._add(name, seen[target])
            elif self._image_key(name) is not None:
                self._add(name, ImageRef(self._entry.path, self._entry.version))
        return True

    def records(self, is_whole: bool) -> list[Record]:
        keys, total = {key for key, _, _ in self.images}, Counter(name for _, name, _ in self.images)
        shown = thumbnails.named_after_videos(total) if self._options.reads_videos else set()
        clips = {key for key, name, _ in self.images if is_video(name)} if shown else set()
        own = {
            name: found
            for key, name, _ in self.images  # a thumbnail leaves its key's caption to the video
            if (found := self._own_captions(name if name in shown and key in clips else key, name, keys))
        }
        self.pairs.sort()
        try:
            known = self._metadata(own, self._warnings if is_whole else ListingWarnings())
        except JobError as error:  # met in the middle of a run, it must not stop it for good
            self._warnings.add("metadata that cannot be read", text.redact(str(error)), True, serious=True)
            known, self.error = metadata.Metadata(), error
        captioned = own.keys() | known.captions.keys()
        left_out = (known.companions | known.mentioned) - captioned
        apart, strays = known.set_apart(total, self.pairs.claimed(known), captioned)
        others = [name for name in total if name not in left_out and name not in apart]
        if shown:
            left_out |= thumbnails.find(others, captioned, self._warnings)
            others = [name for name in others if name not in left_out]
        left_out |= companions.find(others, captioned, self._warnings, self._options)
        stems = {name: key for key, name, _ in self.images if name not in left_out and name not in apart}
        self.pairs.match(stems, known, strays)
        described = known.rows or self._rows()
        refs = {name: ref for _, name, ref in self.images}
        records, times = [], Counter[str]()
        for key, name, ref in self.images:
            if name in apart:
                continue
            if name in left_out:
                self._warnings.add(_IGNORED, name)
                continue
            # WebDataset's own key ends at the first dot, as in 01.left.jpg beside 01.txt.
            folder, base = posixpath.split(key)
            short = posixpath.join(folder, base.partition(".")[0])
            found = own.get(name) or (self._captions(short) if short not in keys else [])
            # Where a name comes twice, the nth image takes the nth caption. A lone one takes the last, as a correction.
            nth, times[name] = times[name], times[name] + 1
            captions = Captions() if nth >= len(found) else found[-1 if total[name] == 1 else nth]
            if not found and known.captions.get(name):
                table = known.recoded.get(name)
                captions = Captions(tuple(known.captions[name]), table and f"{self._entry.path}/{table}")
            fields, skipped, heading = {"image": ref}, None, None
            for paired, suffix in self._paired.items():
                if partners := self._partners.get((key, suffix)) or self._partners.get(
                    (companions.subject_of(key), suffix)
                ):
                    fields[paired] = partners[min(nth, len(partners) - 1)]
                elif partner := known.paired.get(paired, {}).get(name):
                    fields[paired] = refs[partner.path]
                else:
                    skipped = f"it has no member that ends in .{suffix.lstrip('.')}"
            try:
                fields |= self.pairs.of(name, nth, total[name])
            except Unusable as error:
                skipped, heading = str(error), error.heading
            if not ref.is_embedded:
                fields, skipped, heading = {}, "it is a link to a file outside the tar", None
            sample_id = f"{self._entry.path}/{name}" + (f"#{nth + 1}" if nth else "")
            if self._selection:
                alike = (key, name, companions.subject_of(key), short)
                objects = next((self._objects[one] for one in alike if one in self._objects), [])
                self._add_cells(sample_id, objects[-1 if total[name] == 1 else nth :][:1], described.get(name, []))
            records.append(captions.add_to(Record(sample_id, (), fields, skipped=skipped, heading=heading)))
        return records

    def _add_cells(self, sample_id: str, objects: Sequence[Cells | None], rows: Sequence[metadata.Described]) -> None:
        self.cells[sample_id] = cells = objects[0] if objects else {}
        if rows and cells is not None:
            self.cells[sample_id] = {**cells, **rows[0].cells}
            self.texts[sample_id] = (
                None if (texts := rows[0].text_columns) is None else {*texts, *cells.keys() - rows[0].cells.keys()}
            )

    def _rows(self) -> dict[str, list[metadata.Described]]:
        """Of the tables inside, where no caption was needed from them."""
        with suppress(JobError):
            return (
                self._metadata((), ListingWarnings()).rows
                if self._selection and any(map(_is_metadata, self._tables))
                else {}
            )
        return {}

    def _own_captions(self, key: str, name: str, keys: set[str]) -> list[Captions]:
        if found := self._captions(key):
            return found
        others = (self._captions(other) for other in (name, companions.subject_of(key)) if other not in keys)
        return next(filter(None, others), [])

    def _metadata(self, captioned: Collection[str], warnings: ListingWarnings) -> metadata.Metadata:
        """What the tables inside say, as in a tar of a folder. It is needed only for pairs and missing captions."""
        images = {name: Entry(name, ref.size, "") for _, name, ref in self.images}
        if not self._tables or (len(captioned) == len(images) and not self.pairs):
            return metadata.Metadata()

        def locate(name: str) -> compressed.Member:
            if len(self._tables[name]) > documents.MAX_BYTES:
                raise JobError(
                    f"{self._address}/{name} is over the limit of {documents.MAX_BYTES >> 20} MB for a table in a tar. "
                    "Unpack the tar and give the folder."
                )
            return compressed.Member(f"{self._address}/{name}", self._tables[name])

        tables = metadata.Tables(
            "", images, locate, self._options, self._selection, self.pairs.claimed(metadata.Metadata())
        )
        owned = {stem for key, name, _ in self.images for stem in (key, name, key.partition(".")[0])}
        entries = [Entry(name, 0, "") for name in self._tables]
        if named := list(filter(metadata.is_metadata, entries)):
            return tables.read(named, warnings)
        return tables.guess(
            [one for one in entries if posixpath.splitext(one.path)[0] not in owned], captioned, warnings
        )

    def _captions(self, key: str) -> list[Captions]:
        choices = (self._texts.get((key, suffix), []) for suffix in self._suffixes)
        return next((found for found in choices if any(one.texts or one.skipped for one in found)), [])

    def _image_key(self, name: str) -> str | None:
        if self._options.image_column:
            return found[0] if (found := _split(name, [self._options.image_column])) else None
        key, suffix = posixpath.splitext(name)
        is_named = suffix in (".image", ".img") or (suffix == ".video" and self._options.reads_videos)
        return key if is_named or self._is_sample(suffix) else None

    def _content_of(
        self, name: str, tar: tarfile.TarFile, member: tarfile.TarInfo, sequential: bool
    ) -> ImageRef | Captions | None:
        if self._image_key(name) is not None or _split(name, self._paired_suffixes) or self.pairs.may_be(name):
            ref = ImageRef(self._entry.path, self._entry.version, member.size)
            if not sequential:
                return ref._replace(offset=member.offset_data)
            if member.size <= MAX_IMAGE_BYTES:
                is_clip = self._options.reads_videos and is_video(name)
                content = _pieces(tar, member) if is_clip else _content(tar, member, member.size)
                self._keep(str(member.offset_data), content)
            return ref._replace(part=str(member.offset_data))
        key, file = _split(name, self._suffixes), f"{self._entry.path}/{name}"
        if key and key[1] != "json":
            return columns.file_captions(_content(tar, member, MAX_CAPTION_BYTES), file, self._options)
        if _is_metadata(name):
            self._tables[name] = _content(tar, member, documents.MAX_BYTES + 1)
            return Captions()
        if not metadata.is_table(name):
            return None
        data = _content(tar, member, member.size if member.size <= self._room else _JSON_BYTES)
        found = caption_files.from_json(data, file, self._options) if key else None
        if key and self._selection:
            cells = values.json_object(data, self._options.encoding)
            self._objects[key[0]].append(None if cells is None else self._selection.narrowed(cells))
        if key and len(data) < member.size:
            return Captions(skipped=f"its JSON is over the limit of {_JSON_BYTES >> 20} MB")
        if not (found and found.texts) and member.size <= self._room:
            self._tables[name], self._room = data, self._room - len(data)
        return found

    def _add(self, name: str, content: ImageRef | Captions) -> None:
        if isinstance(content, ImageRef):
            self.pairs.add(name, content)
        if not isinstance(content, ImageRef):
            if caption_key := _split(name, self._suffixes):
                self._texts[caption_key].append(content)
        elif paired_key := _split(name, self._paired_suffixes):
            self._partners[paired_key].append(content)
        elif (key := self._image_key(name)) is not None:
            self.images.append((key, name, content))


def _is_metadata(name: str) -> bool:
    return metadata.is_metadata(Entry(name, 0, ""))


def _split(name: str, suffixes: Sequence[str]) -> tuple[str, str] | None:
    """A name's key, and the first of `suffixes` that follows it."""
    for suffix in suffixes:
        if name.lower().endswith(ending := f".{suffix.lstrip('.').lower()}"):
            return name[: -len(ending)], suffix
    return None


def _pieces(tar: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
    """So that the memory does not depend on a video's length."""
    file = tar.extractfile(member)
    assert file is not None
    return iter(partial(file.read, 4 << 20), b"")


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo, limit: int) -> bytes:
    file = tar.extractfile(member)
    assert file is not None
    return file.read(min(limit, member.size))
