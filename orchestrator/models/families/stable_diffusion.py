"""Stable Diffusion 1.x and 2.x: a conditional UNet on VAE latents, with one CLIP text encoder."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from orchestrator.job import Model
from orchestrator.lazy import diffusers, torch
from orchestrator.models import zero_snr
from orchestrator.models.families import clip_text
from orchestrator.models.family import Family, Modules
from orchestrator.models.io.parts import Parts
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors


class StableDiffusion(Family):
    title = "Stable Diffusion"
    pipelines: tuple[str, ...] = ("StableDiffusionPipeline",)
    denoiser_folder = "unet"
    clip_parts: tuple[str, ...] = ("text_encoder",)
    patch, flow = 1, False
    kohya_prefix = "lora_unet_"
    guidance = 7.5
    control_kind = "pixels"
    takes_clip_skip: ClassVar[bool] = True

    def __init__(self, parts: Parts, model: Model) -> None:
        self.clip_skip = (model.clip_skip or 1) if self.takes_clip_skip else 1
        self.clip_chunks, self._rescales_guidance = model.caption_tokens // 75, model.zero_terminal_snr
        super().__init__(parts, model)

    def read_configs(self) -> None:
        super().read_configs()
        texts = [self.parts.config(part) for part in self.text_parts]
        self._masked = bool(texts[0].get("use_attention_mask"))
        self._chunk_length = texts[-1].get("max_position_embeddings", 77)
        self.caption_tokens = (self._chunk_length - 2) * self.clip_chunks + 2
        self.text_values = self.caption_tokens * sum(text.get("hidden_size", 512) for text in texts)
        self.resolution = (self.denoiser_config.get("sample_size") or 64) * self.reduction

    def encoder_identity(self, name: str) -> str:
        marks = {"skip": self.clip_skip, "chunks": self.clip_chunks} if name == "text_encoder" else {}
        return super().encoder_identity(name) + "".join(f"+{mark}{one}" for mark, one in marks.items() if one > 1)

    def padded_tokens(self, part: str, captions: Sequence[str], length: int | None = None) -> Inputs:
        if self.clip_chunks == 1:
            return super().padded_tokens(part, captions, length)
        return clip_text.chunked(self.tokenizer(part), captions, self.clip_chunks, self._chunk_length)

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        mask = {"tokens.mask": self.padded_tokens("text_encoder", captions)["attention_mask"]} if self._masked else {}
        return super().tokenize(captions) | mask

    def with_clips(self, clips: ModuleDict, inputs: Inputs) -> Tensors:
        clip: ModelMixin = clips["text_encoder"]
        chunks, skips = self.clip_chunks, self.clip_skip > 1
        keys = [key for key in ("tokens.text_encoder", "tokens.mask") if key in inputs]
        output = clip(*(clip_text.split(inputs[key], chunks) for key in keys), output_hidden_states=skips)
        states = clip.final_layer_norm(output.hidden_states[-self.clip_skip]) if skips else output[0]
        return {"text": clip_text.joined(states, chunks)}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return denoiser(noisy, timesteps, encoder_hidden_states=inputs["text"], return_dict=False)[0]

    def controlnet_class(self) -> type[ModelMixin]:
        return diffusers.ControlNetModel

    def new_controlnet(self, denoiser: ModelMixin) -> ModelMixin:
        widths = (16, 32, 96, 256)[: self.reduction.bit_length()]  # each after the first halves the image
        return self.controlnet_class().from_unet(denoiser, conditioning_embedding_out_channels=widths)

    def controlled(self, denoiser: ModelMixin, controlnet: ModelMixin, control: Tensor) -> Callable[..., object]:
        def call(*arguments: object, **options: object) -> object:
            down, middle = controlnet(*arguments, controlnet_cond=control, **options)
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            return denoiser(*arguments, **residuals, **options)

        return call

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        if "controlnet" in modules:
            cls = getattr(diffusers, self.pipelines[0].replace("Pipeline", "ControlNetPipeline"))
        return self.as_trained(super().pipeline(modules, cls))

    def as_trained(self, pipeline: Pipeline) -> Pipeline:
        if self.clip_skip > 1 or self.clip_chunks > 1:
            clip_text.encode_prompts_with(pipeline, self._encode_prompts)
        return pipeline

    def _encode_prompts(self, pipeline: Pipeline, first: Sequence[str], second: Sequence[str]) -> Tensors:
        tokens = self.tokenize(first) | {key: one for key, one in self.tokenize(second).items() if key.endswith("_2")}
        clips = torch.nn.ModuleDict({part: getattr(pipeline, part) for part in self.clip_parts})
        return self.with_clips(clips, {key: one.to(pipeline._execution_device) for key, one in tokens.items()})

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        """The pipelines with a ControlNet cannot rescale their guidance."""
        rescale = (
            {"guidance_rescale": zero_snr.GUIDANCE_RESCALE} if self._rescales_guidance and not self.control else {}
        )
        return super().sampling_options(prompts, guidance) | rescale

    @property
    def negative_prompt_needs(self) -> str | None:
        """A latent consistency model is told its guidance."""
        return None if self.denoiser_config.get("time_cond_proj_dim") else super().negative_prompt_needs
