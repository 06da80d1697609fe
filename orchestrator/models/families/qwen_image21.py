"""Qwen-Image 2.1: a single-stream flow transformer on an RGBA VAE's unpacked latents, with Qwen3-VL."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families import passes
from orchestrator.models.families.latents import QwenLatents
from orchestrator.models.families.qwen_image import NEGATIVE
from orchestrator.models.families.with_processor import WithProcessor
from orchestrator.models.family import Guidance, Modules
from orchestrator.models.types import Inputs, Json, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors, Tokenizer, dtype

_PICTURE = "<|image_pad|>"  # in a prompt, the pipeline would take it for a reference's place


class QwenImage21(WithProcessor, QwenLatents):
    title = "Qwen-Image 2.1"
    pipelines = ("QwenImage21Pipeline",)
    patch = 1
    guidance = 1.0
    survives_fp16 = False  # as in Qwen-Image, diffusers clips only the blocks' outputs
    negative_prompt_needs = "a guidance_scale, or true_cfg_scale, above 1"
    caption_lengths = (64, 128, 256, 512)
    text_width_in_config = ("context_in_dim", 4096)

    def vae_shape(self, config: Json) -> tuple[int, int]:
        return config.get("z_dim", 64), config.get("scale_factor_spatial", 16)

    @property
    def multiple(self) -> int:
        """The pipeline counts an image's tokens in squares of four."""
        return 2 * self.reduction

    def encode_images(self, vae: ModelMixin, pixels: Tensor) -> Tensor:
        """They are opaque."""
        return super().encode_images(vae, torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, 1), value=1))

    def tokenizer(self, part: str) -> Tokenizer:
        # The pipeline measures the system's turn with the template.
        return self.with_chat_template(self.processor(), "processor").tokenizer

    def templated(self, caption: str) -> str:
        return f"<|im_start|>user\n{_plain(caption)}<|im_end|>\n<|im_start|>assistant\n"  # without the system's turn

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        room = self.caption_tokens - len(self.tokenizer("text_encoder")(self.templated(""))["input_ids"])
        text, mask, _ = self.pipeline(encoders).encode_prompt(
            [self.first_tokens(_plain(one), room) for one in captions]
        )
        rows = list(text) if mask is None else [one[kept.bool()] for one, kept in zip(text, mask, strict=True)]
        return tensors.masked(rows, self.caption_tokens)

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        from orchestrator.models.families import qwen_image21_pass  # which imports torch

        tokens = passes.call_with(
            qwen_image21_pass.forward,
            denoiser,
            hidden_states=noisy.flatten(2).transpose(1, 2),
            encoder_hidden_states=inputs["text"],
            timestep=timesteps,
            img_shapes=[[(1, *noisy.shape[2:])]] * len(noisy),
            encoder_hidden_states_mask=inputs["mask"],
        )
        return tokens.transpose(1, 2).reshape(noisy.shape)

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        return self._for_its_vae(super().pipeline(modules, cls))

    def load_pipeline(self, path: Path, precision: dtype) -> Pipeline:
        return self._for_its_vae(super().load_pipeline(path, precision))

    def _for_its_vae(self, pipeline: Pipeline) -> Pipeline:
        pipeline.vae_scale_factor = self.reduction  # it takes 16 for granted
        return pipeline

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: Any
    ) -> list[Image.Image]:
        """One at a time, since the pipeline places all of a batch's images after its longest prompt. On white."""
        generators, images = options.pop("generator", [None] * len(prompts)), []
        steps = options.get("num_inference_steps")
        if steps and len(pipeline.config.sample_sigmas or ()) not in (0, steps):  # they would overrule the steps
            options["sigmas"] = np.linspace(1, 1 / steps, steps)
        for prompt, generator in zip(prompts, generators, strict=True):
            (image,) = super().generate(pipeline, [_plain(prompt)], side, guidance, generator=generator, **options)
            images.append(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))
        return images

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        return {"true_cfg_scale": guidance} | ({"negative_prompt": NEGATIVE} if guidance > 1 else {})

    def effective(self, guidance: Guidance) -> Guidance:
        return guidance.as_true_cfg()

    def negative_options(self, pipeline: Pipeline, prompts: int, guidance: Guidance) -> dict[str, object]:
        return {"negative_prompt": _plain(guidance.negative_prompt or NEGATIVE)}


def _plain(caption: str) -> str:
    return caption.replace(_PICTURE, " ")
