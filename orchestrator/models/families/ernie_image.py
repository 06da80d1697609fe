"""ERNIE-Image: a single-stream flow transformer on FLUX.2's latents, with Ministral 3's last layer but one."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families import ernie_image_pass, passes
from orchestrator.models.families.latents import Flux2Latents
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors, dtype


class ErnieImage(Flux2Latents):
    title = "ERNIE-Image"
    pipelines = ("ErnieImagePipeline",)
    kohya_prefix = "diffusion_model."
    guidance = 4.0
    survives_fp16 = False  # diffusers clips none of its activations
    caption_lengths = (64, 128, 256, 512)
    text_width_in_config = ("text_in_dim", 2560)
    batch_norm_eps = 1e-5

    def read_configs(self) -> None:
        super().read_configs()
        if (patch := self.denoiser_config.get("patch_size", 1)) != 1:
            raise JobError(
                f"The model {self.parts} has a patch_size of {patch}, and not {self.title}'s 1. Choose another."
            )

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        """As the pipeline does, which takes no limit to the length."""
        encoder, tokenizer, rows = encoders["text_encoder"], self.tokenizer("text_encoder"), []
        for ids in tokenizer(list(captions), truncation=True, max_length=self.caption_tokens)["input_ids"]:
            given = torch.tensor([ids or [tokenizer.bos_token_id or 0]], device=next(encoder.parameters()).device)
            rows.append(encoder(input_ids=given, output_hidden_states=True).hidden_states[-2][0])
        return tensors.masked(rows, self.caption_tokens)

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        text = {"text_bth": inputs["text"], "text_lens": inputs["mask"].sum(1)}
        return passes.call_with(
            ernie_image_pass.forward, denoiser, hidden_states=noisy, timestep=1000 * timesteps, **text
        )

    def load_pipeline(self, path: Path, precision: dtype) -> Pipeline:
        """Without the language model that would rewrite each prompt."""
        return self.pipeline_class().from_pretrained(path, pe=None, pe_tokenizer=None, dtype=precision)

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        return {"guidance_scale": guidance, "use_pe": False}
