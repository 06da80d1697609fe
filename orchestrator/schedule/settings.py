"""The part of a job that the schedule reads."""

from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.job import DataSet, Job
from orchestrator.job.data import DataOptions
from orchestrator.sources.base import ImageRef


class Clips(NamedTuple):
    """How a data set's videos are cut."""

    frames: tuple[int, ...]
    """Rising."""
    fps: float
    variants: int

    @staticmethod
    def of(options: DataOptions) -> "Clips | None":
        return Clips(tuple(options.frames), options.frame_rate, options.clip_variants) if options.frames else None

    def length_for(self, video: ImageRef) -> int:
        """The longest bucket that it fills. A still is one frame."""
        there = video.frames_at(self.fps) if video.is_video else 1
        return max((count for count in self.frames if count <= there), default=1)

    def starts_in(self, video: ImageRef, frames: int) -> list[int]:
        """The first frames of its clips, which do not overlap. Several reach from its start to its end."""
        there = video.frames_at(self.fps)
        count = max(1, min(self.variants, there // frames))
        return [number * (there - frames) // max(1, count - 1) for number in range(count)]


class Transforms(NamedTuple):
    """How a data set's samples are sized and varied."""

    resolutions: tuple[int, ...]
    crops: int
    flip: bool
    caption_dropout: float
    upscale: bool
    reference_resolution: int | None
    clips: Clips | None = None


@dataclass(frozen=True)
class Settings:
    """All that shapes a schedule. The number of workers is not among it."""

    seed: int = 0
    steps: int | None = None
    epochs: int | None = None
    micro_batch_size: int = 1
    micro_batches: int = 1
    """In a step."""
    resolutions: tuple[int, ...] = (512,)
    multiple: int = 8
    max_aspect: float = 4
    crops: int = 1
    flip: bool = False
    caption_dropout: float = 0
    upscale: bool = True
    reference_resolution: int | None = None
    clips: Clips | None = None
    other_transforms: tuple[Transforms, ...] = ()
    """Of data sets that differ from the `data` section."""
    transforms_by_set: tuple[int, ...] = ()
    """Where any differs, each data set's place in `transforms`. A held-out set is the last."""
    staged: bool = False
    """Whether draws need a `stage_seed`."""
    holdout: int = 0
    window_samples: int = 16_384
    window_bytes: int = 1 << 30
    regularization: tuple[int, ...] = ()
    """The numbers of the data sets that are regularisation images."""

    @property
    def transforms(self) -> tuple[Transforms, ...]:
        return Transforms(*(getattr(self, name) for name in Transforms._fields)), *self.other_transforms

    def transforms_of(self, dataset: int) -> int:
        """Its place in `transforms`."""
        return self.transforms_by_set[dataset] if dataset < len(self.transforms_by_set) else 0

    @staticmethod
    def of(job: Job, multiple: int) -> "Settings":
        """`job` has its `auto` settings resolved; `multiple` is the model's pixel multiple."""
        data, train, sets, held_out = job.data, job.train, job.data.sets, job.validation.data

        def transforms(one: DataOptions) -> Transforms:
            crops = data.crop_variants if one.crop == "random" else 1
            sides = data.resolutions if one.resolution == "auto" else one.sides
            varied = (crops, one.flip, one.caption_dropout, one.upscale, one.reference_resolution)
            return Transforms(sides, *varied, Clips.of(one))

        own = [transforms(one) for one in (*sets, *([held_out] if isinstance(held_out, DataSet) else ()))]
        places = {one: place for place, one in enumerate(dict.fromkeys([transforms(data), *own]))}
        shared, *others = places
        return Settings(
            seed=train.seed,
            steps=train.steps,
            epochs=train.epochs,
            micro_batch_size=train.micro,
            micro_batches=train.micro_batches,
            multiple=multiple,
            max_aspect=float(data.max_aspect),
            **shared._asdict(),
            other_transforms=tuple(others),
            transforms_by_set=tuple(places[one] for one in own) if others else (),
            staged=bool(data.stages),
            holdout=job.validation.holdout,
            window_samples=data.window_samples,
            window_bytes=max(1, int(data.window_mb * 2**20)),
            regularization=tuple(number for number, one in enumerate(sets) if one.regularization),
        )
