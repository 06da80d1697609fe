"""Stable Diffusion 3 and 3.5: a flow transformer with two CLIPs and, where the model has it, T5."""

from collections.abc import Sequence

from orchestrator.lazy import torch
from orchestrator.models.family import ATTENTION, Family
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Tensor, Tensors

JOINT_ATTENTION = (*ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")
_T5, _T5_TOKENS = "text_encoder_3", 256


class StableDiffusion3(Family):
    title = "Stable Diffusion 3"
    pipelines = ("StableDiffusion3Pipeline",)
    clip_parts = ("text_encoder", "text_encoder_2")
    text_parts = (*clip_parts, _T5)
    lora_targets = JOINT_ATTENTION

    def read_configs(self) -> None:
        super().read_configs()
        config = self.denoiser_config
        clip_tokens = self.parts.config("text_encoder").get("max_position_embeddings", 77)
        self.patch, self._width = config.get("patch_size", 2), config.get("joint_attention_dim", 4096)
        self.caption_tokens = _T5_TOKENS if _T5 in self.text_parts else clip_tokens
        self.text_values = (clip_tokens + _T5_TOKENS) * self._width
        self.resolution = config.get("sample_size", 128) * self.reduction
        self.max_side = config.get("pos_embed_max_size", 96) * self.multiple

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        t5 = {"tokens.t5": self.padded_tokens(_T5, captions, _T5_TOKENS)["input_ids"]} if _T5 in self.text_parts else {}
        return super().tokenize(captions) | t5

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        t5 = {"text": encoders[_T5](tokens["tokens.t5"])[0]} if _T5 in self.text_parts else {}
        return self.with_clips(encoders, {**tokens, **t5})

    def with_clips(self, clips: ModuleDict, inputs: Inputs) -> Tensors:
        outputs = [clips[part](inputs[f"tokens.{part}"], output_hidden_states=True) for part in self.clip_parts]
        clip = torch.cat([one.hidden_states[-2] for one in outputs], dim=-1)
        clip = torch.nn.functional.pad(clip, (0, self._width - clip.shape[-1]))
        t5 = inputs["text"][:, -_T5_TOKENS:] if "text" in inputs else clip.new_zeros(len(clip), _T5_TOKENS, self._width)
        pooled = torch.cat([one.text_embeds for one in outputs], dim=-1)
        return {"text": torch.cat([clip, t5.to(clip.dtype)], dim=1), "pooled": pooled}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        text = {"encoder_hidden_states": inputs["text"], "pooled_projections": inputs["pooled"]}
        return denoiser(hidden_states=noisy, timestep=1000 * timesteps, return_dict=False, **text)[0]
