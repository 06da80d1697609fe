"""Tiny models with random weights for the ready stages, built from transformers' real classes."""

from pathlib import Path

import torch
import transformers

from testing.models import clip_tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"image_size": 16, "patch_size": 8}
_SIZE = {"height": 16, "width": 16}


def _saved(folder: Path, *parts) -> Path:
    for part in parts:
        part.save_pretrained(folder)
    return folder


def tiny_blip(folder: Path) -> Path:
    """Its weights are large enough for a caption to depend on the picture."""
    torch.manual_seed(0)
    tokenizer, loud = clip_tokenizer(32), {"initializer_range": 1.0}
    ends = {"bos_token_id": tokenizer.bos_token_id, "sep_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    text = _TOWER | loud | ends | {"vocab_size": len(tokenizer), "encoder_hidden_size": 16}
    config = transformers.BlipConfig(text_config=text, vision_config=_VISION | loud, **loud)
    processor = transformers.BlipProcessor(transformers.BlipImageProcessorPil(size=_SIZE), tokenizer)
    return _saved(folder, transformers.BlipForConditionalGeneration(config), processor)


def tiny_dinov2(folder: Path) -> Path:
    torch.manual_seed(0)
    model = transformers.Dinov2Model(transformers.Dinov2Config(**_VISION, initializer_range=1.0))
    return _saved(folder, model, transformers.BitImageProcessorPil(size=_SIZE, do_center_crop=False))


def tiny_depth_anything(folder: Path) -> Path:
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 2, "out_indices": [1, 2], "reshape_hidden_states": False}
    config = transformers.DepthAnythingConfig(
        backbone_config=transformers.Dinov2Config(**_VISION | layers),
        patch_size=8,
        reassemble_hidden_size=16,
        reassemble_factors=[2, 1],
        neck_hidden_sizes=[8, 8],
        fusion_hidden_size=8,
        head_hidden_size=8,
        initializer_range=0.5,
    )
    processor = transformers.DPTImageProcessorPil(size=_SIZE, keep_aspect_ratio=True, ensure_multiple_of=8)
    return _saved(folder, transformers.DepthAnythingForDepthEstimation(config), processor)
