"""Krea 2: a single-stream flow transformer on Qwen-Image's latents, which fuses twelve layers of Qwen3-VL itself."""

from collections.abc import Sequence

from orchestrator.errors import JobError
from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families import passes
from orchestrator.models.families.latents import QwenLatents
from orchestrator.models.family import ATTENTION, Guidance
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Tensor, Tensors

_TURBO_SHIFT = 1.15  # its logarithm, at any size


class Krea2(QwenLatents):
    title = "Krea 2"
    pipelines = ("Krea2Pipeline",)
    lora_targets = (*ATTENTION, "to_gate")
    negative_prompt_needs = "a guidance_scale above 0"
    caption_lengths = (64, 128, 256, 512)

    def read_configs(self) -> None:
        super().read_configs()
        if (patch := self.parts.index.get("patch_size", self.patch)) != self.patch:
            raise JobError(f"The model {self.parts} has a patch_size of {patch}, and not Krea 2's 2. Choose another.")
        self._layers = self.denoiser_config.get("num_text_layers", 12)
        self.text_values = self.caption_tokens * self._layers * self.denoiser_config.get("text_hidden_dim", 2560)

    def encoder_identity(self, name: str) -> str:
        own = super().encoder_identity(name)
        return own if name == "vae" else f"{own}+{self.parts.index.get('text_encoder_select_layers')}"

    def templated(self, caption: str) -> str:
        return f"{caption}<|im_end|>\n<|im_start|>assistant\n"  # the template's beginning is dropped

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        """The pipeline pads before the template's end. The denoiser gives text no positions, so the padding moves."""
        text, mask = self.pipeline(encoders).encode_prompt(list(captions), max_sequence_length=self.caption_tokens)
        return tensors.masked([one[kept].flatten(1) for one, kept in zip(text, mask, strict=True)], self.caption_tokens)

    def dynamic_shift(self, height: int, width: int) -> float:
        return _TURBO_SHIFT if self.parts.index.get("is_distilled") else super().dynamic_shift(height, width)

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        grid, text = tensors.positions((1, noisy.shape[2] // 2, noisy.shape[3] // 2), noisy), inputs["text"]
        tokens = denoiser(
            hidden_states=tensors.packed(noisy),
            encoder_hidden_states=text.unflatten(2, (self._layers, -1)),
            timestep=timesteps,
            position_ids=torch.nn.functional.pad(grid, (0, 0, text.shape[1], 0)),
            encoder_attention_mask=passes.never_empty(inputs["mask"]),
            return_dict=False,
        )[0]
        return tensors.unpacked(tokens, noisy)

    def effective(self, guidance: Guidance) -> Guidance:
        """Its scale counts from 0, where most count from 1."""
        return Guidance(guidance.scale, guidance.negative_prompt if guidance.scale > 0 else None)
