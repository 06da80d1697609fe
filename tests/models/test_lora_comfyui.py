"""Every family's `kohya` export, of every type, under the rules of ComfyUI's loader."""

import re

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import registry
from orchestrator.models import export
from orchestrator.models.io import adapters
from testing import edit_families
from testing.pipelines import ALL_FAMILIES
from tests.models import comfyui
from tests.models.loras import TYPES, as_if_trained, family_of, merged_by_peft, merged_from, part_of, saved, weights_of

NAMES = [
    name for name in dict.fromkeys([*ALL_FAMILIES, *edit_families.BUILDERS]) if name not in ("sana", "pixart-sigma")
]
# Every kind of layer, though not all of a UNet's.
EVERY = r"^(?!up_blocks|mid_block|down_blocks\.[2-9]).*|upsamplers.0.conv"
PATTERNS = {"rank_pattern": {"to_k": 1, "to_v": 16}, "alpha_pattern": {"to_q": 0.5}}


def in_comfyui(base, model, folder):
    """The weights that its export changes there, the keys that are not loaded, and the file."""
    family, file = family_of(base), folder / export.KOHYA_FILE
    model.method.export(weights_of(model), "kohya", 16, folder)
    weights = {
        f"{part}.{name}": layer.weight.detach()
        for part in model
        for name, layer in adapters.layers_of(part_of(base, part)).items()
    }
    return *comfyui.patched(comfyui.RULES[family.title], family.denoiser_folder, weights, load_file(file)), file


def test_no_family_is_left_out(tiny):
    assert set(comfyui.RULES) == {family.title for family in map(registry.load, registry.FAMILIES)}
    names = [*NAMES, "wan-i2v", "wan22-t2v"]  # those two are in test_wan_files.py
    assert {family_of(tiny(name)).title for name in names} == {title for title, one in comfyui.RULES.items() if one}


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("name", NAMES)
def test_comfyui_and_our_reader_make_the_trained_weights(tiny, tmp_path, name, kind):
    family = family_of(base := tiny(name))
    # A plain LoRA's keys depend on its layers, and test_the_keys_of_a_plain_lora has the other cases.
    targets = "auto" if kind == "lora" else [EVERY]
    model = as_if_trained(base, type=kind, targets=targets, text_encoder=bool(family.clip_parts), **PATTERNS)
    found, unloaded, file = in_comfyui(base, model, tmp_path)
    assert not unloaded
    torch.testing.assert_close(found, wanted := merged_by_peft(model))
    torch.testing.assert_close(merged_from(base, file), wanted)


@pytest.mark.parametrize(
    ("name", "targets", "clips"),
    [
        *((name, EVERY, False) for name in NAMES if name not in edit_families.BUILDERS and name != "flux2-klein"),
        *((name, "all-linear", False) for name in NAMES if name not in edit_families.BUILDERS),
        ("flux", r"attn\..*", True),
        ("flux", r"^transformer_blocks\..*", True),
        ("flux2-klein", "(?!.*(norm_out|modulation))^.*", False),
        ("flux2-klein", "(?!.*modulation|time_)^.*", False),
        ("flux2-dev", "(?!norm_out)^.*", False),
    ],
)
def test_the_keys_of_a_plain_lora(tiny, tmp_path, name, targets, clips):
    model = as_if_trained(tiny(name), targets=[targets], text_encoder=clips, **PATTERNS)
    found, unloaded, _ = in_comfyui(tiny(name), model, tmp_path)
    assert not unloaded
    torch.testing.assert_close(found, merged_by_peft(model))


def test_with_its_last_norm_a_plain_flux2_lora_has_copies_for_diffusers(tiny, tmp_path):
    model = as_if_trained(tiny("flux2-dev"), targets=[EVERY], **PATTERNS)
    found, unloaded, file = in_comfyui(tiny("flux2-dev"), model, tmp_path)
    assert all(re.match(r"transformer\.(time_guidance_embed|\w+_modulation)", key) for key in unloaded)
    torch.testing.assert_close(found, wanted := merged_by_peft(model))
    # Earlier releases wrote only diffusers' keys.
    earlier = {key: one for key, one in load_file(file).items() if key.startswith("transformer.")}
    for one in (file, saved(tmp_path / "earlier.safetensors", earlier)):
        torch.testing.assert_close(merged_from(tiny("flux2-dev"), one), wanted)


def test_the_rules_do_not_take_pefts_magnitudes_or_alpha(tiny, tmp_path):
    """Which is why ComfyUI needs the `kohya` file."""
    model, base = as_if_trained(tiny("flux"), type="dora", targets=["to_k"]), part_of(tiny("flux"), "transformer")
    model.method.export(weights_of(model), "diffusers", 16, tmp_path)
    weights = {f"transformer.{name}": one.weight.detach() for name, one in adapters.layers_of(base).items()}
    found, unloaded = comfyui.patched(
        comfyui.RULES["FLUX.1"], "transformer", weights, load_file(next(tmp_path.iterdir()))
    )
    assert {key.split(".")[-2] for key in unloaded} == {"lora_magnitude_vector"}
    assert not any(torch.allclose(found[name], one, atol=1e-3) for name, one in merged_by_peft(model).items())
