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


def bytes_of(module: nn.Module) -> int:
    return sum(one.nbytes for one in (*module.parameters(), *module.buffers()))


@dataclass(frozen=True)
class EncoderBytes:
    vae: int = 0
    text: int = 0
    """This and `vae` are the weights."""
    slots: int = 0
    """What an offloaded text encoder has on the device during its call."""
    per_image: int = 0
    per_caption: int = 0
    decoding: int = 0
    """Of one image for a sample grid."""

    @staticmethod
    def of(family: Family, side: int, dtype: torch.dtype) -> "EncoderBytes":
        if not family.encoders:
            return EncoderBytes()
        vae = part_of(family, "vae", dtype).requires_grad_(False).eval()
        texts = [part_of(family, part, dtype).requires_grad_(False) for part in family.text_parts]
        blocks = [sum(one.nbytes for one in weights_of(block)) for text in texts for block in encoder_blocks(text)]
        per_token = max((_per_token(text) for text in texts), default=0)
        per_image, decoding = _vae_passes(vae, family, side, dtype)
        references = family.reference_sizes(side)
        if (largest := max(map(max, references), default=0)) > side:
            per_image = _vae_passes(vae, family, largest, dtype)[0]
        text, slots = sum(map(bytes_of, texts)), sum(sorted(blocks)[-SLOTS:])
        tokens = family.caption_tokens
        if references:
            tokens = tokens * family.text_values_with(references) // family.text_values
        per_caption = tokens * per_token * dtype.itemsize
        return EncoderBytes(bytes_of(vae), text, slots, per_image, per_caption, decoding)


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
