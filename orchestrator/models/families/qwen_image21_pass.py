"""Qwen-Image 2.1's forward pass on padded captions, in a form that a CUDA graph can replay.

diffusers' own reads its masks on the host, and places every image after the padded caption. Here each follows its own.
"""

from typing import Any

import torch  # not the lazy one, which a compiled block cannot trace

from orchestrator.models import tensors
from orchestrator.models.families import passes
from orchestrator.models.families.passes import run_block
from orchestrator.models.types import ModelMixin, Tensor


class _WithOwnPositions(passes.Processor):
    """Each sample has its own rotary frequencies. The text attends causally, so it never sees its padding."""

    def __call__(
        self, attn: Any, hidden_states: Tensor, rotary_emb: Tensor, attention_mask: Tensor, **rest: Any
    ) -> Tensor:
        if rotary_emb.ndim == 2:
            return self.stock(attn, hidden_states, rotary_emb=rotary_emb, attention_mask=attention_mask, **rest)
        query, key, value = (
            one(hidden_states).unflatten(2, (attn.heads, -1)) for one in (attn.to_q, attn.to_k, attn.to_v)
        )
        query, key = (_rotated(one.to(value.dtype), rotary_emb) for one in (attn.norm_q(query), attn.norm_k(key)))
        query, key, value = (one.transpose(1, 2) for one in (query, key, value))
        length, attend = attention_mask.shape[1], torch.nn.functional.scaled_dot_product_attention
        attended = torch.nn.functional.pad(attention_mask, (0, hidden_states.shape[1] - length), value=True)
        text = attend(query[:, :, :length], key[:, :, :length], value[:, :, :length], is_causal=True)
        image = attend(query[:, :, length:], key, value, attended[:, None, None])
        return attn.to_out[0](torch.cat([text.transpose(1, 2), image.transpose(1, 2)], 1).flatten(2))


def forward(
    denoiser: ModelMixin,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    timestep: Tensor,
    img_shapes: list[list[tuple[int, int, int]]],
    encoder_hidden_states_mask: Tensor,
) -> Tensor:
    """The arguments are those of diffusers' own, for images of one size. The result has only the image's tokens."""
    _WithOwnPositions.install(denoiser)
    mask, length = encoder_hidden_states_mask, encoder_hidden_states.shape[1]
    both = torch.cat([denoiser.txt_in(encoder_hidden_states), image := denoiser.img_in(hidden_states)], 1)
    timestep, is_image = timestep.to(image.dtype), None
    if denoiser.config.causal_condition:  # the text takes a last row, of timestep 0
        timestep = torch.nn.functional.pad(timestep, (0, 1))
        is_image = torch.arange(both.shape[1], device=both.device) >= length
    time = denoiser.time_text_embed(timestep, image)
    modulation, rotary = denoiser.modulation(time), _frequencies(denoiser.pos_embed, *img_shapes[0][0][1:], mask)
    for block in denoiser.transformer_blocks:
        both = run_block(denoiser, block, both, modulation, rotary, mask, is_image)
    return denoiser.proj_out(denoiser.norm_out(both[:, length:], time[: len(both)]))


def _frequencies(embedder: Any, height: int, width: int, mask: Tensor) -> Tensor:
    """(n, tokens, frequencies). Text counts up on all three axes. An image is centred, and one frame after its text."""
    frames, rows, columns = tensors.positions((1, height, width), mask).unbind(1)
    image = (frames + mask.sum(1, keepdim=True), rows - (height + 1) // 2, columns - (width + 1) // 2)
    text, angles = torch.arange(mask.shape[1], device=mask.device, dtype=torch.float32).expand(len(mask), -1), []
    for places, size in zip(image, embedder.axes_dim, strict=True):
        rates = 1 / embedder.theta ** (torch.arange(0, size, 2, device=mask.device, dtype=torch.float32) / size)
        angles.append(torch.cat([text, places.expand(len(mask), -1)], 1)[..., None] * rates)
    return torch.polar(torch.ones_like(joined := torch.cat(angles, 2)), joined)


def _rotated(heads: Tensor, frequencies: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(3, (-1, 2)))
    return torch.view_as_real(pairs * frequencies[:, :, None]).flatten(3).type_as(heads)
