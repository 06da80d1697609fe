"""Wan 2.1 and 2.2: flow transformers for video with UMT5, from a caption alone or also from a clip's first frame."""

import copy
import html
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from orchestrator.errors import JobError
from orchestrator.job import Job, Model
from orchestrator.lazy import diffusers, torch
from orchestrator.logs import log
from orchestrator.models import tensors
from orchestrator.models.families import wan_vae
from orchestrator.models.family import ATTENTION, Family, Modules
from orchestrator.models.io.parts import Parts
from orchestrator.models.types import Inputs, Json, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors, Tokenizer, dtype

TO_VIDEO, FROM_IMAGE = "WanPipeline", "WanImageToVideoPipeline"
_LEAST_TILE = 2**17  # pixels. Smaller ones would be mostly overlap


class Wan(Family):
    title: ClassVar[str] = "Wan"
    pipelines = (TO_VIDEO, FROM_IMAGE)
    draws_latents = False  # Wan's own VAE gives only the mean
    lora_targets = (*ATTENTION, "add_k_proj", "add_v_proj", "ffn.net.0.proj", "ffn.net.2")
    kohya_prefix = "diffusion_model."
    guidance = 5.0
    text_width_in_config = ("text_dim", 4096)
    frame_multiple = wan_vae.CHUNK
    tile_pixels = 2**19
    """In a frame of what the VAE's convolutions get at once. 832 × 480 fits, and 1280 × 720 is two tiles."""

    def __init__(self, parts: Parts, model: Model) -> None:
        self.task: str = model.task
        super().__init__(parts, model)

    @classmethod
    def suits(cls, parts: Parts) -> bool:
        return not parts.has("transformer_2")

    def read_configs(self) -> None:
        super().read_configs()
        config = self.denoiser_config
        if config.get("pos_embed_seq_len"):
            cause = f"{self.parts} makes a video from its first and last frames, which cannot be trained"
            raise JobError(f"{cause}. Choose a text-to-video or image-to-video Wan.")
        self.takes_condition = config.get("in_channels", 16) != self.channels
        """Whether the first frame has channels of its own, beside the noisy latents."""
        is_5b = bool(self.parts.index.get("expand_timesteps"))
        self.first_frame = "required" if self.takes_condition else "optional" if is_5b else "no"
        if self.task == "auto":
            from_image = self.takes_condition or (is_5b and self.parts.index["_class_name"] == FROM_IMAGE)
            self.task = "image_to_video" if from_image else "text_to_video"
        self.keeps_first_frame = is_5b and self.task == "image_to_video"
        """Whether the first latent frame stays clean."""
        if is_5b:  # an export then names the pipeline of its task
            pipeline = FROM_IMAGE if self.keeps_first_frame else TO_VIDEO
            self.parts = replace(self.parts, index=self.parts.index | {"_class_name": pipeline})
        self.vision_parts = ("image_encoder",) if config.get("image_dim") else ()
        if self.vision_parts and not (self.parts.has("image_encoder") and self.parts.has("image_processor")):
            raise JobError(f"{self.parts} lacks its image_encoder or image_processor. Download the whole model again.")
        self.fps, self.frame_counts = (24, (25, 49, 73, 97, 121)) if is_5b else (16, (17, 33, 49, 65, 81))
        # Only its scheduler tells the image-to-video model for 720p from that for 480p.
        self.resolution = 960 if is_5b or (self.vision_parts and self.shift(1, 1) >= 5) else 640
        self.max_side = config.get("rope_max_seq_len", 1024) * self.multiple

    def vae_shape(self, config: Json) -> tuple[int, int]:
        return config["z_dim"], 2 ** len(config["temperal_downsample"]) * (config.get("patch_size") or 1)

    @property
    def denoiser_channels(self) -> tuple[int, ...]:
        return self.channels, 2 * self.channels + self.frame_multiple

    def check(self, job: Job) -> Iterator[str]:
        if self.task == "image_to_video" and self.first_frame == "no":
            yield f"{self.parts} takes no first frame. Remove model.task, or choose an image-to-video Wan or the 5B."
        if self.task == "text_to_video" and self.first_frame == "required":
            yield f"{self.parts} needs a first frame. Remove model.task, or choose a text-to-video Wan or the 5B."
        if self.task == "image_to_video" and job.data.frame_counts == (1,):
            yield "Image-to-video learns what follows a first frame, and data.frames is 1. Raise it, such as to 33."

    def encoder_identity(self, name: str) -> str:
        """Text-to-video models have the same VAE, and entries without the condition."""
        return super().encoder_identity(name) + "+condition" * (name == "vae" and self.takes_condition)

    # Encoding.

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        clips = pixels if pixels.ndim == 5 else pixels[:, :, None]
        return self._normalized(vae, vae.encode(clips.to(vae.dtype)).latent_dist.mean)

    def encode_clips(self, vae: ModelMixin, clips: Tensor) -> Tensors:
        from orchestrator.models import memory  # which imports torch

        def encode(given: Tensor) -> Tensor:
            return self._normalized(vae, wan_vae.means(vae, given, clips.shape[1], self.tile_pixels))

        def smaller_tiles() -> bool:
            if (half := min(self.tile_pixels, clips[:, 0, :, :, 0].numel()) // 2) < _LEAST_TILE:
                return False
            self.tile_pixels = half
            log.info("The GPU ran out of memory. Going on with the VAE in smaller tiles, which changes no result.")
            return True

        outputs = {"moments": memory.retrying(partial(encode, clips), smaller_tiles)}
        if self.takes_condition:
            is_still = clips.shape[1] == 1
            first = partial(encode, clips[:, :1])
            outputs["condition"] = outputs["moments"].clone() if is_still else memory.retrying(first, smaller_tiles)
        return outputs

    def _normalized(self, vae: ModelMixin, means: Tensor) -> Tensor:
        statistics = (vae.config.latents_mean, vae.config.latents_std)
        centre, spread = (tensors.constants(one, means)[..., None, None, None] for one in statistics)
        return ((means - centre) / spread).to(vae.dtype)

    def conditions(self, height: int, width: int, frames: int) -> dict[str, tuple[int, ...]]:
        shapes = {"condition": self.clip_shape(height, width, frames)} if self.takes_condition else {}
        if self.vision_parts:
            clip = self.parts.config("image_encoder")
            patches = (clip.get("image_size", 224) // clip.get("patch_size", 32)) ** 2
            shapes["image_states"] = (1 + patches, self.denoiser_config["image_dim"])
        return shapes

    def image_processor(self) -> Tokenizer:
        if (key := ("image_processor", threading.get_ident())) not in self._tokenizers:
            self._tokenizers[key] = self.parts.load("image_processor")
        return self._tokenizers[key]

    def encode_first_frames(self, encoder: ModelMixin, pixels: Tensor) -> Tensor:
        """On the host, as in the pipeline, since no resize of torch's gives the very pixels of the processor's."""
        options = {"return_tensors": "pt", "input_data_format": "channels_last"}
        resized = self.image_processor()(images=list(pixels.cpu().numpy()), **options)["pixel_values"]
        return encoder(resized.to(pixels.device, encoder.dtype), output_hidden_states=True).hidden_states[-2]

    def templated(self, caption: str) -> str:
        """The pipelines' cleaning, without ftfy: whether a node has it must not change a run."""
        return " ".join(html.unescape(html.unescape(caption)).split())

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        """The denoiser attends to the zeros too. The `mask` only keeps them out of the cache."""
        return self._encoded(encoders["text_encoder"], captions, self.caption_tokens)

    def _encoded(self, encoder: ModelMixin, captions: Sequence[str], length: int) -> Tensors:
        from diffusers.utils.torch_utils import get_module_execution_device

        tokens = self.padded_tokens("text_encoder", list(map(self.templated, captions)), length)
        ids, mask = (tokens[name].to(get_module_execution_device(encoder)) for name in ("input_ids", "attention_mask"))
        text = encoder(ids, mask).last_hidden_state
        return {"text": text.masked_fill(mask[..., None] == 0, 0), "mask": mask.bool()}

    # Training.

    def given_frames(self, latents: Tensor) -> int:
        """A still would have no loss, so it is noised, as for text-to-video."""
        return int(self.keeps_first_frame and latents.shape[2] > 1)

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        rows, _, frames, height, width = noisy.shape
        timesteps = timesteps * self.scheduler_config.get("num_train_timesteps", 1000)
        is_first = torch.arange(frames, device=noisy.device) == 0
        if self.takes_condition:
            marks = is_first[:, None, None].expand(rows, self.frame_multiple, -1, height, width)
            noisy = torch.cat([noisy, marks.to(noisy.dtype), inputs["condition"].to(noisy.dtype)], 1)
        elif self.given_frames(noisy):  # the VAE is causal, so that latent frame is the first frame's own encoding
            noisy = torch.where(is_first[:, None, None], inputs["clean"], noisy)
            timesteps = (timesteps[:, None] * ~is_first)[..., None].expand(-1, -1, height * width // self.patch**2)
            timesteps = timesteps.flatten(1)
        # For text-to-video the 5B's pipeline repeats one timestep for each token, which gives the same in more memory.
        return denoiser(
            hidden_states=noisy,
            timestep=timesteps,
            encoder_hidden_states=inputs["text"],
            encoder_hidden_states_image=inputs["image_states"] if self.vision_parts else None,
            return_dict=False,
        )[0]

    # Sampling.

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        processor = {"image_processor": self.image_processor()} if self.vision_parts else {}
        return self.as_trained(super().pipeline(processor | dict(modules.items()), cls))

    def as_trained(self, pipeline: Pipeline) -> Pipeline:
        """Stock pipelines clean prompts with ftfy where it is installed, and that for images fails where it is not."""
        encoder = pipeline.text_encoder

        def embeds(
            prompt: Sequence[str],
            num_videos_per_prompt: int,
            max_sequence_length: int,
            device: Any,
            dtype: dtype | None,
        ) -> Tensor:
            text = self._encoded(encoder, prompt, max_sequence_length)["text"]
            return text.to(device, dtype).repeat_interleave(num_videos_per_prompt, 0)

        pipeline._get_t5_prompt_embeds = embeds
        return pipeline

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: Any
    ) -> list[Any]:
        """For each prompt a list of PIL frames. `options` also have `num_frames`, and an `image` for each prompt."""
        side, images = self.sample_side(side), options.pop("image", None)
        defaults = {"height": side, "width": side, "num_frames": self.longest_clip, "output_type": "pil"}
        options = defaults | self.sampling_options(len(prompts), guidance) | options
        if self.first_frame == ("no" if images else "required"):
            raise JobError(f"{self.parts} {'takes no' if images else 'needs a'} first frame. Correct the prompts.")
        pipeline = _as_class(pipeline, FROM_IMAGE if images else TO_VIDEO)
        try:
            if not images:
                return list(pipeline(prompt=list(prompts), **options).frames)
            calls = enumerate(zip(prompts, images, strict=True))  # that pipeline takes one image a call
            return [pipeline(image, prompt, **_row_of(options, row)).frames[0] for row, (prompt, image) in calls]
        finally:
            pipeline.vae.clear_cache()  # a failure leaves the convolutions' last frames on the device


def _as_class(pipeline: Pipeline, name: str) -> Pipeline:
    """The 5B's two pipelines have the same parts. Building the other anew would lose what was set on this one."""
    if isinstance(pipeline, cls := getattr(diffusers, name)):
        return pipeline
    other = copy.copy(pipeline)
    other.__class__ = cls
    if name == FROM_IMAGE:
        other.register_modules(image_encoder=None, image_processor=None)
    else:
        other._internal_dict = type(other.config)({k: v for k, v in other.config.items() if not k.startswith("image_")})
    return other


def _row_of(options: dict[str, Any], row: int) -> dict[str, Any]:
    return {name: one[row] if isinstance(one, list) else one for name, one in options.items()}
