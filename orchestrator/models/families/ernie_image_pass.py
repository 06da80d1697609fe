"""ERNIE-Image's forward pass in a form that also runs on the `meta` device, where memory is planned.

diffusers' own switches autocast, which that device lacks, and copies each of six modulations for every token.
"""

from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families.passes import run_block
from orchestrator.models.types import ModelMixin, Tensor


def forward(
    denoiser: ModelMixin, hidden_states: Tensor, timestep: Tensor, text_bth: Tensor, text_lens: Tensor
) -> Tensor:
    """The arguments are those of diffusers' own, with a patch size of 1. Its blocks take (tokens, n, width)."""
    count, _, height, width = hidden_states.shape
    text = text_bth if denoiser.text_proj is None else denoiser.text_proj(text_bth)
    both = torch.cat([denoiser.x_embedder(hidden_states).transpose(0, 1), text.transpose(0, 1)])
    steps = torch.arange(text.shape[1], device=text.device)
    attended = torch.nn.functional.pad(steps < text_lens[:, None], (height * width, 0), value=True)[:, None, None]
    image_ids = tensors.positions((1, height, width), text) + torch.nn.functional.pad(text_lens[:, None, None], (0, 2))
    ids = torch.cat([image_ids, tensors.positions((len(steps), 1, 1), text).expand(count, -1, -1)], 1)
    time = denoiser.time_embedding(denoiser.time_proj(timestep).to(hidden_states.dtype))
    rotary, modulations = _angles(denoiser.pos_embed, ids), denoiser.adaLN_modulation(time)[None].chunk(6, 2)
    for block in denoiser.layers:
        both = run_block(denoiser, block, both, rotary, modulations, attended)
    image = denoiser.final_linear(denoiser.final_norm(both[: height * width], time).type_as(both))
    return image.permute(1, 2, 0).unflatten(2, (height, width))


def _angles(embedder: ModelMixin, ids: Tensor) -> Tensor:
    """(n, tokens, 3) positions to (n, tokens, 1, a head's width)."""
    angles = []
    for places, size in zip(ids.unbind(2), embedder.axes_dim, strict=True):
        exponents = torch.arange(0, size, 2, device=ids.device, dtype=torch.float32) / size
        angles.append(places[..., None] * (1 / embedder.theta**exponents))
    return torch.cat(angles, 2).repeat_interleave(2, dim=2)[:, :, None]
