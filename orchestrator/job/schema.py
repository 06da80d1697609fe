"""Every setting of a job. The docstrings under the fields become docs/job.md."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from orchestrator import registry
from orchestrator.errors import JobError
from orchestrator.job import bounded, files, messages
from orchestrator.job.prompt import InferenceSteps, PictureSettings, Prompts
from orchestrator.job.stage import Stage
from orchestrator.job.values import (
    Auto,
    Beta,
    CaptionText,
    ClassOrObject,
    Count,
    CountRange,
    Cpus,
    GpuShare,
    Length,
    Natural,
    NonNegative,
    PathText,
    Positive,
    Samples,
    Section,
    Share,
    Side,
    as_list,
    at_most,
    function_or,
    no_switch,
    one_or_more,
    ordered,
    text_encoding,
)

MAX_GRID_IMAGES = 100_000


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=16_384)] = 16
    """Rank of the adapter matrices."""
    alpha: Positive | None = None
    """The adapter's output is scaled by alpha / rank. Unset, it equals the rank."""
    dropout: Beta = 0.0
    """Dropout on the adapter's input."""
    targets: Auto | Annotated[list[str], BeforeValidator(as_list), Field(min_length=1), at_most(10_000, "targets")] = (
        "auto"
    )
    """The denoiser's layers to adapt: endings of their names, which may be regular expressions, or `all-linear`."""
    text_encoder: bool = False
    """Adapt the attention of the CLIP text encoders too. Their outputs are then not cached."""
    init: PathText | None = None
    """A LoRA to start from: a .safetensors file in diffusers', peft's, kohya's or ComfyUI's layout, or an earlier
    run."""


class Model(Section):
    path: PathText
    """A hub id, a folder or URI in diffusers' layout, a .safetensors checkpoint, an earlier run, or a UNet2DModel's
    config file. The family is detected."""
    config: PathText | None = None
    """For a single-file checkpoint, the diffusers model that has its configs and the components that it lacks. Unset,
    it is the family's original."""
    vae: PathText | None = None
    """A replacement VAE: a hub id with any `@revision`, a folder or a .safetensors file."""
    merge: Annotated[list[PathText], BeforeValidator(as_list), at_most(1000, "LoRAs")] = []
    """LoRAs to add into the base's weights before training."""
    revision: str | None = None
    """Hub branch, tag or commit. A run pins the commit that it started with, or in object storage a digest of
    the model's listing."""
    method: Literal["auto", *registry.METHODS] = "auto"  # type: ignore[valid-type]
    """`auto` is `lora` for a pretrained text-to-image model and `full` otherwise."""
    lora: Lora = Lora()
    controlnet_init: PathText | None = None
    """A ControlNet, or a run that trained one, to start from. Unset, it starts as a copy of the base."""
    quantize: Literal["none", "fp8", "int8", "nf4"] = "none"
    """Hold the frozen denoiser's blocks in 8 or 4 bits. `int8` and `nf4` need bitsandbytes."""
    fp8_matmul: bool = False
    """Under `fp8`, also round those layers' inputs and multiply in fp8, where the GPU can."""
    offload: Annotated[Literal["auto", "none"] | Natural, BeforeValidator(no_switch)] = "auto"
    """How many of the frozen denoiser's blocks wait in the host's memory. `auto` is as few as the GPU needs."""
    int8_threshold: Auto | NonNegative = "auto"
    """Under `int8`, activations beyond this are not rounded to 8 bits; 0 rounds all. `auto` is 6."""
    nf4_spared: Auto | Annotated[list[str], BeforeValidator(as_list)] = "auto"
    """Layers that `nf4` leaves unquantised, each a part of their names. `auto` is `img_mod` for Qwen-Image."""
    prediction: Literal["auto", "epsilon", "v_prediction", "sample"] = "auto"
    """Overrides what a diffusion model's scheduler says that it predicts."""
    guidance: NonNegative = 1.0
    """The guidance that a guidance-distilled model, such as FLUX.1 dev, is told in training."""
    from_scratch: bool = False
    """Start the denoiser from random weights. Implied when `model.path` is a config file."""
    encoder_precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """Of the VAE and the text encoder, and so of their cache entries. `auto` is bf16 where training is, else fp32."""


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
    keep_tags: Natural = 0
    """Leading tags that a shuffle leaves in place."""
    shuffle_variants: Annotated[int, Field(ge=2, le=64)] = 4
    """Orders of each caption, the written one included."""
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
    conditioning: Literal["canny", "gray", "blur"] | None = None
    """In place of `control`, compute each control image from its training image, on the CPU actors."""
    skip_unreachable: bool = False
    """In a table of URLs, skip the images whose host does not answer, where otherwise the run would stop."""
    split: str | None = None
    """The split of a Hugging Face data set. Unset, it is `train`, except in a plain local folder of images."""
    subset: str | None = None
    """The configuration of a Hugging Face data set that has several."""

    @property
    def paired(self) -> dict[str, str]:
        """Where the data keeps each paired field that it has, such as `control`."""
        return {name: where for name in PAIRED_FIELDS if (where := getattr(self, name))}


PAIRED_FIELDS = {name: one.paired for name, one in registry.FIELDS.items() if one.paired}
if TYPE_CHECKING:
    DataOptions = _FixedDataOptions
else:
    _keys = {name: (PathText | None, Field(None, description=text)) for name, text in PAIRED_FIELDS.items()}
    DataOptions = pydantic.create_model("DataOptions", __base__=_FixedDataOptions, **_keys)


class DataSet(DataOptions):
    path: PathText
    """As `data.path`."""


def _as_data_set(value: object) -> object:
    return {"path": value} if isinstance(value, str | os.PathLike) else value


_ListedDataSet = Annotated[DataSet, BeforeValidator(_as_data_set)]


class Data(DataOptions):
    path: PathText | Annotated[list[_ListedDataSet], Field(min_length=1), at_most(20_000, "data sets")]
    """A folder, file, pattern, URI or hub data set, or a list of them. An item of the list may be a mapping with
    `path` and any of the keys above."""
    resolution: Auto | Side | Annotated[list[Side], Field(min_length=1), at_most(1024, "resolutions")] = "auto"
    """Buckets have about this number squared in pixels. With a list, each use picks one. `auto` is the model's."""
    max_aspect: Auto | Annotated[float, Field(ge=1, le=16)] = "auto"
    """Long side over short side of the most extreme bucket; 1 gives squares. `auto` is 4, and 1 for DDPM."""
    crop: Literal["center", "random"] = "center"
    """Where the bucket is cut from the resized image."""
    crop_variants: Annotated[int, Field(ge=2, le=1024)] = 5
    """Evenly spaced positions that a random crop picks from."""
    flip: bool = False
    """Mirror a sample in half of its uses."""
    caption_dropout: Share = 0
    """Share of samples, in each epoch, that get the model's unconditional input in place of their caption."""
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

    @property
    def sets(self) -> list[DataSet]:
        """The data sets, each with the section's options wherever it gives none of its own."""
        shared = {name: getattr(self, name) for name in DataOptions.model_fields}
        if isinstance(self.path, str):
            return [DataSet(**shared | {"path": self.path})]
        return [DataSet(**shared | item.model_dump(exclude_unset=True)) for item in self.path]

    def provides_captions(self, options: DataOptions) -> bool:
        """Whether a data set with these options gets captions where it has none."""
        given = options.default_caption is not None or options.caption_prefix or options.trigger_word
        return bool(given) or any(stage.caption for stage in self.stages)

    @property
    def resolutions(self) -> tuple[int, ...]:
        assert self.resolution != "auto", "the job is not resolved"
        return tuple(self.resolution) if isinstance(self.resolution, list) else (self.resolution,)


class Train(Section):
    steps: Length | None = None
    """Optimiser steps. 1,000 when neither this nor `epochs` is set."""
    epochs: Length | None = None
    """Passes over the data, in place of `steps`."""
    batch_size: Samples = 8
    """Samples in an optimiser step, over all workers."""
    micro_batch_size: Auto | Samples = "auto"
    """Samples in one forward pass. `auto` is the largest divisor of `batch_size` up to 8."""
    learning_rate: Positive = 1e-4
    """The peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall to zero at the end of the run."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises linearly."""
    optimizer: Literal["adamw", "adamw8bit", "adafactor", "prodigy"] = "adamw"
    """Prodigy finds its own rate, and wants a `learning_rate` of 1."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay rates of AdamW and Prodigy."""
    epsilon: Positive = 1e-8
    """Their epsilon."""
    weight_decay: NonNegative = 0.01
    """Decoupled weight decay."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the trained weights, such as 0.999. Validation and `model/` then use it."""
    timesteps: Literal["auto", "uniform", "logit_normal"] = "auto"
    """The distribution of noise levels. `auto` is `logit_normal` for a flow model, and otherwise `uniform`."""
    logit_mean: float = 0.0
    """Of the logit-normal distribution. Higher is noisier."""
    logit_std: Positive = 1.0
    """Of the logit-normal distribution."""
    timestep_shift: Auto | Positive = "auto"
    """Moves a flow's levels towards noise; 1 is none. `auto` is what the pipeline samples each bucket's size with,
    but 3 for FLUX.2 klein and Z-Image."""
    loss: Annotated[str, function_or("mse", "huber"), PlainSerializer(str)] = "mse"
    """`mse`, `huber`, or [your function](own-code.md#a-loss), such as `mine.py:loss`."""
    huber_delta: Positive = 0.1
    """The error at which `huber` turns from quadratic to linear."""
    min_snr_gamma: Positive | None = None
    """Weight a diffusion model's loss by its signal-to-noise ratio, capped at this. 5 is usual."""
    noise_offset: NonNegative = 0
    """The deviation of a random constant that is added to each channel's noise. 0.05 is usual."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 on a GPU that has it, fp16 on an older one, and fp32 on CPU or for a model that overflows in
    fp16. Trained weights stay fp32."""
    gradient_checkpointing: Auto | bool | Share = "auto"
    """Recompute activations in the backward pass, to save memory: in all blocks, or in a share of them such as 0.5.
    `auto` is as few as the GPU needs."""
    shard: bool = False
    """Split the denoiser, its gradients and the optimiser over the workers, with FSDP2."""
    cuda_graphs: bool = True
    """On CUDA, replay each bucket's forward and backward pass as a graph."""
    compile: Auto | bool = "auto"
    """Compile the model's blocks, in channels-last layout. `auto` does so on CUDA, where the rest of the run repays
    it."""
    attention_backend: Literal["auto", "default"] = "auto"
    """`auto` times torch's attention kernels on CUDA, and takes the fastest. `default` leaves the choice to torch."""
    overlap: Auto | bool = "auto"
    """Exchange gradients during the step's last backward pass. `auto` tries it where the exchange is slow, and keeps
    the faster way."""
    pin_memory: bool = True
    """On CUDA, copy batches to the GPU from pinned memory, beside the step before."""
    distributed_backend: Literal["auto", "gloo"] = "auto"
    """`auto` is NCCL where each worker has a whole GPU, and otherwise Gloo, which goes through the host's memory."""
    compress_gradients: Literal["none", "bf16"] = "none"
    """`bf16` halves the exchange. The weights then depend a little on the number of workers."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the order, crops, flips, noise, timesteps and initial weights."""
    checkpoint_every: Count = 500
    """Steps between checkpoints."""
    checkpoint_minutes: Auto | Positive = 15.0
    """Minutes after which a checkpoint is taken, whatever the step. Unless it is given, a new run takes `auto`, which
    follows a checkpoint's measured cost, and an earlier run keeps its own value."""
    max_minutes: Positive | None = None
    """Stop with a checkpoint once the command has run this long. The same command carries on."""
    timeout_minutes: Annotated[float, Field(gt=0, le=10**6)] = 20
    """How long, beyond `data.outage_seconds`, workers wait in a step for one that hangs. They then save and restart."""
    keep_checkpoints: Count = 3
    """Older checkpoints than this many are deleted."""
    snapshot_every: Count | None = None
    """Steps between snapshots: copies of the trained weights, in `snapshots/`, that are never deleted."""
    callbacks: Annotated[list[ClassOrObject], BeforeValidator(one_or_more), at_most(100, "callbacks")] = []
    """[Your classes](own-code.md#callbacks), such as `[mine.py:Watcher]`, which are told of steps, validations and
    checkpoints."""
    log_samples: bool = False
    """Add each step's sample ids to metrics.jsonl."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give train.steps or train.epochs, not both")
        if self.batch_size % self.micro:
            raise ValueError(
                f"train.batch_size ({self.batch_size}) must be a multiple of train.micro_batch_size ({self.micro})"
            )
        return self

    @property
    def micro(self) -> int:
        """`micro_batch_size` as a number."""
        return self.largest_micro(8) if self.micro_batch_size == "auto" else self.micro_batch_size

    def largest_micro(self, limit: int) -> int:
        """The largest divisor of `batch_size` up to the limit, or 0."""
        return next((size for size in range(limit, 0, -1) if self.batch_size % size == 0), 0)

    @property
    def micro_batches(self) -> int:
        """Micro-batches in a step, which is also the most workers that a step can keep busy."""
        return self.batch_size // self.micro


_Metric = Annotated[str, function_or("clip_text", "clip_image"), PlainSerializer(str)]


class _ValidationOptions(Section):
    holdout: Annotated[int, Field(ge=0, le=2**20)] = 0
    """Samples kept out of training. Their loss, at fixed noise, is `validation_loss`."""
    data: PathText | DataSet | None = None
    """A held-out set of its own, in place of `holdout`: a path, or a mapping as in the list of `data.path`."""
    every: Count | None = None
    """Steps between validations. One also runs before the first step and after the last."""
    prompts: Prompts = []
    """Prompts for the sample grid of a text-to-image model. Each is text, or a mapping with `prompt` and
    [settings of its own](validation.md#sample-pictures), such as `{prompt: a fox, size: 768x512, seed: 7}`."""
    images: Auto | Annotated[int, Field(ge=0, le=MAX_GRID_IMAGES)] = "auto"
    """Images in the grid for each prompt, or in all for DDPM. `auto` is 1 a prompt, and for DDPM 4 if `every` is
    set."""
    inference_steps: InferenceSteps = 25
    """Denoising steps for each image."""
    guidance_scale: Auto | NonNegative = "auto"
    """Guidance for prompts. `auto` is the family's usual one."""
    controls: Annotated[list[PathText], BeforeValidator(as_list)] = []
    """For a ControlNet, an image for each prompt: a control image or, with `data.conditioning`, an ordinary one."""
    metrics: Annotated[list[_Metric], BeforeValidator(one_or_more), at_most(100, "metrics")] = []
    """[Scores of the sample pictures](validation.md): `clip_text`, `clip_image`, or your own, as `mine.py:score`."""
    clip_model: PathText = "openai/clip-vit-base-patch32"
    """The hub id or folder of the model behind `clip_text` and `clip_image`."""


class Validation(PictureSettings, _ValidationOptions):
    @property
    def has_held_out(self) -> bool:
        return bool(self.holdout or self.data)

    @property
    def pictures(self) -> list[dict[str, Any]]:
        """The keys of each prompt, with the section's wherever it has none. Without prompts, those of an empty one."""
        own = [{"prompt": one} if isinstance(one, str) else one.given() for one in self.prompts or [""]]
        return [self.given() | one for one in own]

    def largest_sides(self, usual: int) -> tuple[int, int]:
        """The greatest width and the greatest height of its pictures."""
        widths, heights = zip(
            *((one.get("width", usual), one.get("height", usual)) for one in self.pictures), strict=True
        )
        return max(widths), max(heights)


class Cache(Section):
    enabled: bool = True
    """Keep the encoders' outputs and the data's index for later epochs and runs."""
    path: PathText | None = None
    """A folder or URI. Unset, it is `.orchestrator-cache` beside the run folder."""
    max_gb: Annotated[float, Field(ge=0, le=10**18)] = 50
    """The most that encoder outputs may take there, over all runs."""
    write: Literal["auto", "always", "never"] = "auto"
    """`auto` adds entries unless the run sees each sample only once."""


class EncoderPool(Section):
    actors: Auto | Count | CountRange = 1
    gpus: Auto | GpuShare = "auto"
    accelerator_type: str | None = None


class Tracking(Section):
    to: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(as_list)] = ["tensorboard"]
    """Any of `tensorboard`, `wandb` and `mlflow`; `[]` for none."""
    project: Annotated[str, Field(pattern=r"^[\w .-]{1,128}$")] = "orchestrator"
    """The project in Weights & Biases, and the experiment in MLflow."""


class Resources(Section):
    workers: Auto | Count | CountRange = "auto"
    """Training workers. `auto` is one for each GPU, or one on CPU. A range starts with what there is,
    and grows and shrinks with the cluster."""
    gpus_per_worker: Auto | GpuShare = "auto"
    """1, a fraction to share a GPU, or 0 for CPU. `auto` is 1 where the cluster has GPUs or can add them."""
    gpu_memory_gb: Auto | Annotated[float, Field(gt=0, le=10**6)] = "auto"
    """The GPU memory that a worker plans for and keeps within. `auto` is what is free of its share of the GPU."""
    cpus_per_worker: Auto | Cpus | Annotated[tuple[Cpus, Cpus], AfterValidator(ordered)] = "auto"
    """Preprocessing CPUs for each worker, one actor a CPU. `auto` starts with the spare ones, up to 8 a GPU, and then
    follows the measured need, up to 32. A range bounds that choice."""
    prefetch: Annotated[int, Field(ge=1, le=64)] = 3
    """Blocks, of up to 48 MB, that each actor fetches at once. Raise it for storage that is slow to answer."""
    accelerator_type: str | None = None
    """The kind of GPU that workers must have, by Ray's name for it, such as A100."""
    encoders: Literal["trainer"] | EncoderPool = "trainer"
    """Where the frozen encoders run: in the workers, or in a pool such as `{actors: 4, gpus: 0.5, accelerator_type:
    A10G}`. `gpus` is for each actor: 0 for CPU, and unset 1 where the cluster has GPUs. `actors` follows the measured
    need if it is a range, or `auto` for up to 4 a worker."""
    max_failures: Natural = 3
    """Restarts after a worker's death that may come without a regular checkpoint between them. A lost node is none."""


class Job(Section):
    """A fine-tuning job. Build one with `Job.load`, `Job.from_dict` or keyword arguments."""

    model: Model
    data: Data
    train: Train = Train()
    validation: Validation = Validation()
    cache: Cache = Cache()
    resources: Resources = Resources()
    tracking: Tracking = Tracking()
    output: PathText = "runs/run"
    """The run folder, local or a URI. For a job file it defaults to `runs/` and the file's name."""

    def __init__(self, /, **settings: Any) -> None:
        bounded.check_size(settings)
        try:
            super().__init__(**settings)
        except pydantic.ValidationError as error:
            raise JobError(messages.explain(error, Job)) from None

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        workers, train = self.resources.workers, self.train
        least = 1 if workers == "auto" else workers if isinstance(workers, int) else workers[0]
        if least > train.micro_batches:
            smaller = train.largest_micro(train.batch_size // least)
            lower = f"Lower train.micro_batch_size to {smaller}, or use" if smaller else "Use"
            raise ValueError(
                f"resources.workers asks for {least}, but a step of {train.batch_size} samples in micro-batches of "
                f"{train.micro} has work for only {train.micro_batches}. {lower} fewer workers. A new run can "
                f"instead set train.batch_size={least * train.micro} and train.micro_batch_size={train.micro}"
            )
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "Job":
        """Read a YAML job file, then apply `key=value` overrides."""
        settings = files.read(Path(path))
        if settings.get("output") is None:
            settings["output"] = f"runs/{Path(path).stem}"
        return cls.from_dict(settings, overrides)

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any], overrides: Sequence[str] = ()) -> "Job":
        return cls(**files.overridden(settings, overrides))

    def to_dict(self) -> dict[str, Any]:
        settings = self.model_dump(mode="json")
        if not isinstance(self.data.path, str):
            settings["data"]["path"] = [item.model_dump(mode="json") for item in self.data.sets]
        if isinstance(held_out := self.validation.data, DataSet):  # it inherits the options that it does not set
            given = settings["validation"]["data"].items()
            settings["validation"]["data"] = {
                key: one for key, one in given if one is None or key in held_out.model_fields_set
            }
        return settings

    def replace(self, changes: Mapping[str, Any]) -> "Job":
        """A copy with other values, such as `job.replace({"train.steps": 200})`."""
        settings = self.to_dict()
        if "checkpoint_minutes" not in self.train.model_fields_set:  # it is still for the run to decide
            del settings["train"]["checkpoint_minutes"]
        if not isinstance(self.data.path, str):
            settings["data"]["path"] = [item.model_dump(exclude_unset=True) for item in self.data.path]
        settings["data"]["stages"] = [dict(stage) for stage in self.data.stages]  # with the functions themselves
        settings["train"] |= {"loss": self.train.loss, "callbacks": list(self.train.callbacks)}
        settings["validation"]["metrics"] = list(self.validation.metrics)
        return Job(**files.changed(settings, changes))
