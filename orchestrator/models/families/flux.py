"""FLUX.1: a flow transformer on packed latents, with T5 and CLIP's pooled output."""

from collections.abc import Sequence

from orchestrator.models import tensors
from orchestrator.models.families.sd3 import JOINT_ATTENTION
from orchestrator.models.family import Family, Guidance
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Tensor, Tensors


class Flux(Family):
    title = "FLUX.1"
    pipelines: tuple[str, ...] = ("FluxPipeline",)
    clip_parts = ("text_encoder",)
    text_parts = ("text_encoder", "text_encoder_2")
    lora_targets = (*JOINT_ATTENTION, "ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
    kohya_prefix = "lora_transformer_"
    guidance = 3.5
    negative_prompt_needs = "a true_cfg_scale above 1"
    text_width_in_config = ("joint_attention_dim", 4096)

    def tokenize(self, captions: Sequence[str]) -> Tensors:
        t5 = self.padded_tokens("text_encoder_2", captions, self.caption_tokens)["input_ids"]
        return super().tokenize(captions) | {"tokens.t5": t5}

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        return {"text": encoders["text_encoder_2"](tokens["tokens.t5"])[0]} | self.with_clips(encoders, tokens)

    def with_clips(self, clips: ModuleDict, inputs: Inputs) -> Tensors:
        return {"pooled": clips["text_encoder"](inputs["tokens.text_encoder"]).pooler_output}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        distilled = self.denoiser_config.get("guidance_embeds")
        image, ids = self.image_tokens(noisy, inputs)
        tokens = denoiser(
            hidden_states=image,
            timestep=timesteps,
            guidance=tensors.constants([self.embedded_guidance], noisy)[:, 0] if distilled else None,
            pooled_projections=inputs["pooled"],
            encoder_hidden_states=inputs["text"],
            txt_ids=noisy.new_zeros(inputs["text"].shape[1], 3),
            img_ids=ids,
            return_dict=False,
        )[0]
        return tensors.unpacked(tokens[:, : noisy.shape[2] * noisy.shape[3] // 4], noisy)

    def image_tokens(self, noisy: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """With their coordinates. Those of `noisy` come first."""
        return tensors.packed(noisy), tensors.positions((1, noisy.shape[2] // 2, noisy.shape[3] // 2), noisy)

    def effective(self, guidance: Guidance) -> Guidance:
        return guidance.with_true_cfg()
