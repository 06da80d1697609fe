"""Clips of a bar that moves from the middle to one side, a tiny Wan that can learn them, and a judge of its videos."""

import diffusers
import numpy as np
import torch

from testing import video_families, videos
from testing.helpers import write

SIDE, FRAMES = 16, 5
STEPS = {"moves left": -1, "moves right": 1}
"""Pixels a frame."""
SETTINGS = {
    "model": {"method": "full"},
    "data": {"resolution": SIDE, "frames": [FRAMES], "max_aspect": 1},
    "train": {
        "steps": 350,
        "batch_size": 8,
        "micro_batch_size": 8,
        "learning_rate": 5e-3,
        "betas": [0.9, 0.95],
        "warmup_steps": 10,
        "lr_schedule": "linear",
    },
}
_CONSTANT = 30.0


@torch.no_grad()
def _averaging_vae():
    """A random one decodes to noise. These weights leave only its shortcuts, which average 4 × 4 × 4 pixels.

    A large constant in the fourth channel makes the last norm and activation nearly linear for the other three.
    """
    sizes = {"base_dim": 4, "z_dim": 3, "dim_mult": [1, 1, 1], "num_res_blocks": 1, "temperal_downsample": [True, True]}
    statistics = {"latents_mean": [0.0] * 3, "latents_std": [1.0] * 3}
    vae = diffusers.AutoencoderKLWan(is_residual=True, scale_factor_spatial=4, **sizes, **statistics)
    for name, parameter in vae.named_parameters():
        parameter.fill_(name.endswith("gamma"))
    for coder in (vae.encoder, vae.decoder):
        coder.conv_in.weight[:3, :3, -1, 1, 1] = torch.eye(3)
        coder.conv_in.bias[3] = _CONSTANT
        coder.conv_out.weight[:3, :3, -1, 1, 1] = _CONSTANT * torch.eye(3)
    for convolution in (vae.quant_conv, vae.post_quant_conv):
        convolution.weight[:3, :3, 0, 0, 0] = torch.eye(3)
    return vae


@torch.no_grad()
def model(folder):
    torch.manual_seed(0)
    pipeline = video_families.pipeline("wan-t2v", in_channels=3, out_channels=3, num_attention_heads=4, ffn_dim=96)
    # A short training cannot find a caption's few letters among 512 tokens unless they are large, nor use waves of the
    # timestep that start as noise. Biases let the rotary embedding tell the tokens apart from the first step.
    pipeline.text_encoder.encoder.final_layer_norm.weight *= 500
    pipeline.transformer.condition_embedder.time_embedder.linear_1.weight.zero_()
    for block in pipeline.transformer.blocks:
        block.attn1.to_q.bias.normal_()
        block.attn1.to_k.bias.normal_()
        block.attn1.norm_q.weight.fill_(2)
        block.scale_shift_table[:, 2::3] = 1  # the gates
    diffusers.WanPipeline(**pipeline.components | {"vae": _averaging_vae()}).save_pretrained(str(folder))
    return folder


def write_clips(folder, shuffled=False):
    """With `shuffled`, each caption has both directions equally often."""
    for number, brightness in enumerate((225, 235, 245, 255)):
        picture = np.zeros((SIDE, SIDE, 3), np.uint8)
        picture[:, SIDE // 4 : -SIDE // 4] = brightness
        for place, step in enumerate(STEPS.values()):
            frames = np.stack([np.roll(picture, step * frame, axis=1) for frame in range(FRAMES)])
            write(folder / f"{number}-{place}.mp4", videos.encoded(frames, crf="10"))
            write(folder / f"{number}-{place}.txt", list(STEPS)[(place + number * shuffled) % 2])
    return folder


def share_as_asked(folder, each=16):
    """For each caption, of the videos that stock diffusers draws: those whose bar goes from the middle its way."""
    pipeline = diffusers.WanPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": SIDE, "width": SIDE, "num_frames": FRAMES, "num_inference_steps": 8, "guidance_scale": 1}
    shares = {}
    for caption, step in STEPS.items():
        drawn = pipeline(caption, num_videos_per_prompt=each, generator=torch.Generator().manual_seed(0), **options)
        brightness = drawn.frames.mean(axis=(2, 4))
        places = brightness @ (np.arange(SIDE) - (SIDE - 1) / 2) / brightness.sum(axis=2)
        # The VAE averages the last four frames, which are 2.5 steps from the first.
        shares[caption] = float(np.mean((abs(places[:, 0]) < 1) & (abs(places[:, -1] - 2.5 * step) < 1)))
    return shares
