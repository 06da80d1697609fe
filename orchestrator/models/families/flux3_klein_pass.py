"""FLUX.3's forward pass on captions of different lengths. diffusers' own takes no mask.

Neither do its blocks, so the mask reaches their attention as a third member of the rotary embedding.
"""

from orchestrator.lazy import torch
from orchestrator.models.families import passes
from orchestrator.models.families.passes import run_block
from orchestrator.models.types import ModelMixin, Module, Tensor


class _Masking(passes.Processor):
    def __call__(self, attn: Module, states: Tensor, mask: Tensor | None, rotary: tuple[Tensor, ...]) -> Tensor:
        return self.stock(attn, states, rotary[2] if len(rotary) == 3 else mask, rotary[:2])


def forward(
    denoiser: ModelMixin,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_ids: Tensor,
    txt_ids: Tensor,
    mask: Tensor,
) -> Tensor:
    """The other arguments are those of diffusers' own. It modulates each token apart, and this each sample."""
    _Masking.install(denoiser)
    levels = timestep.to(hidden_states.dtype) * 1000
    waves = denoiser.time_proj(torch.cat([levels, torch.zeros_like(levels)]))  # the text counts as clean
    time, clean = denoiser.timestep_embedder(waves.to(hidden_states.dtype))[:, None].chunk(2)
    image_time, text_time = torch.nn.functional.silu(time), torch.nn.functional.silu(clean)
    early, single = denoiser.early_stream_modulations, denoiser.single_stream_modulations

    image, modulation = denoiser.x_embedders["image"](hidden_states), early["image"](image_time)
    image_rotary = denoiser.pos_embed(img_ids)
    for block in denoiser.mode_blocks["image"]:
        image = run_block(denoiser, block, image, modulation, image_rotary)

    text, modulation = denoiser.context_embedder(encoder_hidden_states), early["txt"](text_time)
    text_rotary, attended = denoiser.pos_embed(txt_ids), passes.never_empty(mask)[:, None, None]
    for block in denoiser.txt_mode_blocks:
        text = run_block(denoiser, block, text, modulation, (*text_rotary, attended))

    attended = torch.nn.functional.pad(attended, (0, image.shape[1]), value=True)
    rotary = (*(torch.cat(pair) for pair in zip(text_rotary, image_rotary, strict=True)), attended)
    modulations = single["image"](image_time), single["txt"](text_time)
    for block in denoiser.single_transformer_blocks:
        text, image = run_block(denoiser, block, image, text, *modulations, rotary)
    return denoiser.proj_out(denoiser.norm_out(image, time))
