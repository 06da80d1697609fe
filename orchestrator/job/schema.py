"""A job and its smaller sections. The docstrings under the fields become docs/job.md."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from orchestrator import registry
from orchestrator.errors import JobError
from orchestrator.job import bounded, files, messages
from orchestrator.job.data import Data, DataSet
from orchestrator.job.lora import Lora
from orchestrator.job.prompt import InferenceSteps, PictureSettings, Prompts
from orchestrator.job.train import Train
from orchestrator.job.values import (
    Auto,
    Count,
    CountRange,
    Cpus,
    GpuShare,
    Natural,
    NonNegative,
    PathText,
    Section,
    as_list,
    at_most,
    function_or,
    no_switch,
    one_or_more,
    ordered,
)

MAX_GRID_IMAGES = 100_000
RECIPE_KEYS = ("zero_terminal_snr", "clip_skip", "caption_tokens")
"""Of `model`: what weights were trained with and cannot say, and so what drawing with them needs too."""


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
    expert: Literal["both", "high_noise", "low_noise"] = "both"
    """Which of [Wan 2.2's two denoisers](video-experts.md) train."""
    task: Literal["auto", "text_to_video", "image_to_video"] = "auto"
    """What [Wan 2.2 5B](video-models.md#tasks) learns. `auto` is that of the model's pipeline; other Wans have one."""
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
    zero_terminal_snr: bool = False
    """Rescale a diffusion model's noise schedule so that its last timestep is pure noise."""
    clip_skip: Annotated[int, Field(ge=1, le=32)] | None = None
    """Take the CLIP's hidden state this far from the end, as kohya and A1111 count: 2 is the last layer but one."""
    caption_tokens: Annotated[int, Field(ge=75, le=225, multiple_of=75)] = 75
    """Tokens of a caption that the CLIPs of Stable Diffusion and SDXL read: 75, 150 or 225."""
    guidance: NonNegative = 1.0
    """The guidance that a guidance-distilled model, such as FLUX.1 dev, is told in training."""
    from_scratch: bool = False
    """Start the denoiser from random weights. Implied when `model.path` is a config file."""
    encoder_precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """Of the VAE and the text encoder, and so of their cache entries. `auto` is bf16 where training is, else fp32."""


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

    @property
    def micro(self) -> int:
        """`train.micro_batch_size` as a number. With clips, `auto` is 1."""
        return 1 if self.train.micro_batch_size == "auto" and self.data.has_clips else self.train.micro

    @model_validator(mode="after")
    def _check_workers(self) -> Self:
        workers, train = self.resources.workers, self.train
        least = 1 if workers == "auto" else workers if isinstance(workers, int) else workers[0]
        if least > (micro_batches := train.batch_size // self.micro):
            smaller = train.largest_micro(train.batch_size // least)
            lower = f"Lower train.micro_batch_size to {smaller}, or use" if smaller else "Use"
            raise ValueError(
                f"resources.workers asks for {least}, but a step of {train.batch_size} samples in micro-batches of "
                f"{self.micro} has work for only {micro_batches}. {lower} fewer workers. A new run can "
                f"instead set train.batch_size={least * self.micro} and train.micro_batch_size={self.micro}"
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
