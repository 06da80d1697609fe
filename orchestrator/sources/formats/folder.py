"""Loose image files, with captions from files beside them, from metadata files, or from kohya's folder names."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from orchestrator.errors import JobError
from orchestrator.sources import base
from orchestrator.sources.base import Contents, ImageRef, Keep, ListingWarnings, Record, Shard, Source
from orchestrator.sources.formats import metadata, rows
from orchestrator.sources.images import decoding
from orchestrator.storage import Entry, Location

CAPTION_SUFFIXES = (".txt", ".caption")
# `2024_trip`, `001_cats`, the date `12_25_2023` and a camera's `100_PANA` stay ordinary folders.
_KOHYA = re.compile(r"(?!\d{3}_[A-Z0-9]{4}$)([1-9]\d{0,2})_(?=.*[^\W\d_])(.+)")
# Camera raw files start like a TIFF, but Pillow would read only their thumbnail.
_NEVER_IMAGES = {".json", ".npz", ".npy", ".md", ".dng", ".cr2", ".nef", ".arw", ".orf", ".pef", ".bak", ".thm"}
_OVERRULED = "caption files overruled by a metadata row"
_UNREAD_TABLES = "ignored tables, which are read if named metadata.csv, .jsonl or .parquet"


def suffix_of(path: str) -> str:
    return path[len(_stem(path)) :].lower()


def _stem(path: str) -> str:
    stem, dot, suffix = path.rpartition(".")  # splitext costs seconds for each million files
    return stem if dot and "/" not in suffix else path


@functools.lru_cache(maxsize=1024)
def _kohya(root: str, folder: str) -> tuple[int, list[str]]:
    for name in (*reversed(folder.split("/")), root):
        if match := _KOHYA.fullmatch(name):
            return int(match[1]), [match[2].strip()]
    return 1, []


class Folder(Source):
    def scan(self, files: Sequence[Entry], warnings: ListingWarnings) -> Contents:
        tables = [entry for entry in files if metadata.is_metadata(entry.path)]
        by_path = {entry.path: entry for entry in files} if tables else {}
        known = metadata.read(self.root, tables, by_path, self.options, warnings)
        folders = {name: _PairedFolder(self, name) for name in self.options.paired if name not in known.paired}
        partners: dict[str, Mapping[str, Entry] | _PairedFolder] = {**known.paired, **folders}
        inside = tuple(one.inside for one in folders.values() if one.inside)
        images, caption_files = self._sort([one for one in files if not one.path.startswith(inside)], known, warnings)
        beside = _Beside(caption_files, images)

        shards, uncaptioned, used = [], 0, set()
        for repeats, group in itertools.groupby(images, lambda entry: self._kohya(entry.path)[0]):
            entries, remark = list(group), f"images with {repeats} repeats from a folder's name (data.kohya_folders)"
            for run in base.runs_of([entry.path for entry in entries]):
                spec = []
                for entry in entries[run]:
                    captions, caption_file = known.captions.get(entry.path), beside.find(entry.path)
                    if caption_file:
                        used.add(caption_file.path)
                    if captions and caption_file:
                        warnings.add(_OVERRULED, caption_file.path, about_captions=True)
                        caption_file = None
                    elif tables and captions is None and not caption_file:
                        warnings.add("images with no metadata row", entry.path)
                    if repeats > 1:
                        warnings.add(remark, entry.path)
                    if not captions and not caption_file:
                        captions = self._kohya(entry.path)[1]
                    uncaptioned += not (captions or (caption_file and caption_file.size))
                    paired = base.by_position({name: found.get(entry.path) for name, found in partners.items()})
                    spec.append([entry, captions or [], caption_file, *paired])
                name, size = entries[run.start].path, sum(entry.size for entry in entries[run])
                recoded = {one.path: known.recoded[one.path] for one in entries[run] if one.path in known.recoded}
                shards.append(Shard(name, len(spec), size, Shard.pack(spec), repeats, recoded=recoded))
        for entry in caption_files:
            if entry.path not in used:
                warnings.add("caption files that no image uses", entry.path, about_captions=True)
        return Contents(shards, uncaptioned < len(images), columns=known.columns, uncaptioned=uncaptioned)

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        for image, captions, caption_file, *paired in shard.spec:
            entries = {"image": image} | base.by_name(paired)
            fields = {name: ImageRef(path, version, size) for name, (path, size, version) in entries.items()}
            yield Record(image[0], tuple(captions), fields, Entry(*caption_file) if caption_file else None)

    def versions(self, shard: Shard) -> Mapping[str, base.Version]:
        found = {}
        for image, captions, *others in shard.spec:
            _, sizes, times = zip(*filter(None, (image, *others)), strict=True)
            found[image[0]] = base.Version((sizes, captions), times)
        return found

    def ids(self, shard: Shard) -> Iterator[str]:
        return (image[0] for image, *_ in shard.spec)

    def _sort(
        self, files: Sequence[Entry], known: metadata.Metadata, warnings: ListingWarnings
    ) -> tuple[list[Entry], list[Entry]]:
        """The images and the caption files."""
        images, caption_files = [], []
        unknown: dict[str, list[Entry]] = defaultdict(list)
        for entry in files:
            suffix = suffix_of(entry.path)
            if entry.path in known.companions:
                if not self.options.paired:
                    warnings.add("ignored images that another metadata column names", entry.path)
            elif suffix in decoding.SUFFIXES or entry.path in known.captions:
                images.append(entry)
            elif suffix in CAPTION_SUFFIXES:
                caption_files.append(entry)
            elif not metadata.is_metadata(entry.path):
                unknown[suffix].append(entry)
        with ThreadPoolExecutor(32) as threads:
            for suffix, entries in unknown.items():
                # A few files speak for their suffix, so that a million side files are not each opened.
                promising = suffix not in _NEVER_IMAGES and any(threads.map(self._is_image, entries[:64]))
                verdicts = threads.map(self._is_image, entries) if promising else itertools.repeat(False)
                for entry, is_image in zip(entries, verdicts, strict=False):
                    if is_image:
                        images.append(entry)
                    elif suffix in rows.SUFFIXES or entry.path.lower().endswith(("metadata.json", ".parquet")):
                        warnings.add(_UNREAD_TABLES, entry.path, about_captions=True)
                    else:
                        warnings.add("ignored files that are not images", entry.path)
        return sorted(images), caption_files

    def _is_image(self, entry: Entry) -> bool:
        try:
            return decoding.looks_like_image((self.root / entry.path).read(0, 16))
        except OSError:
            return False

    def _kohya(self, path: str) -> tuple[int, list[str]]:
        """The repeats and the caption that the nearest folder named like `10_name` gives."""
        return _kohya(self.root.name, path.rpartition("/")[0]) if self.options.kohya_folders else (1, [])


class _PairedFolder:
    """Finds an image's partner in the folder of a paired field."""

    def __init__(self, source: Source, name: str) -> None:
        where, prefix = source.options.paired[name], f"{source.root.path}/"
        folder = source.locate(where)
        if not folder.exists():
            folder = Location.parse(where, source.root.retry_seconds)
        found = [entry for entry in folder.walk() if suffix_of(entry.path) in decoding.SUFFIXES]
        if not found:
            raise JobError(f"data.{name} is neither a metadata column nor a folder of images: {folder}. Correct it.")
        self.inside = f"{folder.path.removeprefix(prefix)}/" if folder.path.startswith(prefix) else None
        self._name, self._folder, self._owners = name, folder, dict[str, str]()
        self._files = {key: entry for entry in sorted(found) for key in (_stem(entry.path), entry.path)}

    def get(self, path: str) -> Entry | None:
        below = path.partition("/")[2] if self.inside else ""  # images/a.jpg pairs with edges/a.png
        if (entry := next(filter(None, map(self._files.get, (path, _stem(path), below, _stem(below)))), None)) is None:
            return None
        if _stem(other := self._owners.setdefault(entry.path, path)) != _stem(path):
            raise JobError(
                f"Both {other} and {path} match the {self._name} image {entry.path}. "
                f"Give {self._folder} the same folders inside as the images have."
            )
        return entry._replace(path=self.inside + entry.path if self.inside else str(self._folder / entry.path))


class _Beside:
    """Finds an image's caption file: the same name with the last suffix swapped."""

    def __init__(self, caption_files: Sequence[Entry], images: Sequence[Entry]) -> None:
        preferred_last = sorted(caption_files, key=lambda entry: suffix_of(entry.path) == ".txt")
        self._exact = {_stem(entry.path): entry for entry in preferred_last}
        # `IMG.JPG` finds `img.txt`, unless that file has an image of exactly its name.
        strays = set(self._exact).difference(_stem(entry.path) for entry in images)
        self._loose = {metadata.loosely(stem): self._exact[stem] for stem in sorted(strays)}

    def find(self, path: str) -> Entry | None:
        stem = _stem(path)
        return self._exact.get(stem) or (self._loose.get(metadata.loosely(stem)) if self._loose else None)
