"""Chroma's forward pass in a form that a CUDA graph can replay.

diffusers' own copies a number from the host, and drops the mask in checkpointed single blocks. Its blocks would also
make the mask a square, so here it reaches their attention as a third member of the rotary embedding.
"""

from orchestrator.lazy import torch
from orchestrator.models.families import passes
from orchestrator.models.families.passes import run_block
from orchestrator.models.types import ModelMixin, Module, Tensor


class _Masking(passes.Processor):
    def __call__(
        self, attn: Module, states: Tensor, text: Tensor | None, mask: Tensor | None, rotary: tuple[Tensor, ...]
    ) -> Tensor:
        return self.stock(attn, states, text, rotary[2] if len(rotary) == 3 else mask, rotary[:2])


def forward(
    denoiser: ModelMixin,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    mask: Tensor,
) -> Tensor:
    """The other arguments are those of diffusers' own. The text's positions are all 0."""
    _Masking.install(denoiser)
    image, text = denoiser.x_embedder(hidden_states), denoiser.context_embedder(encoder_hidden_states)
    doubles, singles, length = denoiser.transformer_blocks, denoiser.single_transformer_blocks, text.shape[1]
    time = _embedded_time(denoiser.time_text_embed, timestep * 1000)  # in bf16 the timestep would be off by up to 4
    table = denoiser.distilled_guidance_layer(time.to(image.dtype))
    of_singles, of_image, of_text, last = table.split([3 * len(singles), 6 * len(doubles), 6 * len(doubles), 2], 1)
    attended = torch.nn.functional.pad(mask, (0, image.shape[1]), value=True)[:, None, None]
    rotary = (*denoiser.pos_embed(torch.nn.functional.pad(img_ids, (0, 0, length, 0))), attended)
    for block, *own in zip(doubles, of_image.split(6, 1), of_text.split(6, 1), strict=True):
        text, image = run_block(denoiser, block, image, text, torch.cat(own, 1), rotary)
    both = torch.cat([text, image], 1)
    for block, modulation in zip(singles, of_singles.split(3, 1), strict=True):
        both = run_block(denoiser, block, both, modulation, rotary)
    return denoiser.proj_out(denoiser.norm_out(both[:, length:], last))


def _embedded_time(embedder: ModelMixin, timestep: Tensor) -> Tensor:
    """(n, modulations, width): the timestep, a guidance of 0, and each modulation's number."""
    waves = torch.cat([embedder.time_proj(timestep), embedder.guidance_proj(torch.zeros_like(timestep))], 1)
    numbers = embedder.mod_proj.expand(len(waves), -1, -1)
    return torch.cat([waves[:, None].expand(-1, numbers.shape[1], -1), numbers], 2)
