"""Where a folder of images keeps its references and masks: in a column, in a folder, or beside the pictures."""

import difflib
import os
import posixpath
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from orchestrator import text
from orchestrator.errors import JobError, Unusable
from orchestrator.job.data import MASK
from orchestrator.sources import hub, pairs
from orchestrator.sources.base import ListingWarnings, Source
from orchestrator.sources.files import is_junk
from orchestrator.sources.formats import matching, metadata
from orchestrator.sources.formats.matching import Candidates, Matches
from orchestrator.sources.formats.paths import is_image, is_video, stem_of
from orchestrator.storage import Entry, Location, is_uri


class FolderPairs:
    """It is false for a data set with neither `data.references` nor a file for `data.mask`."""

    def __init__(self, source: Source, files: Sequence[Entry]) -> None:
        self._source, self._located = source, pairs.located(source.options)
        self._matches: dict[str, Matches] = {}
        self._entries = {entry.path: entry for entry in self._nearby(files)} if self._located else {}
        listed = matching.by_name(self._entries.keys(), self._located)
        self._candidates = {field: self._find(where, listed[field]) for field, where in self._located.items()}

    def __bool__(self) -> bool:
        return bool(self._located)

    def claimed(self, known: metadata.Metadata) -> set[str]:
        """The files that a folder or a suffix makes references or masks. A column of that name outranks both."""
        return matching.claimed(self._candidates, known.named)

    def match(self, samples: Sequence[Entry], known: metadata.Metadata, strays: Collection[str]) -> None:
        """`strays` are what `Metadata.set_apart` gave."""
        stems = {entry.path: stem_of(entry.path) for entry in samples} if self else {}
        for field, where in self._located.items():
            setting = f"{pairs.setting_of(field)} is '{text.redact(where)}'"
            if field in known.named:
                self._look_up(known.named[field].files.values())
                found = known.matches(field, self._entries, strays)
            elif candidates := self._candidates[field]:
                found = candidates.match(stems, field)
            else:
                raise JobError(
                    f"{setting}, which is no metadata column, no folder of images in or beside {self._source.root}, "
                    f"and no suffix of a file there. {self._remedy(where)}"
                )
            if stems and not found.files:
                raise JobError(
                    f"{setting}, but no sample can be paired: {_why_none(found, stems, field in known.named)}"
                )
            self._matches[field] = found

    def report(self, samples: Sequence[Entry], warnings: ListingWarnings) -> None:
        for remark, path in matching.remarks_of(self._matches.values()):
            warnings.add(remark, path, serious=True)
        is_white = self._source.options.missing_masks == "white"
        for entry in samples if self else ():
            lacking = [field for field, found in self._matches.items() if entry.path not in found.files]
            if lacking == [MASK] and is_white and entry.path not in self._matches[MASK].faults:
                warnings.add(pairs.WITHOUT_MASK, entry.path, serious=True)
            elif lacking:
                remedy = " (see data.missing_masks)" if lacking[0] == MASK else ""
                warnings.add(f"samples that are skipped for their {pairs.noun_of(lacking[0])}{remedy}", entry.path)

    def of(self, sample: str) -> dict[str, object]:
        """What the sample's spec holds."""
        return matching.spec_of(sample, self._matches, self._entries, self._source.options)

    def _remedy(self, where: str) -> str:
        root, names = self._source.root, []
        if root.is_local and _real(root) == _real(Location.parse(where)):
            return "It is the samples' own folder. Name the other one."
        with suppress(OSError):
            names = [*os.listdir(root.path), *os.listdir(root.parent.path)] if root.is_local else []
        meant = difflib.get_close_matches(where, [name for name in names if name != where], 1, 0.8)
        if self._source.options.reads_videos and any(is_video(path) and where in path for path in self._entries):
            return "A video cannot be one. Give each clip a still image, which holds for all its frames."
        return f"Did you mean {meant[0]}?" if meant else "Correct it, or if this data set has none, set it to null."

    def _nearby(self, files: Sequence[Entry]) -> Sequence[Entry]:
        """A pattern, or one file, names only the pictures."""
        root, path = self._source.root, self._source.options.path
        if root.is_web or hub.is_name(path) or Location.parse(path).path == root.path:
            return files
        return [entry for entry in root.walk() if not is_junk(entry.path)]

    def _find(self, where: str, listed: Candidates) -> Candidates:
        root = self._source.root
        if is_uri(where) or where.startswith(("/", "~")):
            return self._folder(Location.parse(where, root.retry_seconds))
        if listed and not (listed.is_beside and where[0].isalnum()):
            return listed
        # A split may have left the folder out of the listing. `mask` means a folder before it means `gas_mask.jpg`.
        folder = near(root, where)
        return (self._folder(folder) or listed) if folder else (listed or self._folder(Location.parse(where)))

    def _folder(self, folder: Location) -> Candidates:
        root, real = (f"{_real(one).rstrip('/')}/" for one in (self._source.root, folder))
        if root.startswith(real):  # it holds the samples themselves
            return Candidates({})
        below = {}
        with suppress(NotADirectoryError):
            for entry in folder.walk():
                if is_image(entry.path) and not is_junk(entry.path):
                    path = real.removeprefix(root) + entry.path if real.startswith(root) else str(folder / entry.path)
                    self._entries[path], below[path] = entry._replace(path=path), entry.path
        return Candidates.in_folder(below, folder.name)

    def _look_up(self, named: Collection[Sequence[str]]) -> None:
        """A column may name files that were not listed, as those outside the folder."""

        def entry_of(path: str) -> Entry | None:
            with suppress(OSError, ValueError, JobError):
                if entry := self._source.locate(path).stat():
                    return entry._replace(path=path)
            return None

        unlisted = {path for paths in named for path in paths if path not in self._entries}
        with ThreadPoolExecutor(32) as threads:
            each = map if self._source.root.is_local and not any(map(is_uri, unlisted)) else threads.map
            self._entries |= {entry.path: entry for entry in filter(None, each(entry_of, unlisted))}


def near(root: Location, where: str) -> Location | None:
    """The folder of a relative path, in the data set's own or else beside it."""
    is_repository = root.scheme == "hf" and root.path.count("/") <= 2  # beside it lie its owner's other ones
    above = () if root.is_web else (root,) if is_repository else (root, root.parent)
    return next(filter(_exists, (replace(one, path=posixpath.normpath(f"{one.path}/{where}")) for one in above)), None)


def _exists(location: Location) -> bool:
    with suppress(OSError):  # the folder above the data may be closed to this user
        return location.exists()
    return False


def _real(location: Location) -> str:
    return os.path.realpath(location.path) if location.is_local else f"{location.scheme}://{location.path}"


def _why_none(found: Matches, samples: Mapping[str, str], is_column: bool) -> str:
    faults: dict[str, Unusable] = found.lost | found.faults
    if faults:
        return f"of {min(faults)}, {faults[min(faults)]}. Mend the names, or correct the setting."
    if is_column:
        return f"no row names both a picture, such as {min(samples)}, and a file in that column. Correct the table."
    unmatched = min(found.remarks[pairs.UNMATCHED])
    return f"{unmatched} is not named after a picture such as {min(samples)}. Give each its picture's name."
