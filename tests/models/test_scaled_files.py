"""Single files in fp8 with scales load as the file that holds each weight times its scale."""

import json

import pytest
import torch
from safetensors.torch import save_file

from orchestrator import JobError
from orchestrator.job import Model
from orchestrator.models import catalog
from orchestrator.models.io import unread_file
from orchestrator.models.io.deferred import computed
from orchestrator.models.io.single_file import SingleFile
from testing.pipelines import stock
from tests.models.test_single_files import clip_of, open_clip_of, saved, unet_of, vae_of

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SHAPES = {"tensor": lambda rows: (), "row": lambda rows: (rows, 1), "block": lambda rows: (rows, 2, 1)}


def quantised(weight, kind, dtype=E4M3):
    """The values, their scale, and the product."""
    shape = SHAPES[kind](len(weight))
    groups = weight.reshape(torch.Size(shape).numel(), -1)
    scale = groups.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
    values = (groups / scale).to(dtype)
    return values.view(weight.shape), scale.view(shape), (values.float() * scale).view(weight.shape)


def settings(format, **more):
    return torch.tensor(list(json.dumps({"format": format, **more}).encode()), dtype=torch.uint8)


@pytest.fixture(scope="module")
def sdxl(tiny):
    pipeline = stock(tiny("sdxl"))
    tensors = unet_of(pipeline.unet) | vae_of(pipeline.vae) | open_clip_of(pipeline.text_encoder_2)
    return tensors | clip_of(pipeline.text_encoder, "conditioner.embedders.0")


@pytest.mark.parametrize(
    ("layout", "kind", "dtype"),
    [
        ("scaled_fp8", "tensor", E4M3),
        ("comfy_quant", "row", E5M2),
        ("notes", "tensor", E4M3),
        ("musubi", "block", E4M3),
        ("no scales", "tensor", E5M2),
    ],
)
def test_every_part_is_its_weights_times_their_scales(tiny, sdxl, tmp_path, layout, kind, dtype):
    stored = {name: one.to(dtype) for name, one in sdxl.items()}
    product, layers = {name: one.float() for name, one in stored.items()}, {}
    for name, one in sdxl.items() if layout != "no scales" else ():
        if name.endswith(".weight") and ((one.ndim == 2 and "embedding" not in name) or "mid.attn_1.q" in name):
            own = "row" if kind == "block" and one.ndim > 2 else kind
            stored[name], scale, product[name] = quantised(one, own, dtype)
            layer, is_old = name.removesuffix(".weight"), layout in ("scaled_fp8", "musubi")
            stored[f"{layer}.{'scale_weight' if is_old else 'weight_scale'}"] = scale
            stored[f"{layer}.{'scale_input' if is_old else 'input_scale'}"] = torch.tensor(3.0)
            stored |= {f"{layer}.comfy_quant": settings("float8_e5m2")} if layout == "comfy_quant" else {}
            layers[layer.removeprefix("model.diffusion_model.")] = {"format": "float8_e4m3fn"}
    stored |= {"model.diffusion_model.scaled_fp8": torch.zeros(0, dtype=dtype)} if layout == "scaled_fp8" else {}
    notes = {"_quantization_metadata": json.dumps({"layers": layers})} if layout == "notes" else None
    save_file({name: one.contiguous() for name, one in stored.items()}, tmp_path / "fp8.safetensors", notes)
    files = tmp_path / "fp8.safetensors", saved(tmp_path / "fp32.safetensors", product)
    families = [catalog.identify(Model(path=str(file), config=str(tiny("sdxl")))) for file in files]
    for part in ("unet", "vae", "text_encoder", "text_encoder_2"):
        found, wanted = (one.load(part, torch.float32 if part == "vae" else torch.bfloat16) for one in families)
        torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=0, atol=0)
        assert {type(one) for one in found.parameters()} == {torch.nn.Parameter}


@pytest.mark.parametrize("kind", SHAPES)
def test_a_fused_layer_is_split_with_its_scales_as_fluxs_are(tmp_path, kind):
    values, scale, product = quantised(torch.randn(12, 12), kind)
    file = SingleFile.find(str(saved(tmp_path / "a.safetensors", {"x.weight": values, "x.weight_scale": scale})), "")
    (weight,) = unread_file.tensors(file.on_disk(), file.header(), "").values()

    def converted(one):
        q, k, v = torch.chunk(one, 3)
        swapped = torch.cat(one.chunk(2)[::-1])
        return [torch.cat([q]), k, v[1:], *one.split((2, 10)), swapped, one.T.contiguous(), one[:, :3], one[5]]

    torch.testing.assert_close([computed(one) for one in converted(weight)], converted(product), rtol=0, atol=0)


LAYER = "model.diffusion_model.input_blocks.0.0"
FP8, ONE = torch.ones(4, 6).to(E4M3), torch.tensor(1.0)


@pytest.mark.parametrize(
    ("tensors", "note", "message"),
    [
        ({"weight": FP8.view(torch.uint8), "weight.absmax": ONE}, None, "a kind that cannot be read"),
        ({"weight": FP8.view(torch.int8), "weight_scale": ONE}, None, "weight is stored as I8"),
        ({"weight": FP8, "weight_scale": ONE, "weight_scale_2": ONE}, None, "it has .*weight_scale_2"),
        ({"weight": FP8, "weight_scale": torch.ones(4, 1, dtype=torch.uint8)}, None, "weight_scale is stored as U8"),
        ({"weight": FP8, "weight_scale": ONE}, {"layers": {LAYER: {"format": "mxfp8"}}}, "has the settings .*mxfp8"),
        ({"weight": FP8, "weight_scale": ONE, "comfy_quant": settings("nvfp4")}, None, "has the settings .*nvfp4"),
        ({"weight": FP8, "weight_scale": ONE, "comfy_quant": settings("")[:3]}, None, "comfy_quant cannot be read"),
        ({"weight": FP8, "weight_scale": ONE}, [], "_quantization_metadata cannot be read"),
        ({"weight": FP8}, {"layers": {LAYER: "float8_e4m3fn"}}, "0.weight has no scale"),
        ({"weight": FP8, "scale_weight": ONE, "other.weight": FP8}, None, "other.weight has no scale"),
        ({"scale_weight": ONE}, None, "scale_weight has no .*weight"),
        ({"weight": FP8, "scale_weight": torch.ones(1, 6)}, None, r"the shape \[1, 6\], which for a weight of \[4, 6"),
        ({"weight": FP8, "scale_weight": torch.ones(4, 4, 1)}, None, r"the shape \[4, 4, 1\]"),
        ({"weight": FP8, "scale_weight": ONE / 0}, None, "holds NaN or infinity"),
    ],
)
def test_other_quantisations_and_faulty_scales_are_refused(tmp_path, tensors, note, message):
    tensors = {f"{LAYER}.{name}": one.clone() for name, one in tensors.items()} | {"vector_in.x": ONE}
    notes = None if note is None else {"_quantization_metadata": json.dumps(note)}
    save_file(tensors, tmp_path / "a.safetensors", notes)
    file = SingleFile.find(str(tmp_path / "a.safetensors"), "model.path")
    with pytest.raises(JobError, match=f"is quantised with scales.*{message}"):
        file.layout()
        assert "comfy_quant" in str(list(tensors)) or "NaN" in message  # all else shows in the header
        computed(unread_file.tensors(file.on_disk(), file.header(), "It")[f"{LAYER}.weight"])
