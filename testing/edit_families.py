"""Tiny models of the families that take references, with random weights, from diffusers' real classes."""

import functools
import sys
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers
from transformers.models.pixtral import image_processing_pil_pixtral
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from orchestrator.models.io.processors import WITHOUT_TORCHVISION
from testing import families
from testing.models import letter_tokenizer

_QWEN_MARKS = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_DROPPED = 64
_MISTRAL_TEMPLATE = "<s>{% for one in messages %}[{{ one.role }}]{{ one.content[0].text }}{% endfor %}[end]"


def _kontext() -> Any:
    return diffusers.FluxKontextPipeline(**families.BUILDERS["flux"]().components)


def qwen_processor(**settings: Any) -> Any:
    """Its tokenizer knows letters and Qwen's marks, and makes as many tokens of the template's start as Qwen's."""
    tokenizer = letter_tokenizer()
    tokenizer.add_bos_token = False
    tokenizer.add_special_tokens({"additional_special_tokens": _QWEN_MARKS})
    template = diffusers.QwenImageEditPipeline(*[None] * 6).prompt_template_encode
    start = template.partition("<|vision_start|>")[0]
    excess = len(tokenizer(start).input_ids) - _QWEN_DROPPED
    tokenizer.add_tokens([start.partition("<|im_end|>")[0][-excess - 1 :]])
    assert len(tokenizer(start).input_ids) == _QWEN_DROPPED
    return WITHOUT_TORCHVISION["Qwen2VLProcessor"](Qwen2VLImageProcessorPil(**settings), tokenizer)


def _qwen_image_edit(plus: bool) -> Any:
    """Plus is as the release 2511, whose references have a timestep of their own."""
    parts = families.BUILDERS["qwen-image"]().components
    processor = qwen_processor(max_pixels=112 * 112)
    config, ids = parts["text_encoder"].config, processor.tokenizer.convert_tokens_to_ids(_QWEN_MARKS[2:])
    config.vision_start_token_id, config.vision_end_token_id, config.image_token_id, config.video_token_id = ids
    config.text_config.vocab_size = len(processor.tokenizer)
    parts |= {"text_encoder": type(parts["text_encoder"])(config), "tokenizer": processor.tokenizer}
    if not plus:
        return diffusers.QwenImageEditPipeline(processor=processor, **parts)
    parts["transformer"] = type(parts["transformer"]).from_config(parts["transformer"].config, zero_cond_t=True)
    return diffusers.QwenImageEditPlusPipeline(processor=processor, **parts)


def pixtral_processor() -> Any:
    tokenizer = letter_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]})
    pictures = image_processing_pil_pixtral.PixtralImageProcessorPil()
    return _pixtral_class()(pictures, tokenizer, chat_template=_MISTRAL_TEMPLATE)


@functools.cache
def _pixtral_class() -> Any:
    """transformers' own. It takes one function from a module that needs torchvision, and Pillow's twin has it too."""
    name = "transformers.models.pixtral.image_processing_pixtral"
    sys.modules[name] = image_processing_pil_pixtral
    try:
        return import_module("transformers.models.pixtral.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[name]


def _flux2_dev() -> Any:
    parts, processor = families.BUILDERS["flux2-klein"]().components, pixtral_processor()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
    text = transformers.MistralConfig(vocab_size=264, num_hidden_layers=31, num_key_value_heads=2, **sizes)
    vision = transformers.PixtralVisionConfig(num_hidden_layers=1, image_size=32, **sizes)
    config = transformers.Mistral3Config(text_config=text, vision_config=vision, tie_word_embeddings=False)
    parts |= {"text_encoder": transformers.Mistral3ForConditionalGeneration(config), "tokenizer": processor}
    parts["transformer"] = type(parts["transformer"]).from_config(parts["transformer"].config, guidance_embeds=True)
    return diffusers.Flux2Pipeline(**parts)


BUILDERS = {
    "flux-kontext": _kontext,
    "qwen-image-edit": lambda: _qwen_image_edit(plus=False),
    "qwen-image-edit-plus": lambda: _qwen_image_edit(plus=True),
    "flux2-dev": _flux2_dev,
}


def as_published(pipeline: Any) -> Any:
    """With its processor under the name that the published index has."""
    if "processor" in pipeline.components:
        pipeline.register_to_config(processor=("transformers", "Qwen2VLProcessor"))
    return pipeline


def tiny(name: str, folder: Path) -> Path:
    """One of these families, or of `families.BUILDERS`."""
    if name not in BUILDERS:
        return families.tiny(name, folder)
    torch.manual_seed(0)
    as_published(BUILDERS[name]()).save_pretrained(folder)
    return folder


@contextmanager
def processors_without_torchvision():
    """Lets stock diffusers load these models here. Nothing of the product's should run inside it."""
    classes = WITHOUT_TORCHVISION | {"PixtralProcessor": _pixtral_class()}
    with mock.patch.multiple(sys.modules["transformers"], **classes):  # the library replaces its module as it loads
        yield


def stock(path: Path | str, **parts: Any) -> Any:
    with processors_without_torchvision():
        pipeline = diffusers.DiffusionPipeline.from_pretrained(path, **parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
