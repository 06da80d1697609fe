"""The part of a job that the schedule reads."""

from dataclasses import dataclass

from orchestrator.job import Job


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
    staged: bool = False
    """Whether draws need a `stage_seed`."""
    holdout: int = 0
    window_samples: int = 16_384
    window_bytes: int = 1 << 30
    regularization: tuple[int, ...] = ()
    """The numbers of the data sets that are regularisation images."""

    @staticmethod
    def of(job: Job, multiple: int) -> "Settings":
        """`job` has its `auto` settings resolved; `multiple` is the model's pixel multiple."""
        data, train = job.data, job.train
        return Settings(
            seed=train.seed,
            steps=train.steps,
            epochs=train.epochs,
            micro_batch_size=train.micro,
            micro_batches=train.micro_batches,
            resolutions=data.resolutions,
            multiple=multiple,
            max_aspect=float(data.max_aspect),
            crops=data.crop_variants if data.crop == "random" else 1,
            flip=data.flip,
            caption_dropout=data.caption_dropout,
            staged=bool(data.stages),
            holdout=job.validation.holdout,
            window_samples=data.window_samples,
            window_bytes=max(1, int(data.window_mb * 2**20)),
            regularization=tuple(number for number, one in enumerate(data.sets) if one.regularization),
        )
