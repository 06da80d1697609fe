"""Z-Image's forward pass on padded captions, in a form that a CUDA graph can replay.

diffusers' own takes each caption at its own length. It fills captions and images up to a multiple of 32 tokens with
learned ones, which are attended to, and places the image after that filled caption. Here masks do the same.
"""

from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families.passes import run_block
from orchestrator.models.types import ModelMixin, Tensor

_MULTIPLE = 32
_PATCHES = "2-1"  # the layers for tokens of 2 × 2 latent pixels and one frame


def forward(denoiser: ModelMixin, x: Tensor, t: Tensor, cap_feats: Tensor, mask: Tensor) -> Tensor:
    """`x` and the result are (n, channels, height, width). `mask` marks each caption's tokens, which come first."""
    count, channels, height, width = x.shape
    pixels = (height // 2) * (width // 2)
    time = _embedded_time(denoiser, t).type_as(x)
    lengths = mask.sum(1, keepdim=True).clamp(min=1)  # a padding row has no caption at all
    filled = (lengths + _MULTIPLE - 1) // _MULTIPLE * _MULTIPLE

    patches = _filled(tensors.packed(x).unflatten(2, (channels, 4)).transpose(2, 3).flatten(2))
    is_image = (torch.arange(patches.shape[1], device=x.device) < pixels)[:, None]
    image = torch.where(is_image, denoiser.all_x_embedder[_PATCHES](patches), denoiser.x_pad_token)
    grid = _filled(tensors.positions((1, height // 2, width // 2), x).long()[None])
    image_rotary = _rotary(denoiser, (grid + _on_first_axis(filled + 1)) * is_image)
    for block in denoiser.noise_refiner:
        image = run_block(denoiser, block, image, None, image_rotary, time)

    text = denoiser.cap_embedder(_filled(cap_feats))
    steps = torch.arange(text.shape[1], device=x.device).expand(count, -1)
    text, attended = torch.where((steps < lengths)[..., None], text, denoiser.cap_pad_token), steps < filled
    text_rotary = _rotary(denoiser, _on_first_axis(steps + 1))
    for block in denoiser.context_refiner:
        text = run_block(denoiser, block, text, attended, text_rotary)

    both, rotary = torch.cat([image, text], 1), torch.cat([image_rotary, text_rotary], 1)
    attended = torch.cat([attended.new_ones(image.shape[:2]), attended], 1)
    for block in denoiser.layers:
        both = run_block(denoiser, block, both, attended, rotary, time)
    patches = denoiser.all_final_layer[_PATCHES](both[:, :pixels], c=time)
    return tensors.unpacked(patches.unflatten(2, (4, channels)).transpose(2, 3).flatten(2), x)


def _embedded_time(denoiser: ModelMixin, t: Tensor) -> Tensor:
    from diffusers.models.embeddings import get_timestep_embedding

    embedder = denoiser.t_embedder
    options = {"flip_sin_to_cos": True, "downscale_freq_shift": 0}
    waves = get_timestep_embedding(t * denoiser.t_scale, embedder.frequency_embedding_size, **options)
    return embedder.mlp(waves.to(embedder.mlp[0].weight.dtype))


def _filled(tokens: Tensor) -> Tensor:
    """(n, length, width), with zeros up to the next multiple."""
    return torch.nn.functional.pad(tokens, (0, 0, 0, -tokens.shape[1] % _MULTIPLE))


def _on_first_axis(places: Tensor) -> Tensor:
    return torch.nn.functional.pad(places[..., None], (0, 2))


def _rotary(denoiser: ModelMixin, places: Tensor) -> Tensor:
    """(n, length, 3) positions to (n, length, frequencies)."""
    return denoiser.rope_embedder(places.flatten(0, 1)).unflatten(0, places.shape[:2])
