"""Every other family with random weights, from diffusers' real classes: tiny, or at the sizes of `sizes.py`."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from testing import models, video_families
from testing import sizes as real
from testing.models import clip_config, clip_tokenizer, letter_tokenizer, vae_blocks

_LANGUAGE = {"vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_LANGUAGE |= {"num_key_value_heads": 2, "num_hidden_layers": 2}
_STATISTICS = {"latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [1.5, 0.5, 1, 2]}
_DYNAMIC = {"use_dynamic_shifting": True, "base_image_seq_len": 4, "max_image_seq_len": 64}


def _clip(suffix: str, width: int, projected: bool = False) -> dict[str, Any]:
    tokenizer, widths = clip_tokenizer(16), {"hidden_size": width, "projection_dim": width}
    config = clip_config(tokenizer, intermediate_size=4 * width, num_hidden_layers=2, num_attention_heads=2, **widths)
    cls = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    return {f"text_encoder{suffix}": cls(config), f"tokenizer{suffix}": tokenizer}


def _t5(suffix: str, width: int = 16) -> dict[str, Any]:
    sizes = {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=260, d_model=width, feed_forward_proj="gated-gelu", **sizes)
    return {f"text_encoder{suffix}": transformers.T5EncoderModel(config), f"tokenizer{suffix}": letter_tokenizer()}


def _vae(cls: Any = diffusers.AutoencoderKL, **settings: Any) -> Any:
    return cls(block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=4, **vae_blocks(2), **settings)


def _sdxl() -> Any:
    texts = _clip("", 8) | _clip("_2", 16, projected=True)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        cross_attention_dim=24,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=6 * 4 + 16,
        use_linear_projection=True,
    )
    vae = _vae(scaling_factor=2.0, latents_mean=[0.1, -0.2, 0.3, 0], latents_std=[1.5, 0.5, 1, 2])
    scheduler = diffusers.DDIMScheduler(beta_schedule="scaled_linear", clip_sample=False)
    return diffusers.StableDiffusionXLPipeline(vae=vae, unet=unet, scheduler=scheduler, **texts)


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


def _flux() -> Any:
    texts = _clip("", 8) | _t5("_2")
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        attention_head_dim=8,
        axes_dims_rope=(2, 2, 4),
        joint_attention_dim=16,
        pooled_projection_dim=8,
        guidance_embeds=True,
    )
    vae = _vae(scaling_factor=0.3611, shift_factor=0.1159)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**_DYNAMIC)
    return diffusers.FluxPipeline(transformer=transformer, vae=vae, scheduler=scheduler, **texts)


def _qwen3(layers: int) -> dict[str, Any]:
    config = transformers.Qwen3Config(**_LANGUAGE | {"num_hidden_layers": layers}, head_dim=8)
    return {"text_encoder": transformers.Qwen3ForCausalLM(config), "tokenizer": letter_tokenizer()}


def _flux2_vae() -> Any:
    vae = _vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(std=0.2)
    vae.bn.running_var.uniform_(0.5, 2)
    return vae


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
    vae, scheduler = _flux2_vae(), diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.Flux2KleinPipeline(scheduler=scheduler, vae=vae, transformer=transformer, **_qwen3(28))


def _qwen_vae() -> Any:
    return diffusers.AutoencoderKLQwenImage(8, 4, [1, 2], 1, temperal_downsample=[False], **_STATISTICS)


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
    vae = _qwen_vae()
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_LANGUAGE | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 1},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
    )
    return diffusers.QwenImagePipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**_DYNAMIC),
        vae=vae,
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=letter_tokenizer(),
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
        tokenizer=letter_tokenizer(),
        text_encoder=transformers.Gemma2Model(
            transformers.Gemma2Config(**_LANGUAGE | {"num_hidden_layers": 1}, head_dim=8)
        ),
        vae=diffusers.AutoencoderDC(latent_channels=4, scaling_factor=0.41407, **coders),
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(**flow),
    )


def _qwen3_vl(layers: int, cls: Any = transformers.Qwen3VLForConditionalGeneration) -> Any:
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "mrope_interleaved": True, "rope_theta": 5e6}
    text = _LANGUAGE | {"vocab_size": 264, "num_hidden_layers": layers, "head_dim": 8, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
    return cls(transformers.Qwen3VLConfig(text_config=text, vision_config=vision))


def _krea2() -> Any:
    text = {"hidden_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    transformer = diffusers.Krea2Transformer2DModel(
        in_channels=16,
        num_layers=3,
        attention_head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        intermediate_size=32,
        timestep_embed_dim=16,
        num_text_layers=2,
        num_layerwise_text_blocks=1,
        num_refiner_text_blocks=1,
        axes_dims_rope=(2, 2, 4),
        **{f"text_{name}": value for name, value in text.items()},
    )
    return diffusers.Krea2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**_DYNAMIC),
        vae=_qwen_vae(),
        text_encoder=_qwen3_vl(2, transformers.Qwen3VLModel),
        tokenizer=models.qwen3_vl_tokenizer(),
        transformer=transformer,
        text_encoder_select_layers=(1, 2),
    )


def qwen_image21(halvings: int = 2) -> Any:
    """The published VAE has four halvings."""
    sizes = {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    levels = {"dim_mult": [1] * (halvings + 1), "temperal_downsample": [False] * halvings}
    return diffusers.QwenImage21Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**_DYNAMIC),
        vae=diffusers.AutoencoderKLQwenImage21(
            8, 8, 4, num_res_blocks=1, scale_factor_spatial=2**halvings, **levels, **_STATISTICS
        ),
        text_encoder=_qwen3_vl(2),
        processor=models.qwen3_vl_processor(),
        transformer=diffusers.QwenImage21Transformer2DModel(in_channels=4, out_channels=4, context_in_dim=16, **sizes),
    )


def _flux3_klein() -> Any:
    transformer = diffusers.Flux3Transformer2DModel(
        in_channels=16,
        cond_in_channels=16,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8 * 16,
        timestep_channels=16,
        axes_dims_rope=(2, 2, 2, 2),
    )
    return models.flux3_pipeline(transformer=transformer, vae=_flux2_vae(), text_encoder=_qwen3_vl(32))


def _chroma() -> Any:
    transformer = diffusers.ChromaTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        num_attention_heads=2,
        attention_head_dim=8,
        axes_dims_rope=(2, 2, 4),
        joint_attention_dim=16,
        approximator_num_channels=16,
        approximator_hidden_dim=16,
        approximator_layers=1,
    )
    vae, scheduler = (
        _vae(scaling_factor=0.3611, shift_factor=0.1159),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
    )
    return diffusers.ChromaPipeline(transformer=transformer, vae=vae, scheduler=scheduler, **_t5(""))


def _ernie_image() -> Any:
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 32, "text_in_dim": 16}
    transformer = diffusers.ErnieImageTransformer2DModel(
        in_channels=16, out_channels=16, rope_axes_dim=(4, 6, 6), **sizes
    )
    for layer in (transformer.adaLN_modulation[-1], transformer.final_linear):  # they start as zeros
        layer.reset_parameters()
    vae = _flux2_vae()
    vae.bn.running_var[0] = 1e-3  # where it shows that the pipeline has an epsilon of its own
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "head_dim": 8,
    }
    config = transformers.Mistral3Config(
        text_config=transformers.Ministral3Config(**_LANGUAGE, head_dim=8),
        vision_config=transformers.PixtralVisionConfig(image_size=4, patch_size=2, **vision),
    )
    scheduler, text = diffusers.FlowMatchEulerDiscreteScheduler(shift=4), transformers.Mistral3Model(config)
    return diffusers.ErnieImagePipeline(transformer, vae, text, letter_tokenizer(), scheduler)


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
    "krea2": _krea2,
    "qwen-image21": qwen_image21,
    "flux3-klein": _flux3_klein,
    "chroma": _chroma,
    "ernie-image": _ernie_image,
}


def tiny(name: str, folder: Path) -> Path:
    if name in video_families.KINDS:
        return video_families.tiny(name, folder)
    torch.manual_seed(0)
    BUILDERS[name]().save_pretrained(str(folder))
    return models.name_as_published(folder)


def full_size(name: str, folder: Path) -> Path:
    """One of `sizes.NAMES`, with random weights. It changes torch's default type, so call it apart."""
    return with_weights(real.configs(name, folder), "cuda")


def with_weights(folder: Path, device: str) -> Path:
    """Add random bf16 weights to a folder of configs. One part at a time is on the device."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    for part in real.parts_of(folder):
        with torch.device(device):
            module = real.built(folder, part)
        module.save_pretrained(folder / part, max_shard_size="5GB")
        del module
    return folder
