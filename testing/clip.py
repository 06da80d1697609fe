"""Tiny CLIP and SigLIP models with random weights, built from transformers' real classes."""

from pathlib import Path

import torch
import transformers

from testing.models import clip_config, clip_tokenizer

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {"image_size": 16, "patch_size": 8}


def tiny_clip(folder: Path) -> Path:
    torch.manual_seed(0)
    tokenizer = clip_tokenizer(32)
    towers = {"text_config": clip_config(tokenizer, **_TOWER).to_dict(), "vision_config": _VISION}
    model = transformers.CLIPModel(transformers.CLIPConfig(projection_dim=8, **towers))
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def tiny_siglip(folder: Path) -> Path:
    torch.manual_seed(0)
    tokenizer = clip_tokenizer(32)
    text = _TOWER | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=_VISION))
    for part in (model, tokenizer, transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})):
        part.save_pretrained(folder)
    return folder
