"""Chroma: FLUX.1's blocks without CLIP or guidance, modulated by one small network, with T5 under a mask."""

from collections.abc import Sequence

from orchestrator.models import tensors
from orchestrator.models.families import chroma_pass, passes
from orchestrator.models.families.flux import Flux
from orchestrator.models.family import Family, Modules
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors


class Chroma(Family):
    title = "Chroma"
    pipelines = ("ChromaPipeline",)
    lora_targets = Flux.lora_targets
    guidance = 5.0
    caption_lengths = (64, 128, 256, 512)
    text_width_in_config = ("joint_attention_dim", 4096)

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        """The mask also keeps the first token of padding."""
        text, _, mask, *_ = self.pipeline(encoders).encode_prompt(list(captions), do_classifier_free_guidance=False)
        return {"text": text * mask[..., None], "mask": mask.bool()}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        tokens = passes.call_with(
            chroma_pass.forward,
            denoiser,
            hidden_states=tensors.packed(noisy),
            encoder_hidden_states=inputs["text"],
            timestep=timesteps,
            img_ids=tensors.positions((1, noisy.shape[2] // 2, noisy.shape[3] // 2), noisy),
            mask=inputs["mask"],
        )
        return tensors.unpacked(tokens, noisy)

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        return self.as_trained(super().pipeline(modules, cls))

    def as_trained(self, pipeline: Pipeline) -> Pipeline:
        """diffusers gives attention the mask as numbers, which it adds to the scores, so that nothing is left out."""
        joined = pipeline._prepare_attention_mask

        def as_flags(**options: object) -> Tensor | None:
            return None if (mask := joined(**options)) is None else mask.bool()

        pipeline._prepare_attention_mask = as_flags
        return pipeline
