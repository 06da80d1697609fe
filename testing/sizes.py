"""The configs of the models that the ready jobs name, at their real sizes and without weights.

The tokenizers are stand-ins that know single letters, while the embeddings have the real vocabularies' rows.
"""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from testing import models, video_families
from testing.models import CLIP_L, clip_config, clip_tokenizer, letter_tokenizer, stable_diffusion_pipeline, vae_blocks

_CLIP_G = {"vocab_size": 49408, "hidden_size": 1280, "intermediate_size": 5120, "projection_dim": 1280}
_CLIP_G |= {"num_hidden_layers": 32, "num_attention_heads": 20}
_NO_QUANT_CONV = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}
_FLUX_VAE = _NO_QUANT_CONV | {"scaling_factor": 0.3611, "shift_factor": 0.1159}


def _clip(suffix: str, sizes: dict[str, int], projected: bool = False) -> dict[str, Any]:
    tokenizer = clip_tokenizer(77)
    config = clip_config(tokenizer, hidden_act="gelu" if sizes is _CLIP_G else "quick_gelu", **sizes)
    cls = transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel
    return {f"text_encoder{suffix}": cls(config), f"tokenizer{suffix}": tokenizer}


def _t5_xxl(suffix: str) -> dict[str, Any]:
    sizes = {"vocab_size": 32128, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
    return {f"text_encoder{suffix}": transformers.T5EncoderModel(config), f"tokenizer{suffix}": letter_tokenizer()}


def _qwen3_4b() -> dict[str, Any]:
    config = transformers.Qwen3Config(
        vocab_size=151936,
        hidden_size=2560,
        intermediate_size=9728,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    return {"text_encoder": transformers.Qwen3ForCausalLM(config), "tokenizer": letter_tokenizer()}


def _vae(**settings: Any) -> Any:
    widths = (128, 256, 512, 512)
    return diffusers.AutoencoderKL(
        block_out_channels=widths, layers_per_block=2, sample_size=1024, **vae_blocks(len(widths)), **settings
    )


def _multistep(**settings: Any) -> Any:
    with torch.device("cpu"):  # it copies its noise levels to the host
        return diffusers.DPMSolverMultistepScheduler(**settings)


def _sdxl() -> Any:
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(5, 10, 20),
        transformer_layers_per_block=(1, 2, 10),
        cross_attention_dim=2048,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
        use_linear_projection=True,
    )
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    with torch.device("cpu"):
        scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1, timestep_spacing="leading", **betas)
    texts = _clip("", CLIP_L) | _clip("_2", _CLIP_G, projected=True)
    return diffusers.StableDiffusionXLPipeline(
        vae=_vae(scaling_factor=0.13025), unet=unet, scheduler=scheduler, **texts
    )


def _pixart(alpha: bool) -> Any:
    transformer = diffusers.PixArtTransformer2DModel(
        caption_channels=4096, interpolation_scale=2, use_additional_conditions=alpha
    )
    cls = diffusers.PixArtAlphaPipeline if alpha else diffusers.PixArtSigmaPipeline
    vae = _vae(scaling_factor=0.18215 if alpha else 0.13025)
    return cls(vae=vae, transformer=transformer, scheduler=_multistep(), **_t5_xxl(""))


def _sd35_medium() -> Any:
    transformer = diffusers.SD3Transformer2DModel(
        num_layers=24,
        num_attention_heads=24,
        caption_projection_dim=1536,
        pos_embed_max_size=384,
        dual_attention_layers=tuple(range(13)),
        qk_norm="rms_norm",
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        vae=_vae(scaling_factor=1.5305, shift_factor=0.0609, **_NO_QUANT_CONV),
        scheduler=_flow(shift=3.0),
        **_clip("", CLIP_L, projected=True) | _clip("_2", _CLIP_G, projected=True) | _t5_xxl("_3"),
    )


def _flow(**settings: Any) -> Any:
    with torch.device("cpu"):
        return diffusers.FlowMatchEulerDiscreteScheduler(**settings)


def _flux_dev() -> Any:
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(guidance_embeds=True),
        vae=_vae(**_FLUX_VAE),
        scheduler=_flow(shift=3.0, use_dynamic_shifting=True),
        **_clip("", CLIP_L) | _t5_xxl("_2"),
    )


def _klein_4b() -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=5, num_single_layers=20, num_attention_heads=24, joint_attention_dim=7680, guidance_embeds=False
    )
    scheduler, vae = _flow(shift=3.0, use_dynamic_shifting=True), diffusers.AutoencoderKLFlux2()
    return diffusers.Flux2KleinPipeline(scheduler=scheduler, vae=vae, transformer=transformer, **_qwen3_4b())


def _qwen_image() -> Any:
    text: dict[str, Any] = {"vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944}
    text |= {"num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4}
    text |= {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}}
    vision = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=False)
    return diffusers.QwenImagePipeline(
        scheduler=_flow(use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02),
        vae=diffusers.AutoencoderKLQwenImage(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer=letter_tokenizer(),
        transformer=diffusers.QwenImageTransformer2DModel(),
    )


def _z_image() -> Any:
    transformer = diffusers.ZImageTransformer2DModel(axes_lens=[1536, 512, 512])
    return diffusers.ZImagePipeline(
        scheduler=_flow(shift=6.0), vae=_vae(**_FLUX_VAE), transformer=transformer, **_qwen3_4b()
    )


def _sana_1600m() -> Any:
    both = {
        "block_types": ("ResBlock",) * 3 + ("EfficientViTBlock",) * 3,
        "block_out_channels": (128, 256, 512, 512, 1024, 1024),
        "qkv_multiscales": ((),) * 3 + ((5,),) * 3,
    }
    vae = diffusers.AutoencoderDC(
        encoder_layers_per_block=(2, 2, 2, 3, 3, 3),
        decoder_layers_per_block=(3,) * 6,
        upsample_block_type="interpolate",
        downsample_block_type="Conv",
        scaling_factor=0.41407,
        **{f"{coder}_{name}": value for coder in ("encoder", "decoder") for name, value in both.items()},
    )
    return diffusers.SanaPipeline(
        tokenizer=letter_tokenizer(),
        text_encoder=transformers.Gemma2Model(transformers.Gemma2Config()),
        vae=vae,
        transformer=diffusers.SanaTransformer2DModel(),
        scheduler=_multistep(use_flow_sigmas=True, flow_shift=3.0, prediction_type="flow_prediction"),
    )


def _qwen3_vl(billions: int, cls: Any = transformers.Qwen3VLForConditionalGeneration) -> Any:
    """Of 4 or 8 billion parameters."""
    width, inner = {4: (2560, 9728), 8: (4096, 12288)}[billions]
    text = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": 36, "num_key_value_heads": 8}
    small = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
    vision = (small if billions == 4 else {}) | {"out_hidden_size": width}
    return cls(transformers.Qwen3VLConfig(text_config=text, vision_config=vision, tie_word_embeddings=billions == 4))


def _krea2() -> Any:
    return diffusers.Krea2Pipeline(
        scheduler=_flow(use_dynamic_shifting=True, max_image_seq_len=6400),
        vae=diffusers.AutoencoderKLQwenImage(),
        text_encoder=_qwen3_vl(4, transformers.Qwen3VLModel),
        tokenizer=models.qwen3_vl_tokenizer(),
        transformer=diffusers.Krea2Transformer2DModel(),
    )


def _qwen_image21() -> Any:
    return diffusers.QwenImage21Pipeline(
        scheduler=_flow(use_dynamic_shifting=True),
        vae=diffusers.AutoencoderKLQwenImage21(),
        text_encoder=_qwen3_vl(8),
        processor=models.qwen3_vl_processor(),
        transformer=diffusers.QwenImage21Transformer2DModel(),
    )


def _flux3_klein() -> Any:
    vae, transformer, text = diffusers.AutoencoderKLFlux2(), diffusers.Flux3Transformer2DModel(), _qwen3_vl(4)
    with torch.device("cpu"):  # for its scheduler
        return models.flux3_pipeline(vae=vae, transformer=transformer, text_encoder=text)


def _chroma() -> Any:
    transformer, vae = diffusers.ChromaTransformer2DModel(), _vae(**_FLUX_VAE)
    return diffusers.ChromaPipeline(transformer=transformer, vae=vae, scheduler=_flow(shift=3.0), **_t5_xxl(""))


def _ernie_image() -> Any:
    """Without its prompt enhancer, which training never loads."""
    transformer = diffusers.ErnieImageTransformer2DModel(4096, 32, 36, 12288, text_in_dim=3072)
    text = transformers.Ministral3Config(hidden_size=3072, intermediate_size=9216, num_hidden_layers=26)
    encoder = transformers.Mistral3Model(transformers.Mistral3Config(text_config=text))
    vae = diffusers.AutoencoderKLFlux2()
    return diffusers.ErnieImagePipeline(transformer, vae, encoder, letter_tokenizer(), _flow(shift=4.0))


def _wan(heads: int, width: int, layers: int, kind: str = "t2v", boundary: float | None = None) -> Any:
    """As diffusers' conversion script has them. The statistics of the 5B's VAE are stand-ins."""
    text = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    parts = {"text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**text))}
    parts |= {"tokenizer": video_families._text()["tokenizer"]}
    own: dict[str, Any] = {"num_attention_heads": heads, "ffn_dim": width, "num_layers": layers}
    vae: dict[str, Any] = {}
    if kind == "ti2v":
        own |= {"in_channels": 48, "out_channels": 48}
        vae = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
        vae |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
        vae |= {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48}
    elif kind == "i2v":
        own |= {"in_channels": 36} | ({} if boundary else {"image_dim": 1280, "added_kv_proj_dim": 5120})
    if "image_dim" in own:
        sizes = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
        clip = transformers.CLIPVisionConfig(patch_size=14, projection_dim=1024, hidden_act="gelu", **sizes)
        parts["image_encoder"] = transformers.CLIPVisionModelWithProjection(clip)
        parts["image_processor"] = transformers.CLIPImageProcessorPil()
    for part in ("transformer", "transformer_2")[: 1 + bool(boundary)]:
        parts[part] = diffusers.WanTransformer3DModel(**own)
    with torch.device("cpu"):
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        scheduler = diffusers.UniPCMultistepScheduler(flow_shift=5.0 if kind == "ti2v" else 3.0, **flow)
    cls = diffusers.WanImageToVideoPipeline if kind == "i2v" else diffusers.WanPipeline
    settings = {"boundary_ratio": boundary, "expand_timesteps": kind == "ti2v"}
    return cls(vae=diffusers.AutoencoderKLWan(**vae), scheduler=scheduler, **parts, **settings)


_PIPELINES = {
    "sd": lambda: stable_diffusion_pipeline("sd15"),
    "sdxl": _sdxl,
    "pixart-alpha": lambda: _pixart(alpha=True),
    "pixart-sigma": lambda: _pixart(alpha=False),
    "sd3": _sd35_medium,
    "flux": _flux_dev,
    "flux2-klein": _klein_4b,
    "qwen-image": _qwen_image,
    "z-image": _z_image,
    "sana": _sana_1600m,
    "krea2": _krea2,
    "qwen-image21": _qwen_image21,
    "flux3-klein": _flux3_klein,
    "chroma": _chroma,
    "ernie-image": _ernie_image,
}
NAMES = tuple(_PIPELINES)
_PIPELINES |= {
    "wan-1.3b": lambda: _wan(12, 8960, 30),
    "wan-14b": lambda: _wan(40, 13824, 40),
    "wan-14b-i2v": lambda: _wan(40, 13824, 40, "i2v"),
    "wan22-a14b": lambda: _wan(40, 13824, 40, boundary=0.875),
    "wan22-a14b-i2v": lambda: _wan(40, 13824, 40, "i2v", 0.9),
    "wan22-5b": lambda: _wan(24, 14336, 30, "ti2v"),
}
VIDEO_NAMES = tuple(_PIPELINES)[len(NAMES) :]


def pipeline(name: str) -> Any:
    """On the meta device."""
    if name not in _PIPELINES:
        raise ValueError(f"No model is called {name}. Choose one of {', '.join(_PIPELINES)}.")
    with torch.device("meta"):
        return _PIPELINES[name]()


def configs(name: str, folder: Path) -> Path:
    """A model folder in diffusers' layout that lacks only the weights."""
    whole = pipeline(name)
    if is_modular := isinstance(whole, diffusers.ModularPipeline):
        for part in set(whole.pretrained_component_names) - set(whole.null_component_names):
            whole.config[part][2].update(pretrained_model_name_or_path=str(folder), subfolder=part)
    whole.save_config(folder)
    for part in whole.pretrained_component_names if is_modular else whole.components:
        one = getattr(whole, part)
        if isinstance(one, transformers.PreTrainedModel):
            one.config.architectures = [type(one).__name__]
            one.config.save_pretrained(folder / part)
        elif isinstance(one, diffusers.ConfigMixin):
            one.save_config(folder / part)
        elif one is not None:
            one.save_pretrained(folder / part)
    return models.name_as_published(folder)


def parts_of(folder: Path) -> list[str]:
    """Those that have weights."""
    return sorted(file.parent.name for file in folder.glob("*/config.json"))


def built(folder: Path, part: str) -> Any:
    """A part from its config alone, on torch's default device."""
    library, name = json.loads(next(folder.glob("*model_index.json")).read_text())[part][:2]
    if library == "transformers":
        return getattr(transformers, name)(transformers.AutoConfig.from_pretrained(folder / part))
    cls = getattr(diffusers, name)
    return cls.from_config(cls.load_config(folder / part))
