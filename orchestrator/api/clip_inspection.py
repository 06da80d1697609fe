"""What `inspect` shows of videos."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from orchestrator.job import DataSet
from orchestrator.runfolder import JsonObject
from orchestrator.schedule import BucketKey, SampleDraw
from orchestrator.schedule.settings import Clips
from orchestrator.sources.base import ImageRef
from orchestrator.text import count

USUAL_FRAMES = (17, 33, 49, 65, 81)
"""Wan's, for videos that are inspected without a model."""
_STRIP_FRAMES = 9  # a clip of 8n + 1 frames is then cut into equal parts


def row_of(video: ImageRef, options: DataSet, drawn: tuple[BucketKey, SampleDraw] | None) -> JsonObject:
    """What a video adds to its sample's row."""
    clips, row = Clips.of(options), {"seconds": round(video.seconds, 6)}
    assert clips, "only then is a video indexed as one"
    if not drawn:
        return row | {"frames": None, "too_short": video.frames_at(clips.fps) < clips.frames[0]}
    frames = drawn[0].frames
    return row | {
        "frames": frames,
        "fps": clips.fps,
        "start": drawn[1].start,
        "clips": len(clips.starts_in(video, frames)),
    }


def strip(clip: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Evenly spaced frames side by side, from the first to the last, and their numbers."""
    numbers = np.linspace(0, len(clip) - 1, min(_STRIP_FRAMES, len(clip))).round().astype(int)
    return np.hstack(list(clip[numbers])), numbers.tolist()


@dataclass
class ClipTotals:
    """Of the usable samples, but for `too_short`."""

    videos: int = 0
    stills: int = 0
    clips: int = 0
    """All those that the videos can give. Each use of a video takes one."""
    seconds: float = 0
    seconds_in_clips: float = 0
    too_short: int = 0

    def add(self, row: JsonObject) -> None:
        if row["skipped"]:
            self.too_short += row.get("too_short", False)
        elif "frames" in row:
            self.videos, self.clips = self.videos + 1, self.clips + row["clips"]
            self.seconds += row["seconds"]
            self.seconds_in_clips += min(row["seconds"], row["clips"] * row["frames"] / row["fps"])
        else:
            self.stills += 1

    def to_dict(self) -> JsonObject:
        return {name: round(value, 3) for name, value in asdict(self).items()}

    def report(self, sets: Sequence[DataSet]) -> Iterator[str]:
        kinds = dict.fromkeys(filter(None, map(Clips.of, sets)))
        cuts = dict.fromkeys(f"{', '.join(map(str, one.frames))} frames at {one.fps:g} a second" for one in kinds)
        yield (
            f"Videos: {self.videos:,}, beside {count(self.stills, 'still')}, "
            f"cut to {'; or to '.join(cuts)} (data.frames, data.fps)"
        )
        if self.videos:
            cut = 1 - self.seconds_in_clips / self.seconds if self.seconds else 0
            yield (
                f"Clips: {self.clips:,}, of which each use of a video takes one. They hold "
                f"{self.seconds_in_clips:,.1f} of {self.seconds:,.1f} s, so {cut:.1%} is cut"
            )
        if self.too_short:
            yield f"Too short: {count(self.too_short, 'video')}. To use them, add a lower number to data.frames"
