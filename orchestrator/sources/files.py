"""From `data.path` to the files that it means: a folder's, one file, or those that match a pattern."""

import fnmatch
import itertools
import posixpath
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from orchestrator.errors import JobError
from orchestrator.sources.base import ListingWarnings
from orchestrator.storage import Entry, Location

MAX_PATTERN_NAMES = 1_000_000
MAX_WILDCARD_PATTERNS = 10_000
_JUNK = re.compile(r"/(\.(?!\./)|(__MACOSX|@eaDir|\$RECYCLE\.BIN)/|(Thumbs\.db|desktop\.ini)$)", re.IGNORECASE)
_BRACES = re.compile(r"\{(\d+)\.\.(\d+)\}|\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[]")


def is_junk(path: str) -> bool:
    """Hidden files, and what operating systems and editors leave behind."""
    return _JUNK.search(f"/{path}") is not None


def find(location: Location, warnings: ListingWarnings) -> tuple[Location, list[Entry]]:
    """The folder that the files are relative to, and the files, sorted. Raises `FileNotFoundError` for none."""
    parts = location.path.split("/")
    special = [index for index, part in enumerate(parts) if _BRACES.search(part) or _WILDCARD.search(part)]
    try:
        entry = location.stat()
    except (FileNotFoundError, PermissionError):
        if not special:
            raise
    else:
        if entry is None:
            return location, _tidy(sorted(location.walk()), warnings)
        return location.parent, [entry._replace(path=location.name)]

    # A folder's own name may hold brackets, so the pattern starts at the first part that does not exist as written.
    start = next(
        index
        for index in special
        if index == special[-1] or location.is_web or not replace(location, path="/".join(parts[: index + 1])).exists()
    )
    root = replace(location, path="/".join(parts[:start]) or "/")
    patterns = list(dict.fromkeys(_expand("/".join(parts[start:]))))
    if any(_WILDCARD.search(pattern) for pattern in patterns):
        if len(patterns) > MAX_WILDCARD_PATTERNS:
            raise JobError(
                f"The braces of {location} make over {MAX_WILDCARD_PATTERNS:,} patterns with wildcards. "
                "Put a wildcard in place of the range."
            )
        matching = [entry for entry in sorted(root.walk()) if any(matches(entry.path, one) for one in patterns)]
        if not (files := _tidy(matching, warnings)):
            raise FileNotFoundError(location.path)
        return root, files
    return root, sorted(_stat_all(root, patterns))


def matches(path: str, pattern: str) -> bool:
    """Whether a file, or a folder above it, fits the pattern. `*` stays within a name; `**` crosses folders."""
    names = path.split("/")
    reached = {0}  # how many of the names the pattern so far can stand for
    for wanted in pattern.split("/"):
        if wanted == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(names) and fnmatch.fnmatchcase(names[at], wanted)}):
            return False
    return True


def _expand(pattern: str) -> Iterator[str]:
    choices: list[list[str]] = []
    total, end = 1, 0
    for match in _BRACES.finditer(pattern):
        low, high, listed = match.groups()
        total *= len(listed.split(",")) if listed else int(high) - int(low) + 1
        if not 0 < total <= MAX_PATTERN_NAMES:
            raise JobError(
                f"The pattern {pattern} must name between 1 and {MAX_PATTERN_NAMES:,} files. Correct its range."
            )
        names = listed.split(",") if listed else [str(n).zfill(len(low)) for n in range(int(low), int(high) + 1)]
        choices += [[pattern[end : match.start()]], names]
        end = match.end()
    return ("".join(pieces) + pattern[end:] for pieces in itertools.product(*choices))


def _stat_all(root: Location, names: list[str]) -> Iterator[Entry]:
    def files_of(name: str) -> list[Entry]:
        try:
            entry = (root / name).stat()
        except FileNotFoundError:
            raise JobError(f"data.path names {root / name}, which does not exist. Correct the pattern.") from None
        if entry:
            return [entry._replace(path=name)]
        return [one._replace(path=f"{name}/{one.path}") for one in (root / name).walk() if not is_junk(one.path)]

    with ThreadPoolExecutor(32) as threads:
        for start in range(0, len(names), 1024):  # in portions, so that a wrong range fails at once
            yield from itertools.chain.from_iterable(threads.map(files_of, names[start : start + 1024]))


def _tidy(files: list[Entry], warnings: ListingWarnings) -> list[Entry]:
    # A run folder inside the data holds sample grids, which must not be trained on.
    marked = [posixpath.dirname(entry.path) for entry in files if entry.path.endswith("/.orchestrator-run")]
    runs = tuple(f"{folder}/" for folder in marked)
    wanted = []
    for entry in files:
        if entry.path.startswith(runs):
            warnings.add("ignored files in run folders", entry.path)
        elif is_junk(entry.path):
            warnings.add("ignored hidden or system files", entry.path)
        else:
            wanted.append(entry)
    return wanted
