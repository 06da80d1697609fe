"""What the loop needs from a kind of model. The loop never asks which kind it has.

The defaults are those of a latent text-to-image pipeline in diffusers' layout, so a family states only what differs.
"""

import inspect
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

from PIL.Image import Image

from orchestrator import registry
from orchestrator.errors import JobError
from orchestrator.job import DataSet, Job, Model
from orchestrator.lazy import diffusers, torch
from orchestrator.models import zero_snr
from orchestrator.models.experts import Expert
from orchestrator.models.io import adapters, lora_header, pipeline_index
from orchestrator.models.io.parts import Parts
from orchestrator.models.tensors import normalized
from orchestrator.models.types import Inputs, Json, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors, Tokenizer, dtype

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
INT8_THRESHOLD = 6.0
"""LLM.int8's. bitsandbytes' own default of 0 rounds the outlying activations too."""
Modules = Mapping[str, ModelMixin] | ModuleDict
TRUE_CFG_SCALE = 4.0
"""diffusers' default for Qwen-Image. It has none for FLUX.1, which then ignores a negative prompt."""


class Guidance(NamedTuple):
    scale: float
    negative_prompt: str | None = None
    true_cfg_scale: float | None = None

    def with_true_cfg(self) -> "Guidance":
        """For a model that is told its guidance, and follows a negative prompt only through a second pass."""
        scale = TRUE_CFG_SCALE if self.true_cfg_scale is None else self.true_cfg_scale
        return self._replace(true_cfg_scale=scale) if self.negative_prompt and scale > 1 else Guidance(self.scale)

    def as_true_cfg(self) -> "Guidance":
        """For a model whose only guidance is that second pass, so that the two scales are one."""
        scale = self.scale if self.true_cfg_scale is None else self.true_cfg_scale
        return Guidance(scale, self.negative_prompt if scale > 1 else None, scale)


class Family(ABC):
    """Construction reads only configs. Each part's weights load apart, when they are first needed."""

    title: ClassVar[str]
    pipelines: tuple[str, ...]
    """The `_class_name`s, of pipelines or of a lone denoiser, that this family trains."""
    denoiser_folder: str = "transformer"
    text_parts: tuple[str, ...] = ("text_encoder",)
    clip_parts: tuple[str, ...] = ()
    """The text parts that `with_clips` runs, and that LoRA can train."""
    vision_parts: tuple[str, ...] = ()
    """`image_encoder`, for a video model that attends to its states for the first frame."""
    clip_chunks: int = 1
    """The inputs that each CLIP gets for a caption. They lie end to end in its row of tokens."""
    caption_tokens: int = 512
    """Of the last text part. What a caption has beyond them is cut off."""
    caption_lengths: tuple[int, ...] = ()
    """For a family whose prediction does not depend on what `mask` leaves out. A micro-batch's `text` and `mask` are
    cut to the least of these that holds its longest caption. Each length that occurs has graphs of its own."""
    patch: int = 2
    """Latent pixels, along each side, in one of the denoiser's tokens."""
    flow: ClassVar[bool] = True
    draws_latents: ClassVar[bool] = True
    """Whether training draws from the VAE's distribution, or takes its mean."""
    reads_frames: ClassVar[bool] = False
    """Whether `predict` gets `frames`: each image's height and width, and its crop's top and left."""
    lora_targets: ClassVar[tuple[str, ...]] = ATTENTION
    kohya_prefix: ClassVar[str] = "transformer."
    """Of the denoiser's keys in ComfyUI. After one that ends in an underscore, dots become underscores."""
    guidance: ClassVar[float] = 4.5
    """For sample grids."""
    max_aspect: ClassVar[float] = 4
    max_side: float = math.inf
    halves_frozen_weights: ClassVar[bool] = True
    """Whether a frozen denoiser is kept at the training precision."""
    survives_fp16: bool = True
    nf4_spared: ClassVar[tuple[str, ...]] = ()
    """Layers that 4 bits would harm, and that `nf4` leaves as they are. Each is a part of their names, between dots."""
    fp8_spared: ClassVar[tuple[str, ...]] = ("time_emb_proj",)
    """The same for `fp8`. A denoiser need not have them."""
    training_shift: ClassVar[float | None] = None
    """A flow's shift in training, where that of sampling leaves too few draws with little noise."""
    eager_reason: ClassVar[str | None] = None
    """Why its step cannot be captured as a CUDA graph, where that is known."""
    control_kind: ClassVar[str | None] = None
    """What its ControlNet reads, if it has one: `pixels` or `latents`."""

    max_references: int = 0
    """The reference pictures that a sample may have. `predict` finds their latents with `tensors.references`."""
    needs_references: bool = False
    """Whether it cannot do without one."""
    text_sees_references: ClassVar[bool] = False
    """Whether `encode_captions` reads their pixels, which then enter the key of its cache entries."""

    frame_multiple: int = 0
    """For a video model: a clip has one frame more than a multiple of this. 0 for an image model."""
    frame_counts: tuple[int, ...] = ()
    """A video model's `data.frames`, where the job gives none."""
    fps: float | None = None
    """The frames a second that a video model was made for."""
    first_frame: Literal["no", "optional", "required"] = "no"
    """Whether a video model's `generate` takes a picture to start from."""

    experts: tuple[Expert, ...] = ()
    """Of a model with a denoiser for each range of noise levels. They share a config."""
    trained_experts: tuple[Expert, ...] = ()
    """Those that `model.expert` chooses. The first is in `denoiser_folder`."""

    scheduler_config: Json

    longest_clip: int = 1
    """The frames of the job's longest bucket, which `adapt_to` sets."""
    references: int = 0
    """How many a sample of the job's data is expected to have. `adapt_to` sets this and the next two."""
    reference_resolution: int | None = None
    masked: bool = False
    """Whether the job has `data.mask` or a `data.mask_floor`."""

    resolution: int = 1024
    """The side, in pixels, that the model was made for."""
    text_values: int = 0
    """Numbers in one encoded caption, at most."""
    text_width_in_config: ClassVar[tuple[str, int] | None] = None
    """The key of the denoiser's config that has the numbers for each token, and its default. It sets `text_values`."""

    def __init__(self, parts: Parts, model: Model) -> None:
        self.parts, self.files = parts, parts.files
        self.trains_clips = model.lora.text_encoder
        fields = () if model.method == "auto" else registry.load(registry.METHODS[model.method]).fields
        self.control = self.control_kind if "control" in fields else None
        self.embedded_guidance = model.guidance
        self._tokenizers: dict[tuple[str, int], Tokenizer] = {}
        self.read_configs()
        self.scheduler_config |= parts.single.scheduler_settings() if parts.single else {}
        self.scheduler_config |= {} if model.prediction == "auto" else {"prediction_type": model.prediction}
        if model.zero_terminal_snr and not self.flow:
            self.parts, self.scheduler_config = zero_snr.rescaled(parts, self.scheduler_config)

    @classmethod
    def suits(cls, parts: Parts) -> bool:
        """Among families that have the same `pipelines`, whether this is the model's."""
        return True

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__ | {"_tokenizers": {}}

    def adapt_to(self, sets: Sequence[DataSet]) -> None:
        """To the fields that the job's data sets give, which decide its encoders' work and its memory."""
        self.references = min(self.max_references, max(len(one.references) for one in sets))
        self.reference_resolution = max((one.reference_resolution or 0 for one in sets), default=0) or None
        self.masked = any(one.is_masked for one in sets)
        self.longest_clip = max(count for one in sets for count in one.frames or [1])

    def reference_sizes(self, side: int) -> list[tuple[int, int]]:
        """For forecasts: the largest that are expected beside a sample of this resolution."""
        return [(self.reference_resolution or side,) * 2] * self.references

    def read_configs(self) -> None:
        self.denoiser_config = self.parts.config(self.denoiser_folder)
        self.scheduler_config = self.read_scheduler_config()
        self.vae_config = self.parts.config("vae")
        self.text_parts = tuple(filter(self.parts.has, self.text_parts))
        try:
            self.channels, self.reduction = self.vae_shape(self.vae_config)
        except KeyError as error:
            remedy = "Correct or remove model.vae, or restore the model's vae/config.json"
            raise JobError(f"The VAE is not one for {self.title}: its config has no {error}. {remedy}.") from None
        if self.text_width_in_config:
            self.text_values = self.caption_tokens * self.denoiser_config.get(*self.text_width_in_config)
        if self.denoiser_config.get("in_channels", self.channels) not in self.denoiser_channels:
            raise JobError(
                f"The denoiser of {self.parts} does not take its VAE's {self.channels} channels. It is for inpainting "
                "or editing, or model.vae is another family's. Choose a text-to-image model."
            )

    def read_scheduler_config(self) -> Json:
        return self.parts.config("scheduler", "scheduler_config.json")

    def vae_shape(self, config: Json) -> tuple[int, int]:
        """The latents' channels, and the pixels along a side of one."""
        return config.get("latent_channels", 4), 2 ** (len(config["block_out_channels"]) - 1)

    @property
    def denoiser_channels(self) -> tuple[int, ...]:
        """The `in_channels` that its denoiser may have."""
        return self.channels, self.channels * 4

    @property
    def multiple(self) -> int:
        """An image's sides must be multiples of this."""
        return self.reduction * self.patch

    @property
    def objective_name(self) -> str:
        """A key of `registry.OBJECTIVES`."""
        return "flow" if self.flow else "diffusion"

    @property
    def captioned(self) -> bool:
        return bool(self.text_parts)

    @property
    def encoders(self) -> tuple[str, ...]:
        """The frozen ones: `vae`, `text_encoder` for all text parts together, and any `vision_parts`."""
        frozen_text = set(self.text_parts) - set(self.clip_parts if self.trains_clips else ())
        return ("vae", *(["text_encoder"] if frozen_text else []), *self.vision_parts)

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """(channels, height, width) of what gets noised for an image of this size."""
        return self.channels, height // self.reduction, width // self.reduction

    def clip_shape(self, height: int, width: int, frames: int) -> tuple[int, ...]:
        """As `latent_shape`, for any model. A video model has latent frames after the channels, also for a still."""
        channels, *sides = self.latent_shape(height, width)
        return channels, *([(frames - 1) // self.frame_multiple + 1] if self.frame_multiple else ()), *sides

    def denoiser_tokens(self, height: int, width: int, frames: int) -> int:
        """Those of one sample, without its caption's."""
        return max(1, math.prod(self.clip_shape(height, width, frames)[1:]) // self.patch**2)

    def conditions(self, height: int, width: int, frames: int) -> dict[str, tuple[int, ...]]:
        """The shapes of what a video model's encoders make of one sample's first frame, by their names in `inputs`."""
        return {}

    # Loading.

    def pipeline_class(self) -> type[Pipeline]:
        return getattr(diffusers, self.parts.index["_class_name"])

    def denoiser_class(self) -> type[ModelMixin]:
        return self.parts.class_of(self.denoiser_folder)

    @property
    def denoisers(self) -> tuple[str, ...]:
        """The parts that hold those which train."""
        return tuple(one.part for one in self.trained_experts) or (self.denoiser_folder,)

    @property
    def denoiser_subfolder(self) -> str:
        """Where its weights lie among the model's files."""
        return self.denoiser_folder

    def has_weights(self) -> bool:
        return self.denoiser_folder in self.parts.replaced or not self.files.lacks_weights(self.denoiser_subfolder)

    def load_weights(self, part: str, precision: dtype) -> ModelMixin:
        return self.parts.load(part, dtype=precision)

    def load(self, part: str, precision: dtype) -> ModelMixin:
        module = self.load_weights(part, precision)
        for file in self.parts.merged if part not in ("vae", *self.vision_parts) else ():
            adapters.merge(module, adapters.read(self, file, part, module))
        return module

    def load_encoder(self, name: str, precision: dtype) -> ModelMixin | ModuleDict:
        for part in self.text_parts:  # a damaged one is refused before anything is encoded
            self.tokenizer(part)
        if name in ("vae", *self.vision_parts):
            return self.load(name, precision)
        return torch.nn.ModuleDict({part: self.load(part, precision) for part in self.text_parts})

    def encoder_identity(self, name: str) -> str:
        if name == "vae":
            return self.parts.identity([name]) + ("+control" if self.control == "latents" else "")
        if name in self.vision_parts:
            return self.parts.identity([name, "image_processor"])
        # Caches from when a merge left out all text encoders but CLIP hold the outputs without those adapters.
        large = set(self.text_parts) - set(self.clip_parts)
        mark = "+merged" if any(large & lora_header.parts_in(self, file) for file in self.parts.merged) else ""
        return self.parts.identity([*self.text_parts, *map(_tokenizer_of, self.text_parts)]) + mark

    def tokenizer(self, part: str) -> Tokenizer:
        """Each thread has its own, because padding and truncation are a tokenizer's state."""
        if (key := (part, threading.get_ident())) not in self._tokenizers:
            name, checked = _tokenizer_of(part), any(part == other for other, _ in list(self._tokenizers))
            load = self.parts.load if checked else partial(self.parts.tokenizer, padded=part in self.clip_parts)
            self._tokenizers[key] = load(name)
        return self._tokenizers[key]

    # Encoding.

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        """Pixels (n, 3, height, width) in [-1, 1] to normalised moments: the mean, and any deviation after it.

        A video model also gets clips, as (n, 3, frames, height, width).
        """
        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        scale = vae.config.scaling_factor
        mean = (posterior.mean.float() - (vae.config.get("shift_factor") or 0)) * scale
        return (torch.cat([mean, posterior.std.float() * scale], 1) if self.draws_latents else mean).to(vae.dtype)

    def encode_clips(self, vae: ModelMixin, clips: Tensor) -> Tensors:
        """For a video model: (n, frames, height, width, 3) uint8 to `moments`, and any `condition` of their shape."""
        return {"moments": torch.cat([self.encode_images(vae, normalized(one)) for one in clips.split(1)])}

    def encode_first_frames(self, encoder: ModelMixin, pixels: Tensor) -> Tensor:
        """(n, height, width, 3) uint8 to `image_states`."""
        raise NotImplementedError(f"{self.title} has no image encoder")

    def encode_references(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        """As `encode_images`, to the mean alone."""
        return self.encode_images(vae, pixels)[:, : self.channels]

    def latents(self, encoded: Tensor, noise: Tensor | None) -> Tensor:
        """What gets noised."""
        if not self.draws_latents:
            return encoded.float()
        assert noise is not None
        mean, deviation = encoded.float().chunk(2, dim=1)
        return mean + deviation * noise

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        """What `encode_captions` and `with_clips` read, named `tokens.*`. It is made off the step's path."""
        return {f"tokens.{part}": self.padded_tokens(part, captions)["input_ids"] for part in self.clip_parts}

    def padded_tokens(self, part: str, captions: Sequence[str], length: int | None = None) -> Inputs:
        options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
        return self.tokenizer(part)(list(captions), **options)

    def count_truncated(self, captions: Sequence[str]) -> int:
        if not (self.text_parts and captions):
            return 0
        tokenizer = self.tokenizer(self.text_parts[-1])
        tokens = tokenizer([self.templated(caption) for caption in captions], verbose=False)["input_ids"]
        return sum(len(one) > self.caption_tokens for one in tokens)

    def templated(self, caption: str) -> str:
        """A caption with whatever else counts towards `caption_tokens`."""
        return caption

    def as_chat(self, caption: str, thinking: bool) -> str:
        """For a text encoder that is a chat model."""
        options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinking}
        messages = [{"role": "user", "content": caption}]
        return str(self.with_chat_template(self.tokenizer("text_encoder")).apply_chat_template(messages, **options))

    def with_chat_template(self, tokenizer: Tokenizer, part: str = "tokenizer") -> Tokenizer:
        """The same tokenizer or processor, which is refused if it has none."""
        if not tokenizer.chat_template:
            raise self.parts.bad_tokenizer(part, "it has no chat template, which chat_template.jinja holds")
        return tokenizer

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        """At a fixed length: `text`, and any `pooled` and `mask`. An empty caption is the unconditional input.

        Under `text_sees_references`, `tensors.references(tokens)` are their pixels, (n, height, width, 3) uint8, and
        the length may depend on their sizes.
        """
        return self.with_clips(encoders, tokens)

    def with_clips(self, clips: ModuleDict, inputs: Inputs) -> Tensors:
        """The encoded caption's parts that come from the CLIPs, which may be frozen or in training."""
        raise NotImplementedError(f"{self.title} has no CLIP")

    def text_values_with(self, references: Sequence[tuple[int, int]]) -> int:
        """`text_values` for a sample whose references have these widths and heights."""
        return self.text_values

    # Training.

    def check(self, job: Job) -> Iterator[str]:
        """Why the resolved job does not suit this family, each with its remedy."""
        return iter(())

    def shift(self, height: int, width: int) -> float:
        """How far sampling moves a flow's noise levels towards pure noise, for latents of this size."""
        config = self.scheduler_config
        if not config.get("use_dynamic_shifting"):
            return float(config.get("flow_shift" if config.get("use_flow_sigmas") else "shift", 1))
        mu = self.dynamic_shift(height, width)
        return mu if config.get("time_shift_type") == "linear" else math.exp(min(mu, 80))  # within fp32

    def dynamic_shift(self, height: int, width: int) -> float:
        config, tokens = self.scheduler_config, height * width // self.patch**2
        few, many = config.get("base_image_seq_len", 256), config.get("max_image_seq_len", 4096)
        low, high = config.get("base_shift", 0.5), config.get("max_shift", 1.15)
        return float(low + (high - low) * (tokens - few) / (many - few))

    def given_frames(self, latents: Tensor) -> int:
        """How many of a clip's first latent frames `predict` shows the denoiser clean. They carry no loss."""
        return 0

    @abstractmethod
    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        """The objective's target, as the denoiser sees it. For a flow, `timesteps` are noise levels in (0, 1)."""

    def controlnet_class(self) -> type[ModelMixin]:
        raise NotImplementedError(f"{self.title} has no ControlNet")

    def new_controlnet(self, denoiser: ModelMixin) -> ModelMixin:
        raise NotImplementedError(f"{self.title} has no ControlNet")

    def controlled(self, denoiser: ModelMixin, controlnet: ModelMixin, control: Tensor) -> Callable[..., object]:
        """The denoiser under a ControlNet, to be called as it is."""
        raise NotImplementedError(f"{self.title} has no ControlNet")

    # Sampling.

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        """diffusers' own pipeline around parts that are already loaded. Those not given are None."""
        cls, index = cls or self.pipeline_class(), self.parts.index
        given = {_tokenizer_of(part): self.tokenizer(part) for part in self.text_parts} | dict(modules.items())
        given["scheduler"] = self.parts.class_of("scheduler").from_config(self.scheduler_config)
        flags = {name: value for name, value in index.items() if pipeline_index.is_setting(value)}
        given = {**flags, "requires_safety_checker": False, **given}
        taken = inspect.signature(cls).parameters
        required = {name: None for name, parameter in taken.items() if parameter.default is parameter.empty}
        pipeline = cls(**(required | {name: one for name, one in given.items() if name in taken}))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def load_pipeline(self, path: Path, precision: dtype) -> Pipeline:
        """The whole model, from a copy of its folder on this node."""
        return self.pipeline_class().from_pretrained(path, dtype=precision)

    def load_pipeline_by_parts(self, path: Path, precision: dtype) -> Pipeline:
        """For a `load_pipeline` that cannot use the pipeline's own loader."""
        parts = (self.denoiser_folder, "vae", *self.text_parts)
        return self.pipeline(
            {part: self.parts.class_of(part).from_pretrained(path / part, dtype=precision) for part in parts}
        )

    def as_trained(self, pipeline: Pipeline) -> Pipeline:
        """The same pipeline, made to encode prompts as training does, where it would not."""
        return pipeline

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: object
    ) -> list[Image]:
        """One PIL image for each prompt.

        `options` are the generators, the steps, a ControlNet's `image`, any `negative_options`, and the `height` and
        `width` of a picture that is no square.
        """
        side = self.sample_side(side)
        options = {"height": side, "width": side} | self.sampling_options(len(prompts), guidance) | options
        return list(pipeline(prompt=list(prompts), **options).images)

    @property
    def sample_multiple(self) -> int:
        """The pipeline draws sides that are multiples of this."""
        return max(8, self.multiple)

    def sample_side(self, side: int) -> int:
        """Rounded down to one that the pipeline draws."""
        return max(1, side // self.sample_multiple) * self.sample_multiple

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        return {"guidance_scale": guidance}

    @property
    def negative_prompt_needs(self) -> str | None:
        """In words, for messages. None where no setting makes the pipeline follow one."""
        return "a guidance_scale above 1"

    def effective(self, guidance: Guidance) -> Guidance:
        """Without what the pipeline would ignore, and with what it needs."""
        is_followed = self.negative_prompt_needs and guidance.scale > 1
        return Guidance(guidance.scale, guidance.negative_prompt if is_followed else None)

    def negative_options(self, pipeline: Pipeline, prompts: int, guidance: Guidance) -> dict[str, object]:
        """For an `effective` guidance that has a negative prompt."""
        scale = {"true_cfg_scale": guidance.true_cfg_scale} if guidance.true_cfg_scale else {}
        return {"negative_prompt": [guidance.negative_prompt] * prompts, **scale}

    def call_default(self, name: str) -> object:
        """What the pipeline uses unless told otherwise, which is often not what its `encode_prompt` does."""
        return inspect.signature(self.pipeline_class().__call__).parameters[name].default


def _tokenizer_of(part: str) -> str:
    return part.replace("text_encoder", "tokenizer")
