"""Clips of a bar that moves left or right, a tiny Wan that can learn them, and a judge of what it draws.

The bar starts anywhere and wraps round, so no single frame shows its direction.
"""

import diffusers
import numpy as np
import torch

from testing import video_families, videos
from testing.helpers import write

SIDE, FRAMES = 16, 9
STEPS = {"moves left": -1, "moves right": 1}
"""Pixels a frame."""
SETTINGS = {
    "model": {"method": "full"},
    "data": {"resolution": SIDE, "frames": [FRAMES], "max_aspect": 1},
    "train": {"steps": 150, "batch_size": 8, "micro_batch_size": 8, "learning_rate": 1e-2, "timestep_shift": 3},
}
_CONSTANT = 30.0


@torch.no_grad()
def _averaging_vae():
    """A random one decodes to noise. These weights leave only its shortcuts, which average 4 × 4 × 4 pixels.

    A large constant in the fourth channel makes the last norm and activation nearly linear for the other three.
    """
    sizes = {"base_dim": 4, "z_dim": 3, "dim_mult": [1, 1, 1], "num_res_blocks": 1, "temperal_downsample": [True, True]}
    statistics = {"latents_mean": [-0.5] * 3, "latents_std": [0.5] * 3}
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


def model(folder):
    torch.manual_seed(0)
    parts = video_families.pipeline("wan-t2v", in_channels=3, out_channels=3).components
    diffusers.WanPipeline(**parts | {"vae": _averaging_vae()}).save_pretrained(str(folder))
    return folder


def clip(start, step):
    picture = np.zeros((SIDE, SIDE, 3), np.uint8)
    picture[:, : SIDE // 4] = 255
    return np.stack([np.roll(picture, start + step * frame, axis=1) for frame in range(FRAMES)])


def write_clips(folder, shuffled=False):
    """With `shuffled`, each caption has both directions equally often."""
    for number, start in enumerate(range(0, SIDE, 4)):
        for place, step in enumerate(STEPS.values()):
            write(folder / f"{number}-{place}.mp4", videos.encoded(clip(start, step), crf="10"))
            write(folder / f"{number}-{place}.txt", list(STEPS)[(place + number * shuffled) % 2])
    return folder


def speeds(frames):
    """In pixels a frame, from each latent frame to the next, by the phase of the brightness along a row."""
    waves = np.fft.fft(np.asarray(frames, float)[::4].mean(axis=(1, 3)))[:, 1]
    return -np.angle(waves[1:] / waves[:-1]) * SIDE / (2 * np.pi) / 4


def share_as_asked(folder, each=16):
    """Of the videos that stock diffusers draws for each caption: those that move its way throughout, at about its pace."""
    pipeline = diffusers.WanPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": SIDE, "width": SIDE, "num_frames": FRAMES, "num_inference_steps": 8, "guidance_scale": 1}
    shares = {}
    for caption, step in STEPS.items():
        drawn = pipeline(caption, num_videos_per_prompt=each, generator=torch.Generator().manual_seed(0), **options)
        shares[caption] = float(np.mean([(abs(speeds(one) - step) < 0.7).all() for one in drawn.frames]))
    return shares
