"""Qwen-Image's forward pass in a form that a CUDA graph can replay.

diffusers' own copies a number from the host, and reads rotary frequencies from a cache that may free them.
"""

import math
from weakref import WeakKeyDictionary

from orchestrator.lazy import torch
from orchestrator.models.families.passes import run_block
from orchestrator.models.types import ModelMixin, Module, Tensor

Grid = tuple[int, int, int]
"""An image's frames, rows and columns of tokens."""

_ALL = 4096  # positions in its table, of which a caption gets a view
_FREQUENCIES = WeakKeyDictionary[Module, dict[object, tuple[Tensor, Tensor]]]()


def forward(
    denoiser: ModelMixin,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor,
    timestep: Tensor,
    img_shapes: list[list[Grid]],
    guidance: Tensor | None,
) -> Tensor:
    """The arguments are those of diffusers' own, for samples of the same sizes: an image's, then its references'."""
    image, text = denoiser.img_in(hidden_states), denoiser.txt_in(denoiser.txt_norm(encoder_hidden_states))
    timestep, halves = timestep.to(image.dtype), None
    if denoiser.zero_cond_t:  # the blocks take a second timestep, of 0, for the references' tokens
        timestep = torch.cat([timestep, torch.zeros_like(timestep)])
        halves = image.new_zeros(image.shape[:2], dtype=torch.int32)
        halves[:, math.prod(img_shapes[0][0]) :].fill_(1)
    guided = () if guidance is None else (1000 * guidance.to(image.dtype),)
    time = denoiser.time_text_embed(timestep, *guided, image, None)
    rotary = _frequencies(denoiser.pos_embed, img_shapes[0], text)
    for block in denoiser.transformer_blocks:
        text, image = run_block(denoiser, block, image, text, encoder_hidden_states_mask, time, rotary, None, halves)
    return denoiser.proj_out(denoiser.norm_out(image, time[: len(image)]))


def _frequencies(embedder: Module, grids: list[Grid], text: Tensor) -> tuple[Tensor, Tensor]:
    """The images' and the caption's. They live as long as the model, since a graph finds them by their address."""
    kept, length = _FREQUENCIES.setdefault(embedder, {}), text.shape[1]
    if (key := (*grids, text.device)) not in kept:
        kept[key] = embedder([grids], device=text.device, max_txt_seq_len=_ALL)
    return kept[key][0], kept[key][1][:length]
