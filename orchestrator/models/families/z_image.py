"""Z-Image: a flow transformer that counts time and velocity the other way round, with Qwen3."""

from collections.abc import Sequence

from orchestrator.models import tensors
from orchestrator.models.families import passes, z_image_pass
from orchestrator.models.family import Family, Guidance
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Tensor, Tensors


class ZImage(Family):
    title = "Z-Image"
    pipelines = ("ZImagePipeline",)
    draws_latents = False
    kohya_prefix = "diffusion_model."
    guidance = 4.0
    negative_prompt_needs = "a guidance_scale above 0"
    survives_fp16 = False  # its activations overflow, and diffusers clips none of them
    fp8_spared = ("adaLN_modulation",)  # they scale whole blocks, and are 2% of the weights
    training_shift = 3.0  # the undistilled model samples with 6
    caption_lengths = (64, 128, 256, 512)
    text_width_in_config = ("cap_feat_dim", 2560)

    def templated(self, caption: str) -> str:
        return self.as_chat(caption, thinking=True)

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        texts, _ = self.pipeline(encoders).encode_prompt(list(captions), do_classifier_free_guidance=False)
        return tensors.masked(texts, self.caption_tokens)

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        text = {"cap_feats": inputs["text"], "mask": inputs["mask"]}
        return -passes.call_with(z_image_pass.forward, denoiser, x=noisy, t=1 - timesteps, **text)

    def effective(self, guidance: Guidance) -> Guidance:
        """Its scale counts from 0, where the others' count from 1."""
        return Guidance(guidance.scale, guidance.negative_prompt if guidance.scale > 0 else None)
