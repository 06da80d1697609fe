"""The memory of the frozen encoders."""

from dataclasses import dataclass

import torch
from torch import nn

from orchestrator.models.blocks import blocks_in
from orchestrator.models.family import Family
from orchestrator.models.offload import SLOTS, encoder_blocks, weights_of
from orchestrator.planning.empty import part_of
from orchestrator.planning.meta import META, AsOnCuda, Tally

_LIVE_LAYERS = 3  # a gated feed-forward layer holds its two products and theirs
_TRACED_CHUNKS = 3  # by then a causal VAE holds all the past that it ever will


def bytes_of(module: nn.Module) -> int:
    return sum(one.nbytes for one in (*module.parameters(), *module.buffers()))


@dataclass(frozen=True)
class EncoderBytes:
    vae: int = 0
    text: int = 0
    """This and `vae` are the weights. The latter includes any image encoder's."""
    slots: int = 0
    """What an offloaded text encoder has on the device during its call."""
    per_image: int = 0
    per_caption: int = 0
    decoding: int = 0
    """Of one image for a sample grid, or of a video before its frames add up."""
    per_clip: int = 0
    """What each further sample of a micro-batch adds to a video model's `per_image`. Its VAE takes a few at a time."""
    per_frame: int = 0
    """What each frame of a sample video adds to `decoding`."""

    @staticmethod
    def of(family: Family, side: int, dtype: torch.dtype) -> "EncoderBytes":
        if not family.encoders:
            return EncoderBytes()
        vae = part_of(family, "vae", dtype).requires_grad_(False).eval()
        texts = [part_of(family, part, dtype).requires_grad_(False) for part in family.text_parts]
        blocks = [sum(one.nbytes for one in weights_of(block)) for text in texts for block in encoder_blocks(text)]
        per_token = max((_per_token(text) for text in texts), default=0)
        if family.frame_multiple:
            per_image, decoding, *of_clips = _video_passes(vae, family, side, dtype)
        else:
            (per_image, decoding), of_clips = _vae_passes(vae, family, side, dtype), []
        references = family.reference_sizes(side)
        if (largest := max(map(max, references), default=0)) > side:
            per_image = _vae_passes(vae, family, largest, dtype)[0]
        text, slots = sum(map(bytes_of, texts)), sum(sorted(blocks)[-SLOTS:])
        tokens = family.caption_tokens
        if references:
            tokens = tokens * family.text_values_with(references) // family.text_values
        per_caption = tokens * per_token * dtype.itemsize
        held = bytes_of(vae) + sum(bytes_of(part_of(family, part, dtype)) for part in family.vision_parts)
        return EncoderBytes(held, text, slots, per_image, per_caption, decoding, *of_clips)

    def of_images(self, rows: int, at_once: bool) -> int:
        """The VAE's work on a micro-batch."""
        if self.per_clip:
            return self.per_image + (rows - 1) * self.per_clip
        return self.per_image * (rows if at_once else 1)


def _per_token(encoder: nn.Module) -> int:
    """Each block's output and the widest layer's. The encoders branch on their masks, so they cannot be traced."""
    width = max((one.embedding_dim for one in encoder.modules() if isinstance(one, nn.Embedding)), default=0)
    blocks = blocks_in(encoder)
    widest = max((one.out_features for block in blocks for one in block.modules() if type(one) is nn.Linear), default=0)
    head = getattr(getattr(encoder, "lm_head", None), "out_features", 0)
    return width * len(blocks) + max(head, _LIVE_LAYERS * widest)


@torch.no_grad()
def _vae_passes(vae: nn.Module, family: Family, side: int, dtype: torch.dtype) -> tuple[int, int]:
    encode, outputs = vae.encode, []
    vae.encode = lambda pixels: outputs.append(encode(pixels)) or outputs[-1]  # type: ignore[assignment, func-returns-value, operator]
    with Tally() as encoding, AsOnCuda(torch.float32):
        family.encode_images(vae, torch.empty(1, 3, side, side, device=META))
    latents = outputs[0].latent_dist.mean if hasattr(outputs[0], "latent_dist") else outputs[0].latent
    with Tally() as decoding, AsOnCuda(dtype):
        vae.decode(latents)  # type: ignore[operator]
    return encoding.peak, decoding.peak


@torch.no_grad()
def _video_passes(vae: nn.Module, family: Family, side: int, dtype: torch.dtype) -> tuple[int, int, int, int]:
    """`per_image`, `decoding`, `per_clip` and `per_frame`, for the longest clip."""
    frames = min(family.longest_clip, 1 + (_TRACED_CHUNKS - 1) * family.frame_multiple)
    clip, is_tiled = 3 * side**2 * family.longest_clip, side**2 > getattr(family, "tile_pixels", side**2)
    pixels = torch.empty(1, frames, side, side, 3, dtype=torch.uint8, device=META)
    with Tally() as encoding, AsOnCuda(torch.float32):
        family.encode_clips(vae, pixels)
    with Tally() as decoding, AsOnCuda(dtype):
        vae.decode(torch.empty(1, *family.clip_shape(side, side, frames), dtype=dtype, device=META))  # type: ignore[operator]
    features = is_tiled * clip * dtype.itemsize // 2  # of all tiles, which wait for the attention
    # The decoder joins each chunk to a copy of those before.
    return encoding.peak + clip + features, decoding.peak, clip, 2 * 3 * side**2 * dtype.itemsize
