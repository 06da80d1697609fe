"""The settings of `data`. The docstrings under the fields become docs/job.md."""

import math
import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer

from orchestrator import registry
from orchestrator.job.stage import Stage
from orchestrator.job.values import (
    Auto,
    Beta,
    CaptionText,
    Count,
    Natural,
    NonNegative,
    PathText,
    Positive,
    Section,
    Share,
    Side,
    as_list,
    at_most,
    text_encoding,
)

MASK = "loss_mask"
"""The field of `data.mask`."""
MAX_FRAMES = 1025
_USUAL_FPS = 16.0
LATER_OPTIONS = (
    *("upscale", "tag_dropout", "references", "reference_resolution", "mask", "mask_floor", "missing_masks"),
    *("frames", "fps", "clip_variants"),
)
"""Earlier releases' files lack these."""
_NULL_FOR_NONE = frozenset({"references", "reference_resolution", "mask"})
"""With null, a data set has none of these, whatever the section has."""
_DUMPED_WHERE_SET = _NULL_FOR_NONE | {"resolution", "crop", "flip", "caption_dropout", "frames", "fps"}
"""A dumped data set goes on inheriting these, since programs change them in the section and expect it to follow."""

FrameCount = Annotated[int, Field(ge=1, le=MAX_FRAMES)]
FrameRate = Annotated[float, Field(ge=0.1, le=240)]
_FrameCounts = Annotated[
    list[FrameCount],
    BeforeValidator(lambda value: [value] if isinstance(value, int | str) else value),
    Field(min_length=1),
    at_most(64, "frame counts"),
    AfterValidator(lambda counts: sorted(set(counts))),
]
_Sides = Annotated[list[Side], Field(min_length=1), at_most(1024, "resolutions")]


def _not_a_size(value: object) -> object:
    """Video trainers take a width and a height, and a list of the two would be two resolutions here."""
    if isinstance(value, str) and (size := re.fullmatch(r"\s*(\d{1,5})\s*[xX×*]\s*(\d{1,5})\s*", value, re.ASCII)):
        side = 32 * max(1, round(math.sqrt(int(size[1]) * int(size[2])) / 32))
        raise ValueError(f"buckets take each sample's shape, so give one number. {side} has about as many pixels")
    return value


class _FixedDataOptions(Section):
    format: Literal["auto", *registry.FORMATS, "hub"] = "auto"  # type: ignore[valid-type]
    """Overrides the detected format."""
    repeats: Count = 1
    """Uses of each sample in an epoch. Multiplies the repeats of kohya's `10_name` folders."""
    kohya_folders: bool = True
    """Take repeats and a caption from folders named like `10_name`."""
    regularization: bool = False
    """Mark one of several data sets as regularisation images. An epoch then has as many of them as of the others."""
    weight: Positive = 1.0
    """Factor on each sample's loss."""
    resolution: Annotated[Auto | Side | _Sides, BeforeValidator(_not_a_size)] = "auto"
    """Buckets have about this number squared in pixels. With a list, each use picks one. `auto` is the model's."""
    frames: _FrameCounts | None = None
    """Read [videos](video.md) too, into buckets with these numbers of frames. A clip takes the longest that it fills,
    and a still is one frame. Unset, a video model has its own, and an image model reads no videos."""
    fps: FrameRate | None = None
    """Frames a second that videos are resampled to. Unset, it is the model's, and otherwise 16."""
    clip_variants: Annotated[int, Field(ge=1, le=1024)] = 16
    """The most clips that a long video gives. They are evenly spaced and do not overlap, and each use picks one."""
    upscale: bool = True
    """With `false`, a picture that is smaller than its bucket gets a smaller bucket, which it fills at its own size."""
    crop: Literal["center", "random"] = "center"
    """Where the bucket is cut from the resized image."""
    flip: bool = False
    """Mirror a sample in half of its uses."""
    caption_dropout: Share = 0
    """Share of samples, in each epoch, that get the model's unconditional input in place of their caption."""
    caption_prefix: CaptionText = ""
    """Put before every caption, with a space between unless it ends in one."""
    default_caption: CaptionText | None = None
    """Caption of the samples that have none."""
    caption_lines: bool = False
    """Read each line of a caption file as a caption of its own. Each use of the sample picks one."""
    trigger_word: CaptionText | None = None
    """Replaces `[trigger]` in a caption, and leads every caption that does not have it."""
    shuffle_tags: bool = False
    """Have each use of a sample pick from a few orders of the caption's comma-separated tags."""
    tag_dropout: Beta = 0.0
    """The chance that each of those tags is left out of a use."""
    keep_tags: Natural = 0
    """Leading tags that are neither shuffled nor dropped."""
    shuffle_variants: Annotated[int, Field(ge=2, le=64)] = 4
    """Forms of each caption, with its tags shuffled or dropped. Without `tag_dropout`, one is the written one."""
    image_column: str | None = None
    """The column, or in a tar the suffix, that holds the images. Unset, it is detected."""
    caption_column: str | None = None
    """The column, or in a tar the suffix or JSON key, that holds the captions. Unset, it is detected."""
    filter: Annotated[str, Field(min_length=1), at_most(10_000, "characters")] | None = None
    """Keep only the rows whose [columns meet this](formats.md#choosing-rows), such as `aesthetic > 5.5`. It is applied
    before any image is read."""
    encoding: Annotated[str, AfterValidator(text_encoding)] | None = None
    """Of the captions, metadata files and tables, by Python's name for it, such as `shift_jis`. Unset, each is read as
    UTF-8, as UTF-16 if it has a byte order mark, or else as Windows-1252."""
    references: Annotated[
        list[PathText], BeforeValidator(as_list), at_most(len(registry.REFERENCES), "references")
    ] = []
    """For an edit model, [the pictures that each sample is made from](editing.md): a folder with the same file names,
    a column or a suffix, or a list of them."""
    reference_resolution: Side | None = None
    """References have about this number squared in pixels. Unset, it is the resolution of their sample."""
    mask: PathText | None = None
    """[How much each pixel counts in the loss](masks.md): a folder with the same file names, a column, a suffix, or
    `alpha` for the picture's own alpha channel."""
    mask_floor: Share = 0
    """The weight of what a mask makes black."""
    missing_masks: Literal["skip", "white"] = "skip"
    """Whether a sample without a mask is skipped, or trained on whole. It is named either way."""
    conditioning: Literal["canny", "gray", "blur"] | None = None
    """In place of `control`, compute each control image from its training image, on the CPU actors."""
    skip_unreachable: bool = False
    """In a table of URLs, skip the images whose host does not answer, where otherwise the run would stop."""
    split: str | None = None
    """The split of a Hugging Face data set. Unset, it is `train`, except in a plain local folder of images."""
    subset: str | None = None
    """The configuration of a Hugging Face data set that has several."""

    @property
    def sides(self) -> tuple[int, ...]:
        """Its own `resolution`."""
        assert self.resolution != "auto", "the job is not resolved"
        return tuple(self.resolution) if isinstance(self.resolution, list) else (self.resolution,)

    @property
    def reads_videos(self) -> bool:
        return bool(self.frames)

    @property
    def frame_rate(self) -> float:
        """`fps` as a number."""
        return self.fps or _USUAL_FPS

    @property
    def caption_forms(self) -> int:
        """How many forms of each caption its tags give."""
        return self.shuffle_variants if self.shuffle_tags or self.tag_dropout else 1

    @property
    def paired_images(self) -> dict[str, str]:
        """Those of `paired` that are in `PAIRED_FIELDS`, and so are neither references nor the mask."""
        return {name: where for name in PAIRED_FIELDS if (where := getattr(self, name))}

    @property
    def is_masked(self) -> bool:
        """Whether its samples have a least weight for their pixels, also where a stage makes the masks."""
        return bool(self.mask or self.mask_floor)

    @property
    def paired(self) -> dict[str, str]:
        """Where the data keeps each paired field that it has, such as `control`, `reference_0` or `loss_mask`."""
        paired = self.paired_images | dict(zip(registry.REFERENCES, self.references, strict=False))
        return paired | ({MASK: self.mask} if self.mask and not self.masks_by_alpha else {})

    @property
    def masks_by_alpha(self) -> bool:
        """Whether each picture's own alpha channel is its mask, so that no file is paired with it."""
        return self.mask == "alpha"


PAIRED_FIELDS = {name: one.paired for name, one in registry.FIELDS.items() if one.paired}
if TYPE_CHECKING:
    DataOptions = _FixedDataOptions
else:
    _keys = {name: (PathText | None, Field(None, description=text)) for name, text in PAIRED_FIELDS.items()}
    DataOptions = pydantic.create_model("DataOptions", __base__=_FixedDataOptions, **_keys)


class DataSet(DataOptions):
    keeps_null = _NULL_FOR_NONE

    path: PathText
    """As `data.path`."""

    @model_serializer(mode="wrap")
    def _without_inherited(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        inherited = _DUMPED_WHERE_SET - self.model_fields_set
        return {key: one for key, one in dump(self).items() if key not in inherited}


def _as_data_set(value: object) -> object:
    return {"path": value} if isinstance(value, str | os.PathLike) else value


_ListedDataSet = Annotated[DataSet, BeforeValidator(_as_data_set)]


class Data(DataOptions):
    path: PathText | Annotated[list[_ListedDataSet], Field(min_length=1), at_most(20_000, "data sets")]
    """A folder, file, pattern, URI or hub data set, or a list of them. An item of the list may be a mapping with
    `path` and any of the keys above."""
    max_aspect: Auto | Annotated[float, Field(ge=1, le=16)] = "auto"
    """Long side over short side of the most extreme bucket; 1 gives squares. `auto` is 4, and 1 for DDPM."""
    crop_variants: Annotated[int, Field(ge=2, le=1024)] = 5
    """Evenly spaced positions that a random crop picks from."""
    stages: Annotated[list[Stage], at_most(1000, "stages")] = []
    """[Your functions and models](stages.md), such as `[{filter: mine.py:is_sharp}, {caption: mine.py:Captioner,
    batch_size: 16, gpus: 0.5}]`."""
    max_skipped: Share = 0.2
    """Once more than ten samples, and more than this share, were skipped, the run stops with a checkpoint."""
    relist: Auto | bool = "auto"
    """List the data again whenever the run is carried on, and take up what has changed. `auto` does so for fewer than
    a million files."""
    window_samples: Count = 16_384
    """Samples that are indexed and shuffled together."""
    window_mb: Annotated[float, Field(gt=0, le=10**18)] = 1024
    """Megabytes of Parquet or tar shards that are kept in temporary files and shuffled together."""
    outage_seconds: NonNegative = 120
    """How long unreachable storage is retried before the run stops with a checkpoint."""

    @pydantic.model_validator(mode="after")
    def _check_masks(self) -> Self:
        if conflict := next(filter(None, map(self.mask_conflict, self.sets if self.stages else ())), None):
            raise ValueError(conflict)
        return self

    def mask_conflict(self, options: DataOptions) -> str | None:
        """Why a data set with these options cannot have its masks beside the stages."""
        if options.mask and any(stage.mask for stage in self.stages):
            return "data.mask and a mask stage would each give a sample its mask. Remove one of them"
        if options.masks_by_alpha and any(stage.image and stage.has_model for stage in self.stages):
            return "data.mask is alpha, and a model stage's images have no alpha channel. Save the masks as files"
        return None

    @property
    def sets(self) -> list[DataSet]:
        """The data sets, each with the section's options wherever it gives none of its own."""
        shared = {name: getattr(self, name) for name in DataOptions.model_fields}

        def completed(own: dict[str, Any]) -> DataSet:
            whole = DataSet(**shared | own)
            whole.model_fields_set.difference_update(_DUMPED_WHERE_SET - own.keys())
            return whole

        if isinstance(self.path, str):
            return [completed({"path": self.path})]
        return [completed(item.model_dump(exclude_unset=True)) for item in self.path]

    def provides_captions(self, options: DataOptions) -> bool:
        """Whether a data set with these options gets captions where it has none."""
        given = options.default_caption is not None or options.caption_prefix or options.trigger_word
        return bool(given) or any(stage.caption for stage in self.stages)

    @property
    def resolutions(self) -> tuple[int, ...]:
        """Those of all its data sets."""
        if isinstance(self.path, str) or not any("resolution" in one.model_fields_set for one in self.path):
            return self.sides
        each = (one if "resolution" in one.model_fields_set else self for one in self.path)
        return tuple(dict.fromkeys(side for one in each for side in one.sides))

    @property
    def frame_counts(self) -> tuple[int, ...]:
        """Those of all its data sets, rising. Empty where none reads videos."""
        own = [None] if isinstance(self.path, str) else [one.frames for one in self.path]
        return tuple(sorted({count for frames in own for count in frames or self.frames or ()}))

    @property
    def has_clips(self) -> bool:
        """Whether a bucket may have more than one frame."""
        return max(self.frame_counts, default=1) > 1
