"""Files that symbolic links put into a listing more than once."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from orchestrator.sources.base import ListingWarnings
from orchestrator.storage import Entry, Location

_ONCE = "files that are counted once, though a link leads to them again"
_AGAIN = "files that are trained on more than once, since several links lead to them"


def once(
    root: Location,
    files: Sequence[Entry],
    warnings: ListingWarnings,
    description: Callable[[Entry], Hashable] = lambda entry: None,
) -> list[Entry]:
    """Without the further paths to a file that is listed itself, unless they give it a `description` of their own."""
    if not root.is_local:
        return list(files)
    # Resolving a path is slow, so it is left to files that share their time and size, and done once for a folder.
    versions, by_target = Counter(entry.version for entry in files), defaultdict(list)
    real_folder = functools.cache(os.path.realpath)
    for entry in files:
        if versions[entry.version] > 1 and entry.size:
            folder, _, name = (path := f"{root.path}/{entry.path}").rpartition("/")
            by_target[os.path.realpath(path) if os.path.islink(path) else f"{real_folder(folder)}/{name}"].append(entry)

    inside, spare = os.path.realpath(root.path).rstrip("/") + "/", set()
    for target, group in by_target.items():
        if len(group) == 1:
            continue
        own = target.removeprefix(inside)
        first, *others = sorted(group, key=lambda entry: (not description(entry), entry.path != own, entry))
        is_listed, seen = any(entry.path == own for entry in group), {None, description(first)}
        for entry in others:
            if is_listed and description(entry) in seen:
                spare.add(entry.path)
                warnings.add(_ONCE, f"{entry.path} is {first.path}")
            else:
                seen.add(description(entry))
                warnings.add(_AGAIN, f"{entry.path} is {first.path}", serious=True)
    return [entry for entry in files if entry.path not in spare]
