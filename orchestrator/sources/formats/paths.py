"""The parts of a listed file's path, and which listed files a metadata file's cell means."""

import functools
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from orchestrator.job import DataSet
from orchestrator.sources import videos
from orchestrator.sources.formats import columns
from orchestrator.sources.images import decoding

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def stem_of(path: str) -> str:
    stem, dot, suffix = path.rpartition(".")  # splitext costs seconds for each million files
    return stem if dot and "/" not in suffix else path


def suffix_of(path: str) -> str:
    _, dot, suffix = path.rpartition(".")
    return f".{suffix.lower()}" if dot and "/" not in suffix else ""


def is_image(path: str) -> bool:
    return suffix_of(path) in decoding.SUFFIXES


def is_video(path: str) -> bool:
    return suffix_of(path) in videos.SUFFIXES


def is_image_or_video(path: str) -> bool:
    return (suffix := suffix_of(path)) in decoding.SUFFIXES or suffix in videos.SUFFIXES


def sample_test(options: DataSet) -> Callable[[str], bool]:
    """Whether a file may be one of the data set's samples, going by its ending."""
    return is_image_or_video if options.reads_videos else is_image


def loosely(path: str) -> str:
    """A path as macOS and Windows compare it."""
    return unicodedata.normalize("NFC", path).casefold()


def name_in(cell: object) -> object:
    """A name may be written as `{path}`, as a list of one, or as a number."""
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, dict):
        cell = cell.get("path")
    return str(cell) if type(cell) is int else cell


class Finder:
    """`root` is the address that `files` are relative to."""

    def __init__(self, root: str, files: Collection[str], options: DataSet) -> None:
        self._inside, self._files, self._is_sample = f"{root.rstrip('/')}/", files, sample_test(options)

    def __call__(self, cell: object, table: str, moved: tuple[str, str] | None = None) -> Sequence[str]:
        """Several only for a name without its suffix, which means a video before its thumbnail.

        `moved` is what `moved_folder` gave.
        """
        if not isinstance(cell := name_in(cell), str) or not cell.strip():
            return []
        written = columns.path_of(cell, "")
        if moved:
            tries = [moved[1] + written.removeprefix(moved[0])] if written.startswith(moved[0]) else []
        else:
            beside = posixpath.join(posixpath.dirname(table), cell)
            tries = [beside, columns.path_of(cell, table).removeprefix(self._inside), written]
        if exact := next((path for path in tries[:2] if path in self._files), None):
            return [exact]
        for path in tries:
            if len(alike := self._loose.get(loosely(path), [])) == 1:
                return alike
        for path in tries:
            if found := self._by_stem.get(loosely(path)):
                return _videos_first([one for one in found if stem_of(one) == path] or found)
        return []

    def moved_folder(
        self, cells: Iterable[object], table: str, wanted: Callable[[str], bool]
    ) -> tuple[str, str] | None:
        """The folder that the cells name and the listed one that stands for it, if one pair explains them best.

        Cells may hold another machine's paths, or bare names of images that lie in a folder.
        """
        votes: Counter[tuple[str, str]] = Counter()
        names = (name for name in map(name_in, cells) if isinstance(name, str) and "://" not in name)
        for path in {columns.path_of(name, "") for name in names}:
            *folders, name = path.split("/")
            found = self._by_name.get(loosely(stem_of(name) if self._is_sample(name) else name), [])
            found = [one for one in found[:100] if is_image(one)] if is_image(name) else _videos_first(found[:100])
            for listed in {posixpath.dirname(one) for one in found if wanted(one)}:
                old, new = list(folders), listed.split("/") if listed else []
                while old and new and old[-1] == new[-1]:
                    del old[-1], new[-1]
                is_foreign = _ABSOLUTE.match(path) and not path.startswith(self._inside)
                # test/1.jpg does not mean train/1.jpg.
                if not old or is_foreign or (not _ABSOLUTE.match(path) and "/".join(new) == posixpath.dirname(table)):
                    votes["".join(f"{one}/" for one in old), "".join(f"{one}/" for one in new)] += 1
        best = votes.most_common(2)
        return best[0][0] if len(best) == 1 or (best and best[0][1] > best[1][1]) else None

    @functools.cached_property
    def _loose(self) -> Mapping[str, list[str]]:
        return grouped(self._files, loosely)

    @functools.cached_property
    def _by_stem(self) -> Mapping[str, list[str]]:
        return grouped(filter(self._is_sample, self._files), lambda path: loosely(stem_of(path)))

    @functools.cached_property
    def _by_name(self) -> Mapping[str, list[str]]:
        return grouped(filter(self._is_sample, self._files), lambda path: loosely(stem_of(path).rpartition("/")[2]))


def _videos_first(paths: list[str]) -> list[str]:
    return list(filter(is_video, paths)) or paths


def grouped(paths: Iterable[str], key: Callable[[str], str]) -> Mapping[str, list[str]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return groups
