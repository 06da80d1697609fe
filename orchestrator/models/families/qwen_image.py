"""Qwen-Image: a flow transformer on a video VAE's packed latents, with Qwen2.5-VL."""

import math
from collections.abc import Sequence

from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families import passes, qwen_image_pass
from orchestrator.models.families.latents import QwenLatents
from orchestrator.models.family import Guidance
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Tensor, Tensors

NEGATIVE = " "  # the pipeline guides only when it is given a negative prompt, and this is the customary one


class QwenImage(QwenLatents):
    title = "Qwen-Image"
    pipelines: tuple[str, ...] = ("QwenImagePipeline",)
    kohya_prefix = "lora_unet_"
    guidance = 4.0
    survives_fp16 = False  # its activations overflow inside the blocks, whose outputs alone diffusers clips
    nf4_spared = ("img_mod",)  # in 4 bits these make images grainy
    caption_lengths: tuple[int, ...] = (64, 128, 256, 512)
    text_width_in_config = ("joint_attention_dim", 3584)

    def templated(self, caption: str) -> str:
        return f"{caption}<|im_end|>\n<|im_start|>assistant\n"  # the template's beginning is dropped

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        prompts = [caption or NEGATIVE for caption in captions]
        text, mask = self.pipeline(encoders).encode_prompt(prompts, max_sequence_length=self.caption_tokens)
        rows = list(text) if mask is None else [one[kept.bool()] for one, kept in zip(text, mask, strict=True)]
        return tensors.masked(rows, self.caption_tokens)

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        distilled = self.denoiser_config.get("guidance_embeds")
        images = [noisy, *tensors.references(inputs)]
        grids = [(1, one.shape[2] // 2, one.shape[3] // 2) for one in images]
        tokens = passes.call_with(
            qwen_image_pass.forward,
            denoiser,
            hidden_states=torch.cat([tensors.packed(one) for one in images], 1),
            timestep=timesteps,
            guidance=tensors.constants([self.embedded_guidance], noisy)[:, 0] if distilled else None,
            encoder_hidden_states=inputs["text"],
            encoder_hidden_states_mask=inputs["mask"],
            img_shapes=[grids] * len(noisy),
        )
        return tensors.unpacked(tokens[:, : math.prod(grids[0])], noisy)

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        if self.denoiser_config.get("guidance_embeds"):
            return {"guidance_scale": guidance, "true_cfg_scale": 1}
        return {"true_cfg_scale": guidance, "negative_prompt": [NEGATIVE] * prompts}

    @property
    def negative_prompt_needs(self) -> str | None:
        is_distilled = self.denoiser_config.get("guidance_embeds")
        return "a true_cfg_scale above 1" if is_distilled else "a guidance_scale, or true_cfg_scale, above 1"

    def effective(self, guidance: Guidance) -> Guidance:
        if self.denoiser_config.get("guidance_embeds"):
            return guidance.with_true_cfg()
        return guidance.as_true_cfg()
