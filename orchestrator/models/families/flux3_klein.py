"""FLUX.3 klein: a flow transformer on FLUX.2's latents, with eight layers of Qwen3-VL.

The pipeline pads a caption to a multiple of 80 tokens, and the denoiser attends to that padding. So `mask` marks the
padding too, and leaves out only what a longer caption of the micro-batch adds.
"""

from collections.abc import Sequence

from orchestrator.errors import JobError
from orchestrator.models import tensors
from orchestrator.models.families import flux3_klein_pass, passes
from orchestrator.models.families.latents import Flux2Latents
from orchestrator.models.families.modular import ModularFamily
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Tensor, Tensors

_DISTILLED = "Flux3DistilledModularPipeline"
_RUN = r"(mode_blocks\.image|txt_mode_blocks|single_transformer_blocks)\.\d+"  # the others are for references


class Flux3Klein(Flux2Latents, ModularFamily):
    title = "FLUX.3 klein"
    pipelines = ("Flux3ModularPipeline", _DISTILLED)
    lora_targets = (rf"{_RUN}\.attn\.to_(q|k|v|out\.0)",)
    kohya_prefix = "diffusion_model."
    guidance = 3.5
    training_shift = 3.0  # it samples with 6.93
    caption_tokens, caption_lengths = 640, (80, 160, 320, 640)
    text_width_in_config = ("joint_attention_dim", 20480)
    default_scheduler = {"shift": 6.93}  # noqa: RUF012
    unused_blocks = ("prompt_upsampler",)

    def read_configs(self) -> None:
        super().read_configs()
        if self.denoiser_config.get("flow_map") or self.parts.index["_class_name"] == _DISTILLED:
            raise JobError(
                f"model.path {self.parts} is a distilled {self.title} (flow_map), which predicts whole steps and not "
                "the velocity that training teaches. Train the base, black-forest-labs/flux-3-image-klein-base."
            )

    def count_truncated(self, captions: Sequence[str]) -> int:
        tokenizer = self.tokenizer("text_encoder").tokenizer
        lengths = (len(tokenizer(self.templated(caption), verbose=False)["input_ids"]) for caption in captions)
        return sum(length > self.caption_tokens for length in lengths)

    def templated(self, caption: str) -> str:
        processor = self.with_chat_template(self.tokenizer("text_encoder"))
        return str(processor.apply_chat_template([{"role": "user", "content": caption}], add_generation_prompt=True))

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        processor = self.with_chat_template(self.tokenizer("text_encoder"))
        step = self.blocks().sub_blocks["text_encoder"].init_pipeline()
        step.update_components(text_encoder=encoders["text_encoder"], tokenizer=processor)
        options = {"max_sequence_length": self.caption_tokens, "output": "prompt_embeds"}
        return tensors.masked([step(prompt=caption, **options)[0] for caption in captions], self.caption_tokens)

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        tokens = passes.call_with(
            flux3_klein_pass.forward,
            denoiser,
            hidden_states=noisy.flatten(2).transpose(1, 2),
            encoder_hidden_states=inputs["text"],
            timestep=timesteps,
            img_ids=tensors.positions((1, *noisy.shape[2:], 1), noisy) / 2,
            txt_ids=tensors.positions((1, 1, 1, inputs["text"].shape[1]), noisy),
            mask=inputs["mask"],
        )
        return tokens.transpose(1, 2).reshape(noisy.shape)
