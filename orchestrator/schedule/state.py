"""What a cursor needs beside its numbers to mean the same place after the data has changed. Checkpoints hold it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.schedule.buckets import Size
from orchestrator.schedule.windows import Visit

FILE = "data.json"


class Member(NamedTuple):
    """A sample that was usable when its window was opened."""

    shard: int
    id: str
    width: int
    height: int
    transforms: int = 0
    references: tuple[Size, ...] = ()
    frames: int = 1
    """With the four before it, its `Shape`."""

    @property
    def stored(self) -> tuple[object, ...]:
        """Without the last three where they are unused."""
        return self if self.frames > 1 else self[:6] if self.transforms or self.references else self[:4]

    @staticmethod
    def read(stored: Sequence[Any]) -> "Member":
        member = Member(*stored)
        if len(stored) == 4:
            return member
        return member._replace(references=tuple((width, height) for width, height in member.references))


class Window(NamedTuple):
    """Its members fix its order, whatever is mended or damaged afterwards."""

    epoch: int
    number: int
    members: Sequence[Member]


class Replacement(NamedTuple):
    """Windows that take the place of one that was under way."""

    number: int
    done: float
    """The share of that window which lay before them."""
    windows: Sequence[Sequence[Visit]]


class Relisting(NamedTuple):
    """A listing that a run took up, and how many files, or in a folder samples, differed from the one before."""

    step: int
    listing: str
    added: int
    changed: int
    removed: int
    touched: int


@dataclass(frozen=True)
class DataState:
    listing: str = ""
    """The key of the newest listing. All samples are read through it, and later epochs are cut from it."""
    epoch: int = 0
    """The latest that has begun."""
    epoch_listing: str = ""
    """The key of the listing that it was cut from."""
    window: Window | None = None
    """The latest that was opened. None before the first step, and in a checkpoint that has no `FILE`."""
    holdout: Sequence[Member] | None = None
    """With the numbers of the newest listing's shards, or -1 for a sample that it lacks."""
    missed: Sequence[Visit] = ()
    """The epoch's draws that could not be used."""
    replacements: Sequence[Replacement] = ()
    """Within the epoch."""
    relistings: Sequence[Relisting] = ()
    warnings: Sequence[str] = ()
    """Of what earlier steps were trained through."""
    unusable: frozenset[str] = field(default=frozenset(), compare=False)
    """Where `window` is not recorded, the samples that the window under way left out. It is not stored."""

    def to_bytes(self) -> bytes:
        stored: dict[str, object] = {key: one for key, one in vars(self).items() if key != "unusable"}
        stored["window"] = self.window and (*self.window[:2], [one.stored for one in self.window.members])
        stored["holdout"] = None if self.holdout is None else [one.stored for one in self.holdout]
        return json.dumps(stored).encode()

    @staticmethod
    def from_bytes(data: bytes) -> "DataState":
        stored = json.loads(data)
        if window := stored["window"]:
            stored["window"] = Window(window[0], window[1], [Member.read(one) for one in window[2]])
        stored["holdout"] = stored["holdout"] and [Member.read(one) for one in stored["holdout"]]
        stored["missed"] = [Visit(*one) for one in stored["missed"]]
        stored["replacements"] = [
            Replacement(number, done, [[Visit(*one) for one in visits] for visits in windows])
            for number, done, windows in stored["replacements"]
        ]
        stored["relistings"] = [Relisting(*one) for one in stored["relistings"]]
        return DataState(**stored)
