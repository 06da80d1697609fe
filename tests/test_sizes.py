"""The models at their real sizes, from which memory is predicted and measured."""

import pytest
import torch
from safetensors.torch import load_file

from testing import families, sizes

CLIP_L, CLIP_G, T5_XXL, QWEN3_4B, VAE, VAE_16 = 123.06, 694.66, 4762.31, 4022.47, 83.65, 83.82
QWEN3_VL_4B = 4437.82
MILLIONS = {
    "sd": {"unet": 859.52, "vae": VAE, "text_encoder": CLIP_L},
    "sdxl": {"unet": 2567.46, "vae": VAE, "text_encoder": CLIP_L, "text_encoder_2": CLIP_G},
    "pixart-alpha": {"transformer": 611.35, "vae": VAE, "text_encoder": T5_XXL},
    "pixart-sigma": {"transformer": 610.86, "vae": VAE, "text_encoder": T5_XXL},
    "sd3": {"transformer": 2243.17, "vae": VAE_16, "text_encoder": 123.65, "text_encoder_2": CLIP_G}
    | {"text_encoder_3": T5_XXL},
    "flux": {"transformer": 11901.41, "vae": VAE_16, "text_encoder": CLIP_L, "text_encoder_2": T5_XXL},
    "flux2-klein": {"transformer": 3875.54, "vae": 84.05, "text_encoder": QWEN3_4B},
    "qwen-image": {"transformer": 20430.40, "vae": 126.89, "text_encoder": 8292.17},
    "z-image": {"transformer": 6154.91, "vae": VAE_16, "text_encoder": QWEN3_4B},
    "sana": {"transformer": 1604.46, "vae": 312.25, "text_encoder": 2614.34},
    # No published config of these was at hand: docs/models.md says where the sizes are from.
    "krea2": {"transformer": 12820.07, "vae": 126.89, "text_encoder": QWEN3_VL_4B},
    "qwen-image21": {"transformer": 7115.12, "vae": 337.74, "text_encoder": 8767.12},
    "flux3-klein": {"transformer": 5538.46, "vae": 84.05, "text_encoder": QWEN3_VL_4B},
    "chroma": {"transformer": 8899.98, "vae": VAE_16, "text_encoder": T5_XXL},
    "ernie-image": {"transformer": 8033.49, "vae": 84.05, "text_encoder": 3849.09},
}
WAN = {"vae": 126.89, "text_encoder": 5680.91}
MILLIONS |= {
    "wan-1.3b": WAN | {"transformer": 1419.0},
    "wan-14b": WAN | {"transformer": 14288.49},
    "wan-14b-i2v": WAN | {"transformer": 16394.88, "image_encoder": 632.08},
    "wan22-a14b": WAN | dict.fromkeys(("transformer", "transformer_2"), 14288.49),
    "wan22-a14b-i2v": WAN | dict.fromkeys(("transformer", "transformer_2"), 14288.9),
    "wan22-5b": WAN | {"transformer": 4999.79, "vae": 704.69},
}


def test_every_family_has_a_real_size():
    assert ("sd", *families.BUILDERS) == sizes.NAMES


@pytest.mark.parametrize("name", [*sizes.NAMES, *sizes.VIDEO_NAMES])
def test_the_configs_give_the_published_numbers_of_parameters(name, tmp_path):
    folder = sizes.configs(name, tmp_path)
    with torch.device("meta"):
        parts = {part: sizes.built(folder, part) for part in sizes.parts_of(folder)}
    counts = {part: round(sum(one.numel() for one in module.parameters()) / 1e6, 2) for part, module in parts.items()}
    assert counts == MILLIONS[name] and not list(folder.rglob("*.safetensors"))


def test_configs_get_random_weights_in_bf16(tmp_path):
    folder = families.tiny("z-image", tmp_path)
    names = {file: set(load_file(file)) for file in folder.rglob("*.safetensors")}
    for file in names:
        file.unlink()
    try:
        families.with_weights(folder, "cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    for file, expected in names.items():
        weights = load_file(file)
        assert set(weights) == expected
        assert all(one.dtype == torch.bfloat16 and one.isfinite().all() for one in weights.values())
