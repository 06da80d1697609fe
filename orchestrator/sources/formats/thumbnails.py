"""Which stills of a folder or a tar only show one of its videos."""

import re
from collections.abc import Collection, Container

from orchestrator.sources.base import ListingWarnings
from orchestrator.sources.formats import companions
from orchestrator.sources.formats.paths import is_video, loosely, stem_of

LEFT_OUT = "thumbnails that are left out, since each is named after a video and has no caption of its own"

_WORD = r"(?:thumb(?:nail)?|poster|cover|preview|fanart|screenshot|still|(?:first|last|key)?[_\- ]?frame)s?"
_LABEL = re.compile(rf"[._\- ]{_WORD}(?:[_\- ]?\d+)?$|^{_WORD}[._\- ]")
_FOLDER = re.compile(rf"(?:.*[._\- ])?{_WORD}")


def named_after_videos(paths: Collection[str]) -> set[str]:
    """`fox.jpg`, `fox.mp4.jpg`, `fox.small.jpg`, `fox-poster.jpg` and `thumbnails/fox.jpg`, for `fox.mp4`.

    They do not share the video's caption. Names of masks and the like are left to `companions`.
    """
    videos = {loosely(name) for path in paths if is_video(path) for name in (path, stem_of(path))}
    names = {video.rpartition("/")[2] for video in videos}

    def shows_one(path: str) -> bool:
        folder, slash, name = loosely(companions.stem_of(path)).rpartition("/")
        subjects = {name, _LABEL.sub("", name)}
        subject, _, word = name.rpartition(".")
        if word[:1].isalpha() and not companions.is_for_companions(word):
            subjects.add(subject)
        if any(folder + slash + one in videos for one in subjects):
            return True
        return not names.isdisjoint(subjects) and any(map(_FOLDER.fullmatch, folder.split("/")))

    return {path for path in (paths if videos else ()) if not is_video(path) and shows_one(path)}


def find(paths: Collection[str], captioned: Container[str], warnings: ListingWarnings) -> set[str]:
    """The stills to leave out."""
    found = {path for path in named_after_videos(paths) if path not in captioned}
    for path in sorted(found):
        warnings.add(LEFT_OUT, path, serious=True)
    return found
