"""Which column of a table has the videos. It comes before one of images, which then has thumbnails or the stills."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.job import DataSet
from orchestrator.sources.formats import columns

_GOES_WITH = re.compile(r"mask|depth|thumb|preview|control|cond|canny|edge|pose|source|^src|orig|^ref|audio")

Rows = Sequence[Mapping[str, object]]


class Choice(NamedTuple):
    video: str
    still: str | None
    """For the rows without a video, where no row has both."""


def choose(
    names: Sequence[str], rows: Rows, options: DataSet, where: str, has_video: Callable[[str], bool]
) -> Choice | None:
    """`rows` are the first. `has_video` tells whether a column is sure to give a video in one of them."""
    taken = {*columns.of_pairs(names, options).values(), options.caption_column}
    taken.update(columns.named(names, one) for one in options.paired_images.values())
    free = [name for name in names if name not in taken and not _GOES_WITH.search(columns.plain(name))]
    stills = [name for name in free if columns.plain(name) in columns.FOR_IMAGES]
    found = list(filter(has_video, free))
    if not found:  # the first rows may be stills or addresses without an ending, or be of another split
        named = [name for name in free if columns.plain(name) in columns.FOR_VIDEOS]
        found = [name for name in named if not any(_has_both(rows, name, one) and _is_file(one) for one in stills)]
    if not found:
        return None
    video = columns.video_column(found, where)
    others = [name for name in stills if name != video and not _has_both(rows, video, name)]
    return Choice(video, others[0] if len(others) == 1 else None)


def _is_file(name: str) -> bool:
    """Whether a column of that name has the sample itself, and not the page that it came from or its picture."""
    return not re.search("url|uri|image|img", columns.plain(name))


def _has_both(rows: Rows, first: str, second: str) -> bool:
    return any(not (columns.is_empty(row.get(first)) or columns.is_empty(row.get(second))) for row in rows)
