"""finetrainers' layout: line by line, `videos.txt` names the files and `prompts.txt` captions them."""

import posixpath
from collections.abc import Callable, Container, Sequence

from orchestrator import text
from orchestrator.errors import JobError
from orchestrator.sources.formats import compressed, documents
from orchestrator.sources.formats.rows import Row

_VIDEOS = ("videos.txt", "video.txt")
_PROMPTS = ("prompts.txt", "prompt.txt", "captions.txt")
_FIRST_FRAMES = "images.txt"
NAMES = (*_VIDEOS, *_PROMPTS, _FIRST_FRAMES)


def partners(path: str, files: Container[str]) -> list[str]:
    """For a list of videos: that of their captions, and any of their first frames. Empty for every other file."""
    folder, _, name = path.rpartition("/")
    if name not in _VIDEOS:
        return []
    prompts = [one for one in (posixpath.join(folder, name) for name in _PROMPTS) if one in files]
    frames = posixpath.join(folder, _FIRST_FRAMES)
    return [prompts[0], *[frames] * (frames in files)] if prompts else []


def read(lists: Sequence[str], locate: Callable[[str], compressed.File], encoding: str | None) -> list[Row]:
    """`lists` are that of the videos, and its `partners`."""
    (videos, _), (prompts, recoded), *further = (_lines(locate(one), encoding) for one in lists)
    if len(videos) != len(prompts) or any(prompt and not video for video, prompt in zip(videos, prompts, strict=True)):
        videos, prompts = list(filter(None, videos)), list(filter(None, prompts))
    if len(videos) != len(prompts):
        raise JobError(
            f"{locate(lists[0])} has {text.count(len(videos), 'line')}, and {locate(lists[1])} has {len(prompts):,}. "
            "Give each video one line in both, in the same order."
        )
    pairs = [(video, prompt) for video, prompt in zip(videos, prompts, strict=True) if video]
    frames = iter([line for lines, _ in further for line in lines if line])
    return [
        Row({"video": video, "prompt": prompt, "first_frame": next(frames, "")}, recoded) for video, prompt in pairs
    ]


def _lines(file: compressed.File, encoding: str | None) -> tuple[list[str], bool]:
    """With whether they were recoded."""
    try:
        written, recoded = text.read(documents.content(file), encoding)
    except UnicodeError as error:
        raise JobError(f"{file} is {error}.") from None
    return [line.strip() for line in text.with_plain_newlines(written).rstrip().split("\n")], recoded
