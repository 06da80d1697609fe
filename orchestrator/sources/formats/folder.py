"""Loose image files, with captions from files beside them, from metadata files, or from kohya's folder names."""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orchestrator.errors import JobError
from orchestrator.sources.base import Contents, ImageRef, Keep, ListingWarnings, Record, Shard, Source, runs_of
from orchestrator.sources.formats import metadata, rows
from orchestrator.sources.images import decoding
from orchestrator.storage import Entry, Location

CAPTION_SUFFIXES = (".txt", ".caption")
# `2024_trip`, `001_cats`, the date `12_25_2023` and a camera's `100_PANA` stay ordinary folders.
_KOHYA = re.compile(r"(?!\d{3}_[A-Z0-9]{4}$)([1-9]\d{0,2})_(?=.*[^\W\d_])(.+)")
# Camera raw files start like a TIFF, but Pillow would read only their thumbnail.
_NEVER_IMAGES = {".json", ".npz", ".npy", ".md", ".dng", ".cr2", ".nef", ".arw", ".orf", ".pef", ".bak", ".thm"}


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
    format = "folder"

    def scan(self, files: Sequence[Entry], notes: ListingWarnings) -> Contents:
        tables = [entry for entry in files if metadata.is_metadata(entry.path)]
        by_path = {entry.path: entry for entry in files} if tables else {}
        known = metadata.read(self.root, tables, by_path, self.options, notes)
        controls, inside = self._controls(known, by_path)
        pictures, caption_files = self._sort(files, known, inside, notes)
        beside = _Beside(caption_files, pictures)

        shards, uncaptioned, used = [], 0, set()
        for repeats, group in itertools.groupby(pictures, lambda entry: self._kohya(entry.path)[0]):
            entries = list(group)
            for run in runs_of([entry.path for entry in entries]):
                spec = []
                for entry in entries[run]:
                    captions, caption_file = known.captions.get(entry.path), beside.find(entry.path)
                    if caption_file:
                        used.add(caption_file.path)
                    if captions and caption_file:
                        notes.add("caption files overruled by a metadata row", caption_file.path)
                        caption_file = None
                    elif tables and captions is None and not caption_file:
                        notes.add("images with no metadata row", entry.path)
                    if repeats > 1:
                        notes.add(
                            f"images with {repeats} repeats from a folder's name (data.kohya_folders)", entry.path
                        )
                    if not captions and not caption_file:
                        captions = self._kohya(entry.path)[1]
                    uncaptioned += not (captions or (caption_file and caption_file.size))
                    spec.append([entry, captions or [], caption_file, controls(entry.path)])
                size = sum(entry.size for entry in entries[run])
                shards.append(Shard(entries[run.start].path, len(spec), size, Shard.pack(spec), repeats))
        for entry in caption_files:
            if entry.path not in used:
                notes.add("caption files that no image uses", entry.path)
        return Contents(shards, uncaptioned < len(pictures), columns=known.columns, uncaptioned=uncaptioned)

    def records(self, shard: Shard, keep: Keep) -> Iterator[Record]:
        for (path, size, version), captions, caption_file, control in shard.spec:
            pictures = {"image": ImageRef(path, version, size)}
            if control:
                pictures["control"] = ImageRef(control[0], control[2], control[1])
            unpaired = "it has no control image" if self.options.control and not control else None
            yield Record(path, tuple(captions), pictures, Entry(*caption_file) if caption_file else None, unpaired)

    def _sort(
        self, files: Sequence[Entry], known: metadata.Metadata, control_folder: str | None, notes: ListingWarnings
    ) -> tuple[list[Entry], list[Entry]]:
        """The images and the caption files."""
        pictures, caption_files = [], []
        unknown: dict[str, list[Entry]] = defaultdict(list)
        for entry in files:
            suffix = suffix_of(entry.path)
            if entry.path in known.companions or (control_folder and entry.path.startswith(control_folder)):
                if not self.options.control:
                    notes.add("ignored images that another metadata column names", entry.path)
            elif suffix in decoding.SUFFIXES or entry.path in known.captions:
                pictures.append(entry)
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
                        pictures.append(entry)
                    elif suffix in rows.SUFFIXES or entry.path.lower().endswith(("metadata.json", ".parquet")):
                        notes.add(
                            "ignored tables, which are read if named metadata.csv, .jsonl or .parquet", entry.path
                        )
                    else:
                        notes.add("ignored files that are not images", entry.path)
        return sorted(pictures), caption_files

    def _is_image(self, entry: Entry) -> bool:
        try:
            return decoding.looks_like_image((self.root / entry.path).read(0, 16))
        except OSError:
            return False

    def _kohya(self, path: str) -> tuple[int, list[str]]:
        """The repeats and the caption that the nearest folder named like `10_name` gives."""
        return _kohya(self.root.name, path.rpartition("/")[0]) if self.options.kohya_folders else (1, [])

    def _controls(self, known: metadata.Metadata, by_path: dict[str, Entry]) -> tuple[Any, str | None]:
        """A function from an image's path to its control image, and the control folder if it lies in the data."""
        if not self.options.control or known.has_control:
            return lambda path: by_path.get(known.controls.get(path, "")), None
        folder = self.locate(self.options.control)
        if not folder.exists():
            folder = Location.parse(self.options.control, self.root.retry_seconds)
        found = [entry for entry in folder.walk() if suffix_of(entry.path) in decoding.SUFFIXES]
        if not found:
            raise JobError(f"data.control is neither a metadata column nor a folder of images: {folder}. Correct it.")
        prefix = f"{self.root.path}/"
        inside = f"{folder.path.removeprefix(prefix)}/" if folder.path.startswith(prefix) else None
        by_name = {key: entry for entry in sorted(found) for key in (_stem(entry.path), entry.path)}

        users: dict[str, str] = {}

        def control_of(path: str) -> Entry | None:
            below = path.partition("/")[2] if inside else ""  # images/a.jpg pairs with control/a.png
            entry = next((by_name[key] for key in (path, _stem(path), below, _stem(below)) if key in by_name), None)
            if entry and _stem(other := users.setdefault(entry.path, path)) != _stem(path):
                raise JobError(
                    f"Both {other} and {path} match the control image {entry.path}. "
                    f"Give {folder} the same folders inside as the images have."
                )
            return entry and entry._replace(path=inside + entry.path if inside else str(folder / entry.path))

        return control_of, inside


class _Beside:
    """Finds an image's caption file: the same name with the last suffix swapped."""

    def __init__(self, caption_files: Sequence[Entry], pictures: Sequence[Entry]) -> None:
        preferred_last = sorted(caption_files, key=lambda entry: suffix_of(entry.path) == ".txt")
        self._exact = {_stem(entry.path): entry for entry in preferred_last}
        # `IMG.JPG` finds `img.txt`, unless that file has an image of exactly its name.
        strays = set(self._exact)
        strays.difference_update(_stem(entry.path) for entry in pictures)
        self._loose = {metadata.loosely(stem): self._exact[stem] for stem in sorted(strays)}

    def find(self, path: str) -> Entry | None:
        stem = _stem(path)
        return self._exact.get(stem) or (self._loose.get(metadata.loosely(stem)) if self._loose else None)
