"""Every other family with random weights, from diffusers' real classes: tiny, and for SDXL and FLUX.1 at full size."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
_TEMPLATE = "<user>{{ messages[0].content }}<assistant>{% if not enable_thinking %}<no thoughts>{% endif %}"
_LANGUAGE = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_LANGUAGE |= {"num_key_value_heads": 2, "num_hidden_layers": 2}
_DYNAMIC = {"use_dynamic_shifting": True, "base_image_seq_len": 4, "max_image_seq_len": 64}


def _tokenizer() -> Any:
    """One token a letter."""
    letters = Tokenizer(models.BPE({token: at for at, token in enumerate(["<pad>", "<s>", *_LETTERS])}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"pad_token": "<pad>", "bos_token": "<s>", "add_bos_token": True, "chat_template": _TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **options)


def _clip(suffix: str, width: int, layers: int = 2, projected: bool = False, length: int = 16) -> dict[str, Any]:
    tokens = [*_LETTERS, *(f"{letter}</w>" for letter in _LETTERS), "<|startoftext|>", "<|endoftext|>"]
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokens),
        max_position_embeddings=length,
        bos_token_id=len(tokens) - 2,
        eos_token_id=len(tokens) - 1,
        hidden_size=width,
        projection_dim=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 64),
    )
    cls = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    tokenizer = transformers.CLIPTokenizer({token: at for at, token in enumerate(tokens)}, [], model_max_length=length)
    return {f"text_encoder{suffix}": cls(config), f"tokenizer{suffix}": tokenizer}


def _t5(suffix: str, width: int = 16, **sizes: int) -> dict[str, Any]:
    sizes = {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2} | sizes
    config = transformers.T5Config(vocab_size=260, d_model=width, feed_forward_proj="gated-gelu", **sizes)
    return {f"text_encoder{suffix}": transformers.T5EncoderModel(config), f"tokenizer{suffix}": _tokenizer()}


def _vae(cls: Any = diffusers.AutoencoderKL, widths: tuple[int, ...] = (8, 8), **settings: Any) -> Any:
    small = {"layers_per_block": 1, "norm_num_groups": 4} if len(widths) == 2 else {"layers_per_block": 2}
    blocks = {f"{way.lower()}_block_types": (f"{way}{coder}Block2D",) * len(widths) for way, coder in _CODERS}
    return cls(block_out_channels=widths, **blocks, **small, **settings)


_CODERS = (("Down", "Encoder"), ("Up", "Decoder"))
_FULL_VAE = (128, 256, 512, 512)


def _sdxl(full: bool = False) -> Any:
    first, second = (
        (_clip("", 768, 12, False, 77), _clip("_2", 1280, 32, True, 77))
        if full
        else (_clip("", 8), _clip("_2", 16, projected=True))
    )
    sizes: dict[str, Any] = {
        "sample_size": 8,
        "block_out_channels": (16, 32),
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    sizes |= {"attention_head_dim": 2, "cross_attention_dim": 24, "addition_time_embed_dim": 4}
    if full:
        sizes = {"sample_size": 128, "block_out_channels": (320, 640, 1280), "attention_head_dim": (5, 10, 20)}
        sizes |= {
            "transformer_layers_per_block": (1, 2, 10),
            "cross_attention_dim": 2048,
            "addition_time_embed_dim": 256,
        }
    attending = len(sizes["block_out_channels"]) - 1
    unet = diffusers.UNet2DConditionModel(
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * attending),
        up_block_types=(*["CrossAttnUpBlock2D"] * attending, "UpBlock2D"),
        addition_embed_type="text_time",
        projection_class_embeddings_input_dim=6 * sizes["addition_time_embed_dim"] + (1280 if full else 16),
        use_linear_projection=True,
        **sizes,
    )
    statistics = {"scaling_factor": 2.0, "latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [1.5, 0.5, 1, 2]}
    vae = _vae(widths=_FULL_VAE, scaling_factor=0.13025) if full else _vae(**statistics)
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False)
    return diffusers.StableDiffusionXLPipeline(vae=vae, unet=unet, scheduler=scheduler, **first, **second)


def _pixart(alpha: bool) -> Any:
    """The α model has the 1024 px one's inputs of size and aspect ratio."""
    transformer = diffusers.PixArtTransformer2DModel(
        sample_size=128 if alpha else 8,
        num_layers=3,
        num_attention_heads=2,
        attention_head_dim=12,
        cross_attention_dim=24,
        caption_channels=16,
    )
    cls = diffusers.PixArtAlphaPipeline if alpha else diffusers.PixArtSigmaPipeline
    return cls(vae=_vae(scaling_factor=2.0), transformer=transformer, scheduler=diffusers.DDIMScheduler(), **_t5(""))


def _sd3() -> Any:
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=16,
        pooled_projection_dim=24,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=_vae(scaling_factor=1.5305, shift_factor=0.0609),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
        **_clip("", 8, projected=True) | _clip("_2", 16, projected=True) | _t5("_3", 32),
    )


def _flux(full: bool = False) -> Any:
    sizes: dict[str, Any] = {"in_channels": 16, "num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    sizes |= {
        "attention_head_dim": 8,
        "axes_dims_rope": (2, 2, 4),
        "joint_attention_dim": 16,
        "pooled_projection_dim": 8,
    }
    texts = _clip("", 8) | _t5("_2")
    if full:
        sizes, texts = (
            {},
            _clip("", 768, 12, False, 77) | _t5("_2", 4096, d_kv=64, d_ff=10240, num_layers=24, num_heads=64),
        )
    latents = {"widths": _FULL_VAE, "latent_channels": 16} if full else {}
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(guidance_embeds=True, **sizes),
        vae=_vae(scaling_factor=0.3611, shift_factor=0.1159, **latents),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**{"use_dynamic_shifting": True} if full else _DYNAMIC),
        **texts,
    )


def _qwen3(layers: int) -> dict[str, Any]:
    config = transformers.Qwen3Config(**_LANGUAGE | {"num_hidden_layers": layers}, head_dim=8)
    return {"text_encoder": transformers.Qwen3ForCausalLM(config), "tokenizer": _tokenizer()}


def _klein() -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=48,
        axes_dims_rope=(2, 2, 2, 2),
        guidance_embeds=False,
    )
    vae = _vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(std=0.2)
    vae.bn.running_var.uniform_(0.5, 2)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler=scheduler, vae=vae, transformer=transformer, **_qwen3(28))


def _qwen_image() -> Any:
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        axes_dims_rope=(2, 2, 4),
    )
    statistics = {"latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [1.5, 0.5, 1, 2]}
    vae = diffusers.AutoencoderKLQwenImage(8, 4, [1, 2], 1, temperal_downsample=[False], **statistics)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_LANGUAGE | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 1},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**_DYNAMIC),
        vae=vae,
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=_tokenizer(),
        transformer=transformer,
    )


def _z_image() -> Any:
    sizes = {"dim": 16, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 16}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, axes_dims=[2, 2, 4], **sizes)
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        torch.nn.init.normal_(token)
    vae, scheduler = (
        _vae(scaling_factor=0.3611, shift_factor=0.1159),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
    )
    return diffusers.ZImagePipeline(scheduler=scheduler, vae=vae, transformer=transformer, **_qwen3(3))


def _sana() -> Any:
    transformer = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=2,
        num_cross_attention_heads=2,
        cross_attention_head_dim=8,
        cross_attention_dim=16,
        caption_channels=16,
        sample_size=16,
        timestep_scale=0.5,
    )
    sizes = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    coders = {f"{coder}_{name}": value for coder in ("encoder", "decoder") for name, value in sizes.items()}
    flow = {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"}
    return diffusers.SanaPipeline(
        tokenizer=_tokenizer(),
        text_encoder=transformers.Gemma2Model(
            transformers.Gemma2Config(**_LANGUAGE | {"num_hidden_layers": 1}, head_dim=8)
        ),
        vae=diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.41407, **coders),
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(**flow),
    )


BUILDERS = {
    "sdxl": _sdxl,
    "pixart-alpha": lambda: _pixart(alpha=True),
    "pixart-sigma": lambda: _pixart(alpha=False),
    "sd3": _sd3,
    "flux": _flux,
    "flux2-klein": _klein,
    "qwen-image": _qwen_image,
    "z-image": _z_image,
    "sana": _sana,
}


def tiny(name: str, folder: Path) -> Path:
    torch.manual_seed(0)
    BUILDERS[name]().save_pretrained(folder)
    return folder


def full_size(name: str, folder: Path) -> Path:
    """`sdxl` or `flux`, built on the GPU and saved in bf16. It changes torch's default type, so call it apart."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        {"sdxl": _sdxl, "flux": _flux}[name](full=True).save_pretrained(folder)
    return folder
