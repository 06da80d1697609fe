"""Small shapings that several families share. None copies from the host, which a CUDA graph could not replay."""

from collections.abc import Sequence

from orchestrator import registry
from orchestrator.lazy import torch
from orchestrator.models.types import Inputs, Tensor, Tensors


def normalized(pixels: Tensor) -> Tensor:
    """(n, height, width, 3) uint8 to (n, 3, height, width) in [-1, 1]. Clips have their frames before the height."""
    return pixels.movedim(-1, 1).to(torch.float32, memory_format=torch.contiguous_format).div_(127.5).sub_(1)


def as_clips(pixels: Tensor) -> Tensor:
    """Decoded stills or clips as (n, frames, height, width, 3)."""
    return pixels if pixels.ndim == 5 else pixels[:, None]


def references(inputs: Inputs) -> list[Tensor]:
    """A micro-batch's references in their order, each with a row for every sample. They may differ in size."""
    return [inputs[name] for name in registry.REFERENCES if name in inputs]


def packed(latents: Tensor) -> Tensor:
    """(n, channels, height, width) to one token for each 2 × 2 patch."""
    return torch.nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpacked(tokens: Tensor, like: Tensor) -> Tensor:
    patches = tokens.transpose(1, 2).unflatten(2, (like.shape[2] // 2, like.shape[3] // 2))
    return torch.nn.functional.pixel_shuffle(patches, 2)


def positions(sizes: Sequence[int], like: Tensor) -> Tensor:
    """The coordinates of every point of a grid, one row each."""
    axes = [torch.arange(size, device=like.device, dtype=torch.float32) for size in sizes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1).flatten(0, -2)


def constants(values: Sequence[float], like: Tensor) -> Tensor:
    """The same row for each sample."""
    return torch.stack([torch.full((len(like),), float(value), device=like.device) for value in values], dim=1)


def masked(texts: Sequence[Tensor], length: int) -> Tensors:
    """Captions of any length as `text` and `mask` of one, with zeros after each."""
    text = torch.stack([torch.nn.functional.pad(one[:length], (0, 0, 0, length - len(one[:length]))) for one in texts])
    steps = torch.arange(length, device=text.device)
    return {"text": text, "mask": torch.stack([steps < len(one) for one in texts])}
