"""Stable Diffusion 1.x and 2.x: a conditional UNet on VAE latents, with one CLIP text encoder."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.models.family import Family

if TYPE_CHECKING:
    from torch import Tensor, nn


class StableDiffusion(Family):
    title = "Stable Diffusion"
    pipelines: tuple[str, ...] = ("StableDiffusionPipeline",)
    denoiser_folder = "unet"
    clip_parts: tuple[str, ...] = ("text_encoder",)
    patch, flow = 1, False
    kohya_prefix = "lora_unet_"
    guidance = 7.5
    control_kind = "pixels"

    def read_configs(self) -> None:
        super().read_configs()
        texts = [self.parts.config(part) for part in self.text_parts]
        self._masked = bool(texts[0].get("use_attention_mask"))
        self.caption_tokens = texts[-1].get("max_position_embeddings", 77)
        self.text_values = self.caption_tokens * sum(text.get("hidden_size", 512) for text in texts)
        self.resolution = (self.denoiser_config.get("sample_size") or 64) * self.reduction

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        mask = {"tokens.mask": self.padded_tokens("text_encoder", captions)["attention_mask"]} if self._masked else {}
        return super().tokenize(captions) | mask

    def with_clips(self, clips: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"text": clips["text_encoder"](inputs["tokens.text_encoder"], inputs.get("tokens.mask"))[0]}

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        prediction: Tensor = denoiser(noisy, timesteps, encoder_hidden_states=inputs["text"], return_dict=False)[0]
        return prediction

    def controlnet_class(self) -> Any:
        from diffusers import ControlNetModel

        return ControlNetModel

    def new_controlnet(self, denoiser: Any) -> nn.Module:
        widths = (16, 32, 96, 256)[: self.reduction.bit_length()]  # each after the first halves the picture
        controlnet: nn.Module = self.controlnet_class().from_unet(denoiser, conditioning_embedding_out_channels=widths)
        return controlnet

    def controlled(self, denoiser: Any, controlnet: Any, control: Tensor) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            down, middle = controlnet(*arguments, controlnet_cond=control, **options)
            residuals = {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}
            return denoiser(*arguments, **residuals, **options)

        return call

    def pipeline(self, modules: Mapping[str, Any], cls: Any = None) -> Any:
        import diffusers

        if "controlnet" in modules:
            cls = getattr(diffusers, self.pipelines[0].replace("Pipeline", "ControlNetPipeline"))
        return super().pipeline(modules, cls)
