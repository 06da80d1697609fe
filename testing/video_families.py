"""Tiny Wans with random weights, from diffusers' real classes."""

from pathlib import Path

import diffusers
import torch
import transformers
from tokenizers.processors import TemplateProcessing

from testing.models import letter_tokenizer

KINDS = ("wan-t2v", "wan-i2v", "wan-5b", "wan22-t2v", "wan22-i2v")
"""2.1 for each task, the second with CLIP; 2.2's 5B; and 2.2's two experts for each task."""
OF_JOBS = {
    **dict.fromkeys(("wan-1.3b-lora", "wan-cluster"), "wan-t2v"),
    "wan-14b-i2v-lora": "wan-i2v",
    "wan22-5b-lora": "wan-5b",
    "wan22-a14b-lora": "wan22-t2v",
}
"""The kind that each ready job trains."""
CHANNELS = 4
_STATISTICS = {"latents_mean": [0.1, -0.2, 0.3, 0], "latents_std": [1.5, 0.5, 1, 2]}
_BOUNDARIES = {"wan22-t2v": 0.875, "wan22-i2v": 0.9}


def vae(patched=False):
    """Like the published ones it makes a latent of 4 frames, but of 4 × 4 pixels, or 8 × 8 for the 5B's."""
    sizes = {"base_dim": 4, "z_dim": CHANNELS, "dim_mult": [1, 2, 2], "num_res_blocks": 1, "scale_factor_spatial": 4}
    if patched:
        sizes |= {
            "is_residual": True,
            "patch_size": 2,
            "in_channels": 12,
            "out_channels": 12,
            "scale_factor_spatial": 8,
        }
    return _sensitive(diffusers.AutoencoderKLWan(temperal_downsample=[True, True], **sizes, **_STATISTICS))


@torch.no_grad()
def _sensitive(vae):
    """With means of unit spread. A random VAE's differ so little that a run on other frames would train alike."""
    means = vae.encode(2 * torch.rand(1, 3, 5, 32, 32) - 1).latent_dist.mean
    centre, spread = means.mean((0, 2, 3, 4)), means.std((0, 2, 3, 4))
    vae.quant_conv.weight[:CHANNELS] /= spread.view(-1, 1, 1, 1, 1)
    vae.quant_conv.bias[:CHANNELS] = (vae.quant_conv.bias[:CHANNELS] - centre) / spread
    return vae


def transformer(**settings):
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "num_layers": 2, "ffn_dim": 32, "freq_dim": 16}
    sizes |= {"in_channels": CHANNELS, "out_channels": CHANNELS, "text_dim": 16, "rope_max_seq_len": 64}
    return diffusers.WanTransformer3DModel(**sizes | settings)


def _text():
    tokenizer = letter_tokenizer()  # UMT5's ends each caption with a mark, so that none is empty
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="$A <s>", special_tokens=[("<s>", 1)])
    config = transformers.UMT5Config(vocab_size=260, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=1)
    return {"tokenizer": tokenizer, "text_encoder": transformers.UMT5EncoderModel(config).eval()}


def _vision():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    encoder = transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(image_size=8, patch_size=4, projection_dim=8, **sizes)
    )
    processor = transformers.CLIPImageProcessorPil(size={"height": 8, "width": 8}, do_center_crop=False)
    return {"image_encoder": encoder.eval(), "image_processor": processor}


def pipeline(kind, **settings):
    """`settings` replace the transformers'."""
    assert kind in KINDS
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 5.0 if "5b" in kind else 3.0}
    parts = {"vae": vae(patched="5b" in kind), "scheduler": diffusers.UniPCMultistepScheduler(**flow), **_text()}
    own = {"in_channels": 2 * CHANNELS + 4} if kind.endswith("i2v") else {}
    if kind == "wan-i2v":
        parts |= _vision()
        own |= {"image_dim": 8, "added_kv_proj_dim": 24}
    parts["transformer"] = transformer(**own | settings)
    if kind in _BOUNDARIES:
        parts |= {"transformer_2": transformer(**own | settings), "boundary_ratio": _BOUNDARIES[kind]}
    cls = diffusers.WanImageToVideoPipeline if kind.endswith("i2v") else diffusers.WanPipeline
    return cls(**parts, expand_timesteps="5b" in kind)


def tiny(kind, folder, **settings):
    """Saves one of `KINDS` as a pipeline's folder, and returns that."""
    torch.manual_seed(0)
    pipeline(kind, **settings).save_pretrained(str(folder))
    return Path(folder)
