"""As `sizes.py`, for the families that take references: their configs at the real sizes, without weights."""

from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers

from testing import edit_families, sizes


def _qwen_image_edit(plus: bool) -> Any:
    processor = edit_families.qwen_processor(min_pixels=3136, max_pixels=12845056)
    parts = sizes.pipeline("qwen-image").components | {"processor": processor, "tokenizer": processor.tokenizer}
    if not plus:
        return diffusers.QwenImageEditPipeline(**parts)
    transformer = diffusers.QwenImageTransformer2DModel(zero_cond_t=True)
    return diffusers.QwenImageEditPlusPipeline(**parts | {"transformer": transformer})


def _flux2_dev() -> Any:
    text: dict[str, Any] = {"vocab_size": 131072, "hidden_size": 5120, "intermediate_size": 32768, "head_dim": 128}
    text |= {"num_hidden_layers": 40, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.Mistral3Config(text_config=transformers.MistralConfig(**text), tie_word_embeddings=False)
    return diffusers.Flux2Pipeline(
        **sizes.pipeline("flux2-klein").components
        | {
            "transformer": diffusers.Flux2Transformer2DModel(),
            "text_encoder": transformers.Mistral3ForConditionalGeneration(config),
            "tokenizer": edit_families.pixtral_processor(),
        }
    )


_PIPELINES = {
    "flux-kontext": lambda: diffusers.FluxKontextPipeline(**sizes.pipeline("flux").components),
    "qwen-image-edit": lambda: _qwen_image_edit(plus=False),
    "qwen-image-edit-plus": lambda: _qwen_image_edit(plus=True),
    "flux2-dev": _flux2_dev,
}
NAMES = tuple(_PIPELINES)


def configs(name: str, folder: Path) -> Path:
    """One of these families, or of `sizes.NAMES`."""
    if name not in _PIPELINES:
        return sizes.configs(name, folder)
    with torch.device("meta"):
        whole = edit_families.as_published(_PIPELINES[name]())
    with mock.patch.object(sizes, "pipeline", lambda _: whole):
        return sizes.configs(name, folder)
