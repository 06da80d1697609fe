"""A ControlNet for PixArt, after the PixArt-δ paper (arXiv 2401.05252). diffusers has none.

Trainable copies of the first blocks read the control image's latents. Each one's output passes through a linear layer
that starts at zero, and is added to the output of the frozen block that it copies.
"""

from typing import Any
from unittest import mock

import torch
from diffusers import DiffusionPipeline, ImagePipelineOutput, ModelMixin, PixArtTransformer2DModel
from diffusers.configuration_utils import ConfigMixin, register_to_config
from diffusers.image_processor import PipelineImageInput
from torch import Tensor, nn

from orchestrator.models.types import Json

_COPIED_BLOCKS = 13  # of 28, as in the paper


def _zero_linear(width: int) -> nn.Linear:
    layer = nn.Linear(width, width)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class PixArtControlNet(ModelMixin, ConfigMixin):
    _supports_gradient_checkpointing = True

    @register_to_config
    def __init__(self, transformer_config: Json, copied_blocks: int) -> None:
        super().__init__()
        first = PixArtTransformer2DModel.from_config(transformer_config | {"num_layers": copied_blocks})
        self.blocks = first.transformer_blocks
        self.entry = _zero_linear(first.inner_dim)
        self.exits = nn.ModuleList(_zero_linear(first.inner_dim) for _ in self.blocks)
        self.gradient_checkpointing = False

    @classmethod
    def from_transformer(cls, transformer: PixArtTransformer2DModel) -> "PixArtControlNet":
        config = {name: value for name, value in transformer.config.items() if not name.startswith("_")}
        controlnet = cls(config, max(1, min(_COPIED_BLOCKS, len(transformer.transformer_blocks) - 1)))
        for copy, block in zip(controlnet.blocks, transformer.transformer_blocks, strict=False):
            copy.load_state_dict(block.state_dict())
        return controlnet

    def forward(
        self,
        transformer: PixArtTransformer2DModel,
        control: Tensor,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        encoder_attention_mask: Tensor,
        timestep: Tensor,
        added_cond_kwargs: dict[str, Tensor | None],
        return_dict: bool = False,
    ) -> tuple[Tensor]:
        """The transformer's own output, under `control`, which are latents of the size of `hidden_states`."""
        count, patch, dtype = len(hidden_states), transformer.config.patch_size, hidden_states.dtype
        rows, columns = (side // patch for side in hidden_states.shape[2:])
        bias = ((1 - encoder_attention_mask.to(dtype)) * -10000.0)[:, None]
        tokens, hint = transformer.pos_embed(hidden_states), transformer.pos_embed(control.to(dtype))
        time, embedded = transformer.adaln_single(timestep, added_cond_kwargs, count, tokens.dtype)
        project = transformer.caption_projection
        text = project(encoder_hidden_states) if project else encoder_hidden_states

        def through(block: nn.Module, states: Tensor) -> Tensor:
            arguments = (states, None, text, bias, time)
            recomputed = self.gradient_checkpointing and torch.is_grad_enabled()
            return self._gradient_checkpointing_func(block, *arguments) if recomputed else block(*arguments)

        hint = tokens + self.entry(hint)
        for number, block in enumerate(transformer.transformer_blocks):
            tokens = through(block, tokens)
            if number < len(self.blocks):
                hint = through(self.blocks[number], hint)
                tokens = tokens + self.exits[number](hint)

        shift, scale = (transformer.scale_shift_table[None] + embedded[:, None]).chunk(2, dim=1)
        patches = transformer.proj_out(transformer.norm_out(tokens) * (1 + scale) + shift)
        patches = patches.reshape(count, rows, columns, patch, patch, -1).permute(0, 5, 1, 3, 2, 4)
        return (patches.reshape(count, -1, rows * patch, columns * patch),)


class PixArtControlNetPipeline:
    """A stock PixArt pipeline whose call also takes `image`: one control image, or one for each prompt."""

    def __init__(self, pipeline: DiffusionPipeline, controlnet: ModelMixin) -> None:
        self.pipeline, self.controlnet = pipeline, controlnet

    @property
    def components(self) -> dict[str, Any]:
        return {**self.pipeline.components, "controlnet": self.controlnet}

    def to(self, *arguments: object) -> "PixArtControlNetPipeline":
        self.pipeline.to(*arguments)
        self.controlnet.to(*arguments)
        return self

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | list[str],
        image: PipelineImageInput,
        height: int | None = None,
        width: int | None = None,
        **options: Any,
    ) -> ImagePipelineOutput:
        pipeline, vae = self.pipeline, self.pipeline.vae
        pixels = pipeline.image_processor.preprocess(image, height, width).to(vae.device, vae.dtype)
        control = vae.encode(pixels).latent_dist.mean * vae.config.scaling_factor
        control = control.repeat_interleave(options.get("num_images_per_prompt", 1), dim=0)

        def forward(latents: Tensor, **inputs: object) -> tuple[Tensor]:
            repeated = control.repeat(len(latents) // len(control), 1, 1, 1)  # guidance doubles the batch
            return self.controlnet(pipeline.transformer, repeated, latents, **inputs)

        options |= {"height": pixels.shape[2], "width": pixels.shape[3], "use_resolution_binning": False}
        with mock.patch.object(pipeline.transformer, "forward", forward):
            return pipeline(prompt, **options)
