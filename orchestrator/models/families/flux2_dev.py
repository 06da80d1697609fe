"""FLUX.2 dev: klein's design with three layers of Mistral 3, and told its guidance."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.models import tensors
from orchestrator.models.families.flux2_klein import Flux2Klein
from orchestrator.models.types import Pipeline, Tensor, dtype


class Flux2Dev(Flux2Klein):
    title = "FLUX.2 dev"
    pipelines = ("Flux2Pipeline",)
    negative_prompt_needs = None
    text_width_in_config = ("joint_attention_dim", 15360)

    def read_configs(self) -> None:
        super().read_configs()
        self.denoiser_config.setdefault("guidance_embeds", True)  # diffusers' default, for a config without the key

    def load_pipeline(self, path: Path, precision: dtype) -> Pipeline:
        """Part by part, since diffusers needs torchvision for the processor's class even when it is given one."""
        return self.load_pipeline_by_parts(path, precision)

    def count_truncated(self, captions: Sequence[str]) -> int:
        from diffusers.pipelines.flux2.pipeline_flux2 import format_input

        processor = self.with_chat_template(self.tokenizer("text_encoder"))
        chats = (processor.apply_chat_template(chat, tokenize=False) for chat in format_input(list(captions)))
        tokenizer = getattr(processor, "tokenizer", processor)
        rows = (tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"] for chat in chats)
        return sum(len(row) > self.caption_tokens for row in rows)

    def told_guidance(self, noisy: Tensor) -> Tensor:
        return tensors.constants([self.embedded_guidance], noisy)[:, 0]
