"""Loose image files, with captions from files beside them, from metadata files, or from kohya's folder names."""

import itertools
import os
import threading
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.job.data import PAIRED_FIELDS
from orchestrator.sources import base, links, videos
from orchestrator.sources.base import Contents, ImageRef, Keep, ListingWarnings, Record, Shard, Source
from orchestrator.sources.captions import MAX_CAPTION_BYTES
from orchestrator.sources.filtering.selection import Selection
from orchestrator.sources.formats import (
    caption_files,
    companions,
    kohya,
    line_lists,
    metadata,
    thumbnails,
    unread_videos,
)
from orchestrator.sources.formats.folder_columns import FolderColumns
from orchestrator.sources.formats.folder_pairs import FolderPairs
from orchestrator.sources.formats.matching import SKIPPED
from orchestrator.sources.formats.paths import sample_test, stem_of, suffix_of
from orchestrator.sources.images import decoding
from orchestrator.storage import Entry, Location, is_uri

# Camera raw files start like a TIFF, but Pillow would read only their thumbnail.
_NEVER_IMAGES = {".npz", ".npy", ".md", ".dng", ".cr2", ".nef", ".arw", ".orf", ".pef", ".bak", ".thm"}
# Sound, and the small copies that cameras keep of each video, start as videos do.
_NEVER_VIDEOS = {".m4a", ".m4b", ".mka", ".weba", ".lrv", ".lrf", ".part", ".crdownload"}
_OVERRULED = "caption files overruled by a metadata row"
_NAMED_ELSEWHERE = "ignored images that another metadata column names"
_NO_KEY = "JSON files beside images that are invalid or have no caption (name another key in data.caption_column)"
_JSON_PROBES = 256
_surveying = threading.Lock()


class _Survey(NamedTuple):
    """The samples, and what goes with each."""

    images: list[Entry]
    caption_files: dict[str, Entry]
    partners: dict[str, "Mapping[str, Entry] | _PairedFolder"]
    known: metadata.Metadata
    has_tables: bool
    columns: FolderColumns
    pairs: FolderPairs


class Folder(Source):
    _columns: FolderColumns | None = None

    def _survey(self, files: Sequence[Entry], selection: Selection, warnings: ListingWarnings) -> _Survey:
        tables, lists = list(filter(metadata.is_metadata, files)), set[str]()
        if self.options.reads_videos and not tables:
            tables, lists = _line_lists(files)
        pairs, known = FolderPairs(self, files), metadata.Metadata()
        claimed = pairs.claimed(known)
        if tables:
            known = self._tables(files, selection, claimed).read(tables, warnings)
        if tables and isinstance(tables[0], metadata.Chosen):
            files = self._described(files, tables[0], known)
        folders = {name: _PairedFolder(self, name) for name in self.options.paired_images if name not in known.paired}
        inside = tuple(one.inside for one in folders.values() if one.inside)
        files = [one for one in files if not one.path.startswith(inside)] if inside else files
        files = [one for one in files if one.path not in lists] if lists else files
        images, texts, other_tables = self._sort(files, known, warnings)
        shown = thumbnails.named_after_videos([one.path for one in images]) if self.options.reads_videos else set()
        objects = caption_files.beside(images, list(filter(_is_json, other_tables)), shown) if selection else {}
        beside, other_tables = self._caption_files(images, shown, texts, other_tables, known, warnings)

        unpaired = [name for name, folder in folders.items() if not folder]
        if other_tables and not tables and (unpaired or pairs or len(beside) < len(images)):
            known = self._tables(files, selection, claimed).guess(other_tables, beside, warnings)
        else:
            for entry in other_tables:
                warnings.add(metadata.UNREAD, entry.path, about_captions=True)
        for name in set(unpaired) - known.paired.keys():
            where = folders[name].location
            raise JobError(f"data.{name} is neither a metadata column nor a folder of images: {where}. Correct it.")
        partners: dict[str, Mapping[str, Entry] | _PairedFolder] = {**known.paired}
        partners |= {name: folder for name, folder in folders.items() if folder}
        strays = set[str]()
        if pairs:
            paths, captioned = [entry.path for entry in images], beside.keys() | known.captions.keys()
            left_out, strays = known.set_apart(paths, pairs.claimed(known), captioned)
            images = [entry for entry in images if entry.path not in left_out]
        images = self._samples(images, beside, known, warnings)
        pairs.match(images, known, strays)
        columns = FolderColumns(self, selection, known, objects)
        return _Survey(images, beside, partners, known, bool(tables), columns, pairs)

    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        selection, kept = Selection(self), None
        images, beside, partners, known, has_tables, columns, pairs = self._survey(files, selection, warnings)
        if selection.filter:
            images, kept = columns.choose(images, warnings)
        elif selection:
            columns.probe()
        pairs.report(images, warnings)
        shards, uncaptioned = [], 0
        alone: Sequence[Entry | None] = base.by_position({})
        meanings = {entry.path: self._kohya(entry.path) for entry in images}
        for repeats, group in itertools.groupby(images, lambda entry: meanings[entry.path].repeats):
            entries = list(group)
            for run in base.runs_of([entry.path for entry in entries]):
                spec = []
                for entry in entries[run]:
                    captions, caption_file = known.captions.get(entry.path), beside.get(entry.path)
                    if captions and caption_file:
                        warnings.add(_OVERRULED, caption_file.path, about_captions=True)
                        caption_file = None
                    elif (has_tables or known.captions) and captions is None and not caption_file:
                        warnings.add("images with no metadata row", entry.path)
                    if (meaning := meanings[entry.path]).remark:
                        warnings.add(meaning.remark, entry.path, serious=meaning.is_surprising)
                    if meaning.captions and not captions and (not caption_file or _is_json(caption_file)):
                        captions = list(meaning.captions)
                    uncaptioned += not (captions or (caption_file and caption_file.size))
                    paired = alone
                    if partners or pairs:
                        own = {name: found.get(entry.path) for name, found in partners.items()}
                        paired = base.by_position(own | pairs.of(entry.path))
                    spec.append([entry, captions or [], caption_file, *paired])
                name, size = entries[run.start].path, sum(entry.size for entry in entries[run])
                recoded = {one.path: known.recoded[one.path] for one in entries[run] if one.path in known.recoded}
                shards.append(Shard(name, len(spec), size, Shard.pack(spec), repeats, recoded=recoded))
        names = list(dict.fromkeys([*known.columns, *selection.names]))
        return Contents(shards, uncaptioned < len(images), columns=names, uncaptioned=uncaptioned, kept=kept)

    def columns_of(self, record: Record) -> Mapping[str, object]:
        with _surveying:
            if self._columns is None:
                self._columns = self._survey(self.find_files(), Selection(self), ListingWarnings()).columns
        return self._columns.for_stages(record.id)

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        for image, captions, caption_file, *paired in shard.spec:
            entries = {"image": image} | base.by_name(paired)
            skipped, heading = entries.pop(SKIPPED, (None, None))
            fields = {name: ImageRef(path, version, size) for name, (path, size, version) in entries.items()}
            file = Entry(*caption_file) if caption_file else None
            yield Record(image[0], tuple(captions), fields, file, skipped, heading=heading)

    def versions(self, shard: Shard) -> Mapping[str, base.Version]:
        found = {}
        for image, captions, caption_file, *paired in shard.spec:
            files = base.by_name(paired)
            is_skipped = bool(files.pop(SKIPPED, None))
            _, sizes, times = zip(*filter(None, (image, caption_file, *files.values())), strict=True)
            # A row may come to name another file of the same size. One outside the data may move with it.
            names = {name: _shortened(path) for name, (path, *_) in files.items() if name not in PAIRED_FIELDS}
            found[image[0]] = base.Version((sizes, captions, names, is_skipped), times)
        return found

    def ids(self, shard: Shard) -> Iterator[str]:
        return (image[0] for image, *_ in shard.spec)

    def _tables(self, files: Sequence[Entry], selection: Selection, claimed: Container[str]) -> metadata.Tables:
        by_path = {entry.path: entry for entry in files}
        return metadata.Tables(self.root.uri, by_path, lambda path: self.root / path, self.options, selection, claimed)

    def _described(self, files: Sequence[Entry], table: Entry, known: metadata.Metadata) -> list[Entry]:
        if not known.captions:
            raise JobError(
                f"{self.root / table.path} names no image in or below its folder. Put it with the images, or name "
                "their column in data.image_column. For URLs, images in cells or files elsewhere, write it as JSON "
                "Lines under a name that ends in .jsonl, or as plain Parquet."
            )
        return [entry for entry in files if entry.path in known.captions]

    def _sort(
        self, files: Sequence[Entry], known: metadata.Metadata, warnings: ListingWarnings
    ) -> tuple[list[Entry], list[Entry], list[Entry]]:
        """The images, the text files, and the JSON files and tables that are not known to be metadata."""
        images, texts, tables = list[Entry](), list[Entry](), list[Entry]()
        unknown: dict[str, list[Entry]] = defaultdict(list)
        is_sample, unread = sample_test(self.options), list[str]()
        for entry in files:
            if (suffix := suffix_of(entry.path)) in videos.SUFFIXES:
                unread.append(entry.path)
            if entry.path in known.companions:
                if not self.options.paired:
                    warnings.add(_NAMED_ELSEWHERE, entry.path)
            elif is_sample(entry.path) or entry.path in known.captions:
                images.append(entry)
            elif suffix in caption_files.TEXT_SUFFIXES:
                texts.append(entry)
            elif not metadata.is_metadata(entry):
                (tables if metadata.is_table(entry.path) else unknown[suffix]).append(entry)
        with ThreadPoolExecutor(32) as threads:
            for suffix, entries in unknown.items():
                # A few files speak for their suffix, so that a million side files are not each opened.
                promising = suffix not in _NEVER_IMAGES and any(threads.map(self._is_image, entries[:64]))
                verdicts = threads.map(self._is_image, entries) if promising else itertools.repeat(False)
                for entry, is_image in zip(entries, verdicts, strict=False):
                    if is_image:
                        images.append(entry)
                    elif suffix == ".parquet":
                        warnings.add(metadata.UNREAD, entry.path, about_captions=True)
                    elif suffix in unread_videos.OTHER_SUFFIXES and self.options.reads_videos:
                        warnings.add(unread_videos.OTHER_CONTAINERS, entry.path, serious=True)
                    elif suffix not in videos.SUFFIXES:
                        warnings.add("ignored files that are not images", entry.path)
        if unread and not self.options.reads_videos:
            _remark_on_videos([one.path for one in images], unread, warnings)
        return sorted(images), texts, tables

    def _caption_files(
        self,
        images: Sequence[Entry],
        shown: Container[str],
        texts: Sequence[Entry],
        tables: Sequence[Entry],
        known: metadata.Metadata,
        warnings: ListingWarnings,
    ) -> tuple[dict[str, Entry], list[Entry]]:
        """Each image's caption file, and those of `tables` that belong to no single image. `shown` are thumbnails."""
        found = caption_files.beside(images, texts, shown)
        taken = {file.path for file in found.values()}
        for entry in texts:
            if entry.path not in taken:
                warnings.add("caption files that no image uses", entry.path, about_captions=True)

        if not tables:
            return found, []
        objects = caption_files.beside(images, list(filter(_is_json, tables)), shown)
        with_text = {path for path in objects if path in found and found[path].size}
        # As in a tar, a key that the job names outranks a text file.
        wanted = {
            path: file
            for path, file in objects.items()
            if not known.captions.get(path) and (self.options.caption_column or path not in with_text)
        }
        captioned, used = self._with_captions(sorted(set(wanted.values()))), set(objects.values())
        for path, file in wanted.items():
            if file in captioned:
                found[path] = file
            elif path in with_text:
                continue
            elif file.size > MAX_CAPTION_BYTES:
                warnings.add(f"ignored JSON files beside images, of over {MAX_CAPTION_BYTES >> 10} kB", file.path, True)
            else:
                warnings.add(_NO_KEY, file.path, about_captions=True)
        return found, [entry for entry in tables if entry not in used]

    def _with_captions(self, files: Sequence[Entry]) -> set[Entry]:
        """The JSON files that may hold a caption. Of many, a few speak for the rest, which are read when indexed."""

        def has_caption(file: Entry) -> bool | None:
            """None for a broken file."""
            try:
                found = caption_files.from_json((self.root / file.path).read(0, file.size), file.path, self.options)
            except OSError:
                return True  # the index names the fault
            return None if found is None else bool(found.texts or found.skipped)

        files = [file for file in files if file.size <= MAX_CAPTION_BYTES]
        probes = files[:: len(files) // _JSON_PROBES + 1]
        with ThreadPoolExecutor(32) as threads:
            verdicts = dict(zip(probes, threads.map(has_caption, probes), strict=True))
        # Among files with captions a broken one is kept, so that the index names it.
        return {file for file in files if verdicts.get(file) is not False} if any(verdicts.values()) else set()

    def _samples(
        self, images: Sequence[Entry], beside: Mapping[str, Entry], known: metadata.Metadata, warnings: ListingWarnings
    ) -> list[Entry]:
        """Without the images that go with another, or that are another under a second path."""

        def description(entry: Entry) -> Hashable:
            file = beside.get(entry.path)
            caption = known.captions.get(entry.path) or (file and [os.path.realpath((self.root / file.path).path)])
            meaning = self._kohya(entry.path)
            return (meaning.repeats, *(caption or meaning.captions)) if caption or meaning.captions else None

        captioned = beside.keys() | known.captions.keys()
        named = known.mentioned - captioned
        for path in sorted(named) if not self.options.paired else ():
            warnings.add(_NAMED_ELSEWHERE, path)
        named.update(partner.path for partners in known.paired.values() for partner in partners.values())
        named -= known.captions.keys()
        others = [entry.path for entry in images if entry.path not in named]
        if self.options.reads_videos:
            named |= thumbnails.find(others, captioned, warnings)
            others = [path for path in others if path not in named]
        named |= companions.find(others, captioned, warnings, self.options)
        return links.once(self.root, [entry for entry in images if entry.path not in named], warnings, description)

    def _is_image(self, entry: Entry) -> bool:
        try:
            head = (self.root / entry.path).read(0, 16)
        except OSError:
            return False
        may_be_video = self.options.reads_videos and suffix_of(entry.path) not in _NEVER_VIDEOS
        return decoding.looks_like_image(head) or (may_be_video and videos.looks_like_video(head))

    def _kohya(self, path: str) -> kohya.Meaning:
        return (
            kohya.of_folder(self.root.path, path.rpartition("/")[0]) if self.options.kohya_folders else kohya.Meaning()
        )


def _line_lists(files: Sequence[Entry]) -> tuple[list[Entry], set[str]]:
    """The lists of videos, and the paths of all the lists."""
    named = {one.path: one for one in files if one.path.endswith(line_lists.NAMES)}
    found = {path: others for path in named if (others := line_lists.partners(path, named))}
    return [named[path] for path in found], {*found, *itertools.chain(*found.values())}


def _remark_on_videos(images: Sequence[str], unread: Sequence[str], warnings: ListingWarnings) -> None:
    """A metadata file may have put some of them among the `images`."""
    paths = {*images, *unread}
    has_stills = len(unread) + len(thumbnails.named_after_videos(paths)) < len(paths)
    for path in unread:
        warnings.add(unread_videos.PASSED_OVER if has_stills else unread_videos.ONLY_VIDEOS, path)


def _shortened(path: str) -> str:
    return "/".join(path.split("/")[-2:]) if is_uri(path) or path.startswith("/") else path


def _is_json(entry: Entry) -> bool:
    return suffix_of(entry.path) == ".json"


class _PairedFolder:
    """Finds an image's partner in the folder of a paired field. It is false if there is no such folder of images."""

    def __init__(self, source: Source, name: str) -> None:
        where, prefix = source.options.paired[name], f"{source.root.path}/"
        folder = source.locate(where)
        if not folder.exists():
            folder = Location.parse(where, source.root.retry_seconds)
        found = [entry for entry in folder.walk() if suffix_of(entry.path) in decoding.SUFFIXES]
        self.inside = f"{folder.path.removeprefix(prefix)}/" if folder.path.startswith(prefix) else None
        self._name, self.location, self._owners = name, folder, dict[str, str]()
        self._files = {key: entry for entry in sorted(found) for key in (stem_of(entry.path), entry.path)}

    def __bool__(self) -> bool:
        return bool(self._files)

    def get(self, path: str) -> Entry | None:
        below = path.partition("/")[2] if self.inside else ""  # images/a.jpg pairs with edges/a.png
        if (
            entry := next(filter(None, map(self._files.get, (path, stem_of(path), below, stem_of(below)))), None)
        ) is None:
            return None
        if stem_of(other := self._owners.setdefault(entry.path, path)) != stem_of(path):
            raise JobError(
                f"Both {other} and {path} match the {self._name} image {entry.path}. "
                f"Give {self.location} the same folders inside as the images have."
            )
        return entry._replace(path=self.inside + entry.path if self.inside else str(self.location / entry.path))
