"""Encoding with Wan's VAE in memory that depends little on a clip's length or size.

diffusers' `encode` takes whole clips as floats, blends tiles into other latents, and keeps its convolutions' last
frames on the module, where a failure leaves them. Here its layers get a few frames at a time, and those last frames
belong to the call. Tiles overlap by all that the convolutions see, and attention gets whole frames, so tiles change
the latents only by rounding.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from orchestrator.lazy import torch
from orchestrator.models.tensors import normalized
from orchestrator.models.types import ModelMixin, Module, Tensor

CHUNK = 4
"""The frames that make one latent frame. The first frame makes one alone."""
Past = dict[int, Tensor | None]
"""The last frames that each causal convolution saw, numbered in the order in which they run."""


class _Span(NamedTuple):
    """A tile along one side, in latent pixels."""

    read: slice
    kept: slice
    """Of the whole picture, like `read`."""

    @property
    def inner(self) -> slice:
        return slice(self.kept.start - self.read.start, self.kept.stop - self.read.start)


def means(vae: ModelMixin, clips: Tensor, frames: int, most_pixels: int) -> Tensor:
    """Of (n, frames, height, width, 3) uint8, before normalising. A shorter clip goes on with zeros: middle grey.

    The convolutions get as many clips at once, or as large a tile, as has `most_pixels` in a frame.
    """
    at_once = max(1, most_pixels // (clips.shape[2] * clips.shape[3]))
    return torch.cat([_means(vae, group, frames, most_pixels) for group in clips.split(at_once)])


def _means(vae: ModelMixin, clips: Tensor, frames: int, most_pixels: int) -> Tensor:
    encoder, past, latents = vae.encoder, _no_past(), []
    early, late = _split(encoder)
    for features in _features(vae, early, clips, frames, most_pixels):
        number = [0]
        features = encoder.nonlinearity(encoder.norm_out(_run([*late, encoder.mid_block], features, past, number)))
        latents.append(vae.quant_conv(_causal(encoder.conv_out, features, past, number))[:, : vae.config.z_dim])
    return torch.cat(latents, 2)


def _split(encoder: Module) -> tuple[list[Module], list[Module]]:
    """Its `down_blocks` up to the last that reduces the picture, and the rest."""
    blocks = list(encoder.get_submodule("down_blocks").children())
    last = max(at for at, block in enumerate(blocks) if any(one.stride[-1] > 1 for one in _convolutions([block])))
    return blocks[: last + 1], blocks[last + 1 :]


def _features(vae: ModelMixin, early: list[Module], clips: Tensor, frames: int, most_pixels: int) -> Iterable[Tensor]:
    """What the `early` blocks give for each latent frame. It has the latents' size."""
    reach, scale = _reach([vae.encoder.conv_in, *early])
    scale *= vae.config.patch_size or 1
    sides = (clips.shape[2] // scale, clips.shape[3] // scale)
    if len(tiles := _tiles(sides, reach, most_pixels // scale**2)) == 1:
        return _chunks(vae, early, clips, frames)
    whole: list[Tensor] = []
    for down, across in tiles:
        rows, columns = (slice(one.read.start * scale, one.read.stop * scale) for one in (down, across))
        for at, part in enumerate(_chunks(vae, early, clips[:, :, rows, columns], frames)):
            if at == len(whole):
                whole.append(part.new_empty(*part.shape[:3], *sides))
            whole[at][..., down.kept, across.kept] = part[..., down.inner, across.inner]
    return whole


def _chunks(vae: ModelMixin, early: list[Module], clips: Tensor, frames: int) -> Iterator[Tensor]:
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

    past = _no_past()
    for start, stop in itertools.pairwise([0, *range(1, frames + 1, CHUNK)]):
        pixels, number = normalized(clips[:, start:stop]).to(vae.dtype), [0]
        pixels = torch.nn.functional.pad(pixels, (0, 0, 0, 0, 0, stop - start - pixels.shape[2]))
        pixels = patchify(pixels, vae.config.patch_size or 1)
        yield _run(early, _causal(vae.encoder.conv_in, pixels, past, number), past, number)


def _no_past() -> Past:
    return defaultdict(lambda: None)


def _run(blocks: Sequence[Module], features: Tensor, past: Past, number: list[int]) -> Tensor:
    """Each convolution raises `number`, as diffusers' blocks expect."""
    for block in blocks:
        features = block(features, feat_cache=past, feat_idx=number)
    return features


def _causal(convolution: Module, features: Tensor, past: Past, number: list[int]) -> Tensor:
    before = past[number[0]]
    recent = features[:, :, -2:]
    past[number[0]] = (recent if before is None else torch.cat([before, recent], 2))[:, :, -2:].clone()
    number[0] += 1
    return convolution(features, before)


def _convolutions(blocks: Sequence[Module]) -> list["torch.nn.Conv2d | torch.nn.Conv3d"]:
    return [one for block in blocks for one in block.modules() if isinstance(one, torch.nn.Conv2d | torch.nn.Conv3d)]


def _reach(blocks: Sequence[Module]) -> tuple[int, int]:
    """How far to each side an output of these blocks sees, in outputs; and the inputs along the side of one."""
    inputs, scale = 0, 1
    for one in _convolutions(blocks):
        inputs += one.kernel_size[-1] // 2 * scale
        scale *= one.stride[-1]
    return math.ceil(inputs / scale), scale


def _tiles(sides: tuple[int, int], reach: int, most: int) -> list[tuple[_Span, _Span]]:
    """The longer side is cut until a tile has at most `most` latent pixels, or would be mostly overlap."""
    counts = [1, 1]
    while True:
        spans = [_spans(side, count, reach) for side, count in zip(sides, counts, strict=True)]
        sizes = [max(one.read.stop - one.read.start for one in own) for own in spans]
        if math.prod(sizes) <= most or max(sizes) <= 4 * reach:
            return list(itertools.product(spans[0], spans[1]))
        counts[sizes.index(max(sizes))] += 1


def _spans(side: int, count: int, reach: int) -> list[_Span]:
    edges = itertools.pairwise(side * number // count for number in range(count + 1))
    return [_Span(slice(max(0, start - reach), min(side, stop + reach)), slice(start, stop)) for start, stop in edges]
