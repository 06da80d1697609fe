"""FLUX.2 klein: a flow transformer on patched, batch-normalised latents, with three layers of Qwen3.

One checkpoint draws from text and edits. References' clean tokens follow the image's.
"""

from collections.abc import Iterator, Sequence
from unittest import mock

from PIL.Image import Image

from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families.latents import Flux2Latents
from orchestrator.models.family import ATTENTION, Guidance
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors

_SAMPLING_STEPS = 50  # its shift depends on them; this is the pipeline's default
_REFERENCE_SPACING = 10  # on the first axis of the coordinates
_KV = "Flux2KleinKVPipeline"
_KV_REFUSAL = "is the KV variant of FLUX.2 klein, which attends to references in another way. Train a klein base model"


class Flux2Klein(Flux2Latents):
    title = "FLUX.2 klein"
    pipelines: tuple[str, ...] = ("Flux2KleinPipeline", _KV)
    max_references = 10
    lora_targets = (*ATTENTION, "to_qkv_mlp_proj", "attn.to_out")
    kohya_prefix = "lora_unet_"
    guidance = 4.0
    training_shift = 3.0  # it samples 1024 px with 7.6
    text_width_in_config = ("joint_attention_dim", 7680)

    def read_configs(self) -> None:
        if self.parts.index.get("_class_name") == _KV:
            raise JobError(f"model.path {self.parts} {_KV_REFUSAL}.")
        super().read_configs()

    def check(self, job: Job) -> Iterator[str]:
        # The variant has klein's configs, so where its index names klein's pipeline, only its name tells.
        if self.files.path.lower().endswith("-kv") and any(one.references for one in job.data.sets):
            yield f"By its name, model.path {self.parts} {_KV_REFUSAL}."

    def templated(self, caption: str) -> str:
        return self.as_chat(caption, thinking=False)

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        layers = self.call_default("text_encoder_out_layers")
        return {"text": self.pipeline(encoders).encode_prompt(list(captions), text_encoder_out_layers=layers)[0]}

    def dynamic_shift(self, height: int, width: int) -> float:
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return float(compute_empirical_mu(height * width, _SAMPLING_STEPS))

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        (count, _, height, width), text = noisy.shape, inputs["text"]
        images = [noisy, *tensors.references(inputs)]
        grids = (tensors.positions((*one.shape[2:], 1), noisy) for one in images)
        ids = [torch.nn.functional.pad(grid, (1, 0), value=at * _REFERENCE_SPACING) for at, grid in enumerate(grids)]
        tokens = denoiser(
            hidden_states=torch.cat([one.flatten(2) for one in images], 2).transpose(1, 2),
            timestep=timesteps,
            guidance=self.told_guidance(noisy),
            encoder_hidden_states=text,
            txt_ids=tensors.positions((1, 1, 1, text.shape[1]), noisy).expand(count, -1, -1),
            img_ids=torch.cat(ids).expand(count, -1, -1),
            return_dict=False,
        )[0]
        return tokens[:, : height * width].transpose(1, 2).reshape(noisy.shape)

    def told_guidance(self, noisy: Tensor) -> Tensor | None:
        return None

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: object
    ) -> list[Image]:
        """References keep their sizes, where the pipeline would refuse one under 64 px and shrink one over 1024."""
        kept = dict.fromkeys(("check_image_input", "_resize_to_target_area"), lambda image, *_: image)
        with mock.patch.dict(vars(pipeline.image_processor), kept):
            return super().generate(pipeline, prompts, side, guidance, **options)

    @property
    def negative_prompt_needs(self) -> str | None:
        return None if self.parts.index.get("is_distilled") else super().negative_prompt_needs

    def negative_options(self, pipeline: Pipeline, prompts: int, guidance: Guidance) -> dict[str, object]:
        """The pipeline takes a negative prompt only once it is encoded."""
        layers = self.call_default("text_encoder_out_layers")
        with torch.no_grad():
            text, _ = pipeline.encode_prompt([guidance.negative_prompt] * prompts, text_encoder_out_layers=layers)
        return {"negative_prompt_embeds": text}
