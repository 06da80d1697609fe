"""Stable Diffusion 1.x and 2.x: a conditional UNet on VAE latents, with one CLIP text encoder."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.errors import JobError
from orchestrator.models.family import Family
from orchestrator.models.files import ModelFiles

if TYPE_CHECKING:
    from torch import Generator, Tensor, dtype, nn

    from orchestrator.job import Lora

_tokenizing = threading.Lock()  # a tokenizer's padding settings are state, and the feed has a thread of its own


class StableDiffusion(Family):
    title = "Stable Diffusion"
    pipelines = ("StableDiffusionPipeline",)
    encoders = ("vae", "text_encoder")
    denoiser_folder = "unet"

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files)
        self.denoiser_config = self._config("unet/config.json")
        self.scheduler_config = self._config("scheduler/scheduler_config.json")
        text = self._config("text_encoder/config.json")
        self._masked = bool(text.get("use_attention_mask"))
        self.text_values = text.get("max_position_embeddings", 77) * text.get("hidden_size", 512)
        vae = self._config("vae/config.json")
        self._channels, self._scaling = vae.get("latent_channels", 4), vae.get("scaling_factor", 0.18215)
        if self.denoiser_config.get("in_channels", 4) != self._channels:
            raise JobError(f"The model {files} takes extra inputs, as for inpainting. Choose a text-to-image model.")
        self.multiple = 2 ** (len(vae["block_out_channels"]) - 1)
        self.resolution = (self.denoiser_config.get("sample_size") or 64) * self.multiple
        self._tokenizer: Any = None

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        return self._channels, height // self.multiple, width // self.multiple

    def denoiser_class(self) -> Any:
        from diffusers import UNet2DConditionModel

        return UNet2DConditionModel

    def load_encoder(self, name: str, precision: dtype) -> nn.Module:
        from diffusers import AutoencoderKL
        from transformers import CLIPTextModel

        encoder: nn.Module = self.files.load(AutoencoderKL if name == "vae" else CLIPTextModel, name, dtype=precision)
        return encoder

    def encode_images(self, vae: Any, pixels: Tensor) -> Tensor:
        import torch

        posterior = vae.encode(pixels.to(vae.dtype)).latent_dist
        return torch.cat([posterior.mean, posterior.std], dim=1)

    def latents(self, encoded: Tensor, noise: Tensor | None) -> Tensor:
        assert noise is not None
        mean, deviation = encoded.float().chunk(2, dim=1)
        latents: Tensor = (mean + deviation * noise) * self._scaling
        return latents

    def _load_tokenizer(self) -> Any:
        from transformers import CLIPTokenizer

        return self.files.load(CLIPTokenizer, "tokenizer")

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        with _tokenizing:
            self._tokenizer = self._tokenizer or self._load_tokenizer()
            tokens = self._tokenizer(list(captions), padding="max_length", truncation=True, return_tensors="pt")
        return {name: tokens[name] for name in (("input_ids", "attention_mask") if self._masked else ("input_ids",))}

    def encode_captions(self, encoder: Any, tokens: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"text": encoder(**tokens)[0]}

    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        prediction: Tensor = denoiser(noisy, timesteps, inputs["text"], return_dict=False)[0]
        return prediction

    def pipeline(self, denoiser: nn.Module, encoders: Mapping[str, nn.Module]) -> Any:
        import diffusers

        scheduler = getattr(diffusers, self.scheduler_config.get("_class_name", "DDIMScheduler"))
        return diffusers.StableDiffusionPipeline(
            unet=denoiser,
            tokenizer=self._load_tokenizer(),
            scheduler=scheduler.from_config(self.scheduler_config),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
            **encoders,
        )

    def generate(
        self, pipeline: Any, prompts: Sequence[str], generators: list[Generator], side: int, steps: int, guidance: float
    ) -> list[Any]:
        pipeline.set_progress_bar_config(disable=True)
        side = max(8, side // 8 * 8)
        return list(pipeline(list(prompts), side, side, steps, guidance_scale=guidance, generator=generators).images)

    def export(self, denoiser: Any, lora: Lora | None, side: int, folder: Path) -> None:
        if lora:
            from diffusers import StableDiffusionPipeline
            from diffusers.utils import convert_state_dict_to_diffusers
            from peft import get_peft_model_state_dict

            StableDiffusionPipeline.save_lora_weights(
                folder,
                unet_lora_layers=convert_state_dict_to_diffusers(get_peft_model_state_dict(denoiser)),
                unet_lora_adapter_metadata=denoiser.peft_config["default"].to_dict(),  # without it, alpha is lost
            )
            return
        denoiser.save_pretrained(folder / "unet")
        # The frozen parts are copied, not saved again, since training may hold them rounded to 16 bits.
        base = self.files.folder()
        shutil.copyfile(base / "model_index.json", folder / "model_index.json")
        for part in self._config("model_index.json"):
            if part != "unet" and part.isidentifier() and (base / part).is_dir():
                unwanted = [".*", "*.fp16.*", *["*.bin"] * any((base / part).glob("*model.safetensors"))]
                shutil.copytree(base / part, folder / part, ignore=shutil.ignore_patterns(*unwanted))

    def load_export(self, folder: Path) -> Any:
        from diffusers import StableDiffusionPipeline

        if (folder / "model_index.json").exists():
            return StableDiffusionPipeline.from_pretrained(folder)
        pipeline = StableDiffusionPipeline.from_pretrained(self.files.folder())
        pipeline.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors")
        return pipeline
