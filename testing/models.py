"""Models with random weights, built from diffusers' real classes and saved in its layout."""

from pathlib import Path
from typing import Any

import torch
from diffusers import (
    AutoencoderKL,
    DDIMScheduler,
    DDPMPipeline,
    DDPMScheduler,
    Flux3ModularPipeline,
    StableDiffusionPipeline,
    UNet2DConditionModel,
    UNet2DModel,
)
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer, PreTrainedTokenizerFast

_LETTERS = sorted(ByteLevel.alphabet())
_TEMPLATE = "<user>{{ messages[0].content }}<assistant>{% if not enable_thinking %}<no thoughts>{% endif %}"
_QWEN_TEMPLATE = (
    "{% for one in messages %}<|im_start|>{{ one.role }}\n"
    "{{ one.content if one.content is string else one.content[0].text }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_KREA_WORDS = "e by detailing the color, shape, size, texture, quantity, text, spatial relationships"
_KREA_WORDS += " of the objects and background:"
CLIP_L = {"vocab_size": 49408, "hidden_size": 768, "intermediate_size": 3072, "projection_dim": 768}
CLIP_L |= {"num_hidden_layers": 12, "num_attention_heads": 12}
_ATTENDING_DOWN, _ATTENDING_UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"

# For each size: the UNet's, the VAE's and the text encoder's settings.
_SIZES: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "tiny": (
        {"sample_size": 8, "block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4},
        {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4, "scaling_factor": 2.0},
        {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "small": (
        {"sample_size": 16, "block_out_channels": (32, 64), "layers_per_block": 1, "norm_num_groups": 8},
        {"block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "norm_num_groups": 4},
        {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2},
    ),
    "light": (
        {"sample_size": 8, "block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4},
        {"block_out_channels": (2,) * 4, "layers_per_block": 0, "norm_num_groups": 1},
        {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    ),
    "sd15": (
        {"sample_size": 64, "block_out_channels": (320, 640, 1280, 1280), "layers_per_block": 2},
        {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2},
        CLIP_L,
    ),
}


def letter_tokenizer() -> Any:
    """One token a letter."""
    letters = Tokenizer(BPE({token: at for at, token in enumerate(["<pad>", "<s>", *_LETTERS])}, []))
    letters.pre_tokenizer = ByteLevel(add_prefix_space=False)
    options = {"pad_token": "<pad>", "bos_token": "<s>", "add_bos_token": True, "chat_template": _TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=letters, **options)


def qwen3_vl_tokenizer() -> Any:
    """Letters and Qwen's marks. Krea 2's template starts with 34 tokens and ends with 5, as its pipeline expects."""
    tokenizer = letter_tokenizer()
    tokenizer.add_bos_token, tokenizer.chat_template = False, _QWEN_TEMPLATE
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<|image_pad|>", "assistant", _KREA_WORDS])
    return tokenizer


def qwen3_vl_processor() -> Any:
    from transformers import Qwen2VLImageProcessorPil

    from orchestrator.models.io.processors import WITHOUT_TORCHVISION

    cls = WITHOUT_TORCHVISION["Qwen3VLProcessor"]
    return cls(Qwen2VLImageProcessorPil(), qwen3_vl_tokenizer(), chat_template=_QWEN_TEMPLATE)


def flux3_pipeline(**parts: Any) -> Any:
    pipeline = Flux3ModularPipeline()
    pipeline.update_components(tokenizer=qwen3_vl_processor(), **parts)
    return pipeline


def name_as_published(folder: Path) -> Path:
    """In a saved pipeline's index, the processor that does without torchvision gets the name of transformers' own."""
    for index in folder.glob("*model_index.json"):
        index.write_text(index.read_text().replace('"orchestrator.models.io.processors"', '"transformers"'))
    return folder


def clip_tokenizer(length: int) -> Any:
    """It knows single letters only."""
    tokens = [*_LETTERS, *(f"{letter}</w>" for letter in _LETTERS), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer({token: at for at, token in enumerate(tokens)}, [], model_max_length=length)


def clip_config(tokenizer: Any, **settings: Any) -> Any:
    own = {"vocab_size": len(tokenizer), "max_position_embeddings": tokenizer.model_max_length}
    return CLIPTextConfig(bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id, **own | settings)


def vae_blocks(levels: int) -> dict[str, Any]:
    return {"down_block_types": ("DownEncoderBlock2D",) * levels, "up_block_types": ("UpDecoderBlock2D",) * levels}


def stable_diffusion(folder: Path, size: str = "tiny", prediction: str = "epsilon", **settings: Any) -> Path:
    """`sd15` is Stable Diffusion 1.5's architecture. `settings` replace the UNet's."""
    torch.manual_seed(0)
    stable_diffusion_pipeline(size, prediction, **settings).save_pretrained(folder)
    return folder


def stable_diffusion_pipeline(size: str, prediction: str = "epsilon", **settings: Any) -> Any:
    unet, vae, text = _SIZES[size]
    tokenizer = clip_tokenizer(16 if size in ("tiny", "light") else 77)
    levels = len(unet["block_out_channels"])
    unet = unet | {
        "down_block_types": (*[_ATTENDING_DOWN] * (levels - 1), "DownBlock2D"),
        "up_block_types": ("UpBlock2D", *[_ATTENDING_UP] * (levels - 1)),
        "cross_attention_dim": text["hidden_size"],
        "attention_head_dim": 8 if size == "sd15" else 2,
    }
    return StableDiffusionPipeline(
        unet=UNet2DConditionModel(**unet | settings),
        vae=AutoencoderKL(**vae_blocks(len(vae["block_out_channels"])), **vae),
        text_encoder=CLIPTextModel(clip_config(tokenizer, **text)),
        tokenizer=tokenizer,
        scheduler=DDIMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            clip_sample=False,
            steps_offset=1,
            prediction_type=prediction,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def ddpm(folder: Path, **settings: Any) -> Path:
    torch.manual_seed(0)
    defaults = {
        "sample_size": 16,
        "block_out_channels": (16, 16),
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    DDPMPipeline(UNet2DModel(**defaults | settings), DDPMScheduler()).save_pretrained(folder)
    return folder


def one_block(folder: Path, side: int = 8, width: int = 8, **settings: Any) -> Path:
    """The smallest DDPM."""
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    return ddpm(folder, sample_size=side, block_out_channels=(width,), **blocks, **settings)


def one_attention(folder: Path) -> Path:
    """The tiny Stable Diffusion with the smallest UNet that still reads the text."""
    blocks = {"down_block_types": (_ATTENDING_DOWN,), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    return stable_diffusion(folder, block_out_channels=(16,), **blocks)
