"""kohya's folder names: `10_sks dog` gives its images 10 repeats and the caption `sks dog`."""

import functools
import re
from typing import NamedTuple

# `2024_trip`, `001_cats`, the date `12_25_2023` and a camera's `100_PANA` stay ordinary folders.
_NAME = re.compile(r"(?!\d{3}_[A-Z0-9]{4}$)(\d+)_(?=.*[^\W\d_])(.+)")
_REPEATS = re.compile(r"[1-9]\d{0,2}")
_DATE_OR_INDEX = re.compile(r"(19|20)\d\d(\d\d){0,2}|0\d*|\d{6,}")


class Meaning(NamedTuple):
    repeats: int = 1
    captions: tuple[str, ...] = ()
    remark: str | None = None
    is_surprising: bool = False


@functools.lru_cache(maxsize=1024)
def of_folder(root: str, folder: str) -> Meaning:
    """What the nearest such folder gives. `root` is the data set's path, of which the last name counts."""
    passed_over = Meaning()
    for name in (root.rpartition("/")[2], *folder.split("/"))[::-1]:
        if not (match := _NAME.fullmatch(name)):
            continue
        if _REPEATS.fullmatch(match[1]):
            remark = f"images with {match[1]} repeats from a folder's name (data.kohya_folders)"
            return Meaning(int(match[1]), (match[2].strip(),), remark if match[1] != "1" else None)
        remark = (
            "images that get no repeats or caption from their folder's name, as its number is over 999 or starts "
            "with 0 (for more repeats, set data.repeats)"
        )
        passed_over = Meaning(remark=remark, is_surprising=not _DATE_OR_INDEX.fullmatch(match[1]))
    return passed_over
